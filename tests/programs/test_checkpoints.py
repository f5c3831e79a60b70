"""Saving, resuming and restoring, on a folder."""

import re
from pathlib import Path

import pytest
import safetensors.numpy

from gpu import c_api
from gpu.reference_state import assert_same, assert_same_arrays, state_at, weights_at, wide
from harness import CLI, DEADLINE_SECONDS, run, wait_until
from programs.state import checkpoints, crash, keep_all, offline, succeed

pytestmark = pytest.mark.native


def test_a_job_resumes_with_other_numbers_of_trainers_and_shards(
    saving_cluster, new_trainers, storage
):
    model = wide(60_000)
    first = saving_cluster(3)
    trainers = new_trainers(first, model, trainers=4)
    trainers.train(3)
    trainers.save(rank=2)
    crash(first)
    files = list(storage.rglob("*.safetensors"))
    stored = [array for file in files for array in safetensors.numpy.load_file(file).values()]
    whole = sum(array.nbytes for array in state_at(3, model).arrays.values())
    assert (len(files), sum(array.nbytes for array in stored)) == (3, whole)

    for trainer_count, shard_count in [(2, 1), (3, 5)]:
        shards = saving_cluster(shard_count)
        trainers = new_trainers(shards, model, trainers=trainer_count, resume=True)
        assert_same(trainers.consolidate(), state_at(3, model))
        assert_same_arrays(trainers.weights(trainer_count - 1), weights_at(3, model))
        shard_bytes = shards.job()["shard_bytes"]
        assert shard_bytes == [pytest.approx(whole / shard_count, rel=0.1)] * shard_count
        trainers.train(2)
        assert_same(trainers.consolidate(), state_at(5, model))
        crash(shards)


def test_a_resumed_run_of_adamw_equals_an_unbroken_one(saving_cluster, new_trainers):
    first = saving_cluster(2)
    unbroken = new_trainers(first, trainers=2, rule="adamw")
    unbroken.train(5)
    unbroken.save()
    unbroken.train(6)
    expected = unbroken.consolidate()
    crash(first)

    resumed = new_trainers(saving_cluster(3), trainers=2, rule="adamw", resume=True)
    assert resumed.step_count() == 5
    resumed.train(6)
    assert_same(resumed.consolidate(), expected)
    assert_same_arrays(resumed.weights(), unbroken.weights())


def test_a_stored_job_needs_resume_and_a_read_loads_it(saving_cluster, new_trainers, client):
    first = saving_cluster()
    trainers = new_trainers(first)
    trainers.train(2)
    trainers.save()
    crash(first)

    shards = saving_cluster(2)
    with pytest.raises(c_api.Error, match=r"resume.*stepwell delete") as caught:
        new_trainers(shards)
    assert caught.value.args[0] == c_api.EXISTS
    assert shards.job()["phase"] == "PHASE_STORED"
    report = shards.cli("status").stdout
    assert "Job 'default': stored, at step 2" in report
    assert re.search(r"saved +step 2 as checkpoint 1, at 20", report), report
    assert_same(client(shards).consolidate(job="default"), state_at(2))


def test_checkpoints_come_every_so_many_steps_with_progress(cluster, new_trainers, client, storage):
    flags = [*keep_all(storage), "--checkpoint-every-steps", "3"]
    shards = cluster(2, flags=flags)
    trainers = new_trainers(shards, trainers=2)
    progress = {"experiment": "sweep", "trial": "seven", "extra": b"\0\x80 position"}
    for step in (3, 6):
        for batches in range(10 * step - 20, 10 * step + 1, 10):
            trainers.train(1)
            trainers.set_progress(batches=batches, metrics={"loss": 1 / step}, **progress)
        wait_until(lambda step=step: (shards.job()["checkpoint"] or {}).get("step") == step)
    trainers.train(2)
    listed = checkpoints(shards)
    assert [(each["id"], each["step"]) for each in listed] == [(1, 3), (2, 6)]
    assert listed[0]["progress"] == {
        **{"experiment": "sweep", "trial": "seven", "step": 3, "batches": 30, "extra": ""},
        **{"metrics": [{"name": "loss", "value": 1 / 3}], "larger_is_better": False},
    }
    assert_same(client(shards).consolidate(checkpoint=1), state_at(3))
    crash(shards)

    resumed = new_trainers(cluster(flags=flags), trainers=2, resume=True)
    assert resumed.step_count() == 6
    expected = {"step_count": 6, "batches": 60, "metrics": {"loss": 1 / 6}, **progress}
    assert resumed.progress(rank=1) == {**expected, "larger_is_better": False}


@pytest.mark.parametrize("killed", [0, 1])
def test_a_shard_that_cannot_save_as_it_stops_exits_with_1(saving_cluster, new_trainers, killed):
    shards = saving_cluster(2)
    trainers = new_trainers(shards)
    trainers.train(1)
    shards.processes[killed].kill()
    stopped = shards.processes[1 - killed]
    stopped.terminate()
    assert stopped.wait(DEADLINE_SECONDS) == 1
    assert "go back to" in stopped.log()


def test_checkpoints_come_every_so_many_seconds_each_of_one_step(
    cluster, new_trainers, client, storage
):
    shards = cluster(2, flags=[*keep_all(storage), "--checkpoint-every-seconds", "1"])
    trainers = new_trainers(shards)
    trainers.start()
    first, second, *_ = wait_until(lambda: len(listed := checkpoints(shards)) > 1 and listed)
    trainers.stop()
    assert 0 < first["step"] < second["step"]
    for each in (first, second):
        assert_same(client(shards).consolidate(checkpoint=each["id"]), state_at(each["step"]))


def test_the_commands_save_list_verify_and_restore(cluster, new_trainers, storage):
    shards = cluster(2, flags=keep_all(storage))
    assert succeed(shards.cli("checkpoint", "list")) == "No checkpoints.\n"
    assert checkpoints(shards) == []
    trainers = new_trainers(shards)
    for number in (1, 2):
        trainers.train(2)
        trainers.set_progress(batches=7, metrics={"loss\x1b": 0.25, "gone": float("nan")})
        output = succeed(shards.cli("checkpoint", "save"))
        assert output.startswith(f"Saved step {2 * number} of job 'default' as checkpoint {number}")
    listed = checkpoints(shards)
    assert listed == checkpoints(storage)
    assert all(Path(each["location"]).is_dir() for each in listed)
    assert listed[0]["progress"]["metrics"][1] == {"name": "gone", "value": "nan"}
    assert shards.job()["checkpoint"] == listed[1] | {"latest": False, "ends_branch": False}

    table = succeed(shards.cli("checkpoint", "list"))
    origin = rf"{listed[0]['history']} +1  \S+, pid {shards.processes[0].pid}"
    notes = r"latest  batches=7  loss\\x1b=0.25  gone=nan"
    assert re.search(rf"\n +2 +4 +[\d.]+ KiB +20\S+Z  {origin}  {notes}\n", table)
    assert succeed(offline(storage, "checkpoint", "list")) == table
    for flags, ids in [((), "12"), (("--checkpoint", "1"), "1"), (("--checkpoint", "latest"), "2")]:
        verdicts = succeed(shards.cli("checkpoint", "verify", *flags))
        assert re.findall(r"Checkpoint (\d) of job 'default' is whole", verdicts) == list(ids)
        assert succeed(offline(storage, "checkpoint", "verify", *flags)) == verdicts

    for flags, step, number in [(("--checkpoint", "1"), 2, 1), ((), 2, 3)]:
        output = succeed(shards.cli("checkpoint", "restore", *flags))
        assert output == f"Restored job 'default' to step {step}, from checkpoint {number}.\n"
        with pytest.raises(c_api.Error) as caught:
            trainers.train(1)
        assert caught.value.args[0] == c_api.REJOINED
        trainers.train(1)
        assert_same(trainers.consolidate(), state_at(step + 1))

    for command in ("restore", "verify"):
        missing = shards.cli("checkpoint", command, "--checkpoint", "77")
        assert (missing.returncode, "77" in missing.stderr) == (1, True), missing.stderr
    trainers.train(1)
    assert_same(trainers.consolidate(), state_at(4))


def test_a_deleted_jobs_checkpoint_is_retired_but_can_be_restored(
    saving_cluster, new_trainers, client
):
    shards = saving_cluster()
    trainers = new_trainers(shards)
    trainers.train(2)
    trainers.save()
    assert "kept, but retired" in succeed(shards.cli("delete", "--force"))
    assert "retired" in succeed(shards.cli("checkpoint", "list"))
    assert shards.cli("checkpoint", "restore", "--job", "default").returncode == 1
    trainers.close()
    afresh = new_trainers(shards, resume=True)
    assert afresh.step_count() == 0
    succeed(shards.cli("delete", "--force"))

    succeed(shards.cli("checkpoint", "restore", "--job", "default", "--checkpoint", "1"))
    assert_same(client(shards).consolidate(), state_at(2))


def test_a_cluster_with_no_storage_says_what_to_start_it_with(cluster, new_trainers):
    shard = cluster()
    trainers = new_trainers(shard)
    trainers.train(1)
    for command in ("save", "list", "verify", "restore"):
        result = shard.cli("checkpoint", command)
        assert (result.returncode, result.stdout) == (1, "")
        assert "--checkpoint-storage" in result.stderr
    with pytest.raises(c_api.Error, match="--checkpoint-storage"):
        trainers.save()
    trainers.train(1)


def test_local_gives_its_shards_the_storage(example, storage):
    env = {"STEPWELL_CHECKPOINT_STORAGE": str(storage), "STEPWELL_RESUME": "1"}
    script = '"$0" --steps "$2" && "$1" checkpoint save'
    command = [CLI, "local", "--shards", "2", "--", "sh", "-c", script, example, CLI]
    assert "Saved step 3 " in succeed(run(*command, "3", env=env))
    resumed = succeed(run(*command, "5", env=env))
    assert "step    1 " not in resumed
    assert "Saved step 5 " in resumed
