"""Reads that are large enough for a shared-memory ring, and snapshots that reuse their memory."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpu import c_api
from gpu.reference_state import MODEL, PERIOD, assert_same, state_at, weights_at, wide
from harness import wait_until
from programs.state import checkpoints, keep_all

RING_BYTES = 8 << 20
# Each of two shards has over two rings of weights, and more than one in 16 bits.
LARGE = wide(12_000_001)


def count_rings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if "memfd:stepwell" in line]
    return sum(int(end, 16) - int(start, 16) == RING_BYTES for start, end in ranges)


def is_pending(call, *arguments):
    try:
        call(*arguments)
    except c_api.Error as error:
        if error.args[0] != c_api.PENDING:
            raise
        return True
    return False


def begin_pull(rank):
    """Starts a pull, and returns at its first weights. The library then waits to be called."""
    weights = rank.weights["wide"]
    weights[:] = 0
    rank.pending_arrays = rank.arrays()
    assert is_pending(rank.trainer.pull_weights, rank.pending_arrays, 0)
    while not weights[0]:
        assert is_pending(rank.trainer.call, "wait")


def finish_pull(rank, step):
    """Finishes the pull, and returns whether a ring was seen. The weights are compared here, in the
    host process, to spare sending them to the test."""
    rings = count_rings()
    while is_pending(rank.trainer.call, "wait"):
        rings = rings or count_rings()
    assert rank.trainer.report.step_count == step
    periods = weights_at(step, wide(PERIOD))
    for tensor in rank.model:
        expected = tensor.tile(periods[tensor.name][:PERIOD].astype(tensor.dtype))
        assert np.array_equal(rank.weights[tensor.name].view("uint8"), expected.view("uint8"))
    assert count_rings() == 0
    return rings > 0


def test_a_ring_gives_what_grpc_does_whether_or_not_training_moves_on(saving_cluster, new_trainers):
    # With periodic checkpoints on, though none falls due, each snapshot reuses the last one's
    # memory.
    shards = saving_cluster(2, "--checkpoint-every-steps", "1000")
    trainer = new_trainers(shards, LARGE)
    for transport, dtype in [("auto", "float32"), ("auto", "float16"), ("grpc", "float16")]:
        model = [replace(tensor, dtype=dtype) for tensor in LARGE]
        reader = new_trainers(shards, model, rule=None, transport=transport, poll_ms=1)
        for steps_meanwhile in (1, 0):
            step = trainer.step_count()
            reader.apply(begin_pull)
            trainer.train(steps_meanwhile)
            assert reader.apply(finish_pull, step) == (transport == "auto")
        reader.close()
    assert shards.cli("delete", "--force").returncode == 0


@pytest.mark.native
def test_each_periodic_checkpoint_is_of_its_own_step_as_moments_come_and_go(
    cluster, new_trainers, client, storage
):
    model = (*MODEL, *wide(50_000))
    shards = cluster(2, flags=[*keep_all(storage), "--checkpoint-every-steps", "1"])
    trainer = new_trainers(shards, model)
    for _ in range(2):
        wanted = len(checkpoints(shards)) + 3
        trainer.start()
        wait_until(lambda wanted=wanted: len(checkpoints(shards)) >= wanted)
        trainer.stop()
        trainer.restore(state_at(0, model))
    stored = client(shards)
    for each in checkpoints(shards):
        assert_same(stored.consolidate(checkpoint=each["id"]), state_at(each["step"], model))
