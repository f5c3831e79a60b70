"""Stepwell's trainer, which `stepwell local --trainers` starts."""

import contextlib

from torch.optim import AdamW

import stepwell
from bench.model import ADAMW
from bench.works.kills.task import Task


def train(task: Task) -> None:
    model = task.model.build()
    adamw = AdamW(model.parameters(), **ADAMW)
    optimizer = stepwell.ShardedOptimizer(model, adamw, job="kills", min_trainers=1)
    sampler = stepwell.ElasticSampler(optimizer, task.samples, batch_size=1)
    if sampler.epoch > 0:
        return
    for (index,) in sampler:
        optimizer.zero_grad()
        model(task.sample(index)).mean().backward()
        with contextlib.suppress(stepwell.Rejoined):
            optimizer.step()
            samples = sampler.epoch * task.samples + sampler.samples_used
            task.record(optimizer.rank, optimizer.step_count, samples)


if __name__ == "__main__":
    train(Task.from_command_line())
