"""Trains examples/elastic.py through seeded faults, and compares it with an undisturbed replay.

The seed fixes the faults and their order. Where each falls in a step is up to the machine.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import harness
import stepwell
from examples import elastic
from harness import DEADLINE_SECONDS, Cluster, wait_until
from pytorch.processes import Processes
from pytorch.recipes import assert_same_bits

TRAINERS = 4
SHARDS = 3
# Fewer than the trainers, so that one always lives to say who made a step.
MOST_AT_ONCE = 3
# Connections come from 127.0.0.1, so none can take the lead's port while it is away.
LEAD_HOST = "127.0.0.2"


def train_and_record(rank, address, folder):
    """Record each batch before its step, which may outlive this trainer, and the members after."""
    model, optimizer = elastic.join_job(
        rank=rank, world_size=TRAINERS, address=address, timeout=DEADLINE_SECONDS
    )
    dataset = elastic.make_dataset()
    sampler = stepwell.ElasticSampler(optimizer, len(dataset), elastic.BATCH)
    endless = (indices for _ in itertools.count() for indices in sampler)
    with (
        (folder / "batches").open("ab", buffering=0) as batches,
        (folder / "members").open("ab", buffering=0) as members,
    ):
        for indices in itertools.takewhile(lambda _: not (folder / "finish").exists(), endless):
            batches.write(f"{json.dumps([rank, optimizer.step_count, indices])}\n".encode())
            if elastic.train_step(model, optimizer, *dataset[indices]) is not None:
                line = [rank, optimizer.step_count, optimizer.last_step.ranks]
                members.write(f"{json.dumps(line)}\n".encode())
    optimizer.close()


def read_batches(folder, history):
    """Return each step's batches by rank. A rank's last batch for a step is the one in it."""
    lines = map(json.loads, (folder / "batches").read_bytes().splitlines())
    drawn = {(step, rank): indices for rank, step, indices in lines}
    return [{rank: drawn[step, rank] for rank in ranks} for step, ranks in enumerate(history)]


def check_samples(steps):
    """Each epoch's steps must have each sample once."""
    left = set()
    for step, batches in enumerate(steps):
        left = left or set(range(elastic.SAMPLES))
        for index in itertools.chain(*batches.values()):
            assert index in left, f"step {step} repeats sample {index}, or an earlier one was lost"
            left.remove(index)


def replay(steps, *, rank, world_size, address):
    """Replay the steps with no faults. A rank that had no part in a step sits that step out."""
    model, optimizer = elastic.join_job(
        rank=rank, world_size=world_size, address=address, timeout=DEADLINE_SECONDS
    )
    dataset = elastic.make_dataset()
    for ranks, alike in itertools.groupby(steps, list):
        for batches in alike if rank in ranks else ():
            assert elastic.train_step(model, optimizer, *dataset[batches[rank]]) is not None
            assert list(optimizer.last_step.ranks) == ranks
        optimizer.sit_out()
    optimizer.close()


def read_weights(address):
    model = elastic.make_model()
    return stepwell.pull_weights(model, address=address, job=elastic.JOB), model.state_dict()


class Chaos:
    def __init__(self, cluster, processes, folder, seed):
        self._cluster, self._processes, self._folder = cluster, processes, folder
        self._random = random.Random(seed)
        self._shards = list(cluster.processes)
        (folder / "members").touch()
        self._bytes_read = 0
        self._members = {}
        self._last_steps = [0] * TRAINERS
        self._trainers = [self._start(rank) for rank in range(TRAINERS)]

    def _start(self, rank):
        return self._processes.start(train_and_record, rank, self._cluster.address, self._folder)

    def _read_record(self):
        with (self._folder / "members").open("rb") as record:
            record.seek(self._bytes_read)
            for line in record.read().split(b"\n")[:-1]:
                self._bytes_read += len(line) + 1
                rank, step, ranks = json.loads(line)
                assert self._members.setdefault(step, ranks) == ranks, f"step {step} was made twice"
                self._last_steps[rank] = step

    def _wait_for_steps_by(self, ranks):
        self._read_record()
        # The next step may have been decided already.
        target = max(self._last_steps) + 2

        def have_stepped():
            self._read_record()
            for rank in ranks:
                assert self._trainers[rank].is_running(), self._trainers[rank].result()
            return all(self._last_steps[rank] >= target for rank in ranks)

        wait_until(have_stepped)

    def _inject(self, faults):
        """Inject the faults together, repair them, and wait until every trainer steps again."""
        ranks = self._random.sample(range(TRAINERS), TRAINERS)
        shards = self._random.sample(range(SHARDS), SHARDS)
        victims = {"kill": [], "freeze": [], "stop": []}
        for fault in faults:
            time.sleep(self._random.uniform(0, 0.02))
            victims[fault].append(victim := (shards if fault == "stop" else ranks).pop())
            if fault == "stop":
                self._shards[victim].terminate()
            elif fault == "kill":
                self._trainers[victim].kill()
            else:
                os.kill(self._trainers[victim].pid, signal.SIGSTOP)
        self._replace(victims["stop"])
        # Or else they are back before the job has given them up.
        if self._random.random() < 0.75:
            self._wait_for_steps_by(ranks)
        for rank in victims["kill"]:
            self._trainers[rank] = self._start(rank)
        for rank in victims["freeze"]:
            os.kill(self._trainers[rank].pid, signal.SIGCONT)
        self._wait_for_steps_by(range(TRAINERS))

    def _replace(self, shards):
        for index in shards:
            assert self._shards[index].wait(DEADLINE_SECONDS) == 0, self._shards[index].log()
        for index in shards:
            listen = "127.0.0.1:0" if index else self._cluster.address
            self._shards[index] = self._cluster.start_shard(index, listen)

    def run(self, trainer_faults, shard_stops):
        """Returns each step's members."""
        faults = self._random.choices(["kill", "freeze"], k=trainer_faults) + ["stop"] * shard_stops
        self._random.shuffle(faults)
        counts = Counter(faults)
        print(f"{counts['kill']} kills, {counts['freeze']} freezes and {counts['stop']} SIGTERMs")
        self._wait_for_steps_by(range(TRAINERS))
        while faults:
            count = self._random.randint(1, MOST_AT_ONCE)
            print(f"step {len(self._members)}, {len(faults)} to go:", *faults[:count], flush=True)
            self._inject(faults[:count])
            del faults[:count]
        (self._folder / "finish").touch()
        for trainer in self._trainers:
            trainer.result()
        self._read_record()
        return [self._members[step + 1] for step in range(len(self._members))]


def check(folder, processes, *, seed, trainer_faults, shard_stops):
    """Returns each step's members, or raises."""
    with ExitStack() as cleanup:

        def start(name, shards, *flags):
            (folder / name).mkdir()
            cluster = Cluster(folder / name, shards, flags=["--threads", "1", *flags])
            cleanup.callback(cluster.stop)
            cluster.start(f"{LEAD_HOST}:0")
            return cluster

        storage = ("--checkpoint-storage", str(folder / "checkpoints"))
        shaken, calm = start("shaken", SHARDS, "--lease", "1", *storage), start("calm", 1)
        history = Chaos(shaken, processes, folder, seed).run(trainer_faults, shard_stops)
        steps = read_batches(folder, history)
        check_samples(steps)
        print(f"Replaying {len(history)} steps", flush=True)
        for rank in processes.start_ranks(TRAINERS, replay, steps, address=calm.address):
            wait_until(lambda rank=rank: not rank.is_running(), DEADLINE_SECONDS + len(history))
            rank.result()
        actual, expected = (
            processes.start(read_weights, cluster.address).result() for cluster in (shaken, calm)
        )
    assert actual[0] == expected[0] == len(history)
    assert_same_bits(actual[1], expected[1])
    return history


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    for flag, default in (("--seed", 1), ("--trainer-faults", 200), ("--shard-stops", 20)):
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"({default})")
    arguments = parser.parse_args()
    harness.forget_outside_settings()
    os.environ.update(STEPWELL_DEVICE=harness.DEVICE, STEPWELL_LIBRARY=str(harness.LIBRARY))
    folder = Path(tempfile.mkdtemp(prefix="stepwell-chaos-"))
    print(f"The logs are in {folder}, and stay there if this fails", file=sys.stderr)
    with Processes(folder) as processes:
        history = check(folder, processes, **vars(arguments))
    shutil.rmtree(folder)
    changes = len(list(itertools.groupby(history))) - 1
    print("No sample was lost or repeated")
    print(f"The same bits, after {len(history)} steps and {changes} changes of members")


if __name__ == "__main__":
    main()
