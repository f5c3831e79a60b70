"""The result depends on the members alone, not on shards, transports, threads or instructions."""

import functools
import itertools
from pathlib import Path

import pytest
import torch

from pytorch.recipes import AWKWARD_SHAPES, Recipe, assert_same_bits, rule, tensors, train

CLIPPED = Recipe(steps=3, clips=((40.0, 2.0), (5000.0, 1.0)))
NESTEROV = rule(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1)
AMSGRAD = rule(torch.optim.Adam, lr=0.1, betas=(0.9, 0.5), amsgrad=True, weight_decay=0.1)
IN_BFLOAT16 = functools.partial(tensors, *AWKWARD_SHAPES, dtype=torch.bfloat16)
TRAININGS = {
    "adamw": (Recipe(steps=3), {}),
    "clipped": (CLIPPED, {}),
    "bfloat16 wire": (
        CLIPPED._replace(optimizer=NESTEROV),
        {"gradient_dtype": torch.bfloat16, "weight_dtype": torch.bfloat16},
    ),
    "float16 wire": (
        Recipe(optimizer=AMSGRAD, steps=3),
        {"gradient_dtype": torch.float16, "weight_dtype": torch.float16},
    ),
    "bfloat16 model": (CLIPPED._replace(model=IN_BFLOAT16), {}),
}
SHARED_MEMORY, GRPC, MIXED = ("auto",) * 3, ("grpc",) * 3, ("auto", "grpc", "auto")
# The CPU flag that each needs.
INSTRUCTION_SETS = {"portable": "", "avx2": "avx2", "avx512": "avx512bw"}
AT_HAND = [
    name for name, flag in INSTRUCTION_SETS.items() if flag in Path("/proc/cpuinfo").read_text()
]


def train_each(job, **keywords):
    return {
        name: train(recipe, job=f"{job}-{index}", **wire, **keywords)
        for index, (name, (recipe, wire)) in enumerate(TRAININGS.items())
    }


@pytest.fixture(scope="module")
def baseline():
    """The expected results, which the first run fills in: one shard, over shared memory."""
    return {}


@pytest.fixture
def check(baseline, shared, job, processes):
    """`check(cluster, transports)` runs every training on three ranks, and compares."""
    runs = itertools.count()

    def run(cluster, transports, env=None):
        keywords = {"job": f"{job}-{next(runs)}", "address": cluster.address, "world_size": 3}
        ranks = [
            processes.start(train_each, rank=rank, transport=transport, env=env, **keywords)
            for rank, transport in enumerate(transports)
        ]
        return [rank.result() for rank in ranks]

    def compare(cluster, transports, env=None):
        if not baseline:
            baseline.update(run(shared(1), SHARED_MEMORY)[0])
        for outcomes in run(cluster, transports, env):
            assert_same_bits(outcomes, baseline)

    return compare


@pytest.mark.parametrize("transports", [SHARED_MEMORY, GRPC, MIXED], ids="-".join)
@pytest.mark.parametrize("shards", [1, 2, 5])
def test_any_shard_count_and_transports(shards, transports, shared, check):
    check(shared(shards), transports)


def test_a_slow_transport_on_the_lowest_rank(shared, check):
    check(shared(2), ("grpc", "auto", "auto"))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_thread_count(threads, cluster, check):
    started = cluster(flags=["--device", "cpu", "--threads", str(threads)])
    assert f"{threads} thread" in started.status()["shards"][0]["device"]
    check(started, MIXED)


@pytest.mark.parametrize("instructions", AT_HAND)
def test_any_instruction_set(instructions, cluster, check):
    env = {"STEPWELL_CPU_ISA": instructions}
    started = cluster(2, env=env, flags=["--device", "cpu"])
    assert all(instructions in shard["device"] for shard in started.status()["shards"])
    check(started, SHARED_MEMORY, env)
    check(started, GRPC, env)


@pytest.mark.parametrize(
    ("transport", "taken"), [("auto", "TRANSPORT_SHARED_MEMORY"), ("grpc", "TRANSPORT_GRPC")]
)
def test_each_transport_is_really_taken(transport, taken, shared, job, wrap):
    wrap(tensors((5000,)), transport=transport)
    (paths,) = shared(2).job(job)["trainers"][0]["paths"]
    assert (paths["path"]["transport"], paths["shards"]) == (taken, 2)
