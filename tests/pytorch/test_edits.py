"""Edits of weights and gradients that go round autograd, and torch's own clip."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD

import stepwell
from harness import wait_until
from pytorch.recipes import (
    Recipe,
    assert_all_match,
    assert_matches,
    joined,
    network,
    random_gradients,
    regression,
    rule,
    tensors,
    train,
    zeros,
)
from stepwell import _model

PLAIN_SGD = rule(SGD, lr=0.1)
REFUSAL = r"0 was changed outside the optimizer.*push_weights"

LAYOUTS = {
    "scalar": lambda: torch.tensor(2.0),
    "matrix": lambda: torch.randn(300, 301),
    "bfloat16": lambda: torch.randn(5000).bfloat16(),
    "channels_last": lambda: torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last),
    "gaps": lambda: torch.randn(60, 60)[:, :50:2],
}


def stepped(wrap, model, **keywords):
    optimizer = wrap(model, **keywords)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_clamp_through_data_is_refused_until_it_is_pushed(layout, transport, wrap):
    torch.manual_seed(0)
    model = nn.ParameterList([LAYOUTS[layout](), torch.randn(9)])
    optimizer = stepped(wrap, model, transport=transport)
    clamped = model[0].data.clamp_(-0.5, 0.5).clone()
    for call in (optimizer.step, partial(optimizer.clip_grad_norm_, 1.0), optimizer.step):
        with pytest.raises(stepwell.Invalid, match=REFUSAL):
            call()
    optimizer.push_weights()
    optimizer.step()
    assert_matches(model[0].data, clamped - 1)


@pytest.mark.parametrize(
    ("shape", "part"),
    [
        ((95,), 94),
        ((1024, 1024), slice(501, 505)),
        ((4096, 256), (..., 77)),
        ((64, 64), slice(33, 35)),
    ],
    ids=["any element of a small tensor", "4,096 in a row", "a column", "a 32nd"],
)
def test_the_smallest_edits_that_are_promised_are_seen(shape, part, wrap):
    model = zeros(shape)
    optimizer = stepped(wrap, model)
    model[0].data[part] = 7.0
    with pytest.raises(stepwell.Invalid, match=REFUSAL):
        optimizer.step()


def test_weights_that_are_put_back_or_are_nan_are_no_edit(wrap):
    model = nn.ParameterList([torch.tensor([1.0, math.nan])])
    optimizer = stepped(wrap, model)
    kept = model[0].data.clone()
    model[0].data.zero_()
    model[0].data.copy_(kept)
    optimizer.step()
    assert model[0][0] == -1.0


def test_an_edit_while_frozen_is_refused_on_thawing(wrap):
    model = zeros((3,), (3,))
    model[0].requires_grad_(False)
    optimizer = wrap(model)
    model[0].data.add_(5.0)
    optimizer.step()
    model[0].requires_grad_(True).grad = torch.ones(3)
    with pytest.raises(stepwell.Invalid, match=REFUSAL):
        optimizer.step()
    optimizer.push_weights()
    optimizer.step()
    assert model[0].tolist() == [4.0] * 3


def test_a_model_loaded_through_data_after_the_state_is_taken(wrap):
    model = zeros((3,))
    optimizer = stepped(wrap, model)
    optimizer.load_state_dict(optimizer.state_dict())
    model[0].data.fill_(5.0)
    optimizer.step()
    assert model[0].tolist() == [4.0] * 3


def test_weights_whose_memory_is_freed_under_them_are_not_read_there(wrap):
    model = zeros((2**23,))  # so large that malloc gives it back to the system
    optimizer = wrap(model, transport="grpc")
    model.share_memory()
    optimizer.push_weights()
    model[0].data[:4093] = 1.0
    with pytest.raises(stepwell.Invalid, match=REFUSAL):
        optimizer.step()


def test_as_on_a_gpu_the_step_that_undoes_an_edit_says_so(wrap, monkeypatch):
    monkeypatch.setattr(_model, "HostSample", _model.DeviceSample)
    model = zeros((3,))
    optimizer = stepped(wrap, model)
    optimizer.step()
    model[0].data.fill_(5.0)
    with pytest.raises(stepwell.Invalid, match=r"0 was changed.*just been made.*push_weights"):
        optimizer.step()
    assert (optimizer.step_count, model[0].tolist()) == (3, [-3.0] * 3)
    model[0].data.fill_(5.0)
    optimizer.push_weights()
    optimizer.step()
    assert model[0].tolist() == [4.0] * 3


def clamp_then_step(last_step, **keywords):
    """An elastic job that edits its weights in every step."""
    recipe = Recipe(partial(tensors, (500,)), PLAIN_SGD)
    with joined(recipe, min_trainers=1, **keywords) as (model, optimizer):
        together = 0
        while together < last_step:
            model[0].data.clamp_(-0.5, 0.5)
            optimizer.push_weights()
            assert model[0].abs().max() <= 0.5
            random_gradients(model, keywords["rank"], optimizer.step_count)
            optimizer.step()
            together += len(optimizer.last_step.ranks) == 2
        return model.state_dict()


def test_a_newcomer_joins_trainers_that_push_before_each_step(cluster, processes):
    started = cluster(flags=["--lease", "1"])
    start = partial(processes.start, clamp_then_step, 3, address=started.address, world_size=2)
    veteran = start(rank=1)
    wait_until(lambda: int((started.job() or {"step": 0})["step"]) > 2)
    assert_matches(start(rank=0).result(), veteran.result())


def edited_gradients(model, rank, step):
    regression(model, rank, step)
    model[0].weight.grad.data.mul_(rank + 2)
    model[0].bias.grad.data = torch.ones(96) * rank
    model[2].weight.grad.clamp_(-0.01, 0.01)
    model[2].bias.grad = model[2].bias.grad.sign()


def test_what_grad_holds_at_the_step_is_used(shared, job, processes):
    recipe = Recipe(network, PLAIN_SGD, edited_gradients)
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)


def clip_with_torch(model, rank, step):
    regression(model, rank, step)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize(("world_size", "warnings"), [(1, 0), (2, 1)])
def test_torchs_clip_warns_once_among_several(world_size, warnings, shared, job, processes):
    recipe = Recipe(network, PLAIN_SGD, clip_with_torch)
    ranks = processes.start_ranks(world_size, train, recipe, address=shared(2).address, job=job)
    assert_all_match([rank.result() for rank in ranks], recipe)
    for rank in ranks:
        assert rank.log().count("clips each trainer's own gradient") == warnings


def train_in_ordinary_ways(**keywords):
    with joined(Recipe(network, PLAIN_SGD), **keywords) as (model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(8):
            optimizer.zero_grad(set_to_none=step % 4 < 2)
            for _ in range(2):
                scaler.scale(model(torch.randn(4, 16)).square().mean()).backward()
            model[0].weight.grad[0] = 0
            if step % 2:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(0.1)
            scaler.step(optimizer)
            scaler.update()
        return optimizer.step_count


def test_accumulating_scaling_masking_and_our_clip_do_not_warn(shared, job, processes):
    ranks = processes.start_ranks(2, train_in_ordinary_ways, address=shared(2).address, job=job)
    for rank in ranks:
        assert rank.result() == 8
        assert "WARNING" not in rank.log()
