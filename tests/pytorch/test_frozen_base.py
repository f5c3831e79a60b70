"""A PEFT model's frozen base stays out of the job, and no trainer goes on with another base."""

import copy

import pytest
import torch
from torch import nn

import stepwell
from pytorch import samples
from pytorch.recipes import assert_matches, seeded
from stepwell._frozen_base import FrozenBase


def lora_model(seed=0, head_seed=0):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    # The odd sizes leave the tensors with bytes that fill no whole word.
    layers = [nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh()]
    torch.manual_seed(head_seed)
    base = nn.Sequential(*layers, nn.Linear(7, 3))
    return get_peft_model(base, LoraConfig(r=2, target_modules=["0"], modules_to_save=["4"]))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(4, 5, generator=seeded(0, step))).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@pytest.fixture
def join(wrap):
    return lambda model, **keywords: wrap(model, adamw(model), ignore=FrozenBase(model), **keywords)


def test_the_adapter_resumes_and_is_read_without_its_base(join, shared, job):
    model = lora_model()
    plain = copy.deepcopy(model)
    train(plain, adamw(plain), range(6))
    train(model, optimizer := join(model), range(3))
    optimizer.close()

    # A new head is random in each process, and the job supplies it.
    model = lora_model(head_seed=1)
    train(model, join(model, resume=True), range(3, 6))
    assert_matches(model.state_dict(), plain.state_dict())

    reader = lora_model(seed=1, head_seed=2)
    base = {name: reader.get_parameter(name).clone() for name in FrozenBase(reader)}
    assert len(base) == 4
    assert stepwell.pull_weights(reader, shared(2).address, job) == 6
    assert_matches(reader.state_dict(), plain.state_dict() | base)

    reader.base_model.model.append(nn.Linear(3, 3))
    with pytest.raises(stepwell.Invalid, match=r"no values for .*5\.weight"):
        stepwell.pull_weights(reader, shared(2).address, job)


def test_another_base_is_refused_and_leaves_the_job_alone(join):
    model, other = lora_model(), lora_model()
    train(model, optimizer := join(model), range(2))
    optimizer.close()
    other.base_model.model[2].bias.data[6] += 1e-6
    with pytest.raises(stepwell.Invalid, match=r"model\.2\.bias differs.*set_seed"):
        join(other, resume=True)
    assert join(lora_model(), resume=True).step_count == 2


def test_a_base_that_the_script_has_edited_is_the_one_that_a_resume_needs(join):
    model = lora_model()
    train(model, optimizer := join(model), range(2))
    model.base_model.model[2].weight.data *= 2
    train(model, optimizer, range(2, 3))
    optimizer.close()
    with pytest.raises(stepwell.Invalid, match=r"model\.2\.weight differs"):
        join(lora_model(), resume=True)
    assert join(model, resume=True).step_count == 3


def test_unfreezing_the_base_is_refused(join):
    optimizer = join(model := lora_model())
    model.requires_grad_(True)
    with pytest.raises(stepwell.Unsupported, match=r"frozen base.*pass an ignore="):
        train(model, optimizer, range(1))


def test_the_docs_recipe_for_a_plain_optimizer_stores_no_base(shared, job, monkeypatch):
    blocks = [each.code for each in samples.find_blocks() if each.page == "pytorch.md"]
    (recipe,) = [code for code in blocks if "ignore=base" in code]
    monkeypatch.setenv("STEPWELL_ADDRESS", shared(2).address)
    monkeypatch.setenv("STEPWELL_JOB", job)
    model, plain = lora_model(), lora_model()
    exec(recipe, names := {"stepwell": stepwell, "model": model, "adamw": adamw(model)})
    train(model, names["optimizer"], range(3))
    names["optimizer"].close()
    train(plain, adamw(plain), range(3))
    assert_matches(model.state_dict(), plain.state_dict())

    reader = lora_model(seed=1)
    with pytest.raises(stepwell.Invalid, match="no values for base_model"):
        stepwell.pull_weights(reader)
    stepwell.pull_weights(reader, strict=False)
    base = {name: lora_model(seed=1).get_parameter(name).detach() for name in names["base"]}
    assert_matches(reader.state_dict(), plain.state_dict() | base)


def test_a_model_with_no_adapter_has_no_base():
    assert not FrozenBase(nn.Linear(2, 2).requires_grad_(False))
