"""One trainer of the recovery work. It steps until it is killed, and records when each step ends.

As a program it is the DDP trainer that torchrun starts, and starts again from its checkpoint.
"""

import itertools
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed, nn
from torch.optim import AdamW, Optimizer

import stepwell
from bench.model import ADAMW
from bench.workload import Workload


class Step(NamedTuple):
    rank: int
    pid: int
    number: int
    members: int
    end: float  # on the monotonic clock, which all processes of a machine share


def read_steps(folder: Path) -> list[Step]:
    record = folder / "steps"
    lines = record.read_text().split("\n")[:-1] if record.exists() else []
    return [Step(*json.loads(line)) for line in lines]


def keep_stepping(
    workload: Workload,
    rank: int,
    model: nn.Module,
    optimizer: Optimizer,
    folder: Path,
    first: int,
    after_step: Callable[[int], int],
) -> None:
    """`after_step` takes the step count, and returns how many trainers made that step."""
    batch = workload.model.batch(rank, 0)
    with (folder / "steps").open("ab", buffering=0) as record:
        for number in itertools.count(first + 1):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            step = Step(rank, os.getpid(), number, after_step(number), time.monotonic())
            record.write(f"{json.dumps(step)}\n".encode())


def train_with_stepwell(workload: Workload, rank: int, address: str, folder: Path) -> None:
    torch.set_num_threads(1)
    model = workload.model.build()
    optimizer = stepwell.ShardedOptimizer(
        model,
        AdamW(model.parameters(), **ADAMW),
        address=address,
        rank=rank,
        world_size=workload.trainers,
        min_trainers=1,
        resume=True,
    )
    keep_stepping(
        workload, rank, model, optimizer, folder, 0, lambda _: len(optimizer.last_step.ranks)
    )


def train_with_ddp(folder: Path) -> None:
    workload: Workload = pickle.loads((folder / "workload").read_bytes())
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    rank, checkpoint = distributed.get_rank(), folder / "checkpoint.pt"
    model = workload.model.build()
    optimizer = AdamW(model.parameters(), fused=True, **ADAMW)
    first = 0
    if checkpoint.exists():
        first, weights, state = torch.load(checkpoint, mmap=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    def save_once(number: int) -> int:
        if rank == 0 and number == 1:
            torch.save((number, model.state_dict(), optimizer.state_dict()), checkpoint)
        return workload.trainers

    replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    keep_stepping(workload, rank, replica, optimizer, folder, first, save_once)


if __name__ == "__main__":
    train_with_ddp(Path(sys.argv[1]))
