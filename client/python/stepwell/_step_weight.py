"""This trainer's share of the coming step's mean gradient, which a script gives as `weight=`.

A clip that the shards still hold is simply measured again if the weight changes. But once a mean,
or a factor that was worked out from one, is part of a gradient, the step must keep its weights.
"""

from numbers import Real

from torch import Tensor

from stepwell import _library
from stepwell._comparison import Ranks
from stepwell._errors import Invalid
from stepwell._gradients import Gradients
from stepwell._model import Model
from stepwell._trainer import logger

Weight = float | Tensor

_GIVE_IT_FIRST = (
    "give the weight to the step's first call on the mean, as in "
    "optimizer.clip_grad_norm_(1.0, weight=n) or optimizer.reduce_gradients(weight=n)"
)


class StepWeight:
    """Keeps the weight from when it is given until its step ends."""

    def __init__(self, model: Model, ranks: Ranks, gradients: Gradients) -> None:
        self._model = model
        self._ranks = ranks
        self._gradients = gradients
        # In these three, None stands for the plain mean.
        self._value: float | None = None
        self._of_last_step: float | None = None
        self._pushed_with: set[float | None] = set()
        self._has_warned = False

    @property
    def value(self) -> float | None:
        """The weight that has been given for the coming step, if any."""
        return self._value

    @property
    def is_zero(self) -> bool:
        """Whether this rank's own gradient counts for nothing, even if it is not finite."""
        return self._value == 0

    def give(self, weight: Weight | None) -> None:
        """Take a call's keyword. None leaves in place any weight that an earlier call gave."""
        if weight is not None:
            self._value = _read_weight(weight)

    def for_push(self) -> float | None:
        """Return the weight for a call that is about to push the gradients."""
        gradients, value = self._gradients, self._value
        if not self._ranks.are_several:
            return 0 if self.is_zero else None
        # A script may ask for the norm of the gradients after their step.
        if value is None and self._of_last_step is not None and gradients.are_used:
            value = self._of_last_step
        if not (gradients.are_sent or gradients.depend_on_mean):
            self._pushed_with.clear()
        if others := self._pushed_with - {value}:
            self._check_change(others.pop(), value)
        self._pushed_with.add(value)
        # A rank that holds the mean must push it whatever its share was, as the others may be lost.
        holds_mean = value is not None and all(map(gradients.is_mean, self._model.trained))
        return 1 if holds_mean else value

    def _check_change(self, before: float | None, now: float | None) -> None:
        if self._gradients.depend_on_mean:
            self._ranks.fail(
                f"rank {self._ranks.own} has {_describe(now)} now, but its gradients already hold "
                f"a mean, or the factor of a clip, that it took with {_describe(before)}; "
                f"{_GIVE_IT_FIRST}, and keep it until the step"
            )
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "a clip with %s is measured again for %s, which costs a second push, and the norm "
                "that it returned was not of the weighted mean; %s",
                _describe(before),
                _describe(now),
                _GIVE_IT_FIRST,
            )

    def end_step(self) -> None:
        self._of_last_step, self._value = self._value, None

    def forget(self) -> None:
        self._of_last_step = self._value = None


def _describe(weight: float | None) -> str:
    return "no weight" if weight is None else f"weight={weight:g}"


def _read_weight(weight: object) -> float:
    number = weight
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            raise Invalid(
                f"weight is a tensor of shape {list(weight.shape)}; give one number for the whole "
                "batch, such as its count of tokens"
            )
        number = weight.item()
    if not isinstance(number, Real):
        raise Invalid(
            f"weight is a {type(number).__name__}; give a number, such as the batch's count of "
            "tokens"
        )
    if number != 0 and (number < _library.MIN_WEIGHT or not number <= _library.MAX_WEIGHT):
        raise Invalid(
            f"weight is {number!r}; give 0, or a positive number from 2**-40 to 2**40, such as the "
            "batch's count of tokens"
        )
    return float(number)
