"""Trainings drawn from a seed give the weights and the state that torch.optim gives."""

import inspect
import random
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop

from pytorch.recipes import Recipe, assert_matches, assert_same_bits, joined, seeded, tensors

KINDS = (SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Adagrad, Adadelta)
SHAPES = ((), (0, 3), (1,), (7,), (5, 3, 2), (127,), (33, 31), (1024,), (1025,), (3, 3001))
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
    "amsgrad": FLAG,
    "centered": FLAG,
    "decoupled_weight_decay": FLAG,
    "maximize": FLAG,
    "nesterov": FLAG,
    "foreach": FLAG,
}
UNDRAWN = {"params", "capturable", "differentiable", "fused"}
# torch cannot follow a change that asks for another moment, and SGD's options must suit each other.
FIXED = {"amsgrad", "centered", "dampening", "momentum", "nesterov"}


def draw_options(chance, kind):
    names = [name for name in inspect.signature(kind).parameters if name not in UNDRAWN]
    options = {name: chance.choice(VALUES[name]) for name in names}
    return options | {"momentum": 0.8, "dampening": 0} if options.get("nesterov") else options


def make_optimizer(seed, model):
    """Some parameters are frozen, and some are in no group."""
    chance, kind = random.Random(f"optimizer {seed}"), KINDS[seed % len(KINDS)]
    parameters = chance.sample(list(model), len(model))
    groups = [{"params": [parameters.pop()]}]
    for parameter in parameters:
        parameter.requires_grad_(chance.random() > 0.15)
        if chance.random() < 0.3:
            groups.append({"params": [], **draw_options(chance, kind)})
        if chance.random() < 0.9:
            chance.choice(groups)["params"].append(parameter)
    return kind([group for group in groups if group["params"]], **draw_options(chance, kind))


def draw_recipe(seed):
    chance = random.Random(seed)
    shapes = [chance.choice(SHAPES[2:]), *chance.choices(SHAPES, k=chance.randrange(7))]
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
        name = chance.choice(sorted(draw_options(chance, KINDS[seed % len(KINDS)]).keys() - FIXED))
        group[name] = chance.choice(VALUES[name])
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
    expected = run(seed, model, recipe.optimizer(model), range(world_size), world_size)
    assert_matches(weights, expected[0])
    assert {key: set(entry) for key, entry in state.items()} == {
        key: set(entry) for key, entry in expected[1].items()
    }
    for key, entry in expected[1].items():
        for name, moment in entry.items():
            # A moment is a sum of terms as large as its largest element, which may be far above 1.
            size = max(1, moment.abs().max()) if moment.numel() else 1
            assert_matches({name: state[key][name] / size}, {name: moment / size})


BATCHES = [*range(6), *(pytest.param(batch, marks=pytest.mark.long) for batch in range(6, 60))]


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
