"""Clipping and loss scaling, for gradients whose mean only the shards ever see.

Under DDP every rank holds the mean after backward, so each clips alike, and each finds the same
overflows. Lightning leaves both jobs to the precision plugin. That is amended rather than replaced,
because a checkpoint keys the scaler's state by the name of the plugin's class.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.amp.grad_scaler import GradScaler, OptState

from stepwell._errors import Unsupported
from stepwell._optimizer import ShardedOptimizer

_WEIGHT_DTYPES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


def autocast_dtype(plugin: Precision) -> torch.dtype | None:
    return _WEIGHT_DTYPES.get(plugin.precision)


def take_over_clipping(plugin: Precision, module: LightningModule) -> None:
    vars(plugin)["clip_gradients"] = functools.partial(_clip, plugin, module)


def hand_back_clipping(plugin: Precision) -> None:
    vars(plugin).pop("clip_gradients", None)


def check_clip_algorithm(algorithm: GradClipAlgorithmType | None) -> None:
    if algorithm == GradClipAlgorithmType.VALUE and torch.distributed.get_world_size() > 1:
        raise Unsupported(
            "the shards cannot clip the mean gradient by value; use "
            "gradient_clip_algorithm='norm' or, to clip each rank's own gradient, call "
            "torch.nn.utils.clip_grad_value_ in on_before_optimizer_step"
        )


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
        check_clip_algorithm(gradient_clip_algorithm)
        if not module.automatic_optimization:
            _unscale(plugin, optimizer)
        if gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            plugin.clip_grad_by_value(optimizer, clip_val)
        else:
            optimizer.clip_grad_norm_(clip_val)


def step(
    plugin: Precision,
    module: LightningModule,
    optimizer: ShardedOptimizer,
    closure: Callable[[], Any],
    make_step: Callable[[Callable[[], Any]], Any],
) -> Any:
    """Call `make_step` with `closure`, and see that a scaler ends up as it would under DDP."""
    scaler = _find_scaler(plugin)
    if scaler is None:
        return make_step(closure)

    def run_and_unscale() -> Any:
        result = closure()
        # The plugin would leave this to the step, and on_before_optimizer_step see scaled values.
        # With no loss there is no step, and nothing would tell the scaler to unscale the next.
        if result is not None or not module.automatic_optimization:
            _unscale(plugin, optimizer)
        return result

    def share_overflow(*_: object) -> None:
        # Scales must stay equal: SyncBatchNorm sums scaled gradients, and only rank 0's is saved.
        if not optimizer.last_step.applied:
            for found in scaler._found_inf_per_device(optimizer).values():
                found.fill_(1.0)

    with optimizer.register_step_post_hook(share_overflow):
        return make_step(run_and_unscale)


def _find_scaler(plugin: Precision) -> GradScaler | None:
    scaler = getattr(plugin, "scaler", None)
    return scaler if isinstance(scaler, GradScaler) and scaler.is_enabled() else None


def _unscale(plugin: Precision, optimizer: ShardedOptimizer) -> None:
    scaler = _find_scaler(plugin)
    # After a clip the shards hold the gradients. If those were scaled, the step must find them so.
    if scaler is None or optimizer._advance.clip is not None:
        return
    if scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY:
        scaler.unscale_(optimizer)
