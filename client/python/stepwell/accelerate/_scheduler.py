"""The scheduler that an elastic `StepwellAccelerator.prepare` returns."""

from typing import Any

from accelerate.scheduler import AcceleratedScheduler

from stepwell._errors import Invalid
from stepwell.accelerate._optimizer import PreparedOptimizer
from stepwell.accelerate._schedule import Schedule

# A loop may well leave the scheduler out of the one step that follows each pass.
_MAX_STEPS_WITHOUT_CALL = 1


class ElasticScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Keeps a scheduler at the job's `step_count`, whichever steps this trainer has made itself."""

    def __init__(self, scheduler: Any, optimizer: PreparedOptimizer) -> None:
        super().__init__(scheduler, optimizer)
        self._optimizer = optimizer
        self._schedule = Schedule(scheduler, optimizer)
        self._own_steps_at_call = optimizer.own_steps

    def step(self) -> None:
        """Move to the job's step."""
        self._own_steps_at_call = self._optimizer.own_steps
        self._seek()

    def before_step(self) -> None:
        """Set the rates for the step that the optimizer is about to make."""
        if self._optimizer.own_steps - self._own_steps_at_call > _MAX_STEPS_WITHOUT_CALL:
            raise Invalid(
                "with min_trainers, a prepared scheduler follows the job's steps, but the script "
                "does not step it with the optimizer; do so, or pass "
                "step_scheduler_with_optimizer=False and set it from sampler.epoch"
            )
        self._seek()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Move to the job's step, which a trainer that has just joined cannot change by a load."""
        job, saved = self._optimizer.job, state_dict.get("last_epoch", 0)
        if job is not None and saved > job.optimizer.step_count:
            raise Invalid(
                f"the saved scheduler has made {saved} steps and the job "
                f"{job.optimizer.step_count}, but with min_trainers a prepared scheduler follows "
                "the job; load the optimizer's state first, from a checkpoint of an elastic run"
            )
        self._schedule.rewind()
        self._seek()

    def _seek(self) -> None:
        if (job := self._optimizer.job) is not None:
            # A run that loses trainers takes more steps than planned, which OneCycleLR refuses.
            step = job.optimizer._trainer.step_count
            self._schedule.seek(min(step, getattr(self.scheduler, "total_steps", step)))
