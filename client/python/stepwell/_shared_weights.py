"""Keeps a CPU trainer's parameters where co-located shards write them, which saves a copy a step.

The parameters lie in a copy-on-write view of that memory (common/shm/private_view.h). So the page
table shows whether a script has written to a parameter, by any means, and a step need not read the
parameter to find out.
"""

import mmap
import weakref
from collections.abc import Iterable

import torch

from stepwell import _library, _torch
from stepwell._slot import Slot, from_stored
from stepwell._trainer import Region, Trainer

_FIRST_PATIENCE_STEPS = 4


class SharedWeights:
    def __init__(self, trainer: Trainer | None) -> None:
        """With no trainer, every parameter stays where it is."""
        self._trainer = trainer
        self._region: Region | None = None
        self.places: dict[Slot, int] = {}
        """The parameters that follow the shards' writes, each with the address of those."""
        # A parameter that was edited comes back after so many steps with no edit. A script that
        # edits now and then doubles the number each time, since coming and going costs copies.
        self._patience = _FIRST_PATIENCE_STEPS
        self._quiet_steps: int | None = None
        # The memory that some tensor still uses, by its address.
        self._in_use: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def find_edited(self) -> list[Slot]:
        """Return the parameters that have stopped following, and must be given to `evict`."""
        slots = list(self.places)
        written = _library.find_written([slot.range for slot in slots])
        pairs = zip(slots, written, strict=True)
        return [slot for slot, is_written in pairs if is_written or not slot.is_bound()]

    def evict(self, slots: Iterable[Slot]) -> None:
        """Make these ordinary tensors, in place, so that any alias of them stays one."""
        for slot in slots:
            if self.places.pop(slot, None) is not None:
                slot.dense.data.view(-1).view(torch.uint8).add_(0)
                self.note_edit()

    def note_edit(self) -> None:
        self._quiet_steps = 0

    def move_to_new_region(self, trained: Iterable[Slot]) -> None:
        """Call once the trainer has a new place in the job, which may come with a new region."""
        region = self._trainer.share_weights() if self._trainer else None
        if region is None or self._region is None or region.handle != self._region.handle:
            self.evict(list(self.places))
            self._region = region
        self._admit(trained)

    def end_step(self, trained: Iterable[Slot]) -> None:
        if self._quiet_steps is None:
            return
        self._quiet_steps += 1
        if self._quiet_steps > self._patience:
            self._patience *= 2
            self._admit(trained)

    def _admit(self, slots: Iterable[Slot]) -> None:
        self._quiet_steps = None
        if self._region is None:
            return
        for slot in slots:
            shared, size = self._region.addresses[slot.index], slot.dense.nbytes
            # A smaller tensor could share a page with another.
            if not shared or slot in self.places or size < mmap.PAGESIZE or slot.staged:
                continue
            private = shared + self._region.view_offset
            # The script may have kept the parameter's earlier `.data`, which lies in this place.
            if slot.address != private and (private in self._in_use or not _can_move(slot)):
                continue
            self._view(shared, slot).copy_(slot.dense)
            _library.revert(private, size)
            _library.revert(shared, size)  # or the process's RSS would count each page twice
            if _library.find_written([(private, size)])[0]:
                continue  # Linux does not drop pages that are locked
            if slot.address != private:
                slot.tensor.data = from_stored(self._view(private, slot), slot.dtype)
                slot.bind()
            self.places[slot] = shared

    def _view(self, address: int, slot: Slot) -> torch.Tensor:
        assert self._region is not None
        self._in_use[address] = buffer = self._region.buffer(address, slot.dense.nbytes)
        return torch.frombuffer(buffer, dtype=slot.dense.dtype).view(slot.dense.shape)


def _can_move(slot: Slot) -> bool:
    """Whether the tensor is all of its memory, and no alias would be left behind there."""
    storage = slot.tensor.untyped_storage()
    if slot.tensor.nbytes != storage.nbytes() or storage.is_shared():
        return False
    # The slot's own alias is a view of a view if it is complex. A tensor that has moved before is
    # a view of a buffer, but `.data` does not keep that alive.
    own = 2 if slot.dense.dtype is slot.dtype else 3
    return _torch.count_storage_users(slot.tensor) == own
