"""Trainers with uneven inputs: one that has run out of batches follows the others' steps."""

import os
import signal
import warnings

import pytest
import torch

import stepwell
from harness import wait_until
from pytorch.processes import pause
from pytorch.recipes import Recipe, assert_matches, assert_same_bits, joined, reference, zeros


def decay(_model, optimizer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.75)
    return lambda _step=None: scheduler.step()


def run_epochs(batches, recipe, *, rank, pauses=(), **keywords):
    """Make as many steps in each epoch as `batches` lists, and return the weights and the rate."""
    warnings.simplefilter("error")
    with joined(recipe, rank=rank, **keywords) as (model, optimizer):
        schedule = decay(model, optimizer)
        for count in batches:
            for _ in range(count):
                if optimizer.step_count in pauses:
                    pause()
                recipe.backward(model, rank, optimizer.step_count)
                for clip in recipe.clips:
                    optimizer.clip_grad_norm_(*clip)
                optimizer.step()
                schedule()
            optimizer.sit_out(schedule)
    return model.state_dict(), optimizer.param_groups[0]["lr"]


def assert_follow(ranks, recipe, members):
    first, *others = (rank.result() for rank in ranks)
    assert_matches(first[0], reference(recipe, members=members).weights)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(
    ("transport", "clips"), [("auto", ()), ("grpc", ()), ("auto", ((1.0, 2.0),))]
)
def test_3_and_5_batches_for_two_epochs_end_equal_on_the_mean_of_those_at_work(
    transport, clips, shared, job, processes
):
    recipe = Recipe(steps=10, clips=clips, schedule=decay)
    keywords = {"address": shared(2).address, "job": job, "world_size": 2, "transport": transport}
    ranks = [
        processes.start(run_epochs, batches, recipe, rank=rank, **keywords)
        for rank, batches in enumerate([(3, 3), (5, 5)])
    ]
    assert_follow(ranks, recipe, ([(0, 1)] * 3 + [(1,)] * 2) * 2)


def test_one_with_no_batch_shows_in_status_and_keeps_its_schedule_through_an_eviction(
    cluster, processes
):
    started, recipe = cluster(2, flags=["--lease", "1"]), Recipe(steps=5, schedule=decay)
    keywords = {"address": started.address, "job": "default", "world_size": 2, "min_trainers": 1}
    idle = processes.start(run_epochs, (0, 1), recipe, rank=0, **keywords)
    busy = processes.start(run_epochs, (4, 1), recipe, rank=1, pauses=(0, 3), **keywords)
    busy.wait_for_pause()
    wait_until(lambda: [it["sitting_out"] for it in started.job()["trainers"]] == [True, False])
    assert started.cli("status").stdout.count(", sitting out") == 1
    os.kill(idle.pid, signal.SIGSTOP)
    wait_until(lambda: len(started.job()["trainers"]) == 1)
    busy.proceed()
    busy.wait_for_pause()
    os.kill(idle.pid, signal.SIGCONT)
    wait_until(lambda: [it["sitting_out"] for it in started.job()["trainers"]] == [True, False])
    busy.proceed()
    assert_follow([idle, busy], recipe, [(1,)] * 4 + [(0, 1)])


def follow_a_push(*, rank, **keywords):
    recipe = Recipe()
    with joined(recipe, rank=rank, **keywords) as (model, optimizer):
        if rank == 1:
            model.load_state_dict(recipe.make_model(7).state_dict())
            optimizer.push_weights()
        optimizer.sit_out(pytest.fail)
    return model.state_dict()


def test_it_takes_the_weights_that_the_others_push(shared, job, processes):
    for weights in processes.run_ranks(2, follow_a_push, address=shared(2).address, job=job):
        assert_same_bits(weights, Recipe().make_model(7).state_dict())


def test_it_refuses_what_is_no_function_and_keeps_a_waiting_clip(wrap):
    model = zeros(3)
    optimizer = wrap(model)
    with pytest.raises(stepwell.Invalid, match=r"scheduler\.step"):
        optimizer.sit_out(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    model[0].grad = torch.ones(3)
    optimizer.clip_grad_norm_(1.0)
    optimizer.sit_out()
    optimizer.step()
    assert (optimizer.step_count, model[0].norm().item()) == (1, pytest.approx(1))
