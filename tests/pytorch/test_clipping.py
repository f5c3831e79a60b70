"""Clipping acts on the mean gradient, and holds or lapses as torch's in-place clip would."""

import math
from functools import partial

import pytest
import torch

import stepwell
from pytorch.recipes import Recipe, assert_all_match, assert_matches, rule, train, zeros

SGD = rule(torch.optim.SGD, lr=1.0)


@pytest.mark.parametrize(
    "clips",
    [((50.0, 2.0),), ((1e4, 1.0),), ((1.0, math.inf),), ((1e9, 2.0),), ((50.0, 2.0), (0.1, "inf"))],
    ids=["2-norm", "1-norm", "infinity-norm", "not reached", "twice"],
)
def test_clipping_matches_torch(clips, shared, job, processes):
    recipe = Recipe(optimizer=rule(torch.optim.SGD, lr=0.3, momentum=0.9), clips=clips)
    outcomes = processes.run_ranks(3, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)


def three_and_four_then_cancelling(model, rank, step):
    """The two ends of the tensor are on different shards."""
    ends = [(2.0, 8.0), (4.0, 0.0)] if step == 0 else [(10.0, 10.0), (-10.0, -10.0)]
    model[0].grad = torch.zeros(8192)
    model[0].grad[0], model[0].grad[-1] = ends[rank]


@pytest.mark.parametrize(("norm_type", "norm"), [(2.0, 5.0), (1.0, 7.0), (math.inf, 4.0)])
def test_the_norm_is_of_the_mean_across_shards(norm_type, norm, shared, job, processes):
    clips = ((1.0, norm_type),)
    recipe = Recipe(partial(zeros, (8192,)), SGD, three_and_four_then_cancelling, 2, clips)
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert outcomes[0].norms == [norm, 0.0]
    assert_all_match(outcomes, recipe)


def backward(model, *gradient):
    (torch.stack(list(model)) @ torch.tensor(gradient)).backward()


def assert_moved_by(model, *gradient):
    assert_matches(-torch.stack(list(model)), torch.tensor(gradient))


@pytest.fixture
def clipped(wrap):
    """Two weights at 0, whose gradient (3, 4) has been clipped to length 1 but not yet stepped."""
    model = zeros((), ())
    optimizer = wrap(model)
    backward(model, 3.0, 4.0)
    assert optimizer.clip_grad_norm_(1.0) == 5.0
    return model, optimizer


def test_a_second_clip_compounds_and_neither_outlives_the_step(clipped):
    model, optimizer = clipped
    assert optimizer.clip_grad_norm_(2.0).item() == pytest.approx(1.0)
    optimizer.step()
    assert_moved_by(model, 0.6, 0.8)
    optimizer.step()
    assert_moved_by(model, 3.6, 4.8)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
def test_clearing_the_gradients_takes_the_clip_back(cleared_by, set_to_none, clipped, caplog):
    model, optimizer = clipped
    (model if cleared_by == "model" else optimizer).zero_grad(set_to_none)
    backward(model, 6.0, -8.0)
    optimizer.step()
    assert_moved_by(model, 6.0, -8.0)
    assert (optimizer.step_count, caplog.text) == (1, "")


def test_new_gradients_may_be_clipped_instead(clipped):
    model, optimizer = clipped
    model[0].grad, model[1].grad = torch.tensor(6.0), torch.tensor(-8.0)
    assert optimizer.clip_grad_norm_(5.0) == 10.0
    optimizer.step()
    assert_moved_by(model, 3.0, -4.0)


def test_another_backward_pass_adds_to_the_clipped_gradient(clipped):
    model, optimizer = clipped
    backward(model, 3.0, 4.0)
    optimizer.step()
    assert_moved_by(model, 3.6, 4.8)


def scale_in_place(model):
    for parameter in model:
        parameter.grad.mul_(2)


def scale_by_replacing(model):
    for parameter in model:
        parameter.grad = parameter.grad * 2


@pytest.mark.parametrize("double", [scale_in_place, scale_by_replacing])
def test_editing_gradients_that_our_method_left_unscaled_is_refused(double, clipped):
    model, optimizer = clipped
    double(model)
    with pytest.raises(stepwell.Invalid, match="edited after the optimizer's clip_grad_norm_"):
        optimizer.step()
    assert_moved_by(model, 0.0, 0.0)
    assert optimizer.clip_grad_norm_(5.0) == 10.0
    optimizer.step()
    assert_moved_by(model, 3.0, 4.0)


def test_only_measuring_the_norm_leaves_the_gradients_free(wrap):
    model = zeros((), ())
    optimizer = wrap(model)
    backward(model, 3.0, 4.0)
    assert optimizer.clip_grad_norm_(math.inf) == 5.0
    scale_in_place(model)
    optimizer.step()
    assert_moved_by(model, 6.0, 8.0)


def test_an_unknown_norm_is_refused_and_the_earlier_clip_holds(clipped):
    model, optimizer = clipped
    with pytest.raises(stepwell.Error, match="norm_type a str"):
        optimizer.clip_grad_norm_(0.1, norm_type="Frobenius")
    optimizer.step()
    assert_moved_by(model, 0.6, 0.8)


def test_pushing_weights_does_not_cost_a_clip(clipped):
    model, optimizer = clipped
    optimizer.push_weights()
    optimizer.step()
    assert_moved_by(model, 0.6, 0.8)
