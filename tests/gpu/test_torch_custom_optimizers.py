"""An optimizer that runs in the trainers keeps its state on the GPU, and the job gets that state.

On the stand-in the model is on the CPU, and only the shards are on GPUs.
"""

import contextlib

import torch

import stepwell
from gpu.test_torch import job, processes, results, start  # noqa: F401
from pytorch.custom_optimizers import Scattered, lamb_and_adamw
from pytorch.muon import InTurn
from pytorch.processes import pause
from pytorch.recipes import assert_matches, assert_same_bits, random_gradients, tensors

STEPS, RESUMED_AT = 4, 2


def make(device):
    torch.manual_seed(0)
    model = tensors((), (7,), (33, 31), (3, 20_003)).to(device)
    return model, lamb_and_adamw(model.parameters(), Scattered)


def outcome(model, lamb):
    """Return the weights and the state, and where each tensor of the state is."""
    state = [tensor for entry in lamb.state.values() for tensor in entry.values()] + [lamb.flat]
    places = [tensor.device.type for tensor in state]
    return [each.detach().cpu() for each in model], [each.cpu() for each in state], places


def train_and_resume(device, rank, **keywords):
    """Return the outcome of a run with a resume, and that of plain torch on the same device."""
    for last in (RESUMED_AT, STEPS):
        model, optimizers = make(device)
        sharded = stepwell.ShardedOptimizer(
            model, optimizers, rank=rank, resume=last == STEPS, **keywords
        )
        with contextlib.closing(sharded):
            for step in range(sharded.step_count, last):
                random_gradients(model, rank, step)
                torch.nn.utils.clip_grad_norm_(model, 10.0)
                sharded.step()
        if last == RESUMED_AT:
            pause()
    actual = outcome(model, optimizers[0])

    model, optimizers = make(device)
    for step in range(STEPS):
        random_gradients(model, 0, step)
        first = [each.grad for each in model]
        random_gradients(model, 1, step)
        for parameter, gradient in zip(model, first, strict=True):
            parameter.grad = (gradient + parameter.grad) / 2
        torch.nn.utils.clip_grad_norm_(model, 10.0)
        InTurn(optimizers).step()
    return actual, outcome(model, optimizers[0])


def test_a_mixed_job_matches_torch_through_a_resume(machine, shards, start):  # noqa: F811
    ranks = start(shards(machine.device(0)), 2, train_and_resume)
    for rank in ranks:
        rank.wait_for_pause()
    for rank in ranks:
        rank.proceed()
    for actual, expected in results(ranks):
        assert_matches(actual[0], expected[0])
        assert_same_bits(actual[1], expected[1])
        assert actual[2] == expected[2]
