"""What the trainers of every system share: the run to make, and the record of its steps."""

import json
import os
import pickle
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bench.model import Model


class Step(NamedTuple):
    """One trainer's note that a step has ended."""

    rank: int
    pid: int
    attempt: int  # how often the whole job has gone back to a checkpoint
    number: int
    samples: int  # in this step and all before it
    end: float  # on the monotonic clock, which all processes of a machine share


@dataclass(frozen=True)
class Task:
    model: Model
    trainers: int
    samples: int  # a trainer's batch is one sample
    folder: Path
    save_every: int = 0  # DDP's checkpoint period in steps; 0 for no checkpoints

    def write(self) -> Path:
        (self.folder / "steps").touch()
        (self.folder / "task").write_bytes(pickle.dumps(self))
        return self.folder / "task"

    @staticmethod
    def from_command_line() -> "Task":
        task: Task = pickle.loads(Path(sys.argv[1]).read_bytes())
        return task

    def sample(self, index: int) -> Tensor:
        return self.model.batch(0, index)

    def record(self, rank: int, number: int, samples: int, attempt: int = 0) -> None:
        step = Step(rank, os.getpid(), attempt, number, samples, time.monotonic())
        with (self.folder / "steps").open("ab", buffering=0) as steps:
            steps.write(f"{json.dumps(step)}\n".encode())

    def saves_after(self, number: int) -> bool:
        return self.save_every > 0 and number % self.save_every == 0
