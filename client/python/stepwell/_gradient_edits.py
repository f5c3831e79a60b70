"""Checks that the ranks' edits of their own gradients amount to the same edit of the mean.

Under DDP a script edits the mean. Here it edits each rank's own gradient, which comes to the same
if the edit is a factor, a mask or an added term that all ranks share. A hand-written clip is none
of these. So each rank publishes samples of the elements that it changed, and every rank checks
those against its own elements at the same positions.

In a weighted step each rank may also divide by its own weight, to turn a sum into a mean.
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
from stepwell._tensor_binding import TensorBinding

_SAMPLE = struct.Struct("<IQdd")  # a tensor's index, and then a Sample
_SAMPLED_RANGES = 16
# A row with this index holds the rank's weight, in place of an element after its edit.
_WEIGHT_ROW = 2**32 - 1


class Sample(NamedTuple):
    """One element of a gradient, before and after the script's edits."""

    position: int
    before: float
    after: float


BeforeAndAfter = tuple[Tensor, Tensor]
"""A gradient, flat, without and with the script's edits."""


class GradientEdits:
    """The script's edits of the gradients between one backward pass and what follows it."""

    def __init__(
        self,
        touched: Iterable[TensorBinding],
        find: Callable[[TensorBinding], BeforeAndAfter | None],
    ) -> None:
        """Sample the `touched` gradients. `find` gives any parameter's, or None if it has none."""
        self._find = find
        self.changes: dict[TensorBinding, list[Sample]] = {}
        """Samples of each gradient that the script has changed."""
        for binding in touched:
            pair = find(binding)
            if pair and (found := _sample_changes(*pair)):
                self.changes[binding] = found

    def keep(self, touched: Iterable[TensorBinding]) -> None:
        """Copy the edited gradients, so that they can be compared after backward adds to them."""
        kept = {}
        for binding in touched:
            if pair := self._find(binding):
                before, after = pair
                kept[binding] = before, after.clone() if binding in self.changes else before
        self._find = kept.get

    def compare(
        self,
        ranks: Ranks,
        topic: Topic,
        parameters: Sequence[TensorBinding],
        weight: float | None = None,
    ) -> bool:
        """Return whether any rank has changed a gradient. Fail unless all did so in one way."""
        changes = {binding.index: samples for binding, samples in self.changes.items()}
        if changes and weight is not None:
            changes = {_WEIGHT_ROW: [Sample(0, 0, weight)], **changes}
        own = _pack(changes)
        answer = ranks.compare(topic, own)
        is_edited = bool(self.changes)
        if not answer.counts:
            return is_edited
        if is_edited and answer.silent_rank is not None:
            _fail(ranks, next(iter(self.changes)), answer.silent_rank)
        for rank, value in answer.values.items():
            if value == own:
                continue
            their_changes = _unpack(value)
            their_weight = next((row.after for row in their_changes.pop(_WEIGHT_ROW, ())), None)
            for index, theirs in their_changes.items():
                is_edited = True
                binding = parameters[index]
                pair = self._find(binding)
                ours = (
                    _take_samples(*pair, [sample.position for sample in theirs]) if pair else None
                )
                dtype = binding.dense.dtype
                if _is_shared_edit(theirs, ours, dtype):
                    continue
                if ours is None or weight is None or their_weight is None:
                    _fail(ranks, binding, rank)
                weighted = _weigh(theirs, their_weight), _weigh(ours, weight)
                if weight and their_weight and not _is_shared_edit(*weighted, dtype):
                    _fail(ranks, binding, rank)
        return is_edited


def _fail(ranks: Ranks, binding: TensorBinding, rank: int) -> NoReturn:
    ranks.fail(
        f"the gradient of {binding.name} was edited after backward, and not in the same way on "
        f"rank {rank} as on rank {ranks.own}. Here .grad is each rank's own gradient, not the "
        "mean as under DDP, so a hand-written clip gives other weights; call "
        "optimizer.reduce_gradients() on every rank before the edit, or use torch's own clips. "
        "To divide by a rank's own count, give that count as weight= to the next clip or step"
    )


def _weigh(samples: list[Sample], weight: float) -> list[Sample]:
    return [each._replace(after=each.after * weight) for each in samples]


def _sample_changes(before: Tensor, after: Tensor) -> list[Sample]:
    """Return samples of a gradient's edit: the largest change in each of a few equal ranges.

    A mask or a factor may hide a smaller edit, so the first sample is the element whose change they
    explain worst.
    """
    if torch.equal(before, after):
        return []
    positions, first = [], 0
    for old, new in zip(before.chunk(_SAMPLED_RANGES), after.chunk(_SAMPLED_RANGES), strict=True):
        positions.append(first + (new - old).abs_().nan_to_num_(math.inf).argmax())
        first += len(old)
    samples = _take_samples(before, after, torch.stack(positions).tolist())
    factors = [each.after / each.before for each in samples if each.before and each.after]
    unexplained = (
        after.sub(before, alpha=_median_or_one(factors)).abs_().masked_fill_(after == 0, 0)
    )
    samples[:0] = _take_samples(before, after, [int(unexplained.nan_to_num_(math.inf).argmax())])
    return [each for each in samples if repr(each.before + 0.0) != repr(each.after + 0.0)]


def _median_or_one(factors: list[float]) -> float:
    # torch refuses a factor that the smallest floating-point type cannot hold.
    return statistics.median_low([each for each in factors if abs(each) < 6e4] or [1.0])


def _take_samples(before: Tensor, after: Tensor, positions: list[int]) -> list[Sample]:
    return list(map(Sample, positions, before[positions].tolist(), after[positions].tolist()))


def _pack(changes: Mapping[int, list[Sample]]) -> bytes:
    each = max(1, MAX_COMPARED_BYTES // _SAMPLE.size // max(1, len(changes)) - 1)
    rows = ((index, *sample) for index, samples in changes.items() for sample in samples[:each])
    return pack(_SAMPLE, rows)


def _unpack(value: bytes) -> dict[int, list[Sample]]:
    changes = defaultdict(list)
    for index, *sample in unpack(_SAMPLE, value):
        changes[index].append(Sample(*sample))
    return changes


def _is_shared_edit(theirs: list[Sample], ours: list[Sample] | None, dtype: torch.dtype) -> bool:
    """Whether one edit that commutes with the mean explains the samples of both ranks.

    `ours` is None if this rank has no gradient for the parameter.
    """
    info = torch.finfo(dtype)
    tolerance = max(4 * info.eps, 1e-5)

    def is_zero(difference: float, *sizes: float) -> bool:
        limit = tolerance * max(map(abs, sizes)) + info.smallest_normal * tolerance
        return math.isfinite(difference) and abs(difference) <= limit

    def have_one_factor(a: Sample, b: Sample) -> bool:
        larger, smaller = (a, b) if abs(a.before) >= abs(b.before) else (b, a)
        if larger.before == 0:
            return False
        expected = smaller.before * (larger.after / larger.before)
        return is_zero(smaller.after - expected, smaller.after, expected)

    def fits_slope(a: Sample, b: Sample, slope: float) -> bool:
        rise, run = a.after - b.after, a.before - b.before
        return is_zero(rise - slope * run, a.after, b.after, slope * a.before, slope * b.before)

    if ours is None:
        # This rank adds zero to the mean. A factor or a mask leaves that right, but an added term,
        # such as a penalty, would be missing from it.
        kept = [a for a in theirs if a.after and math.isfinite(a.after)]
        largest = max(kept, key=lambda a: abs(a.before), default=None)
        return largest is None or all(have_one_factor(largest, a) for a in kept)
    # A value that is still not finite makes the shards skip the step, so its edit does not matter.
    pairs = [(a, b) for a, b in zip(theirs, ours, strict=True) if math.isfinite(a.after + b.after)]
    if all(a.after == b.after or have_one_factor(a, b) or fits_slope(a, b, 1) for a, b in pairs):
        return True
    # The remaining case is a shared factor with a shared added term. If the ranks' gradients are
    # parallel, a different factor on each rank fits that too. So an edit that is nothing but a
    # factor is refused here.
    if all(have_one_factor(pairs[0][0], a) for a, _ in pairs):
        return False
    a, b = max(pairs, key=lambda pair: abs(pair[0].before - pair[1].before))
    if a.before == b.before:
        return False
    slope = (a.after - b.after) / (a.before - b.before)
    return all(fits_slope(a, b, slope) for a, b in pairs)
