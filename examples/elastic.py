"""Trains a small network while trainers come and go, and while shards are restarted.

    stepwell-server --checkpoint-storage /tmp/elastic --checkpoint-every-steps 500 &
    export STEPWELL_ADDRESS=127.0.0.1:7470 WORLD_SIZE=2
    RANK=0 python examples/elastic.py &
    RANK=1 python examples/elastic.py

Kill any of the three and start it again. The shards keep the weights and the moments. What only a
script knows, here its schedule and its place in the data, it leaves with them as `progress`.
"""

import argparse
import json
import os
from typing import Any

import torch
from torch import Tensor, nn

import stepwell

FEATURES = 8
WIDTH = 64
BATCH = 32  # samples in each trainer's step
LEARNING_RATE = 0.01
CYCLE_STEPS = 200  # after which the rate starts again from the top
STEPS = 20_000


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, FEATURES))


def read_batch(position: int) -> tuple[Tensor, Tensor]:
    """Stands in for a data set that can be read from any position."""
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(position))
    return inputs, inputs.roll(1, dims=1).sin()


class Trainer:
    def __init__(self, rank: int, world_size: int, **keywords: Any) -> None:
        self.rank, self.world_size = rank, world_size
        self.model = make_model()
        adamw = torch.optim.AdamW(self.model.parameters(), lr=LEARNING_RATE)
        self.optimizer = stepwell.ShardedOptimizer(
            self.model, adamw, rank=rank, world_size=world_size, **keywords
        )
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(adamw, CYCLE_STEPS)
        self.position = 0
        self.beginning = self.describe_place()
        self.find_place()

    def step(self) -> float | None:
        """Returns the loss, or None if the job has moved without this trainer."""
        inputs, targets = read_batch(self.position + self.rank * BATCH)
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(inputs), targets)
        loss.backward()
        try:
            self.optimizer.clip_grad_norm_(1.0)
            self.optimizer.step()
        except stepwell.Rejoined:
            self.find_place()
            return None
        self.advance()
        # Every rank sets the progress, since any of them may be the one that survives.
        self.optimizer.set_progress(extra=self.describe_place())
        return loss.item()

    def advance(self) -> None:
        """Moves on by one step. The batch of a rank that is away is passed over."""
        self.scheduler.step()
        self.position += self.world_size * BATCH

    def describe_place(self) -> bytes:
        rate = self.optimizer.param_groups[0]["lr"]
        return json.dumps([self.position, rate, self.scheduler.state_dict()]).encode()

    def find_place(self) -> None:
        progress = self.optimizer.progress
        self.position, rate, schedule = json.loads(progress.extra if progress else self.beginning)
        self.optimizer.param_groups[0]["lr"] = rate
        self.scheduler.load_state_dict(schedule)
        # This trainer may have joined between a step and the set_progress that follows it.
        for _ in range(progress.step_count if progress else 0, self.optimizer.step_count):
            self.advance()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train through the loss of trainers and shards.")
    parser.add_argument("--steps", type=int, default=STEPS, help="(default: %(default)s)")
    steps = parser.parse_args().steps
    rank, world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    trainer = Trainer(rank, world_size, min_trainers=1, resume=True)
    optimizer = trainer.optimizer
    print(f"rank {rank} joined at step {optimizer.step_count}", flush=True)
    while optimizer.step_count < steps:
        loss = trainer.step()
        if loss is None:
            print(f"rank {rank} rejoined at step {optimizer.step_count}", flush=True)
        elif optimizer.step_count % CYCLE_STEPS == 0 and rank == optimizer.last_step.ranks[0]:
            ranks = list(optimizer.last_step.ranks)
            print(f"step {optimizer.step_count}  loss {loss:.5f}  ranks {ranks}", flush=True)


if __name__ == "__main__":
    main()
