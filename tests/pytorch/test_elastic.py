"""examples/elastic.py keeps its schedule and its place in the data, whoever dies."""

import sys

import pytest
import torch

from examples import elastic
from harness import DEADLINE_SECONDS
from pytorch import chaos
from pytorch.processes import pause
from pytorch.recipes import assert_matches, assert_same_bits

STEPS = 12


def train(pauses=(), *, rank, world_size, address):
    """Pauses once before each step in `pauses`. Returns the weights, and the steps that it rejoined
    at."""
    keywords = {"address": address, "min_trainers": 1, "resume": True, "timeout": DEADLINE_SECONDS}
    trainer, pauses, rejoins = elastic.Trainer(rank, world_size, **keywords), set(pauses), []
    while (step := trainer.optimizer.step_count) < STEPS:
        if step in pauses:
            pauses.remove(step)
            pause()
        if trainer.step() is None:
            rejoins.append(trainer.optimizer.step_count)
    trainer.optimizer.close()
    return trainer.model.state_dict(), rejoins


def plain_weights(steps):
    """Return plain torch's weights after the steps, each given as its world size and members."""
    model, position = elastic.make_model(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=elastic.LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, elastic.CYCLE_STEPS)
    for world_size, ranks in steps:
        optimizer.zero_grad()
        for rank in ranks:
            inputs, targets = elastic.read_batch(position + rank * elastic.BATCH)
            (torch.nn.functional.mse_loss(model(inputs), targets) / len(ranks)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        position += world_size * elastic.BATCH
    return model.state_dict()


def test_it_survives_the_kill_of_a_trainer_and_of_a_shard_in_mid_schedule(
    cluster, processes, tmp_path
):
    started = cluster(2, flags=["--checkpoint-storage", str(tmp_path / "checkpoints")])
    keywords = {"address": started.address, "world_size": 2}
    lost = processes.start(train, [3], rank=0, **keywords)
    survivor = processes.start(train, [5, 7, 9], rank=1, **keywords)
    lost.wait_for_pause()
    lost.kill()
    survivor.wait_for_pause()
    newcomer = processes.start(train, [5], rank=0, **keywords)
    newcomer.wait_for_pause()
    newcomer.proceed()
    survivor.proceed()
    survivor.wait_for_pause()
    assert started.cli("checkpoint", "save").returncode == 0
    survivor.proceed()
    survivor.wait_for_pause()
    started.processes[1].kill()
    started.start_shard(1)
    survivor.proceed()

    weights, rejoins = survivor.result()
    assert rejoins == [7]
    assert_same_bits(newcomer.result(), (weights, rejoins))
    both, alone = (2, (0, 1)), (2, (1,))
    assert_matches(weights, plain_weights([both] * 3 + [alone] * 2 + [both] * 7))


def test_another_number_of_trainers_goes_on_from_the_same_place(cluster, processes):
    started = cluster()
    for lost in (first := processes.start_ranks(2, train, [4], address=started.address)):
        lost.wait_for_pause()
    for lost in first:
        lost.kill()
    weights, _ = processes.run_ranks(3, train, address=started.address)[0]
    assert_matches(weights, plain_weights([(2, (0, 1))] * 4 + [(3, (0, 1, 2))] * 8))


def test_the_script_learns(shared, job, monkeypatch, capsys):
    monkeypatch.setenv("STEPWELL_ADDRESS", shared(2).address)
    monkeypatch.setenv("STEPWELL_JOB", job)
    monkeypatch.setattr(sys, "argv", ["elastic.py", "--steps=200"])
    elastic.main()
    # It starts at about 0.5.
    assert float(capsys.readouterr().out.partition("step 200  loss ")[2].split()[0]) < 0.1


@pytest.mark.parametrize(
    ("trainer_faults", "shard_stops"), [(6, 2), pytest.param(200, 20, marks=pytest.mark.long)]
)
def test_chaos_ends_at_the_bits_of_a_calm_replay(trainer_faults, shard_stops, processes, tmp_path):
    faults = {"trainer_faults": trainer_faults, "shard_stops": shard_stops}
    history = chaos.check(tmp_path, processes, seed=1, **faults)
    assert any(len(ranks) < chaos.TRAINERS for ranks in history)
