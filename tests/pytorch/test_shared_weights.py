"""Parameters that move to where the shards write, and those that must stay where they are."""

import gc
import os
from pathlib import Path

import pytest
import torch

import stepwell


def regions():
    return Path("/proc/self/maps").read_text().count("memfd:stepwell")


def step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()


def wrap(model, address, **options):
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    return stepwell.ShardedOptimizer(model, sgd, address=address, **options)


def zeros():
    return torch.nn.ParameterDict({name: torch.zeros(3000) for name in "ab"})


def outlive_the_optimizer(address):
    model = zeros()
    before = model["a"].data_ptr()
    optimizer = wrap(model, address)
    assert model["a"].data_ptr() != before
    step(model, optimizer)
    optimizer.close()
    del optimizer
    gc.collect()
    assert regions()
    assert model["a"].eq(-1).all()
    del model
    gc.collect()
    assert regions() == 0


def follow_an_alias(address):
    model = zeros()
    alias = model["a"].detach()[5:]
    step(model, wrap(model, address))
    assert alias.eq(-1).all()
    assert model["b"].eq(-1).all()


def read_in_a_forked_child(address):
    model = zeros()
    optimizer = wrap(model, address)
    step(model, optimizer)
    if (child := os.fork()) == 0:
        os._exit(int(-model["a"][-1].item()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@pytest.mark.parametrize("script", [outlive_the_optimizer, follow_an_alias, read_in_a_forked_child])
def test_shared_parameters(cluster, processes, script):
    processes.start(script, cluster(2).address).result()
