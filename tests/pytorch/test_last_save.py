"""A private shard's last save holds the program's work, or its failure is the program's error."""

import contextlib
import copy
import shutil
import sys

import pytest
import torch

import harness
import stepwell

SCRIPT = """
import os, shutil, torch, stepwell
model = torch.nn.Linear(2, 2)
optimizer = stepwell.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
model(torch.ones(2)).sum().backward()
optimizer.step()
shutil.rmtree(storage := os.environ["STEPWELL_CHECKPOINT_STORAGE"])
open(storage, "w").close()
"""


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CHECKPOINT_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setenv("STEPWELL_STOP_SECONDS", "0")
    monkeypatch.setenv("PYTHONPATH", str(harness.ROOT / "client/python"))
    return tmp_path / "storage"


def resume(model=None, **keywords):
    model = model or torch.nn.Linear(2, 2)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, stepwell.ShardedOptimizer(model, sgd, resume=True, **keywords)


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return model.weight.detach().clone()


def assert_resumes_with(weight, step):
    model, optimizer = resume()
    optimizer.close()
    assert optimizer.step_count == step
    assert torch.equal(model.weight, weight)


def test_close_raises_and_still_lets_go_of_the_model():
    names = {}
    exec(SCRIPT, names)
    with pytest.raises(stepwell.DataLoss, match="the last save failed"):
        names["optimizer"].close()
    names["optimizer"].close()
    names["model"](torch.ones(2)).sum().backward()


def test_a_program_that_never_closes_exits_with_1():
    result = harness.run(sys.executable, "-c", SCRIPT)
    assert (result.returncode, "the last save failed" in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize("scope", ["{}", "globals()"])
def test_a_forked_child_that_never_closes_exits_with_1(scope):
    script = f"""
import gc, multiprocessing, sys
def work():
    exec({SCRIPT!r}, {scope})
    gc.collect()
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
sys.exit(child.exitcode)
"""
    result = harness.run(sys.executable, "-c", script)
    assert (result.returncode, "the last save failed" in result.stderr) == (1, True), result.stderr


def test_a_second_optimizer_does_not_resume_over_the_first():
    model, optimizer = resume()
    train(model, optimizer, 2)
    optimizer.save_checkpoint()
    weight = train(model, optimizer, 2)
    with pytest.raises(stepwell.Invalid, match="already open in this process"):
        resume(model)
    resume(job="another")[1].close()
    optimizer.close()
    assert_resumes_with(weight, 4)


@pytest.mark.parametrize("mishap", ["removed", "truncated"])
def test_a_job_whose_checkpoint_is_lost_is_saved_again_at_the_end(storage, mishap):
    model, optimizer = resume()
    weight = train(model, optimizer, 2)
    optimizer.save_checkpoint()
    if mishap == "removed":
        shutil.rmtree(storage)
    else:
        next(storage.glob("*/*/shard-0.safetensors")).write_bytes(b"")
    optimizer.close()
    assert_resumes_with(weight, 2)


def test_an_exit_with_a_failure_leaves_swapped_weights_out():
    model, optimizer = resume()
    weight = train(model, optimizer, 2)
    model.weight.data.zero_()
    with pytest.raises(SystemExit), contextlib.closing(optimizer):
        sys.exit(143)
    assert_resumes_with(weight, 2)


def test_the_progress_of_steps_that_a_load_undoes_is_dropped():
    model, optimizer = resume()
    train(model, optimizer, 2)
    earlier = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, 2)
    optimizer.save_checkpoint(extra=b"step 4")
    optimizer.load_state_dict(earlier)
    assert optimizer.progress is None
    optimizer.close()
    _, optimizer = resume()
    optimizer.close()
    assert (optimizer.step_count, optimizer.progress) == (2, None)
