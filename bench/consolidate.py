"""Times bringing the whole optimizer state to rank 0, and checks it against torch.optim's."""

import dataclasses
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.options import Options
from bench.processes import TrialError, run_workers
from bench.reference import largest_error, reference_optimizer
from bench.report import Section, progress
from bench.systems import SYSTEMS, System
from bench.trainer import Assignment, run_steps, taking_part
from bench.trial import assign
from bench.works import SIZES, Work

# How many samples each takes. One of torch's lasts about a minute.
SAMPLES = {"stepwell": 11, "zero": 1, "oss": 11}
# The moments are of order 1, so rounding moves them by about 1e-7.
TOLERANCE = 1e-5
COLUMNS = ["System", "Consolidate, ms", "First call, ms", "Speed against fastest peer", "Error"]


def moments(state_dict: dict[str, Any]) -> list[Tensor]:
    entries = (state_dict["state"][key] for key in sorted(state_dict["state"]))
    return [entry[name] for entry in entries for name in ("step", "exp_avg", "exp_avg_sq")]


def gather(rank: int, assignment: Assignment, samples: int) -> None:
    work = assignment.work
    with taking_part(rank, assignment) as rig:
        optimizer: Any = rig.optimizer
        run_steps(rig, [work.architecture.batch(rank, step) for step in range(work.steps)])
        seconds = []
        for _ in range(samples):
            state_dict = None  # freed off the clock
            assignment.barrier.wait()
            start = time.monotonic()
            optimizer.consolidate_state_dict(0)
            if rank == 0:
                state_dict = optimizer.state_dict()
            seconds.append(time.monotonic() - start)
        if state_dict is not None:
            error = largest_error(moments(state_dict), torch.load(assignment.reference, mmap=True))
            assignment.outcome_file(rank).write_text(
                json.dumps({"seconds": seconds, "error": error})
            )


def measure(
    work: Work, system: System, samples: int, reference: Path, options: Options
) -> dict[str, Any]:
    with assign(work, system, system.candidates[0], reference, options) as assignment:
        run_workers(gather, work.trainers, assignment, samples)
        figures: dict[str, Any] = json.loads(assignment.outcome_file(0).read_text())
    if figures["error"] > TOLERANCE:
        raise TrialError(
            f"a moment is {figures['error']:.1e} from torch.optim's; {TOLERANCE} is allowed"
        )
    return figures | {"median_seconds": statistics.median(figures["seconds"])}


def table_row(title: str, figures: dict[str, Any] | None, peer_seconds: float | None) -> list[str]:
    if figures is None:
        return [title, "**failed**", *[""] * (len(COLUMNS) - 2)]
    return [
        title,
        f"{figures['median_seconds'] * 1e3:,.1f}",
        f"{figures['seconds'][0] * 1e3:,.1f}",
        f"{peer_seconds / figures['median_seconds']:.2f}x" if peer_seconds else "",
        f"{figures['error']:.0e}",
    ]


def run_consolidate(options: Options) -> Section:
    work = dataclasses.replace(SIZES[options.size], warmup_steps=2, timed_steps=0)
    entrants = [(SYSTEMS[name], SAMPLES[name]) for name in SAMPLES if name in options.systems]
    results, failures = {}, []
    with tempfile.TemporaryDirectory(prefix="stepwell-bench-") as folder:
        progress("consolidate: working out the reference state")
        reference = Path(folder) / "reference.pt"
        torch.save(moments(reference_optimizer(work).state_dict()), reference)
        for system, samples in entrants:
            progress(f"consolidate: {system.title}")
            try:
                results[system.title] = measure(work, system, samples, reference, options)
            except (TrialError, OSError) as error:
                failures.append(f"{system.title} failed on consolidate: {error}")

    peers = [results.get(system.title) for system, _ in entrants if system.role == "peer"]
    peer_seconds = min((peer["median_seconds"] for peer in peers if peer), default=None)
    return Section(
        caption=(
            f"AdamW's whole state to rank 0: {work.describe()}. Stepwell's shards "
            f"({options.shards}) share the same cores. Median of the samples."
        ),
        columns=COLUMNS,
        rows=[table_row(each.title, results.get(each.title), peer_seconds) for each, _ in entrants],
        measurements=dict(results),
        failures=failures,
    )
