"""The weights that every system must end at: plain torch.optim on the mean gradient."""

from collections.abc import Iterable

import torch
from torch import Tensor

from bench.model import build_model
from bench.works import ADAMW, Work

# A step moves a weight by about 1e-4, and rounding by about 1e-8.
TOLERANCE = 1e-6


def reference_optimizer(work: Work) -> torch.optim.Optimizer:
    model = build_model(work.architecture)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(work.steps):
        optimizer.zero_grad()
        for rank in range(work.trainers):
            model(work.architecture.batch(rank, step)).sum().backward()
        for weight in model.parameters():
            assert weight.grad is not None
            weight.grad /= work.trainers
        optimizer.step()
    return optimizer


def reference_weights(work: Work) -> list[Tensor]:
    return [weight.detach() for weight in reference_optimizer(work).param_groups[0]["params"]]


@torch.no_grad()
def largest_error(weights: Iterable[Tensor], reference: Iterable[Tensor]) -> float:
    """The largest difference in any one element. A NaN counts as infinitely wrong."""
    errors = [(ours - right).abs_().max() for ours, right in zip(weights, reference, strict=True)]
    return torch.stack(errors).max().nan_to_num(nan=torch.inf, posinf=torch.inf).item()
