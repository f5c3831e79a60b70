"""The training jobs that the systems are timed on."""

import math
from dataclasses import dataclass
from typing import Any

from bench.model import Architecture

# With its usual epsilon Adam ignores the gradient's scale, and a sum would pass for a mean. One as
# large as the gradients costs the same. Powers of two make the decay factor exact in every system.
ADAMW: dict[str, Any] = {"lr": 2**-10, "weight_decay": 2**-3, "eps": 1.0}


@dataclass(frozen=True)
class Work:
    name: str
    architecture: Architecture
    trainers: int
    timed_steps: int
    # Enough for every system to allocate its state, and for DDP to rebuild its buckets.
    warmup_steps: int = 3

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps

    def describe(self) -> str:
        sizes = [math.prod(shape) for block in self.architecture.shapes() for shape in block]
        return f"{sum(sizes):,} parameters in {len(sizes)} tensors, {self.trainers} trainers"


HOST = Work(
    "host",
    Architecture(layers=12, width=768, vocabulary=50257, context=1024),
    trainers=2,
    timed_steps=5,
)
TINY = Work(
    "tiny",
    Architecture(layers=2, width=64, vocabulary=256, context=256),
    trainers=2,
    timed_steps=100,
    warmup_steps=10,
)
SIZES = {work.name: work for work in (HOST, TINY)}
