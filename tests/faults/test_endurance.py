"""Many trainers, many steps and many reconnects, by the C example, with nothing that grows."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

import harness
from faults.runs import STATUS_SECONDS
from harness import wait_until

EXAMPLE = harness.BUILD / "bin" / "stepwell-example-mlp"
# malloc's arenas and gRPC's buffers vary by about this much.
SLACK_BYTES = 2 << 20


@contextlib.contextmanager
def training(cluster, trainers, transport):
    """Yields the ranks' process ids."""
    command = [EXAMPLE, "--steps", str(2**32 - 1), "--transport", transport]
    shared = {**os.environ, "STEPWELL_ADDRESS": cluster.address, "WORLD_SIZE": str(trainers)}
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in range(trainers):
            env = {**shared, "RANK": str(rank)}
            ranks.append(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
            cleanup.enter_context(ranks[-1])
            cleanup.callback(ranks[-1].kill)
        yield [rank.pid for rank in ranks]


def wait_for_step(cluster, step):
    """Wait, for as long as steps are being made, until the job reaches `step`. Return its step."""

    def advanced():
        return (now := int((cluster.job() or {}).get("step", 0))) > seen and now

    seen = 0
    while seen < step:
        seen = wait_until(advanced, every=STATUS_SECONDS)
        time.sleep(STATUS_SECONDS)
    return seen


def resource_usage(pid):
    """Return a process's resident bytes and its number of descriptors."""
    kibibytes = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    return 1024 * int(kibibytes), len(os.listdir(f"/proc/{pid}/fd"))


def assert_flat(before):
    for pid, (memory, descriptors) in before.items():
        # Some descriptors may still be closing, and a lease may connect after the first count.
        wait_until(lambda pid=pid, most=descriptors + 1: resource_usage(pid)[1] <= most)
        print(f"process {pid}: {memory, descriptors}, then {resource_usage(pid)}")
        assert resource_usage(pid)[0] <= memory + SLACK_BYTES


@pytest.mark.parametrize(
    ("trainers", "shards", "steps"),
    [(2, 2, 500), (16, 1, 60), pytest.param(2, 2, 50_000, marks=pytest.mark.long)],
)
def test_memory_and_descriptors_are_flat(trainers, shards, steps, transport, cluster):
    started = cluster(shards, flags=["--threads", "1"])
    with training(started, trainers, transport) as ranks:
        warm = wait_for_step(started, min(steps // 3, 1000))
        before = {
            pid: resource_usage(pid) for pid in (*ranks, *(it.pid for it in started.processes))
        }
        wait_for_step(started, warm + steps)
        assert_flat(before)


def test_200_reconnects_leave_a_shard_and_a_trainer_flat(transport, cluster, new_run):
    started = cluster(flags=["--threads", "1"])
    run = new_run(started, transport=transport, min_trainers=1)
    run.start_all(1)
    run.train_to(1)
    trainer = run.trainers[0]

    def reconnect(times):
        joins = len(trainer.events("joined"))
        for _ in range(times):
            trainer.send("reconnect")
        for count in range(10, times + 1, 10):
            trainer.wait_for("joined", joins + count)

    reconnect(10)
    before = {pid: resource_usage(pid) for pid in (started.processes[0].pid, trainer.pid)}
    reconnect(200)
    assert_flat(before)
    assert run.check() == [[0]]


def test_64_trainers_on_8_shards_get_the_bits_that_one_shard_gives(cluster):
    def checksums(started, transport):
        flags = ("--trainers", "64", "--steps", "2", "--transport", transport)
        env = {"STEPWELL_ADDRESS": started.address, "STEPWELL_JOB": transport}
        result = harness.run(EXAMPLE, *flags, env=env)
        assert result.returncode == 0, result.stderr
        return re.findall(r"checksum (\w+)", result.stdout)

    expected, eight = checksums(cluster(1), "auto")[:1] * 64, cluster(8)
    assert checksums(eight, "auto") == checksums(eight, "grpc") == expected
