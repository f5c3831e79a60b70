"""A job's data cursor and its run, through the State service, checkpoints and restarts."""

import json

import grpc
import pytest

from gpu.reference_state import state_at, wide
from harness import run
from programs.state import crash, succeed

pytestmark = pytest.mark.native

MODEL = wide(10)
ORDER = {"length": 100, "shuffle": True, "seed": 2**64 - 1}
CURSOR = {"order": ORDER, "data_epoch": 3, "first": 300, "used": [300, 320, 395, 405]}


def restore(state, cursor):
    parts = list(state.split(state_at(1, MODEL), MODEL))
    if cursor:
        parts[0].header.MergeFrom(state.messages.StateHeader(cursor=cursor))
    state.restore(parts)


def header_of(state, **fields):
    first, *_ = state.parts(job="default", **fields)
    return first.header


def test_the_cursor_is_saved_and_restored_with_its_step(saving_cluster, client, storage):
    shards = saving_cluster()
    state = client(shards)
    expected = state.messages.StateHeader(cursor=CURSOR).cursor
    restore(state, CURSOR)
    saved = state.start_save().result().id
    manifest = json.loads(next(storage.glob("default/*/manifest.json")).read_text())
    flat = {**ORDER, "seed": str(ORDER["seed"]), "data_epoch": 3, "first": 300}
    assert manifest["cursor"] == {**flat, "used": CURSOR["used"]}
    crash(shards)

    shards = saving_cluster(2)
    state = client(shards)
    report = succeed(shards.cli("status", "--job", "default"))
    assert "data      epoch 3, with 25 of 100 samples used\n" in report
    assert header_of(state).cursor == expected

    with pytest.raises(grpc.RpcError, match="lists position 299 as used"):
        restore(state, {**CURSOR, "used": [299, 320]})
    assert header_of(state).cursor == expected

    restore(state, None)
    assert not header_of(state).HasField("cursor")
    assert header_of(state, checkpoint=saved).cursor == expected
    succeed(shards.cli("checkpoint", "restore", "--checkpoint", str(saved)))
    assert header_of(state).cursor == expected


def test_only_the_same_run_goes_on_from_a_checkpoint_unasked(saving_cluster, example):
    def train(shards, run_id, steps):
        env = {**shards.caller_env, "STEPWELL_ADDRESS": shards.address, "STEPWELL_RUN_ID": run_id}
        return run(example, "--steps", str(steps), env=env)

    shards = saving_cluster()
    succeed(train(shards, "first", 3))
    succeed(shards.cli("checkpoint", "save"))
    crash(shards)

    shards = saving_cluster()
    # A run that was refused must not get the job when its launcher restarts it.
    for _ in range(2):
        assert "is already at step 3" in train(shards, "second", 5).stderr
    resumed = train(shards, "first", 5)
    succeed(resumed)
    assert "resumes job 'default' at step 3" in resumed.stderr
