"""Refuses the steps of a script that takes a job for new when it is not.

A restarted script runs from its first line. If it counts its own steps or epochs, it would repeat
its data and its schedule on weights that have had them. Whether a loop follows the job cannot be
seen, but one that has never asked where the job is certainly does not.
"""

import weakref

from stepwell._errors import Invalid
from stepwell._trainer import Trainer, logger

# A script with several optimizers needs to ask only one of them.
_read: "weakref.WeakSet[Trainer]" = weakref.WeakSet()


class Position:
    """What the script knows of how far the job has come."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._was_epoch_read = False
        self._next_epoch = 0
        self._was_restarted = False
        self._refusal: str | None = None

    @property
    def _was_read(self) -> bool:
        return any(each.is_open for each in list(_read))

    def note_read(self, *, of_epoch: bool = False) -> None:
        """Note that the script has asked for the position, or has set it by a load."""
        _read.add(self._trainer)
        self._was_epoch_read |= of_epoch

    def note_restart(self) -> None:
        """Note that this trainer goes on with a job that its script has not asked to resume."""
        self._was_restarted = True
        self._refusal = (
            f"rank {self._trainer.rank} was restarted, and the job has the weights of step "
            f"{self._trainer.step_count}, but the script has not asked where the job is, so it "
            "would repeat its data or its schedule on those weights; start the loop at "
            "optimizer.step_count, or loop on sampler.epoch if it has an ElasticSampler, or load a "
            "checkpoint of the script's own into the model and with optimizer.load_state_dict()"
        )

    def note_pass(self, epoch: int) -> None:
        """Note that a pass over a sampler begins in the job's `epoch`."""
        may_miss_epochs = self._trainer.is_elastic or self._was_restarted
        has_missed_epochs = may_miss_epochs and epoch > self._next_epoch
        self._next_epoch = epoch + 1
        if not has_missed_epochs or self._was_epoch_read:
            return
        self._refusal = (
            f"rank {self._trainer.rank} has missed whole epochs, and begins a pass in the job's "
            f"epoch {epoch}, so a loop that counts its own passes or steps would train too long; "
            "loop on sampler.epoch or on optimizer.step_count"
        )
        # The script may have read the step for its loop, or only for a log.
        if self._was_read:
            logger.warning("%s", self._refusal)

    def check_step(self) -> None:
        if self._refusal and not self._was_read:
            raise Invalid(self._refusal)
