"""Whether a clip still applies, given what has happened to the gradients since.

torch's clip scales `.grad` at once. Ours leaves `.grad` alone, and the shards scale the mean in the
step. The two agree while the gradients stay as they were, or once they have been thrown away.
"""

from torch import Tensor

from stepwell._errors import Invalid


def read_limit(max_norm: float, norm_type: float) -> tuple[float, float]:
    try:
        return float(max_norm), float(norm_type)
    except (TypeError, ValueError, RuntimeError):
        raise Invalid(
            f"max_norm is a {type(max_norm).__name__} and norm_type a "
            f"{type(norm_type).__name__}; give numbers and no parameters, as in "
            "optimizer.clip_grad_norm_(1.0)"
        ) from None


class HeldClip:
    """The gradients that the shards measured, watched until their step."""

    def __init__(self, parameters: list[Tensor]) -> None:
        # False while every max_norm so far was infinite, which only asks for the norm.
        self.limits = False
        self.norm = 0.0
        self._parameters = parameters
        self._gradients = [parameter.grad for parameter in parameters]
        self._versions = _versions(self._gradients)
        # `model.zero_grad()` tells nobody, so one parameter reports what the next backward finds.
        # The answers stay on its device until they matter, so that backward never waits for a GPU.
        self._backward_found_values: list[Tensor | bool] = []
        self._witness = next(
            (p for p in parameters if p.requires_grad and p.grad is not None), None
        )
        self._hook = None if self._witness is None else self._witness.register_hook(self._look)

    def _look(self, _incoming: Tensor) -> None:
        assert self._witness is not None
        gradient = self._witness.grad
        self._backward_found_values.append(gradient is not None and gradient.any())

    def release(self) -> None:
        """Stop watching."""
        if self._hook is not None:
            self._hook.remove()

    def is_intact(self, parameters: list[Tensor]) -> bool:
        """Whether `parameters` have just the gradients that were measured, unedited."""
        gradients = [parameter.grad for parameter in parameters]
        same = list(map(id, gradients)) == list(map(id, self._gradients))
        return same and _versions(gradients) == self._versions

    def has_seen_backward(self) -> bool:
        return bool(self._backward_found_values)

    def was_thrown_away(self) -> bool:
        """Whether the measured gradients were all cleared, so that nothing now stems from them."""
        pairs = zip(self._parameters, self._gradients, self._versions, strict=True)
        if any(old is not None and p.grad is old and old._version == at for p, old, at in pairs):
            return False
        return all(p.grad is None for p in self._parameters) or not all(self._backward_found_values)

    def was_replaced(self) -> bool:
        """Whether no measured tensor is a gradient any more, whatever the new ones were made of."""
        pairs = zip(self._parameters, self._gradients, strict=True)
        return all(old is None or parameter.grad is not old for parameter, old in pairs)


def _versions(gradients: list[Tensor | None]) -> list[int | None]:
    return [None if gradient is None else gradient._version for gradient in gradients]
