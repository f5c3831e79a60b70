"""Measures the time from the loss of a trainer to the end of the next step that is made without it.

Stepwell's survivor goes on alone. torchrun starts both of DDP's trainers again from a checkpoint.
"""

import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench.options import Options
from bench.processes import TRIAL_TIMEOUT_SECONDS, WORKERS, TrialError
from bench.report import Section, progress
from bench.survivor import Step, read_steps, train_with_stepwell
from bench.works import SIZES, Work

LEASE_SECONDS = 10  # the default
PACE_STEPS = 5
POLL_SECONDS = 0.05
COLUMNS = ["System", "Step, ms", "To the next step, s", "Slowest, s", "Target", "Result"]

# Whether a job's processes are all running that should be.
IsRunning = Callable[[], bool]


class Recovery(NamedTuple):
    step_seconds: float
    seconds: float


class Case(NamedTuple):
    title: str
    system: str
    fate: signal.Signals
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
def running(folder: Path, *command: str) -> Iterator["subprocess.Popen[str]"]:
    with (
        (folder / "log").open("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def stepwell_job(work: Work, folder: Path, options: Options) -> Iterator[IsRunning]:
    """Not `stepwell local`, whose lead gives a lost trainer no time to call again."""
    threads = max(1, len(os.sched_getaffinity(0)) // options.shards)
    server = [str(options.programs / "stepwell-server"), "--listen=127.0.0.1:0", "--device=cpu"]
    server += [f"--shards={options.shards}", f"--threads={threads}", f"--lease={LEASE_SECONDS}"]
    with contextlib.ExitStack() as stack:
        lead = stack.enter_context(running(folder, *server))
        assert lead.stdout is not None
        address = lead.stdout.readline().strip().removeprefix("listening on ")
        for shard in range(1, options.shards):
            stack.enter_context(running(folder, *server, f"--shard={shard}", f"--lead={address}"))
        trainers = [
            WORKERS.Process(target=train_with_stepwell, args=(work, rank, address, folder))
            for rank in range(work.trainers)
        ]
        for trainer in trainers:
            trainer.start()
            stack.callback(trainer.join)
            stack.callback(trainer.kill)
        yield trainers[0].is_alive


@contextlib.contextmanager
def ddp_job(work: Work, folder: Path, _options: Options) -> Iterator[IsRunning]:
    # In a store that outlives them, restarted trainers would find each other's old addresses.
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable]
    command += ["-m", "torch.distributed.run", f"--nproc-per-node={work.trainers}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--max-restarts=1", "-m", "bench.survivor", work.name, str(folder)]
    with running(folder, *command) as torchrun:
        yield lambda: torchrun.poll() is None


def wait_for_step(folder: Path, is_running: IsRunning, wanted: Callable[[Step], bool]) -> Step:
    deadline = time.monotonic() + TRIAL_TIMEOUT_SECONDS
    while not (step := next(filter(wanted, read_steps(folder)), None)):
        if not is_running() or time.monotonic() > deadline:
            raise TrialError(f"it made no more steps. Its log:\n{(folder / 'log').read_text()}")
        time.sleep(POLL_SECONDS)
    return step


def measure(case: Case, work: Work, options: Options) -> Recovery:
    job = stepwell_job if case.system == "stepwell" else ddp_job
    last = work.warmup_steps + (options.steps or PACE_STEPS)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stepwell-bench-")))
        (folder / "steps").touch()
        is_running = stack.enter_context(job(work, folder, options))
        victim = wait_for_step(folder, is_running, lambda it: it.rank == 1 and it.number >= last)
        before = [step for step in read_steps(folder) if step.rank == 0]
        ends = [step.end for step in before[work.warmup_steps - 1 :]]
        pace = statistics.median(end - start for start, end in itertools.pairwise(ends))
        time.sleep(pace / 2)

        def is_recovered(step: Step) -> bool:
            return step.rank == 0 and (step.members < work.trainers or step.pid != before[0].pid)

        lost = time.monotonic()
        os.kill(victim.pid, case.fate)
        return Recovery(pace, wait_for_step(folder, is_running, is_recovered).end - lost)


def table_row(case: Case, recoveries: list[Recovery]) -> list[str]:
    paces, times = zip(*recoveries, strict=True)
    result = ""
    if case.limit:
        result = "met" if all(each.seconds <= case.limit(each) for each in recoveries) else "missed"
    seconds = [f"{each:.2f}" for each in (statistics.median(times), max(times))]
    return [case.title, f"{statistics.median(paces) * 1e3:,.1f}", *seconds, case.target, result]


def run_recovery(options: Options) -> Section:
    work = SIZES[options.size]
    section = Section(
        caption=(
            f"From the loss of one trainer to the end of the next step: {work.describe()}, with "
            f"Stepwell's shards ({options.shards}) on the same cores."
        ),
        columns=COLUMNS,
    )
    for case in (case for case in CASES if case.system in options.systems):
        progress(f"recovery: {case.title}")
        try:
            recoveries = [measure(case, work, options) for _ in range(options.rounds)]
        except (TrialError, OSError) as error:
            section.rows.append([case.title, "**failed**", *[""] * (len(COLUMNS) - 2)])
            section.failures.append(f"{case.title}, failed on recovery: {error}")
            continue
        section.rows.append(table_row(case, recoveries))
        section.measurements[case.title] = [each._asdict() for each in recoveries]
    return section
