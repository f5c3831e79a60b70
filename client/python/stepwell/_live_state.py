"""`optimizer.state`, whose entries are fetched when they are read and written back if they change.

Between two steps, the entries that were read are cached here, each with a fingerprint. A step
empties the cache. Any entry that the script still refers to is then fetched again into the same
tensors, since torch would have updated its own in place.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepwell._comparison import Ranks, Topic, digest
from stepwell._model import Model
from stepwell._state import State, fetch_steps
from stepwell._state_dict import Entry, reduce_mapping
from stepwell._state_transfer import StateTransfer
from stepwell._tensor_binding import TensorBinding, as_stored, is_one_array
from stepwell._trainer import Trainer
from stepwell._wrapped import Wrapped, WrappedOptimizers

_Fingerprint = dict[str, object]


class _Entry(dict[str, Any]):
    """A dict that can be weakly referred to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_mapping(self)


class LiveState(MutableMapping[Any, Any]):
    """The `state` of one optimizer that the shards run.

    It behaves as torch's defaultdict, except that a parameter with an empty entry is not a key.
    """

    def __init__(
        self,
        wrapped: Wrapped,
        optimizers: WrappedOptimizers,
        transfer: StateTransfer,
        model: Model,
        trainer: Trainer,
        before_fetch: Callable[[], None],
    ) -> None:
        self._wrapped = wrapped
        self._optimizers = optimizers
        self._rule = optimizers.on_shards[wrapped]
        self._transfer = transfer
        self._model = model
        self._trainer = trainer
        self._before_fetch = before_fetch
        # The entries that were read or written since the last step.
        self._entries: dict[TensorBinding, Entry] = {}
        self.held = MappingProxyType(self._entries)
        """The entries that are in this process's memory now. Reading this fetches nothing."""
        # The fingerprint of each entry as the job has it.
        self._fingerprints: dict[TensorBinding, _Fingerprint] = {}
        # A script may keep values of its own in the state, within a parameter's entry or under
        # another key. Those stay on this rank.
        self._own_values: dict[TensorBinding, Entry] = {}
        self._own_entries: dict[Any, Any] = {}

    def _binding_of(self, key: object) -> TensorBinding | None:
        binding = self._model.binding_of(key) if isinstance(key, Tensor) else None
        if binding is None or not binding.can_train:
            return None
        if binding in self._entries:
            return binding
        return (
            binding if self._optimizers.owner_of(binding.tensor) in (self._wrapped, None) else None
        )

    # ---- The mapping

    def __getitem__(self, key: Any) -> Any:
        if (binding := self._binding_of(key)) is None:
            return self._own_entries.setdefault(key, {})
        self._fetch([binding])
        return self._entries[binding]

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._before_fetch()
        if (binding := self._binding_of(key)) is None:
            self._own_entries[key] = entry
        else:
            self._entries[binding] = entry

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if (binding := self._binding_of(key)) is None:
            del self._own_entries[key]
        else:
            self._entries[binding] = _Entry()

    def __contains__(self, key: object) -> bool:
        return bool(self[key]) if self._binding_of(key) else key in self._own_entries

    def __iter__(self) -> Iterator[Any]:
        self._fetch(self._transfer.bindings(self._wrapped))
        bindings = sorted(self._entries, key=lambda binding: binding.index)
        return iter(
            [
                *(binding.tensor for binding in bindings if self._entries[binding]),
                *self._own_entries,
            ]
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        """Fetch as little as possible, since torch.distributed.checkpoint asks for every save."""
        if self._own_entries or self._own_values or any(self._entries.values()):
            return True
        self._before_fetch()
        steps = fetch_steps(self._trainer, self._transfer.bindings(self._wrapped))
        unread = [
            binding for binding, count in steps.items() if count and binding not in self._entries
        ]
        smallest = min(unread, key=lambda binding: binding.elements, default=None)
        return bool(smallest and self[smallest.tensor]) or len(self) > 0

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_mapping(self)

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
        bindings = (*self._transfer.bindings(self._wrapped), *self._own_values, *self._entries)
        self._entries.update((binding, _Entry()) for binding in bindings)

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """Do what assigning to `optimizer.state` does."""
        if entries is not self:
            self.clear()
            self.update(entries)

    # ---- The job's side

    def _fetch(self, bindings: Sequence[TensorBinding]) -> None:
        self._before_fetch()
        if unread := [binding for binding in bindings if binding not in self._entries]:
            for binding, entry in self._transfer.fetch(self._wrapped, unread).items():
                self._entries[binding] = _Entry(entry | self._own_values.get(binding, {}))
                self._fingerprints[binding] = self._fingerprint(entry)

    def _fingerprint(self, entry: Entry) -> _Fingerprint:
        """Return a value that changes when the rule's part of the entry does.

        Moving a moment to another device, or making a count a plain number, is no change.
        """
        fingerprint: _Fingerprint = {}
        for name in sorted(entry.keys() & self._rule.reserved_keys):
            value = entry[name]
            if not isinstance(value, Tensor) or not is_one_array(value) or value.is_meta:
                fingerprint[name] = float(value) if isinstance(value, int) else value
            elif name not in self._rule.moments and value.numel() == 1:
                fingerprint[name] = float(value)
            else:
                dense = as_stored(value.detach()).to(self._model.device, torch.float32)
                fingerprint[name] = value.shape, self._model.checksum_tensors([dense])
        return fingerprint

    def find_changes(self) -> dict[TensorBinding, _Fingerprint]:
        """Return the new fingerprints of the entries that differ from the job's."""
        if not self._entries:
            return {}
        # What counts as a change must not depend on whether this rank read before it wrote.
        if unread := [binding for binding in self._entries if binding not in self._fingerprints]:
            for binding, entry in self._transfer.fetch(self._wrapped, unread).items():
                self._fingerprints[binding] = self._fingerprint(entry)
        found = {binding: self._fingerprint(entry) for binding, entry in self._entries.items()}
        return {
            binding: each for binding, each in found.items() if each != self._fingerprints[binding]
        }

    def overrides(self) -> dict[Any, Any]:
        """Return the entries, by key, that a state dict must have in place of the job's."""
        self._fetch(list(self._own_values))
        changed = self.find_changes()
        bindings = (
            s for s, entry in self._entries.items() if s in changed or self._own_part(entry)
        )
        return {
            **{binding.tensor: dict(self._entries[binding]) for binding in bindings},
            **self._own_entries,
        }

    def disown(self, binding: TensorBinding) -> None:
        """Have the job's entry, which is another optimizer's, replaced by this one's, if any."""
        self._entries.setdefault(binding, _Entry())
        self._fingerprints[binding] = {"owner": "another optimizer"}

    def adopt_own_values(self, entries: Mapping[Any, Any]) -> None:
        """After a load, replace the script's own values with those in the loaded `entries`."""
        self.refresh()
        self._own_entries = {k: entry for k, entry in entries.items() if not self._binding_of(k)}
        self._own_values = {
            binding: own
            for key, entry in entries.items()
            if (binding := self._binding_of(key)) and (own := self._own_part(entry))
        }
        for binding, entry in self._entries.items():
            for name in self._own_part(entry):
                del entry[name]
            entry.update(self._own_values.get(binding, {}))

    def refresh(self) -> None:
        """Empty the cache, and update the entries and tensors that the script still refers to.

        Call it whenever the job's state has changed.
        """
        if not self._entries:
            return
        kept = {binding: self._release_entry(binding) for binding in list(self._entries)}
        self._fingerprints.clear()
        alive = {
            binding: (names, references)
            for binding, (names, references) in kept.items()
            if any(find() is not None for find in references)
        }
        if not alive:
            return
        for binding, fetched in self._transfer.fetch(self._wrapped, list(alive)).items():
            names, (find_entry, *find_tensors) = alive[binding]
            for name, find_tensor in zip(names, find_tensors, strict=True):
                tensor, new = find_tensor(), fetched.get(name)
                if tensor is not None and new is not None and tensor.shape == new.shape:
                    tensor.detach().copy_(new)
                    fetched[name] = tensor
            entry = _Entry() if (existing := find_entry()) is None else existing
            entry.clear()
            entry.update(fetched | self._own_values.get(binding, {}))
            self._entries[binding] = entry
            self._fingerprints[binding] = self._fingerprint(entry)

    def _release_entry(self, binding: TensorBinding) -> tuple[list[str], list[Callable[[], Any]]]:
        """Uncache an entry. Return its tensors' names, and weak references to it and to them."""
        entry = self._entries.pop(binding)
        if own := self._own_part(entry):
            self._own_values[binding] = own
        else:
            self._own_values.pop(binding, None)
        names = [n for n in entry.keys() & self._rule.reserved_keys if isinstance(entry[n], Tensor)]
        find_entry = weakref.ref(entry) if isinstance(entry, _Entry) else lambda: None
        return names, [find_entry, *(_refer_weakly(entry[name]) for name in names)]

    def _own_part(self, entry: Entry) -> Entry:
        """Return the values of an entry that are the script's own, and no rule's."""
        return {name: entry[name] for name in entry if name not in self._rule.reserved_keys}


class LiveStates(dict[Wrapped, LiveState]):
    """The LiveState of each optimizer that the shards run. The job takes their changes as one."""

    def __init__(
        self,
        optimizers: WrappedOptimizers,
        transfer: StateTransfer,
        model: Model,
        trainer: Trainer,
        ranks: Ranks,
        before_fetch: Callable[[], None],
    ) -> None:
        for wrapped in optimizers.on_shards:
            self[wrapped] = LiveState(wrapped, optimizers, transfer, model, trainer, before_fetch)
        self._transfer = transfer
        self._trainer = trainer
        self._ranks = ranks
        self._model = model
        # The last optimizer of each parameter, as of the groups that gave `_trained`.
        self._owners = self._find_owners()
        self._trained = model.trained

    def refresh(self) -> None:
        for state in self.values():
            state.refresh()

    def _find_owners(self) -> dict[TensorBinding, Wrapped]:
        return {each: wrapped for wrapped in self for each in self._transfer.bindings(wrapped)}

    def _follow_owners(self) -> None:
        """Drop the state of a parameter that has moved to another optimizer, as torch would."""
        owners = self._find_owners()
        moved = [
            each for each in owners if self._owners.get(each, owners[each]) is not owners[each]
        ]
        for binding, steps in fetch_steps(self._trainer, moved).items() if moved else ():
            if steps:
                self[owners[binding]].disown(binding)
        self._owners |= owners
        self._trained = self._model.trained

    def _find_changes(self) -> dict[TensorBinding, _Fingerprint]:
        if self._trained is not self._model.trained:
            self._follow_owners()
        changes: dict[TensorBinding, _Fingerprint] = {}
        for state in self.values():
            changes |= state.find_changes()
        return changes

    @property
    def is_changed(self) -> bool:
        return bool(self._find_changes())

    def agree_on_changes(self) -> State | None:
        """Return the whole state to load if the script has changed it, or else None.

        Raises Invalid on every rank unless all have made the same change.
        """
        if not (changes := self._find_changes()):
            return None
        if self._ranks.are_several:
            described = sorted((binding.index, repr(each)) for binding, each in changes.items())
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
        return self._transfer.read_entries(self)._replace(step_count=self._trainer.step_count)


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
