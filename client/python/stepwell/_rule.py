"""A torch optimizer as the shards see it: a rule's name, and numbers for each parameter group."""

import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from stepwell import _library
from stepwell._errors import Invalid, Unsupported
from stepwell._trainer import Trainer

# These choose among torch's implementations of a rule, and leave its maths alone.
_IMPLEMENTATION_KEYS = {"capturable", "differentiable", "foreach", "fused"}
# Adagrad reads this from `defaults`, whatever a group says, and fills its "sum" when it is made.
_INITIAL_SUM = "initial_accumulator_value"
_WRAPPERS = {"LocalSGD", "OSS", "ShardedOptimizer", "ZeroRedundancyOptimizer"}
_REFUSALS = {
    "LBFGS": "it evaluates the loss many times in a step, and works on the whole model at once; "
    "use Adam, or finish with LBFGS in one process",
    "Muon": "it orthogonalizes whole matrices, and a shard holds only parts of them; use AdamW, "
    "or keep Muon under DistributedDataParallel",
    "Adafactor": "it averages over whole rows and columns, and a shard holds only parts of them; "
    "use AdamW, whose moments take the shards' memory and none of the trainers'",
    "SparseAdam": "they take only dense gradients; make the embeddings with sparse=False, and use "
    "Adam",
    "ASGD": "they keep no average of the weights; use SGD, and average with "
    "torch.optim.swa_utils.AveragedModel",
    "Rprop": "they have no such rule; use RMSprop, which is its counterpart for mini-batches",
}


class Rule(NamedTuple):
    """An update rule, with the keys that torch keeps in `optimizer.state` for each parameter."""

    name: str
    moments: dict[str, str | None]
    """Each moment's name, with the option that turns it on, or None if it is always on."""
    scalar: str | None
    counts_steps: bool
    initial: dict[str, float]
    """The initial value of each moment that torch makes before any step."""


def find_rule(optimizer: torch.optim.Optimizer) -> Rule:
    """Return the rule that does what `optimizer.step` would."""
    if isinstance(optimizer, type):
        raise Invalid(
            f"the optimizer is the class {optimizer.__name__}; pass an instance, such as "
            f"{optimizer.__name__}(model.parameters(), lr=1e-3)"
        )
    kind = type(optimizer)
    base: Any = next(filter(_describe, kind.__mro__), None)
    if base is None:
        raise Unsupported(_refusal(kind))
    # torch wraps `step` on each class that it makes an instance of.
    if inspect.unwrap(kind.step) is not inspect.unwrap(base.step):
        raise Unsupported(
            f"{kind.__name__} has a step of its own, which the shards cannot run; use "
            f"torch.optim.{base.__name__}, and do the rest before or after the step"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Unsupported("autograd cannot follow a step on the shards; use differentiable=False")
    described: Any = _describe(base)
    return Rule(
        name=base.__name__.lower(),
        moments={
            moment.name.decode(): moment.option and moment.option.decode()
            for moment in described.moments[: described.moment_count]
        },
        scalar=described.scalar and described.scalar.decode(),
        counts_steps=base is not torch.optim.SGD,
        initial={"sum": optimizer.defaults[_INITIAL_SUM]} if base is torch.optim.Adagrad else {},
    )


@functools.cache
def all_state_keys() -> frozenset[str]:
    """Return the keys that any rule keeps for a parameter. Any other key is a script's own."""
    keys = {"step"}
    for _, kind in inspect.getmembers(torch.optim, inspect.isclass):
        if rule := _describe(kind):
            names = (*(moment.name for moment in rule.moments[: rule.moment_count]), rule.scalar)
            keys.update(name.decode() for name in names if name)
    return frozenset(keys)


def _is_torchs(kind: type) -> bool:
    return getattr(torch.optim, kind.__name__, None) is kind


def _describe(kind: type) -> _library.Rule | None:
    """Return the library's rule for one of torch's classes, whose name it has, or else None."""
    name, rule = kind.__name__.lower().encode(), _library.Rule()
    if _is_torchs(kind) and _library.load().stepwell_describe_rule(name, rule, None) == _library.OK:
        return rule
    return None


def _refusal(kind: type) -> str:
    """Return the message that says why the shards cannot run this optimizer, and what to use."""
    if any(base.__name__ in _WRAPPERS for base in kind.__mro__):
        return (
            f"{kind.__name__} wraps an optimizer already; give the plain one in its place, such as "
            "torch.optim.AdamW(model.parameters(), lr=1e-3)"
        )
    for base in filter(_is_torchs, kind.__mro__):
        if base.__name__ in _REFUSALS:
            return f"the shards cannot run {kind.__name__}: {_REFUSALS[base.__name__]}"
    classes = inspect.getmembers(torch.optim, inspect.isclass)
    known = ", ".join(name for name, each in classes if _describe(each))
    return f"the shards cannot run {kind.__name__}; use one of torch.optim's {known}"


class Hyperparameters:
    """Passes the rule's values in `param_groups` to the trainer, when they have changed."""

    def __init__(self, optimizer: torch.optim.Optimizer, trainer: Trainer) -> None:
        self._trainer = trainer
        self._keys = [key for key in optimizer.defaults if key not in _IMPLEMENTATION_KEYS]
        self._read = operator.itemgetter(*self._keys)
        self._defaults = optimizer.defaults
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
            for name, number in _numbers(
                key, self._defaults[key] if key == _INITIAL_SUM else value
            ):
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
    """Whether a value cannot change in place. A tensor or a list can, and still equals itself."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float)
