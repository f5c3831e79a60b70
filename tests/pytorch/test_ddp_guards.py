"""Scripts that look at their gradients and then drop them give DDP's weights, or an error."""

import contextlib
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from pytorch.ddp import STEPS, adamw, network, train, values
from pytorch.test_ddp_clips import Branching, gradients


def is_not_finite(model):
    return any(each.isnan().any() or each.isinf().any() for each in gradients(model))


def is_a_spike(model):
    return not sum(each.data.norm() for each in gradients(model)) < 100


def has_a_long_norm(model):
    return not sum(each.norm() for each in gradients(model)) < 100


def drop_and_step(model, _optimizer):
    model.zero_grad()


def drop_by_the_optimizer(_model, optimizer):
    optimizer.zero_grad()


def zero_by_the_optimizer(_model, optimizer):
    optimizer.zero_grad(set_to_none=False)


def zero_and_step(model, _optimizer):
    model.zero_grad(set_to_none=False)


def drop_one_layer(model, _optimizer):
    model[0].zero_grad()


def guard(run, is_bad, drop, factor, *, bad_ranks=(1,), reduces=False, set_to_none=True):
    """The second batch is bad. With no `drop`, the script goes on to the next without a step."""
    model = network()
    forward, optimizer = run.wrap(model, adamw(model.parameters()))
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none)
        is_spoilt = step == 1 and run.rank in bad_ranks
        (run.loss(forward, step) * (factor if is_spoilt else 1)).backward()
        if reduces:
            run.reduce_gradients()
        if is_bad(model):
            if drop is None:
                continue
            drop(model, optimizer)
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return values(model)


def guard_with(run, keywords, *arguments):
    return guard(run, *arguments, **keywords)


@pytest.mark.parametrize("drop", [drop_and_step, drop_by_the_optimizer])
@pytest.mark.parametrize("is_bad", [is_not_finite, is_a_spike, has_a_long_norm])
def test_all_skip_the_step_in_which_one_rank_drops_a_nan(is_bad, drop, ranks):
    ranks.assert_matches(guard, is_bad, drop, math.nan, warns="is skipped")


DROPS = [drop_and_step, drop_by_the_optimizer, zero_by_the_optimizer, zero_and_step, drop_one_layer]


@pytest.mark.parametrize("drop", [*DROPS, None])
@pytest.mark.parametrize("is_bad", [is_a_spike, has_a_long_norm])
def test_a_spike_that_one_rank_drops_is_an_error_that_names_its_remedy(is_bad, drop, ranks):
    ranks.assert_refused("reduce_gradients", guard, is_bad, drop, 1e4)
    ranks.assert_matches(guard_with, {"reduces": True}, is_bad, drop, 1e4)
    ranks.assert_matches(guard_with, {"bad_ranks": (0, 1)}, is_bad, drop, 1e4)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_batch_that_one_rank_passes_over_is_an_error(set_to_none, ranks):
    keywords = {"set_to_none": set_to_none}
    ranks.assert_refused("looked at its", guard_with, keywords, is_not_finite, None, math.inf)


def log_on_one_rank_and_drop_on_all(run):
    def before(run, model, *_):
        if run.rank == 0:
            is_a_spike(model)
        model.trunk[0].weight.grad = None

    return train(run, before, model=Branching(run.rank), find_unused_parameters=True)


def make_a_pass_on_one_rank(run, reads):
    def after(run, model, optimizer, step):
        if run.rank == 0:
            with run.no_sync() if reads else contextlib.nullcontext():
                run.loss(model, step, 1).backward()
            if reads:
                is_a_spike(model)
            optimizer.zero_grad()

    return train(run, None, after)


def differentiate_on_one_rank_after_the_step(run):
    def after(run, model, _optimizer, step):
        if run.rank == 0:
            torch.autograd.grad(run.loss(model, step, 1), list(model.parameters()))
            is_a_spike(model)

    return train(run, None, after)


def drop_the_last_batch_of_the_longer_rank(run):
    model = network()
    _, optimizer = run.wrap(model, adamw(model.parameters()))
    for epoch in range(2):
        optimizer.zero_grad()
        run.loss(model, epoch).backward()
        optimizer.step()
        if run.rank:
            run.loss(model, epoch).backward()
            is_a_spike(model)
            optimizer.zero_grad()
        optimizer.sit_out()
    return values(model)


def test_drops_that_no_ranks_own_gradient_decides_are_no_error(ranks):
    ranks.assert_matches(log_on_one_rank_and_drop_on_all)
    ranks.assert_matches(differentiate_on_one_rank_after_the_step)
    ranks.assert_matches(make_a_pass_on_one_rank, False)
    ranks.assert_matches(make_a_pass_on_one_rank, True)
    torch.testing.assert_close(*ranks.under_stepwell(drop_the_last_batch_of_the_longer_rank))
