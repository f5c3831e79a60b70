"""The jobs of one fit, one for each optimizer, and the shards that were started for them.

Lightning gives each fit new optimizers, and keeps what must last in its own checkpoints. So a job
is made from the module's weights, and is deleted once its fit has ended well.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from lightning.pytorch.strategies import ParallelStrategy

from stepwell._errors import Error, Exists, Invalid
from stepwell._local_cluster import (
    LocalShards,
    choose_shard_devices,
    delete_job,
    without_credentials,
)
from stepwell._trainer import logger
from stepwell.lightning._optimizer import LightningShardedOptimizer, wrap_optimizer

Result = TypeVar("Result")


class Jobs:
    """The jobs of one fit. Every rank must call each method, except for `close`."""

    def __init__(self, strategy: ParallelStrategy) -> None:
        self.optimizers: dict[str, LightningShardedOptimizer] = {}
        self._strategy = strategy
        self._address = ""
        self._is_local = False
        self._shards: LocalShards | None = None

    def find_cluster(self, address: str | None) -> None:
        """Use the cluster that is given or in the environment, or else start local shards."""
        self._address = address or os.environ.get("STEPWELL_ADDRESS", "")
        if self._address:
            return
        devices = self._strategy.parallel_devices or []
        if self._strategy.world_size > len(devices):
            raise Invalid(
                "trainers on several nodes need a cluster that all can reach; run stepwell-server, "
                "and give its address to StepwellStrategy or set STEPWELL_ADDRESS on every node"
            )
        self._is_local = True
        self._address = self._on_rank_zero(lambda: self._start_shards(devices))

    def _start_shards(self, devices: Sequence[torch.device]) -> str:
        self._shards = LocalShards(choose_shard_devices(devices))
        return self._shards.address

    def open(
        self, job: str, optimizer: torch.optim.Optimizer, **keywords: Any
    ) -> LightningShardedOptimizer:
        """Make a job for `optimizer`. With a ckpt_path, it replaces any job of that name."""
        module = self._strategy.lightning_module
        assert module is not None
        # A resume would put the job's weights in place of those that Lightning has loaded.
        keywords.update(address=self._address, job=job, resume=False)
        try:
            with without_credentials() if self._is_local else contextlib.nullcontext():
                self.optimizers[job] = wrap_optimizer(module, optimizer, **keywords)
        except Exists:
            if not module.trainer.ckpt_path:
                raise Exists(
                    f"job {job!r} at {self._address} is another run's, or is left from a fit that "
                    "failed; choose another job name, give fit a ckpt_path to replace it, or run "
                    "`stepwell delete` on it"
                ) from None
            self._strategy.barrier()
            self._on_rank_zero(lambda: self._delete_leftover(job))
            self.optimizers[job] = wrap_optimizer(module, optimizer, **keywords)
        return self.optimizers[job]

    def _delete_leftover(self, job: str) -> None:
        delete_job(self._address, job, force=False)
        logger.warning("ckpt_path replaces job %r, which an earlier run left behind", job)

    def finish(self) -> None:
        """Leave the jobs and free them, so that the next fit can have their names."""
        self._strategy.barrier()
        self._leave()
        self._strategy.barrier()
        if not self._is_local:
            self._on_rank_zero(self._delete)
        self.close()

    def _delete(self) -> None:
        for job, optimizer in self.optimizers.items():
            try:
                # A job that has not stepped is gone once its trainers have left.
                if optimizer.step_count:
                    delete_job(self._address, job, force=True)
            except Error as error:
                logger.warning("%s", error)

    def close(self) -> None:
        """Leave the jobs as they are, without waiting for any other rank."""
        self._leave()
        if self._shards is not None:
            self._shards.stop()

    def _leave(self) -> None:
        for optimizer in self.optimizers.values():
            # No fit resumes a job, so weights that a callback has swapped in are simply left out.
            optimizer._member.last_edits.job_outlives_trainers = False
            optimizer.close()

    def _on_rank_zero(self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0, and give every rank its result or its error."""
        outcome: Any = None
        if self._strategy.is_global_zero:
            try:
                outcome = action()
            except (Error, OSError) as error:
                outcome = error
        shared: Result | Exception = self._strategy.broadcast(outcome)
        if isinstance(shared, Exception):
            raise shared
        return shared
