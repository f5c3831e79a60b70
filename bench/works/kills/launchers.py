"""Starts each system's trainers under whatever restarts them, with their output in one log."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.network import Host
from bench.works.kills.task import Task

MAX_RESTARTS = 100
LIGHTHOUSE = "127.0.0.1:29510"  # the host is the run's own, so any port is free
# torchft's lighthouse waits 5 s for a heartbeat by default, and its program 60 s for a straggler.
RUN_LIGHTHOUSE = f"""
import signal, torchft.coordination as ft
server = ft.LighthouseServer("{LIGHTHOUSE}", 1, join_timeout_ms=1000, heartbeat_timeout_ms=500)
signal.pause()
"""

Command = list[str]


def trainer(name: str, task: Task) -> Command:
    return ["-m", f"bench.works.kills.with_{name}", str(task.write())]


def stepwell_commands(task: Task, programs: Path) -> list[Command]:
    local = [str(programs / "stepwell"), "local", f"--trainers={task.trainers}"]
    return [[*local, "--", sys.executable, *trainer("stepwell", task)]]


def ddp_commands(task: Task, _programs: Path) -> list[Command]:
    # If the rendezvous store outlived the trainers, restarted ones would find old addresses in it.
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
    command += [sys.executable, "-m", "torch.distributed.run", f"--max-restarts={MAX_RESTARTS}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [[*command, f"--nproc-per-node={task.trainers}", *trainer("ddp", task)]]


def torchft_commands(task: Task, _programs: Path) -> list[Command]:
    restart = f'for _ in $(seq {MAX_RESTARTS}); do "$@" && exit; done; exit 1'
    replica = ["sh", "-c", restart, "sh", sys.executable, *trainer("torchft", task)]
    variables = ["env", "TORCHFT_USE_OTEL=false", f"TORCHFT_LIGHTHOUSE=http://{LIGHTHOUSE}"]
    replicas = [[*variables, f"REPLICA={rank}", *replica] for rank in range(task.trainers)]
    return [[*variables, sys.executable, "-c", RUN_LIGHTHOUSE], *replicas]


@dataclass(frozen=True)
class System:
    title: str
    commands: Callable[[Task, Path], list[Command]]


SYSTEMS = {
    "stepwell": System("Stepwell", stepwell_commands),
    "ddp": System("torchrun with DDP", ddp_commands),
    "torchft": System("torchft", torchft_commands),
}


def stop(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
    process.wait()


@contextlib.contextmanager
def launch(commands: list[Command], host: Host, log: Path) -> Iterator[Callable[[], bool]]:
    """Runs the commands, and yields a function that says whether one of them has failed."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": host.interface}
    with log.open("w") as output, contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                host.command(*command),
                env=variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            stack.callback(stop, process)
            processes.append(process)
        yield lambda: any(process.poll() for process in processes)
