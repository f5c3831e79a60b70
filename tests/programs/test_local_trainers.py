"""stepwell local --trainers: which ranks are restarted and when, and that none is left behind."""

import os
import re
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu.c_api import RESUME_YES
from harness import CLI, DEADLINE_SECONDS, run, wait_until
from programs.test_local import has_ended

pytestmark = pytest.mark.native

# A rank with a helper process, as a DataLoader has workers. SIGUSR1 makes it succeed, and SIGUSR2
# makes it fail.
RANK = """trap 'exit 0' USR1; trap 'exit 3' USR2; eval "$0"; sleep 600 &
echo $RANK $TORCHELASTIC_RESTART_COUNT $$ $! ${MASTER_PORT:-0} $STEPWELL_ADDRESS $STEPWELL_RUN_ID
while :; do wait; done"""
# A suite that was started in the background inherits ignored signals.
DEFAULT_SIGNALS = ("env", "--default-signal")


class Launcher:
    """`stepwell local` over shell ranks, which first run `prelude`."""

    def __init__(self, spawn, trainers, *flags, prelude=":", wrapper=()):
        local = (*wrapper, CLI, "local", f"--trainers={trainers}", *flags)
        self.process = spawn(*local, "--", "sh", "-c", RANK, prelude)
        self.ranks = self.await_starts(trainers)
        self.address = self.ranks[0].address

    def await_starts(self, count):
        starts = []
        for _ in range(count):
            *numbers, address, run_id = self.process.stdout.readline().split()
            names = ("rank", "restarts", "pid", "helper", "port")
            fields = dict(zip(names, map(int, numbers), strict=True))
            starts.append(SimpleNamespace(**fields, address=address, run_id=run_id))
        return sorted(starts, key=lambda start: start.rank)

    def fail(self, rank, signal_number=signal.SIGKILL):
        """End a rank, and return what the launcher says about that."""
        os.kill(rank.pid, signal_number)
        return next(line for line in self.process.stderr if line.startswith("stepwell: rank"))

    def finish(self, *ranks):
        for rank in ranks:
            os.kill(rank.pid, signal.SIGUSR1)
        return self.process.wait(DEADLINE_SECONDS)


def await_end(*ranks):
    pids = [pid for rank in ranks for pid in (rank.pid, rank.helper)]
    wait_until(lambda: all(has_ended(Path(f"/proc/{pid}")) for pid in pids))


@pytest.fixture
def launch(spawn):
    return lambda *arguments, **options: Launcher(spawn, *arguments, **options)


@pytest.fixture
def add_job(trainer_host):
    """`add_job(launcher, min_trainers)` leaves a job that has made one more step."""

    def add(launcher, min_trainers, job="job"):
        options = {"job": job, "min_trainers": min_trainers, "resume": RESUME_YES}
        group = trainer_host(address=launcher.address, trainers=2, **options)
        group.join()
        group.train(1)
        group.close()

    return add


def test_ranks_get_the_variables_of_torchrun():
    def environments(**env):
        script = 'test "$(readlink /proc/$$/fd/0)" = /dev/null && echo $(env | grep -E "$0")'
        names = "^(.*RANK|.*WORLD_SIZE|MASTER_.*|TORCHELASTIC_.*|STEPWELL_RUN_ID|OMP_NUM_THREADS)="
        result = run(CLI, "local", "--trainers=2", "--", "sh", "-c", script, names, env=env)
        assert result.returncode == 0, result.stderr
        found = [dict(it.split("=") for it in line.split()) for line in result.stdout.splitlines()]
        return sorted(found, key=lambda each: each["RANK"])

    ranks = environments(RANK="7", MASTER_ADDR="nonsense", OMP_NUM_THREADS="")
    for rank, found in enumerate(ranks):
        assert 1 <= int(found.pop("OMP_NUM_THREADS")) <= max(1, os.cpu_count() // 2)
        assert found == {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2"),
            **dict.fromkeys(
                ("STEPWELL_RUN_ID", "TORCHELASTIC_RUN_ID"), ranks[0]["STEPWELL_RUN_ID"]
            ),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": ranks[0]["MASTER_PORT"],
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "10",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
    _, chosen = environments(STEPWELL_RUN_ID="mine", OMP_NUM_THREADS="5")
    assert (chosen["STEPWELL_RUN_ID"], chosen["OMP_NUM_THREADS"]) == ("mine", "5")
    assert chosen["TORCHELASTIC_RUN_ID"] != ranks[0]["TORCHELASTIC_RUN_ID"]


def test_a_rank_of_an_elastic_job_restarts_alone_even_after_the_others_finish(launch, add_job):
    launcher = launch(2)
    first, second = launcher.ranks
    add_job(launcher, 1)
    said = launcher.fail(first)
    assert "rank 0 was ended by signal 9 (Killed); restarting it (restart 1 of at most 10)" in said
    await_end(first)
    (again,) = launcher.await_starts(1)
    assert (again.rank, again.restarts, again.port, again.run_id) == (0, 1, 0, first.run_id)

    os.kill(second.pid, signal.SIGUSR1)
    await_end(second)
    assert "status 3; restarting it in 0.5 s" in launcher.fail(again, signal.SIGUSR2)
    (last,) = launcher.await_starts(1)
    assert (last.rank, last.restarts) == (0, 2)
    assert launcher.finish(last) == 0
    assert launcher.process.stdout.read() == ""


@pytest.mark.parametrize("jobs", [(), (0,), (1, 0)], ids=["no job", "not elastic", "both kinds"])
def test_otherwise_all_ranks_restart_on_a_new_port(launch, add_job, jobs):
    launcher = launch(3)
    for index, min_trainers in enumerate(jobs):
        add_job(launcher, min_trainers, f"job-{index}")
    os.kill(launcher.ranks[2].pid, signal.SIGUSR1)
    await_end(launcher.ranks[2])
    assert "restarting all ranks" in launcher.fail(launcher.ranks[1])
    again = launcher.await_starts(3)
    await_end(*launcher.ranks)
    assert [(each.rank, each.restarts) for each in again] == [(0, 1), (1, 1), (2, 1)]
    (port,) = {each.port for each in again}
    assert port not in (0, launcher.ranks[0].port)
    assert launcher.finish(*again) == 0


def test_all_restart_if_a_lone_rank_cannot_do_without_its_process_group(launch, add_job):
    launcher = launch(2)
    add_job(launcher, 1)
    with socket.create_server(("127.0.0.1", launcher.ranks[0].port)):
        assert "restarting it" in launcher.fail(launcher.ranks[1])
    (alone,) = launcher.await_starts(1)
    add_job(launcher, 1)
    assert "restarting all ranks" in launcher.fail(alone, signal.SIGUSR2)
    together = launcher.await_starts(2)
    assert all(each.port for each in together)
    # With no step since, the other rank may be waiting for this one in init_process_group.
    assert "restarting all ranks" in launcher.fail(together[0])


@pytest.mark.parametrize(("min_trainers", "outcome"), [(1, "going on"), (2, "stopping all")])
def test_a_rank_is_given_up_at_the_limit(launch, add_job, min_trainers, outcome):
    launcher = launch(2, "--max-restarts=1")
    add_job(launcher, min_trainers)
    launcher.fail(launcher.ranks[1])
    (again,) = launcher.await_starts(1)
    assert f"--max-restarts allows; {outcome}" in launcher.fail(again, signal.SIGUSR2)
    assert launcher.finish(*launcher.ranks[: 2 - min_trainers]) == 3
    await_end(*launcher.ranks, again)


def test_a_command_that_always_fails_is_tried_three_times():
    script = 'test "$RANK" = $((TORCHELASTIC_RESTART_COUNT % 2)) && exit 42; exec sleep 600'
    result = run(CLI, "local", "--trainers=2", "--", "sh", "-c", script)
    assert result.returncode == 42
    assert re.findall(r"stepwell: rank (\d) exited with status 42.*; (.*)", result.stderr) == [
        ("0", "restarting all ranks (restart 1 of at most 10)"),
        ("1", "restarting all ranks in 0.5 s (restart 2 of at most 10)"),
        ("0", "stopping all ranks"),
    ]


def test_failures_with_steps_between_them_only_lengthen_the_wait(launch, add_job):
    launcher = launch(1)
    (rank,) = launcher.ranks
    for wait in ("(restart 1", "in 0.5 s"):
        add_job(launcher, 1)
        assert f"restarting it {wait}" in launcher.fail(rank)
        (rank,) = launcher.await_starts(1)
    add_job(launcher, 1)
    assert "restarting it in 1 s" in launcher.fail(rank)
    launcher.process.terminate()
    assert launcher.finish() == 128 + signal.SIGTERM


def test_a_command_that_cannot_run_is_not_tried_again(tmp_path):
    result = run(CLI, "local", "--trainers=2", "--", tmp_path / "missing")
    assert result.returncode == 127
    assert result.stderr.count("cannot run") == 1
    assert run(CLI, "local", "--trainers=0", "--", "true").returncode == 2


def test_no_rank_is_restarted_once_a_shard_has_ended(launch):
    launcher = launch(2)
    pid = launcher.process.pid
    shard = Path("/proc", Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    assert (shard / "comm").read_text() == "stepwell-server\n"
    os.kill(int(shard.name), signal.SIGKILL)
    wait_until(lambda: has_ended(shard) and len(list((shard / "task").iterdir())) == 1)
    assert "a shard has ended too" in launcher.fail(launcher.ranks[0], signal.SIGUSR2)
    assert launcher.finish() == 3
    await_end(*launcher.ranks)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_a_signal_stops_the_ranks_while_the_shards_still_serve(launch, name):
    ask = f'"{CLI}" status --address "$STEPWELL_ADDRESS" >/dev/null'
    launcher = launch(2, prelude=f"trap '{ask} && exit 7' {name}", wrapper=DEFAULT_SIGNALS)
    launcher.process.send_signal(signal.Signals[f"SIG{name}"])
    assert launcher.finish() == 7
    assert launcher.process.stdout.read() == ""
    await_end(*launcher.ranks)


def test_a_second_ctrl_c_kills_the_ranks(launch):
    launcher = launch(1, prelude="trap 'echo not yet' INT", wrapper=DEFAULT_SIGNALS)
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.process.stdout.readline() == "not yet\n"
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.finish() == 128 + signal.SIGKILL


def test_sigusr1_is_passed_on_and_an_ignored_sighup_is_not(launch):
    launcher = launch(2, wrapper=("nohup",))
    launcher.process.send_signal(signal.SIGHUP)
    assert "restarting" in launcher.fail(launcher.ranks[0])
    launcher.await_starts(2)
    launcher.process.send_signal(signal.SIGUSR1)
    assert launcher.finish() == 0


def test_a_killed_python_rank_keeps_what_it_has_printed():
    script = "import os; print('last words'); os.kill(os.getpid(), 9)"
    local = ("env", "--unset=PYTHONUNBUFFERED", CLI, "local", "--trainers=1", "--max-restarts=0")
    result = run(*local, "--", sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (128 + signal.SIGKILL, "last words\n")


def test_nothing_outlives_a_killed_launcher(launch):
    launcher = launch(2)
    pid = launcher.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    # A kill by command line, as `pkill -f` makes it, must not take the watchdogs too.
    wait_until(
        lambda: all(
            b"--trainers" not in Path(f"/proc/{it}/cmdline").read_bytes() for it in children
        )
    )
    launcher.process.kill()
    await_end(*launcher.ranks)
    wait_until(lambda: all(has_ended(Path("/proc", child)) for child in children))


def test_a_rank_ends_with_a_launcher_that_is_killed_as_the_rank_starts(spawn):
    script = "echo $$; kill -KILL $PPID; exec sleep 600"
    for _ in range(10):
        launcher = spawn(CLI, "local", "--trainers=1", "--", "sh", "-c", script)
        rank = int(launcher.stdout.readline())
        await_end(SimpleNamespace(pid=rank, helper=rank))


def test_restarted_trainers_resume_and_end_with_the_same_weights(example):
    def checksums(script):
        result = run(CLI, "local", "--trainers=2", "--", "sh", "-c", script, example)
        assert result.returncode == 0, result.stderr
        return re.findall(r"step +(1) ", result.stdout), re.findall(r"checksum \w+", result.stdout)

    # Rank 0 is killed at its second report. Step 1 is reported again unless the job resumes.
    killing = """test "$RANK$TORCHELASTIC_RESTART_COUNT" = 00 || exec "$0"
        "$0" | { read -r line; echo "$line "; read -r line; kill -KILL 0; }"""
    reports, weights = checksums('exec "$0"')
    assert (reports, len(weights)) == (["1"], 2)
    assert checksums(killing) == (reports, weights)
