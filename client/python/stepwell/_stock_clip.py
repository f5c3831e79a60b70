"""Warns of torch.nn.utils.clip_grad_norm_ among several trainers, where it misses the mean.

That function tells nobody, but it raises the version of every gradient. So two parameters, the
first and the last, note their gradients' versions as each backward pass leaves them.
"""

import weakref

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepwell._trainer import logger


class StockClipWatch:
    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._left: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def watch(self, parameters: list[Tensor]) -> None:
        """Choose the two, from those that have gradients if any do."""
        self.release()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._note)
            for parameter in (_first_used(parameters), _first_used(parameters[::-1]))
            if parameter is not None
        ]

    def check(self, parameters: list[Tensor]) -> None:
        """Call before the gradients leave. It warns once, and then stops watching."""
        if not self._hooks:
            return
        left, self._left = self._left, {}
        edited = [
            gradient._version != version
            for reference, version in left.values()
            if (gradient := reference()) is not None
        ]
        if not left:
            self.watch(parameters)
        elif edited and all(edited):
            self.release()
            logger.warning(
                "the gradients were edited after backward; if that was by "
                "torch.nn.utils.clip_grad_norm_, it clips each trainer's own gradient, not their "
                "mean as under DDP, so call optimizer.clip_grad_norm_(max_norm) instead"
            )

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._left[id(parameter)] = weakref.ref(parameter.grad), parameter.grad._version


def _first_used(parameters: list[Tensor]) -> Tensor | None:
    awake = next((p for p in parameters if p.requires_grad), None)
    return next((p for p in parameters if p.requires_grad and p.grad is not None), awake)
