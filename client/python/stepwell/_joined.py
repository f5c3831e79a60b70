"""Shows the groups, the state and the state dicts of several optimizers as those of one.

A joined state dict numbers the parameters on through all the groups. The first optimizer's other
keys, at the top level and in "state", stay where they are. Those of the later optimizers could
collide with them, and go under "stepwell":

    "stepwell": {"optimizers": {1: {"state": {"its own key": ...}, "a hook's key": ...}}}
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn, SupportsIndex

from torch import Tensor
from torch.optim import Optimizer

from stepwell._errors import Invalid
from stepwell._groups import Groups
from stepwell._state_dict import (
    OUR_KEY,
    check_groups,
    check_keys_are_listed,
    check_mapping,
    read_step_count,
    reduce_mapping,
    with_our_key,
)

StateDict = dict[str, Any]

AMBIGUOUS_GROUPS = (
    "this ShardedOptimizer wraps several optimizers, and cannot tell whose groups are meant; "
    "change the param_groups of the wrapped optimizer, or call its add_param_group"
)


class JoinedGroups(list[dict[str, Any]]):
    """The groups of several optimizers. A script may change each group, but not the list."""

    def refill(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__setitem__(slice(None), groups)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Invalid(AMBIGUOUS_GROUPS)

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __delitem__ = __iadd__ = __imul__ = __setitem__ = _refuse

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)


class JoinedState(MutableMapping[Any, Any]):
    """The `state` of several optimizers. A key that none of them has goes to the first."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def _state_of(self, key: object) -> Any:
        for optimizer in self._optimizers:
            listed = (id(each) for group in optimizer.param_groups for each in group["params"])
            if id(key) in listed if isinstance(key, Tensor) else key in optimizer.state:
                return optimizer.state
        return self._optimizers[0].state

    @property
    def held(self) -> dict[Any, Any]:
        """The entries that are in this process's memory now. Reading this fetches nothing."""
        states = (getattr(each.state, "held", each.state) for each in self._optimizers)
        return {key: entry for state in states for key, entry in state.items()}

    def __getitem__(self, key: Any) -> Any:
        return self._state_of(key)[key]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._state_of(key)[key] = entry

    def __delitem__(self, key: Any) -> None:
        del self._state_of(key)[key]

    def __contains__(self, key: object) -> bool:
        return key in self._state_of(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(dict.fromkeys(key for each in self._optimizers for key in each.state))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return any(optimizer.state for optimizer in self._optimizers)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_mapping(self)

    # Mapping's own versions of these three expect a KeyError, which a defaultdict never raises.

    def get(self, key: Any, default: Any = None) -> Any:
        return self._state_of(key).get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self._state_of(key).pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._state_of(key).setdefault(key, default)

    def clear(self) -> None:
        for optimizer in self._optimizers:
            optimizer.state.clear()

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """Do what assigning to `optimizer.state` does."""
        if entries is not self:
            self.clear()
            self.update(entries)


def join_state_dicts(saved: Sequence[object], groups: Sequence[Groups]) -> StateDict:
    """Return one state dict for these, which are of optimizers with these groups."""
    if len(saved) != len(groups):
        raise Invalid(
            f"the list has {len(saved)} state dicts, for {len(groups)} optimizers; pass one for "
            "each, in their order"
        )
    parts = list(map(copy_state_dict, saved))
    if len(parts) == 1:
        return parts[0]
    joined: StateDict = {"state": {}, "param_groups": []}
    masters: dict[int, Tensor] = {}
    later: dict[int, StateDict] = {}
    numbers = itertools.count()
    for index, (part, own_groups) in enumerate(zip(parts, groups, strict=True)):
        saved_groups = check_groups(part, own_groups)
        new_key = {key: next(numbers) for group in saved_groups for key in group["params"]}
        for group in saved_groups:
            joined["param_groups"].append({**group, "params": [*map(new_key.get, group["params"])]})
        entries = check_mapping("'state'", part["state"])
        joined["state"] |= {new_key[key]: entries[key] for key in entries if key in new_key}
        masters |= {new_key[key]: each for key, each in _read_masters(part, new_key).items()}

        others = {key: part[key] for key in part if key not in ("state", "param_groups", OUR_KEY)}
        own_entries = {key: entries[key] for key in entries if key not in new_key}
        check_keys_are_listed("state", (key for key in own_entries if isinstance(key, int)), ())
        if index == 0:
            joined["state"] |= own_entries
            joined |= others
        elif own_entries or others:
            later[index] = {"state": own_entries, **others}
    step_count = max(map(read_step_count, parts))
    return with_our_key(joined, step_count, masters=masters, optimizers=later)


def split_state_dict(saved: object, groups: Sequence[Groups]) -> list[StateDict]:
    """Undo join_state_dicts."""
    joined = copy_state_dict(saved)
    if len(groups) == 1:
        return [joined]
    saved_groups = check_groups(joined, [group for own_groups in groups for group in own_groups])
    listed = {key for group in saved_groups for key in group["params"]}
    entries = check_mapping("'state'", joined["state"])
    masters = _read_masters(joined, listed)
    ours = joined.pop(OUR_KEY, {})
    later = check_mapping("'optimizers'", ours.get("optimizers", {}))
    first = {**joined, "state": {key: entries[key] for key in entries if key not in listed}}

    parts, remaining = [], iter(saved_groups)
    for index, own_groups in enumerate(groups):
        part = dict(check_mapping("'optimizers'", later.get(index, {})) if index else first)
        own = list(itertools.islice(remaining, len(own_groups)))
        new_key = {key: n for n, key in enumerate(k for group in own for k in group["params"])}
        part["param_groups"] = [{**g, "params": [*map(new_key.get, g["params"])]} for g in own]
        own_entries = check_mapping("'state'", part.get("state", {}))
        check_keys_are_listed("state", (key for key in own_entries if isinstance(key, int)), ())
        part["state"] = {
            **own_entries,
            **{n: entries[k] for k, n in new_key.items() if k in entries},
        }
        part[OUR_KEY] = {"masters": {n: masters[k] for k, n in new_key.items() if k in masters}}
        if "step_count" in ours:
            part[OUR_KEY]["step_count"] = ours["step_count"]
        parts.append(part)
    return parts


def _read_masters(saved: StateDict, listed: Container[object]) -> Mapping[Any, Tensor]:
    ours = check_mapping(repr(OUR_KEY), saved.get(OUR_KEY, {}))
    masters = check_mapping("'masters'", ours.get("masters", {}))
    check_keys_are_listed("masters", masters, listed)
    return masters


def copy_state_dict(saved: object) -> StateDict:
    if not isinstance(saved, Mapping):
        raise Invalid(f"the state is a {type(saved).__name__}; pass a state_dict()")
    return dict(saved)
