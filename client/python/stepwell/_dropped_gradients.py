"""Checks that the ranks drop the same gradients, if a script has read them first.

Under DDP a guard against a NaN or a spike sees the mean, so every rank drops its gradient or none
does. Here the guard sees each rank's own gradient. So each rank counts the gradients that it has
dropped, and the ranks compare those counts before a step.
"""

import struct
from collections import Counter

from torch import Tensor

from stepwell import _torch
from stepwell._comparison import Ranks, Topic, pack, unpack
from stepwell._model import Model
from stepwell._tensor_binding import TensorBinding

_COUNT = struct.Struct("<IQ")  # a tensor's index, and how often it was left with no gradient


class DroppedGradients:
    """Counts how often the script has dropped each gradient since the last step."""

    def __init__(self, model: Model, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self.forget()

    def forget(self) -> None:
        self.begin_pass([])
        self._counts: Counter[TensorBinding] = Counter()
        self._dropped_after_reading: set[TensorBinding] = set()

    def begin_pass(self, made: list[TensorBinding]) -> None:
        """Follow the gradients that a backward pass has made, if DDP would have averaged them."""
        self.made = made
        """The parameters that got a gradient in that pass, and still have it."""
        self._read: dict[TensorBinding, Tensor] = {}
        self.were_zeroed = False
        """Whether the optimizer's `zero_grad` has filled the gradients with zeros since."""
        self.skips_step = False
        """Whether all must skip the step, as this rank dropped a gradient that was not finite."""

    def on_read(self, binding: TensorBinding, gradient: Tensor) -> None:
        if self.made:
            self._read[binding] = gradient

    def count(self, *, before_step: bool) -> None:
        """Count the gradients dropped since the last pass. Call before any is used or added to."""
        were_zeroed, self.were_zeroed = self.were_zeroed, False
        dropped = {binding for binding in self.made if were_zeroed or binding.tensor.grad is None}
        if not dropped:
            return
        self.made = [binding for binding in self.made if binding not in dropped]
        # A parameter that this rank did not use counts too, since another may have dropped it.
        trained = self._model.trained
        lacking = [binding for binding in trained if were_zeroed or binding.tensor.grad is None]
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
        rows = sorted((binding.index, count) for binding, count in counts.items())
        answer = self._ranks.compare(Topic.DROPPED_GRADIENTS, pack(_COUNT, rows))
        if not answer.counts:
            return
        others = {rank: dict(unpack(_COUNT, value)) for rank, value in answer.values.items()}
        if answer.silent_rank is not None:
            others[answer.silent_rank] = {}
        for rank, theirs in others.items():
            if differing := [
                binding for binding in suspects if counts[binding] > theirs.get(binding.index, 0)
            ]:
                first = min(differing, key=lambda binding: binding.index)
                self._ranks.fail(
                    f"rank {self._ranks.own} looked at its gradients and then dropped that of "
                    f"{first.name}, and rank {rank} did not. "
                    "Here .grad is each rank's own gradient, not the mean as under DDP, so the "
                    "ranks decide differently; call optimizer.reduce_gradients() on every rank "
                    "before the test, or test the norm that torch's clip_grad_norm_ returns. Put a "
                    "pass that one rank makes for itself within optimizer.no_sync()"
                )
