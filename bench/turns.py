"""Lets systems that are all set up take turns on the machine, a few steps at a time."""

import contextlib
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier, Semaphore
from typing import NamedTuple

from bench.processes import FORK


class Turn(NamedTuple):
    """One system's place in the ring."""

    own: Semaphore
    following: Semaphore

    @contextlib.contextmanager
    def taken(self, rank: int, barrier: Barrier) -> Iterator[None]:
        """Every rank enters it. No other system's is inside meanwhile."""
        if rank == 0:
            self.own.acquire()
        barrier.wait()
        yield
        barrier.wait()
        if rank == 0:
            self.following.release()


def make_ring(count: int) -> list[Turn]:
    batons = [FORK.Semaphore(int(index == 0)) for index in range(count)]
    return list(map(Turn, batons, batons[1:] + batons[:1]))
