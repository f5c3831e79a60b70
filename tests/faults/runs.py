"""The trainers of one job, each a process of faults.worker, and the check of all that they saw."""

import json
import os
import signal
import subprocess
import sys
import zlib

import numpy as np

import harness
from faults import worker
from gpu import c_api
from gpu.trainer_groups import sanitizer_environment
from harness import wait_until

FOREVER = 2**62
# Each call of status starts a process, so a long wait polls it seldom.
STATUS_SECONDS = 0.15


class Trainer(subprocess.Popen):
    """One process of faults.worker, which takes commands and reports events."""

    def __init__(self, stem, wrapper, settings):
        self._output, self._log = stem.with_suffix(".out"), stem.with_suffix(".log")
        program = [sys.executable, "-m", "faults.worker", json.dumps(settings)]
        # The variables are set after the wrapper, since nsenter fails once a sanitizer has started
        # a thread.
        environment = {"PYTHONPATH": str(harness.ROOT / "tests")}
        environment |= sanitizer_environment(harness.LIBRARY)
        with self._output.open("wb") as output, self._log.open("wb") as log:
            super().__init__(
                [*wrapper, "env", *map("=".join, environment.items()), *program],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                bufsize=0,
            )

    def send(self, command):
        self.stdin.write(f"{command}\n".encode())

    def log(self):
        return self._log.read_text(errors="replace")

    def events(self, *kinds):
        """Return the events so far of the given kinds, or all of them."""
        events = map(json.loads, self._output.read_text().split("\n")[:-1])
        return [event for event in events if not kinds or event["event"] in kinds]

    def steps(self, kind):
        return [event["step"] for event in self.events(kind)]

    def step_count(self):
        """Return the trainer's step count, or -1 until it has joined. Fail if it has failed."""
        assert not self.events("error"), self.events("error")
        assert self.poll() is None, self.log()
        return (self.events() or [{"step": -1}])[-1]["step"]

    def wait_for(self, kind, count=1):
        """Wait for that many events of a kind, and return their steps."""
        wait_until(lambda: self.step_count() >= 0 and len(self.events(kind)) >= count)
        return self.steps(kind)

    def failure(self):
        """Wait for the trainer's error, and return the code and the message."""
        return wait_until(lambda: self.events("error"))[0]["failure"]

    def leave(self):
        self.stdin.close()
        assert self.wait(harness.DEADLINE_SECONDS) == 0, self.log()

    def crash(self):
        self.kill()
        self.wait()

    def freeze(self):
        freeze(self)

    def thaw(self):
        self.send_signal(signal.SIGCONT)


def freeze(process):
    """Stop a process with SIGSTOP, and return once all of its threads have stopped."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


class Run:
    """The trainers of one job. Keywords are fields of stepwell_options. `trainers` has the newest
    process of each rank."""

    def __init__(self, folder, cluster, *, elements=20_011, **options):
        self.cluster, self.trainers, self._all = cluster, {}, []
        self._folder, self._elements = folder, elements
        self._options = {"address": cluster.address, **options}
        if options.get("min_trainers"):
            self._options.setdefault("resume", c_api.RESUME_YES)
        self._options.setdefault("timeout_ms", int(harness.DEADLINE_SECONDS * 1000))

    def start(self, rank, *, wrapper=(), **options):
        settings = {"library": str(harness.LIBRARY), "elements": self._elements, "rank": rank}
        stem = self._folder / f"trainer-{len(self._all)}-rank-{rank}"
        self.trainers[rank] = Trainer(stem, wrapper, settings | self._options | options)
        self._all.append(self.trainers[rank])
        return self.trainers[rank]

    def start_all(self, world_size, **keywords):
        """Start new ranks in place of any earlier ones, and return once they have joined."""
        self._options["world_size"], self.trainers = world_size, {}
        for rank in range(world_size):
            self.start(rank, **keywords)
        self.wait_for(0)

    def _chosen(self, ranks):
        return [self.trainers[rank] for rank in ranks or self.trainers]

    def send(self, command, ranks=None):
        for trainer in self._chosen(ranks):
            trainer.send(command)

    def wait_for(self, step, ranks=None):
        wait_until(lambda: all(each.step_count() >= step for each in self._chosen(ranks)))

    def train_to(self, step, ranks=None):
        self.send(step, ranks)
        self.wait_for(step, ranks)

    def wait_for_progress(self, ranks=None):
        """Wait for steps that begin after this call."""
        self.wait_for(max(each.step_count() for each in self._chosen(ranks)) + 3, ranks)

    def halt(self):
        """Stop trainers that were told to train FOREVER, all at the same step."""
        self.send(0)
        self.train_to(max(each.step_count() for each in self.trainers.values()) + 3)

    def job(self):
        return self.cluster.job()

    def wait_for_job(self, condition):
        return wait_until(
            lambda: (job := self.job()) and condition(job) and job, every=STATUS_SECONDS
        )

    def wait_for_ranks(self, ranks):
        self.wait_for_job(lambda job: [each["rank"] for each in job["trainers"]] == ranks)

    def wait_until_waiting_for(self, words):
        return self.wait_for_job(lambda job: words in job["waiting_for"])

    def check(self):
        """Assert that each trainer always had NumPy's weights. Return each step's members."""
        members = {}
        for trainer in self._all:
            for event in trainer.events("step"):
                assert members.setdefault(event["step"], event["ranks"]) == event["ranks"]
        history = [members[step + 1] for step in range(len(members))]
        checksums = list(_checksums(history, self._elements))
        for trainer in self._all:
            for event in trainer.events():
                assert event["event"] == "error" or event["checksum"] == checksums[event["step"]]
        return history

    def check_undisturbed(self):
        """As check(), and assert that each trainer made every step, once and with no error."""
        history = self.check()
        assert history == [list(self.trainers)] * len(history)
        for trainer in self.trainers.values():
            assert not trainer.events("rejoined", "error")
            assert trainer.steps("step") == list(range(1, len(history) + 1))

    def stop(self):
        for trainer in self._all:
            trainer.crash()
            trainer.stdin.close()
            print(f"-- {trainer.args[-1]}\n{trainer.log()}", file=sys.stderr)
        assert not any(harness.SANITIZER_REPORT.search(each.log()) for each in self._all)


def _checksums(history, elements):
    weights, momentum = worker.first_weights(), np.float32(0)
    yield zlib.crc32(worker.tile(weights, elements))
    for step, ranks in enumerate(history):
        mean = sum(worker.gradient(rank, step) for rank in ranks) / np.float32(len(ranks))
        momentum = momentum * np.float32(worker.MOMENTUM) + mean
        weights = weights - np.float32(worker.rate(step)) * momentum
        yield zlib.crc32(worker.tile(weights, elements))
