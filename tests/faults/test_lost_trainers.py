"""Trainers die, freeze, return and run out of batches, and no step is lost or made in part."""

import re
import signal
from itertools import groupby

import pytest

from faults.runs import FOREVER, STATUS_SECONDS, Trainer, freeze
from gpu import c_api
from harness import wait_until

# Each of two shards gets more than gRPC's flow-control window and a socket can buffer.
LARGE_MODEL_ELEMENTS = 4_000_037


def lose_rank_1_in_mid_push(run, lose):
    """Freeze shard 1, so that no push to it can finish, and then call `lose` on rank 1."""
    run.start_all(3)
    run.train_to(1)
    shard = run.cluster.processes[1]
    freeze(shard)
    run.send(3)
    run.wait_until_waiting_for("shard 1")
    lose(run.trainers[1])
    run.wait_for_ranks([0, 2])
    shard.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("lose", [Trainer.crash, Trainer.freeze], ids=["killed", "frozen"])
def test_no_part_of_a_lost_trainers_push_is_applied(lose, transport, cluster, new_run):
    started = cluster(2, flags=["--lease", "2"])
    run = new_run(started, elements=LARGE_MODEL_ELEMENTS, min_trainers=2, transport=transport)
    lose_rank_1_in_mid_push(run, lose)
    run.wait_for(3, [0, 2])
    assert re.search(r"rank 1 .* is gone", started.status()["problems"][0]["message"])
    if lose is Trainer.freeze:
        run.trainers[1].thaw()
        run.wait_for(3)
        assert run.trainers[1].steps("rejoined") == [3]
    else:
        run.start(1)
        run.wait_for(3)
    run.train_to(4)
    assert run.check() == [[0, 1, 2], [0, 2], [0, 2], [0, 1, 2]]


@pytest.mark.native
def test_an_expelled_trainer_that_wakes_under_training_changes_nothing(transport, cluster, new_run):
    run = new_run(cluster(2, flags=["--lease", "2"]), min_trainers=1, transport=transport)
    run.start_all(2)
    run.send(FOREVER)
    run.wait_for_progress()
    run.trainers[0].freeze()
    run.wait_for_progress([1])
    run.trainers[0].thaw()
    run.trainers[0].wait_for("rejoined")
    run.wait_for_progress()
    run.halt()
    assert [ranks for ranks, _ in groupby(run.check())] == [[0, 1], [1], [0, 1]]


def test_an_expelled_trainer_whose_rank_was_taken_is_told_so(cluster, new_run):
    run = new_run(cluster(flags=["--lease", "2"]), min_trainers=1)
    run.start_all(2)
    run.train_to(2)
    expelled = run.trainers[1]
    expelled.freeze()
    expelled.send(4)
    run.start(1)
    run.wait_for(2)
    expelled.thaw()
    code, message = expelled.failure()
    assert (code, "took its place" in message) == (c_api.ABORTED, True), message
    run.train_to(4)
    assert run.check() == [[0, 1]] * 4


def test_too_few_pause_with_a_reason_and_a_newcomer_takes_up_the_schedule(
    transport, cluster, new_run
):
    run = new_run(cluster(2), min_trainers=2, transport=transport)
    run.start_all(2)
    run.train_to(5)
    run.trainers[0].crash()
    run.send(9, [1])
    assert int(run.wait_until_waiting_for("rank 0 to join (it has 1, and min_")["step"]) == 5
    newcomer = run.start(0)
    run.train_to(9)
    assert newcomer.steps("joined") == [5]
    assert run.check() == [[0, 1]] * 9


def test_all_trainers_die_and_other_numbers_resume_with_no_checkpoint(transport, cluster, new_run):
    run = new_run(cluster(2), min_trainers=1, transport=transport)
    for world_size, step in ((2, 3), (3, 6), (1, 9)):
        run.start_all(world_size)
        run.train_to(step)
        for trainer in run.trainers.values():
            trainer.crash()
    assert run.check() == [[0, 1]] * 3 + [[0, 1, 2]] * 3 + [[0]] * 3


@pytest.mark.native
def test_3_and_5_batches_for_two_epochs_end_at_equal_weights(transport, cluster, new_run):
    run = new_run(cluster(2), transport=transport)
    run.start_all(2)
    for _ in range(2):
        for rank, batches in enumerate((3, 5)):
            for command in ["step"] * batches + ["sit_out"]:
                run.send(command, [rank])
    for trainer in run.trainers.values():
        assert trainer.wait_for("all out", 2) == [5, 10]
    assert run.check() == ([[0, 1]] * 3 + [[1]] * 2) * 2


def start_with_rank_1_late(run):
    run.start_all(2)
    run.train_to(2)
    run.send(3, [0])


def test_status_and_a_timeout_say_who_is_late_and_since_when(cluster, new_run):
    run = new_run(cluster(), timeout_ms=4000)
    start_with_rank_1_late(run)
    since = r"waits for rank 1 to push, since [123] s ago"
    wait_until(lambda: re.search(since, run.cluster.cli("status").stdout), every=STATUS_SECONDS)
    code, message = run.trainers[0].failure()
    assert (code, "after 4 s waiting for rank 1" in message) == (c_api.TIMEOUT, True), message


@pytest.mark.long
def test_after_half_a_minute_the_lead_and_the_waiting_trainer_log_who_is_late(cluster, new_run):
    run = new_run(cluster())
    start_with_rank_1_late(run)
    for log in (run.cluster.logs, run.trainers[0].log):
        wait_until(lambda log=log: "has waited 30 s for rank 1 to push" in log())
    assert int(run.job()["waiting_seconds"]) >= 29
    run.train_to(3)
    run.check_undisturbed()
