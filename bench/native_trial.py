"""Trials whose trainers are the C programs of bench/native, on this machine's loopback."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.model import ADAMW
from bench.network import LOOPBACK
from bench.processes import (
    TrialError,
    first_line,
    proportional_bytes,
    run_in_worker,
    running,
    start_shards,
)
from bench.reference import check_error, largest_error
from bench.trial import step_seconds
from bench.workload import Workload

PERIOD = 1009  # as in bench/native/support.h


@dataclass(frozen=True)
class NativeTrial:
    step_seconds: list[float]
    memory_bytes: int  # of all trainers and shards
    error: float

    @property
    def seconds(self) -> float:
        return statistics.median(self.step_seconds)


def sawtooth(phase: int) -> torch.Tensor:
    return (torch.arange(PERIOD) + phase) % PERIOD / 512 - 1


def weight_error(periods: list[list[str]], workload: Workload, rule: str) -> float:
    expected = sawtooth(0)
    gradients = [sawtooth(7 * (rank + 1)) for rank in range(workload.trainers)]
    expected.grad = torch.stack(gradients).mean(0)
    sgd, adamw = torch.optim.SGD([expected], ADAMW["lr"]), torch.optim.AdamW([expected], **ADAMW)
    for _ in range(workload.steps):
        (sgd if rule == "sgd" else adamw).step()
    return largest_error([torch.tensor([list(map(float, each)) for each in periods])], [expected])


def collect_trial(
    trainers: "list[subprocess.Popen[str]]", shard_pids: list[int], workload: Workload, rule: str
) -> NativeTrial:
    reports = [json.loads(first_line(trainer, "a trainer")) for trainer in trainers]
    memory_bytes = sum(map(proportional_bytes, [each.pid for each in trainers] + shard_pids))
    if not all(report["repeats"] for report in reports):
        raise TrialError("weights that had the same start and the same gradients now differ")
    error = run_in_worker(
        lambda: weight_error([each["weights"] for each in reports], workload, rule)
    )
    check_error(error)
    seconds = step_seconds(report["ends"] for report in reports)
    return NativeTrial(seconds[-workload.timed_steps :], memory_bytes, error)


def run_native(
    workload: Workload, programs: Path, rule: str = "adamw", transport: str = "auto"
) -> NativeTrial:
    sizes = (workload.model.parameters, workload.steps, len(workload.model.shapes))
    with contextlib.ExitStack() as stack:
        hosts = [LOOPBACK] * workload.shards
        shards = stack.enter_context(start_shards(programs, hosts))
        job = os.environ | {
            "STEPWELL_ADDRESS": shards.address,
            "WORLD_SIZE": str(workload.trainers),
        }
        trainers = []
        for rank in range(workload.trainers):
            command = (programs / "stepwell-bench-trainer", rank, *sizes, rule, transport)
            trainer = running(command, env=job | {"RANK": str(rank)})
            trainers.append(stack.enter_context(trainer))
        return collect_trial(trainers, shards.pids, workload, rule)


def connect(stack: contextlib.ExitStack) -> dict[str, int]:
    """Returns the descriptors of both ends of a new TCP connection, by role."""
    with socket.create_server((LOOPBACK.address, 0)) as listener:
        trainer = stack.enter_context(socket.create_connection(listener.getsockname()))
        shard = stack.enter_context(listener.accept()[0])
    for end in (trainer, shard):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return {"trainer": trainer.fileno(), "shard": shard.fileno()}


def run_sockets(workload: Workload, programs: Path) -> NativeTrial:
    sizes = (workload.model.parameters, workload.steps, workload.shards)
    with contextlib.ExitStack() as stack:

        def start(
            role: str, index: int, connections: list[dict[str, int]]
        ) -> "subprocess.Popen[str]":
            ends = [connection[role] for connection in connections]
            command = (programs / "stepwell-bench-sockets", role, index, *sizes, *ends)
            return stack.enter_context(running(command, pass_fds=ends))

        # This process closes its copies of the sockets, so that one program's death ends the rest.
        with contextlib.ExitStack() as our_sockets:
            ranks, shards = range(workload.trainers), range(workload.shards)
            connections = [[connect(our_sockets) for _ in shards] for _ in ranks]
            for shard in shards:
                start("shard", shard, [row[shard] for row in connections])
            trainers = [start("trainer", rank, connections[rank]) for rank in ranks]
        return collect_trial(trainers, [], workload, "sgd")
