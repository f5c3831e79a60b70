"""What the first release stored opens, and stays.

stored/ was written by version 0.1.0, with two shards and two trainers of MODEL: never write it
again. tests/pytorch/stored has that version's checkpoints of local SGD.
"""

import shutil
from pathlib import Path

import pytest

from gpu.reference_state import Tensor, assert_same, assert_same_arrays, state_at, weights_at
from gpu.work import BUFFER
from programs.state import checkpoints, crash, offline, succeed

pytestmark = pytest.mark.native

MODEL = (
    Tensor("weight", (3, 400)),
    Tensor("half", (5,), "float16"),
    Tensor("count", (), "int64", BUFFER),
)


@pytest.fixture(autouse=True)
def stored(storage):
    shutil.copytree(Path(__file__).with_name("stored"), storage)


def ids_and_versions(storage, job):
    return [(each["id"], each["version"]) for each in checkpoints(storage) if each["job"] == job]


@pytest.mark.parametrize(
    ("job", "step"), [("periodic", 4), ("stopped", 5), ("retired", 3), ("restored", 2)]
)
def test_a_job_goes_on_with_the_same_bits(saving_cluster, new_trainers, storage, job, step):
    shards = saving_cluster(3)
    if job == "retired":
        assert shards.cli("checkpoint", "restore", "--job", job).returncode == 1
        succeed(shards.cli("checkpoint", "restore", "--job", job, "--checkpoint", "1"))
    trainers = new_trainers(shards, MODEL, trainers=2, job=job.encode(), resume=True)
    assert_same(trainers.consolidate(), state_at(step, MODEL))
    assert_same_arrays(trainers.weights(1), weights_at(step, MODEL))
    trainers.train(2)
    trainers.save()
    crash(shards)

    succeed(offline(storage, "checkpoint", "verify"))
    again = new_trainers(saving_cluster(), MODEL, job=job.encode(), resume=True)
    assert_same(again.consolidate(), state_at(step + 2, MODEL))


def test_retention_deletes_only_the_one_that_the_job_went_on_from(
    saving_cluster, new_trainers, storage
):
    shards = saving_cluster()
    before = {job: ids_and_versions(storage, job) for job in ("restored", "retired")}
    assert before == {"restored": [(1, 1), (2, 1), (3, 1)], "retired": [(1, 1)]}
    for job in before:
        trainer = new_trainers(shards, MODEL, job=job.encode(), resume=True)
        for _ in range(3):
            trainer.train(1)
            trainer.save()
    assert ids_and_versions(storage, "restored") == [(1, 1), (2, 1), (5, 2), (6, 2)]
    assert ids_and_versions(storage, "retired") == [(1, 1), (3, 2), (4, 2)]
    assert [
        each["id"] for each in checkpoints(storage) if each["job"] == "restored" and each["latest"]
    ] == [6]
