"""Muon and Adafactor on GPU shards."""

import pytest

from gpu import c_api, whole_tensors
from gpu.trainer_groups import closing_factory, host_process


@pytest.fixture
def new_trainers(machine):
    with host_process(machine.library) as make, closing_factory(make) as factory:
        yield factory


def test_gpu_shards_step_whole_tensors_to_the_same_bits(own_shards, shards, new_trainers):
    one, two = (own_shards("cuda:0", count) for count in (1, 2))
    results = {
        rule: [
            whole_tensors.train(new_trainers, cluster, rule, job=f"whole-{rule}", transport=path)
            for cluster, path in [(one, "auto"), (two, "grpc")]
        ]
        for rule in ("muon", "adafactor")
    }
    # Adafactor multiplies no matrices, so its bits are also the CPU's.
    on_cpu = whole_tensors.train(new_trainers, shards("cpu"), "adafactor", job="whole-adafactor")
    whole_tensors.assert_same_bits([on_cpu, *results["adafactor"]])
    whole_tensors.assert_same_bits(results["muon"])
    # A GPU multiplies in bfloat16.
    whole_tensors.assert_right("muon", results["muon"][0], 0.02)


def test_a_shard_without_cublas_refuses_only_muon(own_shards, new_trainers):
    cluster = own_shards("cuda:0", env={"STEPWELL_CUBLAS_LIBRARY": "/absent/libcublas.so"})
    with pytest.raises(c_api.Error, match="muon multiplies matrices, but cuBLAS cannot be loaded"):
        whole_tensors.train(new_trainers, cluster, "muon", job="muon")
    whole_tensors.train(new_trainers, cluster, "adafactor", job="adafactor")
