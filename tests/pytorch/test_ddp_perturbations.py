"""A script that perturbs the weights with its gradient gets DDP's weights, or an error."""

import contextlib

import pytest
from torch.nn.utils import clip_grad_norm_

from pytorch.ddp import STEPS, network, sgd, values

DROPS = {
    "the model drops": lambda model, _: model.zero_grad(),
    "the model zeroes": lambda model, _: model.zero_grad(set_to_none=False),
    "the optimizer drops": lambda _, optimizer: optimizer.zero_grad(),
    "the optimizer zeroes": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
}


def perturb(run, remedy, drop, ascents=1, clips=False):
    """With a `drop` this is SAM, or PGD if it ascends again. With none it is FGM."""
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    parameters = list(model.parameters()) if drop else [model[0].weight]
    for step in range(STEPS):
        optimizer.zero_grad()
        kept = [each.data.clone() for each in parameters]
        for _ in range(ascents):
            with run.no_sync() if remedy == "no_sync" else contextlib.nullcontext():
                run.loss(forward, step).backward()
            if remedy == "reduce":
                run.reduce_gradients()
            if clips:
                clip_grad_norm_(model.parameters(), 0.5)
            for each in parameters:
                each.data.add_(0.05 * each.grad / each.grad.norm())
            if drop:
                DROPS[drop](model, optimizer)
        run.loss(forward, step).backward()
        for each, old in zip(parameters, kept, strict=True):
            each.data = old
        optimizer.step()
    return values(model)


@pytest.mark.parametrize("ascents", [1, 3])
@pytest.mark.parametrize("drop", [None, *DROPS])
def test_a_perturbation_by_each_ranks_gradient_is_an_error_with_two_remedies(drop, ascents, ranks):
    ranks.assert_refused("as SAM.*reduce_gradients.*no_sync", perturb, None, drop, ascents)
    ranks.assert_matches(perturb, "no_sync", drop, ascents)
    ranks.assert_matches(perturb, "reduce", drop, ascents)


def test_a_clip_does_not_hide_a_perturbation(ranks):
    ranks.assert_refused("as SAM", perturb, None, "the optimizer drops", 1, True)
    ranks.assert_matches(perturb, "reduce", "the optimizer drops", 1, True)


def log_each_pass(run, logging_ranks):
    """All ranks also decay a bias between the passes, and drop the last two of an epoch."""
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for epoch in range(STEPS):
        optimizer.zero_grad()
        for part in range(5):
            run.loss(forward, epoch, part).backward()
            if run.rank in logging_ranks:
                assert all(each.grad.data.norm() > 0 for each in model.parameters())
            model[0].bias.data.mul_(0.9)
            if part == 2:
                optimizer.step()
                optimizer.zero_grad()
    return values(model)


@pytest.mark.parametrize("logging_ranks", [(0,), (0, 1)])
def test_reading_gradients_between_passes_on_the_same_weights_is_no_error(logging_ranks, ranks):
    ranks.assert_matches(log_each_pass, logging_ranks)
