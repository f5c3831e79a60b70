"""A trainer in a process of its own, which a test steers by lines on its input.

A line is a step count to train up to, or the name of one of Worker's methods. What happens goes to
the output as lines of JSON, each with a checksum of the weights. The rule is SGD with momentum, on
numbers chosen so that NumPy knows every step to the bit, for any members.
"""

import json
import select
import sys
import zlib

import numpy as np

from gpu import c_api

MOMENTUM = 0.5
# The pause between steps leaves the cores some time for whatever is being tested.
_PAUSE_SECONDS = 0.002
# A prime, so that a misplaced chunk shows.
_PERIOD = 1021


def rate(step):
    return 2.0 ** -(7 + step // 2 % 5)


def first_weights():
    """Every rank starts with these, since an elastic job may start without a slow rank 0."""
    return np.random.default_rng(0).uniform(-9, 9, _PERIOD).astype(np.float32)


def gradient(rank, step):
    """Returns multiples of 12, so that the mean over up to four ranks is exact."""
    return 12 * np.random.default_rng([rank, step]).integers(-8, 9, _PERIOD).astype(np.float32)


def tile(period, elements):
    return np.tile(period, elements // _PERIOD + 1)[:elements]


class Worker:
    def __init__(self, library, elements, **options):
        self._library, self._options = library, options
        self._weights = tile(first_weights(), elements)
        self._gradient = np.zeros_like(self._weights)
        self._arrays = c_api.Arrays([self._weights.ctypes.data], [self._gradient.ctypes.data], None)
        self.trainer = None

    @property
    def step_count(self):
        return self.trainer.report.step_count

    def _report(self, event):
        report = self.trainer.report
        facts = {"step": report.step_count, "ranks": report.ranks[: report.rank_count]}
        print(json.dumps({"event": event, "checksum": zlib.crc32(self._weights), **facts}))

    def join(self):
        self.trainer = c_api.Trainer(self._library, _log, rule="sgd", **self._options)
        self.trainer.add_tensor("weight", self._weights.shape, "float32", 0)
        self.trainer.set_option("momentum", MOMENTUM)
        self.trainer.join(self._arrays)
        self._report("joined")

    def reconnect(self):
        self.trainer.close()
        self.join()

    def step(self):
        step = self.step_count
        self._gradient[:] = tile(gradient(self._options["rank"], step), len(self._gradient))
        self.trainer.set_option("lr", rate(step))
        try:
            self.trainer.step(self._arrays)
            self._report("step")
        except c_api.Error as error:
            if error.args[0] != c_api.REJOINED:
                raise
            self._report("rejoined")

    def sit_out(self):
        self.trainer.sit_out(self._arrays)
        while not self.trainer.report.all_out:
            self._report("step")
            self.trainer.sit_out(self._arrays)
        self._report("all out")

    def save(self):
        self.trainer.save_checkpoint()
        self._report("saved")


def _log(line):
    print(line, file=sys.stderr)


def _run_commands(worker):
    target = 0
    with open(0, "rb", buffering=0) as commands:
        while True:
            if (
                worker.step_count < target
                and not select.select([commands], [], [], _PAUSE_SECONDS)[0]
            ):
                worker.step()
            elif not (command := commands.readline().decode().strip()):
                return
            elif command.isdecimal():
                target = int(command)
            else:
                getattr(worker, command)()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True, write_through=False)
    _worker = Worker(**json.loads(sys.argv[1]))
    try:
        _worker.join()
        _run_commands(_worker)
    except c_api.Error as failure:
        print(json.dumps({"event": "error", "failure": failure.args}))
    _worker.trainer.close()
