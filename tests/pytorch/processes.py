"""Runs a test's functions in processes of their own, which start in milliseconds.

They are forked from a server that has imported torch and has never opened a trainer, because gRPC
does not survive a fork. A function must be at the top level of its module.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import traceback
from multiprocessing.connection import Connection

import torch

from harness import DEADLINE_SECONDS

# A process that has asked CUDA for its GPUs cannot use them after a fork; asking NVML is harmless.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_context = multiprocessing.get_context("forkserver")
# The first optimizer that a process makes imports torch._dynamo, which is as slow as torch.
_context.set_forkserver_preload(["torch", "torch._dynamo", "torch.testing", "pytest"])

# Each process imports this module before its function's. Without this, its first collections would
# walk all of torch's objects, and copy their pages from the server that it was forked from.
gc.freeze()

_to_test: Connection | None = None


def pause():
    """In a process: stop here until the test calls `proceed`."""
    _to_test.send("paused")
    _to_test.recv()


def _main(connection, environment, log, function, arguments, keywords):
    global _to_test
    _to_test = connection
    os.environ.clear()
    os.environ.update(environment)
    # A suite that was started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.basicConfig(filename=log, level=logging.INFO, format="%(levelname)s %(message)s")
    torch.set_num_threads(1)
    try:
        outcome = function(*arguments, **keywords), None
    except BaseException as error:
        outcome = traceback.format_exc(), error
    # Pickled here, or torch would pass each tensor as shared memory that ends with this process.
    connection.send(pickle.dumps(outcome))


class RemoteTraceback(Exception):
    """The cause of an exception from a process, so that the report shows where it was raised."""


class Process:
    def __init__(self, context, log, environment, function, arguments, keywords):
        self._log = log
        log.touch()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_main, args=(theirs, environment, log, function, arguments, keywords)
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def log(self):
        """Return what the process has logged so far."""
        return self._log.read_text()

    def wait_for_pause(self):
        message = self._receive()
        assert message == "paused", f"it ended first, with {self._unpack(message)}"

    def proceed(self):
        self._connection.send(None)

    def result(self):
        """Wait for the process to end. Return its function's result, or raise its exception."""
        message = self._receive()
        self._process.join(DEADLINE_SECONDS)
        assert self._process.exitcode == 0, self.log()
        return self._unpack(message)

    def is_running(self):
        return self._process.is_alive()

    def kill(self):
        self._process.kill()
        self._process.join()

    def _receive(self):
        assert self._connection.poll(DEADLINE_SECONDS), f"process {self.pid} hangs:\n{self.log()}"
        return self._connection.recv()

    @staticmethod
    def _unpack(message):
        value, error = pickle.loads(message)
        if error is not None:
            raise error from RemoteTraceback(value)
        return value


class Processes:
    """Starts processes, and kills those that are left when the test ends."""

    def __init__(self, folder, context=_context):
        self._context = context
        self._folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()

    def start(self, function, *arguments, env=None, **keywords):
        log = self._folder / f"trainer-{len(self._started)}.log"
        environment = {**os.environ, **(env or {})}
        process = Process(self._context, log, environment, function, arguments, keywords)
        self._started.append(process)
        return process

    def start_ranks(self, world_size, function, *arguments, **keywords):
        """Start `function` once for each rank, with `rank` and `world_size` as keywords."""
        return [
            self.start(function, *arguments, rank=rank, world_size=world_size, **keywords)
            for rank in range(world_size)
        ]

    def run_ranks(self, world_size, function, *arguments, **keywords):
        """Run `function` to its end once for each rank, and return the results."""
        ranks = self.start_ranks(world_size, function, *arguments, **keywords)
        return [rank.result() for rank in ranks]
