"""Groups of trainers that a test drives call by call through libstepwell.

The trainers run in a separate host process, with a thread for each rank, because a sanitizer's
runtime must be the first library that its process loads.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path

import numpy as np
import pytest

import harness
from gpu import c_api
from gpu.reference_state import MODEL, MOMENTS, OPTIONS, WEIGHTS, State, Tensor
from gpu.work import BUFFER


class Rank:
    """One trainer's handle and arrays. The weights of the tensors in `unsent` are never given to
    the library."""

    def __init__(self, library: str, model: Sequence[Tensor], unsent: Sequence[str], **options):
        self.model, self._unsent = model, unsent
        self.lines: list[str] = []
        self.trainer = c_api.Trainer(library, self._log, **options)
        for tensor in model:
            self.trainer.add_tensor(
                tensor.name, tensor.shape, tensor.dtype, tensor.group, tensor.aliases
            )
        for name, value in OPTIONS.get(options["rule"], {}).items():
            self.trainer.set_option(name, value)
        self.weights = {tensor.name: tensor.tile(tensor.own_weights(0)) for tensor in model}
        self.gradients: dict[str, np.ndarray] = {}

    def _log(self, line: str) -> None:
        print(line)
        self.lines.append(line)

    def arrays(self) -> c_api.Arrays:
        sent = {name: each for name, each in self.weights.items() if name not in self._unsent}
        return c_api.Arrays(self.addresses(sent), self.addresses(self.gradients), None)

    def addresses(self, arrays: dict[str, np.ndarray]) -> list[int | None]:
        return [arrays[it.name].ctypes.data if it.name in arrays else None for it in self.model]

    def backward(self) -> None:
        step, self.gradients = self.trainer.report.step_count, {}
        for tensor in self.model:
            if tensor.group == BUFFER:
                self.weights[tensor.name][:] = tensor.tile(tensor.own_weights(step + 1))
            elif tensor.trains_at(step):
                period = tensor.gradients()[step % 7].astype(tensor.dtype)
                self.gradients[tensor.name] = tensor.tile(period)

    def step(self) -> None:
        self.backward()
        self.trainer.step(self.arrays())

    def describe(self, state: State) -> c_api.State:
        """Returns a stepwell_state that points into `state`, which must outlive it."""
        lists = {
            kind: self.addresses({n: each for (n, k), each in state.arrays.items() if k == kind})
            for kind in dict.fromkeys([WEIGHTS, *(kind for _, kind in state.arrays)])
        }
        steps = [state.steps.get(tensor.name, 0) for tensor in self.model]
        return c_api.State(state.step, steps, lists.pop(WEIGHTS), lists)


class TrainerGroup:
    """Every rank of a job or, with `rule=None`, a reader. Keywords that are not named here are
    fields of stepwell_options."""

    def __init__(self, library, model=MODEL, *, trainers=1, rule="sgd", unsent=(), **options):
        options = {"timeout_ms": int(harness.DEADLINE_SECONDS * 1000), **options}
        self.model, self.rule = model, rule
        self.ranks = [
            Rank(library, model, unsent, rule=rule, rank=rank, world_size=trainers, **options)
            for rank in range(trainers)
        ]
        self._threads = ThreadPoolExecutor(trainers + 1)
        self._stopping = threading.Event()
        self._running = None

    def _all(self, function: Callable[[Rank], None]) -> None:
        """Runs `function` on all ranks at once, waits for every one, and raises the first error."""
        calls = [self._threads.submit(function, rank) for rank in self.ranks]
        for error in [call.exception() for call in calls]:
            if error:
                raise error

    def join(self) -> int:
        self._all(lambda rank: rank.trainer.join(rank.arrays()))
        return self.step_count()

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self._all(Rank.step)

    def start(self) -> None:
        """Trains in the background until stop(), leaving the cores some time for the test."""

        def run() -> None:
            while not self._stopping.wait(0.002):
                self.train(1)

        self._stopping.clear()
        self._running = self._threads.submit(run)

    def stop(self) -> int:
        self._stopping.set()
        running, self._running = self._running, None
        if running:
            running.result()
        return self.step_count()

    def step_count(self) -> int:
        return self.ranks[0].trainer.report.step_count

    def log(self, rank: int = 0) -> str:
        return "\n".join(self.ranks[rank].lines)

    def weights(self, rank: int = 0) -> dict[str, np.ndarray]:
        return self.ranks[rank].weights

    def consolidate(self, rank: int = 0, moments: Sequence[str] | None = None) -> State:
        kinds = [WEIGHTS, *(MOMENTS[self.rule] if moments is None else moments)]
        buffers = {
            (tensor.name, kind): np.ones(
                tensor.elements, "float32" if kind else tensor.master_dtype
            )
            for kind in kinds
            for tensor in self.model
        }
        filled = self.ranks[rank].describe(State(0, {}, buffers))
        self.ranks[rank].trainer.consolidate(filled)
        lists = [filled.weights, *(each.arrays for each in filled.moments[: filled.moment_count])]
        tensors = {it.name: index for index, it in enumerate(self.model) if it.elements}
        arrays = {
            (name, kind): buffers[name, kind]
            for kind, pointers in zip(kinds, lists, strict=True)
            for name, index in tensors.items()
            if pointers[index]
        }
        steps = {name: filled.steps[index] for name, index in tensors.items()}
        return State(filled.step_count, steps, arrays)

    def restore(self, state: State) -> None:
        self._all(lambda rank: rank.trainer.restore(rank.arrays(), rank.describe(state)))

    def set_progress(self, **fields) -> None:
        self.ranks[0].trainer.set_progress(c_api.Progress(**fields))

    def progress(self, rank: int = 0) -> dict[str, object]:
        return self.ranks[rank].trainer.get_progress().as_dict()

    def save(self, rank: int = 0) -> int:
        self.ranks[rank].trainer.save_checkpoint()
        return self.ranks[rank].trainer.report.checkpoint

    def pull(self, min_step: int = 0) -> int:
        self.ranks[0].trainer.pull_weights(self.ranks[0].arrays(), min_step)
        return self.step_count()

    def apply(self, function: Callable[..., object], *arguments: object) -> object:
        """Returns the result of a module-level function, called on rank 0 in the host process."""
        return function(self.ranks[0], *arguments)

    def apply_to_all(self, function: Callable[..., object], *arguments: object) -> None:
        self._all(lambda rank: function(rank, *arguments))

    def close(self) -> None:
        self._stopping.set()
        self._threads.shutdown()
        while self.ranks:
            # The library may use the rank's arrays until this returns.
            self.ranks[-1].trainer.close()
            self.ranks.pop()


class _Host(BaseManager):
    pass


_Host.register("TrainerGroup", TrainerGroup)


@functools.cache
def sanitizer_environment(library: Path) -> dict[str, str]:
    """Returns the variables that Python needs to load the library, if it has a sanitizer."""
    runtimes = re.findall(r"=> (\S+/lib[at]san\.so\S*)", harness.run("ldd", library).stdout)
    if not runtimes:
        return {}
    # Python frees little at exit, so leaks cannot be checked.
    return {"LD_PRELOAD": f"{runtimes[0]} libstdc++.so.6", "LSAN_OPTIONS": "detect_leaks=0"}


@contextlib.contextmanager
def host_process(library: Path) -> Iterator[Callable[..., TrainerGroup]]:
    """Starts the host process. Yields a function that makes a TrainerGroup there, and returns a
    proxy for it."""
    manager = _Host(ctx=get_context("spawn"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        for name, value in sanitizer_environment(library).items():
            patch.setenv(name, value)
        manager.start()
    with manager:
        yield lambda *arguments, **keywords: manager.TrainerGroup(
            str(library), *arguments, **keywords
        )
        manager.connect()  # fails if a sanitizer has ended the process


@contextlib.contextmanager
def closing_factory(make: Callable[..., TrainerGroup]) -> Iterator[Callable[..., TrainerGroup]]:
    """Yields `new_trainers(cluster, model, ...)`, which makes a TrainerGroup and joins it unless
    `join` is false. Every group is closed on exit."""
    with contextlib.ExitStack() as cleanup:

        def new_trainers(cluster, model=MODEL, *, join=True, resume=False, **keywords):
            resume = c_api.RESUME_YES if resume else 0
            group = make(model, address=cluster.address, resume=resume, **keywords)
            cleanup.callback(group.close)
            if join and keywords.get("rule", "sgd"):
                with contextlib.ExitStack() as on_failure:
                    on_failure.callback(group.close)
                    group.join()
                    on_failure.pop_all()
            return group

        yield new_trainers
