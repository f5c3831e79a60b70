"""Loss scaling, for an optimizer that Lightning takes to unscale its own gradients.

Lightning refuses to clip for such an optimizer, and leaves its gradients scaled until the step. So
the precision plugin is amended. It is not replaced, because a checkpoint keys the scaler's state by
the name of the plugin's class.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.amp.grad_scaler import GradScaler

from stepwell import _torch
from stepwell._optimizer import ShardedOptimizer

_WEIGHT_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def autocast_dtype(plugin: Precision) -> torch.dtype | None:
    return _WEIGHT_DTYPES.get(plugin.precision)


def take_over_clipping(plugin: Precision, module: LightningModule) -> None:
    vars(plugin)["clip_gradients"] = functools.partial(_clip, plugin, module)


def hand_back_clipping(plugin: Precision) -> None:
    vars(plugin).pop("clip_gradients", None)


def _clip(
    plugin: Precision,
    module: LightningModule,
    optimizer: torch.optim.Optimizer | LightningOptimizer,
    clip_val: float = 0.0,
    gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
) -> None:
    if isinstance(optimizer, LightningOptimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, ShardedOptimizer):
        type(plugin).clip_gradients(plugin, optimizer, clip_val, gradient_clip_algorithm)
    elif clip_val > 0:
        if not module.automatic_optimization:
            _unscale(plugin, optimizer)
        Precision.clip_gradients(plugin, optimizer, clip_val, gradient_clip_algorithm)


def step(
    plugin: Precision,
    module: LightningModule,
    optimizer: ShardedOptimizer,
    closure: Callable[[], Any],
    make_step: Callable[[Callable[[], Any]], Any],
) -> Any:
    """Call `make_step` with `closure`, after which the gradients are unscaled, as under DDP."""
    if _find_scaler(plugin) is None:
        return make_step(closure)

    def run_and_unscale() -> Any:
        result = closure()
        # The plugin would leave unscaling to the step, and on_before_optimizer_step would see
        # scaled values. But with no loss there is no step, and a scaler that had unscaled would not
        # do so again for the next batch.
        if result is not None or not module.automatic_optimization:
            _unscale(plugin, optimizer)
        return result

    return make_step(run_and_unscale)


def _find_scaler(plugin: Precision) -> GradScaler | None:
    scaler = getattr(plugin, "scaler", None)
    return scaler if isinstance(scaler, GradScaler) and scaler.is_enabled() else None


def _unscale(plugin: Precision, optimizer: ShardedOptimizer) -> None:
    scaler = _find_scaler(plugin)
    # If the optimizer's own method has clipped scaled gradients, its step must find them so.
    if scaler is None or optimizer._member.gradients.shard_only_factor != 1:
        return
    if _torch.is_still_scaled(scaler, optimizer):
        scaler.unscale_(optimizer)
