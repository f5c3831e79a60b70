"""No sample is lost or repeated, whatever happens to the trainers and the shards.

The model has an element for each sample. A batch's gradient is the same for each of its samples,
and a clip of the largest element makes that -1 for any number of ranks. So SGD with a rate of 1
counts the samples in the weights, whatever the sampler believes.
"""

import contextlib
import math
import os
import random
import signal

import pytest
import torch

import stepwell
from harness import DEADLINE_SECONDS
from pytorch.custom_optimizers import OwnSGD
from pytorch.processes import pause
from pytorch.recipes import zeros
from pytorch.test_sampler import buffering, loader_of, prefetching


class Trainer:
    def __init__(self, length, batch_size, kind=torch.optim.SGD, sampling=(), **keywords):
        self.model = zeros(length)
        self.optimizer = stepwell.ShardedOptimizer(
            self.model,
            kind(self.model, lr=1.0),
            min_trainers=1,
            timeout=DEADLINE_SECONDS / 2,
            **keywords,
        )
        self.sampler = stepwell.ElasticSampler(
            self.optimizer, length, batch_size, each_step=self.check_counts, **dict(sampling)
        )
        self.check_counts()

    def backward(self, batch):
        (-1e6 * self.model[0][batch].sum()).backward()

    def step(self):
        """Return False if the job has moved without this trainer."""
        try:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, math.inf)
            self.optimizer.step()
        except stepwell.Rejoined:
            return False
        else:
            self.model.zero_grad()
            return True
        finally:
            self.check_counts()

    def check_counts(self):
        """Each sample is in one step of each complete epoch, and in at most one of this epoch."""
        counts = self.model[0].detach().sort().values
        epoch, used = int(self.sampler.epochs_done), self.sampler.samples_used
        expected = torch.tensor([epoch + 0.0] * (len(counts) - used) + [epoch + 1.0] * used)
        torch.testing.assert_close(counts, expected, rtol=0, atol=1e-3)


# ---- Drawn loops


def run_drawn_loop(trainer, own, per_step, wrapper):
    """Make a pass, or a part of one. Return False if the trainer is to vanish with its batches."""
    for index, batch in enumerate(wrapper(trainer.sampler), 1):
        event = own.choices(["none", "vanish", "break", "sit out"], [40, 3, 2, 1])[0]
        if event == "break":
            break
        trainer.backward(batch)
        if event == "vanish":
            return False
        if event == "sit out":
            try:
                trainer.optimizer.sit_out()
            except stepwell.Invalid as error:
                assert "a pass's last batches" in str(error)  # noqa: PT017
                trainer.step()
            return True
        if index % per_step == 0:
            trainer.step()
    else:
        if trainer.sampler.pending_batches:
            trainer.step()
    return True


def run_drawn_jobs(seeds, *, rank, world_size, address, job):
    """Return the number of times that this rank vanished, and of the steps that it saw."""
    vanished = steps = 0
    for seed in seeds:
        shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
        length, epochs = shared.choice([1, 2, 7, 24, 61]), shared.randint(1, 3)
        order = {"seed": seed, "shuffle": shared.random() < 0.8}
        keywords = {"kind": shared.choice([torch.optim.SGD] * 3 + [OwnSGD]), "job": f"{job}-{seed}"}
        keywords |= {"rank": rank, "world_size": world_size, "address": address}
        is_done = False
        while not is_done:
            per_step, wrapper = own.randint(1, 3), own.choice([iter, iter, prefetching, buffering])
            sampling = order | {"batches_per_step": None if wrapper is iter else per_step}
            trainer = Trainer(length, own.randint(1, 5), sampling=sampling, **keywords)
            # A trainer that vanishes with the gradient of a pass's last batches is told so.
            with contextlib.suppress(stepwell.DataLoss), contextlib.closing(trainer.optimizer):
                is_done = True
                while is_done and trainer.sampler.epoch < epochs:
                    is_done = run_drawn_loop(trainer, own, per_step, wrapper)
                vanished += not is_done
        trainer.check_counts()
        assert trainer.sampler.epoch >= epochs, f"seed {seed}"
        steps += trainer.optimizer.step_count
    return vanished, steps


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.long)])
def test_drawn_loops_of_trainers_that_come_and_go(shared, job, processes, seeds):
    for start in range(0, len(seeds), 24):
        outcomes = processes.run_ranks(
            3, run_drawn_jobs, seeds[start : start + 24], address=shared(2).address, job=job
        )
        assert sum(vanished for vanished, _ in outcomes) > 0
        assert all(steps > 0 for _, steps in outcomes)


# ---- Real faults

LENGTH = 100
EPOCHS = 5


def train(*stops, announces=False, until=EPOCHS, **keywords):
    """Pause with a gradient in hand as soon as each of `stops`, in epochs, is done.

    With `announces`, also pause after joining and after the first Rejoined. Leave when
    `until` epochs are done.
    """
    trainer, stops, rejoins = Trainer(LENGTH, 4, job="counts", **keywords), list(stops), 0
    sampler = trainer.sampler
    loader = loader_of(sampler, 2, range(LENGTH), persistent_workers=True)
    if announces:
        pause()
    for epoch in range(sampler.epoch, EPOCHS):
        for batch in loader:
            trainer.backward(batch)
            if sampler.epochs_done >= until:
                return trainer.optimizer.close()
            if stops and sampler.epochs_done >= stops[0]:
                del stops[0]
                pause()
            if not trainer.step():
                rejoins += 1
                if announces and rejoins == 1:
                    pause()
        assert sampler.epoch == epoch + 1
    trainer.optimizer.close()
    return trainer.model[0].round().tolist()


def test_kills_a_newcomer_a_freeze_a_rollback_and_a_resume(cluster, processes, tmp_path):
    started = cluster(2, flags=["--lease", "1", "--checkpoint-storage", str(tmp_path / "saved")])

    def start(rank, *stops, **keywords):
        keywords |= {"rank": rank, "world_size": 3, "address": started.address}
        return processes.start(train, *stops, **keywords)

    first = start(0, 0.2)
    survivor = start(1, 0.4, 2.6, 3.2, until=3.5)
    # Eight steps of three batches leave four samples for the epoch's last step.
    last = start(2, 1.95)
    first.wait_for_pause()
    first.kill()

    survivor.wait_for_pause()
    newcomer = start(0, 2.1, announces=True, until=3.5)
    newcomer.wait_for_pause()
    newcomer.proceed()
    survivor.proceed()

    last.wait_for_pause()
    last.kill()

    newcomer.wait_for_pause()
    os.kill(newcomer.pid, signal.SIGSTOP)
    survivor.wait_for_pause()
    os.kill(newcomer.pid, signal.SIGCONT)
    newcomer.proceed()
    newcomer.wait_for_pause()
    newcomer.proceed()
    assert started.cli("checkpoint", "save", "--job", "counts").returncode == 0
    survivor.proceed()

    # The checkpoint is of the epoch before.
    survivor.wait_for_pause()
    started.processes[1].kill()
    started.start_shard(1)
    survivor.proceed()

    survivor.result()
    newcomer.result()
    assert "it went back from step" in started.processes[0].log()
    assert processes.run_ranks(4, train, address=started.address) == [[EPOCHS] * LENGTH] * 4


def lose_a_rank_after_a_reduce(*, rank, world_size, address, job):
    trainer = Trainer(16, 2, rank=rank, world_size=world_size, address=address, job=job)
    for batch in trainer.sampler:
        trainer.backward(batch)
        trainer.optimizer.reduce_gradients(weight=1)
        if rank == 1 and trainer.optimizer.step_count == 1:
            pause()
        assert trainer.step()
    return trainer.model[0].round().tolist()


def test_a_lost_ranks_samples_count_if_they_are_already_in_the_mean(shared, job, processes):
    survivor, lost = processes.start_ranks(
        2, lose_a_rank_after_a_reduce, address=shared(2).address, job=job
    )
    lost.wait_for_pause()
    lost.kill()
    assert survivor.result() == [1] * 16
