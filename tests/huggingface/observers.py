"""What a rank can see of its process group, its files and its shards."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import torch

import harness
from pytorch.traffic import tcp_bytes


def rank():
    return torch.distributed.get_rank()


def children():
    """Return the ids of this process's children that have not been reaped."""
    lists = (task.read_text() for task in Path("/proc/self/task").glob("*/children"))
    return " ".join(lists).split()


def read_status(address):
    return json.loads(harness.run(harness.CLI, "status", "--json", "--address", address).stdout)


def find_jobs(address, prefix):
    """Return each JobStatus whose name begins with `prefix`, as every rank then sees it."""
    torch.distributed.barrier()
    status = read_status(address)
    torch.distributed.barrier()
    return {job["name"]: job for job in status["jobs"] if job["name"].startswith(prefix)}


def bytes_sent():
    """Return the bytes that this rank has sent by TCP, which only gloo uses beside local shards."""
    # The kernel counts bytes once they are acknowledged, as they are by the peer's next message.
    torch.distributed.barrier()
    return tcp_bytes()[0]


@contextlib.contextmanager
def watching_loads(name):
    """Yield a list that gets the keywords of each torch.load of a file with this name."""
    seen, load = [], torch.load

    def watch(path, **keywords):
        if Path(path).name == name:
            seen.append(keywords)
        return load(path, **keywords)

    with mock.patch.object(torch, "load", watch):
        yield seen


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
