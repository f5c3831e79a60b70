"""Makes one trainer's part of a step, weighted so that the step is one process's on all samples."""

import contextlib
import dataclasses
import math
from typing import Any

from stepwell._errors import Rejoined
from stepwell._optimizer import ShardedOptimizer


@dataclasses.dataclass
class Sums:
    """What a trainer's steps have added up to since it last reported to the others."""

    steps: int = 0
    loss_sum: float = 0.0
    loss_weight: float = 0.0
    flos: float = 0.0
    tokens: int = 0
    grad_norm: float | None = None
    """The norm of the job's last step, if this trainer worked in it."""


def make_step(
    trainer: Any, job: ShardedOptimizer, batches: list[Any], sizes: list[int], sums: Sums
) -> None:
    """Accumulate the gradients of `batches`, clip and step. Add to `sums` only if that succeeds."""
    args, model, accelerator = trainer.args, trainer.model_wrapped, trainer.accelerator
    batches, items = trainer.get_batch_samples(iter(batches), len(batches), args.device)
    counts_items = items is not None and trainer.loss_is_scaled_for_ga is not False
    weight = float(items) if counts_items else sum(sizes)
    # A subclass's compute_loss may consume what these count.
    flos = sum(float(trainer.floating_point_ops(batch)) for batch in batches)
    tokens = _count_tokens(trainer, batches)

    notify(trainer, "on_step_begin")
    job._set_weight(weight)
    loss: Any = 0.0
    for index, (batch, size) in enumerate(zip(batches, sizes, strict=True)):
        is_last = index == len(batches) - 1
        accelerator.gradient_state._set_sync_gradients(is_last)
        # Trainer divides a batch's mean loss by this, so a short batch counts for less.
        trainer.current_gradient_accumulation_steps = sum(sizes) / size
        with contextlib.nullcontext() if is_last else accelerator.no_sync(model):
            loss += trainer.training_step(model, batch, items)
        if not is_last:
            notify(trainer, "on_substep_end")
    loss = float(loss)

    try:
        norm = trainer._clip_grad_norm(model) if args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(model, grad_norm=norm)
        notify(trainer, "on_pre_optimizer_step")
        trainer.optimizer.step()
    except Rejoined:
        # The scaler refuses to unscale again before an update. This one keeps the scale.
        if accelerator.scaler:
            accelerator.scaler.update(accelerator.scaler.get_scale())
        raise
    notify(trainer, "on_optimizer_step")
    model.zero_grad()

    if weight and (math.isfinite(loss) or not args.logging_nan_inf_filter):
        sums.loss_sum += loss * weight
        sums.loss_weight += weight
    sums.steps += 1
    sums.flos += flos
    sums.tokens += tokens
    sums.grad_norm = None if norm is None else float(norm)


def notify(trainer: Any, event: str, **keywords: Any) -> None:
    """Call one method of all callbacks."""
    call = getattr(trainer.callback_handler, event)
    trainer.control = call(trainer.args, trainer.state, trainer.control, **keywords)


def _count_tokens(trainer: Any, batches: list[Any]) -> int:
    """Count as Trainer does, but leave its total alone, which is that of all trainers' reports."""
    total = trainer.state.num_input_tokens_seen
    for batch in batches:
        trainer._track_num_input_tokens(batch)
    count: int = trainer.state.num_input_tokens_seen - total
    trainer.state.num_input_tokens_seen = total
    return count
