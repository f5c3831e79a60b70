"""Races Stepwell's gRPC transport against plain TCP sockets that make the same exchange."""

import statistics
from dataclasses import asdict

from bench.model import EqualTensors
from bench.native_trial import run_native, run_sockets
from bench.options import Options
from bench.report import Section, Verdict, milliseconds, progress
from bench.workload import Workload

WORKLOAD = Workload(
    EqualTensors(count=1, rows=2**16, columns=512), timed_steps=6, warmup_steps=2, rounds=5
)
TARGET = 0.75


def run(options: Options) -> Section:
    workload = options.adjust(WORKLOAD)
    section = Section(
        f"One SGD step over loopback, in C: {workload.describe()}, with {workload.shards} shards. "
        "The rate counts every gradient and every weight once.",
        ["System", "Step, ms", "GB/s"],
    )
    progress(workload.describe())
    rounds = [
        (
            run_native(workload, options.programs, "sgd", "grpc"),
            run_sockets(workload, options.programs),
        )
        for _ in range(workload.rounds)
    ]
    rates = []
    for title, trials in zip(
        ("Stepwell, gRPC", "Plain TCP"), zip(*rounds, strict=True), strict=True
    ):
        seconds = statistics.median(each for trial in trials for each in trial.step_seconds)
        rates.append(2 * workload.trainers * workload.wire_bytes / seconds / 1e9)
        section.rows.append([title, milliseconds(seconds), f"{rates[-1]:.2f}"])
        section.measurements[title] = list(map(asdict, trials))
    measure = "gRPC: bytes a second against plain TCP"
    section.verdicts.append(Verdict(measure, rates[0] / rates[1], "at least", TARGET))
    return section
