"""Whether the ranks' edits of their own gradients amount to the same edit of the mean.

Under DDP a script edits the mean. Here it edits each rank's own gradient, which comes to the same
if the edit is a factor, a mask or a sum that all ranks share. A hand-written clip is not. So each
rank publishes a few of the elements that it changed, and every rank checks those against its own.
"""

import math
import statistics
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell._comparison import pack, unpack
from stepwell._library import MAX_COMPARED_BYTES

_PROBE = struct.Struct("<IQdd")  # a tensor's index, and then a Probe
_MOST_PROBES = 16


class Probe(NamedTuple):
    """One element of a gradient, before and after the script's edits."""

    position: int
    before: float
    after: float


def find_changes(before: Tensor, after: Tensor) -> list[Probe]:
    """Return the largest change in each of a few stretches of two flat tensors.

    A mask or a factor may hide a smaller edit, so the change that they explain worst comes first.
    """
    if torch.equal(before, after):
        return []
    positions, first = [], 0
    for old, new in zip(before.chunk(_MOST_PROBES), after.chunk(_MOST_PROBES), strict=True):
        positions.append(first + (new - old).abs_().nan_to_num_(math.inf).argmax())
        first += len(old)
    probes = read_probes(before, after, torch.stack(positions).tolist())
    factors = [each.after / each.before for each in probes if each.before and each.after]
    unexplained = (
        after.sub(before, alpha=_median_or_one(factors)).abs_().masked_fill_(after == 0, 0)
    )
    probes[:0] = read_probes(before, after, [int(unexplained.nan_to_num_(math.inf).argmax())])
    return [each for each in probes if repr(each.before + 0.0) != repr(each.after + 0.0)]


def _median_or_one(factors: list[float]) -> float:
    # torch refuses a factor that the smallest floating-point type cannot hold.
    return statistics.median_low([each for each in factors if abs(each) < 6e4] or [1.0])


def read_probes(before: Tensor, after: Tensor, positions: list[int]) -> list[Probe]:
    return list(map(Probe, positions, before[positions].tolist(), after[positions].tolist()))


def pack_changes(changes: Mapping[int, list[Probe]]) -> bytes:
    each = max(1, MAX_COMPARED_BYTES // _PROBE.size // max(1, len(changes)) - 1)
    rows = ((index, *probe) for index, probes in changes.items() for probe in probes[:each])
    return pack(_PROBE, rows)


def unpack_changes(value: bytes) -> dict[int, list[Probe]]:
    changes = defaultdict(list)
    for index, *probe in unpack(_PROBE, value):
        changes[index].append(Probe(*probe))
    return changes


def is_shared_edit(theirs: Iterable[Probe], ours: Iterable[Probe], dtype: torch.dtype) -> bool:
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
