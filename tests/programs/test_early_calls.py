"""The C calls that overlap a step with backward and forward."""

import time
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest

from gpu import c_api
from gpu.reference_state import MODEL, Tensor, assert_same_arrays, weights_at
from harness import wait_until
from pytorch.traffic import tcp_bytes

pytestmark = pytest.mark.native

LAYERS = tuple(Tensor(f"layer{index}", (90_001,)) for index in range(4))
LAYER_BYTES = 4 * LAYERS[0].elements
# Every step has gradients for the same tensors, as an early push requires.
STEADY = (*LAYERS, *(tensor for tensor in MODEL if tensor.name != "expert"))


@pytest.fixture
def early_cluster(cluster):
    return cluster(2, flags=["--early=both", "--fusion-kib=128", "--fusion-wait=0.001"])


def push_all_early(rank):
    """Pushes every gradient early, and returns once some early weights have come back."""
    assert rank.trainer.report.wants_early
    before = tcp_bytes()
    rank.backward()
    for index, tensor in reversed(list(enumerate(rank.model))):
        pushed = rank.gradients.get(tensor.name, rank.weights[tensor.name])
        rank.trainer.call("push_early", c_size_t(index), c_void_p(pushed.ctypes.data))
    wait_until(lambda: min(np.subtract(tcp_bytes(), before)) > LAYER_BYTES)


def split_step(rank, steps):
    """Steps by begin_step and wait_for. Each tensor must be right once it has been waited for."""
    for _ in range(steps):
        push_all_early(rank)
        expected = weights_at(rank.trainer.report.step_count + 1, rank.model)
        rank.trainer.call("begin_step", byref(rank.arrays()))
        for count, tensor in enumerate(rank.model, start=1):
            rank.trainer.call("wait_for", c_size_t(count))
            assert np.array_equal(rank.weights[tensor.name], expected[tensor.name]), tensor.name


def test_a_split_step_after_an_early_push_gives_the_weights_of_a_plain_one(
    early_cluster, new_trainers
):
    trainer = new_trainers(early_cluster, STEADY, transport="grpc")
    trainer.train(2)
    trainer.apply(split_step, 5)
    assert_same_arrays(trainer.weights(), weights_at(7, STEADY))
    assert int(early_cluster.job().get("retries", 0)) == 0


def step_with_pauses(rank, seconds):
    rank.backward()
    rank.trainer.call("begin_step", byref(rank.arrays()))
    for count in (0, len(rank.model)):
        # Any other call, though refused, stops the progress thread. So weights are left to be
        # collected, as on a GPU.
        with pytest.raises(c_api.Error, match="a call is pending"):
            rank.trainer.call("discard")
        time.sleep(seconds)
        rank.trainer.call("wait_for", c_size_t(count))


@pytest.mark.long
def test_the_time_between_a_split_steps_calls_does_not_count_towards_the_timeout(
    cluster, new_trainers
):
    trainer = new_trainers(
        cluster(2, flags=["--early=none"]), LAYERS, transport="grpc", timeout_ms=3000
    )
    trainer.apply(step_with_pauses, 3.1)
    assert_same_arrays(trainer.weights(), weights_at(1, LAYERS))


def step_on_other_gradients(rank):
    push_all_early(rank)
    # The library may still be reading the gradients that were pushed early.
    rank.pushed = rank.gradients
    rank.gradients = {name: np.full_like(each, np.nan) for name, each in rank.pushed.items()}
    rank.trainer.step(rank.arrays())
    return rank.trainer.report.applied, rank.trainer.report.wants_early


def test_a_step_takes_the_gradients_that_it_is_given_and_not_those_that_left(
    early_cluster, new_trainers
):
    trainer = new_trainers(early_cluster, LAYERS, transport="grpc")
    trainer.train(2)
    assert trainer.apply(step_on_other_gradients) == (False, False)
    assert_same_arrays(trainer.weights(), weights_at(2, LAYERS))


def test_a_trainer_may_close_in_the_midst_of_an_early_push(early_cluster, new_trainers):
    trainer = new_trainers(early_cluster, STEADY, transport="grpc")
    trainer.train(2)
    trainer.apply(push_all_early)
    trainer.close()
    assert_same_arrays(
        new_trainers(early_cluster, STEADY, resume=True).weights(), weights_at(2, STEADY)
    )


def push_unknown_early(rank):
    rank.trainer.call("push_early", c_size_t(len(rank.model)), byref(c_size_t()))


def test_an_early_push_of_no_known_tensor_is_refused_and_training_goes_on(
    early_cluster, new_trainers
):
    trainer = new_trainers(early_cluster, STEADY, transport="grpc")
    with pytest.raises(c_api.Error, match="the index of one of its tensors"):
        trainer.apply(push_unknown_early)
    trainer.train(1)
    assert_same_arrays(trainer.weights(), weights_at(1, STEADY))
