"""Measures the time that training loses to one periodic checkpoint, in steps' time.

The steps before the checkpoint give the pace. Training goes on until the checkpoint is durable, and
the loss is how far it has fallen behind that pace by then. A disk may take cores or memory from
training whoever writes to it, so the same is measured of `dd` writing as many bytes.
"""

import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench.deployment import Deployment, Trainer, deploy
from bench.options import Options
from bench.processes import FORK, TrialError, scratch_folder
from bench.report import Section, Verdict, milliseconds, progress
from bench.systems import SYSTEMS
from bench.trial import step_seconds
from bench.workload import HOST, Workload

PACE_STEPS = 20
MAX_STEPS_LOST = 2
BLOCK_BYTES = 8 << 20
STATE_BYTES = 12  # for each parameter
COLUMNS = ["Measure", "Step, ms", "Steps until durable", "Longest, ms", "Lost, ms", "Lost, steps"]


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


def measure_loss(deployment: Deployment, disturb: Callable[[], Callable[[], bool]]) -> Loss:
    """Trains through a disturbance. Once the pace is known, rank 0 calls `disturb`, which starts
    the disturbance and returns a function that says whether it is over."""
    workload = deployment.workload
    last = FORK.Value("q", 0)

    def train(trainer: Trainer) -> list[float]:
        batch = workload.model.batch(trainer.rank, 0)
        ends = [trainer.step(batch).end for _ in range(workload.steps + 1)]
        is_over = disturb() if trainer.rank == 0 else lambda: False
        while not 0 < last.value <= len(ends):
            # Make one more step, in which the other ranks learn of the end and a manifest is
            # synced.
            if is_over():
                last.value = len(ends) + 1
            ends.append(trainer.step(batch).end)
        return ends

    seconds = step_seconds(deployment.run(train, {}))  # from the second step on
    pace = statistics.mean(seconds[workload.warmup_steps - 1 : workload.steps - 1])
    return Loss(pace, seconds[workload.steps - 1 :])


def measure_checkpoint(workload: Workload, storage: Path, programs: Path) -> Loss:
    flags = (f"--checkpoint-storage={storage}", f"--checkpoint-every-steps={workload.steps + 1}")

    def is_saved() -> bool:
        return any(storage.rglob("manifest.json"))

    with deploy(workload, SYSTEMS["stepwell"], programs, *flags) as deployment:
        # The shards start the save themselves, so there is nothing to start here.
        loss = measure_loss(deployment, lambda: is_saved)
        verify(programs, deployment.shards.address)
    return loss


def measure_plain_write(workload: Workload, storage: Path, programs: Path) -> Loss:
    """Measures the loss to `dd`, which bypasses the page cache as the shards do."""
    blocks = STATE_BYTES * workload.model.parameters // BLOCK_BYTES + 1
    command = ["dd", "if=/dev/zero", f"of={storage}/plain", f"bs={BLOCK_BYTES}", f"count={blocks}"]

    def start() -> Callable[[], bool]:
        writer = subprocess.Popen([*command, "oflag=direct", "conv=fsync", "status=none"])

        def has_ended() -> bool:
            if writer.poll():
                raise TrialError(f"dd cannot write to {storage}; set TMPDIR to a folder on a disk")
            return writer.returncode is not None

        return has_ended

    with deploy(workload, SYSTEMS["stepwell"], programs) as deployment:
        return measure_loss(deployment, start)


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
    workload = options.adjust(replace(HOST, timed_steps=PACE_STEPS, rounds=3))
    section = Section(
        f"What training loses to one periodic checkpoint: {workload.describe()}, with Stepwell's "
        f"{workload.shards} shards, which write to {tempfile.gettempdir()}. The median round.",
        COLUMNS,
    )
    measures = {"A checkpoint": measure_checkpoint, "dd": measure_plain_write}
    losses: dict[str, list[Loss]] = {name: [] for name in measures}
    for number in range(1, workload.rounds + 1):
        progress(f"checkpoint: round {number} of {workload.rounds}")
        for name, measure in measures.items():
            with scratch_folder() as storage:
                losses[name].append(measure(workload, storage, options.programs))
    for name, rounds in losses.items():
        rounds.sort(key=lambda loss: loss.steps)
        section.rows.append(table_row(name, rounds[len(rounds) // 2]))
        section.measurements[name] = [loss._asdict() for loss in rounds]
    cost = statistics.median_high(loss.steps for loss in losses["A checkpoint"])
    section.verdicts.append(Verdict("Steps lost to a checkpoint", cost, "at most", MAX_STEPS_LOST))
    return section
