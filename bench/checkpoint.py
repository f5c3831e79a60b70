"""Measures the time that training loses to one periodic checkpoint, in steps' time.

The steps before the checkpoint give the pace. Training goes on until the checkpoint is durable, and
the loss is how far it has fallen behind that pace by then.
"""

import dataclasses
import itertools
import json
import statistics
import subprocess
import tempfile
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple

from bench.options import Options
from bench.processes import WORKERS, TrialError, run_workers
from bench.report import Section, progress
from bench.systems import SYSTEMS
from bench.trainer import Assignment, run_steps, taking_part
from bench.trial import assign
from bench.works import SIZES, Work

PACE_STEPS = 20
COLUMNS = ["Round", "Step, ms", "Steps until durable", "Longest, ms", "Lost, ms", "Lost, steps"]


class Loss(NamedTuple):
    pace_seconds: float
    step_seconds: list[float]
    """From the step that is saved until it is durable."""

    @property
    def seconds(self) -> float:
        return sum(self.step_seconds) - len(self.step_seconds) * self.pace_seconds

    @property
    def steps(self) -> float:
        return self.seconds / self.pace_seconds


def train_until_saved(
    rank: int, assignment: Assignment, storage: Path, last_step: "Synchronized[int]"
) -> None:
    work = assignment.work
    with taking_part(rank, assignment) as rig:
        batches = [work.architecture.batch(rank, step) for step in range(work.steps)]
        assignment.barrier.wait()
        step_ends = run_steps(rig, batches)
        while not 0 < last_step.value <= len(step_ends):
            # One more step, in which the other ranks hear of it and the manifest is synced.
            if rank == 0 and any(storage.rglob("manifest.json")):
                last_step.value = len(step_ends) + 1
            step_ends += run_steps(rig, batches[:1])
        assignment.outcome_file(rank).write_text(json.dumps(step_ends))


def measure(work: Work, options: Options) -> Loss:
    with tempfile.TemporaryDirectory(prefix="stepwell-bench-") as storage:
        shard_settings = {
            "STEPWELL_CHECKPOINT_STORAGE": storage,
            "STEPWELL_CHECKPOINT_EVERY_STEPS": str(work.steps),
        }
        with assign(work, SYSTEMS["stepwell"], {}, Path(), options, shard_settings) as assignment:
            last_step = WORKERS.Value("q", 0)
            run_workers(train_until_saved, work.trainers, assignment, Path(storage), last_step)
            files = [assignment.outcome_file(rank) for rank in range(work.trainers)]
            ranks = [json.loads(file.read_text()) for file in files]
            verify(options.programs, assignment.environment["STEPWELL_ADDRESS"])
    durations = [end - start for start, end in itertools.pairwise(map(max, *ranks))]
    saved = work.steps - 2
    return Loss(statistics.mean(durations[work.warmup_steps - 1 : saved]), durations[saved:])


def verify(programs: Path, address: str) -> None:
    command = [str(programs / "stepwell"), "checkpoint", "verify", "--address", address]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise TrialError(f"the checkpoint is not whole: {result.stdout}{result.stderr}")


def table_row(name: str, loss: Loss) -> list[str]:
    times = (loss.pace_seconds, max(loss.step_seconds), loss.seconds)
    pace, longest, lost = (f"{seconds * 1e3:,.1f}" for seconds in times)
    return [name, pace, str(len(loss.step_seconds)), longest, lost, f"{loss.steps:.2f}"]


def run_checkpoint(options: Options) -> Section:
    work = dataclasses.replace(SIZES[options.size], timed_steps=1 + (options.steps or PACE_STEPS))
    section = Section(
        caption=(
            f"What training loses to one periodic checkpoint: {work.describe()}. Stepwell's shards "
            f"({options.shards}) share the same cores, and write to {tempfile.gettempdir()}."
        ),
        columns=COLUMNS,
    )
    for number in map(str, range(1, options.rounds + 1)):
        progress(f"checkpoint: round {number} of {options.rounds}")
        try:
            loss = measure(work, options)
        except (TrialError, OSError) as error:
            section.rows.append([number, "**failed**", *[""] * (len(COLUMNS) - 2)])
            section.failures.append(f"Stepwell failed on checkpoint: {error}")
            break
        section.rows.append(table_row(number, loss))
        section.measurements[number] = {**loss._asdict(), "lost_steps": loss.steps}
    return section
