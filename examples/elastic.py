"""Trains a small network on each sample once in each epoch, while trainers come and go.

    stepwell local --trainers 3 -- python examples/elastic.py

Kill any trainer: the others go on with its batches, and the launcher starts it again. The job keeps
the weights, the moments and the place in the data, so the script has nothing to save or to load.
"""

import argparse
import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell

JOB = "elastic"
FEATURES = 8
WIDTH = 64
SAMPLES = 2_040
BATCH = 32  # samples in each trainer's step
LEARNING_RATE = 0.01
CYCLE_STEPS = 200  # after which the rate starts again from the top
EPOCHS = 500


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, FEATURES))


def make_dataset() -> TensorDataset:
    inputs = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.roll(1, dims=1).sin())


def join_job(job: str = JOB, **keywords: Any) -> tuple[nn.Module, stepwell.ShardedOptimizer]:
    model = make_model()
    adamw = torch.optim.AdamW(model.parameters())
    return model, stepwell.ShardedOptimizer(model, adamw, job=job, min_trainers=1, **keywords)


def rate_at(step: int) -> float:
    return LEARNING_RATE * (1 + math.cos(math.pi * (step % CYCLE_STEPS) / CYCLE_STEPS)) / 2


def train_step(
    model: nn.Module, optimizer: stepwell.ShardedOptimizer, inputs: Tensor, targets: Tensor
) -> float | None:
    """Return the loss, or None if the job has moved without this trainer."""
    # The rate follows from the job's step, so it is right in a trainer that has missed some.
    optimizer.param_groups[0]["lr"] = rate_at(optimizer.step_count)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    try:
        # An epoch's last batches are short, and the weight gives each sample an equal share.
        optimizer.clip_grad_norm_(1.0, weight=len(inputs))
        optimizer.step()
    except stepwell.Rejoined:
        return None
    return loss.item()


def say(line: str) -> None:
    """Print the line in one write, so that the ranks' lines do not mix."""
    print(f"{line}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train through the loss of trainers and shards.")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="(default: %(default)s)")
    epochs = parser.parse_args().epochs
    model, optimizer = join_job(os.environ.get("STEPWELL_JOB", JOB))
    dataset = make_dataset()
    sampler = stepwell.ElasticSampler(optimizer, len(dataset), BATCH)
    loader = DataLoader(dataset, batch_sampler=sampler)
    rank = optimizer.rank
    say(f"rank {rank} joined at step {optimizer.step_count}")
    while sampler.epoch < epochs:
        for inputs, targets in loader:
            loss = train_step(model, optimizer, inputs, targets)
            step, ranks = optimizer.step_count, list(optimizer.last_step.ranks)
            if loss is None:
                say(f"rank {rank} rejoined at step {step}")
            elif sampler.samples_used == 0 and rank == ranks[0]:
                epoch = sampler.epoch
                say(f"epoch {epoch}  step {step}  loss {loss:.5f}  ranks {ranks}")
    optimizer.close()


if __name__ == "__main__":
    main()
