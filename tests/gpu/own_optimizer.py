"""A trainer that runs an optimizer of its own through the C API, beside two of the shards' rules.

Its weights and its state follow from the step alone, but only by way of the state before. The
trainer goes on from whatever it fetches, and compares each step with an unbroken run.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gpu import c_api
from gpu.memory import Array, Gpu, Host

Arrays = dict[str, np.ndarray]

RULES = ("nadam", "trainer", "sgd")
# By name: the group, the type and the elements.
MODEL = {
    "still": (0, "float32", 5),
    "own": (1, "float32", 300_000),
    "half": (1, "float16", 2049),
    "sharded": (2, "float32", 70_000),
}
ON_DEVICE = ("own.momentum", "odd")


def gradient(name: str, step: int) -> np.ndarray:
    """Returns small whole numbers, whose mean over equal ranks is exact in any type."""
    _, dtype, elements = MODEL[name]
    return ((np.arange(elements) + step) % 7 - 3).astype(dtype)


def own_step(weights: Arrays, state: Arrays, means: Arrays, step: int) -> Arrays:
    """Updates the optimizer's weights, and returns its next state, which has another form."""
    momentum = np.float32(0.9) * state.get("own.momentum", np.float32(0)) + means["own"]
    weights["own"] -= np.float32(0.1) * momentum
    weights["half"] -= np.sign(means["half"]) / np.float16(64)
    text = state.get("text", np.empty(0, "uint8")).tobytes() + str(step).encode()
    following = {"text": np.frombuffer(text, "uint8"), "own.momentum": momentum}
    if step % 2:
        following["odd"] = np.full((step % 5, 3), step, "int64")
    return {**following, "limit": np.array(np.inf)}


@functools.lru_cache(maxsize=4)
def _unbroken(step: int) -> tuple[Arrays, Arrays]:
    if step == 0:
        return {name: np.ones(count, dtype) for name, (_, dtype, count) in MODEL.items()}, {}
    before, state = _unbroken(step - 1)
    weights = {name: each.copy() for name, each in before.items()}
    means = {name: gradient(name, step - 1) for name in MODEL}
    weights["sharded"] -= means["sharded"]
    return weights, own_step(weights, state, means, step - 1)


def unbroken(step: int) -> tuple[Arrays, Arrays]:
    """Returns the weights and the optimizer state of an unbroken run, after `step` steps."""
    for earlier in range(200, step, 200):  # These keep the recursion shallow.
        _unbroken(earlier)
    return _unbroken(step)


def assert_same(found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> None:
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


class OwnTrainer:
    def __init__(self, library: str, runtime: str | None, **options: object) -> None:
        self.memory = Gpu(runtime, int(options["device"][len("cuda:") :])) if runtime else Host()
        self.trainer = c_api.Trainer(
            library, print, rule=RULES[0], gradient_dtype=c_api.DTYPES["bfloat16"], **options
        )
        for group, rule in enumerate(RULES):
            self.trainer.set_rule(group, rule)
        self.trainer.set_option("lr", 0, group=0)
        self.trainer.set_option("lr", 1, group=2)
        for name, (group, dtype, elements) in MODEL.items():
            self.trainer.add_tensor(name, [elements], dtype, group)
        self.weights, self.gradients, self.means = (
            {name: self.memory.allocate(count, dtype) for name, (_, dtype, count) in MODEL.items()}
            for _ in range(3)
        )
        self._state_memory = {
            "own.momentum": self.memory.allocate(MODEL["own"][2], "float32"),
            "odd": self.memory.allocate(12, "int64"),
        }
        self._write(self.weights, unbroken(0)[0])
        self.trainer.join(self._arrays(self.gradients))
        self.state = self.trainer.fetch_optimizer_state()

    def _write(self, arrays: Mapping[str, Array], values: Arrays) -> None:
        for name, each in values.items():
            self.memory.write(arrays[name], each)

    def _read(self, arrays: Mapping[str, Array]) -> Arrays:
        return {name: self.memory.read(each) for name, each in arrays.items()}

    def _arrays(self, gradients: Mapping[str, Array], state: Arrays | None = None) -> c_api.Arrays:
        lists = ([each.address for each in arrays.values()] for arrays in (self.weights, gradients))
        if state is None:
            return c_api.Arrays(*lists, self.memory.stream)
        on_device = {}
        for name in set(ON_DEVICE) & set(state) if isinstance(self.memory, Gpu) else ():
            room = self._state_memory[name]
            self.memory.write(room, np.resize(state[name], room.view.shape))
            on_device[name] = room.address
        return c_api.StateArrays(*lists, self.memory.stream, state=state, on_device=on_device)

    def check(self) -> int:
        step = self.trainer.report.step_count
        weights, state = unbroken(step)
        assert_same(self._read(self.weights), weights)
        assert_same(self.state, state)
        return step

    def step(self) -> None:
        step = self.trainer.report.step_count
        self.memory.begin_step(step)
        self._write(self.gradients, {name: gradient(name, step) for name in MODEL})
        try:
            means = [each.address for each in self.means.values()]
            self.trainer.reduce(self._arrays(self.gradients), means)
            weights = self._read(self.weights)
            self.state = own_step(weights, self.state, self._read(self.means), step)
            self._write(self.weights, weights)
            self.trainer.step(self._arrays(self.means, self.state))
        except c_api.Error as error:
            if error.args[0] != c_api.REJOINED:
                raise
            self.state = self.trainer.fetch_optimizer_state()

    def go_back(self, step: int) -> None:
        """Restores an earlier step of the unbroken run, and goes on from what the job then has."""
        weights, state = unbroken(step)
        masters = [each.astype("float32") for each in weights.values()]
        given = c_api.State(step, [0, step, step, step], [it.ctypes.data for it in masters], {})
        self.trainer.restore(self._arrays(self.gradients, state), given)
        self.state = self.trainer.fetch_optimizer_state()


def start(spawn, library: Path, env: Mapping[str, str], **arguments: object) -> subprocess.Popen:
    """Starts main() in a process of its own. `spawn` is the fixture of that name."""
    variables = {"PYTHONPATH": str(Path(__file__).parent.parent), "OPENBLAS_NUM_THREADS": "1"}
    text = json.dumps({"library": str(library), "timeout_ms": 60_000, **arguments})
    return spawn(sys.executable, "-m", __name__, text, env={**variables, **env})


def main(until: int, back_to: int | None = None, runtime: str | None = None, **options) -> None:
    """Trains until the job has made `until` steps or, if that is 0, until stdin ends."""
    os.set_blocking(sys.stdin.fileno(), False)
    own = OwnTrainer(runtime=runtime, **options)
    if back_to is not None:
        own.go_back(back_to)
    while own.check() < until or (until == 0 and sys.stdin.buffer.raw.read(1) is None):
        own.step()
    own.trainer.close()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
