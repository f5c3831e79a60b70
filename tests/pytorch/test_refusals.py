"""What cannot be done is refused, as early as possible, with its cause and its remedy."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import stepwell
from pytorch.recipes import network, tensors, zeros
from stepwell._rule import find_rule


class OwnStep(AdamW):
    def step(self, closure=None):
        return super().step(closure)


class DisguisedStep(AdamW):
    @functools.wraps(AdamW.step)
    def step(self, closure=None):
        return None


class OwnHelper(AdamW):
    def _init_group(self, *arguments):
        return False


def with_a_patched_step(parameters):
    optimizer = AdamW(parameters)
    optimizer.step = lambda closure=None: None
    return optimizer


def with_an_unknown_adjustment(parameters):
    return torch.optim.Muon([{"params": [next(parameters)], "adjust_lr_fn": "mine"}])


class OwnOption(AdamW):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.defaults["caution"] = self.param_groups[0]["caution"] = 0.5


class Namesake(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})


Namesake.__name__ = "RAdam"


class OwnDefaults(SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: AdamW, r"the class AdamW; pass an instance"),
        (lambda parameters: SGD(parameters, differentiable=True), "differentiable=False"),
        (lambda parameters: SGD([*parameters, torch.ones(2, 9)]), r"\[2, 9\].*not in the model"),
        (lambda parameters: SGD([{"params": parameters, "lr": -1}]), r"lr.*-1"),
        (lambda parameters: SGD([{"params": parameters, "lr": None}]), r"'lr' is None"),
    ],
)
def test_an_optimizer_is_refused_at_set_up(make, message, wrap):
    model = network()
    with pytest.raises(stepwell.Error, match=message):
        wrap(model, make(model.parameters()))
    assert wrap(model).step_count == 0


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Namesake, "no rule for RAdam"),
        (OwnStep, "OwnStep has a step of its own"),
        (OwnOption, "no option 'caution'"),
        (DisguisedStep, "has a step of its own"),
        (OwnHelper, "has a _init_group of its own"),
        (with_a_patched_step, "has a step of its own"),
        (with_an_unknown_adjustment, "no adjust_lr_fn 'mine'"),
        (lambda each: torch.optim.Adafactor([*each, nn.Parameter(torch.ones(2).half())]), "types"),
    ],
)
def test_no_rule_stands_in_for_an_optimizer_that_steps_otherwise(make, reason):
    assert reason in find_rule(make(network().parameters()))


def test_a_subclass_that_keeps_the_step_is_accepted(wrap):
    model = zeros(())
    optimizer = wrap(model, OwnDefaults(model.parameters()))
    model[0].grad = torch.ones(())
    optimizer.step()
    assert model[0] == -0.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network().double(), r"0\.weight.*float64.*float32"),
        (lambda: tensors((2,), dtype=torch.complex128), r"complex128.*complex64"),
        (lambda: network().to("meta"), r"0\.weight is on meta.*CPU"),
        (lambda: nn.Sequential(nn.Embedding(4, 4, sparse=True)), r"0 makes sparse.*sparse=False"),
        (lambda: nn.Embedding(4, 4, max_norm=1.0), r"the model has a max_norm.*max_norm=None"),
        (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), r"sparse_coo.*dense"),
        (lambda: nn.LazyLinear(4), r"weight has no shape.*run the model once"),
    ],
)
def test_a_model_is_refused_at_set_up(make, message, wrap):
    with pytest.raises(stepwell.Error, match=message):
        wrap(make())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rank": 0}, "both or neither"),
        ({"world_size": 2}, "both or neither"),
        ({"rank": 2, "world_size": 2}, "rank < world_size"),
        ({"rank": -1, "world_size": 2}, "0 <= rank"),
        ({"rank": 0, "world_size": 2**32 + 1}, "4294967297"),
        ({"timeout": 0}, "timeout is 0.*seconds"),
        ({"timeout": math.nan}, "timeout is nan"),
        ({"resume": "no"}, "True or False"),
        ({"min_trainers": 0}, "min_trainers is 0.*from 1"),
        ({"min_trainers": 2}, "min_trainers"),
        ({"transport": "pigeon"}, "pigeon.*grpc"),
        ({"job": "cut\0short"}, "NUL"),
        ({"address": "127.0.0.1:port"}, "127.0.0.1:port"),
        ({"gradient_dtype": torch.int8}, "gradient_dtype is torch.int8.*bfloat16"),
        ({"weight_dtype": torch.float64}, "weight_dtype is torch.float64"),
        ({"address": None, "rank": 0, "world_size": 2}, "STEPWELL_ADDRESS"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_keyword_is_refused(keywords, message, wrap):
    with pytest.raises(stepwell.Error, match=message):
        wrap(network(), **keywords)


def test_half_an_answer_from_the_environment_is_refused(wrap, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(stepwell.Invalid, match="RANK"):
        wrap(network())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weight: setattr(weight, "grad", weight.grad.to_sparse()), "sparse=False"),
        (lambda weight: setattr(weight.grad, "data", weight.grad.double()), "float64"),
        (lambda weight: setattr(weight.grad, "data", torch.ones(2)), r"\[2\]"),
    ],
    ids=["sparse", "float64", "short"],
)
def test_a_gradient_is_refused_and_the_optimizer_goes_on(spoil, message, wrap):
    model = zeros((3,))
    optimizer = wrap(model)
    model[0].grad = torch.ones(3)
    spoil(model[0])
    with pytest.raises(stepwell.Unsupported, match=message):
        optimizer.step()
    model[0].grad = torch.ones(3)
    optimizer.step()
    assert (optimizer.step_count, model[0].tolist()) == (1, [-1.0] * 3)


def test_a_bad_rate_is_refused_each_time_and_the_optimizer_goes_on(wrap):
    model = zeros(())
    optimizer = wrap(model)
    model[0].grad = torch.ones(())
    optimizer.param_groups[0]["lr"] = math.nan
    for _ in range(2):
        with pytest.raises(stepwell.Invalid, match="lr"):
            optimizer.step()
    optimizer.param_groups[0]["lr"] = 2.0
    optimizer.step()
    assert model[0] == -2.0


def test_a_model_that_was_converted_after_set_up_is_refused(wrap):
    model = network()
    optimizer = wrap(model)
    model.half()
    with pytest.raises(stepwell.Invalid, match=r"float32.*now torch.float16.*before making"):
        optimizer.push_weights()


def test_the_wrapped_optimizer_cannot_step_until_it_is_let_go(wrap):
    model = zeros(())
    wrapped = SGD(model.parameters(), lr=1.0)
    sharded = wrap(model, wrapped)
    model[0].grad = torch.ones(())
    with pytest.raises(stepwell.Invalid, match="step only the ShardedOptimizer"):
        wrapped.step()
    sharded.step()
    sharded.close()
    wrapped.step()
    assert model[0] == -2


def test_an_optimizer_that_is_sharded_already_is_refused(wrap, job):
    model = network()
    with pytest.raises(stepwell.Unsupported, match="wraps an optimizer already; give the plain"):
        wrap(model, wrap(model), job=f"{job}-again")


def test_a_clip_that_is_given_parameters_is_shown_the_right_call(wrap):
    model = network()
    optimizer = wrap(model)
    for parameters in (model.parameters(), list(model.parameters()), model[0].weight.detach()):
        with pytest.raises(stepwell.Invalid, match=r"no parameters.*clip_grad_norm_\(1\.0\)"):
            optimizer.clip_grad_norm_(parameters, 1.0)


def test_nobody_is_told_to_resume_a_private_shard(wrap):
    optimizer = wrap(network(), address=None)
    optimizer.close()
    for call in (optimizer.state_dict, optimizer.step):
        with pytest.raises(stepwell.Error, match=r"private shard.*stepwell-server") as refusal:
            call()
        assert "resume" not in str(refusal.value)
