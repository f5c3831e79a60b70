"""examples/elastic.py trains on each sample once in each epoch, whoever dies."""

import sys

import pytest
import torch

from examples import elastic
from pytorch import chaos


def step_on(batches, *, rank, world_size, address, job):
    model, optimizer = elastic.join_job(rank=rank, world_size=world_size, address=address, job=job)
    for step in batches:
        elastic.train_step(model, optimizer, *elastic.make_dataset()[step[rank]])
    optimizer.close()
    return model.state_dict()


def test_its_steps_are_those_of_one_process_with_all_the_samples(shared, job, processes):
    batches = [([0, 1, 2], [3]), ([4], [5, 6]), ([7, 8], [9, 10])]
    weights, _ = processes.run_ranks(2, step_on, batches, address=shared(2).address, job=job)
    model = elastic.make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (first, second) in enumerate(batches):
        inputs, targets = elastic.make_dataset()[first + second]
        optimizer.param_groups[0]["lr"] = elastic.rate_at(step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(weights, model.state_dict(), rtol=1e-5, atol=1e-5)


def test_the_script_learns_and_resumes(shared, job, monkeypatch, capsys):
    monkeypatch.setenv("STEPWELL_ADDRESS", shared(2).address)
    monkeypatch.setenv("STEPWELL_JOB", job)
    for epochs in (1, 2):
        monkeypatch.setattr(sys, "argv", ["elastic.py", f"--epochs={epochs}"])
        elastic.main()
    printed = capsys.readouterr().out
    assert "joined at step 64" in printed
    # It starts at about 0.5.
    assert float(printed.partition("epoch 2  step 128  loss ")[2].split()[0]) < 0.2


@pytest.mark.parametrize(
    ("trainer_faults", "shard_stops"), [(6, 2), pytest.param(200, 20, marks=pytest.mark.long)]
)
def test_chaos_ends_at_the_bits_of_a_calm_replay(trainer_faults, shard_stops, processes, tmp_path):
    faults = {"trainer_faults": trainer_faults, "shard_stops": shard_stops}
    history = chaos.check(tmp_path, processes, seed=1, **faults)
    assert any(len(ranks) < chaos.TRAINERS for ranks in history)
