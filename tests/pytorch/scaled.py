"""A training under torch.amp.GradScaler, in which rank 1 overflows once, and its check."""

import math

import torch

from pytorch.recipes import Recipe, assert_matches, joined, random_gradients, reference

MANNERS = ("step alone", "unscale", "unscale and clip", "unscale and clamp")
STEPS, OVERFLOW = 4, 1
CLIP = (50.0, 2.0)
# Beyond every gradient, so that clamping changes nothing but an infinity.
CLAMP = 100.0


def train_scaled(manner, rank, **keywords):
    """Return the weights, whether each step was applied, and the last scale."""
    with joined(Recipe(), rank=rank, **keywords) as (model, optimizer):
        scaler = torch.amp.GradScaler(model[0].device.type, init_scale=2.0 ** (4 + 3 * rank))
        applied = []
        for step in range(STEPS):
            random_gradients(model, rank, step)
            for parameter in model:
                parameter.grad = scaler.scale(parameter.grad)
            if (rank, step) == (1, OVERFLOW):
                model[2].grad[5, 5] = math.inf
            _prepare(manner, scaler, model, optimizer)
            scaler.step(optimizer)
            scaler.update()
            applied.append(optimizer.last_step.applied)
        return model.cpu().state_dict(), applied, scaler.get_scale()


def _prepare(manner, scaler, model, optimizer):
    if "unscale" in manner:
        scaler.unscale_(optimizer)
    if "clip" in manner:
        optimizer.clip_grad_norm_(*CLIP)
    if "clamp" in manner:
        torch.nn.utils.clip_grad_value_(model.parameters(), CLAMP)


def _all_but_the_overflow(model, rank, step):
    random_gradients(model, rank, step + (step >= OVERFLOW))


def assert_skipped_together(results, manner):
    clips = (CLIP,) if "clip" in manner else ()
    expected = reference(Recipe(backward=_all_but_the_overflow, steps=STEPS - 1, clips=clips), 2)
    for weights, applied, _ in results:
        assert applied == [step != OVERFLOW for step in range(STEPS)]
        assert_matches(weights, expected.weights)
    assert [scale for *_, scale in results] == [8.0, 64.0]
