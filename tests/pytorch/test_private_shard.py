"""A lone trainer with no address, whose state has nowhere else to be."""

import os
import signal
from pathlib import Path

import pytest
import torch

import stepwell
from harness import wait_until
from pytorch.processes import pause


def wrap(model, **keywords):
    return stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=1), **keywords)


def step_before_and_after_a_pause(**keywords):
    model = torch.nn.ParameterList([torch.zeros(4)])
    optimizer = wrap(model, **keywords)
    model[0].grad = torch.ones(4)
    optimizer.step()
    pause()
    optimizer.step()
    return model[0].tolist()


def test_a_stopped_trainer_keeps_its_shard_for_longer_than_a_cluster_would_wait(cluster, processes):
    other = cluster()
    private = processes.start(step_before_and_after_a_pause, env={"STEPWELL_LEASE": "1"})
    bystander = processes.start(step_before_and_after_a_pause, address=other.address)
    for trainer in (private, bystander):
        trainer.wait_for_pause()
        os.kill(trainer.pid, signal.SIGSTOP)
    wait_until(lambda: "is gone" in other.logs())
    os.kill(private.pid, signal.SIGCONT)
    private.proceed()
    assert private.result() == [-2] * 4


def test_there_is_nothing_to_resume():
    with pytest.raises(stepwell.Invalid, match="nothing to resume on a private shard"):
        wrap(torch.nn.Linear(2, 2), resume=True)


def shared_bytes_with_most_frozen():
    model = torch.nn.ParameterList([torch.ones(16 << 20), torch.zeros(4)])
    model[0].requires_grad_(False)
    optimizer = wrap(model)
    lines = Path("/proc/self/status").read_text().splitlines()
    resident = next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssShmem"))
    model[0].requires_grad_(True).grad = torch.ones(16 << 20)
    optimizer.step()
    assert not model[0].any()
    return resident


def test_frozen_parameters_give_their_shared_memory_back(processes):
    assert processes.start(shared_bytes_with_most_frozen).result() < 8 << 20
