"""The CLI's usage, stepwell status and stepwell delete."""

import re
import socket

import pytest

from harness import CLI, DEADLINE_SECONDS, run, wait_until

pytestmark = pytest.mark.native

PARAMETERS = (2 + 1) * 64 + (64 + 1) * 64 + (64 + 1) * 3


@pytest.fixture
def start_rank(spawn, example):
    """Starts one of two ranks, which trains until the test ends."""

    def start(cluster, rank, *flags):
        env = {"STEPWELL_ADDRESS": cluster.address, "RANK": str(rank), "WORLD_SIZE": "2"}
        return spawn(example, "--steps", "1000000000", *flags, env=env)

    return start


def test_help_lists_commands_that_have_help():
    commands = re.findall(r"^  (\w+)  ", run(CLI, "--help").stdout, re.MULTILINE)
    assert {"local", "status", "checkpoint", "export", "delete"} <= set(commands)
    inner = re.findall(r"^  (\w+)  ", run(CLI, "checkpoint", "--help").stdout, re.MULTILINE)
    assert inner == ["save", "list", "verify", "restore", "delete"]
    for command in [*commands, *(f"checkpoint {each}" for each in inner)]:
        result = run(CLI, *command.split(), "--help")
        assert result.returncode == 0
        assert result.stdout.startswith(f"Usage: stepwell {command} ")
    assert re.fullmatch(r"stepwell \d+\.\d+\.\d+\n", run(CLI, "--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "Usage:"),
        ("stats", '"stats" is not a command'),
        ("status --force", '"--force" is not a flag'),
        ("delete my-job", '"my-job" is not a flag'),
        ("checkpoint", "Usage: stepwell checkpoint COMMAND"),
        ("checkpoint load", '"load" is not a command; `stepwell checkpoint --help`'),
        ("checkpoint save --checkpoint-storage here", '"--checkpoint-storage" is not a flag'),
        ("checkpoint restore --address 127.0.0.1:1 --checkpoint 0", '"0" will not do'),
        ("checkpoint verify --address 127.0.0.1:1 --checkpoint -1", '"-1" will not do'),
        (f"checkpoint verify --address 127.0.0.1:1 --checkpoint {2**64}", "will not do"),
        ("export --address 127.0.0.1:1", "--output"),
        ("export --address 127.0.0.1:1 --output x --dtype int8", '"int8" will not do'),
        ("status", 'STEPWELL_ADDRESS: "nowhere" is not an address'),
    ],
)
def test_bad_usage(arguments, complaint):
    result = run(CLI, *arguments.split(), env={"STEPWELL_ADDRESS": "nowhere"})
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("listening", "timeout", "complaint"),
    [(False, "60", "cannot reach {}"), (True, "0.2", "{} did not answer within 0.2 seconds")],
)
def test_a_dead_endpoint_is_named(listening, timeout, complaint):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        result = run(CLI, "status", "--address", address, "--timeout", timeout)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint.format(address) in result.stderr


def test_json_has_every_field_in_its_own_type(cluster, train, stubs):
    shards = cluster(2)
    train(shards)
    wait_until(lambda: shards.job()["phase"] == "PHASE_IDLE")
    status = shards.status()
    (job,) = status["jobs"]
    assert set(status) == set(stubs.state_pb2.GetStatusResponse.DESCRIPTOR.fields_by_name)
    assert set(job) == set(stubs.state_pb2.JobStatus.DESCRIPTOR.fields_by_name)
    assert re.fullmatch("[0-9a-f]{16}", job["epoch"])
    assert (job["step"], job["skipped_steps"], job["parameters"]) == (3, 0, PARAMETERS)
    assert (job["rule"], job["trainers"]) == ("adamw", [])
    assert job["shard_bytes"] == [shard["bytes"] for shard in status["shards"]]
    assert status["shards"][1]["connected"] is True


def test_report_follows_a_job_from_gathering_to_a_lost_trainer(cluster, start_rank):
    shards = cluster(2, flags=["--lease", "2"])

    def report_with(text):
        return wait_until(lambda: text in (report := shards.cli("status").stdout) and report)

    report = report_with("No jobs.")
    assert re.search(rf"shard 1 +{shards.processes[1].address} +0 B on \w+", report), report

    start_rank(shards, 0)
    report = report_with("Job 'default': gathering")
    assert re.search(r"waits for .*rank 1", report), report

    second = start_rank(shards, 1, "--transport", "grpc")
    wait_until(lambda: shards.job()["step"] > 0)
    report = report_with("Job 'default': training")
    assert f"{PARAMETERS} parameters in 6 tensors" in report
    assert re.search(r"rank 0 .*\n +shared memory to 2 shards\n", report), report
    assert re.search(rf"rank 1 .*{second.pid}.*\n +gRPC to 2 shards \(.+\)", report), report

    second.kill()
    report = report_with("Recent problems")
    assert re.search(r"ago +job 'default': .*rank 1", report), report


def test_a_name_cannot_drive_the_terminal(cluster, train):
    name = 'caf\u00e9 "\x1b[2J\n'
    shard = cluster()
    train(shard, name)
    assert shard.job(name)["step"] == 3
    wait_until(lambda: not shard.job(name)["trainers"])
    for command in ("status", "delete"):
        assert 'caf\u00e9 "\\x1b[2J\\x0a' in shard.cli(command).stdout


def test_job_picks_one_of_several(cluster, train):
    shard = cluster()
    train(shard, "first")
    train(shard, "second")
    wait_until(lambda: not shard.job("second")["trainers"])
    report = shard.cli("status", "--job", "second").stdout
    assert "second" in report
    assert "first" not in report

    ambiguous, unknown = shard.cli("delete"), shard.cli("delete", "--job", "third")
    assert (ambiguous.returncode, unknown.returncode) == (1, 1)
    assert "third" in unknown.stderr
    assert shard.address in unknown.stderr

    env = {"STEPWELL_ADDRESS": shard.address, "STEPWELL_JOB": "second"}
    assert run(CLI, "delete", env=env).stdout.startswith("Deleted job 'second' at step 3.\n")
    assert [job["name"] for job in shard.status()["jobs"]] == ["first"]


def test_deleting_a_busy_job_takes_force(cluster, start_rank):
    shard = cluster()
    ranks = [start_rank(shard, 0), start_rank(shard, 1)]
    wait_until(lambda: (job := shard.job()) and job["step"] > 0)
    refused = shard.cli("delete")
    assert refused.returncode == 1
    assert "force" in refused.stderr

    assert shard.cli("delete", "--force").returncode == 0
    assert shard.job() is None
    for rank in ranks:
        assert rank.wait(DEADLINE_SECONDS) == 1
    assert any("deleted" in rank.stderr.read() for rank in ranks)
