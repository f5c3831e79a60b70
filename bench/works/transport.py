"""Compares Stepwell's gRPC transport with plain TCP sockets that make the same exchange."""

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
    over_grpc, over_tcp = [], []
    for _ in range(workload.rounds):
        over_grpc.append(run_native(workload, options.programs, "sgd", "grpc"))
        over_tcp.append(run_sockets(workload, options.programs))
    rates = []
    for title, trials in (("Stepwell, gRPC", over_grpc), ("Plain TCP", over_tcp)):
        seconds = statistics.median(each for trial in trials for each in trial.step_seconds)
        rates.append(2 * workload.trainers * workload.wire_bytes / seconds / 1e9)
        section.rows.append([title, milliseconds(seconds), f"{rates[-1]:.2f}"])
        section.measurements[title] = list(map(asdict, trials))
    measure = "gRPC: bytes a second against plain TCP"
    section.verdicts.append(Verdict(measure, rates[0] / rates[1], "at least", TARGET))
    return section
