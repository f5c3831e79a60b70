"""One trainer process of a trial: runs the steps, then reports its times, memory and error."""

import contextlib
import os
import pickle
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

import stepwell
from bench.model import build_model
from bench.reference import largest_error
from bench.systems import Rig, Settings, System
from bench.works import Work


@dataclass(frozen=True)
class Assignment:
    """What all the trainers of a trial are told."""

    work: Work
    system: System
    settings: Settings
    environment: dict[str, str]
    reference: Path  # the weights to end at, as torch.save wrote them
    folder: Path  # for the rendezvous and the outcomes
    barrier: Barrier

    def outcome_file(self, rank: int) -> Path:
        return self.folder / f"outcome-{rank}"


@dataclass(frozen=True)
class Outcome:
    step_ends: list[float]  # on the monotonic clock, which all processes of a machine share
    state_bytes: int
    peak_bytes: int
    error: float | None  # None for a system that does not train


def run_steps(rig: Rig, batches: list[Tensor]) -> list[float]:
    step_ends = []
    for batch in batches:
        rig.model.zero_grad(set_to_none=True)
        rig.model(batch).sum().backward()
        if rig.optimizer is not None:
            rig.optimizer.step()
        step_ends.append(time.monotonic())
    return step_ends


def state_bytes(rig: Rig) -> int:
    tensors = (tensor for entry in rig.state.values() for tensor in entry.values())
    return sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in tensors)


def weight_error(rig: Rig, reference: Path) -> float | None:
    if rig.optimizer is None:
        return None
    weights = rig.model.parameters()
    whole = (each.full_tensor() if isinstance(each, DTensor) else each for each in weights)
    return largest_error(whole, torch.load(reference, mmap=True))


def join_process_group(rank: int, assignment: Assignment) -> None:
    store = f"file://{assignment.folder}/store"
    distributed.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=assignment.work.trainers
    )


@contextlib.contextmanager
def taking_part(rank: int, assignment: Assignment) -> Iterator[Rig]:
    work = assignment.work
    os.environ.update(assignment.environment, RANK=str(rank), WORLD_SIZE=str(work.trainers))
    torch.set_num_threads(1)
    if assignment.system.role == "peer":
        join_process_group(rank, assignment)
    rig = assignment.system.rig(build_model(work.architecture), **assignment.settings)
    yield rig
    assignment.barrier.wait()
    if isinstance(rig.optimizer, stepwell.ShardedOptimizer):
        rig.optimizer.close()
    if distributed.is_initialized():
        distributed.destroy_process_group()


def train(rank: int, assignment: Assignment) -> None:
    work = assignment.work
    with taking_part(rank, assignment) as rig:
        batches = [work.architecture.batch(rank, step) for step in range(work.steps)]

        # The barriers keep one rank's set-up and checking out of another's timed steps.
        assignment.barrier.wait()
        step_ends = run_steps(rig, batches)
        assignment.barrier.wait()

        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        error = weight_error(rig, assignment.reference)
        outcome = Outcome(step_ends, state_bytes(rig), peak_bytes, error)
        assignment.outcome_file(rank).write_bytes(pickle.dumps(outcome))
