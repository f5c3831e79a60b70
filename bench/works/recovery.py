"""Measures the time from the loss of a trainer to the end of the next step that is made without it.

Stepwell's survivor goes on alone. torchrun starts both of DDP's trainers again from a checkpoint.
"""

import contextlib
import itertools
import os
import pickle
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench.network import LOOPBACK
from bench.options import Options
from bench.processes import FORK, TRIAL_TIMEOUT_SECONDS, TrialError, scratch_folder, start_shards
from bench.report import Section, milliseconds, progress
from bench.workload import HOST, Workload
from bench.works.recovery_trainer import Step, read_steps, train_with_stepwell

LEASE_SECONDS = 10  # the default
POLL_SECONDS = 0.05
COLUMNS = ["System", "Step, ms", "To the next step, s", "Slowest, s", "Target", "Result"]

# Says whether the processes of a job that should be running still are.
IsRunning = Callable[[], bool]


class Recovery(NamedTuple):
    step_seconds: float
    seconds: float


class Case(NamedTuple):
    title: str
    system: str
    signal_number: signal.Signals
    target: str = ""
    limit: Callable[[Recovery], float] | None = None


CASES = (
    Case("Stepwell, after a kill", "stepwell", signal.SIGKILL, "1 s", lambda _: 1),
    Case(
        "Stepwell, after a freeze",
        "stepwell",
        signal.SIGSTOP,
        f"the {LEASE_SECONDS} s lease and a step",
        lambda recovery: LEASE_SECONDS + recovery.step_seconds,
    ),
    Case("torchrun with DDP, after a kill", "ddp", signal.SIGKILL),
)


@contextlib.contextmanager
def stepwell_job(workload: Workload, folder: Path, options: Options) -> Iterator[IsRunning]:
    hosts = [LOOPBACK] * workload.shards
    with contextlib.ExitStack() as stack:
        shards = stack.enter_context(
            start_shards(options.programs, hosts, f"--lease={LEASE_SECONDS}")
        )
        trainers = [
            FORK.Process(target=train_with_stepwell, args=(workload, rank, shards.address, folder))
            for rank in range(workload.trainers)
        ]
        for trainer in trainers:
            trainer.start()
            stack.callback(trainer.join)
            stack.callback(trainer.kill)
        yield trainers[0].is_alive


@contextlib.contextmanager
def ddp_job(workload: Workload, folder: Path, _options: Options) -> Iterator[IsRunning]:
    (folder / "workload").write_bytes(pickle.dumps(workload))
    # If the rendezvous store outlived the trainers, restarted ones would find old addresses in it.
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "GLOO_SOCKET_IFNAME=lo"]
    command += [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={workload.trainers}"]
    command += ["-m", "bench.works.recovery_trainer", str(folder)]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as torchrun:
        try:
            yield lambda: torchrun.poll() is None
        except TrialError as error:
            raise TrialError(f"{error}\nIts log:\n{(folder / 'log').read_text()}") from error
        finally:
            torchrun.terminate()


def wait_for_step(folder: Path, is_running: IsRunning, wanted: Callable[[Step], bool]) -> Step:
    deadline = time.monotonic() + TRIAL_TIMEOUT_SECONDS
    while not (step := next(filter(wanted, read_steps(folder)), None)):
        if not is_running() or time.monotonic() > deadline:
            raise TrialError("it made no more steps")
        time.sleep(POLL_SECONDS)
    return step


def measure(case: Case, workload: Workload, options: Options) -> Recovery:
    job = stepwell_job if case.system == "stepwell" else ddp_job
    last = workload.steps
    with scratch_folder() as folder, job(workload, folder, options) as is_running:
        victim = wait_for_step(folder, is_running, lambda it: it.rank == 1 and it.number >= last)
        before = [step for step in read_steps(folder) if step.rank == 0]
        ends = [step.end for step in before[workload.warmup_steps - 1 :]]
        pace = statistics.median(end - start for start, end in itertools.pairwise(ends))
        time.sleep(pace / 2)

        def is_recovered(step: Step) -> bool:
            return step.rank == 0 and (
                step.members < workload.trainers or step.pid != before[0].pid
            )

        lost = time.monotonic()
        os.kill(victim.pid, case.signal_number)
        return Recovery(pace, wait_for_step(folder, is_running, is_recovered).end - lost)


def table_row(case: Case, recoveries: list[Recovery]) -> list[str]:
    paces, times = zip(*recoveries, strict=True)
    result = ""
    if case.limit:
        result = "met" if all(each.seconds <= case.limit(each) for each in recoveries) else "missed"
    seconds = [f"{each:.2f}" for each in (statistics.median(times), max(times))]
    return [case.title, milliseconds(statistics.median(paces)), *seconds, case.target, result]


def run(options: Options) -> Section:
    workload = options.adjust(replace(HOST, rounds=1))
    section = Section(
        caption=(
            f"From the loss of one trainer to the end of the next step: {workload.describe()}, "
            f"with Stepwell's shards ({workload.shards}) on the same cores."
        ),
        columns=COLUMNS,
    )
    for case in (case for case in CASES if case.system in options.systems):
        progress(f"recovery: {case.title}")
        try:
            recoveries = [measure(case, workload, options) for _ in range(workload.rounds)]
        except (TrialError, OSError) as error:
            section.rows.append([case.title, "**failed**"])
            section.failures.append(f"{case.title}, failed on recovery: {error}")
            continue
        section.rows.append(table_row(case, recoveries))
        section.measurements[case.title] = [each._asdict() for each in recoveries]
    return section
