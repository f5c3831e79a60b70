"""Times bringing the whole optimizer state to rank 0, and checks it against torch.optim's."""

import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.deployment import Trainer, deploy
from bench.options import Options
from bench.processes import TrialError, run_in_worker, scratch_folder
from bench.reference import check_error, largest_error, train_reference
from bench.report import Section, Verdict, milliseconds, progress
from bench.systems import SYSTEMS
from bench.workload import HOST, Workload

# How many samples each system takes. A sample lasts seconds for OSS, and about a minute for ZeRO.
SAMPLES = {"stepwell": 11, "zero": 1, "oss": 3}
# The moments are of order 1, so rounding moves them by about 1e-7.
TOLERANCE = 1e-5
TARGET = 4
COLUMNS = ["System", "Consolidate, ms", "First call, ms", "Speed against fastest peer", "Error"]


class Samples(NamedTuple):
    seconds: list[float]
    error: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def moments(state_dict: dict[str, Any]) -> list[Tensor]:
    entries = (state_dict["state"][key] for key in sorted(state_dict["state"]))
    return [entry[name] for entry in entries for name in ("step", "exp_avg", "exp_avg_sq")]


def reference_moments(workload: Workload) -> list[Tensor]:
    _, (adamw,) = train_reference(workload)
    return moments(adamw.state_dict())


def gather(trainer: Trainer, count: int, reference: Path) -> Samples:
    optimizer: Any = trainer.setup.optimizers[0]
    trainer.train()
    seconds = []
    for _ in range(count):
        state_dict = None  # freed before the timing starts
        trainer.barrier.wait()
        start = time.monotonic()
        optimizer.consolidate_state_dict(0)
        if trainer.rank == 0:
            state_dict = optimizer.state_dict()
        seconds.append(time.monotonic() - start)
    if state_dict is None:
        return Samples(seconds, 0)
    return Samples(seconds, largest_error(moments(state_dict), torch.load(reference, mmap=True)))


def measure(workload: Workload, name: str, reference: Path, options: Options) -> Samples:
    system = SYSTEMS[name]
    progress(f"consolidate: {system.title}")
    with deploy(workload, system, options.programs) as deployment:
        ranks = deployment.run(
            lambda it: gather(it, SAMPLES[name], reference), system.candidates[0]
        )
    check_error(ranks[0].error, TOLERANCE, "moment")
    return ranks[0]


def run(options: Options) -> Section:
    workload = replace(options.adjust(HOST), warmup_steps=2, timed_steps=0)
    section = Section(
        f"AdamW's whole state to rank 0: {workload.describe()}, with Stepwell's "
        f"{workload.shards} shards. Median of the samples.",
        COLUMNS,
    )
    results = {}
    with scratch_folder() as folder:
        file = folder / "reference.pt"
        run_in_worker(lambda: torch.save(reference_moments(workload), file))
        for name in (name for name in SAMPLES if name in options.systems):
            try:
                results[name] = measure(workload, name, file, options)
            except TrialError as error:
                section.rows.append([SYSTEMS[name].title, "**failed**"])
                section.failures.append(f"{SYSTEMS[name].title} failed: {error}")

    peer = min((each.median for name, each in results.items() if name != "stepwell"), default=None)
    for name, samples in results.items():
        times = map(milliseconds, (samples.median, samples.seconds[0]))
        speed = f"{peer / samples.median:.2f}x" if peer else ""
        section.rows.append([SYSTEMS[name].title, *times, speed, f"{samples.error:.0e}"])
        section.measurements[SYSTEMS[name].title] = samples._asdict()
    if peer and "stepwell" in results:
        ratio = peer / results["stepwell"].median
        section.verdicts.append(
            Verdict("Speed against the fastest peer", ratio, "at least", TARGET)
        )
    return section
