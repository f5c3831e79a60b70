"""Checkpoints on slow, full, read-only or damaged storage, and shards killed in mid-save."""

import contextlib
import re
import resource
import shutil
import signal

import pytest

from gpu import c_api
from gpu.reference_state import assert_same, state_at
from harness import CLI, DEADLINE_SECONDS, require, run, wait_until
from programs.state import assert_exported, checkpoints, crash, keep_all, offline, succeed
from programs.storages import stalling

pytestmark = pytest.mark.native


def file_of(storage, checkpoint, name):
    """Return the path of a checkpoint's file, if the first checkpoint's writer saves it."""
    writer = min((storage / "default").iterdir()).name.partition("-")[2]
    return storage / "default" / f"{checkpoint:08}-{writer}" / name


@pytest.fixture
def stall(tmp_path):
    return lambda server, call, path: stalling(server.pid, call, path, tmp_path / "strace.log")


@pytest.fixture
def start_cli(spawn):
    return lambda cluster, *arguments: spawn(CLI, *arguments, "--address", cluster.address)


def test_a_slow_save_is_of_one_step_and_shows_progress_while_training_goes_on(
    saving_cluster, new_trainers, client, stall, start_cli, storage
):
    shards = saving_cluster(2)
    trainers = new_trainers(shards, trainers=2)
    trainers.train(9)
    trainers.save()
    trainers.train(1)
    slow = file_of(storage, 2, "shard-1.safetensors.partial")
    with stall(shards.processes[1], "open", slow) as stuck:
        saving = start_cli(shards, "checkpoint", "save", "--timeout", "1.5")
        stuck()
        trainers.train(5)
        assert re.search(r"\n  busy +sav", shards.cli("status").stdout)
        assert re.fullmatch(r"\[\d+ s\] job 'default': sav.*\n", saving.stderr.readline())
        assert (saving.poll(), len(checkpoints(shards))) == (None, 1)
    assert saving.stdout.read().startswith("Saved step 10 ")
    assert_same(client(shards).consolidate(checkpoint=2), state_at(10))
    assert_same(trainers.consolidate(), state_at(15))


def test_a_save_gives_up_on_a_lead_that_falls_silent(
    saving_cluster, new_trainers, stall, start_cli, storage
):
    shards = saving_cluster(2)
    new_trainers(shards).save()
    slow = file_of(storage, 2, "shard-1.safetensors.partial")
    with stall(shards.processes[1], "open", slow) as stuck:
        saving = start_cli(shards, "checkpoint", "save", "--timeout", "1")
        stuck()
        shards.processes[0].send_signal(signal.SIGSTOP)
        assert saving.wait(DEADLINE_SECONDS) == 1
        shards.processes[0].send_signal(signal.SIGCONT)
    assert f"{shards.address} did not answer within 1 seconds" in saving.stderr.read()


@pytest.mark.parametrize(
    ("shard", "call", "checkpoint", "name", "resumed_step"),
    [
        (0, "rename", 3, "begun-at-step-4.partial", 2),
        (1, "open", 3, "shard-1.safetensors.partial", 2),
        (1, "write", 3, "shard-1.safetensors.partial", 2),
        (0, "rename", 3, "shard-0.safetensors.partial", 2),
        (0, "rename", 3, "tensors.jsonl.partial", 2),
        (0, "write", 3, "manifest.json.partial", 2),
        (0, "rename", 3, "manifest.json.partial", 2),
        (0, "rename", 3, "finished.partial", 4),
        (0, "unlink", 1, "finished", 4),
        (0, "unlink", 1, "manifest.json", 4),
        (0, "unlink", 1, "shard-1.safetensors", 4),
    ],
)
def test_a_kill_at_each_phase_of_a_save_leaves_a_whole_checkpoint(
    saving_cluster,
    new_trainers,
    stall,
    start_cli,
    storage,
    shard,
    call,
    checkpoint,
    name,
    resumed_step,
):
    shards = saving_cluster(2)
    trainer = new_trainers(shards)
    for _ in range(2):
        trainer.train(1)
        trainer.save()
    trainer.train(2)
    victim = shards.processes[shard]
    with stall(victim, call, file_of(storage, checkpoint, name)) as stuck:
        saving = start_cli(shards, "checkpoint", "save")
        stuck()
        victim.send_signal(signal.SIGKILL)
    assert saving.wait(DEADLINE_SECONDS) == 1
    assert ("shard 1" if shard else shards.address) in saving.stderr.read()
    crash(shards)

    succeed(offline(storage, "checkpoint", "verify"))
    resumed = new_trainers(saving_cluster(), resume=True)
    assert_same(resumed.consolidate(), state_at(resumed_step))
    resumed.train(2)
    resumed.save()
    assert [each["step"] for each in checkpoints(storage)] == [resumed_step, resumed_step + 2]
    assert len(list((storage / "default").iterdir())) == 2


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    """Flip a bit: among the weights of a shard's file, or in the last byte of a small file."""
    data = bytearray(path.read_bytes())
    if len(data) > 9000:
        header_bytes = 8 + int.from_bytes(data[:8], "little")
        data[header_bytes + 1000] ^= 1
    else:
        data[-1] ^= 1
    path.write_bytes(data)


def alter_step(path):
    text, count = re.subn(r'("step": ?)4\b', r"\g<1>5", path.read_text(), count=1)
    assert count == 1
    path.write_text(text)


def take_from_older(path):
    shutil.copy(file_of(path.parents[2], 1, path.name), path)


def remove(path):
    path.unlink()


@pytest.fixture
def two_checkpoints(cluster, new_trainers, storage):
    """A cluster at step 5, with checkpoints of steps 2 and 4, and its trainer."""
    shards = cluster(2, flags=keep_all(storage))
    trainer = new_trainers(shards)
    for _ in range(2):
        trainer.train(2)
        trainer.set_progress(extra=b"position")
        trainer.save()
    trainer.train(1)
    return shards, trainer


DAMAGE = [
    (truncate, "shard-1.safetensors"),
    (alter, "shard-0.safetensors"),
    (take_from_older, "shard-1.safetensors"),
    (remove, "shard-0.safetensors"),
    (truncate, "manifest.json"),
    (remove, "manifest.json"),
    (alter_step, "manifest.json"),
    (alter, "extra.bin"),
    (alter, "tensors.jsonl"),
]


def test_a_damaged_file_is_named_and_never_used(
    two_checkpoints, saving_cluster, new_trainers, storage
):
    shards, trainer = two_checkpoints
    output = storage.with_name("out") / "model"
    output.parent.mkdir()
    for damage, name in DAMAGE:
        path = file_of(storage, 2, name)
        sound = path.read_bytes()
        damage(path)
        export = ["export", "--output", str(output), "--checkpoint", "2"]
        failures = [
            *(shards.cli("checkpoint", "verify"), offline(storage, "checkpoint", "verify")),
            *(shards.cli(*export), offline(storage, *export)),
            shards.cli("checkpoint", "restore", "--checkpoint", "2"),
        ]
        for result in failures:
            said = result.stdout + result.stderr
            assert (result.returncode, str(path) in said) == (1, True), (result.args, said)
        assert "Checkpoint 1 of job 'default' is whole" in failures[0].stdout
        assert list(output.parent.iterdir()) == []
        assert_same(trainer.consolidate(), state_at(5))

        other = saving_cluster()
        assert_same(new_trainers(other, resume=True).consolidate(), state_at(2))
        assert str(path) in other.logs()
        assert any(str(path) in each["message"] for each in other.status()["problems"])
        crash(other)
        path.write_bytes(sound)
    trainer.train(1)


def test_with_no_whole_checkpoint_a_resume_fails_and_starts_nothing(
    two_checkpoints, saving_cluster, new_trainers, storage
):
    crash(two_checkpoints[0])
    paths = [file_of(storage, n, f"shard-{shard}.safetensors") for n in (1, 2) for shard in (0, 1)]
    for path in paths:
        alter(path)
    verified = offline(storage, "checkpoint", "verify").stdout
    assert re.findall(r"shard-\d\.safetensors", verified) == [path.name for path in paths]
    with pytest.raises(c_api.Error, match=r"shard-\d\.safetensors") as caught:
        new_trainers(saving_cluster(), resume=True)
    assert caught.value.args[0] == c_api.DATA_LOSS


def nsenter_command(server):
    """Return the prefix that runs a command in the server's own mount namespace."""
    flags = ["--user", "--mount", "--preserve-credentials"]
    return [require("nsenter"), f"--target={server.pid}", *flags]


def test_one_shards_full_or_read_only_disk_is_named_and_costs_only_that_save(
    saving_cluster, new_trainers, storage, unshare
):
    shards = saving_cluster(2, wrapper=unshare)
    pid, folder = shards.processes[1].pid, storage / "default"
    enter = nsenter_command(shards.processes[1])

    @contextlib.contextmanager
    def mounted(*arguments):
        succeed(run(*enter, "mount", *arguments, folder))
        yield
        succeed(run(*enter, "umount", "--lazy", folder))

    @contextlib.contextmanager
    def limited(size):
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    trainer = new_trainers(shards)
    trainer.train(1)
    trainer.save()
    faults = {
        "No space left on device": mounted("-t", "tmpfs", "-o", "size=8k", "tmpfs"),
        "Read-only file system": mounted("--bind", "-o", "ro", folder),
        "File too large": limited(20_000),
    }
    for cause, fault in faults.items():
        trainer.train(1)
        expected_error = rf"shard 1\b.*{re.escape(str(folder))}.*{cause}"
        with fault:
            result = shards.cli("checkpoint", "save")
            with pytest.raises(c_api.Error, match=expected_error):
                trainer.save()
            verified = succeed(offline(storage, "checkpoint", "verify"))
        assert result.returncode == 1
        assert re.search(expected_error, result.stderr), result.stderr
        assert "cannot reach" not in result.stderr
        assert re.findall(r"is whole: step (\d)", verified)[-1] == str(trainer.step_count() - 1)
        trainer.save()
    assert_same(trainer.consolidate(), state_at(4))


def test_a_trainer_whose_storage_turns_read_only_is_told_and_trains_on(
    saving_cluster, new_trainers, storage, unshare
):
    shard = saving_cluster(1, "--checkpoint-every-steps", "2", wrapper=unshare)
    enter = nsenter_command(shard.processes[0])
    trainer = new_trainers(shard)
    succeed(run(*enter, "mount", "--bind", "-o", "ro", storage, storage))
    trainer.train(3)
    wait_until(lambda: "Read-only file system" in shard.cli("status").stdout)
    with pytest.raises(c_api.Error, match=rf"{re.escape(str(storage))}.*Read-only file system"):
        trainer.save()
    succeed(run(*enter, "umount", "--lazy", storage))
    saved = trainer.save()
    assert (saved, 3) in [(each["id"], each["step"]) for each in checkpoints(storage)]
    assert_same(trainer.consolidate(), state_at(3))


def test_read_only_storage_can_be_listed_verified_and_exported(two_checkpoints, storage, unshare):
    crash(two_checkpoints[0])
    output = storage.with_name("model")
    script = """mount --bind -o ro "$1" "$1" && ! touch "$1/file" &&
        "$0" checkpoint list --checkpoint-storage "$1" &&
        "$0" checkpoint verify --checkpoint-storage "$1" &&
        "$0" export --checkpoint-storage "$1" --output "$2"
    """
    assert succeed(run(*unshare, "sh", "-c", script, CLI, storage, output)).count("is whole") == 2
    assert assert_exported(output) == 4


def test_a_storage_that_is_not_there_is_neither_made_nor_called_sound(storage):
    assert succeed(offline(storage, "checkpoint", "list")) == "No checkpoints.\n"
    for command in (["checkpoint", "verify"], ["export", "--output", storage.with_name("model")]):
        result = offline(storage, *command)
        assert (result.returncode, "there is no checkpoint" in result.stderr) == (1, True)
    assert list(storage.parent.iterdir()) == []


def test_the_folder_of_a_checkpoint_is_not_taken_for_an_empty_storage(two_checkpoints, storage):
    folder = file_of(storage, 2, "")
    result = offline(folder, "export", "--output", storage.with_name("model"))
    assert (
        f"no checkpoint in {folder}; give the folder that holds the jobs' folders" in result.stderr
    )
