"""Saved work stays saved: through reruns, second writers, deletes, restores and divergence.

Every cluster here has the default settings.
"""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from gpu import c_api
from gpu.reference_state import WEIGHTS, Tensor, assert_same, state_at
from harness import DEADLINE_SECONDS, wait_until
from programs.state import crash, rejoin, succeed
from programs.storages import bucket_is_long


def save_at(trainer, *steps):
    """Train up to each of the steps in turn, and save there."""
    for step in steps:
        trainer.train(step - trainer.step_count())
        trainer.save()


@bucket_is_long
def test_a_rerun_waits_for_the_killed_runs_last_save_and_goes_on_from_it(
    any_storage, example, spawn
):
    env = {"STEPWELL_CHECKPOINT_STORAGE": any_storage.value, "STEPWELL_RESUME": "1"}
    env["STEPWELL_STOP_SECONDS"] = str(DEADLINE_SECONDS)
    first = spawn("stdbuf", "-oL", example, "--steps", "1000000000", env=env)
    while not first.stdout.readline().startswith("step"):
        assert first.poll() is None
    (shard,) = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
    with any_storage.hang(shard) as stuck:
        first.kill()
        stuck()
        rerun = spawn(example, "--steps", "1", env=env)
        assert "waiting for the shards of a program that has ended" in rerun.stderr.readline()
    rerun.wait(DEADLINE_SECONDS)
    assert "step    1 " not in rerun.stdout.read()
    (saved,) = any_storage.listed()
    assert (saved["step"] > 0, saved["writer"].endswith(f"pid {shard}")) == (True, True)
    succeed(any_storage.cli("checkpoint", "verify"))


@bucket_is_long
def test_a_stale_lead_neither_deletes_nor_outranks_the_state_that_got_further(
    any_storage, cluster, new_trainers
):
    stale = cluster(flags=any_storage.flags)
    left_behind = new_trainers(stale)
    save_at(left_behind, 1)
    left_behind.train(1)
    stale.processes[0].send_signal(signal.SIGSTOP)

    successor = cluster(flags=any_storage.flags)
    save_at(new_trainers(successor, resume=True), 5, 6)
    crash(successor)
    stale.processes[0].terminate()
    stale.processes[0].send_signal(signal.SIGCONT)
    assert stale.processes[0].wait(DEADLINE_SECONDS) == 0
    assert re.search(
        r"does not go on from checkpoint 3 .* a resume would take checkpoint 3", stale.logs()
    )
    assert [
        (each["step"], each["latest"], each["ends_branch"]) for each in any_storage.listed()
    ] == [(5, False, False), (6, True, True), (2, False, True)]

    third = cluster(flags=any_storage.flags)
    resumed = new_trainers(third, resume=True)
    assert_same(resumed.consolidate(), state_at(6))
    assert re.search(
        r"checkpoint 3 \(step 6\), which got furthest.* checkpoint 4 \(step 2\)", resumed.log()
    )
    crash(third)


@bucket_is_long
def test_two_clusters_with_one_job_name_keep_both_runs_until_a_user_chooses(
    any_storage, cluster, new_trainers
):
    clusters = [cluster(flags=any_storage.flags) for _ in range(2)]
    further, behind = map(new_trainers, clusters)
    save_at(further, 9)
    save_at(behind, 1, 2)
    behind.train(1)
    assert (
        "which " + any_storage.listed()[0]["writer"] + " saved under the same job name"
        in behind.log()
    )
    for each in clusters:
        crash(each)

    shard = cluster(flags=any_storage.flags)
    with pytest.raises(c_api.Error, match="unrelated runs") as refused:
        new_trainers(shard, resume=True)
    histories = [each["history"] for each in any_storage.listed()]
    assert all(history in refused.value.args[1] for history in histories)
    assert (
        "none of its checkpoints is the latest"
        in shard.cli("export", "--checkpoint", "latest", "--output", "none").stderr
    )
    deleted = succeed(shard.cli("checkpoint", "delete", "--history", histories[-1]))
    assert re.findall(r"Deleted checkpoint (\d)", deleted) == ["2", "3"]
    assert_same(new_trainers(shard, resume=True).consolidate(), state_at(9))
    crash(shard)


def test_a_restore_chooses_between_unrelated_histories(folder, cluster, new_trainers):
    clusters = [cluster(flags=folder.flags) for _ in range(2)]
    for trainer, step in zip(list(map(new_trainers, clusters)), (2, 9), strict=True):
        save_at(trainer, step)
    for each in clusters:
        crash(each)
    chooser = cluster(flags=folder.flags)
    succeed(chooser.cli("checkpoint", "restore", "--job", "default", "--checkpoint", "1"))
    crash(chooser)
    assert new_trainers(cluster(flags=folder.flags), resume=True).step_count() == 2
    assert 9 in folder.steps()


def test_a_job_that_loses_a_shard_goes_back_along_its_own_line(folder, cluster, new_trainers):
    own, other = cluster(2, flags=folder.flags), cluster(flags=folder.flags)
    trainer, rival = new_trainers(own), new_trainers(other)
    save_at(trainer, 2)
    save_at(rival, 9)
    own.processes[1].kill()
    own.start_shard(1)
    rejoin(trainer)
    trainer.train(1)
    assert_same(trainer.consolidate(), state_at(3))


@bucket_is_long
def test_a_deleted_jobs_last_steps_stay_until_a_user_removes_them(
    any_storage, cluster, new_trainers
):
    shard = cluster(flags=any_storage.flags)
    finished = new_trainers(shard)
    finished.train(7)
    finished.close()
    succeed(shard.cli("delete"))
    save_at(new_trainers(shard), 1, 2, 3)
    crash(shard)
    assert [(each["step"], each["retired"]) for each in any_storage.listed()] == [
        (7, True),
        (2, False),
        (3, False),
    ]
    assert succeed(any_storage.cli("checkpoint", "delete", "--checkpoint", "1")).startswith(
        "Deleted checkpoint 1 "
    )
    assert any_storage.steps() == [2, 3]


@bucket_is_long
def test_a_restore_survives_a_crash_and_spares_the_branch_that_it_left(
    any_storage, cluster, new_trainers
):
    first = cluster(flags=any_storage.flags)
    save_at(new_trainers(first), 1, 9)
    succeed(first.cli("checkpoint", "restore", "--checkpoint", "1"))
    crash(first)

    second = cluster(flags=any_storage.flags)
    resumed = new_trainers(second, resume=True)
    assert resumed.step_count() == 1
    assert "on the branch that a restore chose" in resumed.log()
    save_at(resumed, 2, 3)
    crash(second)
    assert any_storage.steps() == [9, 2, 3]


def test_a_trainers_load_branches_only_if_it_leaves_saved_work_behind(
    folder, cluster, new_trainers
):
    trainer = new_trainers(cluster(flags=folder.flags))
    for step in (1, 2, 3):
        save_at(trainer, step)
        trainer.restore(state_at(step))
    assert folder.steps() == [2, 3]
    trainer.restore(state_at(1))
    save_at(trainer, 2, 4, 5)
    assert folder.steps() == [2, 3, 4, 5]


def test_checkpoint_delete_needs_to_be_told_exactly_what(folder, cluster, new_trainers):
    shard = cluster(flags=folder.flags)
    for job in ("a", "b"):
        trainer = new_trainers(shard, job=job.encode())
        save_at(trainer, 1)
        trainer.close()
    refusals = {
        (): "say what to delete",
        ("--checkpoint", "latest"): "say what to delete",
        ("--checkpoint", "1"): "choose one with --job",
        ("--checkpoint", "2", "--job", "a"): "has no checkpoint 2",
        ("--history", "0123"): "no such checkpoint",
    }
    for flags, words in refusals.items():
        result = shard.cli("checkpoint", "delete", *flags)
        assert (result.returncode > 0, words in result.stderr) == (True, True), result.stderr
    succeed(shard.cli("checkpoint", "delete", "--checkpoint", "1", "--job", "a"))
    assert [each["job"] for each in folder.listed()] == ["b"]
    shard.stop()
    assert [each["job"] for each in folder.listed()] == ["a", "b"], (
        "a job that the shards still hold is saved again"
    )


def step_with_gradient(rank, value):
    rank.backward()
    rank.gradients["w"][:] = value
    rank.trainer.step(rank.arrays())


def set_option(rank, name, value):
    rank.trainer.set_option(name, value)


@bucket_is_long
def test_saves_of_a_run_that_has_diverged_displace_no_good_checkpoint(
    any_storage, cluster, new_trainers
):
    shard = cluster(flags=any_storage.flags)
    trainer = new_trainers(shard, [Tensor("w", (100,))])
    save_at(trainer, 1)
    trainer.apply(step_with_gradient, -1e19)
    for _ in range(2):
        trainer.apply(step_with_gradient, np.inf)
        trainer.save()
    trainer.apply(set_option, "lr", 1e30)
    for _ in range(2):
        trainer.apply(step_with_gradient, 1e30)
        trainer.save()
    crash(shard)
    health = [(each["step"], each["skipping"], each["nonfinite"]) for each in any_storage.listed()]
    assert health == [
        (1, False, False),
        (3, True, False),
        (4, True, False),
        (5, False, True),
        (6, False, True),
    ]
    assert succeed(any_storage.cli("checkpoint", "list")).count("NOT FINITE") == 2
    assert succeed(any_storage.cli("checkpoint", "verify")).count("NOT FINITE") == 2
    assert "holds values that are not finite" in trainer.log()


def set_first_weight(rank, name, value):
    rank.weights[name][0] = value


def test_an_infinity_in_a_frozen_tensor_does_not_mark_a_checkpoint_as_not_finite(
    folder, cluster, new_trainers
):
    trainer = new_trainers(cluster(flags=folder.flags), join=False)
    trainer.apply(set_first_weight, "frozen", -np.inf)
    trainer.join()
    save_at(trainer, 1, 2, 3)
    assert [(each["step"], each["nonfinite"]) for each in folder.listed()] == [
        (2, False),
        (3, False),
    ]


def test_a_step_whose_sum_would_overflow_is_skipped(cluster, new_trainers):
    trainers = new_trainers(cluster(), [Tensor("w", (100,))], trainers=2)
    before = trainers.consolidate(moments=())
    trainers.apply_to_all(step_with_gradient, 3e38)
    after = trainers.consolidate(moments=())
    assert (after.step, after.arrays["w", WEIGHTS].tobytes()) == (
        1,
        before.arrays["w", WEIGHTS].tobytes(),
    )


@pytest.mark.parametrize("transport", [b"auto", b"grpc"])
@pytest.mark.parametrize(("dtype", "on_the_wire"), [("float16", 0), ("float32", 3)])
def test_a_weight_too_large_for_float16_is_an_error_that_names_it(
    cluster, new_trainers, transport, dtype, on_the_wire
):
    model = [Tensor("fine", (3000,), dtype), Tensor("w", (3000,), dtype)]
    trainer = new_trainers(
        shards := cluster(2), model, transport=transport, weight_dtype=on_the_wire
    )
    trainer.apply(set_option, "lr", 1)
    trainer.apply(step_with_gradient, -60000)
    with pytest.raises(c_api.Error, match="a weight of 'w' has grown past 65,504"):
        trainer.apply(step_with_gradient, 0)
    trainer.close()
    resumed = new_trainers(
        shards, model, transport=transport, weight_dtype=on_the_wire, resume=True
    )
    with pytest.raises(c_api.Error, match="a weight of 'w' has grown"):
        resumed.apply(step_with_gradient, np.inf)


@bucket_is_long
def test_by_default_a_resume_falls_back_from_a_damaged_checkpoint(
    any_storage, cluster, new_trainers
):
    first = cluster(flags=any_storage.flags)
    save_at(new_trainers(first), 1, 2)
    crash(first)
    any_storage.flip_a_bit(any_storage.listed()[-1])
    second = cluster(flags=any_storage.flags)
    resumed = new_trainers(second, resume=True)
    assert_same(resumed.consolidate(), state_at(1))
    assert "goes on from checkpoint 1 (step 1), as a later one is damaged" in resumed.log()
    crash(second)


@bucket_is_long
def test_a_checkpoint_that_has_lost_its_manifest_is_reported_and_kept(
    any_storage, cluster, new_trainers, request
):
    first = cluster(flags=any_storage.flags)
    save_at(new_trainers(first), 1, 2)
    crash(first)
    manifest = any_storage.listed()[-1]["location"] + "/manifest.json"
    if manifest.startswith("s3://"):
        request.getfixturevalue("s3").rclone("deletefile", manifest.replace("s3://", ":s3:"))
    else:
        Path(manifest).unlink()
    verified = any_storage.cli("checkpoint", "verify")
    assert (verified.returncode, f"{manifest} is missing" in verified.stdout) == (1, True)

    second = cluster(flags=any_storage.flags)
    resumed = new_trainers(second, resume=True)
    assert "goes on from checkpoint 1 (step 1), as a later one is damaged" in resumed.log()
    save_at(resumed, 3)
    crash(second)
    listed = [(each["id"], bool(each["damage"])) for each in any_storage.listed()]
    assert listed == [(1, False), (2, True), (3, False)]
    succeed(any_storage.cli("checkpoint", "delete", "--checkpoint", "2"))
    assert any_storage.steps() == [1, 3]


def test_a_job_is_saved_when_its_last_trainer_leaves(any_storage, cluster, new_trainers):
    shards = cluster(2, flags=any_storage.flags)
    assert "jobs are saved every 600 s" in shards.logs()
    trainers = new_trainers(shards, trainers=2)
    trainers.train(3)
    trainers.close()
    wait_until(lambda: shards.job()["checkpoint"])
    shards.processes[1].kill()
    shards.start_shard(1)
    assert_same(new_trainers(shards, resume=True).consolidate(), state_at(3))
    crash(shards)


def test_with_no_period_a_job_is_saved_only_when_it_must_be(folder, cluster, new_trainers):
    shard = cluster(flags=[*folder.flags, "--checkpoint-every-seconds", "0"])
    trainer = new_trainers(shard)
    trainer.train(1)
    trainer.close()
    succeed(shard.cli("delete"))
    assert folder.steps() == []


def test_an_elastic_run_on_a_shared_cluster_must_name_its_job_or_ask_to_resume(
    cluster, new_trainers
):
    shard = cluster()
    first = new_trainers(shard, min_trainers=1, resume=True)
    first.train(1)
    first.close()
    with pytest.raises(c_api.Error, match=r"could take over another's.*STEPWELL_JOB.*resume"):
        new_trainers(shard, min_trainers=1)
    new_trainers(shard, min_trainers=1, job=b"second").train(1)
    assert shard.job()["step"] == 1


def test_an_elastic_run_needs_no_name_on_shards_of_its_own(cluster, new_trainers):
    new_trainers(cluster(flags=["--owner-pid", str(os.getpid())]), min_trainers=1).train(1)


@pytest.mark.parametrize("batches", [3, 0])
def test_progress_comes_back_as_it_was_set_or_not_at_all(folder, cluster, new_trainers, batches):
    first = cluster(flags=folder.flags)
    trainer = new_trainers(first)
    trainer.train(3)
    if batches:
        trainer.set_progress(batches=batches)
    trainer.save()
    crash(first)
    assert new_trainers(cluster(flags=folder.flags), resume=True).progress()["batches"] == batches
