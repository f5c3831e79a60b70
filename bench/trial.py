"""A trial: one system, at one setting, trains from the start in new processes, and is checked."""

import contextlib
import itertools
import math
import os
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

import stepwell
from bench.processes import proportional_bytes, run_apart, run_workers, scratch_folder
from bench.reference import check_error, largest_error, reference_weights, tolerance_for
from bench.report import milliseconds, progress
from bench.stage import Step, Trainer, set_stage
from bench.systems import Rig, Settings, System
from bench.turns import Turn, make_ring
from bench.workload import Workload


class Outcome(NamedTuple):
    """One trainer's."""

    turns: list[list[Step]]
    state_bytes: int
    memory_bytes: int
    error: float


@dataclass(frozen=True)
class Trial:
    settings: Settings
    step_seconds: list[float]
    after_backward_seconds: list[float]
    state_bytes: int  # in the trainer that has most
    memory_bytes: int  # of all trainers and shards
    error: float

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)


def step_seconds(ends_by_rank: Iterable[list[float]]) -> list[float]:
    """A step ends when its last trainer is done, and lasts from the end of the one before."""
    ends = [max(ranks) for ranks in zip(*ends_by_rank, strict=True)]
    return [end - start for start, end in itertools.pairwise(ends)]


def after_backward(*ranks: Step) -> float:
    return max(step.end for step in ranks) - max(step.backward_end for step in ranks)


def spell(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def state_bytes(rig: Rig) -> int:
    tensors = (tensor for entry in rig.state.values() for tensor in entry.values())
    return sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in tensors)


def weight_error(trainer: Trainer, reference: Path) -> float:
    optimizer, parameters = trainer.rig.optimizer, trainer.rig.model.parameters()
    if optimizer is None:
        return 0
    if isinstance(optimizer, stepwell.ShardedOptimizer):
        trainer.rig.model.state_dict()  # waits for weights that `overlap_forward` left on their way
    weights = (each.full_tensor() if isinstance(each, DTensor) else each for each in parameters)
    right = torch.load(reference, mmap=True)
    if trainer.workload.bf16 and isinstance(optimizer, stepwell.ShardedOptimizer):
        # Rounding to bfloat16 would hide a whole step, so it is the masters that are judged.
        masters = [
            each for _, each in sorted(optimizer.state_dict()["stepwell"]["masters"].items())
        ]
        rounded = (master.bfloat16() for master in masters)
        return math.inf if largest_error(weights, rounded) else largest_error(masters, right)
    return largest_error(weights, right)


@dataclass(frozen=True)
class Course:
    """A workload whose right answer is known."""

    workload: Workload
    reference: Path  # the weights to end at, as torch.save wrote them
    programs: Path

    def run(self, system: System, settings: Settings) -> Trial:
        return self.run_in_turns([(system, settings)])[0]

    def run_in_turns(self, entries: list[tuple[System, Settings]]) -> list[Trial]:
        ranks = self.workload.trainers
        with contextlib.ExitStack() as stack:
            parts = []
            for (system, settings), turn in zip(entries, make_ring(len(entries)), strict=True):
                stage = stack.enter_context(set_stage(self.workload, system, self.programs))
                parts.append(stage.cast(partial(self.train, turn, stage.shards.pids), settings))
            outcomes = run_workers(lambda at: parts[at // ranks](at % ranks), len(parts) * ranks)
        return [
            self.judge(*entry, outcomes[index * ranks :][:ranks])
            for index, entry in enumerate(entries)
        ]

    def train(self, turn: Turn, shard_pids: list[int], trainer: Trainer) -> Outcome:
        turns = []
        for steps in self.workload.schedule:
            with turn.taken(trainer.rank, trainer.barrier):
                batches = [self.workload.model.batch(trainer.rank, step) for step in steps]
                turns.append(list(map(trainer.step, batches)))
        with turn.taken(trainer.rank, trainer.barrier):
            pids = [os.getpid(), *(shard_pids if trainer.rank == 0 else [])]
            memory_bytes = sum(map(proportional_bytes, pids))
            trainer.barrier.wait()  # the check takes memory, in the shards too
            error = weight_error(trainer, self.reference)
        return Outcome(turns[1:], state_bytes(trainer.rig), memory_bytes, error)

    def judge(self, system: System, settings: Settings, outcomes: list[Outcome]) -> Trial:
        seconds: list[float] = []
        after_backward_seconds: list[float] = []
        for ranks in zip(*(each.turns for each in outcomes), strict=True):
            seconds += step_seconds([step.end for step in steps] for steps in ranks)
            after_backward_seconds += map(after_backward, *(steps[1:] for steps in ranks))
        trial = Trial(
            settings,
            seconds,
            after_backward_seconds,
            max(each.state_bytes for each in outcomes),
            sum(each.memory_bytes for each in outcomes),
            max(each.error for each in outcomes),
        )
        progress(f"  {milliseconds(trial.seconds):>9} ms  {system.title}  {spell(settings)}")
        check_error(trial.error, tolerance_for(self.workload))
        return trial


@contextlib.contextmanager
def lay_course(workload: Workload, programs: Path) -> Iterator[Course]:
    progress(workload.describe())
    with scratch_folder() as folder:
        run_apart(lambda: torch.save(reference_weights(workload), folder / "reference.pt"))
        yield Course(workload, folder / "reference.pt", programs)
