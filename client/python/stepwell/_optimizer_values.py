"""Finds all that an optimizer which runs in the trainers keeps from step to step, and restores it.

`state_dict` alone would not do: torch's load converts tensors to their parameters' types, and
classes leave attributes out. So this reads the object itself, any optimizers inside it, and the
attributes of any helper objects that those hold, such as a schedule.

A value in `param_groups`, or an attribute, may be the optimizer's or the script's. A step count is
the optimizer's, and a resume must bring it back. A learning rate is the script's, and a resume must
leave it alone, as it does for a rule on the shards. A value is the optimizer's if any of these
holds:

- Its `step` has changed it.
- It has left its default, although the constructor has no argument for it. A load does that.
- It is the `train_mode` of a schedule-free optimizer, which says what the weights mean.
"""

import contextlib
import inspect
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell import _torch
from stepwell._errors import Invalid

_MODE = "train_mode"
# Schedulers set these, whatever the constructor calls them.
_SCHEDULED = frozenset({"lr", "betas", "momentum", "weight_decay"})


class Place(NamedTuple):
    """Where an optimizer keeps one value."""

    part: int
    """The optimizer's index in `find_parts`."""
    kind: str
    """One of "state", "group", "attribute", "helper", "master" and "state_dict"."""
    key: Any
    """For "helper", the attributes, keys and indices that lead to the value from the optimizer."""
    group: int = 0

    @property
    def is_mode(self) -> bool:
        return self.kind in ("group", "attribute") and self.key == _MODE

    @property
    def last_key(self) -> Any:
        """The value's key in the container that holds it."""
        return self.key[-1] if self.kind == "helper" else self.key

    def describe(self, key: str) -> str:
        """Return the end of a path to the value. `key` stands for the place's key."""
        part = f".{self.part}" if self.part else ""
        kind = f"group.{self.group}" if self.kind == "group" else self.kind
        return f"{part}/{kind}/{key}"


Values = dict[Place, Any]


def is_optimizer(value: object) -> TypeGuard[Optimizer]:
    """Whether it can be stepped as one. Some wrappers do not derive from torch's class."""
    return not isinstance(value, type) and all(
        inspect.getattr_static(value, name, None) is not None for name in ("param_groups", "step")
    )


def find_parts(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizer and all that it holds, such as the base optimizer of a Lookahead."""
    parts = [optimizer]
    for part in parts:
        for name, value in vars(part).items():
            if name in ("state", "param_groups"):
                continue
            for each in _contents(value):
                if is_optimizer(each) and not any(each is other for other in parts):
                    parts.append(each)
    return parts


def _contents(value: object) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else (value,)


def _holds_helper(value: object, outer: set[int]) -> bool:
    """Whether it is, or contains, an object whose attributes may hold an optimizer's state.

    The standard library's objects, such as loggers and functions, hold none. Nor does a
    ShardedOptimizer, or the object of the script's that owns one.
    """
    if isinstance(value, dict | list | tuple):
        inner = outer | {id(value)}
        return id(value) not in outer and any(_holds_helper(v, inner) for v in _contents(value))
    if not hasattr(value, "__dict__") or isinstance(value, Tensor | type | types.ModuleType):
        return False
    if any(isinstance(each, _torch.AlwaysStepped) for each in (value, *vars(value).values())):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, types.SimpleNamespace) or package not in sys.stdlib_module_names


def _as_table(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple) else vars(holder)


def _items(holder: object) -> Iterable[tuple[Any, Any]]:
    table = _as_table(holder)
    return table.items() if isinstance(table, dict) else enumerate(table)


class OptimizerValues:
    """Reads and writes the values that are one optimizer's own."""

    def __init__(self, optimizer: Optimizer) -> None:
        # A hook of the optimizer may refer to the ShardedOptimizer, which must stay collectable.
        parts = find_parts(optimizer)
        self._parts = [weakref.ref(part) for part in parts]
        self.class_names = " over ".join(type(part).__name__ for part in parts)
        self._arguments = _SCHEDULED.union(*(_find_arguments(type(part)) for part in parts))
        self._own: set[tuple[int, str, Any]] = set()
        # Restored values of groups that the script has yet to add again.
        self._of_later_groups: Values = {}
        self.is_loading = False
        self.is_lost = False
        """Whether the state was dropped, because a failed step had left it ahead of the job's."""

    @property
    def exists(self) -> bool:
        return all(find() is not None for find in self._parts)

    @property
    def parts(self) -> list[Any]:
        return [find() for find in self._parts]

    # ---- Reading

    def find_parameters(self) -> list[Tensor]:
        return [parameter for part in self.parts for parameter in _parameters(part)]

    def _find_masters(self) -> dict[Place, Tensor]:
        """Return the tensors that inner optimizers step in place of the model's parameters."""
        outer, *inner = self.parts
        seen = set(map(id, _parameters(outer)))
        return {
            Place(index, "master", position): tensor
            for index, part in enumerate(inner, start=1)
            for position, tensor in enumerate(_parameters(part))
            if id(tensor) not in seen
        }

    def read_own(self) -> Values:
        """Return every value that is the optimizer's own. None is a copy."""
        self._place_later_groups()
        values: Values = {}
        for index, state in self._find_states().items():
            # Merely reading torch's defaultdict leaves an empty entry.
            entries = ((k, v) for k, v in state.items() if not isinstance(v, dict) or v)
            values |= {Place(index, "state", key): entry for key, entry in entries}
        values |= {place: tensor.detach() for place, tensor in self._find_masters().items()}
        values |= {place: each for place, each in self.read_all().items() if self._is_own(place)}
        return values | self.read_extras() | self._of_later_groups

    def read_others(self) -> Values:
        """Return the values in groups and attributes that are not known to be the optimizer's."""
        self._place_later_groups()
        return {place: each for place, each in self.read_all().items() if not self._is_own(place)}

    def read_options(self) -> dict[str, list[Any]]:
        """Return each option that the script sets, with its value in each group."""
        options: dict[str, list[Any]] = {"class": [self.class_names], _MODE: [self.mode]}
        defaults = [getattr(part, "defaults", {}) for part in self.parts]
        for place, value in self.read_others().items():
            if place.kind == "group" and any(place.key in each for each in defaults):
                options.setdefault(place.key, []).append(value)
        return options

    def claim(self, places: Iterable[Place]) -> None:
        """Count these values as the optimizer's from now on, in every group."""
        kinds = ("group", "attribute", "helper")
        self._own.update(place[:3] for place in places if place.kind in kinds)

    def _is_own(self, place: Place) -> bool:
        return place.is_mode or place[:3] in self._own

    def _find_states(self) -> dict[int, Any]:
        """Return each part's `state`, but only once if parts share one."""
        states: dict[int, Any] = {}
        for index, part in enumerate(self.parts):
            state = getattr(part, "state", None)
            if state is not None and not any(state is other for other in states.values()):
                states[index] = state
        return states

    def read_all(self) -> Values:
        """Return the values of every group and attribute, and claim any that a load has set."""
        parts, values, seen = self.parts, {}, set()
        names = ("state", "param_groups", "defaults")
        shared = {
            id(getattr(part, name)) for part in parts for name in names if hasattr(part, name)
        }
        for index, part in enumerate(parts):
            for name, value in vars(part).items():
                if id(value) not in shared and not _torch.is_optimizer_bookkeeping(name):
                    values[Place(index, "attribute", name)] = value
            defaults = getattr(part, "defaults", {})
            for number, group in enumerate(part.param_groups):
                if id(group) in seen:
                    continue
                seen.add(id(group))
                values |= {
                    Place(index, "group", k, number): group[k] for k in group if k != "params"
                }
                hidden = (defaults.keys() & group.keys()) - self._arguments
                self.claim(
                    Place(index, "group", k) for k in hidden if _differ(group[k], defaults[k])
                )
        return values | self._read_helpers(values, shared | seen | set(map(id, parts)))

    def _read_helpers(self, holders: Values, seen: set[int]) -> Values:
        """Return the values within the helper objects that `holders` lead to, and `seen` lacks."""
        parameters = set(map(id, self.find_parameters()))

        def walk(path: tuple[Any, ...], value: object) -> Iterator[tuple[tuple[Any, ...], Any]]:
            if id(value) in seen or not _holds_helper(value, set()):
                return
            seen.add(id(value))
            # The job has the tensors of the model already.
            if isinstance(value, nn.Module) and parameters & set(map(id, value.parameters())):
                return
            for key, each in _items(value):
                if id(each) not in seen and not _torch.is_optimizer_bookkeeping(key):
                    yield (*path, key), each
                    yield from walk((*path, key), each)

        values: Values = {}
        for place, holder in holders.items():
            group = ("param_groups", place.group) if place.kind == "group" else ()
            for path, value in walk((*group, place.key), holder):
                values[Place(place.part, "helper", path)] = value
        return values

    def read_extras(self) -> Values:
        """Return what a class's own `state_dict` adds to torch's."""
        optimizer = self.parts[0]
        if getattr(type(optimizer), "state_dict", Optimizer.state_dict) is Optimizer.state_dict:
            return {}
        with _torch.without_state_dict_hooks(self.parts), contextlib.suppress(NotImplementedError):
            saved = optimizer.state_dict()
            keys = (key for key in saved if key not in ("state", "param_groups"))
            return {Place(0, "state_dict", key): saved[key] for key in keys}
        return {}

    # ---- Writing

    def write(self, values: Values, initial: Mapping[Place, Any]) -> None:
        """Replace the optimizer's own values. Any that `values` lacks go back to `initial`."""
        self.claim(values)
        for state in self._find_states().values():
            state.clear()
        known = {**initial, **values}
        if extras := {place.key: known[place] for place in known if place.kind == "state_dict"}:
            self._load_extras(extras)
        self._of_later_groups = {}
        for place in self.read_all():
            if self._is_own(place) and place not in values:
                self._reset(place, initial)
        for state in self._find_states().values():
            state.clear()
        masters = self._find_masters()
        for place, value in values.items():
            if place.kind == "master":
                masters[place].detach().copy_(value)
            elif place.kind != "state_dict":
                self._put(place, value)

    def _load_extras(self, extras: Mapping[Any, Any]) -> None:
        parts = self.parts
        with _torch.without_state_dict_hooks(parts):
            self._load({**parts[0].state_dict(), **extras})

    def load(self, state_dict: dict[str, Any], undo: contextlib.ExitStack) -> None:
        """Call `load_state_dict`, and give `undo` the means to take that back."""
        undo.callback(self.write, self.read_own(), {})
        for group in (group for part in self.parts for group in part.param_groups):
            undo.callback(_replace_contents, group, dict(group))
        try:
            loaded = self._load(state_dict)
        except (KeyError, ValueError) as error:
            raise Invalid(
                f"{self.class_names} cannot load the dict ({error!r}); pass what the state_dict() "
                "of such an optimizer gave, with the same groups"
            ) from error
        for group, new in loaded:
            group.update(new)

    def _load(self, state_dict: dict[str, Any]) -> list[tuple[Any, Any]]:
        """Load all but the groups, and return each group with the one that was to replace it.

        Schedulers and the job hold the groups, so these must stay the same dicts.
        """
        kept = [(part, part.param_groups) for part in self.parts if "param_groups" in vars(part)]
        self.is_loading = True
        try:
            self.parts[0].load_state_dict(state_dict)
            return [pair for part, old in kept for pair in zip(old, part.param_groups, strict=True)]
        finally:
            self.is_loading = False
            for part, groups in kept:
                part.param_groups = groups

    def _find_table(self, place: Place) -> Any:
        """Return the container that holds the place, or None if its group does not exist."""
        part = self.parts[place.part]
        if place.kind == "group":
            return part.param_groups[place.group] if place.group < len(part.param_groups) else None
        if place.kind != "helper":
            return part.state if place.kind == "state" else vars(part)
        name, *keys, _ = place.key
        if name == "param_groups" and keys[0] >= len(part.param_groups):
            return None
        holder = getattr(part, name)
        for key in keys:
            holder = _as_table(holder)[key]
        return _as_table(holder)

    def _put(self, place: Place, value: object) -> None:
        if (table := self._find_table(place)) is None:
            self._of_later_groups[place] = value
        else:
            table[place.last_key] = value

    def _reset(self, place: Place, initial: Mapping[Place, Any]) -> None:
        defaults = getattr(self.parts[place.part], "defaults", {})
        if place in initial:
            self._put(place, initial[place])
        elif place.kind == "group" and place.key in defaults:
            self._put(place, defaults[place.key])
        elif not place.is_mode:
            del self._find_table(place)[place.last_key]

    def _place_later_groups(self) -> None:
        waiting, self._of_later_groups = self._of_later_groups, {}
        for place, value in waiting.items():
            self._put(place, value)

    # ---- Schedule-free optimizers

    @property
    def mode(self) -> bool | None:
        """Whether `train` was called last, or `eval`. None if the class has no such modes."""
        optimizer = self.parts[0]
        if not (hasattr(optimizer, "train") and hasattr(optimizer, "eval")):
            return None
        tables = (each for part in self.parts for each in (vars(part), *part.param_groups))
        return next((bool(table[_MODE]) for table in tables if _MODE in table), None)

    def set_mode(self, is_training: bool) -> None:
        """Call `train` or `eval`, which changes the weights too."""
        optimizer = self.parts[0]
        (optimizer.train if is_training else optimizer.eval)()


def _replace_contents(group: dict[str, Any], contents: Mapping[str, Any]) -> None:
    group.clear()
    group.update(contents)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _find_arguments(kind: type) -> frozenset[str]:
    """Return the names of the arguments of a class's constructor, and of its bases'."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    functions = filter(inspect.isfunction, constructors)
    return frozenset(name for each in functions for name in inspect.signature(each).parameters)


def _differ(value: object, default: object) -> bool:
    return value is not default and repr(value) != repr(default)
