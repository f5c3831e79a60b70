"""Whether a backward pass ran on weights that each rank had perturbed with its own gradient.

SAM and adversarial training work a perturbation out from `.grad`, and take it away again before the
step. Under DDP it comes from the mean, unless the first pass was within `no_sync`. So if a script
uses the gradient of a pass outside `no_sync`, the ranks compare the weights of the next pass.
"""

import struct
from collections import defaultdict
from collections.abc import Collection
from typing import NoReturn

from stepwell._comparison import Ranks, Topic, digest, pack, unpack
from stepwell._model import Model
from stepwell._slot import Slot

_WEIGHT = struct.Struct("<IQ")  # a tensor's index, and a digest of the checksums that it has had


class Perturbations:
    def __init__(self, model: Model, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._checksums: defaultdict[Slot, set[int]] = defaultdict(set)

    def forget(self) -> None:
        self._checksums.clear()

    def hear_pass(self, used: Collection[Slot]) -> None:
        """Call in a backward pass, with the parameters whose last gradients the script has used."""
        checksums = self._model.checksum_tensors(slot.tensor for slot in used)
        for slot, checksum in zip(used, checksums, strict=True):
            self._checksums[slot].add(checksum)

    def check(self) -> None:
        """Fail on every rank if two of them have made a pass on different weights."""
        if not self._checksums:
            return
        own = {
            slot.index: digest(repr(sorted(checksums)).encode())
            for slot, checksums in self._checksums.items()
        }
        self.forget()
        answer = self._ranks.compare(Topic.PERTURBED_WEIGHTS, pack(_WEIGHT, sorted(own.items())))
        if not answer.counts:
            return
        for rank, value in answer.values.items():
            for index, theirs in unpack(_WEIGHT, value):
                if own.get(index, theirs) != theirs:
                    self._fail(rank, self._model.parameters[index])

    def _fail(self, rank: int, slot: Slot) -> NoReturn:
        self._ranks.fail(
            f"ranks {self._ranks.own} and {rank} used their gradients, and then made a pass on "
            f"different values of {slot.name}, as SAM does. Here .grad is each rank's own "
            "gradient, not the mean as under DDP; call optimizer.reduce_gradients() on every rank "
            "after each pass whose gradient is used, or, to use each rank's own, put those passes "
            "within optimizer.no_sync()"
        )
