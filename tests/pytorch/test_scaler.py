"""Under a stock GradScaler the ranks stay in step, though their scales differ and one overflows."""

import math

import pytest
import torch

import stepwell
from pytorch.recipes import assert_matches, zeros
from pytorch.scaled import MANNERS, assert_skipped_together, train_scaled


@pytest.mark.parametrize("manner", MANNERS)
def test_every_rank_skips_the_step_that_overflowed_on_one(manner, shared, job, processes):
    results = processes.run_ranks(2, train_scaled, manner, address=shared(2).address, job=job)
    assert_skipped_together(results, manner)


def scaled_backward(wrap, dtype=torch.float32, gradient=(3.0, 4.0)):
    model = zeros((2,)).to(dtype)
    optimizer, scaler = wrap(model), torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(model[0].float() @ torch.tensor(gradient)).backward()
    return model, optimizer, scaler


def test_clipping_scaled_gradients_is_refused_and_may_be_put_right(wrap):
    model, optimizer, scaler = scaled_backward(wrap)
    optimizer.clip_grad_norm_(1.0)
    with pytest.raises(stepwell.Invalid, match=r"scaler\.unscale_\(optimizer\) before"):
        scaler.step(optimizer)
    scaler.unscale_(optimizer)
    assert optimizer.clip_grad_norm_(1.0) == 5.0
    scaler.step(optimizer)
    assert_matches(model[0].data, torch.tensor([-0.6, -0.8]))


def test_only_measuring_scaled_gradients_does_no_harm(wrap):
    model, optimizer, scaler = scaled_backward(wrap)
    assert optimizer.clip_grad_norm_(math.inf) == 40.0
    scaler.step(optimizer)
    assert model[0].tolist() == [-3.0, -4.0]


def test_a_refused_step_is_unscaled_once_when_it_is_tried_again(wrap):
    model, optimizer, scaler = scaled_backward(wrap)
    optimizer.param_groups[0]["lr"] = "fast"
    with pytest.raises(stepwell.Unsupported):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 1.0
    scaler.step(optimizer)
    assert model[0].tolist() == [-3.0, -4.0]


def test_an_overflow_that_the_clip_never_saw_is_skipped(wrap):
    model, optimizer, scaler = scaled_backward(wrap, gradient=(math.inf, 0.0))
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.clip_grad_norm_(2.0)
    scaler.step(optimizer)
    assert (optimizer.last_step.applied, model[0].tolist()) == (False, [0.0, 0.0])


def test_float16_gradients_are_refused_as_torch_refuses_them(wrap):
    _, optimizer, scaler = scaled_backward(wrap, torch.float16)
    with pytest.raises(stepwell.Unsupported, match="autocast"):
        scaler.step(optimizer)
