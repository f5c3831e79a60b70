"""Checkpoints and their progress, restores under a trainer, and exports, as PyTorch sees them."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import OneCycleLR

import stepwell
from harness import wait_until
from pytorch.recipes import (
    Recipe,
    assert_matches,
    assert_same_bits,
    joined,
    reference,
    seeded,
    zeros,
)
from pytorch.states import adamw, assert_same_state, from_bytes, make_model, run, to_bytes


@pytest.fixture(scope="module")
def storing(lasting_cluster, tmp_path_factory):
    return lasting_cluster(2, flags=["--checkpoint-storage", str(tmp_path_factory.mktemp("kept"))])


def succeed(cluster, *arguments):
    result = cluster.cli(*map(str, arguments))
    assert result.returncode == 0, result.stderr


def train_on_a_schedule(wrap, last_step, **keywords):
    """A script that can be stopped and run again."""
    model = make_model(dtype=torch.bfloat16)
    optimizer = wrap(model, adamw(model), **keywords)
    scheduler = OneCycleLR(optimizer, 0.1, total_steps=10)
    if optimizer.progress:
        options, schedule = from_bytes(optimizer.progress.extra)
        optimizer.param_groups[0].update(options)
        scheduler.load_state_dict(schedule)
    for step in range(optimizer.step_count, last_step):
        run(model, optimizer, [step], scheduler=scheduler)
        options = {key: optimizer.param_groups[0][key] for key in ("lr", "betas")}
        optimizer.set_progress(extra=to_bytes((options, scheduler.state_dict())))
    return model, optimizer


def assert_as_if_unbroken(model, optimizer, wrap):
    unbroken_model, unbroken = train_on_a_schedule(wrap, optimizer.step_count)
    assert_same_bits(model.state_dict(), unbroken_model.state_dict())
    assert_same_state(optimizer.state_dict(), unbroken.state_dict())


def test_a_run_resumes_from_a_periodic_checkpoint_with_its_schedule(cluster, wrap, tmp_path):
    storage = ["--checkpoint-storage", str(tmp_path)]
    first = cluster(3, flags=[*storage, "--checkpoint-every-steps", "4"])
    _, optimizer = train_on_a_schedule(wrap, 6, address=first.address, job="run")
    wait_until(lambda: int((first.job("run")["checkpoint"] or {}).get("id", 0)))
    for shard in first.processes:
        shard.kill()
    optimizer.close()

    keywords = {"address": cluster(1, flags=storage).address, "job": "run", "resume": True}
    _, optimizer = train_on_a_schedule(wrap, 0, **keywords)
    assert (optimizer.step_count, optimizer.progress.step_count) == (4, 4)
    optimizer.close()
    assert_as_if_unbroken(*train_on_a_schedule(wrap, 8, **keywords), wrap)


def test_a_private_shard_saves_and_resumes(wrap, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CHECKPOINT_STORAGE", str(tmp_path))
    keywords = {"address": None, "job": "alone", "resume": True}
    _, optimizer = train_on_a_schedule(wrap, 3, **keywords)
    assert optimizer.save_checkpoint() == 1
    optimizer.close()
    model, optimizer = train_on_a_schedule(wrap, 0, **keywords)
    assert optimizer.step_count == 3
    optimizer.close()
    model, optimizer = train_on_a_schedule(wrap, 8, **keywords)
    assert_as_if_unbroken(model, optimizer, wrap)


def test_progress_is_kept_with_the_job_and_its_checkpoints(storing, wrap, job):
    model = make_model()
    optimizer = wrap(model, address=storing.address)
    assert optimizer.progress is None
    run(model, optimizer, range(2))
    metrics = {"précision": model[0] * 0 + 0.5, "loss": 3}
    names = {"experiment": 'my "sweep"', "trial": "7"}
    first = optimizer.save_checkpoint(
        batches=64, metrics=metrics, smaller_is_better=False, extra=b"\0\xff\0", **names
    )
    said = {"step_count": 2, "batches": 64, "metrics": {"précision": 0.5, "loss": 3.0}}
    said |= {"smaller_is_better": False, "extra": b"\0\xff\0", **names}
    assert optimizer.progress._asdict() == said
    optimizer.close()

    optimizer = wrap(model, address=storing.address, resume=True)
    assert optimizer.progress._asdict() == said
    run(model, optimizer, [2])
    assert optimizer.save_checkpoint() == first + 1
    assert optimizer.progress == (3, 3, {}, True, b"", *names.values())
    recorded = storing.job(job)["checkpoint"]["progress"]
    assert (int(recorded["batches"]), recorded["experiment"]) == (3, names["experiment"])


def test_wrong_progress_and_a_save_with_no_storage_are_refused(wrap):
    model = zeros(())
    optimizer = wrap(model)
    for keywords, message in [
        ({"batches": -1}, "batches is -1"),
        ({"batches": 1.5}, "batches is 1.5"),
        ({"metrics": 0.5}, "give a dict"),
        ({"metrics": {"loss": torch.ones(2)}}, "'loss' is tensor.*one number"),
        ({"metrics": {str(number): 0 for number in range(65)}}, "64"),
        ({"smaller_is_better": "no"}, "True or False"),
        ({"extra": {"epoch": 1}}, "extra is a dict; give bytes"),
        ({"extra": bytes(2**20 + 1)}, "extra"),
        ({"trial": 7}, "give a string"),
    ]:
        with pytest.raises(stepwell.Error, match=message):
            optimizer.set_progress(**keywords)
    assert optimizer.progress is None
    with pytest.raises(stepwell.Error, match="checkpoint-storage"):
        optimizer.save_checkpoint()
    run(model, optimizer, [0])
    assert optimizer.step_count == 1


def clip(optimizer):
    optimizer.clip_grad_norm_(0.5)


def step(optimizer):
    optimizer.step()


def push(optimizer):
    optimizer.push_weights()


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(("before", "call"), [(id, step), (id, clip), (id, push), (clip, step)])
def test_a_trainer_goes_on_from_a_restore(before, call, transport, storing, wrap, job):
    model = make_model()
    model[2].data = model[2].data.t().contiguous().t()
    optimizer = wrap(model, adamw(model), address=storing.address, transport=transport)
    run(model, optimizer, range(2))
    optimizer.save_checkpoint(extra=b"then")
    run(model, optimizer, range(2, 4))
    optimizer.set_progress(extra=b"now")
    place = model[5].data_ptr()

    before(optimizer)
    succeed(storing, "checkpoint", "restore", "--job", job)
    with pytest.raises(stepwell.Rejoined):
        call(optimizer)
    assert (optimizer.step_count, optimizer.progress.extra) == (2, b"then")
    assert_matches(model.state_dict(), reference(Recipe(make_model, steps=2)).weights)
    assert (model[5].data_ptr() != place) == (transport == "auto")
    run(model, optimizer, range(2, 5))
    assert_matches(model.state_dict(), reference(Recipe(make_model, steps=5)).weights)


@pytest.mark.parametrize("say", ["set_progress", "save_checkpoint"])
def test_a_trainer_that_has_missed_a_restore_does_not_replace_its_progress(say, storing, wrap, job):
    model = make_model()
    optimizer = wrap(model, address=storing.address)
    run(model, optimizer, range(2))
    optimizer.save_checkpoint(extra=b"then")
    run(model, optimizer, range(2, 4))
    succeed(storing, "checkpoint", "restore", "--job", job)
    getattr(optimizer, say)(extra=b"now", batches=99)
    with pytest.raises(stepwell.Rejoined):
        optimizer.step()
    assert optimizer.progress.extra == b"then"
    assert int(storing.job(job)["checkpoint"]["progress"]["batches"]) == 2


def test_nor_does_it_after_a_restore_to_its_own_step(storing, wrap, job):
    model = make_model()
    optimizer = wrap(model, address=storing.address)
    run(model, optimizer, range(2))
    optimizer.save_checkpoint(extra=b"then")
    succeed(storing, "checkpoint", "restore", "--job", job)
    optimizer.save_checkpoint(extra=b"now", batches=99)
    assert int(storing.job(job)["checkpoint"]["progress"]["batches"]) == 2


def test_a_rejoin_restores_frozen_parameters_but_not_another_optimizers(storing, wrap, job):
    model = zeros((3,), (3,), (3,))
    first = wrap(model, SGD([model[0]], lr=1), address=storing.address)
    first.save_checkpoint()
    with torch.no_grad():
        model[2].fill_(math.pi)
    first.push_weights()
    second = wrap(model, SGD([model[1]], lr=1), job=f"{job}-second")
    model[0].grad, model[1].grad = torch.ones(3), torch.ones(3)
    first.step()
    second.step()
    succeed(storing, "checkpoint", "restore", "--job", job)
    with pytest.raises(stepwell.Rejoined):
        first.step()
    second.step()
    assert [parameter[0].item() for parameter in model] == [0, -2, 0]


def tied_network():
    """With a tied head, and a BatchNorm that is used twice."""
    norm = nn.BatchNorm1d(8)
    model = nn.Sequential(nn.Embedding(20, 8), norm, nn.Tanh(), norm, nn.Linear(8, 20))
    model[4].weight = model[0].weight
    return model


def train_and_keep_own_buffers(**keywords):
    with joined(Recipe(tied_network), **keywords) as (model, optimizer):
        for number in range(3):
            tokens = torch.randint(20, (16,), generator=seeded(keywords["rank"], number))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            own = {name: buffer.clone() for name, buffer in model.named_buffers()}
            optimizer.step()
        return model.state_dict(), own


def test_an_export_has_tied_names_and_the_lowest_ranks_buffers(shared, job, processes, tmp_path):
    keywords = {"address": shared(2).address, "job": job}
    (weights, own), (_, other) = processes.run_ranks(2, train_and_keep_own_buffers, **keywords)
    succeed(shared(2), "export", "--job", job, "--output", tmp_path / "model.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    tied_network().load_state_dict(exported, strict=True)
    assert_same_bits(exported, weights)
    assert_same_bits({name: exported[name] for name in own}, own)
    assert not torch.equal(own["1.running_mean"], other["1.running_mean"])
    assert_same_bits(exported["3.num_batches_tracked"], torch.tensor(6))


def test_a_fine_tuned_distilgpt2_is_exported_for_from_pretrained(cluster, wrap, job, tmp_path):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.randint(model.config.vocab_size, (1, 8), generator=seeded(0, 0))
    untuned = model(tokens).logits.detach()
    shards = cluster(2)
    optimizer = wrap(model, SGD(model.parameters(), lr=1e-4), address=shards.address)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    model.config.save_pretrained(tmp_path)
    succeed(shards, "export", "--job", job, "--output", tmp_path / "model.safetensors")
    loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_bits(loaded(tokens).logits, model(tokens).logits)
    assert not torch.allclose(model(tokens).logits, untuned)
    (tmp_path / "model.safetensors").unlink()
