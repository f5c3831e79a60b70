"""The job keeps the state of an optimizer that runs in the trainers, whoever dies and when."""

import contextlib
import itertools
import os
import signal
from unittest import mock

import pytest
import torch
from schedulefree import AdamWScheduleFree

import stepwell
from harness import DEADLINE_SECONDS
from pytorch.custom_optimizers import Scattered, lamb_and_adamw
from pytorch.muon import InTurn
from pytorch.processes import pause
from pytorch.recipes import Recipe, assert_matches, assert_same_bits, network, reference, regression
from stepwell._trainer_side_state import TrainerSideState

STEPS = 10
BOTH, ZERO, ONE = (0, 1), (0,), (1,)


def scattered(model):
    return Scattered(model.parameters())


def mixed(model):
    return lamb_and_adamw(model.parameters(), Scattered)


def schedule_free(model):
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    return optimizer


def unbroken(make, members):
    """Return the weights from plain torch, with these ranks' gradients in each step."""

    def make_plain(model):
        return InTurn(made) if isinstance(made := make(model), list) else made

    return reference(Recipe(network, make_plain, regression, len(members)), members=members).weights


def train(make, before=(), within=(), *, clipped=(), rank, **keywords):
    """Pause once before each step in `before`, and after the class's own step in each of `within`.

    In each step of `clipped`, clip one layer's gradients, to no effect, and then pause rank 0.
    Returns the weights, each step's ranks, and the steps at which it rejoined.
    """
    torch.manual_seed(rank)
    model, before, within, members, rejoins = network(), set(before), set(within), {}, []
    made = make(model)
    keywords = {"min_trainers": 1, "world_size": 2, "timeout": DEADLINE_SECONDS, **keywords}
    optimizer = stepwell.ShardedOptimizer(model, made, rank=rank, resume=True, **keywords)

    def pause_once(steps):
        if step in steps:
            steps.remove(step)
            pause()

    first = made[0] if isinstance(made, list) else made
    first.register_step_post_hook(lambda *_: pause_once(within))
    while (step := optimizer.step_count) < STEPS:
        pause_once(before)
        optimizer.zero_grad()
        regression(model, rank, step)
        if step in clipped:
            torch.nn.utils.clip_grad_value_(model[0].parameters(), 1e9)
            if rank == 0:
                pause()
        try:
            optimizer.step()
            members[step] = optimizer.last_step.ranks
        except stepwell.Rejoined:
            rejoins.append(optimizer.step_count)
    optimizer.close()
    return model.state_dict(), members, rejoins


def kill_at_pause(*trainers):
    for trainer in trainers:
        trainer.wait_for_pause()
    for trainer in trainers:
        trainer.kill()


@pytest.mark.parametrize("make", [scattered, mixed])
def test_a_kill_a_newcomer_and_a_resume_give_the_bits_of_an_unbroken_run(
    make, shared, job, processes
):
    keywords = {"address": shared(2).address, "job": job}
    lost = processes.start(train, make, [2], rank=0, **keywords)
    survivor = processes.start(train, make, [4], [7], rank=1, **keywords)
    kill_at_pause(lost)
    survivor.wait_for_pause()
    # The newcomer is the lowest rank, so the job takes its weights and its state at once.
    newcomer = processes.start(train, make, [4], [7], rank=0, **keywords)
    newcomer.wait_for_pause()
    newcomer.proceed()
    survivor.proceed()
    # Both have stepped for themselves, and neither has committed that step.
    kill_at_pause(newcomer, survivor)
    weights, members, _ = processes.start(train, make, rank=0, world_size=1, **keywords).result()
    assert members == dict.fromkeys(range(7, STEPS), ZERO)
    expected = unbroken(make, [BOTH] * 2 + [ONE] * 2 + [BOTH] * 3 + [ZERO] * 3)
    (assert_matches if make is mixed else assert_same_bits)(weights, expected)


def test_the_next_rank_commits_a_step_whose_lowest_rank_dies_before_that(shared, job, processes):
    keywords = {"address": shared(2).address, "job": job}
    lost = processes.start(train, scattered, within=[3], rank=0, **keywords)
    survivor = processes.start(train, scattered, [4], rank=1, **keywords)
    kill_at_pause(lost)
    kill_at_pause(survivor)
    weights, *_ = processes.start(train, scattered, rank=0, world_size=1, **keywords).result()
    assert_same_bits(weights, unbroken(scattered, [BOTH] * 4 + [ZERO] * 6))


def test_the_ranks_of_a_step_are_those_of_its_mean(shared, job, processes):
    keywords = {"address": shared(2).address, "job": job}
    lost = processes.start(train, scattered, within=[3], rank=0, **keywords)
    survivor = processes.start(train, scattered, rank=1, **keywords)
    kill_at_pause(lost)
    _, members, _ = survivor.result()
    assert list(members.values()) == [BOTH] * 4 + [ONE] * 6


def on_shards(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


@pytest.mark.parametrize("make", [scattered, on_shards])
def test_a_step_never_has_a_part_of_a_lost_ranks_gradient(make, shared, job, processes):
    keywords = {"address": shared(2).address, "job": job, "clipped": [3]}
    lost, survivor = processes.start_ranks(2, train, make, **keywords)
    kill_at_pause(lost)
    weights, members, rejoins = survivor.result()
    expected = [BOTH] * 3 + [ONE] * 7
    (assert_matches if make is on_shards else assert_same_bits)(weights, unbroken(make, expected))
    assert (list(members.values()), rejoins) == (expected, [3])


def test_a_trainer_that_was_expelled_after_its_own_step_takes_the_jobs_state(cluster, processes):
    keywords = {"address": cluster(2, flags=["--lease", "1"]).address}
    frozen = processes.start(train, scattered, [5], [2], rank=0, **keywords)
    survivor = processes.start(train, scattered, [5], rank=1, **keywords)
    frozen.wait_for_pause()
    os.kill(frozen.pid, signal.SIGSTOP)
    survivor.wait_for_pause()
    os.kill(frozen.pid, signal.SIGCONT)
    frozen.proceed()
    frozen.wait_for_pause()
    frozen.proceed()
    survivor.proceed()
    weights, _, rejoins = frozen.result()
    assert rejoins == [5]
    assert_same_bits(weights, unbroken(scattered, [BOTH] * 3 + [ONE] * 2 + [BOTH] * 5))


@pytest.mark.parametrize("make", [scattered, schedule_free])
def test_a_rollback_takes_the_state_back_with_the_weights(make, cluster, processes, tmp_path):
    started = cluster(2, flags=["--checkpoint-storage", str(tmp_path / "checkpoints")])
    ranks = processes.start_ranks(2, train, make, [3], [6], address=started.address)
    for rank in ranks:
        rank.wait_for_pause()
    assert started.cli("checkpoint", "save").returncode == 0
    for rank in ranks:
        rank.proceed()
    for rank in ranks:
        rank.wait_for_pause()
    started.processes[1].kill()
    started.start_shard(1)
    for rank in ranks:
        rank.proceed()
    (weights, members, rejoins), (_, others, _) = (rank.result() for rank in ranks)
    assert rejoins == [3]
    steps = [{**others, **members}[step] for step in range(STEPS)]
    assert_same_bits(weights, unbroken(make, steps))


def save_in_both_modes(*, saves, **keywords):
    """Step alone, and then at each pause change the mode and save, which stores the state."""
    torch.manual_seed(0)
    model = network()
    optimizer = stepwell.ShardedOptimizer(model, made := schedule_free(model), **keywords)
    for step in range(3):
        optimizer.zero_grad()
        regression(model, 0, step)
        optimizer.step()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for change_mode in [made.eval, made.train][:saves]:
        pause()
        change_mode()
        optimizer.save_checkpoint()
    pause()
    return weights


def join_between_stores(*, saves, **keywords):
    """Pause before the first fetch of the state, and with two saves after it too."""
    fetching, fetches = TrainerSideState.fetching, itertools.count()

    @contextlib.contextmanager
    def fetching_slowly(self):
        is_first = next(fetches) == 0
        if is_first:
            pause()
        with fetching(self) as fetched:
            if is_first and saves == 2:
                pause()
            yield fetched

    model = network()
    with mock.patch.object(TrainerSideState, "fetching", fetching_slowly):
        stepwell.ShardedOptimizer(model, schedule_free(model), **keywords)
    return model.state_dict()


@pytest.mark.parametrize("saves", [1, 2])
def test_a_newcomers_weights_match_its_state_whatever_is_stored_as_it_joins(
    saves, cluster, processes, tmp_path
):
    started = cluster(1, flags=["--checkpoint-storage", str(tmp_path), "--lease", "1"])
    keywords = {"address": started.address, "job": "job", "world_size": 2, "min_trainers": 1}
    keywords["saves"] = saves
    saver = processes.start(save_in_both_modes, rank=0, **keywords)
    saver.wait_for_pause()
    newcomer = processes.start(join_between_stores, rank=1, **keywords)
    for _ in range(saves):
        newcomer.wait_for_pause()
        saver.proceed()
        saver.wait_for_pause()
        newcomer.proceed()
    weights = newcomer.result()
    saver.proceed()
    assert_matches(weights, saver.result())


def step_until_aborted(*, rank, **keywords):
    torch.manual_seed(0)
    model = network()
    optimizer = stepwell.ShardedOptimizer(model, made := scattered(model), rank=rank, **keywords)
    made.register_step_post_hook(lambda *_: (rank, optimizer.step_count) == (1, 2) and pause())

    def step_on():
        for _ in range(STEPS):
            optimizer.zero_grad()
            regression(model, rank, optimizer.step_count)
            optimizer.step()

    with pytest.raises(stepwell.Aborted):
        step_on()
    with pytest.raises(stepwell.Invalid, match=r"was dropped.*resume=True"):
        optimizer.state_dict()
    assert not made.state
    return model.state_dict()


def test_a_step_that_fails_for_good_leaves_the_weights_of_the_last(shared, job, processes):
    survivor, lost = processes.start_ranks(
        2, step_until_aborted, address=shared(2).address, job=job
    )
    lost.wait_for_pause()
    lost.kill()
    assert_same_bits(survivor.result(), unbroken(scattered, [BOTH] * 2))
