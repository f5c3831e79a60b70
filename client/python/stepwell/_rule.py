"""A torch optimizer as the shards see it: a rule's name, and numbers for each parameter group."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch

from stepwell._errors import Invalid, Unsupported
from stepwell._trainer import Trainer

_RULES: dict[type, str] = {
    torch.optim.SGD: "sgd",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adamw",
}
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
MOMENTS = {"sgd": ("momentum_buffer",), "adam": _ADAM_MOMENTS, "adamw": _ADAM_MOMENTS}
# These choose among torch's implementations of a rule, and leave its maths alone.
_IMPLEMENTATION_KEYS = {"capturable", "differentiable", "foreach", "fused"}


def find_rule(optimizer: torch.optim.Optimizer) -> str:
    """Return the name of the rule that does what `optimizer.step` would."""
    if isinstance(optimizer, type):
        raise Invalid(
            f"the optimizer is the class {optimizer.__name__}; pass an instance, such as "
            f"{optimizer.__name__}(model.parameters(), lr=1e-3)"
        )
    kind = type(optimizer)
    base: Any = next((base for base in kind.__mro__ if base in _RULES), None)
    if base is None:
        known = ", ".join(f"torch.optim.{known.__name__}" for known in _RULES)
        raise Unsupported(f"the shards cannot run {kind.__name__}; use one of {known}")
    # torch wraps `step` on each class that it makes an instance of.
    if inspect.unwrap(kind.step) is not inspect.unwrap(base.step):
        raise Unsupported(
            f"{kind.__name__} has a step of its own, which the shards cannot run; use "
            f"torch.optim.{base.__name__}, and do the rest before or after the step"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Unsupported("autograd cannot follow a step on the shards; use differentiable=False")
    return _RULES[base]


class Hyperparameters:
    """Passes the rule's values in `param_groups` to the trainer, when they have changed."""

    def __init__(self, optimizer: torch.optim.Optimizer, trainer: Trainer) -> None:
        self._trainer = trainer
        self._keys = [key for key in optimizer.defaults if key not in _IMPLEMENTATION_KEYS]
        self._read = operator.itemgetter(*self._keys)
        self._passed: dict[tuple[int, str], float] = {}
        self._unchanged: dict[int, tuple[object, ...]] = {}

    def update(self, groups: list[dict[str, Any]]) -> None:
        for index, group in enumerate(groups):
            try:
                values = self._read(group)
            except KeyError as key:
                raise Invalid(f"parameter group {index} has no {key}; give it a value") from None
            if values != self._unchanged.get(index):
                self._update_group(index, values)

    def _update_group(self, group: int, values: tuple[object, ...]) -> None:
        self._unchanged.pop(group, None)
        for key, value in zip(self._keys, values, strict=True):
            for name, number in _numbers(key, value):
                if number != self._passed.get((group, name)):
                    self._trainer.set_option(group, name, number)
                    self._passed[group, name] = number
        if _is_constant(values):
            self._unchanged[group] = values


def _numbers(key: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield a value under the library's names, where `betas` is beta1 and beta2."""
    if isinstance(value, tuple | list):
        for position, item in enumerate(value, start=1):
            yield from _numbers(f"{key.removesuffix('s')}{position}", item)
        return
    try:
        yield key, float(value)
    except (TypeError, ValueError):
        raise Unsupported(f"the option {key!r} is {value!r}; the shards take numbers") from None


def _is_constant(value: object) -> bool:
    """A tensor or a list can change in place, and would still equal itself."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float)
