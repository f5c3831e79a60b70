"""A shard hears every signal to stop."""

import os
import signal
from pathlib import Path

import pytest

from harness import DEADLINE_SECONDS, wait_until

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


def test_sigint_stops_it_though_it_was_started_with_that_ignored(cluster):
    [server] = cluster(wrapper=["env", "--ignore-signal=INT"]).processes
    server.send_signal(signal.SIGINT)
    assert server.wait(DEADLINE_SECONDS) == 0
    assert "stopping on SIGINT" in server.log()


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
