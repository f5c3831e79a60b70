"""StepwellStrategy: Lightning's `ddp` strategy, with the shards in place of the all-reduce."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer, _MockOptimizer
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from torch.optim import Optimizer

from stepwell._errors import Invalid
from stepwell._names import read_patterns
from stepwell._options import timeout_ms
from stepwell._replicas import broadcast_model, leave_shared_memory
from stepwell._wrapped import WrappedOptimizers
from stepwell.lightning import _precision
from stepwell.lightning._jobs import Jobs
from stepwell.lightning._optimizer import LightningShardedOptimizer


class StepwellStrategy(DDPStrategy):
    """Trains as the `ddp` strategy does, with the optimizers' state and steps on the shards.

    The module is not wrapped. Lightning's process group still serves metrics, barriers and
    SyncBatchNorm. Checkpoints are in the `ddp` strategy's format.

    Args:
        address: The lead's HOST:PORT. Default: STEPWELL_ADDRESS or, on one node, shards that
            rank 0 starts for each fit: one on each of the trainer's GPUs, or one on the CPU.
        job: The name of the state on the cluster. A second optimizer's is this with "-1", and so
            on. Default: STEPWELL_JOB, then "lightning".
        timeout: The deadline of each wait, in seconds, the process group's included.
        transport: "auto" takes device regions, shared memory and NCCL where it can;
            "grpc" never does.
        gradient_dtype: The gradients' type on the wire. Default: each parameter's own.
        weight_dtype: The same for weights, except that on several nodes mixed precision makes its
            16-bit type the default for an optimizer that the shards run. Master weights are
            float32 regardless.
        ignore: Tensors that the jobs neither store nor touch, as for ShardedOptimizer.
        start_method: How Lightning starts the other ranks.
        process_group_backend: Default: NCCL on GPUs, and gloo on the CPU.
    """

    def __init__(
        self,
        *,
        address: str | None = None,
        job: str | None = None,
        timeout: float = 1800.0,
        transport: str = "auto",
        gradient_dtype: torch.dtype | None = None,
        weight_dtype: torch.dtype | None = None,
        ignore: str | Iterable[str] | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        process_group_backend: str | None = None,
    ) -> None:
        super().__init__(
            timeout=timedelta(milliseconds=timeout_ms(timeout)),
            start_method=start_method,
            process_group_backend=process_group_backend,
        )
        self._address = address
        self._job = job
        self._weight_dtype = weight_dtype
        self._ignore = read_patterns(ignore)
        self._keywords = {
            "timeout": timeout,
            "transport": transport,
            "gradient_dtype": gradient_dtype,
            "ignore": self._ignore,
        }
        self._jobs: Jobs | None = None
        self._has_failed = False
        # Each optimizer's state after a fit, which rank 0 keeps for save_checkpoint. It is None if
        # the fit failed before the state was read.
        self._last_states: dict[Optimizer, dict[str, Any] | None] = {}

    def configure_ddp(self) -> None:
        """Start from rank 0's module, as DDP does, before any callback or optimizer reads it."""
        assert self.model is not None
        broadcast_model(self.model, self._ignore)

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Make the module's optimizers, and put a ShardedOptimizer in the place of each."""
        if self._jobs is not None:
            self._jobs.finish()
        self._jobs, self._has_failed, self._last_states = None, False, {}
        super().setup_optimizers(trainer)
        if all(isinstance(optimizer, _MockOptimizer) for optimizer in self.optimizers):
            return
        # An optimizer that no job can follow is refused before any shard is started.
        on_shards = {each for each in self.optimizers if WrappedOptimizers([each]).on_shards}
        self._jobs = jobs = Jobs(self)
        jobs.find_cluster(self._address)
        self._replace_optimizers(
            {
                optimizer: jobs.open(
                    self._name_job(index),
                    optimizer,
                    weight_dtype=self._choose_weight_dtype(is_on_shards=optimizer in on_shards),
                    **self._keywords,
                )
                for index, optimizer in enumerate(self.optimizers)
            }
        )
        _precision.take_over_clipping(self.precision_plugin, trainer.lightning_module)

    def _name_job(self, index: int) -> str:
        # The name is not "default", because a ckpt_path may replace the job, and the job "default"
        # may hold a script's only state.
        first = self._job or os.environ.get("STEPWELL_JOB") or "lightning"
        return f"{first}-{index}" if index else first

    def _choose_weight_dtype(self, *, is_on_shards: bool) -> torch.dtype | None:
        # An optimizer that runs in the trainers steps their weights, which must thus be exact.
        if self._weight_dtype is None and self.num_nodes > 1 and is_on_shards:
            return _precision.autocast_dtype(self.precision_plugin)
        return self._weight_dtype

    def _replace_optimizers(self, successors: dict[Optimizer, Optimizer]) -> None:
        self.optimizers = [successors.get(optimizer, optimizer) for optimizer in self.optimizers]
        for config in self.lr_scheduler_configs:
            scheduler = config.scheduler
            scheduler.optimizer = successors.get(scheduler.optimizer, scheduler.optimizer)

    def _sharded_optimizers(self) -> list[LightningShardedOptimizer]:
        return list(self._jobs.optimizers.values()) if self._jobs else []

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take rank 0's buffers first, as DDP does."""
        for optimizer in self._sharded_optimizers():
            optimizer._member.begin_forward(is_in_training_mode=True)
        return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Take rank 0's buffers first, as of the last step."""
        for optimizer in self._sharded_optimizers():
            optimizer._member.begin_forward(is_in_training_mode=False)
        return super().validation_step(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Mark a pass that only accumulates."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._sharded_optimizers():
                stack.enter_context(optimizer.no_sync())
            yield

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        """Step through the precision plugin, which would leave the gradients scaled."""
        step = super().optimizer_step
        if not isinstance(optimizer, LightningShardedOptimizer):
            return step(optimizer, closure, model, **kwargs)
        assert self.lightning_module is not None
        return _precision.step(
            self.precision_plugin,
            self.lightning_module,
            optimizer,
            closure,
            lambda amended: step(optimizer, amended, model, **kwargs),
        )

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the whole state on rank 0. The others' checkpoints are never written."""
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        if optimizer not in self._last_states:
            return optimizer.state_dict() if self.is_global_zero else {}
        state = self._last_states[optimizer]
        if state is None:
            raise Invalid(
                "the fit failed, so the optimizer's state was not brought back from the shards; "
                "save with weights_only=True, and another time use OnExceptionCheckpoint"
            )
        return state

    def on_exception(self, exception: BaseException) -> None:
        """Have teardown wait for no rank and no shard, since one of them may be the cause."""
        self._has_failed = True

    def teardown(self) -> None:
        """End the jobs and any local shards, and leave the module and its optimizers on the CPU."""
        if self._jobs is None:
            super().teardown()
            return
        self._end_jobs(self._jobs)
        super().teardown()
        # The states are loaded only now that the module is on the CPU, or torch would move them to
        # the parameters' GPU.
        for optimizer, state in self._last_states.items():
            leave_shared_memory(optimizer)
            if state:
                optimizer.load_state_dict(state)

    def _end_jobs(self, jobs: Jobs) -> None:
        sharded = jobs.optimizers.values()
        self._last_states = {
            each.original: None if self._has_failed else self.optimizer_state(each)
            for each in sharded
        }
        if self._has_failed:
            jobs.close()
        else:
            jobs.finish()
        self._jobs = None
        # A closed ShardedOptimizer still holds the device memory that the parameters were in.
        self._replace_optimizers({each: each.original for each in sharded})
        _precision.hand_back_clipping(self.precision_plugin)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the jobs out, since a copy that is made during a fit has no part in them."""
        return {**super().__getstate__(), "_jobs": None}


StrategyRegistry.register(
    "stepwell", StepwellStrategy, "DDP's result, with the optimizer on Stepwell", override=True
)
