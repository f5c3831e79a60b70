"""Measures the time that training loses to one periodic checkpoint, in steps' time.

The steps before the checkpoint give the pace. Training goes on until the checkpoint is durable, and
the loss is how far it has fallen behind that pace by then.
"""

import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench.options import Options
from bench.processes import FORK, TrialError, scratch_folder
from bench.report import Section, milliseconds, progress
from bench.stage import Trainer, set_stage
from bench.systems import SYSTEMS
from bench.trial import step_seconds
from bench.workload import HOST, Workload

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


def measure(workload: Workload, storage: Path, programs: Path) -> Loss:
    saved = workload.steps + 1
    last = FORK.Value("q", 0)

    def train_until_saved(trainer: Trainer) -> list[float]:
        batch = workload.model.batch(trainer.rank, 0)
        ends: list[float] = []
        while not 0 < last.value <= len(ends):
            # One more step, in which the other ranks hear of it and the manifest is synced.
            if trainer.rank == 0 and len(ends) >= saved and any(storage.rglob("manifest.json")):
                last.value = len(ends) + 1
            ends.append(trainer.step(batch).end)
        return ends

    flags = (f"--checkpoint-storage={storage}", f"--checkpoint-every-steps={saved}")
    with set_stage(workload, SYSTEMS["stepwell"], programs, *flags) as stage:
        seconds = step_seconds(stage.run(train_until_saved, {}))  # from the second step on
        verify(programs, stage.shards.address)
    pace = statistics.mean(seconds[workload.warmup_steps - 1 : saved - 2])
    return Loss(pace, seconds[saved - 2 :])


def verify(programs: Path, address: str) -> None:
    command = [str(programs / "stepwell"), "checkpoint", "verify", "--address", address]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise TrialError(f"the checkpoint is not whole: {result.stdout}{result.stderr}")


def table_row(name: str, loss: Loss) -> list[str]:
    times = (loss.pace_seconds, max(loss.step_seconds), loss.seconds)
    pace, longest, lost = map(milliseconds, times)
    return [name, pace, str(len(loss.step_seconds)), longest, lost, f"{loss.steps:.2f}"]


def run(options: Options) -> Section:
    workload = options.adjust(replace(HOST, timed_steps=PACE_STEPS, rounds=1))
    section = Section(
        f"What training loses to one periodic checkpoint: {workload.describe()}, with Stepwell's "
        f"{workload.shards} shards, which write to {tempfile.gettempdir()}.",
        COLUMNS,
    )
    for number in map(str, range(1, workload.rounds + 1)):
        progress(f"checkpoint: round {number} of {workload.rounds}")
        with scratch_folder() as storage:
            loss = measure(workload, storage, options.programs)
        section.rows.append(table_row(number, loss))
        section.measurements[number] = {**loss._asdict(), "lost_steps": loss.steps}
    return section
