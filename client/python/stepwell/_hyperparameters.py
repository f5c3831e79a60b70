"""Passes each parameter group's rule and options to the trainer, when they have changed."""

import operator
from collections.abc import Mapping
from typing import Any

from stepwell._errors import Invalid, Unsupported
from stepwell._rule import Rule, option_keys, read_option
from stepwell._trainer import Trainer
from stepwell._wrapped import Wrapped, WrappedOptimizers


class Hyperparameters:
    """What the trainer has been told of each of the job's groups."""

    def __init__(self, optimizers: WrappedOptimizers, trainer: Trainer) -> None:
        self._optimizers = optimizers
        self._trainer = trainer
        self._groups: dict[int, _PassedGroup] = {}

    def update_rules(self) -> None:
        """Pass only the rules. A group added to one optimizer renumbers those of the later ones."""
        owners = (wrapped for wrapped in self._optimizers for _ in wrapped.groups)
        for index, wrapped in enumerate(owners):
            if index not in self._groups or self._groups[index].wrapped is not wrapped:
                self._trainer.set_rule(index, wrapped.rule_name)
                self._groups[index] = _PassedGroup(self._trainer, index, wrapped)

    def update(self) -> None:
        """Pass the options. `update_rules` must have followed any change of the groups."""
        for index, group in enumerate(self._optimizers.groups):
            passed = self._groups[index]
            if passed.wrapped.rule is not None:
                passed.update(passed.wrapped.rule, group)


class _PassedGroup:
    """The options that the trainer has for one group, since it was given the group's rule."""

    def __init__(self, trainer: Trainer, index: int, wrapped: Wrapped) -> None:
        self.wrapped = wrapped
        self._trainer = trainer
        self._index = index
        self._keys = option_keys(wrapped.defaults) if wrapped.rule else []
        self._numbers: dict[str, float] = {}
        self._unchanged: tuple[object, ...] | None = None

    def update(self, rule: Rule, group: Mapping[str, Any]) -> None:
        try:
            values = operator.itemgetter(*self._keys)(group)
        except KeyError as error:
            raise Invalid(
                f"parameter group {self._index} has no {error}; give it a value"
            ) from None
        if values == self._unchanged:
            return
        self._unchanged = None
        for key in self._keys:
            for name, value in read_option(rule, key, self.wrapped.defaults, group):
                number = _number(name, value)
                if number != self._numbers.get(name):
                    self._trainer.set_option(self._index, name, number)
                    self._numbers[name] = number
        if all(_is_constant(value) for value in values if value is not None):
            self._unchanged = values


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Unsupported(f"the option {name!r} is {value!r}; the shards take numbers") from None


def _is_constant(value: object) -> bool:
    """Whether an equal value always means the same.

    A tensor or a list can change in place, and still equals itself. A None in Adafactor's `eps`
    depends on the group's parameters.
    """
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str)
