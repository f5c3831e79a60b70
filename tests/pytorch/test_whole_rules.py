"""Muon and Adafactor, which step each tensor as a whole, with any layout, type and shard count."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import ASGD, Adafactor, Muon, Rprop

import stepwell
from pytorch.muon import ExactMuon, assert_near, exact
from pytorch.recipes import (
    Recipe,
    assert_matches,
    assert_same_bits,
    random_gradients,
    reference,
    rule,
    tensors,
    train,
)
from pytorch.states import run, saved

# Wide, tall, square and of rank one. The first spans several chunks.
MATRICES = partial(tensors, (40, 130), (70, 9), (33, 33), (1, 7))
MUON = Recipe(MATRICES, rule(Muon, lr=0.02), clips=((50.0, 2.0),))


@pytest.fixture(scope="module")
def muons_weights(shared):
    return train(MUON, address=shared(1).address, job="muons-weights").weights


def test_muon_matches_float64_and_is_near_torchs(muons_weights):
    assert_matches(muons_weights, reference(MUON._replace(optimizer=rule(ExactMuon, lr=0.02)))[0])
    assert_near(muons_weights, reference(MUON).weights, MUON.make_model().state_dict())


@pytest.mark.parametrize(("shards", "transport"), [(2, "auto"), (5, "auto"), (2, "grpc")])
def test_muon_has_the_same_bits_on_any_shards(shards, transport, muons_weights, shared, job):
    outcome = train(MUON, address=shared(shards).address, job=job, transport=transport)
    assert_same_bits(outcome.weights, muons_weights)


def transposed():
    return nn.ParameterList([torch.randn(9, 70).t(), torch.randn(12, 40)[:, ::2]])


def channels_last():
    return tensors((6, 5, 3, 2), (4, 3, 1, 1)).to(memory_format=torch.channels_last)


def complex_tensors():
    return nn.ParameterList(torch.randn(shape, dtype=torch.complex64) for shape in ((), (5, 3)))


@pytest.mark.parametrize(
    ("kind", "make_model"),
    [
        (Muon, transposed),
        (Adafactor, transposed),
        (Adafactor, channels_last),
        (ASGD, complex_tensors),
        (Rprop, complex_tensors),
    ],
)
def test_strides_and_complex_numbers_are_as_in_torch(kind, make_model, wrap):
    recipe = Recipe(make_model)
    model, twin = recipe.make_model(), recipe.make_model()
    optimizer = wrap(model, kind(model.parameters(), lr=torch.tensor(0.02)))
    plain = exact(kind)(twin.parameters(), lr=torch.tensor(0.02))
    for steps in (range(2), range(2, 4)):
        for step in steps:
            for each in (model, twin):
                torch.manual_seed(step)
                for parameter in each:
                    parameter.grad = torch.randn(parameter.shape, dtype=parameter.dtype)
            optimizer.step()
            plain.step()
        assert_matches(optimizer.state_dict()["state"], plain.state_dict()["state"])
        optimizer.load_state_dict(saved(plain.state_dict()))
    assert_matches(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(Muon, torch.bfloat16), (Adafactor, torch.bfloat16), (Adafactor, torch.half)],
)
def test_a_16_bit_model_follows_float32_masters_with_its_own_epsilon(kind, dtype, wrap):
    model = Recipe(MATRICES).make_model().to(dtype)
    twin = nn.ParameterList(each.detach().float() for each in model)
    options = {"eps": (torch.finfo(dtype).eps, 1e-3)} if kind is Adafactor else {}
    optimizer = wrap(model, kind(model.parameters(), lr=0.02))
    plain = exact(kind)(twin.parameters(), lr=0.02, **options)
    for step in range(3):
        random_gradients(model, 0, step)
        for ours, theirs in zip(model, twin, strict=True):
            # Gradients this small are below the epsilon, which then decides the step.
            theirs.grad = ours.grad.mul_(2**-11).float()
        optimizer.step()
        plain.step()
    masters = optimizer.state_dict()["stepwell"]["masters"]
    assert_matches(masters, {index: each.detach() for index, each in enumerate(twin)})


@pytest.mark.parametrize("kind", [Muon, Adafactor])
def test_a_complex_parameter_is_refused_as_torch_refuses_it(kind, wrap):
    model = nn.ParameterList([torch.ones(3, 2), torch.ones(3, 2, dtype=torch.complex64)])
    with pytest.raises(stepwell.Unsupported, match=r"1 is complex.*another optimizer"):
        wrap(model, kind(model.parameters()))
    model[1].requires_grad_(False)
    optimizer = wrap(model, kind(model.parameters()))
    name, shape = ("momentum_buffer", (3, 2)) if kind is Muon else ("row_var", (3, 1))
    state = {1: {name: torch.ones(shape, dtype=torch.complex64)}}
    with pytest.raises(stepwell.Invalid, match=f"state of 1 has the unknown key '{name}'"):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    model[1].requires_grad_(True)
    with pytest.raises(stepwell.Unsupported, match="1 is complex"):
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        (Muon, lambda group, _: group.update(adjust_lr_fn="rms"), r"'rms'.*'match_rms_adamw'"),
        (Muon, lambda group, _: group.update(ns_steps=100), "ns_steps"),
        (Muon, lambda group, model: group["params"].append(model[1]), "steps only matrices"),
        (Adafactor, lambda group, model: group["params"].append(model[1]), "several types"),
    ],
)
def test_what_a_rule_cannot_do_is_refused_and_may_be_put_right(kind, spoil, message, wrap):
    model = nn.ParameterList([torch.ones(3, 2), torch.ones(3, dtype=torch.bfloat16)])
    optimizer = wrap(model, kind([model[0]]))
    group = optimizer.param_groups[0]
    before = {**group, "params": [model[0]]}
    spoil(group, model)
    with pytest.raises(stepwell.Error, match=message):
        run(model, optimizer, [0])
    group.update(before)
    run(model, optimizer, [0])
    assert optimizer.step_count == 1
