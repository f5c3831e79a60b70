"""The optimizer that `StepwellAccelerator.prepare` returns."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import PartialState
from torch.amp.grad_scaler import GradScaler

from stepwell._closing import close_with
from stepwell._errors import Error, Rejoined
from stepwell._replicas import leave_shared_memory, list_parameters
from stepwell._trainer import logger
from stepwell._wrapped import WrappedOptimizers
from stepwell.accelerate._job import Job
from stepwell.accelerate._processes import gather


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """An AcceleratedOptimizer whose `optimizer` is a ShardedOptimizer while it has a job.

    Before and after that, `optimizer` is the script's own. If the shards run that one's class, only
    rank 0 then has its state, in host memory.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scaler: GradScaler | None,
        before_step: Callable[["PreparedOptimizer"], None],
    ) -> None:
        # Device placement would copy the whole state to every rank's device.
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self.optimizer: Any = optimizer
        self.original = optimizer
        self.runs_on_shards = bool(WrappedOptimizers([optimizer]).on_shards)
        self.before_step = before_step
        self.models: list[torch.nn.Module] = []
        """The prepared models that hold this optimizer's parameters, once it has had a job."""
        self.job: Job | None = None
        self.own_steps = 0
        """The steps that the script has made through this object."""
        self._job_model: torch.nn.Module | None = None
        self._has_had_job = False
        self._gives_state = True
        self._cleanup = contextlib.ExitStack()

    def open(
        self, model: torch.nn.Module, keywords: Mapping[str, Any], *, may_replace: bool
    ) -> None:
        """Make the job, and move rank 0's state there. Every rank must call it."""
        original = self.original
        # Such an optimizer keeps its state here, and the model may have moved since that was made.
        if not self.runs_on_shards and original.state:
            original.load_state_dict(original.state_dict())
        # A ShardedOptimizer would load the state by itself, but only if every rank had some.
        have_state = gather(bool(original.state))
        saved = original.state_dict() if have_state[0] and not all(have_state) else None
        with contextlib.ExitStack() as undo:
            if saved:
                undo.callback(original.state.update, dict(original.state))
                original.state.clear()
            job = Job(model, original, keywords, may_replace=may_replace or self._has_had_job)
            undo.pop_all()
        self.job, self.optimizer, self._has_had_job = job, job.optimizer, True
        # A job holds its model weakly, and this one may have been made only for the job.
        self._job_model = model
        self._cleanup.callback(job.close)
        if job.is_temporary:
            close_with(self, self._cleanup.close)
        if saved and job.optimizer.step_count == 0:
            job.optimizer.load_state_dict(saved)

    def close(self) -> None:
        """Leave the job, and let rank 0 keep the state for the next. No other rank takes part."""
        job, self.job = self.job, None
        if job is None:
            return
        try:
            needs_state = self.runs_on_shards and not job.goes_on and job.optimizer.rank == 0
            entries = _fetch_entries(job) if needs_state else {}
        finally:
            self.optimizer, self._job_model = self.original, None
            self._cleanup.close()
        leave_shared_memory(self.original)
        # A load would move the state to the parameters' device.
        parameters = dict(enumerate(list_parameters(self.original)))
        self.original.state.update({parameters.get(key, key): entries[key] for key in entries})

    @property
    def step_count(self) -> int:
        """The job's steps so far, from which a restarted loop goes on."""
        return int(self.optimizer.step_count)

    def step(self, closure: Callable[[], Any] | None = None, **keywords: Any) -> None:
        """Step unless gradients are accumulating. The keywords are for ShardedOptimizer.step."""
        if not self.gradient_state.sync_gradients:
            return
        self.before_step(self)
        if self.scaler is None:
            self.optimizer.step(closure, **keywords)
        else:
            self._step_scaled(closure, keywords)
        self.own_steps += 1

    def _step_scaled(self, closure: Callable[[], Any] | None, keywords: Mapping[str, Any]) -> None:
        try:
            self.scaler.step(self.optimizer, closure, **keywords)
        except Rejoined:
            # The scaler refuses to unscale again before an update. This one keeps the scale.
            self.scaler.update(self.scaler.get_scale())
            raise
        self.scaler.update()
        # The scaler always calls a ShardedOptimizer's step, and it is the job that skips.
        # accelerate never sees a fused optimizer skip either, so that one's schedule goes on.
        is_fused = self.original.defaults.get("fused")
        self._is_overflow = not (self.optimizer.last_step.applied or is_fused)

    @contextlib.contextmanager
    def withholding_state(self) -> Iterator[None]:
        """Have `state_dict` fetch nothing, for a rank that would only throw the result away."""
        self._gives_state = False
        try:
            yield
        finally:
            self._gives_state = True

    def state_dict(self) -> Any:
        return self.optimizer.state_dict() if self._gives_state else {}

    @property
    def ignores_loaded_state(self) -> bool:
        """Whether a load takes only the groups' options from this rank, and rank 0's state."""
        if self.job is None or not self.runs_on_shards:
            return False
        return bool(PartialState().num_processes > 1 and self.job.optimizer.rank != 0)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.ignores_loaded_state:
            state_dict = {**state_dict, "state": {}}
        self.optimizer.load_state_dict(state_dict)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle and copy as the optimizer within does, since a copy has no part in the job."""
        return _identity, (self.optimizer,)


def _identity(value: object) -> object:
    return value


def _fetch_entries(job: Job) -> Mapping[Any, Any]:
    """Return the job's state by each parameter's number, or nothing if the job has failed."""
    if not isinstance(sys.exc_info()[1], Error):
        with contextlib.suppress(Error):
            entries: Mapping[Any, Any] = job.optimizer.state_dict()["state"]
            return entries
    logger.warning(
        "the optimizer's state could not be brought back from the shards; to train on with it, "
        "resume from a checkpoint"
    )
    return {}
