"""What Stepwell 0.1.0 saved resumes, and gives what an unbroken run gives.

The files in stored/ were written by `store` below, under that release. They never change.
"""

import contextlib
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import stepwell
from pytorch.recipes import assert_matches

STORED = Path(__file__).with_name("stored")
WARMUP_STEPS, LAST_STEP = 3, 10
SAVED_AT = {"in-warm-up": 2, "at-its-end": 3, "later": 6}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def start_local_sgd(model, **keywords):
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = stepwell.LocalSGD(model, inner, every=2, warmup_steps=WARMUP_STEPS, **keywords)
    return contextlib.closing(optimizer)


def start_sharded(model, **keywords):
    inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    return contextlib.closing(stepwell.ShardedOptimizer(model, inner, **keywords))


def train(model, optimizer, last_step):
    for step in range(optimizer.step_count, last_step):
        optimizer.zero_grad()
        inputs = torch.arange(8.0).view(4, 2).add(step).sin()
        model(inputs)[0].sum().backward()
        optimizer.step()
    return model.state_dict()


def store():
    """Run with STEPWELL_CHECKPOINT_STORAGE set to stored/."""
    for job, step in SAVED_AT.items():
        with start_local_sgd(model := make_model(), job=job) as optimizer:
            train(model, optimizer, step)
            optimizer.save_checkpoint(extra=b"kept")
            torch.save((model.state_dict(), optimizer.state_dict()), STORED / f"{job}.pt")
    with start_sharded(model := nn.DataParallel(make_model()), job="wrapped") as optimizer:
        train(model, optimizer, 2)
        optimizer.save_checkpoint()


@pytest.fixture
def storage(tmp_path):
    return ["--checkpoint-storage", str(shutil.copytree(STORED, tmp_path / "stored"))]


@pytest.fixture
def unbroken(shared, job):
    def run(start):
        with start(model := make_model(), address=shared(2).address, job=job) as optimizer:
            return train(model, optimizer, LAST_STEP)

    return run


@pytest.mark.parametrize("name", SAVED_AT)
def test_a_checkpoint_of_local_sgd_resumes_and_so_does_the_next(name, storage, cluster, unbroken):
    for first, last in ((SAVED_AT[name], 8), (8, LAST_STEP)):
        started = cluster(2, flags=storage)
        keywords = {"address": started.address, "job": name, "resume": True}
        with start_local_sgd(model := make_model(), **keywords) as optimizer:
            assert (optimizer.step_count, optimizer.progress.extra) == (first, b"kept")
            weights = train(model, optimizer, last)
            optimizer.save_checkpoint(extra=b"kept")
        for shard in started.processes:
            shard.kill()
    assert_matches(weights, unbroken(start_local_sgd))


@pytest.mark.parametrize("name", SAVED_AT)
def test_a_checkpoint_of_local_sgd_gives_the_bits_in_its_file(name, storage, cluster):
    stored = safetensors.torch.load_file(STORED / name / "00000001" / "shard-0.safetensors")
    keywords = {"address": cluster(2, flags=storage).address, "job": name, "resume": True}
    with start_local_sgd(model := make_model(), **keywords):
        for key, tensor in model.state_dict().items():
            assert torch.equal(tensor.flatten(), stored[f"weights/{key}/0"]), key


@pytest.mark.parametrize("name", SAVED_AT)
def test_a_state_dict_of_local_sgd_loads(name, shared, job, unbroken):
    weights, state = torch.load(STORED / f"{name}.pt")
    keywords = {"address": shared(2).address, "job": f"{job}-loaded"}
    with start_local_sgd(model := make_model(), **keywords) as optimizer:
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert optimizer.step_count == SAVED_AT[name]
        assert_matches(train(model, optimizer, LAST_STEP), unbroken(start_local_sgd))


def test_a_checkpoint_with_a_wrappers_names_resumes_and_is_read(storage, cluster, unbroken):
    keywords = {"address": cluster(2, flags=storage).address, "job": "wrapped"}
    model, reader = make_model(), make_model()
    with start_sharded(nn.DataParallel(model), resume=True, **keywords) as optimizer:
        assert optimizer.step_count == 2
        assert_matches(train(model, optimizer, LAST_STEP), unbroken(start_sharded))
        stepwell.pull_weights(reader, **keywords)
    assert_matches(reader.state_dict(), model.state_dict())
