"""The DDP trainer, which torchrun starts, and starts again from its last checkpoint."""

import os
from pathlib import Path

import torch
from torch import distributed, nn
from torch.optim import AdamW, Optimizer

from bench.model import ADAMW
from bench.works.kills.task import Task


def save(folder: Path, number: int, model: nn.Module, optimizer: Optimizer) -> None:
    """Writes a checkpoint that survives a kill. It is not synced, which makes it cheaper than one
    that would survive the loss of the machine."""
    partial = folder / "partial"
    torch.save((number, model.state_dict(), optimizer.state_dict()), partial)
    # ext4 flushes a file that is renamed over another, so each checkpoint has a name of its own.
    older = list(folder.glob("*.pt"))
    partial.rename(folder / f"{number:09}.pt")
    for each in older:
        each.unlink()


def train(task: Task) -> None:
    distributed.init_process_group("gloo")
    rank, attempt = distributed.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    model = task.model.build()
    optimizer = AdamW(model.parameters(), fused=True, **ADAMW)
    done = 0
    if checkpoints := list(task.folder.glob("*.pt")):
        done, weights, state = torch.load(max(checkpoints), mmap=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    replica = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for number in range(done + 1, task.samples // task.trainers + 1):
        optimizer.zero_grad()
        replica(task.sample((number - 1) * task.trainers + rank)).mean().backward()
        optimizer.step()
        task.record(rank, number, number * task.trainers, attempt)
        if rank == 0 and task.saves_after(number):
            save(task.folder, number, model, optimizer)


if __name__ == "__main__":
    train(Task.from_command_line())
