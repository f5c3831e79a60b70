"""Lets ranks run out of batches at different times, with the result of DDP under torch's Join."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import Any

import torch

from stepwell._optimizer import ShardedOptimizer
from stepwell.accelerate._processes import gather


class UnevenInputs:
    """Counts the ranks that still work, before each backward pass.

    Join divides the sum of the gradients by the number of all ranks, and a job by the number that
    work. So each loss is multiplied by the ratio of the two.
    """

    def __init__(self) -> None:
        # A rank counts on a second thread while it sits out, so this group is not the script's.
        self._group: Any = torch.distributed.new_group(backend="gloo")
        self._passes = 0
        self.is_active = False

    @contextlib.contextmanager
    def joining(self, optimizer: ShardedOptimizer, schedulers: Sequence[Any]) -> Iterator[None]:
        """Enclose a loop, and then follow the other ranks' steps until their loops have ended."""
        self._passes, self.is_active = 0, True
        try:
            yield
        finally:
            self.is_active = False
        counted: Future[None] = Future()
        # The thread is a daemon, so that an error here need not wait for the other ranks.
        Thread(target=self._count_as_finished, args=(counted,), daemon=True).start()
        optimizer.sit_out()
        counted.result()
        self._take_latest_schedule(optimizer, schedulers)

    def find_working_share(self) -> float:
        """Return the share of the ranks that make this backward pass."""
        self._passes += 1
        return self._count(is_working=True) / torch.distributed.get_world_size()

    def _count(self, *, is_working: bool) -> int:
        count = torch.tensor(int(is_working), device="cpu")
        torch.distributed.all_reduce(count, group=self._group)
        return int(count)

    def _count_as_finished(self, counted: "Future[None]") -> None:
        try:
            while self._count(is_working=False):
                pass
        except RuntimeError as error:
            counted.set_exception(error)
        else:
            counted.set_result(None)

    def _take_latest_schedule(self, optimizer: ShardedOptimizer, schedulers: Sequence[Any]) -> None:
        """Take the rates of the rank that worked longest, since a job's ranks must agree."""
        groups = optimizer.param_groups
        options = [{key: group[key] for key in group if key != "params"} for group in groups]
        own = self._passes, options, [scheduler.state_dict() for scheduler in schedulers]
        passes, options, states = max(gather(own), key=lambda each: each[0])
        if passes == self._passes:
            return
        for group, values in zip(groups, options, strict=True):
            group.update(values)
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(state)
