"""Sets the stage for one system's PyTorch trainers, and runs a script in each of them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed

import stepwell
from bench.network import Host, make_hosts
from bench.processes import FORK, Result, Shards, run_workers, scratch_folder, start_shards
from bench.systems import Rig, Settings, System
from bench.workload import Workload


class Step(NamedTuple):
    """On the monotonic clock, which all processes of a machine share."""

    backward_start: float
    backward_end: float
    end: float


@dataclass(frozen=True)
class Trainer:
    """What a script is given."""

    rank: int
    workload: Workload
    rig: Rig
    barrier: Barrier

    def step(self, batch: torch.Tensor) -> Step:
        self.rig.model.zero_grad(set_to_none=True)
        loss = self.rig.model(batch).sum()
        backward_start = time.monotonic()
        loss.backward()
        backward_end = time.monotonic()
        if self.workload.clipped:
            self.rig.clip(self.workload.max_norm)
        if self.rig.optimizer is not None:
            self.rig.optimizer.step()
        return Step(backward_start, backward_end, time.monotonic())

    def train(self) -> list[Step]:
        """The barriers keep one rank's set-up and checking out of another's steps."""
        batches = [self.workload.model.batch(self.rank, at) for at in range(self.workload.steps)]
        self.barrier.wait()
        steps = [self.step(batch) for batch in batches]
        self.barrier.wait()
        return steps


@dataclass(frozen=True)
class Stage:
    workload: Workload
    system: System
    hosts: list[Host]  # by rank
    shards: Shards
    folder: Path

    def run(self, script: Callable[[Trainer], Result], settings: Settings) -> list[Result]:
        return run_workers(self.cast(script, settings), self.workload.trainers)

    def cast(
        self, script: Callable[[Trainer], Result], settings: Settings
    ) -> Callable[[int], Result]:
        """Returns what each rank's process must run."""
        barrier = FORK.Barrier(self.workload.trainers)

        def take_part(rank: int) -> Result:
            rig = self.join(rank, settings)
            result = script(Trainer(rank, self.workload, rig, barrier))
            barrier.wait()
            if isinstance(rig.optimizer, stepwell.ShardedOptimizer):
                rig.optimizer.close()
            return result

        return take_part

    def join(self, rank: int, settings: Settings) -> Rig:
        host, trainers = self.hosts[rank], self.workload.trainers
        host.enter()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(trainers))
        os.environ.update(STEPWELL_ADDRESS=self.shards.address, GLOO_SOCKET_IFNAME=host.interface)
        if self.system.role == "peer":
            store = f"file://{self.folder}/store"
            distributed.init_process_group("gloo", store, rank=rank, world_size=trainers)
        wire = {"bf16": True} if self.workload.bf16 else {}
        return self.system.rig(self.workload.model.build(), **wire, **settings)


@contextlib.contextmanager
def set_stage(
    workload: Workload, system: System, programs: Path, *shard_flags: str
) -> Iterator[Stage]:
    trainers = workload.trainers
    count = workload.shards if system.role == "stepwell" else 0
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        hosts = stack.enter_context(make_hosts(trainers + count, workload.link_rate))
        shards = Shards("", [])
        if count:
            homes = hosts[:count] if system.colocated else hosts[trainers:]
            pinned = workload.tuning if workload.link_rate or system.grpc else None
            shards = stack.enter_context(start_shards(programs, homes, *shard_flags, pinned=pinned))
        yield Stage(workload, system, hosts[:trainers], shards, folder)
