"""Small trainings that can be run two ways, through Stepwell and by plain torch, and compared."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import stepwell
from harness import DEADLINE_SECONDS

# A scalar, odd lengths round a vector and a chunk, and a tensor that spans buckets and shards.
AWKWARD_SHAPES = ((), (7,), (33, 31), (1024,), (1025,), (3, 100_003), (2, 3, 5))


def tensors(*shapes, dtype=torch.float32):
    """A model that is nothing but parameters, named "0", "1" and so on."""
    return torch.nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)


def zeros(*shapes):
    return torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)


def network():
    return torch.nn.Sequential(torch.nn.Linear(16, 96), torch.nn.Tanh(), torch.nn.Linear(96, 4))


def seeded(rank, step):
    return torch.Generator().manual_seed(1000 * step + rank)


def random_gradients(model, rank, step):
    generator = seeded(rank, step)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)


def regression(model, rank, step):
    inputs = torch.randn(32, 16, generator=seeded(rank, step))
    loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())
    loss.backward()
    return loss


def rule(kind, **options):
    """A Recipe's `optimizer`, with every parameter in one group."""
    return partial(_one_group, kind, options)


def _one_group(kind, options, model):
    return kind(model.parameters(), **options)


class Recipe(NamedTuple):
    model: Callable = partial(tensors, *AWKWARD_SHAPES)
    optimizer: Callable = rule(torch.optim.AdamW, lr=0.02, weight_decay=0.1)
    backward: Callable = random_gradients
    steps: int = 6
    # (max_norm, norm_type) for each clip before a step.
    clips: tuple = ()
    # Given the model and the optimizer, returns what to call after each step, with its number.
    schedule: Callable | None = None

    def make_model(self, rank=0):
        """Each rank starts from other weights, so that a job must take the lowest rank's."""
        torch.manual_seed(rank)
        return self.model()


class Outcome(NamedTuple):
    weights: dict
    norms: list


@contextlib.contextmanager
def joined(recipe, device="cpu", **keywords):
    """Yield a recipe's model and its ShardedOptimizer."""
    model = recipe.make_model(keywords.get("rank", 0)).to(device)
    keywords.setdefault("timeout", DEADLINE_SECONDS / 2)
    optimizer = stepwell.ShardedOptimizer(model, recipe.optimizer(model), **keywords)
    with contextlib.closing(optimizer):
        yield model, optimizer


def train(recipe, **keywords):
    """Be one trainer until the job has made the recipe's steps."""
    with joined(recipe, **keywords) as (model, optimizer):
        backward = partial(recipe.backward, model, keywords.get("rank", 0))
        steps = range(optimizer.step_count, recipe.steps)
        return _loop(recipe, model, optimizer, steps, backward, optimizer.clip_grad_norm_)


def reference(recipe, world_size=1, members=None):
    """What one process gets from torch.optim on the mean of the ranks' gradients.

    `members` lists the ranks of each step, where those are not all of them.
    """
    model = recipe.make_model()
    members = members or [range(world_size)] * recipe.steps
    backward = partial(_mean_gradients, recipe, model, members)
    clip = partial(_clip_exactly, list(model.parameters()))
    return _loop(recipe, model, recipe.optimizer(model), range(recipe.steps), backward, clip)


def _loop(recipe, model, optimizer, steps, backward, clip):
    after_step = recipe.schedule and recipe.schedule(model, optimizer)
    norms = []
    for step in steps:
        optimizer.zero_grad()
        backward(step)
        norms += [clip(*arguments).item() for arguments in recipe.clips]
        optimizer.step()
        if after_step:
            after_step(step)
    return Outcome({name: each.cpu() for name, each in model.state_dict().items()}, norms)


def _mean_gradients(recipe, model, members, step):
    replicas = [copy.deepcopy(model) for _ in members[step]]
    for rank, replica in zip(members[step], replicas, strict=True):
        recipe.backward(replica, rank, step)
    columns = zip(model.parameters(), *(replica.parameters() for replica in replicas), strict=True)
    for parameter, *copies in columns:
        gradients = [other.grad for other in copies if other.grad is not None]
        parameter.grad = sum(gradients) / len(replicas) if gradients else None


def _clip_exactly(parameters, max_norm, norm_type):
    """torch's clip, with the norm in float64: over 300,000 elements its own drifts past 1e-5."""
    gradients = [p.grad.double() for p in parameters if p.grad is not None and p.numel()]
    norm = torch.nn.utils.get_total_norm(gradients, norm_type).float()
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def assert_matches(actual, expected):
    """Assert equality to float32 rounding. Weights are of order 1; `atol` is for those near 0."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_all_match(outcomes, recipe):
    """The ranks agree exactly, and match the reference."""
    for outcome in outcomes[1:]:
        assert_same_bits(outcome, outcomes[0])
    assert_matches(outcomes[0], reference(recipe, len(outcomes)))
