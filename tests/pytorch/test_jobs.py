"""A job's life: where its settings come from, resuming it, sharing a cluster, and leaving."""

import gc
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import harness
import stepwell
from harness import wait_until
from pytorch.processes import pause
from pytorch.recipes import (
    Recipe,
    assert_all_match,
    assert_matches,
    assert_same_bits,
    joined,
    network,
    random_gradients,
    reference,
    rule,
    tensors,
    train,
)


def test_a_second_run_must_resume_or_delete(shared, job):
    keywords = {"address": shared(2).address, "job": job}
    first = train(Recipe(), **keywords)
    with pytest.raises(stepwell.Exists, match=r"resume.*stepwell delete"):
        train(Recipe(), **keywords)
    assert shared(2).cli("delete", "--job", job).returncode == 0
    assert_same_bits(train(Recipe(), **keywords), first)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_resumed_run_equals_an_unbroken_one(transport, shared, job, processes):
    run = partial(processes.run_ranks, 2, train, address=shared(2).address, transport=transport)
    run(Recipe(steps=3), job=job)
    resumed = run(Recipe(steps=6), job=job, resume=True)
    assert_same_bits(resumed, run(Recipe(steps=6), job=f"{job}-unbroken"))


def test_resuming_logs_the_step(wrap, caplog):
    optimizer = wrap(network())
    for _ in range(17):
        optimizer.step()
    optimizer.close()
    with caplog.at_level("INFO", logger="stepwell"):
        assert wrap(network(), resume=True).step_count == 17
    assert "step 17" in caplog.text


def train_as_the_environment_says(recipe, rank):
    model = recipe.make_model(rank)
    optimizer = stepwell.ShardedOptimizer(model, recipe.optimizer(model))
    for step in range(optimizer.step_count, recipe.steps):
        recipe.backward(model, rank, step)
        optimizer.step()
    optimizer.close()
    return model.state_dict()


def train_in_a_process_group(recipe, rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    try:
        return train_as_the_environment_says(recipe, rank)
    finally:
        torch.distributed.destroy_process_group()


def test_defaults_come_from_the_environment(shared, job, processes):
    env = {"STEPWELL_ADDRESS": shared(2).address, "STEPWELL_JOB": job, "WORLD_SIZE": "2"}
    for recipe, resume in ((Recipe(steps=2), {}), (Recipe(steps=4), {"STEPWELL_RESUME": "1"})):
        start = partial(processes.start, train_as_the_environment_says, recipe)
        for rank in [start(rank, env={**env, **resume, "RANK": str(rank)}) for rank in range(2)]:
            assert_matches(rank.result(), reference(recipe, 2).weights)
    assert int(shared(2).job(job)["step"]) == 4


def test_a_process_group_outranks_the_environment(shared, job, processes, tmp_path):
    env = {"STEPWELL_ADDRESS": shared(2).address, "STEPWELL_JOB": job, "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"RANK": "0", "WORLD_SIZE": "1"}
    start = partial(processes.start, train_in_a_process_group, Recipe(), env=env)
    for rank in [start(rank, tmp_path / "store") for rank in range(2)]:
        assert_matches(rank.result(), reference(Recipe(), 2).weights)


def test_jobs_on_one_cluster_do_not_touch(shared, job, processes):
    recipes = {
        1: Recipe(network, rule(torch.optim.SGD, lr=0.1), steps=30),
        2: Recipe(steps=10),
        3: Recipe(optimizer=rule(torch.optim.Adam, lr=0.01), clips=((1.0, 2.0),)),
    }
    start = partial(processes.start_ranks, address=shared(2).address)
    jobs = {size: start(size, train, recipes[size], job=f"{job}-{size}") for size in recipes}
    for size, ranks in jobs.items():
        assert_all_match([rank.result() for rank in ranks], recipes[size])


def test_a_job_is_open_once_in_a_process(wrap, job):
    first = wrap(network())
    with pytest.raises(stepwell.Invalid, match=job):
        wrap(network())
    other = wrap(network(), job=f"{job}-other")
    first.step()
    assert (first.step_count, other.step_count) == (1, 0)


def test_a_closed_optimizer_refuses_to_step_but_still_reports(wrap):
    optimizer = wrap(network())
    assert optimizer.last_step.applied is False
    optimizer.step()
    optimizer.close()
    with pytest.raises(stepwell.Invalid, match="closed"):
        optimizer.step()
    assert (optimizer.step_count, optimizer.last_step) == (1, (True, (0,)))


def test_a_collected_optimizer_leaves_its_job(shared, job):
    model = network()
    model.optimizer = stepwell.ShardedOptimizer(
        model, torch.optim.SGD(model.parameters()), address=shared(2).address, job=job
    )
    model.optimizer.step()
    assert shared(2).job(job)["phase"] == "PHASE_TRAINING"
    del model
    gc.collect()
    wait_until(lambda: shared(2).job(job)["phase"] == "PHASE_IDLE")


def servers_under(pid):
    """The live stepwell-server processes whose parent is `pid`."""
    pattern = re.compile(rf"\d+ \(stepwell-server\) [^Z] {pid} ")
    return [path for path in Path("/proc").glob("[0-9]*/stat") if pattern.match(read(path))]


def read(path):
    """A process's file, or nothing if the process has gone."""
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def has_ended(stat):
    return not re.search(r"\(stepwell-server\) [^Z]", read(stat))


def test_a_lone_trainer_needs_no_cluster():
    assert_matches(train(Recipe()), reference(Recipe()))


def open_then_close():
    with joined(Recipe()):
        pause()
    pause()


@pytest.mark.parametrize("ending", ["proceed", "kill"])
def test_a_private_shard_ends_with_its_trainer(ending, processes):
    trainer = processes.start(open_then_close)
    trainer.wait_for_pause()
    (server,) = servers_under(trainer.pid)
    getattr(trainer, ending)()
    wait_until(lambda: has_ended(server))


def loader_backward(model, rank, step):
    """Fork workers anew for each step, so that they start and exit beside a live trainer."""
    batches = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    assert [batch.item() for batch in batches] == [0, 1, 2, 3]
    random_gradients(model, rank, step)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_forked_data_loaders_do_no_harm(transport, shared, job, processes):
    recipe = Recipe(backward=loader_backward, steps=3)
    keywords = {"address": shared(2).address, "job": job, "transport": transport}
    outcomes = processes.run_ranks(2, train, recipe, **keywords)
    assert_all_match(outcomes, recipe._replace(backward=random_gradients))


FORK_AND_EXIT = """
import os, sys, torch, stepwell

model = torch.nn.Linear(2, 2)
optimizer = stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters()))
if os.fork() == 0:
    try:
        optimizer.step()
    except stepwell.Error as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0
optimizer.step()
"""


def test_exit_closes_the_optimizer_but_a_forked_childs_exit_does_not(cluster):
    started = cluster()
    env = {"STEPWELL_ADDRESS": started.address, "PYTHONPATH": harness.PYTHON_PATH}
    result = harness.run(sys.executable, "-c", FORK_AND_EXIT, env=env)
    assert result.returncode == 0, result.stderr
    assert "fork" in result.stdout
    wait_until(lambda: started.job()["phase"] == "PHASE_IDLE")
    assert (int(started.job()["step"]), started.status()["problems"]) == (1, [])


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def growth_from_training(elements, **keywords):
    model = tensors((elements,))
    model[0].grad = torch.ones(elements)
    wrapped = torch.optim.AdamW(model.parameters())
    before = private_bytes()
    sharded = stepwell.ShardedOptimizer(model, wrapped, **keywords)
    for _ in range(3):
        sharded.step()
    return private_bytes() - before


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_trainer_holds_no_optimizer_state(transport, cluster, processes):
    elements, started = 2**24, cluster()
    keywords = {"address": started.address, "transport": transport}
    growth = processes.start(growth_from_training, elements, **keywords).result()
    # AdamW's moments would take 8 bytes for each element.
    assert growth < 2 * elements
    assert int(started.job()["shard_bytes"][0]) == 12 * elements
