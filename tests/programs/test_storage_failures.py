"""A storage that fails, hangs or is full: each failure is retried, bounded and reported."""

import json
import re
import signal
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from gpu import c_api
from gpu.reference_state import WEIGHTS, State, Tensor, assert_same, state_at
from harness import CLI, DEADLINE_SECONDS, SERVER, run, wait_until
from programs.state import crash, memory, rejoin, succeed
from programs.storages import bucket_is_long, stalling

MIB = 2**20
LONG_STOP_FLAGS = ["--stop-seconds", str(DEADLINE_SECONDS)]


def failure_metrics(cluster):
    address = cluster.processes[0].announced("metrics")
    with urllib.request.urlopen(f"http://{address}/metrics", timeout=DEADLINE_SECONDS) as page:
        lines = re.findall(r"(?m)^stepwell_checkpoint_(fail\w+)\S+ (\S+)", page.read().decode())
    return {name: float(value) for name, value in lines}


def train_until_logged(trainer, words):
    wait_until(lambda: trainer.train(1) or words in trainer.log(), every=0.05)


@bucket_is_long
def test_periodic_saves_that_fail_are_reported_everywhere_and_tried_again(
    any_storage, cluster, new_trainers
):
    flags = ["--checkpoint-every-steps", "1000", "--metrics-listen", "127.0.0.1:0"]
    shard = cluster(flags=[*any_storage.flags, *flags])
    trainer = new_trainers(shard, [Tensor("w", (8,))])
    with any_storage.outage():
        trainer.train(1000)
        train_until_logged(trainer, "the checkpoint was not saved: cannot list")
        assert "cannot list" in shard.job()["save_failure"]
        assert re.search(r"UNSAVED +the checkpoint was not saved", shard.cli("status").stdout)
        metrics = failure_metrics(shard)
        assert (metrics["failing"], metrics["failures_total"] > 0) == (1, True)
    train_until_logged(trainer, "saving works again")
    assert (shard.job()["save_failure"], failure_metrics(shard)["failing"]) == ("", 0)
    crash(shard)
    assert 1000 <= any_storage.steps()[0] < 2000


def test_with_no_memory_for_a_snapshot_training_pauses_to_save(
    folder, cluster, new_trainers, client
):
    model = [Tensor("w", (2 * MIB,))]
    shard = cluster(
        flags=[*folder.flags, "--checkpoint-every-steps", "2", "--max-memory-mib", "24"]
    )
    trainer = new_trainers(shard, model)
    train_until_logged(trainer, "training will pause for each checkpoint")
    wait_until(lambda: trainer.train(1) or len(folder.steps()) == 2)
    assert shard.job()["failed_saves"] == 0
    trainer.close()
    saved = folder.listed()[-1]
    assert_same(client(shard).consolidate(checkpoint=saved["id"]), state_at(saved["step"], model))


@pytest.mark.parametrize(
    ("has_own", "words"),
    [(True, "has another checkpoint storage"), (False, "has no --checkpoint-storage")],
)
def test_a_shard_that_does_not_share_the_leads_storage_is_refused_at_start_up(
    folder, cluster, tmp_path, has_own, words
):
    lead = cluster(start=False, flags=[*folder.flags, "--shards", "2"]).start_shard(0)
    flags = ["--shard", "1", "--shards", "2", "--lead", lead.address]
    flags += ["--checkpoint-storage", str(tmp_path / "its own")] * has_own
    result = run(SERVER, "--listen", "127.0.0.1:0", *flags)
    assert (result.returncode, words in result.stderr, words in lead.log()) == (1, True, True)


def test_shards_that_each_marked_the_storage_still_share_it(folder, cluster):
    shards = cluster(2, start=False, flags=folder.flags)
    shards.address = shards.start_shard(0).address
    (folder.path / ".storage-0000000000000001").write_text("\n")
    shards.start_shard(1)
    wait_until(lambda: "2 of 2 are up" in shards.logs())


@bucket_is_long
def test_a_last_save_that_fails_is_a_failure_of_the_program(any_storage, example, spawn):
    env = {"STEPWELL_CHECKPOINT_STORAGE": any_storage.value, "STEPWELL_STOP_SECONDS": "0.3"}
    env["STEPWELL_CHECKPOINT_EVERY_SECONDS"] = "0"
    script = '"$0" --steps 3 >/dev/null && echo trained && read -r _'
    local = spawn(CLI, "local", "--shards", "2", "--", "sh", "-c", script, example, env=env)
    assert local.stdout.readline() == "trained\n"
    with any_storage.outage():
        errors = local.communicate("\n", DEADLINE_SECONDS)[1]
    assert local.returncode == 1
    assert re.search(r"(?s)was not saved: cannot list.*stepwell: the last save failed", errors)


def test_a_c_program_learns_that_its_private_shard_could_not_save(folder, example):
    folder.path.mkdir()
    (folder.path / "default").mkdir()
    (folder.path / "default" / f"retired-{2**53}").touch()
    env = {"STEPWELL_CHECKPOINT_STORAGE": folder.value, "STEPWELL_STOP_SECONDS": "0"}
    result = run("env", "--ignore-signal=CHLD", example, "--steps", "3", env=env)
    assert result.returncode == 1
    assert re.search("error: the last save failed.*has run out of ids", result.stderr)


@bucket_is_long
def test_a_stopping_shard_keeps_trying_through_an_outage(any_storage, cluster, new_trainers):
    shards = cluster(2, flags=[*any_storage.flags, *LONG_STOP_FLAGS])
    trainer = new_trainers(shards)
    trainer.train(3)
    with any_storage.outage():
        shards.processes[1].terminate()
        wait_until(lambda: shards.logs().count("was not saved") >= 4)
    assert shards.processes[1].wait(DEADLINE_SECONDS) == 0
    shards.start_shard(1)
    trainer.train(1)
    assert_same(trainer.consolidate(), state_at(4))
    crash(shards)


def test_a_stopping_shard_waits_for_another_that_is_frozen(folder, cluster, new_trainers):
    shards = cluster(2, flags=[*folder.flags, *LONG_STOP_FLAGS])
    new_trainers(shards).train(3)
    shards.processes[1].send_signal(signal.SIGSTOP)
    shards.processes[0].terminate()
    wait_until(lambda: "waiting for shard 1" in shards.job()["activity"])
    shards.processes[1].send_signal(signal.SIGCONT)
    assert (shards.processes[0].wait(DEADLINE_SECONDS), folder.steps()) == (0, [3])


def test_sighup_saves_unless_it_is_ignored(folder, cluster, new_trainers):
    shard = cluster(flags=folder.flags, wrapper=["env", "--ignore-signal=HUP"])
    trainer = new_trainers(shard)
    shard.processes[0].send_signal(signal.SIGHUP)
    trainer.train(100)
    crash(shard)

    shard = cluster(flags=folder.flags, wrapper=["env", "--default-signal=HUP"])
    new_trainers(shard).train(3)
    shard.processes[0].send_signal(signal.SIGHUP)
    assert (shard.processes[0].wait(DEADLINE_SECONDS), folder.steps()) == (0, [3])


def saved_and_killed(storage, cluster, new_trainers):
    """Return a cluster whose shard 1 was killed just after a save, and its trainer."""
    shards = cluster(2, flags=storage.flags)
    trainer = new_trainers(shards)
    trainer.train(2)
    trainer.save()
    shards.processes[1].kill()
    return shards, trainer


def test_an_object_that_cannot_be_asked_about_just_now_is_not_damaged(
    bucket, cluster, new_trainers
):
    shards, trainer = saved_and_killed(bucket, cluster, new_trainers)
    # Only the first refusal is a 500, since rclone would retry those for half a minute.
    statuses = iter([500])

    def refusal(request):
        if request.command == "HEAD" and "shard-1" in request.path:
            return next(statuses, 400)
        return None

    with bucket.refusing(refusal):
        shards.start_shard(1)
        wait_until(lambda: "could not be loaded" in shards.logs())
    rejoin(trainer)
    trainer.train(1)
    assert_same(trainer.consolidate(), state_at(3))
    assert "damaged" not in shards.logs()
    crash(shards)


def test_a_job_waits_for_a_folder_that_is_not_mounted(folder, cluster, new_trainers):
    shards, trainer = saved_and_killed(folder, cluster, new_trainers)
    away = (folder.path / "default").rename(folder.path / "away")
    shards.start_shard(1)
    wait_until(lambda: "mount the storage again" in shards.logs())
    away.rename(folder.path / "default")
    rejoin(trainer)
    trainer.train(1)
    assert_same(trainer.consolidate(), state_at(3))


def test_a_resume_does_not_start_afresh_on_a_folder_that_is_not_mounted(
    folder, cluster, new_trainers
):
    first = cluster(flags=folder.flags)
    trainer = new_trainers(first)
    trainer.train(2)
    trainer.save()
    second = cluster(flags=folder.flags)
    away = folder.path.rename(folder.path.with_name("away"))
    resumed = new_trainers(second, resume=True, join=False)
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(resumed.join)
        wait_until(lambda: "mount it again" in second.logs())
        away.rename(folder.path)
        assert joining.result() == 2

    folder.path.rename(away)
    trainer.save()
    assert "has none of the job's earlier checkpoints" in first.logs()


def test_a_job_whose_last_steps_cannot_be_saved_is_not_deleted(folder, cluster, new_trainers):
    shard = cluster(flags=folder.flags)
    trainer = new_trainers(shard)
    trainer.train(7)
    with folder.outage():
        trainer.close()
        refused = shard.cli("delete")
    assert (refused.returncode, "would lose its last steps" in refused.stderr) == (1, True)
    succeed(shard.cli("delete"))
    assert folder.steps() == [7]


def test_a_job_is_saved_again_once_its_lead_finds_its_checkpoint_damaged(
    folder, cluster, new_trainers
):
    shard = cluster(flags=folder.flags)
    trainer = new_trainers(shard)
    trainer.train(2)
    succeed(shard.cli("checkpoint", "save"))
    (path,) = Path(folder.flags[-1]).glob("*/*/shard-0.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert shard.cli("checkpoint", "verify").returncode == 1
    wait_until(lambda: folder.steps() == [2, 2])
    succeed(shard.cli("checkpoint", "verify", "--checkpoint", "latest"))


def test_a_save_succeeds_though_retention_hangs(folder, cluster, new_trainers, tmp_path):
    shard = cluster(flags=[*folder.flags, "--storage-timeout", "2"])
    trainer = new_trainers(shard)
    for _ in range(2):
        trainer.save()
    oldest = Path(folder.listed()[0]["location"]) / "manifest.json"
    with stalling(shard.processes[0].pid, "unlink", oldest, tmp_path / "strace.log"):
        assert trainer.save() == 3
    assert "retention failed: the storage has not answered" in shard.logs()


def test_a_job_that_failed_on_damage_recovers_once_a_good_copy_is_back(
    folder, cluster, new_trainers
):
    shards, trainer = saved_and_killed(folder, cluster, new_trainers)
    trainer.close()
    (saved,) = folder.listed()
    folder.flip_a_bit(saved)
    shards.start_shard(1)
    wait_until(lambda: shards.job()["phase"] == "PHASE_FAILED")
    with pytest.raises(c_api.Error, match="lost its state"):
        new_trainers(shards, resume=True)
    folder.flip_a_bit(saved)
    assert_same(new_trainers(shards, resume=True).consolidate(), state_at(2))


def test_a_request_that_hangs_meets_its_deadline_and_is_made_again(
    any_storage, cluster, new_trainers
):
    shard = cluster(flags=[*any_storage.flags, "--storage-timeout", "2"])
    trainer = new_trainers(shard)
    trainer.train(1)
    with ThreadPoolExecutor() as threads:
        with any_storage.hang(shard.processes[0].pid):
            saving = threads.submit(shard.cli, "checkpoint", "save")
            wait_until(
                lambda: re.search(
                    r"has not answered for 2 s, when asked to list \S.*/default;", shard.logs()
                )
            )
        assert succeed(saving.result()).startswith("Saved step 1 ")
    crash(shard)


def test_a_listing_that_fails_while_trainers_join_is_logged_and_backed_off(
    any_storage, cluster, new_trainers
):
    shard = cluster(flags=[*any_storage.flags, "--log-json"])
    trainers = new_trainers(shard, trainers=3, join=False)

    def failures():
        """Return the times of the logged failures, once there are four."""
        lines = [
            json.loads(line)
            for line in shard.logs().splitlines()
            if "could not be looked for: cannot list" in line
        ]
        return len(lines) >= 4 and [datetime.fromisoformat(line["time"]) for line in lines]

    with ThreadPoolExecutor() as threads:
        with any_storage.outage():
            joining = threads.submit(trainers.join)
            times = wait_until(failures)
        assert joining.result() == 0
    assert (times[3] - times[2]).total_seconds() >= 0.99
    crash(shard)


def weights_only(model):
    return State(1, {}, {(each.name, WEIGHTS): np.ones(each.elements, "float32") for each in model})


@pytest.mark.long
def test_many_listings_of_a_job_of_many_tensors_stay_within_the_cap(folder, cluster, client):
    shard = cluster(flags=[*folder.flags, "--max-memory-mib", "256"])
    state = client(shard)
    model = [Tensor(f"layers.{index}.weight", (1,)) for index in range(60_000)]
    state.restore(state.split(weights_only(model), model))
    state.start_save().result()
    request = state.messages.CheckpointsRequest()
    calls = [state.stub.ListCheckpoints, state.stub.VerifyCheckpoints] * 6
    answers = [call(request, timeout=DEADLINE_SECONDS) for call in calls]
    assert [[each.damage for each in answer] for answer in answers] == [[""]] * 12
    assert memory(shard.processes[0].pid) < 256 * MIB


def peak_memory_until_exit(process):
    """Poll the process's peak memory until it exits.

    `wait4` would also count the memory that the process shared with pytest before its exec.
    """
    status, peaks = Path(f"/proc/{process.pid}/status"), []

    def has_exited():
        found = re.findall(r"VmHWM:\s+(\d+)", status.read_text())
        peaks.extend(1024 * int(each) for each in found)
        return not found

    wait_until(has_exited, every=0.001)
    return max(peaks)


def test_a_stop_with_many_jobs_stays_within_the_cap(folder, cluster, client, tmp_path):
    shard = cluster(flags=[*folder.flags, "--max-memory-mib", "400"])
    state, model = client(shard), [Tensor("w", (MIB,))]
    for job in range(80):
        state.restore(state.split(weights_only(model), model, str(job)))
    lead = shard.processes[0]
    before = memory(lead.pid, "VmRSS")
    lead.terminate()
    peak = peak_memory_until_exit(lead)
    assert (lead.wait(DEADLINE_SECONDS), len(folder.listed())) == (0, 80)
    assert peak - before < (400 - 80 * 4) * MIB


def test_a_shard_starts_on_a_full_disk_and_serves_what_is_stored(
    folder, cluster, new_trainers, unshare, tmp_path
):
    first = cluster(flags=folder.flags)
    trainer = new_trainers(first)
    trainer.train(2)
    trainer.save()
    crash(first)
    full = tmp_path / "full"
    full.mkdir()
    script = """mount -t tmpfs -o size=1m tmpfs "$1" && cp -a "$0/." "$1" &&
        ! cat /dev/zero >"$1/filler" && shift && exec "$@"
    """
    shards = cluster(start=False, flags=["--checkpoint-storage", str(full)])
    shards.address = shards.start_shard(
        0, wrapper=[*unshare, "sh", "-c", script, folder.value, str(full)]
    ).address
    assert re.search("cannot save checkpoints for now: .*No space left", shards.logs())
    assert_same(new_trainers(shards, resume=True).consolidate(), state_at(2))
    assert "No space left" in shards.status()["problems"][0]["message"]
    crash(shards)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "a.yaml",
            "checkpoint_storage:\n  type: directory\n  container_path: /a\nsave_trial_latest: 5\n",
            "'save_trial_latest' is beside 'checkpoint_storage'.*indent it",
        ),
        (
            "a.json",
            '{"checkpoint_storage": {"type": "gcs", "bucket": "b"}, "prefix": "p"}',
            "'prefix' is beside",
        ),
        (
            "a.yaml",
            "type: shared_fs\nhost_path: /a/${USER}/b\n",
            r"'host_path' has \${USER}, but variables are not expanded",
        ),
        ("a.yaml", "type: directory\ncontainer_path: /a/$USER\n", r"'container_path' has \$USER"),
        (
            "storage.yaml.txt",
            "type: directory\ncontainer_path: /a\n",
            "a file of keys must end in .yaml",
        ),
    ],
)
def test_a_mistake_in_a_file_of_keys_is_named(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    result = run(CLI, "checkpoint", "list", "--checkpoint-storage", tmp_path / name)
    assert (result.returncode, bool(re.search(words, result.stderr))) == (1, True), result.stderr


def test_a_shared_file_system_may_give_its_path_in_a_container(cluster, new_trainers, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text(
        f"type: shared_fs\nhost_path: {tmp_path}\ncontainer_path: /determined_shared_fs\n"
    )
    new_trainers(cluster(flags=["--checkpoint-storage", str(keys)])).save()
    assert (tmp_path / "default").is_dir()


def test_a_small_job_steps_on_while_a_large_one_gets_its_moments(cluster, new_trainers):
    """The shard's memory, read after each small step, shows how far the large step has got."""
    shard, moment_bytes = cluster(), 256 * MIB
    small = new_trainers(shard, [Tensor("w", (8,))], job=b"small")
    large = new_trainers(shard, [Tensor("w", (moment_bytes // 4,))], rule="adamw", job=b"large")
    small.train(1)
    pid, sizes = shard.processes[0].pid, []
    before = memory(pid, "RssAnon")
    stepping = threading.Thread(target=large.train, args=(1,))
    stepping.start()
    while stepping.is_alive():
        small.train(1)
        sizes.append((memory(pid, "RssAnon") - before) / (2 * moment_bytes))
    assert len({size for size in sizes if 0.05 < size < 0.95}) > 2
