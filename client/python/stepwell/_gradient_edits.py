"""Whether the ranks' edits of their own gradients amount to the same edit of the mean.

Under DDP a script edits the mean. Here it edits each rank's own gradient, which comes to the same
if the edit is a factor, a mask or a sum that all ranks share. A hand-written clip is not. So each
rank publishes a few of the elements that it changed, and every rank checks those against its own.
"""

import math
import statistics
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from stepwell._comparison import Ranks, Topic, pack, unpack
from stepwell._library import MAX_COMPARED_BYTES
from stepwell._slot import Slot

_PROBE = struct.Struct("<IQdd")  # a tensor's index, and then a Probe
_MOST_PROBES = 16


class Probe(NamedTuple):
    """One element of a gradient, before and after the script's edits."""

    position: int
    before: float
    after: float


BeforeAndAfter = tuple[Tensor, Tensor]
"""A gradient, flat, without and with the script's edits."""


class GradientEdits:
    """The script's edits of the gradients between one backward pass and what follows it."""

    def __init__(
        self, touched: Iterable[Slot], find: Callable[[Slot], BeforeAndAfter | None]
    ) -> None:
        """`find` answers for any parameter, with None if it has no gradient."""
        self._find = find
        pairs = ((slot, find(slot)) for slot in touched)
        self.changes = {slot: found for slot, pair in pairs if pair and (found := _changes(*pair))}

    def keep(self, touched: Iterable[Slot]) -> None:
        """Copy the edited gradients, so that they can be compared after backward adds to them."""
        kept = {}
        for slot in touched:
            if pair := self._find(slot):
                before, after = pair
                kept[slot] = before, after.clone() if slot in self.changes else before
        self._find = kept.get

    def compare(self, ranks: Ranks, topic: Topic, parameters: Sequence[Slot]) -> bool:
        """Return whether any rank has changed a gradient. Fail unless all did so in one way."""
        own = _pack({slot.index: probes for slot, probes in self.changes.items()})
        answer = ranks.compare(topic, own)
        is_edited = bool(self.changes)
        if not answer.counts:
            return is_edited
        if is_edited and answer.silent_rank is not None:
            _fail(ranks, next(iter(self.changes)), answer.silent_rank)
        for rank, value in answer.values.items():
            for index, theirs in ({} if value == own else _unpack(value)).items():
                is_edited = True
                slot = parameters[index]
                pair = self._find(slot)
                ours = _probes(*pair, [probe.position for probe in theirs]) if pair else None
                if not _is_shared_edit(theirs, ours, slot.dense.dtype):
                    _fail(ranks, slot, rank)
        return is_edited


def _fail(ranks: Ranks, slot: Slot, rank: int) -> NoReturn:
    ranks.fail(
        f"the gradient of {slot.name} was edited after backward, and not in the same way on "
        f"rank {rank} as on rank {ranks.own}. Here .grad is each rank's own gradient, not the "
        "mean as under DDP, so a hand-written clip gives other weights; call "
        "optimizer.reduce_gradients() on every rank before the edit, or use torch's own clips"
    )


def _changes(before: Tensor, after: Tensor) -> list[Probe]:
    """Return the largest change in each of a few stretches of two flat tensors.

    A mask or a factor may hide a smaller edit, so the change that they explain worst comes first.
    """
    if torch.equal(before, after):
        return []
    positions, first = [], 0
    for old, new in zip(before.chunk(_MOST_PROBES), after.chunk(_MOST_PROBES), strict=True):
        positions.append(first + (new - old).abs_().nan_to_num_(math.inf).argmax())
        first += len(old)
    probes = _probes(before, after, torch.stack(positions).tolist())
    factors = [each.after / each.before for each in probes if each.before and each.after]
    unexplained = (
        after.sub(before, alpha=_median_or_one(factors)).abs_().masked_fill_(after == 0, 0)
    )
    probes[:0] = _probes(before, after, [int(unexplained.nan_to_num_(math.inf).argmax())])
    return [each for each in probes if repr(each.before + 0.0) != repr(each.after + 0.0)]


def _median_or_one(factors: list[float]) -> float:
    # torch refuses a factor that the smallest floating-point type cannot hold.
    return statistics.median_low([each for each in factors if abs(each) < 6e4] or [1.0])


def _probes(before: Tensor, after: Tensor, positions: list[int]) -> list[Probe]:
    return list(map(Probe, positions, before[positions].tolist(), after[positions].tolist()))


def _pack(changes: Mapping[int, list[Probe]]) -> bytes:
    each = max(1, MAX_COMPARED_BYTES // _PROBE.size // max(1, len(changes)) - 1)
    rows = ((index, *probe) for index, probes in changes.items() for probe in probes[:each])
    return pack(_PROBE, rows)


def _unpack(value: bytes) -> dict[int, list[Probe]]:
    changes = defaultdict(list)
    for index, *probe in unpack(_PROBE, value):
        changes[index].append(Probe(*probe))
    return changes


def _is_shared_edit(theirs: list[Probe], ours: list[Probe] | None, dtype: torch.dtype) -> bool:
    """Whether one edit, which commutes with the mean, explains both ranks' values."""
    info = torch.finfo(dtype)
    tolerance = max(4 * info.eps, 1e-5)

    def is_zero(difference: float, *sizes: float) -> bool:
        limit = tolerance * max(map(abs, sizes)) + info.smallest_normal * tolerance
        return math.isfinite(difference) and abs(difference) <= limit

    def have_one_factor(a: Probe, b: Probe) -> bool:
        larger, smaller = (a, b) if abs(a.before) >= abs(b.before) else (b, a)
        if larger.before == 0:
            return False
        expected = smaller.before * (larger.after / larger.before)
        return is_zero(smaller.after - expected, smaller.after, expected)

    def fits_slope(a: Probe, b: Probe, slope: float) -> bool:
        rise, run = a.after - b.after, a.before - b.before
        return is_zero(rise - slope * run, a.after, b.after, slope * a.before, slope * b.before)

    if ours is None:
        # This rank's part of the mean is zero, which takes a factor or a mask, but no penalty.
        kept = [a for a in theirs if a.after and math.isfinite(a.after)]
        largest = max(kept, key=lambda a: abs(a.before), default=None)
        return largest is None or all(have_one_factor(largest, a) for a in kept)
    # A value that is still not finite has the step skipped, whatever was done to it.
    pairs = [(a, b) for a, b in zip(theirs, ours, strict=True) if math.isfinite(a.after + b.after)]
    if all(a.after == b.after or have_one_factor(a, b) or fits_slope(a, b, 1) for a, b in pairs):
        return True
    # What is left is a shared factor with a shared sum. A factor of each rank's own fits that too
    # if the ranks' gradients are parallel, so an edit that is nothing but a factor does not count.
    if all(have_one_factor(pairs[0][0], a) for a, _ in pairs):
        return False
    a, b = max(pairs, key=lambda pair: abs(pair[0].before - pair[1].before))
    if a.before == b.before:
        return False
    slope = (a.after - b.after) / (a.before - b.before)
    return all(fits_slope(a, b, slope) for a, b in pairs)
