"""The optimizer's half of torch.amp.GradScaler.step.

Left to itself a scaler skips the step on the rank that overflowed, and the others go on without it.
For an optimizer that asks, it always steps, and sets `grad_scale` and `found_inf` on it meanwhile.
Each rank has a scaler of its own, so gradients are unscaled before they are summed. A rank that
overflowed says so with its step, and the shards skip that step on every rank.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell import _torch
from stepwell._errors import Unsupported


class Scaling(NamedTuple):
    scale: Tensor | None
    """What the gradients are still multiplied by. None after `unscale_`."""
    found_inf: Tensor


@contextlib.contextmanager
def read_scaling(optimizer: torch.optim.Optimizer) -> Iterator[Scaling | None]:
    """Yield what a scaler has said for this step, if one is making it."""
    found_inf = getattr(optimizer, "found_inf", None)
    if found_inf is None:
        yield None
        return
    try:
        yield Scaling(getattr(optimizer, "grad_scale", None), found_inf)
    except BaseException:
        # The scaler clears these only on success, and would multiply its next scale by this one.
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)
        raise


@torch.no_grad()
def unscale(gradients: list[Tensor], scale: Tensor) -> None:
    """Divide in place, to the same bits as `GradScaler.unscale_`."""
    if any(gradient.dtype is torch.float16 for gradient in gradients):
        raise Unsupported(
            "float16 gradients would underflow when they are unscaled; keep the parameters in "
            "float32 and use torch.autocast"
        )
    if gradients:
        _torch.multiply_all(gradients, scale.double().reciprocal().float().to(gradients[0].device))
