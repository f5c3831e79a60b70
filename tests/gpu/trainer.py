"""One trainer of the C API's tests. As a program, it takes a folder with its pickled Part, leaves
its pickled Outcome there, and stays in its job until its input closes."""

from __future__ import annotations

import mmap
import os
import pickle
import signal
import sys
import threading
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpu import c_api
from gpu.memory import Gpu, Host
from gpu.work import ADAMW, BUFFER, Step, Work


@dataclass(frozen=True)
class Mishap:
    """What befalls one rank as a step begins. The join is step -1."""

    step: int
    waits: bool = False  # until its input closes
    dies: bool = False
    dies_on_stream: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    # It first tries the step with this tensor's gradient in host memory.
    misplaces: str | None = None
    # Or, with this, at an odd address on the GPU.
    misaligns: bool = False


@dataclass(frozen=True)
class Part:
    work: Work
    library: str
    runtime: str
    options: Mapping[str, object]  # of stepwell_options
    mishap: Mishap | None = None
    # It has no memory, only addresses, and expects its join to be refused.
    hollow: bool = False


@dataclass
class Outcome:
    steps: list[Step] = field(default_factory=list)
    # The stand-in's, after each step.
    counters: list[dict[str, int]] = field(default_factory=list)
    # Each is a code and a message. A refusal leaves the trainer usable.
    refusal: tuple[int, str] | None = None
    error: tuple[int, str] | None = None


class Training:
    def __init__(self, part: Part, trainer: c_api.Trainer, outcome: Outcome) -> None:
        self.part, self.work, self.trainer, self.outcome = part, part.work, trainer, outcome
        self.rank = part.options["rank"]
        kind, _, ordinal = part.options["device"].partition(":")
        self.memory = Host() if kind == "cpu" else Gpu(part.runtime, int(ordinal))
        self.recorded: dict[str, np.ndarray] = {}
        self.weights, self.gradients = self.allocate(), self.allocate()
        self.means = self.allocate() if self.work.reduces else {}

    def allocate(self) -> dict:
        return {each: self.memory.allocate(each.elements, each.dtype) for each in self.work.model}

    def arrays(
        self, gradients: Mapping[str, int], selected: Container[str] | None = None
    ) -> c_api.Arrays:
        return c_api.Arrays(
            [array.address for array in self.weights.values()],
            [gradients.get(tensor.name) for tensor in self.work.model],
            self.memory.stream,
            None if selected is None else [tensor.name in selected for tensor in self.work.model],
        )

    def run(self) -> None:
        self.memory.begin_step(-1)
        for tensor, array in self.weights.items():
            self.memory.write(array, self.work.values(tensor, self.rank, -1))
        self.suffer(-1, {})
        self.trainer.join(self.arrays({}))
        for step in range(self.work.steps):
            gradients = self.backward(step)
            self.suffer(step, gradients)
            if self.work.reduces:
                self.reduce(gradients)
            if self.work.max_norm:
                self.trainer.clip(self.arrays(gradients, self.work.clipped), self.work.max_norm)
            if self.work.edited:
                self.edit(step)
            self.trainer.step(self.arrays(gradients))
            self.record()

    def backward(self, step: int) -> dict[str, int]:
        """Returns the addresses of the gradients that there are."""
        self.memory.begin_step(step)
        addresses = {}
        for tensor, array in self.gradients.items():
            if tensor.group == BUFFER:
                self.memory.write(self.weights[tensor], self.work.values(tensor, self.rank, step))
            elif (values := self.work.gradient(tensor, self.rank, step)) is not None:
                self.memory.write(array, values)
                addresses[tensor.name] = array.address
        return addresses

    def reduce(self, gradients: Mapping[str, int]) -> None:
        room = [None if tensor.group < 0 else array.address for tensor, array in self.means.items()]
        written = self.trainer.reduce(self.arrays(gradients), room)
        for (tensor, array), address in zip(self.means.items(), written, strict=True):
            if address or not tensor.elements:
                self.recorded[f"mean of {tensor.name}"] = self.memory.read(array)

    def edit(self, step: int) -> None:
        for tensor, array in self.weights.items():
            if tensor.name == self.work.edited:
                self.memory.write(array, self.work.values(tensor, self.rank, step))
        self.trainer.push_weights(self.arrays({}, [self.work.edited]))
        ranges = [
            (array.address, tensor.elements * np.dtype(tensor.dtype).itemsize)
            for tensor, array in self.weights.items()
            if tensor.group != BUFFER
        ]
        self.recorded["checksums"] = np.uint64(self.trainer.checksums(ranges, self.memory.stream))

    def suffer(self, step: int, gradients: Mapping[str, int]) -> None:
        mishap = self.part.mishap
        if not mishap or mishap.step != step:
            return
        os.environ.update(mishap.environment)
        if mishap.waits:
            sys.stdin.read()
        if mishap.dies:
            signal.raise_signal(signal.SIGKILL)
        if mishap.dies_on_stream:
            self.memory.die_on_stream()
        if mishap.misplaces:
            pageable = np.zeros(max(tensor.elements for tensor in self.work.model))
            wrong = gradients[mishap.misplaces] + 1 if mishap.misaligns else pageable.ctypes.data
            try:
                self.trainer.step(self.arrays({**gradients, mishap.misplaces: wrong}))
            except c_api.Error as error:
                self.outcome.refusal = error.args

    def record(self) -> None:
        report = self.trainer.report
        weights = {tensor.name: self.memory.read(array) for tensor, array in self.weights.items()}
        weights, self.recorded = weights | self.recorded, {}
        ranks = report.ranks[: report.rank_count]
        self.outcome.steps.append(Step(report.applied, ranks, report.norm, weights))
        self.outcome.counters.append(self.memory.counters())


def join_hollow(part: Part, trainer: c_api.Trainer) -> None:
    size = 4 * max(tensor.elements for tensor in part.work.model)
    zeros = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.float32)
    trainer.join(c_api.Arrays([zeros.ctypes.data] * len(part.work.model), [], None))


def declare(part: Part) -> c_api.Trainer:
    trainer = c_api.Trainer(
        part.library,
        lambda line: print(line, flush=True),
        rule="adamw",
        gradient_dtype=c_api.DTYPES[part.work.gradient_dtype],
        weight_dtype=c_api.DTYPES[part.work.weight_dtype],
        **part.options,
    )
    for tensor in part.work.model:
        trainer.add_tensor(tensor.name, [tensor.elements], tensor.dtype, tensor.group)
    for name, value in {**ADAMW, **part.work.options}.items():
        trainer.set_option(name, value)
    return trainer


def main(folder: Path) -> None:
    part, outcome = pickle.loads((folder / "part").read_bytes()), Outcome()
    trainer = declare(part)
    try:
        if part.hollow:
            join_hollow(part, trainer)
        else:
            # Its memory must outlast a failed call, until the close.
            training = Training(part, trainer, outcome)
            training.run()
    except c_api.Error as error:
        outcome.error = error.args
    (folder / "draft").write_bytes(pickle.dumps(outcome))
    (folder / "draft").rename(folder / "outcome")
    sys.stdin.read()
    # From a thread that has no current GPU, as a finalizer's may not.
    closer = threading.Thread(target=trainer.close)
    closer.start()
    closer.join()
