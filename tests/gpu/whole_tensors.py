"""A short training by a whole-tensor rule beside SGD, through the C API, and its result by NumPy.

The functions that take a `rank` run in a TrainerGroup's host process.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from gpu.reference_state import OPTIONS, Tensor
from gpu.work import BUFFER, FROZEN, MATRICES, RATE, adafactor

MODEL = (
    Tensor("embedding", (301, 40)),
    Tensor("wide", (24, 1500), group=MATRICES),
    Tensor("bias", (31,)),
    Tensor("tall", (70, 9), group=MATRICES),
    Tensor("empty", (0, 3), group=MATRICES),
    Tensor("square", (33, 33), group=MATRICES),
    Tensor("frozen", (20, 60), group=FROZEN),
    Tensor("running_mean", (7,), group=BUFFER),
)
# This one has enough work for several threads, and is slow on the stand-in.
LARGE_MODEL = (*MODEL, Tensor("large", (200, 800), group=MATRICES))
RANKS = 2
STEPS = 3
MAX_NORM = 50.0  # well below the gradients' norm


def choose_rule(rank, rule: str, options: Mapping[str, float]) -> None:
    rank.trainer.call("set_rule", MATRICES, rule.encode())
    for name, value in options.items():
        rank.trainer.call("set_option", MATRICES, name.encode(), ctypes.c_double(value))


def join(new_trainers, cluster, rule: str, model=MODEL, options=None, **keywords):
    group = new_trainers(cluster, model, join=False, **{"trainers": RANKS, **keywords})
    group.apply_to_all(choose_rule, rule, {"lr": RATE, **(options or {})})
    group.join()
    return group


def gradient(tensor: Tensor, rank: int, step: int) -> np.ndarray:
    random = np.random.default_rng([zlib.crc32(tensor.name.encode()), rank, step])
    return random.standard_normal(tensor.elements, np.float32)


def clip_and_step(rank) -> None:
    report = rank.trainer.report
    rank.gradients = {
        tensor.name: gradient(tensor, report.rank, report.step_count)
        for tensor in rank.model
        if tensor.group >= 0
    }
    rank.trainer.clip(rank.arrays(), MAX_NORM)
    rank.trainer.step(rank.arrays())


def train(new_trainers, cluster, rule: str, **keywords) -> dict[str, np.ndarray]:
    """Returns the weights after STEPS steps of a new job, which every rank must have."""
    group = join(new_trainers, cluster, rule, **keywords)
    for _ in range(STEPS):
        group.apply_to_all(clip_and_step)
    weights = [group.weights(rank) for rank in range(RANKS)]
    group.close()
    assert_same_bits(weights)
    return weights[0]


def assert_same_bits(results: Sequence[Mapping[str, np.ndarray]]) -> None:
    for number, result in enumerate(results):
        different = [
            name for name in result if result[name].tobytes() != results[0][name].tobytes()
        ]
        assert not different, f"result {number}"


def _sgd(weights, mean, state, _step):
    state["buffer"] = OPTIONS["sgd"]["momentum"] * state.get("buffer", 0) + mean
    return weights - OPTIONS["sgd"]["lr"] * state["buffer"]


def _muon(weights, mean, state, _step):
    state["buffer"] = 0.95 * state.get("buffer", 0) + 0.05 * mean
    direction = 0.05 * mean + 0.95 * state["buffer"]
    # The iteration leaves the singular vectors alone, and applies a polynomial to each value.
    left, values, right = np.linalg.svd(direction / np.linalg.norm(direction), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    rows, columns = weights.shape
    return (1 - RATE * 0.1) * weights - RATE * max(1, rows / columns) ** 0.5 * left * values @ right


def assert_right(
    rule: str, weights: Mapping[str, np.ndarray], tolerance: float, model=MODEL
) -> None:
    """Asserts that each trained tensor's error is within `tolerance` of the distance that it moved
    in float64, beyond the rounding of its weights."""
    trained = [tensor for tensor in model if tensor.group >= 0 and tensor.elements]
    first = {it: it.tile(it.own_weights(0)).reshape(it.shape).astype(np.float64) for it in trained}
    expected, states = dict(first), {tensor: {} for tensor in trained}
    for step in range(STEPS):
        means = {
            tensor: np.mean([gradient(tensor, rank, step) for rank in range(RANKS)], 0, np.float64)
            for tensor in trained
        }
        scale = MAX_NORM / np.sqrt(sum(np.sum(mean**2) for mean in means.values()))
        for tensor, mean in means.items():
            update = {"muon": _muon, "adafactor": adafactor}[rule] if tensor.group else _sgd
            clipped = scale * mean.reshape(tensor.shape)
            expected[tensor] = update(expected[tensor], clipped, states[tensor], step)
    for tensor in trained:
        error = np.linalg.norm(weights[tensor.name].reshape(tensor.shape) - expected[tensor])
        moved = np.linalg.norm(expected[tensor] - first[tensor])
        rounding = STEPS * np.finfo(np.float32).eps * np.linalg.norm(first[tensor])
        assert error <= tolerance * moved + rounding, tensor.name
