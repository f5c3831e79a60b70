"""The gradients that have gone to the shards ahead of their step, by a clip or early."""

import math
from collections.abc import Callable

from stepwell._clip import HeldClip
from stepwell._early_push import EarlyPush
from stepwell._errors import Invalid
from stepwell._model import Model
from stepwell._trainer import Trainer, logger


class Advance:
    def __init__(self, model: Model, trainer: Trainer, before_offers: Callable[[], None]) -> None:
        self._model = model
        self._trainer = trainer
        self.early = EarlyPush(model, trainer, before_offers)
        self.clip: HeldClip | None = None

    def hold_clip(self, max_norm: float, norm: float) -> None:
        self.clip = self.clip or HeldClip(self._model.trained)
        self.clip.limits |= max_norm != math.inf
        self.clip.norm = norm

    def has_clip_waiting(self) -> bool:
        return self.clip is not None and self.clip.limits and not self.clip.was_thrown_away()

    def check(self, *, clipping: bool) -> None:
        """Take back a clip whose gradients have changed, and say so if it was meant to hold."""
        clip = self.clip
        if clip is None or clip.is_intact(self._model.trained):
            return
        self.discard()
        if not clip.limits or clip.was_thrown_away():
            return
        if clipping and clip.was_replaced():
            logger.warning("the gradients were replaced after a clip, so only the new clip applies")
            return
        raise Invalid(
            "the gradients changed after clip_grad_norm_, so that clip has been taken back; clip "
            "after the last backward pass or edit, or call zero_grad() to go without the step"
        )

    def discard(self) -> None:
        """Take it all back from the shards."""
        has_gone = self.clip is not None or self.early.has_offered
        self.forget()
        if has_gone:
            self._trainer.discard()

    def forget(self) -> None:
        """For when the shards have used it, or dropped it."""
        self.early.has_offered = False
        if self.clip is not None:
            self.clip.release()
            self.clip = None

    def release(self) -> None:
        self.forget()
        self.early.release()
