"""State moves into and out of GPU shards, and between them and CPU shards, to the bit."""

import pytest

from gpu import crews
from gpu.course import assert_same, state_at


@pytest.fixture
def crew(machine):
    with crews.host(machine.library) as make, crews.hiring(make) as hire:
        yield hire


def test_a_checkpoint_goes_from_gpu_shards_to_a_cpu_and_back(own_shards, crew, tmp_path):
    flags = ["--checkpoint-storage", str(tmp_path / "storage")]
    for leg, (device, count) in enumerate([("cuda:0", 2), ("cpu", 1), ("cuda:0", 3)]):
        shards = own_shards(device, count, flags=flags)
        trainers = crew(shards, trainers=2, resume=True)
        assert trainers.step_count() == 2 * leg
        trainers.train(2)
        assert_same(trainers.consolidate(), state_at(2 * leg + 2))
        trainers.save()
        trainers.close()
        shards.stop()


def test_gpu_shards_are_restored_and_then_read_while_they_train(own_shards, crew):
    shards = own_shards("cuda:0", 2)
    trainers, reader = crew(shards), crew(shards, rule=None)
    trainers.restore(state_at(5))
    trainers.start()
    for step in (6, 9, 12):
        reader.pull(step)
        state = reader.consolidate(moments=["momentum_buffer"])
        assert state.step >= step
        assert_same(state, state_at(state.step))
    trainers.stop()
