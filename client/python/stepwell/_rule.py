"""Finds the rule that does on the shards what a torch optimizer's `step` would do."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from stepwell import _library
from stepwell._errors import Invalid, Unsupported
from stepwell._groups import is_unfrozen
from stepwell._optimizer_values import find_parts, is_optimizer

# These choose among torch's implementations of a rule, and leave its maths alone.
_IMPLEMENTATION_KEYS = {"capturable", "differentiable", "foreach", "fused"}
# Adagrad reads this from `defaults`, whatever a group says, and fills its "sum" when it is made.
_INITIAL_SUM = "initial_accumulator_value"
# The values of Muon's adjust_lr_fn, as the library numbers them.
_ADJUSTMENTS = {None: 0, "original": 0, "match_rms_adamw": 1, "spectral_unclamped": 2}
# A script may well keep a value of its own under one of these words. So each is reserved only in
# the state of the rule that uses it.
_COMMON_WORDS = {"ax", "col_var", "eta", "mu", "prev", "row_var", "step_size", "variance"}
_WRAPPERS = {
    "LocalSGD",
    "OSS",
    "PostLocalSGDOptimizer",
    "ShardedOptimizer",
    "ZeroRedundancyOptimizer",
}


class Rule(NamedTuple):
    """An update rule, with the keys that torch keeps in `optimizer.state` for each parameter."""

    name: str
    moments: dict[str, str | None]
    """Each moment's name, with the option that turns it on, or None if it is always on."""
    scalars: tuple[str, ...]
    initial: dict[str, float]
    """The initial value of each moment that torch makes before any step."""
    reserved_keys: frozenset[str]
    """The rule's keys, and those that would show an entry to be another rule's.

    Any other key of an entry is a script's own.
    """

    @property
    def counts_steps(self) -> bool:
        return self.name not in ("sgd", "muon")

    @property
    def takes_complex(self) -> bool:
        return self.name not in ("adafactor", "muon")

    def moment_shapes(self, shape: torch.Size, dtype: torch.dtype) -> dict[str, torch.Size]:
        """Return the shape of each moment that a parameter of this shape and type can have."""
        if dtype.is_complex and not self.takes_complex:
            return {}
        if self.name != "adafactor":
            return dict.fromkeys(self.moments, shape)
        if len(shape) < 2:
            return {"variance": shape}
        *batch, rows, columns = shape
        return {
            "row_var": torch.Size((*batch, rows, 1)),
            "col_var": torch.Size((*batch, 1, columns)),
        }


def find_rule(optimizer: Optimizer) -> Rule | str:
    """Return the rule that does what `optimizer.step` would, or else the reason that none does."""
    _check_optimizer(optimizer)
    kind = type(optimizer)
    base: Any = next(filter(_describe, kind.__mro__), None)
    if base is None:
        return f"the shards have no rule for {kind.__name__}"
    if method := _find_replaced_method(optimizer, base):
        return f"this {kind.__name__} has a {method} of its own, in place of {base.__name__}'s"
    described: Any = _describe(base)
    rule = Rule(
        name=base.__name__.lower(),
        moments={
            moment.name.decode(): moment.option and moment.option.decode()
            for moment in described.moments[: described.moment_count]
        },
        scalars=_scalar_names(described),
        initial={"sum": optimizer.defaults[_INITIAL_SUM]} if base is torch.optim.Adagrad else {},
        reserved_keys=_state_keys(described) | (_all_state_keys() - _COMMON_WORDS),
    )
    return _find_foreign_option(optimizer, rule) or rule


def _check_optimizer(optimizer: object) -> None:
    """Refuse what is not an optimizer, and an optimizer that no job could follow."""
    if isinstance(optimizer, type):
        raise Invalid(
            f"the optimizer is the class {optimizer.__name__}; pass an instance, such as "
            f"{optimizer.__name__}(model.parameters(), lr=1e-3)"
        )
    for part in find_parts(optimizer) if is_optimizer(optimizer) else [optimizer]:
        if any(base.__name__ in _WRAPPERS for base in type(part).__mro__):
            raise Unsupported(
                f"{type(part).__name__} wraps an optimizer already; give the plain one in its "
                "place, such as torch.optim.AdamW(model.parameters(), lr=1e-3)"
            )
    if not is_optimizer(optimizer):
        raise Unsupported(
            f"the optimizer is a {type(optimizer).__name__}; pass a torch.optim.Optimizer, or one "
            "list of them"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Unsupported("autograd cannot follow a step on the shards; use differentiable=False")


def _find_replaced_method(optimizer: Optimizer, base: type[Optimizer]) -> str | None:
    """Return the name of `step`, or of a helper of it, if this optimizer's is not torch's."""
    classes = base.__mro__[: base.__mro__.index(Optimizer)]
    names = {name for each in classes for name in vars(each) if name.startswith("_")}
    for name in ("step", *sorted(name for name in names if not name.endswith("__"))):
        if _body(getattr(optimizer, name)) is not _body(getattr(base, name)):
            return name
    return None


def _body(function: Any) -> object:
    """Return a method without the wrappers that torch adds for hooks, schedulers and the like."""
    while True:
        function = getattr(function, "__func__", function)
        # A wrapper copies the `__module__` of what it wraps, so only its globals tell who made it.
        module = getattr(function, "__globals__", {}).get("__name__", "")
        if not (module.startswith("torch.") and hasattr(function, "__wrapped__")):
            return function
        function = function.__wrapped__


def _find_foreign_option(optimizer: Optimizer, rule: Rule) -> str | None:
    """Return the reason, if the optimizer has an option that the rule cannot follow."""
    has_option = _library.load().stepwellpy_has_option
    for group in optimizer.param_groups:
        for key in option_keys(optimizer.defaults):
            try:
                names = [name for name, _ in read_option(rule, key, optimizer.defaults, group)]
            except Unsupported as error:
                return str(error).partition(";")[0]
            if not all(has_option(rule.name.encode(), name.encode()) for name in names):
                return f"the shards' {rule.name} has no option {key!r}"
    return None


# ---- The library's description of a rule


def _describe(kind: type) -> _library.Rule | None:
    """Return the library's rule for one of torch's classes, whose name it has, or else None."""
    if getattr(torch.optim, kind.__name__, None) is not kind:
        return None
    name, rule = kind.__name__.lower().encode(), _library.Rule()
    return rule if _library.load().stepwell_describe_rule(name, rule, None) == _library.OK else None


def _scalar_names(rule: _library.Rule) -> tuple[str, ...]:
    return tuple(name.decode() for name in rule.scalars[: rule.scalar_count])


def _state_keys(rule: _library.Rule) -> frozenset[str]:
    moments = (moment.name.decode() for moment in rule.moments[: rule.moment_count])
    return frozenset(("step", *moments, *_scalar_names(rule)))


@functools.cache
def _all_state_keys() -> frozenset[str]:
    rules = (_describe(kind) for _, kind in inspect.getmembers(torch.optim, inspect.isclass))
    return frozenset(key for rule in rules if rule for key in _state_keys(rule))


# ---- Options


def option_keys(defaults: Mapping[str, Any]) -> list[str]:
    """Return the keys of a parameter group that decide the maths of its step."""
    return [key for key in defaults if key not in _IMPLEMENTATION_KEYS]


def read_option(
    rule: Rule, key: str, defaults: Mapping[str, Any], group: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Yield a group's value under the library's names, where `betas` is beta1 and beta2."""
    value = defaults[key] if key == _INITIAL_SUM else group.get(key)
    if key == "adjust_lr_fn" and rule.name == "muon":
        yield key, _number_adjustment(value)
    elif key == "eps" and rule.name == "adafactor" and isinstance(value, tuple | list):
        for position, item in enumerate(value, start=1):
            is_default = position == 1 and item is None
            yield f"eps{position}", _machine_epsilon(group) if is_default else item
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value, start=1):
            yield f"{key.removesuffix('s')}{position}", item
    else:
        yield key, value


def _number_adjustment(name: object) -> int:
    if isinstance(name, str | None) and name in _ADJUSTMENTS and _has_adjustment(name):
        return _ADJUSTMENTS[name]
    known = ", ".join(repr(each) for each in _ADJUSTMENTS if _has_adjustment(each))
    raise Unsupported(f"the shards' muon has no adjust_lr_fn {name!r}; give one of {known}")


@functools.cache
def _has_adjustment(name: str | None) -> bool:
    """Whether this release of torch knows the name. In a group it would ignore one silently."""
    try:
        torch.optim.Muon([torch.zeros(1, 1, device="cpu")], adjust_lr_fn=name)
    except ValueError:
        return False
    return True


def _machine_epsilon(group: Mapping[str, Any]) -> float:
    """Return what torch's Adafactor takes for an eps1 of None: the epsilon of the group's type.

    With several types torch takes that of whichever parameter first has a gradient in each step.
    """
    trained = (each for each in group["params"] if is_unfrozen(each) and each.is_floating_point())
    dtype, *others = {parameter.dtype for parameter in trained} or {torch.float32}
    if others:
        raise Unsupported(
            "Adafactor's eps[0] is None in a group with parameters of several types, so it has no "
            "one value; give it a number, or give each type a group of its own"
        )
    return torch.finfo(dtype).eps
