"""Trainings drawn from a seed give the weights and the state that torch.optim gives."""

import inspect
import random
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
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)

from pytorch.muon import RATIOS, exact
from pytorch.recipes import Recipe, assert_matches, assert_same_bits, joined, seeded, tensors

KINDS = (SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Adagrad, Adadelta)
KINDS += (ASGD, Rprop, Adafactor, Muon)
SHAPES = ((), (0, 3), (1,), (7,), (5, 3, 2), (127,), (33, 31), (1024,), (1025,), (3, 3001))
# Muon takes only matrices, and torch's Adafactor divides by the number of elements.
SHAPES_OF = {
    Muon: ((1, 1), (1, 7), (127, 1), (5, 6), (33, 31), (32, 32), (3, 3001), (70, 19)),
    Adafactor: ((), (1,), (7,), (1, 9), (5, 3, 2), (33, 31), (1025,), (3, 3001), (2, 3, 17, 5)),
}
FLAG = (False, True)
# Every option of every kind. One that a new release of torch adds is a KeyError here.
VALUES = {
    "lr": (0.0, 0.003, 0.02),
    # A beta2 of 0 would divide by one gradient alone, and magnify its rounding where it is small.
    "betas": ((0.9, 0.999), (0.0, 0.5), (0.3, 0.9), (0.8, 0.7), (0.95, 0.95)),
    # With a smaller one, the rounding of a gradient that decay all but cancels decides a step.
    "eps": (1e-3, 0.1),
    "weight_decay": (0, 0.01, 0.3),
    "momentum": (0, 0.4, 0.9),
    "dampening": (0, 0.3, 1),
    "alpha": (0.9, 0.99),
    "rho": (0, 0.4, 0.9, 1),
    "lr_decay": (0, 0.2),
    "initial_accumulator_value": (0, 0.1, 3),
    "momentum_decay": (0, 4e-3, 0.7, 30),
    "lambd": (0, 1e-4, 2),
    "t0": (0, 2.5, 1e6),
    "etas": ((0.5, 1.2), (0.1, 3)),
    "step_sizes": ((1e-6, 50), (0.005, 0.03)),
    "beta2_decay": (0, -0.3, -0.8),
    "d": (1, 1.5, 100),
    "ns_coefficients": ((3.4445, -4.775, 2.0315), (1.5, -0.5, 0), (2, -1.5, 0.5)),
    "ns_steps": (0, 1, 5, 8),
    "adjust_lr_fn": tuple(RATIOS),
    "amsgrad": FLAG,
    "centered": FLAG,
    "decoupled_weight_decay": FLAG,
    "maximize": FLAG,
    "nesterov": FLAG,
    "foreach": FLAG,
}
VALUES_OF = {
    Adafactor: {"eps": ((None, 1e-3), (1e-3, 0), (0.7, 2)), "lr": (0.0, 0.02, 0.6)},
    Muon: {"eps": (1e-7, 5)},
}
UNDRAWN = {"params", "capturable", "differentiable", "fused"}
# torch cannot follow a change that asks for another moment, and SGD's options must suit each other.
FIXED = {"amsgrad", "centered", "dampening", "momentum", "nesterov"}


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def draw_value(chance, kind, name):
    return chance.choice((VALUES | VALUES_OF.get(kind, {}))[name])


def draw_options(chance, kind):
    names = [name for name in inspect.signature(kind).parameters if name not in UNDRAWN]
    options = {name: draw_value(chance, kind, name) for name in names}
    is_nesterov = kind is SGD and options["nesterov"]
    return options | {"momentum": 0.8, "dampening": 0} if is_nesterov else options


def make_optimizer(seed, model, *, is_reference=False):
    """Some parameters are frozen, and some are in no group."""
    chance, kind = random.Random(f"optimizer {seed}"), kind_of(seed)
    parameters = chance.sample(list(model), len(model))
    groups = [{"params": [parameters.pop()]}]
    for parameter in parameters:
        parameter.requires_grad_(chance.random() > 0.15)
        if chance.random() < 0.3:
            groups.append({"params": [], **draw_options(chance, kind)})
        if chance.random() < 0.9:
            chance.choice(groups)["params"].append(parameter)
    make = exact(kind) if is_reference else kind
    return make([group for group in groups if group["params"]], **draw_options(chance, kind))


def draw_recipe(seed):
    chance = random.Random(seed)
    allowed = SHAPES_OF.get(kind_of(seed), SHAPES)
    shapes = [chance.choice(allowed[2:]), *chance.choices(allowed, k=chance.randrange(7))]
    steps = chance.randint(1, 12)
    return Recipe(partial(tensors, *shapes), partial(make_optimizer, seed), steps=steps)


def draw_gradient(seed, index, parameter, rank, step):
    absence = random.Random(f"absence {seed} {index}").choice((0, 0, 0.3, 0.8, 1))
    if (
        not parameter.requires_grad
        or random.Random(f"{seed} {index} {rank} {step}").random() < absence
    ):
        return None
    return torch.randn(parameter.shape, generator=seeded(rank, 100 * step + index))


def run(seed, model, optimizer, ranks, world_size):
    """Step on the mean that `ranks` contribute to, and now and then change an option."""
    chance = random.Random(f"edits {seed}")
    for step in range(draw_recipe(seed).steps):
        for index, parameter in enumerate(model):
            drawn = [draw_gradient(seed, index, parameter, rank, step) for rank in ranks]
            present = [gradient for gradient in drawn if gradient is not None]
            parameter.grad = sum(present) / world_size if present else None
        optimizer.step()
        group = chance.choice(optimizer.param_groups)
        name = chance.choice(sorted(draw_options(chance, kind_of(seed)).keys() - FIXED))
        group[name] = draw_value(chance, kind_of(seed), name)
        if chance.random() < 0.15:
            optimizer.load_state_dict(optimizer.state_dict())
    return model.state_dict(), optimizer.state_dict()["state"]


def train_each(addresses, job, **keywords):
    outcomes = {}
    for seed, address in addresses.items():
        with joined(draw_recipe(seed), address=address, job=f"{job}-{seed}", **keywords) as pair:
            outcomes[seed] = run(seed, *pair, [keywords["rank"]], 1)
    return outcomes


def assert_matches_torch(seed, weights, state, world_size):
    recipe = draw_recipe(seed)
    model = recipe.make_model()
    optimizer = make_optimizer(seed, model, is_reference=True)
    expected = run(seed, model, optimizer, range(world_size), world_size)
    assert_matches(weights, expected[0])
    assert {key: set(entry) for key, entry in state.items()} == {
        key: set(entry) for key, entry in expected[1].items()
    }
    for key, entry in expected[1].items():
        for name, moment in entry.items():
            # A moment is a sum of terms as large as its largest element, which may be far above 1.
            size = max(1, moment.abs().max()) if moment.numel() else 1
            assert_matches({name: state[key][name] / size}, {name: moment / size})


BATCHES = [*range(3), *(pytest.param(batch, marks=pytest.mark.long) for batch in range(3, 60))]


@pytest.mark.parametrize("batch", BATCHES)
def test_drawn_trainings_match_torch(batch, shared, job, processes):
    """A batch has one draw of each kind."""
    world_size = 1 + batch % 3
    seeds = range(batch * len(KINDS), (batch + 1) * len(KINDS))
    shard_counts = {seed: random.Random(f"shards {seed}").choice((1, 2, 4, 5)) for seed in seeds}
    addresses = {seed: shared(count).address for seed, count in shard_counts.items()}
    first, *others = processes.run_ranks(world_size, train_each, addresses, job)
    for outcomes in others:
        assert_same_bits(outcomes, first)
    for seed in seeds:
        print("seed", seed)
        assert_matches_torch(seed, *first[seed], world_size)
