"""The optimizer's side of torch.amp.GradScaler.step.

By default a scaler skips the step on the rank that overflowed, and the other ranks would go on
without it. But if an optimizer asks, the scaler always calls its step, and sets `grad_scale` and
`found_inf` on it for that call. Each rank has a scaler of its own, so gradients are unscaled before
they are summed. A rank that overflowed says so with its step, and the shards skip that step on
every rank.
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
    """The factor that the gradients are still scaled by, or None after `unscale_`."""
    found_inf: Tensor


@contextlib.contextmanager
def read_scaling(optimizer: torch.optim.Optimizer) -> Iterator[Scaling | None]:
    """Yield the values that a scaler has set for this step, or None if no scaler is making it."""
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
