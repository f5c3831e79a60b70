"""The job of one prepared optimizer: its name, its shards, and what is left of it at its end.

Hugging Face scripts keep what must last in checkpoints of their own. So a job that the script has
not named is temporary: it is deleted at its end, and the next run replaces one that a kill has left
behind. A job that has a name and a cluster stays there, as any ShardedOptimizer's does.
"""

import contextlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.state import PartialState

from stepwell._errors import Error, Exists, Invalid
from stepwell._local_cluster import (
    LocalShards,
    choose_shard_devices,
    delete_job,
    without_credentials,
)
from stepwell._optimizer import ShardedOptimizer
from stepwell._trainer import logger
from stepwell.accelerate._processes import gather, on_rank_zero

# The name is not "default", because that job may hold another script's only state.
_TEMPORARY_NAME = "huggingface"

# Rank 0 gives the other ranks this long to leave a temporary job before it ends the job.
_LEAVE_TIMEOUT_SECONDS = 10
_LEAVE_POLL_SECONDS = 0.02

_temporary_names_in_use: set[str] = set()


class Job:
    """A ShardedOptimizer, with whatever was started for it. Every rank must make one."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        keywords: Mapping[str, Any],
        *,
        may_replace: bool,
    ) -> None:
        """Join the job. With `may_replace`, a named job that has no trainers is deleted first."""
        self._pid = os.getpid()
        self._shards: LocalShards | None = None
        self._address: str = keywords.get("address") or os.environ.get("STEPWELL_ADDRESS", "")
        self._name: str = keywords.get("job") or ""
        self.goes_on = keywords.get("min_trainers") is not None or bool(keywords.get("resume"))
        """Whether the script has asked to go on from the job's own state, whatever that is."""
        self._is_local = not (self._address or self.goes_on)
        self.is_temporary = self._is_local or not (self._name or self.goes_on)
        if self.goes_on:
            self.optimizer = ShardedOptimizer(model, optimizer, **keywords)
            return
        try:
            self.optimizer = self._open(model, optimizer, dict(keywords), may_replace=may_replace)
        except BaseException:
            self._release()
            raise

    def _open(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        keywords: dict[str, Any],
        *,
        may_replace: bool,
    ) -> ShardedOptimizer:
        state = PartialState()
        self._is_rank_zero: bool = state.is_main_process
        if self._is_local:
            self._address = self._start_shards()
        if not self._name:
            self._name = on_rank_zero(_find_temporary_name)
            _temporary_names_in_use.add(self._name)
        keywords.update(address=self._address, job=self._name)
        keywords.update(rank=state.process_index, world_size=state.num_processes)
        may_replace = may_replace or self.is_temporary
        if may_replace:
            # A resume would put the job's weights in place of those that the script has loaded.
            keywords["resume"] = False
        with self._connecting():
            try:
                return ShardedOptimizer(model, optimizer, **keywords)
            except Exists:
                if not may_replace:
                    raise
            # No rank may still be joining when the job is deleted.
            state.wait_for_everyone()
            on_rank_zero(self._delete_leftover)
            return ShardedOptimizer(model, optimizer, **keywords)

    def _connecting(self) -> contextlib.AbstractContextManager[None]:
        return without_credentials() if self._is_local else contextlib.nullcontext()

    def _start_shards(self) -> str:
        places = gather((socket.gethostname(), PartialState().device))
        if len({host for host, _ in places}) > 1:
            raise Invalid(
                "ranks on several machines need a cluster that all can reach; run stepwell-server, "
                "and give its address as address=, or set STEPWELL_ADDRESS on every machine"
            )

        def start() -> str:
            self._shards = LocalShards(choose_shard_devices([device for _, device in places]))
            return self._shards.address

        return on_rank_zero(start)

    def _delete_leftover(self) -> None:
        try:
            delete_job(self._address, self._name, force=False)
        except Error as error:
            raise Exists(f"{error}; if another run has that job, choose a name with job=") from None
        logger.info("this run replaces job %r, which an earlier one left behind", self._name)

    def close(self) -> None:
        """Leave the job, and end it if it is temporary. This needs no process group."""
        # A worker that was forked from this process has no part in the job.
        if os.getpid() != self._pid:
            return
        if not self.is_temporary:
            self.optimizer.close()
            return
        try:
            # Nothing resumes this job, so weights that were loaded after its last step stay out.
            self.optimizer._member.last_edits.job_outlives_trainers = False
            self.optimizer.close()
            # A job that has not stepped is gone once its trainers have left.
            if self._is_rank_zero and self.optimizer.step_count:
                with self._connecting():
                    self._delete_once_left()
        finally:
            self._release()

    def _delete_once_left(self) -> None:
        """Delete the job when it has no trainers, as another rank may still be taking weights."""
        # After a failure the other ranks may be waiting for this one, and would never leave.
        failure = sys.exc_info()[1] or getattr(sys, "last_value", None)
        deadline = time.monotonic() + (0 if failure else _LEAVE_TIMEOUT_SECONDS)
        while True:
            try:
                delete_job(self._address, self._name, force=False)
                return
            except Error as error:
                if time.monotonic() >= deadline:
                    logger.info("%s", error)
                    return
            time.sleep(_LEAVE_POLL_SECONDS)

    def _release(self) -> None:
        _temporary_names_in_use.discard(self._name)
        if self._shards is not None:
            self._shards.stop()


def _find_temporary_name() -> str:
    numbered = (f"{_TEMPORARY_NAME}-{number}" for number in itertools.count(1))
    names = itertools.chain([_TEMPORARY_NAME], numbered)
    return next(name for name in names if name not in _temporary_names_in_use)
