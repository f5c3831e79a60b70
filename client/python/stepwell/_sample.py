"""Notices edits that raise no version, as those through `.data`, from a sample of the elements.

Comparing every element would cost as much as the step. The sample is every k-th in memory, for a
prime k, so that it does not keep to one column of a matrix.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from stepwell._slot import Slot

# A tensor gets the longest stride that leaves it this many elements.
_FEWEST_ELEMENTS = 32
_STRIDES = (4093, 2039, 1021, 509, 251, 127, 61, 31, 13, 7, 3)


class Sample:
    """Some elements of each tensor, as they were when last taken. It keeps their memory alive."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        by_dtype: dict[torch.dtype, dict[Slot, Tensor]] = defaultdict(dict)
        for slot in slots:
            if slot.elements:
                by_dtype[slot.dtype][slot] = _spread(slot.tensor.detach())
        self._slots = [list(views) for views in by_dtype.values()]
        self._views = [list(views.values()) for views in by_dtype.values()]
        self.take()

    def take(self) -> None:
        self._taken = self._read()
        self._unequal: list[Tensor] = []

    def changed(self) -> list[Slot]:
        """Return the tensors that differ now. On a GPU this waits for the stream."""
        if all(map(torch.equal, self._read(), self._taken)):
            return []
        self.look(wait=True)
        return self.seen()

    def look(self, *, wait: bool = False) -> None:
        """Queue a comparison on the current stream."""
        self._unequal = [
            now.ne(taken).to("cpu", non_blocking=not wait)
            for now, taken in zip(self._read(), self._taken, strict=True)
        ]

    def seen(self) -> list[Slot]:
        """Return the tensors that differed at the last look, once the stream has got past it."""
        return [
            slot
            for unequal, slots, views in zip(self._unequal, self._slots, self._views, strict=False)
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
