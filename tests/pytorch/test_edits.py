"""Edits of weights in any layout and type, in saved jobs, and in jobs that trainers join."""

import contextlib
import math
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD

import harness
import stepwell
from harness import wait_until
from pytorch.recipes import (
    Recipe,
    assert_matches,
    assert_same_bits,
    joined,
    random_gradients,
    rule,
    tensors,
    zeros,
)

PLAIN_SGD = rule(SGD, lr=0.1)

LAYOUTS = {
    "scalar": lambda: torch.tensor(2.0),
    "matrix": lambda: torch.randn(300, 301),
    "bfloat16": lambda: torch.randn(5000).bfloat16(),
    "channels_last": lambda: torch.randn(8, 4, 3, 3).to(memory_format=torch.channels_last),
    "gaps": lambda: torch.randn(60, 60)[:, :50:2],
}


def stepped(wrap, model, **keywords):
    optimizer = wrap(model, **keywords)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_clamp_through_data_is_taken(layout, transport, wrap):
    torch.manual_seed(0)
    model = nn.ParameterList([LAYOUTS[layout](), torch.randn(9)])
    optimizer = stepped(wrap, model, transport=transport)
    clamped = model[0].data.clamp_(-0.5, 0.5).clone()
    optimizer.step()
    assert_matches(model[0].data, clamped - 1)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_one_bit_of_any_element_is_seen(transport, wrap):
    model = zeros((70_001,))
    optimizer = wrap(model, SGD(model.parameters(), lr=0.0), transport=transport)
    model[0].grad = torch.ones(70_001)
    for position in (0, 1023, 1024, 33_333, 70_000):
        # So many steps with no edit let the tensor move back to shared memory.
        for _ in range(2**7 if position == 70_000 else 1):
            optimizer.step()
        model[0].data.view(torch.int32)[position] = 1 << 23
        optimizer.step()
    assert model[0].nonzero().flatten().tolist() == [0, 1023, 1024, 33_333, 70_000]


def test_an_edit_keeps_the_bits_that_the_wire_drops_from_the_other_elements(wrap):
    model = nn.ParameterList([torch.ones(2)])
    optimizer = wrap(model, SGD(model.parameters(), lr=2**-12), weight_dtype=torch.bfloat16)
    model[0].grad = torch.ones_like(model[0])
    for _ in range(64):
        optimizer.step()
        model[0].data[1] = 7.0 if model[0][1] < 6 else 5.0
    assert model[0][0] == 1 - 2**-6


def test_weights_that_are_put_back_or_are_nan_are_no_edit(wrap):
    model = nn.ParameterList([torch.tensor([1.0, math.nan])])
    optimizer = stepped(wrap, model)
    kept = model[0].data.clone()
    model[0].data.zero_()
    model[0].data.copy_(kept)
    optimizer.step()
    assert model[0][0] == -1.0


def test_a_model_loaded_through_data_after_the_state_is_taken(wrap):
    model = zeros((3,))
    optimizer = stepped(wrap, model)
    optimizer.load_state_dict(optimizer.state_dict())
    model[0].data.fill_(5.0)
    optimizer.step()
    assert model[0].tolist() == [4.0] * 3


def test_weights_whose_memory_is_freed_under_them_are_not_read_there(wrap):
    model = zeros((2**23,))  # so large that malloc gives it back to the system
    optimizer = wrap(model, transport="grpc")
    model.share_memory()
    optimizer.push_weights()
    model[0].data[:4093] = 1.0
    model[0].grad = torch.zeros(2**23)
    optimizer.step()
    assert model[0].sum() == 4093


# ---- What is saved


def average_and_clamp(model):
    model[1].data.lerp_(model[0].data, 0.5)
    model[0].data.clamp_(min=-2.5)


@pytest.mark.parametrize("saver", ["the script", "the period"])
def test_a_checkpoint_has_the_edits_that_follow_its_step(saver, cluster, wrap, tmp_path):
    period = ["--checkpoint-every-steps", "4"] * (saver == "the period")
    storage = ["--checkpoint-storage", str(tmp_path)]
    started = cluster(2, flags=[*storage, *period])
    model = zeros((3000,), (3000,))
    model[1].requires_grad_(False)
    optimizer = wrap(model, address=started.address, job="run")
    model[0].grad = torch.ones(3000)
    for _ in range(4):
        optimizer.step()
        average_and_clamp(model)
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    if period:
        optimizer.step()
        wait_until(lambda: int((started.job("run")["checkpoint"] or {}).get("id", 0)))
    else:
        optimizer.save_checkpoint()
    for shard in started.processes:
        shard.kill()
    optimizer.close()

    model, restarted = zeros((3000,), (3000,)), cluster(1, flags=storage)
    assert wrap(model, address=restarted.address, job="run", resume=True).step_count == 4
    assert_same_bits(model.state_dict(), expected)


def test_a_periodic_checkpoint_is_made_again_for_an_edit_that_it_did_not_expect(
    cluster, wrap, tmp_path
):
    storage = ["--checkpoint-storage", str(tmp_path)]
    started = cluster(2, flags=[*storage, "--checkpoint-every-steps", "2"])
    model = zeros((3000,))
    optimizer = stepped(wrap, model, address=started.address, job="run")
    optimizer.step()
    optimizer.set_progress()

    def newest():
        return int((started.job("run")["checkpoint"] or {}).get("id", 0))

    wait_until(newest)
    first = newest()
    model[0].data.fill_(7.0)
    optimizer.step()
    wait_until(lambda: newest() > first)
    for shard in started.processes:
        shard.kill()
    optimizer.close()

    model, restarted = zeros((3000,)), cluster(1, flags=storage)
    assert wrap(model, address=restarted.address, job="run", resume=True).step_count == 2
    assert model[0].unique().tolist() == [7]


def test_a_save_after_a_reset_of_the_state_keeps_an_edit_of_the_weights(wrap, ranks, job):
    model, reader = zeros((3000,)), zeros((3000,))
    momentum = SGD(model.parameters(), lr=1.0, momentum=0.5)
    optimizer = wrap(model, momentum, address=ranks.address)
    model[0].grad = torch.ones(3000)
    optimizer.step()
    model[0].data.fill_(7.0)
    optimizer.state.clear()
    optimizer.save_checkpoint()
    stepwell.pull_weights(reader, ranks.address, job)
    assert torch.cat([model[0], reader[0]]).unique().tolist() == [7]


def test_an_export_has_the_last_edits_of_a_script_that_has_ended(ranks, wrap, job, tmp_path):
    model = zeros((3,), (3,))
    model[1].requires_grad_(False)
    optimizer = stepped(wrap, model, address=ranks.address)
    average_and_clamp(model)
    model[0].data[0] = 9
    optimizer.close()
    flags = ["--address", ranks.address, "--job", job, "--output", tmp_path / "weights.safetensors"]
    exported = harness.run(harness.CLI, "export", *flags)
    assert exported.returncode == 0, exported.stderr
    assert_same_bits(load_file(tmp_path / "weights.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize("is_interactive", [False, True])
def test_a_script_that_fails_leaves_its_last_edit_out(
    is_interactive, ranks, wrap, job, monkeypatch, caplog
):
    model = zeros((3,))
    optimizer = stepped(wrap, model, address=ranks.address)
    model[0].data[0] = 9
    monkeypatch.setattr(sys, "last_value", ZeroDivisionError(), raising=False)
    if is_interactive:
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    optimizer.close()
    stepwell.pull_weights(model, ranks.address, job)
    assert model[0][0] == (9 if is_interactive else -1)
    assert ("closed after ZeroDivisionError" in caplog.text) != is_interactive


def test_the_end_of_an_iterator_is_no_failure(ranks, wrap, job):
    model = zeros((3,))
    optimizer = stepped(wrap, model, address=ranks.address)
    model[0].data[0] = 9
    try:
        next(iter([]))
    except StopIteration:
        optimizer.close()
    stepwell.pull_weights(model, ranks.address, job)
    assert model[0][0] == 9


def test_weights_that_were_swapped_in_for_a_save_do_not_stay_in_the_job(wrap, ranks):
    model = zeros((3,))
    optimizer = stepped(wrap, model, address=ranks.address)
    # Many times, as a step's gradients take the place in shared memory of what was just stored.
    for step in range(1, 80):
        model[0].data.fill_(5.0)
        optimizer.save_checkpoint()
        model[0].data.fill_(-step)
        optimizer.step()
        assert model[0].tolist() == [-step - 1] * 3


@pytest.mark.parametrize("weight_dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", ["step", "save_checkpoint"])
def test_a_restore_undoes_an_edit_that_the_job_has_yet_to_take(
    call, weight_dtype, cluster, wrap, tmp_path
):
    started = cluster(flags=["--checkpoint-storage", str(tmp_path)])
    model = zeros((3000,), (3,))
    optimizer = stepped(wrap, model, address=started.address, job="run", weight_dtype=weight_dtype)
    optimizer.save_checkpoint()
    optimizer.step()
    assert started.cli("checkpoint", "restore", "--job", "run").returncode == 0
    for parameter in model:
        parameter.data[0] = 9
    with pytest.raises(stepwell.Rejoined):
        getattr(optimizer, call)(), optimizer.step()
    assert torch.cat(list(model)).unique().tolist() == [-1]
    optimizer.step()
    assert torch.cat(list(model)).unique().tolist() == [-2]


# ---- Newcomers


def clamp_then_step(pushes, **keywords):
    """An elastic job that edits its weights in every step."""
    recipe = Recipe(partial(tensors, (500,)), PLAIN_SGD)
    with joined(recipe, job="default", min_trainers=1, **keywords) as (model, optimizer):
        together = 0
        while together < 3:
            model[0].data.clamp_(-0.5, 0.5)
            if pushes:
                optimizer.push_weights()
            assert model[0].abs().max() <= 0.5
            random_gradients(model, keywords["rank"], optimizer.step_count)
            with contextlib.suppress(stepwell.Rejoined):
                optimizer.step()
                together += len(optimizer.last_step.ranks) == 2
        return model.state_dict()


@pytest.mark.parametrize("pushes", [False, True])
def test_a_newcomer_joins_trainers_that_edit_before_each_step(pushes, cluster, processes):
    started = cluster(flags=["--lease", "1"])
    start = partial(processes.start, clamp_then_step, pushes, address=started.address, world_size=2)
    established = start(rank=1)
    wait_until(lambda: int((started.job() or {"step": 0})["step"]) > 2)
    assert_matches(start(rank=0).result(), established.result())


def count_down(resets, **keywords):
    """Return the weight plus the count of steps, which is 0 unless the job has been reset."""
    recipe = Recipe(partial(zeros, (3000,)), rule(SGD, lr=1.0))
    with joined(recipe, job="default", min_trainers=1, **keywords) as (model, optimizer):
        if resets:
            model[0].data.fill_(7.0)
        together = 0
        while together < 3:
            model[0].grad = torch.ones(3000)
            with contextlib.suppress(stepwell.Rejoined):
                optimizer.step()
                together += len(optimizer.last_step.ranks) == 2
        return (model[0] + optimizer.step_count).unique().tolist()


def test_a_newcomers_own_edit_does_not_reset_the_job(cluster, processes):
    started = cluster(flags=["--lease", "1"])
    start = partial(processes.start, count_down, address=started.address, world_size=2)
    established = start(False, rank=1)
    wait_until(lambda: int((started.job() or {"step": 0})["step"]) > 2)
    newcomer = start(True, rank=0)
    assert newcomer.result() == established.result() == [0]
    assert "its own weights are not loaded" in newcomer.log()
