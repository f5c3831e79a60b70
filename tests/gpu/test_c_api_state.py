"""State moves into and out of GPU shards, and between them and CPU shards, to the bit."""

import numpy as np
import pytest

import harness
from gpu import c_api
from gpu.memory import Gpu
from gpu.reference_state import assert_same, state_at
from gpu.trainer_groups import closing_factory, host_process


@pytest.fixture
def new_trainers(machine):
    with host_process(machine.library) as make, closing_factory(make) as factory:
        yield factory


def test_a_checkpoint_goes_from_gpu_shards_to_a_cpu_and_back(own_shards, new_trainers, tmp_path):
    flags = ["--checkpoint-storage", str(tmp_path / "storage")]
    for index, (device, count) in enumerate([("cuda:0", 2), ("cpu", 1), ("cuda:0", 3)]):
        shards = own_shards(device, count, flags=flags)
        trainers = new_trainers(shards, trainers=2, resume=True)
        assert trainers.step_count() == 2 * index
        trainers.train(2)
        assert_same(trainers.consolidate(), state_at(2 * index + 2))
        trainers.save()
        trainers.close()
        shards.stop()


def test_gpu_shards_are_restored_and_then_read_while_they_train(own_shards, new_trainers):
    shards = own_shards("cuda:0", 2)
    trainers, reader = new_trainers(shards), new_trainers(shards, rule=None)
    trainers.restore(state_at(5))
    trainers.start()
    for step in (6, 9, 12):
        reader.pull(step)
        state = reader.consolidate(moments=["momentum_buffer"])
        assert state.step >= step
        assert_same(state, state_at(state.step))
    trainers.stop()


def pull_through_gpu(rank, runtime, step):
    """Put the reader's weights in a GPU's memory, pull into that, and take the result back."""
    gpu = Gpu(runtime, 0)
    gpu.begin_step(step)
    arrays = {name: gpu.allocate(each.size, each.dtype.name) for name, each in rank.weights.items()}
    for name, array in arrays.items():
        gpu.write(array, rank.weights[name].ravel())
    addresses = [arrays[tensor.name].address for tensor in rank.model]
    rank.trainer.pull_weights(c_api.Arrays(addresses, [], gpu.stream), step)
    for name, array in arrays.items():
        rank.weights[name] = gpu.read(array).reshape(rank.weights[name].shape)


def test_a_reader_on_a_gpu_gets_differences_from_gpu_shards(machine, own_shards, new_trainers):
    shards = own_shards("cuda:0", 2, flags=harness.WITH_DIFFERENCES)
    trainers = new_trainers(shards)
    reader = new_trainers(shards, rule=None, device="cuda:0", transport="grpc")
    totals = []
    for step in (1, 2):
        trainers.train(1)
        reader.apply(pull_through_gpu, machine.runtime, step)
        np.testing.assert_equal(reader.weights(), trainers.weights())
        totals.append(shards.count("stepwell_read_bytes_total"))
    assert totals[1] - totals[0] < totals[0] / 2
