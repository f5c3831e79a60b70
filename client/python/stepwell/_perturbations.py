"""Checks that no backward pass ran on weights that each rank had perturbed with its own gradient.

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
from stepwell._tensor_binding import TensorBinding

_WEIGHT = struct.Struct("<IQ")  # a tensor's index, and a digest of the checksums that it has had


class Perturbations:
    """Collects the checksums of the weights that this step's backward passes ran on."""

    def __init__(self, model: Model, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._checksums: defaultdict[TensorBinding, set[int]] = defaultdict(set)

    def forget(self) -> None:
        self._checksums.clear()

    def on_pass(self, used: Collection[TensorBinding]) -> None:
        """In a backward pass, checksum the parameters whose last gradients the script `used`."""
        checksums = self._model.checksum_tensors(binding.tensor for binding in used)
        for binding, checksum in zip(used, checksums, strict=True):
            self._checksums[binding].add(checksum)

    def check(self) -> None:
        """Fail on every rank if two of them have made a pass on different weights."""
        if not self._checksums:
            return
        own = {
            binding.index: digest(repr(sorted(checksums)).encode())
            for binding, checksums in self._checksums.items()
        }
        self.forget()
        answer = self._ranks.compare(Topic.PERTURBED_WEIGHTS, pack(_WEIGHT, sorted(own.items())))
        if not answer.counts:
            return
        for rank, value in answer.values.items():
            for index, theirs in unpack(_WEIGHT, value):
                if own.get(index, theirs) != theirs:
                    self._fail(rank, self._model.parameters[index])

    def _fail(self, rank: int, binding: TensorBinding) -> NoReturn:
        self._ranks.fail(
            f"ranks {self._ranks.own} and {rank} used their gradients, and then made a pass on "
            f"different values of {binding.name}, as SAM does. Here .grad is each rank's own "
            "gradient, not the mean as under DDP; call optimizer.reduce_gradients() on every rank "
            "after each pass whose gradient is used, or, to use each rank's own, put those passes "
            "within optimizer.no_sync()"
        )
