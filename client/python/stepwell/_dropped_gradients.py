"""Whether the ranks have dropped the same gradients, if a script has looked at them first.

Under DDP a guard against a NaN or a spike sees the mean, so every rank drops it or none does. Here
it sees each rank's own gradient. So the ranks count their drops, and compare those before a step.
"""

import struct
from collections import Counter

from torch import Tensor

from stepwell import _torch
from stepwell._comparison import Ranks, Topic, pack, unpack
from stepwell._model import Model
from stepwell._slot import Slot

_COUNT = struct.Struct("<IQ")  # a tensor's index, and how often it was left with no gradient


class Drops:
    def __init__(self, model: Model, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self.forget()

    def forget(self) -> None:
        self.begin_pass([])
        self._counts: Counter[Slot] = Counter()
        self._dropped_after_reading: set[Slot] = set()

    def begin_pass(self, made: list[Slot]) -> None:
        """Follow the gradients that a backward pass has made, if DDP would have averaged them."""
        self.made = made
        """The parameters that got a gradient in that pass, and still have it."""
        self._read: dict[Slot, Tensor] = {}
        self.were_zeroed = False
        """Whether the optimizer's `zero_grad` has filled the gradients with zeros since."""
        self.skips_step = False
        """Whether all must skip the step, as this rank dropped a gradient that was not finite."""

    def hear_read(self, slot: Slot, gradient: Tensor) -> None:
        if self.made:
            self._read[slot] = gradient

    def count(self, *, before_step: bool) -> None:
        """Call before anything uses the gradients, or adds to them."""
        were_zeroed, self.were_zeroed = self.were_zeroed, False
        dropped = {slot for slot in self.made if were_zeroed or slot.tensor.grad is None}
        if not dropped:
            return
        self.made = [slot for slot in self.made if slot not in dropped]
        # A parameter that this rank did not use counts too, since another may have dropped it.
        trained = self._model.trained
        lacking = [slot for slot in trained if were_zeroed or slot.tensor.grad is None]
        self._counts.update(lacking)
        if before_step and len(lacking) == len(trained):
            with _torch.ignoring_subclasses():
                self.skips_step = not all(each.isfinite().all() for each in self._read.values())
        if self._read and not self.skips_step:
            self._dropped_after_reading |= dropped

    def check(self) -> None:
        """Fail on every rank if this one has read and dropped what another has kept."""
        self.count(before_step=True)
        if not self._counts:
            return
        counts, suspects = self._counts, self._dropped_after_reading
        self._counts, self._dropped_after_reading = Counter(), set()
        rows = sorted((slot.index, count) for slot, count in counts.items())
        answer = self._ranks.compare(Topic.DROPPED_GRADIENTS, pack(_COUNT, rows))
        if not answer.counts:
            return
        others = {rank: dict(unpack(_COUNT, value)) for rank, value in answer.values.items()}
        if answer.silent_rank is not None:
            others[answer.silent_rank] = {}
        for rank, theirs in others.items():
            if differing := [slot for slot in suspects if counts[slot] > theirs.get(slot.index, 0)]:
                self._ranks.fail(
                    f"rank {self._ranks.own} looked at its gradients and then dropped that of "
                    f"{min(differing, key=lambda slot: slot.index).name}, and rank {rank} did not. "
                    "Here .grad is each rank's own gradient, not the mean as under DDP, so the "
                    "ranks decide differently; call optimizer.reduce_gradients() on every rank "
                    "before the test, or test the norm that torch's clip_grad_norm_ returns. Put a "
                    "pass that one rank makes for itself within optimizer.no_sync()"
                )
