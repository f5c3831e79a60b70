"""A training run whose state at every step NumPy knows to the bit, for the tests of state.

The rule is SGD with momentum. Each rank has the same gradient, made of powers of two, so the mean
is exact for any number of ranks. Values repeat with a prime period, so the reference costs little
for any size, and a misplaced chunk still shows.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpu.work import BUFFER, FROZEN

OPTIONS = {"sgd": {"lr": 2**-7, "momentum": 0.5}, "adamw": {"lr": 0.01}}
MOMENTS = {"sgd": ("momentum_buffer",), "adamw": ("exp_avg", "exp_avg_sq")}
WEIGHTS = ""
PERIOD = 1021


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    group: int = 0
    aliases: tuple[str, ...] = ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def master_dtype(self) -> str:
        return self.dtype if self.group == BUFFER else "float32"

    def tile(self, period: np.ndarray) -> np.ndarray:
        return np.tile(period, self.elements // PERIOD + 1)[: self.elements]

    def _random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([zlib.crc32(self.name.encode()), purpose])

    def own_weights(self, step: int) -> np.ndarray:
        """Returns one period of a trainer's first weights, or of a buffer's value at `step`."""
        values = self._random(0).uniform(-9, 9, PERIOD)
        return (values + step * (self.group == BUFFER)).astype(self.dtype)

    def gradients(self) -> np.ndarray:
        """Returns seven gradients, of one period each. Step n uses number n % 7."""
        return self._random(1).choice(np.float32([-2, -1, -0.5, 0.5, 1, 2]), (7, PERIOD))

    def trains_at(self, step: int) -> bool:
        return self.group >= 0 and (self.name != "expert" or step % 2 == 1)


MODEL = (
    Tensor("embedding.weight", (131, 97), aliases=("head.weight", 'caf\u00e9 "tied"')),
    Tensor("half", (3, 683), "float16"),
    Tensor("scalar", ()),
    Tensor("empty", (0, 8)),
    Tensor("expert", (4099,)),
    Tensor("frozen", (515,), group=FROZEN),
    Tensor("norm.running_mean", (67,), "float16", BUFFER),
    Tensor("norm.batches", (), "int64", BUFFER),
)


def wide(elements: int) -> tuple[Tensor, ...]:
    return (Tensor("wide", (elements,)), Tensor("bias", (1031,)))


@dataclass
class State:
    step: int
    steps: dict[str, int]
    # The key is a tensor's name, and then a moment's name or WEIGHTS. Empty tensors have no entry.
    arrays: dict[tuple[str, str], np.ndarray]


def state_at(step: int, model: Sequence[Tensor] = MODEL) -> State:
    state = State(step, {}, {})
    for tensor in model:
        weights = tensor.own_weights(step).astype(tensor.master_dtype)
        momentum, gradients = np.float32(0), tensor.gradients()
        updates = [each for each in range(step) if tensor.trains_at(each)]
        for each in updates:
            momentum = momentum * np.float32(OPTIONS["sgd"]["momentum"]) + gradients[each % 7]
            weights -= np.float32(OPTIONS["sgd"]["lr"]) * momentum
        if tensor.elements:
            state.steps[tensor.name] = len(updates)
            state.arrays[tensor.name, WEIGHTS] = tensor.tile(weights)
            if updates:
                state.arrays[tensor.name, "momentum_buffer"] = tensor.tile(momentum)
    return state


def weights_at(step: int, model: Sequence[Tensor] = MODEL) -> dict[str, np.ndarray]:
    """Returns the weights as a trainer holds them, each in its tensor's own type."""
    masters = state_at(step, model).arrays
    return {
        tensor.name: masters.get((tensor.name, WEIGHTS), np.empty(0)).astype(tensor.dtype)
        for tensor in model
    }


def assert_same_arrays(actual: Mapping, expected: Mapping) -> None:
    assert set(actual) == set(expected)
    for key, array in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (array.dtype, array.shape), key
        same = actual[key].tobytes() == array.tobytes()
        assert same, f"{key} differs: {actual[key]} is not {array}"


def assert_same(actual: State, expected: State) -> None:
    assert (actual.step, actual.steps) == (expected.step, expected.steps)
    assert_same_arrays(actual.arrays, expected.arrays)
