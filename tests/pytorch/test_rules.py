"""Every rule and option gives what torch.optim gives, however its values change along the way."""

import warnings
from functools import partial

import pytest
import torch
from torch.optim import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import harness
from pytorch.recipes import (
    AWKWARD_SHAPES,
    Recipe,
    assert_all_match,
    assert_matches,
    network,
    reference,
    regression,
    rule,
    tensors,
    train,
)

# A simulated GPU is slow, and test_same_bits.py gives it a tensor that spans buckets and shards.
SHAPES = AWKWARD_SHAPES if harness.DEVICE == "cpu" else ((), (7,), (33, 31), (1025,), (3, 7001))

SGD_OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"maximize": True},
    {"momentum": 0.9},
    {"momentum": 0.9, "dampening": 0.3},
    {"momentum": 0.9, "nesterov": True},
    {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True},
    {"momentum": 0.8, "foreach": True},
]
ADAM_OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"betas": (0.7, 0.9), "eps": 0.01},
    {"betas": (0.0, 0.5)},
    {"betas": (0.9, 0.5), "amsgrad": True},
    {"maximize": True},
    {"betas": (0.9, 0.5), "amsgrad": True, "maximize": True, "weight_decay": 0.1},
    {"fused": True},
    {"lr": torch.tensor(0.03)},
]
CASES = [
    *((SGD, options) for options in SGD_OPTIONS),
    *((kind, options) for kind in (Adam, AdamW) for options in ADAM_OPTIONS),
    (Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    # test_drawn_trainings.py tries the options of these.
    *((kind, {}) for kind in (Adadelta, Adafactor, Adamax, ASGD, NAdam, RAdam, Rprop)),
    (Adagrad, {"fused": True}),
    (RMSprop, {"lr": 0.002, "centered": True}),
]


def describe(value):
    return "-".join(value) or "plain" if isinstance(value, dict) else None


@pytest.mark.parametrize(("kind", "options"), CASES, ids=describe)
def test_rule_matches_torch(kind, options, shared, job, processes):
    recipe = Recipe(partial(tensors, *SHAPES), rule(kind, **{"lr": 0.02, **options}), steps=20)
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)


def two_groups(kind, model):
    weights = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    biases = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0.0, "label": "biases"}]
    return kind(groups, lr=0.01, weight_decay=0.1)


def one_cycle_with_an_edit(_model, optimizer):
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=21)

    def after_step(step):
        scheduler.step()
        if step == 7:
            optimizer.param_groups[0]["weight_decay"] = 0.5
        assert optimizer.param_groups[1]["label"] == "biases"

    return after_step


@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_groups_follow_a_scheduler_and_a_manual_edit(kind, shared, job, processes):
    recipe = Recipe(network, partial(two_groups, kind), steps=20, schedule=one_cycle_with_an_edit)
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)


def halve_the_rate_in_place(_model, optimizer):
    return lambda _step: optimizer.param_groups[0]["lr"].mul_(0.5)


def test_a_tensor_rate_may_change_in_place(shared, job):
    def optimizer(model):
        return AdamW(model.parameters(), lr=torch.tensor(0.1))

    recipe = Recipe(optimizer=optimizer, schedule=halve_the_rate_in_place)
    assert_matches(train(recipe, address=shared(2).address, job=job), reference(recipe))


@pytest.mark.parametrize("bound_to", ["wrapped", "sharded"])
def test_a_scheduler_on_either_optimizer_works_without_a_warning(bound_to, wrap):
    model = torch.nn.ParameterList([torch.zeros(3)])
    wrapped = SGD(model.parameters(), lr=1.0)
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler = halving(wrapped) if bound_to == "wrapped" else None
        sharded = wrap(model, wrapped)
        scheduler = scheduler or halving(sharded)
        for _ in range(3):
            model[0].grad = torch.ones(3)
            sharded.step()
            scheduler.step()
    assert sharded.param_groups is wrapped.param_groups
    assert model[0].tolist() == [-1.75] * 3


def test_a_closure_runs_once_with_gradients_on_and_its_loss_comes_back(wrap):
    recipe = Recipe(network, rule(SGD, lr=0.1), regression, steps=1)
    model, losses = recipe.make_model(), []
    optimizer = wrap(model, recipe.optimizer(model))

    def closure():
        losses.append(regression(model, rank=0, step=0))
        return losses[-1]

    with torch.no_grad():
        assert [optimizer.step(closure)] == losses
    assert_matches(model.state_dict(), reference(recipe).weights)


def test_step_hooks_of_either_optimizer_run_once(wrap):
    model, calls = network(), []
    wrapped = SGD(model.parameters())
    wrapped.register_step_pre_hook(lambda *_: calls.append("before"))
    sharded = wrap(model, wrapped)
    sharded.register_step_post_hook(lambda *_: calls.append("after"))
    sharded.step()
    assert calls == ["before", "after"]


def test_a_lone_step_hook_of_any_kind_runs(wrap):
    optimizer, calls = wrap(network()), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda stepped, *_: calls.append(stepped)):
            optimizer.step()
    assert calls == [optimizer] * 4


def test_the_profiler_sees_a_step(wrap):
    optimizer = wrap(network())
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#ShardedOptimizer.step" in [each.name for each in profile.function_events]
