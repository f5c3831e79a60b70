"""Lets systems that are all set up share the machine in round-robin order, a few steps each."""

import contextlib
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier, Semaphore
from typing import NamedTuple

from bench.processes import FORK


class Slot(NamedTuple):
    """One system's place in the order: its own semaphore, and that of the next system."""

    own: Semaphore
    following: Semaphore

    @contextlib.contextmanager
    def acquired(self, rank: int, barrier: Barrier) -> Iterator[None]:
        """Gives the machine to this system alone. Every rank of the system must enter it."""
        if rank == 0:
            self.own.acquire()
        barrier.wait()
        yield
        barrier.wait()
        if rank == 0:
            self.following.release()


def make_slots(count: int) -> list[Slot]:
    semaphores = [FORK.Semaphore(int(index == 0)) for index in range(count)]
    return list(map(Slot, semaphores, semaphores[1:] + semaphores[:1]))
