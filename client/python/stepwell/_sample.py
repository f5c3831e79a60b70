"""Notices edits that raise no version, as those through `.data`, from a sample of the elements.

Comparing every element would cost as much as the step. The sample is every k-th in memory, for a
prime k, so that it does not keep to one column of a matrix.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepwell._slot import Slot

# A tensor gets the longest stride that leaves it this many elements.
_FEWEST_ELEMENTS = 32
_STRIDES = (4093, 2039, 1021, 509, 251, 127, 61, 31, 13, 7, 3)
_FORMATS_BY_SIZE: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}


class HostSample:
    """Some elements of each tensor, as they were when last taken. It keeps their memory alive.

    It reads them without torch, whose operators would take microseconds for each tensor.
    """

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._views = {slot: _spread(slot.tensor.detach()) for slot in slots if slot.elements}
        self._addresses = [view.data_ptr() for view in self._views.values()]
        self._memories = list(map(_as_memory, self._views.values()))
        self._taken = self._read()

    def changed(self) -> list[Slot]:
        """Return the tensors that differ now."""
        rows = zip(self._views.items(), self._addresses, self._memories, self._taken, strict=True)
        return [
            slot
            for (slot, view), address, memory, taken in rows
            # `share_memory_` frees the memory from under every view.
            if view.data_ptr() != address or memory.tobytes() != taken
        ]

    def before_step(self) -> list[Slot]:
        """Return those that the step would undo. The caller has seen that none has moved."""
        return [] if self._read() == self._taken else self.changed()

    def after_step(self) -> list[Slot]:
        """Take the sample again, and return the tensors whose edits were seen too late."""
        self._taken = self._read()
        return []

    def _read(self) -> list[bytes]:
        return list(map(memoryview.tobytes, self._memories))


class DeviceSample:
    """The same on a GPU, where a step that waited to learn of an edit would stall the stream."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        by_dtype: dict[torch.dtype, dict[Slot, Tensor]] = defaultdict(dict)
        for slot in slots:
            if slot.elements:
                by_dtype[slot.dtype][slot] = _spread(slot.tensor.detach())
        self._slots = [list(views) for views in by_dtype.values()]
        self._views = [list(views.values()) for views in by_dtype.values()]
        self._taken = self._read()
        self._unequal: list[Tensor] = []

    def changed(self) -> list[Slot]:
        if all(map(torch.equal, self._read(), self._taken)):
            return []
        return self._owners(self._compare(wait=True))

    def before_step(self) -> list[Slot]:
        self._unequal = self._compare(wait=False)
        return []

    def after_step(self) -> list[Slot]:
        undone = self._owners(self._unequal)
        self._taken, self._unequal = self._read(), []
        return undone

    def _compare(self, *, wait: bool) -> list[Tensor]:
        """Unless it waits, the answers are good only once the current stream has got past them."""
        return [
            now.ne(taken).to("cpu", non_blocking=not wait)
            for now, taken in zip(self._read(), self._taken, strict=True)
        ]

    def _owners(self, answers: list[Tensor]) -> list[Slot]:
        return [
            slot
            for unequal, slots, views in zip(answers, self._slots, self._views, strict=False)
            if unequal.max()
            for slot, part in zip(slots, unequal.split([v.nbytes for v in views]), strict=True)
            if part.any()
        ]

    def _read(self) -> list[Tensor]:
        """As bytes, because NaN differs from itself."""
        return [torch.cat(views).view(torch.uint8) for views in self._views]


def _spread(tensor: Tensor) -> Tensor:
    """Return a view. Of a tensor with gaps in its memory it covers only the first row."""
    run = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    while run.dim() > 1 and not run.is_contiguous():
        run = run[0]
    stride = next((k for k in _STRIDES if k * _FEWEST_ELEMENTS <= run.numel()), 1)
    return run.view(-1)[::stride]


def _as_memory(view: Tensor) -> memoryview:
    size, stride = view.itemsize, view.stride(0) or 1
    memory = (ctypes.c_char * (size * (stride * (len(view) - 1) + 1))).from_address(view.data_ptr())
    return memoryview(memory).cast("B").cast(_FORMATS_BY_SIZE[size])[::stride]
