"""With min_trainers a job outlives its lost trainers, pauses with too few, and takes newcomers."""

import os
import signal

import pytest

import stepwell
from harness import wait_until
from pytorch.processes import pause
from pytorch.recipes import Recipe, assert_matches, assert_same_bits, joined, reference, train

RECIPE = Recipe()
CLIPPED = Recipe(clips=((1.0, 2.0),))


def take_part(pause_before=None, *, rank, recipe=RECIPE, **keywords):
    """Return the last weights, and the members of each step that this trainer made."""
    members = []
    with joined(recipe, rank=rank, **keywords) as (model, optimizer):
        while optimizer.step_count < recipe.steps:
            if optimizer.step_count == pause_before:
                pause()
            recipe.backward(model, rank, optimizer.step_count)
            for clip in recipe.clips:
                optimizer.clip_grad_norm_(*clip)
            optimizer.step()
            members.append(optimizer.last_step.ranks)
    return model.state_dict(), members


def ranks_in(cluster):
    return [trainer["rank"] for trainer in (cluster.job() or {}).get("trainers", [])]


@pytest.fixture
def start(processes):
    """`start(cluster, rank, ...)` starts one of three ranks, of which the job needs two."""

    def start_rank(cluster, rank, pause_before=None, **keywords):
        keywords |= {"address": cluster.address, "world_size": 3, "min_trainers": 2}
        keywords.setdefault("job", "default")
        return processes.start(take_part, pause_before, rank=rank, **keywords)

    return start_rank


def start_all(start, cluster, pauses, **keywords):
    """Return three ranks, once those with a step in `pauses` have stopped before it."""
    ranks = [start(cluster, rank, pauses.get(rank), **keywords) for rank in range(3)]
    for rank in pauses:
        ranks[rank].wait_for_pause()
    return ranks


def assert_follow_their_members(results, recipe=RECIPE):
    """Assert that the weights match the steps' members. The first result must have every step."""
    weights, members = results[0]
    assert_matches(weights, reference(recipe, members=members).weights)
    for other_weights, other_members in results[1:]:
        assert other_members == members[-len(other_members) :]
        assert_same_bits(other_weights, weights)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_survivors_go_on_without_a_lost_trainer(fate, transport, cluster, start):
    started = cluster(2, flags=["--lease", "2"])
    first, lost, last = start_all(start, started, {1: 2}, transport=transport)
    wait_until(lambda: started.job()["late_ranks"] == [1])
    os.kill(lost.pid, fate)
    results = [first.result(), last.result()]
    assert results[0][1] == [(0, 1, 2)] * 2 + [(0, 2)] * 4
    assert_follow_their_members(results)


@pytest.mark.parametrize("recipe", [RECIPE, CLIPPED], ids=["plain", "clipped"])
def test_too_few_pause_in_plain_sight_until_a_newcomer_joins(recipe, cluster, start):
    started = cluster(2)
    survivor, *lost = start_all(start, started, {1: 2, 2: 2}, recipe=recipe)
    for rank in lost:
        rank.kill()
    wait_until(lambda: ranks_in(started) == [0])
    job = wait_until(lambda: "min_trainers is 2" in (job := started.job())["waiting_for"] and job)
    assert (int(job["step"]), job["min_trainers"], job["late_ranks"]) == (2, 2, [1, 2])
    newcomer = start(started, 2, recipe=recipe)
    results = [survivor.result(), newcomer.result()]
    assert results[0][1] == [(0, 1, 2)] * 2 + [(0, 2)] * 4
    assert_follow_their_members(results, recipe)


def test_a_newcomer_joins_a_job_that_is_running(cluster, start):
    started = cluster(2)
    first, lost, last = start_all(start, started, {1: 1})
    # Frozen, the last rank holds the job at this step until the newcomer is in.
    os.kill(last.pid, signal.SIGSTOP)
    lost.kill()
    wait_until(lambda: ranks_in(started) == [0, 2])
    newcomer = start(started, 1)
    wait_until(lambda: ranks_in(started) == [0, 1, 2])
    os.kill(last.pid, signal.SIGCONT)
    results = [first.result(), last.result(), newcomer.result()]
    assert results[0][1][-1] == (0, 1, 2)
    assert_follow_their_members(results)


def test_it_resumes_unless_told_not_to(shared, job):
    keywords = {"address": shared(2).address, "job": job, "min_trainers": 1}
    train(Recipe(steps=2), **keywords)
    with pytest.raises(stepwell.Exists):
        train(RECIPE, resume=False, **keywords)
    assert_matches(train(RECIPE, **keywords), reference(RECIPE))


def fork_and_die(gate, **keywords):
    """As a DataLoader's worker does, the child keeps its parent's connections open."""
    with joined(RECIPE, **keywords):
        if os.fork() == 0:
            gate.read_text()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_is_seen_though_a_forked_child_lives_on(cluster, start, processes, tmp_path):
    started = cluster(2, flags=["--lease", "3600"])
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    keywords = {"address": started.address, "job": "default", "world_size": 3, "min_trainers": 2}
    processes.start(fork_and_die, gate, rank=1, **keywords)
    survivors = [start(started, rank) for rank in (0, 2)]
    try:
        wait_until(lambda: "rank 1" in started.logs() and "its process has ended" in started.logs())
    finally:
        gate.write_text("")
    results = [survivor.result() for survivor in survivors]
    assert set(results[0][1]) == {(0, 2)}
    assert_follow_their_members(results)
