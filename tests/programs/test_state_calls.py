"""libstepwell's calls for state: what they give, and the arguments that they refuse."""

import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64
from dataclasses import replace

import pytest

from gpu import c_api
from gpu.reference_state import (
    MODEL,
    WEIGHTS,
    Tensor,
    assert_same,
    assert_same_arrays,
    state_at,
    weights_at,
)

pytestmark = pytest.mark.native


@pytest.fixture(scope="module")
def shards(lasting_cluster):
    return lasting_cluster(2)


@pytest.fixture
def job(request):
    return request.node.name


def test_one_rank_consolidates_without_the_others(shards, new_trainers, job):
    trainers = new_trainers(shards, trainers=3, job=job)
    for step in (0, 1, 2):
        assert_same(trainers.consolidate(rank=2), state_at(step))
        trainers.train(1)


def test_a_restore_gives_every_rank_the_weights_and_keeps_those_not_given(
    shards, new_trainers, job
):
    trainers = new_trainers(shards, trainers=2, job=job)
    trainers.train(2)
    state = state_at(9)
    del state.arrays["frozen", WEIGHTS]
    trainers.restore(state)
    assert_same_arrays(trainers.weights(rank=1), weights_at(9))
    trainers.train(1)
    assert_same(trainers.consolidate(), state_at(10))
    trainers.restore(state_at(1))
    assert_same(trainers.consolidate(), state_at(1))


def test_a_reader_waits_for_its_step_and_takes_tensors_by_name(shards, new_trainers, job):
    some = [replace(MODEL[1], dtype="float32"), Tensor("head.weight", MODEL[0].shape, "float16")]
    reader = new_trainers(shards, some, rule=None, job=job)
    with ThreadPoolExecutor() as threads:
        pulled = threads.submit(reader.pull, 3)
        new_trainers(shards, job=job).train(3)
        assert pulled.result() == 3
    masters = state_at(3).arrays
    head = masters["embedding.weight", WEIGHTS].astype("float16")
    assert_same_arrays(reader.weights(), {"half": masters["half", WEIGHTS], "head.weight": head})


def test_a_reader_is_told_what_does_not_fit_and_what_it_waited_for(shards, new_trainers, job):
    new_trainers(shards, job=job).train(1)
    for tensor in (Tensor("stranger", (3,)), Tensor("expert", (4098,))):
        with pytest.raises(c_api.Error, match=tensor.name) as caught:
            new_trainers(shards, [tensor], rule=None, job=job).pull()
        assert caught.value.args[0] == c_api.INVALID
    with pytest.raises(c_api.Error, match="at step 1, with 1 trainer;") as caught:
        new_trainers(shards, rule=None, job=job, timeout_ms=500).pull(2)
    assert caught.value.args[0] == c_api.TIMEOUT


def altered(struct, **fields):
    for name, value in fields.items():
        setattr(struct, name, value)
    return byref(struct)


def wrong_refusals(rank, calls):
    """Makes each call, in the host process, and returns those that were not refused as expected."""
    faults = []
    for number, (complaint, *call) in enumerate(calls(rank)):
        try:
            rank.trainer.call(*call)
            faults.append((number, call[0], "it was accepted"))
        except c_api.Error as error:
            if error.args[0] != c_api.INVALID or not re.search(complaint, error.args[1]):
                faults.append((number, call[0], *error.args))
    return faults


def bad_arguments(rank):
    valid, progress, arrays = state_at(1), c_api.Progress, byref(rank.arrays())
    velocity = replace(valid, arrays={("expert", "velocity"): valid.arrays["expert", WEIGHTS]})
    for name, *before in (["consolidate"], ["restore", arrays]):
        yield "NULL", name, *before, None
        yield "size", name, *before, altered(rank.describe(valid), size=0)
        yield "velocity", name, *before, byref(rank.describe(velocity))
    yield "NULL", "restore", None, byref(rank.describe(valid))
    yield "step", "restore", arrays, altered(rank.describe(valid), step_count=2**64 - 1)
    buffer = {("norm.batches", "momentum_buffer"): valid.arrays["expert", WEIGHTS]}
    yield "norm.batches", "restore", arrays, byref(rank.describe(replace(valid, arrays=buffer)))
    for name in ("set_progress", "get_progress"):
        yield "NULL", name, None
        yield "size", name, altered(progress(), size=0)
    yield "limit is 64", "set_progress", byref(progress({str(n): n for n in range(65)}))
    yield "limit is 1048576", "set_progress", byref(progress(extra=bytes(2**20 + 1)))
    yield "no name", "set_progress", byref(progress({"": 1}))
    yield "UTF-8", "set_progress", byref(progress(trial=b"\xff"))
    yield "NULL", "set_progress", altered(progress({"loss": 1}), metric_values=None)
    yield "NULL", "set_progress", altered(progress(extra=b"x"), extra=None)
    yield "reader", "pull_weights", arrays, c_uint64(0)


def before_joining(rank):
    state = state_at(1)
    yield "join", "consolidate", byref(rank.describe(state))
    yield "join", "restore", byref(rank.arrays()), byref(rank.describe(state))
    yield "join", "set_progress", byref(c_api.Progress())
    yield "join", "save_checkpoint"


def not_for_readers(rank):
    state, arrays = state_at(1), byref(rank.arrays())
    yield "reader", "join", arrays
    yield "reader", "step", arrays
    yield "reader", "restore", arrays, byref(rank.describe(state))
    yield "reader", "set_progress", byref(c_api.Progress())
    yield "NULL", "pull_weights", None, c_uint64(0)


def test_a_refused_call_changes_nothing(shards, new_trainers, job):
    trainer, reader = (
        new_trainers(shards, job=job, join=False),
        new_trainers(shards, job=job, rule=None),
    )
    assert trainer.apply(wrong_refusals, before_joining) == []
    trainer.join()
    trainer.train(2)
    assert trainer.apply(wrong_refusals, bad_arguments) == []
    assert reader.apply(wrong_refusals, not_for_readers) == []
    trainer.train(1)
    assert_same(trainer.consolidate(), state_at(3))
    assert reader.pull() == 3
    assert_same_arrays(reader.weights(), weights_at(3))
