"""pull_weights gives any model one step of a job, while training goes on."""

import itertools
import os
import signal
import sys
import threading
from functools import partial

import pytest
import torch
from torch import nn

import stepwell
from harness import DEADLINE_SECONDS, wait_until
from pytorch.recipes import Recipe, assert_same_bits, joined, random_gradients, rule, zeros

# After N steps every element is -N.
COUNTER = Recipe(partial(zeros, (), (0, 8), (300_001,), (5, 7)), rule(torch.optim.SGD, lr=1.0))


@pytest.fixture
def pull(shared, job):
    return partial(
        stepwell.pull_weights, address=shared(2).address, job=job, timeout=DEADLINE_SECONDS
    )


def count(steps, **keywords):
    with joined(COUNTER, **keywords) as (model, optimizer):
        for parameter in model:
            parameter.grad = torch.ones_like(parameter)
        for _ in steps:
            optimizer.step()


def count_for_ever(**keywords):
    count(itertools.count(), **keywords)


def values(model):
    return torch.cat([parameter.flatten() for parameter in model]).unique().tolist()


def test_each_pull_is_of_one_step_while_training_runs(pull, shared, job, processes):
    processes.start(count_for_ever, address=shared(2).address, job=job)
    model, step = COUNTER.make_model(), 0
    for _ in range(5):
        wanted = step + 3
        step = pull(model, min_step=wanted)
        assert step >= wanted
        assert values(model) == [-step]


def test_a_pull_waits_for_its_step_and_says_so_if_it_never_comes(pull, shared, job):
    model, keywords = COUNTER.make_model(), {"address": shared(2).address, "job": job}
    count(range(2), **keywords)
    with pytest.raises(stepwell.Timeout, match=r"step"):
        pull(model, min_step=3, timeout=0.3)
    assert values(model) == [0]
    steps = []
    reader = threading.Thread(target=lambda: steps.append(pull(model, min_step=3)))
    reader.start()
    count(range(1), resume=True, **keywords)
    reader.join()
    assert (steps, values(model)) == ([3], [-3])


def convolutions(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3))
    model[2].weight = model[0].weight
    model.register_buffer("constant", torch.ones(1).expand(4))
    return model


def untied():
    model = convolutions(1)
    model[2].weight = nn.Parameter(model[0].weight.clone())
    return model


@torch.inference_mode()
def made_for_inference():
    return convolutions(1).to(memory_format=torch.channels_last)


def test_any_form_of_the_model_gets_the_weights(pull, wrap, monkeypatch):
    model = convolutions(0)
    optimizer = wrap(model)
    model(torch.randn(2, 4, 5, 5))
    random_gradients(model, 0, 0)
    optimizer.step()
    monkeypatch.setenv("WORLD_SIZE", "8")
    forms = [
        convolutions(1),
        convolutions(1).to(memory_format=torch.channels_last),
        convolutions(1).bfloat16(),
        nn.Sequential(nn.Conv2d(4, 4, 3).double()),
        convolutions(1)[:1],
        untied(),
        made_for_inference(),
    ]
    for form in forms:
        assert pull(form) == 1
        expected = {
            name: model.state_dict()[name].to(each) for name, each in form.state_dict().items()
        }
        assert_same_bits(form.state_dict(), expected)
    inner = convolutions(1)
    pull(torch.compile(inner, backend="eager"))
    assert_same_bits(inner.state_dict(), model.state_dict())


def test_a_read_that_is_not_strict_says_what_it_left(pull, wrap, caplog):
    trained = nn.ModuleDict({"trunk": nn.Linear(2, 3)})
    wrap(trained)
    reader = nn.ModuleDict({"head": nn.BatchNorm1d(3), "trunk": nn.Linear(2, 3)})
    with pytest.raises(stepwell.Error, match=r"head\.weight.*strict"):
        pull(reader)
    pull(reader, strict=False)
    assert_same_bits(reader.trunk.state_dict(), trained.trunk.state_dict())
    assert_same_bits(reader.head.state_dict(), nn.BatchNorm1d(3).state_dict())
    assert "unchanged: head.weight, head.bias, head.running_mean" in caplog.text
    reader.trunk = nn.Linear(2, 4)
    with pytest.raises(stepwell.Error, match=r"trunk\.weight"):
        pull(reader, strict=False)


def test_a_graph_that_saved_the_old_weights_is_refused(pull, wrap):
    wrap(zeros((3,)))
    model = zeros((3,))
    loss = model[0].square().sum()
    pull(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_wrong_model_or_argument_is_refused_by_name(pull, wrap):
    wrap(nn.Linear(2, 3))
    for model, keywords, message in [
        (nn.Linear(3, 2), {}, r"\[2, 3\] 'weight' here"),
        (nn.ParameterDict({"other": torch.ones(1)}), {}, "other"),
        (nn.Linear(2, 3, device="meta"), {}, "weight is on meta.*to_empty"),
        ({}, {}, "the model is a dict"),
        (nn.Linear(2, 3), {"min_step": -1}, "min_step is -1"),
        (nn.Linear(2, 3), {"address": None}, "STEPWELL_ADDRESS"),
    ]:
        with pytest.raises(stepwell.Error, match=message):
            pull(model, **keywords)


def pull_until_interrupted(**keywords):
    model, pull = zeros(()), stepwell.pull_weights
    main = threading.main_thread().ident

    def interrupt():
        wait_until(lambda: is_waiting(main))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    pull(model, min_step=1, **keywords)


def is_waiting(thread):
    """Whether the thread is in the library, and has been told that its call is pending."""
    frame = sys._current_frames()[thread]
    return (
        frame.f_code.co_name == "_poll" and frame.f_locals["function"].__name__ == "stepwell_wait"
    )


def test_ctrl_c_interrupts_a_pull(shared, job, processes):
    with pytest.raises(KeyboardInterrupt):
        processes.start(pull_until_interrupted, address=shared(2).address, job=job).result()
