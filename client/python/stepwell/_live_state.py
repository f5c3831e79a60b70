"""`optimizer.state`, whose entries are fetched when they are read and written back if they change.

Between two steps the entries that were read are kept here, with a fingerprint of each. After a
step they are let go. Any that the script still refers to are fetched again, into the same tensors,
as torch's own would have been updated in place.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepwell._comparison import Ranks, Topic, digest
from stepwell._model import Model
from stepwell._rule import all_state_keys
from stepwell._slot import Slot, as_stored, is_one_array
from stepwell._state import State
from stepwell._state_dict import Entry
from stepwell._trainer import Trainer
from stepwell._transfer import Transfer

_Fingerprint = dict[str, object]


class _Entry(dict[str, Any]):
    """A dict that can be weakly referred to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self)


def _reduce(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    """Copy and pickle as an OrderedDict, since torch.load refuses to call `dict` itself."""
    return OrderedDict, (), None, None, iter(dict(mapping).items())


class LiveState(MutableMapping[Any, Any]):
    """Behaves as torch's defaultdict, except that a parameter with an empty entry is not a key."""

    def __init__(
        self,
        transfer: Transfer,
        model: Model,
        trainer: Trainer,
        ranks: Ranks,
        before_fetch: Callable[[], None],
    ) -> None:
        self._transfer = transfer
        self._model = model
        self._trainer = trainer
        self._ranks = ranks
        self._before_fetch = before_fetch
        # The entries that were read or written since the last step.
        self._entries: dict[Slot, Entry] = {}
        self.held = MappingProxyType(self._entries)
        """What is in this process's memory now. Reading it fetches nothing."""
        # Of each as the job has it.
        self._fingerprints: dict[Slot, _Fingerprint] = {}
        # What scripts keep in the state besides the rule's values. It stays on this rank.
        self._own_values: dict[Slot, Entry] = {}
        self._own_entries: dict[Any, Any] = {}

    def _slot_of(self, key: object) -> Slot | None:
        slot = self._model.slot_of(key) if isinstance(key, Tensor) else None
        return slot if slot and slot.can_train else None

    # ---- The mapping

    def __getitem__(self, key: Any) -> Any:
        if (slot := self._slot_of(key)) is None:
            return self._own_entries.setdefault(key, {})
        self._fetch([slot])
        return self._entries[slot]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._before_fetch()
        if (slot := self._slot_of(key)) is None:
            self._own_entries[key] = entry
        else:
            self._entries[slot] = entry

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if (slot := self._slot_of(key)) is None:
            del self._own_entries[key]
        else:
            self._entries[slot] = _Entry()

    def __contains__(self, key: object) -> bool:
        return bool(self[key]) if self._slot_of(key) else key in self._own_entries

    def __iter__(self) -> Iterator[Any]:
        self._fetch(self._transfer.slots())
        slots = sorted(self._entries, key=lambda slot: slot.index)
        return iter([*(slot.tensor for slot in slots if self._entries[slot]), *self._own_entries])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        """torch.distributed.checkpoint asks this for every save, so it fetches little."""
        if self._own_entries or self._own_values or any(self._entries.values()):
            return True
        self._before_fetch()
        steps = self._transfer.fetch_steps(self._transfer.slots())
        unread = [slot for slot, count in steps.items() if count and slot not in self._entries]
        smallest = min(unread, key=lambda slot: slot.elements, default=None)
        return bool(smallest and self[smallest.tensor]) or len(self) > 0

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        entry = self.get(key)
        del self[key]
        return entry

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        self._before_fetch()
        self._own_entries.clear()
        slots = (*self._transfer.slots(), *self._own_values, *self._entries)
        self._entries.update((slot, _Entry()) for slot in slots)

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """Do what assigning to `optimizer.state` does."""
        if entries is not self:
            self.clear()
            self.update(entries)

    # ---- The job's side

    def _fetch(self, slots: Sequence[Slot]) -> None:
        self._before_fetch()
        if unread := [slot for slot in slots if slot not in self._entries]:
            for slot, entry in self._transfer.fetch(unread).items():
                self._entries[slot] = _Entry(entry | self._own_values.get(slot, {}))
                self._fingerprints[slot] = self._fingerprint(entry)

    def _fingerprint(self, entry: Entry) -> _Fingerprint:
        """Moving a moment to another device, or making a count a plain number, is no change."""
        fingerprint: _Fingerprint = {}
        for name in sorted(entry.keys() & all_state_keys()):
            value = entry[name]
            if not isinstance(value, Tensor) or not is_one_array(value) or value.is_meta:
                fingerprint[name] = float(value) if isinstance(value, int) else value
            elif name not in self._transfer.rule.moments and value.numel() == 1:
                fingerprint[name] = float(value)
            else:
                dense = as_stored(value.detach()).to(self._model.device, torch.float32)
                fingerprint[name] = value.shape, self._model.checksum_tensors([dense])
        return fingerprint

    def _find_changes(self) -> dict[Slot, _Fingerprint]:
        # What counts as a change must not depend on whether this rank read before it wrote.
        if unread := [slot for slot in self._entries if slot not in self._fingerprints]:
            for slot, entry in self._transfer.fetch(unread).items():
                self._fingerprints[slot] = self._fingerprint(entry)
        found = {slot: self._fingerprint(entry) for slot, entry in self._entries.items()}
        return {slot: each for slot, each in found.items() if each != self._fingerprints[slot]}

    def overrides(self) -> dict[Any, Any]:
        """Return the entries, by key, that a state dict must have in place of the job's."""
        self._fetch(list(self._own_values))
        changed = self._find_changes()
        slots = (s for s, entry in self._entries.items() if s in changed or _own_part(entry))
        return {**{slot.tensor: dict(self._entries[slot]) for slot in slots}, **self._own_entries}

    @property
    def is_changed(self) -> bool:
        return bool(self._find_changes())

    def agree_on_changes(self) -> State | None:
        """Return the whole state to load, if the script has changed any of it on every rank."""
        if not self._entries or not (changes := self._find_changes()):
            return None
        if self._ranks.are_several:
            described = sorted((slot.index, repr(each)) for slot, each in changes.items())
            answer = self._ranks.compare(
                Topic.STATE, str(digest(repr(described).encode())).encode()
            )
            if answer.counts and not answer.is_unanimous:
                self._ranks.fail(
                    f"optimizer.state was changed for {next(iter(changes)).name} on rank "
                    f"{self._ranks.own}, and not in the same way on every other; make the same "
                    "change on every rank, or call load_state_dict() on every rank to take the "
                    "lowest rank's"
                )
        state = self._transfer.read_entries(dict(self))
        return state._replace(step_count=self._trainer.step_count)

    def adopt_own_values(self, entries: Mapping[Any, Any]) -> None:
        """After a load: keep the values of the script's own that were loaded, and no others."""
        self.refresh()
        self._own_entries = {k: entry for k, entry in entries.items() if not self._slot_of(k)}
        self._own_values = {
            slot: own
            for key, entry in entries.items()
            if (slot := self._slot_of(key)) and (own := _own_part(entry))
        }
        for slot, entry in self._entries.items():
            for name in _own_part(entry):
                del entry[name]
            entry.update(self._own_values.get(slot, {}))

    def refresh(self) -> None:
        """Call when the job's state has changed."""
        if not self._entries:
            return
        kept = {slot: self._let_go(slot) for slot in list(self._entries)}
        self._fingerprints.clear()
        alive = {slot: each for slot, each in kept.items() if any(r() is not None for r in each[1])}
        for slot, fetched in (self._transfer.fetch(list(alive)) if alive else {}).items():
            names, (find_entry, *find_tensors) = alive[slot]
            for name, find_tensor in zip(names, find_tensors, strict=True):
                tensor, new = find_tensor(), fetched.get(name)
                if tensor is not None and new is not None and tensor.shape == new.shape:
                    tensor.detach().copy_(new)
                    fetched[name] = tensor
            entry = _Entry() if (held := find_entry()) is None else held
            entry.clear()
            entry.update(fetched | self._own_values.get(slot, {}))
            self._entries[slot] = entry
            self._fingerprints[slot] = self._fingerprint(entry)

    def _let_go(self, slot: Slot) -> tuple[list[str], list[Callable[[], Any]]]:
        """Return the names of the entry's tensors, and weak references to it and to them."""
        entry = self._entries.pop(slot)
        if own := _own_part(entry):
            self._own_values[slot] = own
        else:
            self._own_values.pop(slot, None)
        names = [n for n in entry.keys() & all_state_keys() if isinstance(entry[n], Tensor)]
        find_entry = weakref.ref(entry) if isinstance(entry, _Entry) else lambda: None
        return names, [find_entry, *(_refer_weakly(entry[name]) for name in names)]


def _refer_weakly(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Return a function that finds the tensor, or its memory if the script has kept only a view."""
    find_tensor = weakref.ref(tensor)
    if not is_one_array(tensor):
        return find_tensor
    find_storage = weakref.ref(tensor.untyped_storage())
    empty, layout = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())

    def find() -> Tensor | None:
        found, storage = find_tensor(), find_storage()
        return empty.set_(storage, *layout) if found is None and storage is not None else found

    return find


def _own_part(entry: Entry) -> Entry:
    return {name: value for name, value in entry.items() if name not in all_state_keys()}
