"""The training jobs that the systems are timed on."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from bench.model import GptShapes, Model
from bench.network import crossing_seconds

# With its usual epsilon Adam ignores the gradient's scale, and a sum would pass for a mean. An
# epsilon as large as the gradients takes no longer. Powers of two make the decay factor exact in
# every system.
ADAMW: dict[str, Any] = {"lr": 2**-10, "weight_decay": 2**-3, "eps": 1.0}


@dataclass(frozen=True)
class Workload:
    model: Model
    timed_steps: int
    # Enough for every system to allocate its state, and for DDP to rebuild its buckets.
    warmup_steps: int = 3
    rounds: int = 1
    finalists: int = 3  # the most peers in a comparison's final, where all are in memory at once
    time_slices: int = 1  # in one trial; each has `timed_steps` timed steps
    trainers: int = 2
    shards: int = 2
    link_rate: float | None = None  # bits a second, each way; None for one machine
    bf16: bool = False  # on the wire
    clipped: bool = False
    muon: bool = False  # for the layers' matrices, in place of AdamW
    early: str = "none"  # what Stepwell sends early over gRPC
    fusion_kib: int = 512

    @property
    def steps(self) -> int:
        return self.schedule[-1].stop

    @property
    def schedule(self) -> list[range]:
        """The steps of the warm-up, and then of each time slice. The first step of a slice only
        starts the clock."""
        start, length = self.warmup_steps - 1, 1 + self.timed_steps
        edges = [0, *(start + index * length for index in range(self.time_slices + 1))]
        return [range(first, end) for first, end in itertools.pairwise(edges)]

    @property
    def max_norm(self) -> float:
        """The clip's limit, which is about a third of the mean gradient's norm."""
        return math.sqrt(self.model.parameters) / 4

    @property
    def wire_bytes(self) -> int:
        return self.model.parameters * (2 if self.bf16 else 4)

    @property
    def tuning(self) -> dict[str, str]:
        """Fixed settings for gRPC, since Stepwell's tuner needs more steps than a trial has."""
        return {
            "STEPWELL_EARLY": self.early,
            "STEPWELL_FUSION_KIB": str(self.fusion_kib),
            "STEPWELL_FUSION_WAIT": "0.005",
        }

    def floor_seconds(self, *, colocated: bool = False) -> float:
        """Returns the time that the busiest link needs for the bytes of one of Stepwell's steps."""
        assert self.link_rate
        trainers, shards = self.trainers, self.shards
        models = (shards + trainers - 2) / shards if colocated else max(1, trainers / shards)
        # No weight is known before the norm is, so under a clip the two directions cannot overlap.
        crossings = 2 if self.clipped else 1
        return crossings * crossing_seconds(models * self.wire_bytes, self.link_rate)

    def describe(self) -> str:
        count = len(self.model.shapes)
        size = f"{self.model.parameters:,} parameters in {count:,} tensor{'s' * (count > 1)}"
        place = f"{self.link_rate / 1e6:,.0f} Mbit/s links" if self.link_rate else "one machine"
        return f"{size}, {self.trainers} trainers on {place}"


HOST = Workload(
    GptShapes(layers=12, width=768, vocabulary=50257, context=1024),
    timed_steps=4,
    rounds=3,
    finalists=1,
)
TINY = Workload(HOST.model.shrink(), timed_steps=50, warmup_steps=10, rounds=20)
HOST_MUON = Workload(
    GptShapes(layers=2, width=768, vocabulary=8192, context=1024),
    timed_steps=3,
    rounds=3,
    finalists=2,
    muon=True,
)
# The links set the pace, so few steps are enough, and a comparison needs no final.
LINKS = Workload(
    GptShapes(layers=6, width=256, vocabulary=8192, context=1024),
    timed_steps=5,
    trainers=4,
    shards=4,
    link_rate=500e6,
    early="both",
    fusion_kib=128,
)
