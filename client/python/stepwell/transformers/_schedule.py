"""Says how long an elastic run is, and sets its learning rate from the job's position.

A step that has fewer trainers has fewer samples. A run of `max_steps` makes that many steps
whatever their size, so its schedule follows the job's step. A run of `num_train_epochs` takes as
many steps as its samples need, so its schedule follows the samples: it is where a run with every
trainer would be after as many of them. Either way the schedule ends when the run does.
"""

import math
from typing import Any


class Plan:
    """The length of a run that has all of its trainers."""

    def __init__(self, args: Any, length: int, world_size: int) -> None:
        self.batch_size: int = args.train_batch_size * args.gradient_accumulation_steps
        """The samples in one trainer's part of a step."""
        self._step_size = self.batch_size * world_size
        self._counts_steps = args.max_steps > 0
        self.steps_per_epoch: int = math.ceil(length / self._step_size)
        if self._counts_steps:
            self.steps: int = args.max_steps
            self.epochs = math.ceil(self.steps / self.steps_per_epoch)
            self.samples = self.steps * self._step_size
        else:
            self.steps = math.ceil(args.num_train_epochs * self.steps_per_epoch)
            self.epochs = math.ceil(args.num_train_epochs)
            self.samples = length * args.num_train_epochs

    def find_position(self, step: int, epoch: int, samples_used: int) -> int:
        """Return how many of the planned steps are behind a job that has got this far."""
        if self._counts_steps:
            return step
        # Rounding up leaves a warm-up's rate of zero after one step. An epoch's last planned step
        # lasts until every sample is used, so that a decay does not reach zero before that.
        begun = math.ceil(samples_used / self._step_size)
        return epoch * self.steps_per_epoch + min(begun, self.steps_per_epoch - 1)
