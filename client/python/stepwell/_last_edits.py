"""Decides which of the edits that follow a script's last step the job gets when it is closed.

A deliberate last edit of the trained weights looks just like other weights that were swapped in for
an evaluation. So the job takes one only from the script's own call of `close`, and only once a
checkpoint that will be kept holds the weights that it replaces. A warning gives the outcome.
"""

import sys

from stepwell._buffers import Buffers
from stepwell._comparison import Ranks
from stepwell._edits import Checksums, Edits
from stepwell._errors import Error
from stepwell._model import Model
from stepwell._trainer import Trainer, logger

# Retention must keep the checkpoint from before the edit beside the one that ends the run.
_CHECKPOINTS_NEEDED = 2


class LastEdits:
    """Stores a closing trainer's edits of the model, or leaves them out with a warning."""

    def __init__(
        self,
        model: Model,
        trainer: Trainer,
        ranks: Ranks,
        edits: Edits,
        buffers: Buffers,
        *,
        owns_weights: bool,
    ) -> None:
        self._model = model
        self._trainer = trainer
        self._ranks = ranks
        self._edits = edits
        self._buffers = buffers
        self._owns_weights = owns_weights
        self.job_outlives_trainers = trainer.has_lasting_state
        """Whether anyone could resume the job. If not, edits that are left out need no warning."""
        self.is_close_requested = False
        """Whether the script itself has called `close`, rather than exit or garbage collection."""

    def store(self) -> bool:
        """Give the job the edits if that is safe.

        Returns False if they are left out, and a change of `optimizer.state` must then be too.
        """
        # The script may have moved or converted the model after its training. The trained weights
        # can then no longer be compared with the job's.
        has_weights = self._owns_weights and all(
            binding.is_unchanged() for binding in self._model.trained
        )
        if (failure := find_failure()) is not None:
            self._leave_out_after(failure, has_weights=has_weights)
            return False
        self._buffers.install()
        # A swap for an evaluation reaches the buffers too, so they stay out with the weights.
        if not self._owns_weights:
            self._edits.store_untrained()
        elif has_weights:
            if not self._may_replace_trained():
                return False
            return self._edits.store_on_close()
        return True

    def _leave_out_after(self, failure: BaseException, *, has_weights: bool) -> None:
        """Warn that the edits are not stored, as a failing script may have left them half made."""
        untrained = self._model.untrained if self._trainer.is_lowest else ()
        edited = self._edits.find_unstored(untrained)
        if has_weights:
            edited |= self._edits.take_back_stores()
        if edited and self.job_outlives_trainers:
            self._warn_left_out(edited, f"it is closed after {type(failure).__name__} was raised")

    def _may_replace_trained(self) -> bool:
        """Return whether the edits may replace the last step's weights, and first save those."""
        trainer = self._trainer
        if trainer.step_count == 0:
            return True
        edited = self._edits.find_unstored_trained()
        if not edited:
            return True
        if not self.job_outlives_trainers:
            return False
        obstacle = self._find_obstacle()
        # The job takes the edit only once every rank has proposed it. So the lowest rank saves and
        # warns for all, and its checkpoint is durable before the weights can change.
        if not trainer.is_lowest:
            return obstacle is None
        if obstacle is not None:
            self._warn_left_out(edited, obstacle)
            return False
        # A needless save would push the script's own checkpoint out of retention. Only a lone
        # trainer knows that the job is unchanged, since another rank may store without telling it.
        current = None if self._ranks.are_several else trainer.current_checkpoint
        try:
            checkpoint = current or trainer.save_checkpoint()
        except Error as error:
            self._warn_left_out(edited, f"it could not save those weights first ({error})")
            return False
        self._warn_stored(edited, checkpoint)
        return True

    def _find_obstacle(self) -> str | None:
        """Return why no edit may replace the trained weights, or None if a save would allow it."""
        if not self.is_close_requested or isinstance(sys.exc_info()[1], SystemExit):
            return "it is closed by an exit or by garbage collection"
        storage = self._trainer.describe_storage()
        if not storage.exists:
            return "it cannot save those weights first, on a cluster with no --checkpoint-storage"
        if storage.save_trial_latest < _CHECKPOINTS_NEEDED:
            return (
                "it cannot keep those weights in a checkpoint, with save_trial_latest below "
                f"{_CHECKPOINTS_NEEDED}"
            )
        return None

    def _warn_left_out(self, edited: Checksums, reason: str) -> None:
        logger.warning(
            "the job does not get the edit of %s, or any other since the last step, and keeps the "
            "weights of step %d. The optimizer cannot tell an edit from weights that are only "
            "swapped in, and %s; to keep an edit, call push_weights() on every rank after it",
            next(iter(edited)).name,
            self._trainer.step_count,
            reason,
        )

    def _warn_stored(self, edited: Checksums, checkpoint: int) -> None:
        condition = ", if every rank of that step closes with the same edit"
        logger.warning(
            "close() gives the job the edit of %s since the last step%s, so later checkpoints and "
            "a resume have it; checkpoint %d holds the weights of step %d as the job had them. If "
            "other weights were only swapped in, go back with `stepwell checkpoint restore "
            "--checkpoint %d` before you resume, as later saves remove that checkpoint",
            next(iter(edited)).name,
            condition if self._ranks.are_several else "",
            checkpoint,
            self._trainer.step_count,
            checkpoint,
        )


def find_failure() -> BaseException | None:
    """Return the exception that is being handled or has ended the script, if it is a failure."""
    # At exit an uncaught exception is in `last_value`, where an interactive session keeps old ones.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = sys.exc_info()[1] or uncaught
    if isinstance(error, SystemExit):
        return error if error.code else None
    return None if isinstance(error, StopIteration | GeneratorExit) else error
