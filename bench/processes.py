"""Starts and stops what is measured: Python workers, all in one environment, and shards."""

import contextlib
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from subprocess import PIPE

from torch.multiprocessing.spawn import ProcessException, start_processes

TRIAL_TIMEOUT_SECONDS = 600

# For every system alike.
ENVIRONMENT = {
    # Freed gradients stay mapped. Otherwise faulting them in again takes most of each step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    # Stepwell's shards ask for huge pages, so PyTorch gets them too.
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Workers are forked from a clean process that has imported PyTorch, which saves seconds on each.
WORKERS = multiprocessing.get_context("forkserver")


class TrialError(Exception):
    """A system crashed, hung or could not start."""


def prepare_environment() -> None:
    """Call before any process starts: malloc reads its variables only once."""
    os.environ.update(ENVIRONMENT)
    WORKERS.set_forkserver_preload(["bench.trainer", "torch._dynamo"])


def run_workers(function: Callable[..., None], count: int, *arguments: object) -> None:
    """Runs function(rank, *arguments) in `count` new processes. None outlives the call."""
    workers = start_processes(
        function, arguments, nprocs=count, join=False, start_method="forkserver"
    )
    deadline = time.monotonic() + TRIAL_TIMEOUT_SECONDS
    try:
        while not workers.join(timeout=1, grace_period=0):
            if time.monotonic() > deadline:
                raise TrialError(f"still running after {TRIAL_TIMEOUT_SECONDS} seconds")
    except ProcessException as error:
        raise TrialError(str(error).strip()) from error
    finally:
        for process in workers.processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def local_cluster(
    programs: Path, shards: int, device: str, settings: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yields the address of new shards, which stop when our end of their command's input closes."""
    hold_open = ["sh", "-c", 'echo "$STEPWELL_ADDRESS" && exec cat']
    variables = {"STEPWELL_DEVICE": device, **(settings or {})}
    command = ["env", *map("=".join, variables.items()), str(programs / "stepwell"), "local"]
    command += ["--shards", str(shards), "--", *hold_open]
    with tempfile.TemporaryFile("w+") as log:
        try:
            with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True) as local:
                assert local.stdout is not None
                address = local.stdout.readline().strip()
                if not address:
                    raise TrialError(f"`stepwell local` ended with status {local.wait()}")
                yield address
        except TrialError as error:
            log.seek(0)
            raise TrialError(f"{error}\nThe shards' log:\n{log.read()}") from error
