"""A shard stops on SIGTERM or SIGINT, whatever it is doing and whichever thread gets the signal."""

import json
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from harness import DEADLINE_SECONDS, SERVER, Server, wait_until

pytestmark = pytest.mark.native


def threads(process):
    return sorted(int(task.name) for task in Path(f"/proc/{process.pid}/task").iterdir())


def test_sigterm_stops_it_whichever_thread_is_offered_the_signal(cluster):
    for index in range(8):
        started = cluster(flags=["--threads", "1"])
        started.status()
        [server] = started.processes
        # The signal is still the whole process's, but Linux tries the named thread first.
        candidates = threads(server)
        os.kill(candidates[index % len(candidates)], signal.SIGTERM)
        assert server.wait(DEADLINE_SECONDS) == 0
        assert "stopping on SIGTERM" in server.log()


def test_no_thread_of_a_serving_shard_can_be_ended_by_a_signal(cluster, storage, tmp_path):
    started = cluster(flags=[*storage, "--threads", "2", "--timeline", str(tmp_path / "timeline")])
    started.status()
    [server] = started.processes
    stops = 1 << signal.SIGINT - 1 | 1 << signal.SIGTERM - 1
    for thread in threads(server):
        with suppress(FileNotFoundError, ProcessLookupError):  # it has ended meanwhile
            status = Path(f"/proc/{server.pid}/task/{thread}/status").read_text()
            fields = dict(line.split(":\t", 1) for line in status.splitlines() if ":\t" in line)
            assert int(fields["SigBlk"], 16) & stops == stops or fields["Threads"] == "0", status


def test_sigint_stops_it_though_it_was_started_with_that_ignored(cluster):
    [server] = cluster(wrapper=["env", "--ignore-signal=INT"]).processes
    server.send_signal(signal.SIGINT)
    assert server.wait(DEADLINE_SECONDS) == 0
    assert "stopping on SIGINT" in server.log()


@pytest.fixture
def silent_bucket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as endpoint:
        keys = {"type": "s3", "bucket": "silent", "access_key": "made", "secret_key": "made-up"}
        keys["endpoint_url"] = f"http://127.0.0.1:{endpoint.getsockname()[1]}"
        (tmp_path / "storage.json").write_text(json.dumps(keys))
        yield tmp_path / "storage.json"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_stops_while_its_storage_keeps_it_from_starting(silent_bucket, tmp_path, stop):
    # This rclone never answers, and ends with its caller.
    rclone = tmp_path / "rclone"
    rclone.write_text('#!/bin/sh\ntouch "$0.called"\nexec cat <&3\n')
    rclone.chmod(0o755)
    command = [SERVER, "--listen", "127.0.0.1:0", "--checkpoint-storage", silent_bucket]
    server = Server(command, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, tmp_path / "shard")
    try:
        wait_until(rclone.with_suffix(".called").exists)
        server.send_signal(stop)
        assert server.wait(DEADLINE_SECONDS) == 0
        assert "s3://silent" in server.log()
    finally:
        server.kill()


def test_a_second_sigint_does_not_wait_for_the_save(cluster, storage, new_run):
    started = cluster(2, flags=storage)
    run = new_run(started)
    run.start_all(1)
    run.train_to(1)
    lead, other = started.processes
    lead.send_signal(signal.SIGSTOP)
    other.send_signal(signal.SIGINT)
    wait_until(lambda: "stopping on SIGINT" in other.log())
    other.send_signal(signal.SIGINT)
    assert other.wait(DEADLINE_SECONDS) == 1
    assert "interrupted again" in other.log()
    for server in started.processes:
        server.kill()
