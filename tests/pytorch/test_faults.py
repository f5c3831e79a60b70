"""When a trainer is missing, wrong, late or dead, everyone is told which, and nobody hangs."""

import contextlib
import os
import re
import signal
from functools import partial

import pytest
import torch

import stepwell
from harness import wait_until
from pytorch.processes import pause
from pytorch.recipes import (
    Recipe,
    assert_all_match,
    joined,
    rule,
    tensors,
    train,
)


def problems(cluster):
    return "\n".join(problem["message"] for problem in cluster.status()["problems"])


def wait_for_ranks(cluster, ranks):
    def present():
        return [trainer["rank"] for trainer in (cluster.job() or {}).get("trainers", [])]

    wait_until(lambda: present() == ranks)


def pause_after_two_steps(_model, _optimizer):
    return lambda step: step == 1 and pause()


def start_with_rank_1_paused(processes, cluster, **keywords):
    """Return ranks 0, 1 and 2, once the other two have pushed step 2 and are waiting for rank 1."""
    recipes = (Recipe(), Recipe(schedule=pause_after_two_steps), Recipe())
    ranks = [
        processes.start(train, recipe, address=cluster.address, rank=rank, world_size=3, **keywords)
        for rank, recipe in enumerate(recipes)
    ]
    ranks[1].wait_for_pause()
    wait_until(lambda: (int((job := cluster.job())["step"]), job["late_ranks"]) == (2, [1]))
    return ranks


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_trainer_is_named_and_the_job_keeps_its_step(fate, transport, cluster, processes):
    started = cluster(2, flags=["--lease", "1"])
    first, lost, last = start_with_rank_1_paused(processes, started, transport=transport)
    os.kill(lost.pid, fate)
    for survivor in (first, last):
        with pytest.raises(stepwell.Aborted, match=r"rank 1\b"):
            survivor.result()
    assert re.search(r"rank 1\b", problems(started))
    resumed = processes.run_ranks(3, train, Recipe(), address=started.address, resume=True)
    assert_all_match(resumed, Recipe())


def test_a_slow_trainer_keeps_its_lease_and_a_timeout_names_it(cluster, processes):
    started = cluster(flags=["--lease", "1"])
    keywords = {"address": started.address, "world_size": 2}
    slow = processes.start(train, Recipe(schedule=pause_after_two_steps), rank=1, **keywords)
    wait_for_ranks(started, [1])
    with pytest.raises(stepwell.Timeout, match=r"rank 1\b"):
        train(Recipe(), rank=0, timeout=3, **keywords)
    slow.wait_for_pause()
    assert int(started.job()["step"]) == 2


def test_a_missing_rank_is_named(cluster, processes):
    started = cluster()
    keywords = {"address": started.address, "world_size": 3}
    processes.start(train, Recipe(), rank=0, **keywords)
    wait_for_ranks(started, [0])
    impatient = processes.start(train, Recipe(), rank=1, timeout=3, **keywords)
    job = wait_until(lambda: (job := started.job())["late_ranks"] == [2] and job)
    assert job["phase"] == "PHASE_GATHERING"
    assert "rank 2" in job["waiting_for"]
    with pytest.raises(stepwell.Timeout, match=r"rank 2\b"):
        impatient.result()
    wait_until(lambda: "rank 2" in started.logs())


def test_the_newest_claimant_of_a_rank_puts_the_older_out(cluster, processes):
    started = cluster()
    start = partial(processes.start, train, Recipe(), address=started.address, world_size=2)
    older = start(rank=1)
    wait_for_ranks(started, [1])
    newer = start(rank=1)
    named = rf"rank 1\b.*\b{newer.pid}\b|\b{newer.pid}\b.*rank 1\b"
    with pytest.raises(stepwell.Aborted, match=named):
        older.result()
    assert re.search(named, problems(started))
    assert re.search(named, started.logs())
    assert_all_match([start(rank=0).result(), newer.result()], Recipe())


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"recipe": Recipe(partial(tensors, (4, 6), (7, 5)))}, [r"5\D+7", r"7\D+5"]),
        ({"recipe": Recipe(partial(tensors, (4, 6)))}, ["tensor 1 is missing"]),
        ({"recipe": Recipe(partial(tensors, (4, 6), (5, 7), dtype=torch.half))}, ["float16"]),
        ({"recipe": Recipe(partial(tensors, (4, 6), (5, 7)), rule(torch.optim.SGD))}, ["sgd"]),
        ({"world_size": 3}, ["world.size", "3"]),
    ],
    ids=["shape", "count", "type", "rule", "world size"],
)
def test_ranks_that_differ_are_all_told_how_and_may_try_again(odd, words, cluster, processes):
    started, recipe = cluster(), Recipe(partial(tensors, (4, 6), (5, 7)))
    keywords = {"recipe": recipe, "address": started.address, "world_size": 2}
    first = processes.start(train, rank=0, **keywords)
    wait_for_ranks(started, [0])
    with pytest.raises(stepwell.Invalid) as refusal:
        train(rank=1, **{**keywords, **odd})
    with pytest.raises(stepwell.Invalid) as notice:
        first.result()
    for text in (str(refusal.value), str(notice.value), problems(started), started.logs()):
        assert all(re.search(word, text) for word in words), text
    assert_all_match(processes.run_ranks(2, train, recipe, address=started.address), recipe)


def set_the_rate_after_two_steps(rate, _model, optimizer):
    return lambda step: step == 1 and optimizer.param_groups[0].update(lr=rate)


def test_differing_hyperparameters_show_both_and_change_nothing(shared, job, processes):
    keywords = {"address": shared(2).address, "job": job}
    recipes = [Recipe(schedule=partial(set_the_rate_after_two_steps, lr)) for lr in (0.125, 0.375)]
    ranks = [
        processes.start(train, recipe, rank=rank, world_size=2, **keywords)
        for rank, recipe in enumerate(recipes)
    ]
    for rank in ranks:
        with pytest.raises(stepwell.Error, match="lr") as refusal:
            rank.result()
        assert {"0.125", "0.375"} <= set(re.findall(r"0\.\d+", str(refusal.value)))
    assert_all_match(processes.run_ranks(2, train, Recipe(), resume=True, **keywords), Recipe())


def test_a_shard_that_stays_lost_is_named(cluster):
    started = cluster(2, flags=["--lease", "0.5"])
    with joined(Recipe(), address=started.address, timeout=30) as (model, optimizer):
        Recipe().backward(model, 0, 0)
        optimizer.step()
        started.processes[1].kill()
        with pytest.raises(stepwell.DataLoss, match=r"shard 1\b.*no checkpoint"):
            optimizer.step()
        assert optimizer.step_count == 1


def test_ctrl_c_interrupts_a_join(cluster, processes):
    started = cluster()
    trainer = processes.start(train, Recipe(), address=started.address, rank=0, world_size=2)
    wait_for_ranks(started, [0])
    os.kill(trainer.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.result()
    wait_for_ranks(started, [])


def wait_until_interrupted(call, **keywords):
    with joined(Recipe(), **keywords) as (model, optimizer):
        Recipe().backward(model, 0, 0)
        with contextlib.suppress(KeyboardInterrupt):
            pause()
            optimizer.clip_grad_norm_(1.0) if call == "clip" else getattr(optimizer, call)()
        optimizer.step()


def join_and_pause(**keywords):
    with joined(Recipe(), **keywords):
        pause()


@pytest.mark.parametrize("call", ["step", "clip", "push_weights"])
def test_ctrl_c_interrupts_a_round_and_closes_the_optimizer(call, cluster, processes):
    started = cluster()
    keywords = {"address": started.address, "world_size": 2}
    processes.start(join_and_pause, rank=1, **keywords)
    trainer = processes.start(wait_until_interrupted, call, rank=0, **keywords)
    trainer.wait_for_pause()
    trainer.proceed()
    wait_until(lambda: started.job()["late_ranks"] == [1])
    os.kill(trainer.pid, signal.SIGINT)
    with pytest.raises(stepwell.Invalid, match="closed"):
        trainer.result()
    wait_until(lambda: 0 not in [other["rank"] for other in started.job()["trainers"]])
