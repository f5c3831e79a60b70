"""Says how long an elastic run is, and sets its learning rate from the job's position.

A step that has fewer trainers has fewer samples. A run of `max_steps` makes that many steps
whatever their size, so its schedule follows the job's step. A run of `num_train_epochs` takes as
many steps as its samples need, so its schedule follows the samples: it is where a run with every
trainer would be after as many of them. Either way the schedule ends when the run does.
"""

import copy
import math
import warnings
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

# The options that Trainer gives its optimizer. A checkpoint brings its own values of them, but a
# trainer that joins later reads none, and all trainers must have the same.
_ARGUMENT_OPTIONS = ("lr", "initial_lr", "betas", "eps", "weight_decay")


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


class Schedule:
    """Moves a new scheduler to any position, backwards too."""

    def __init__(self, scheduler: Any, optimizer: Any) -> None:
        self._scheduler = scheduler
        self._optimizer = optimizer
        self._follows_metric = isinstance(scheduler, ReduceLROnPlateau | GreedyLR)
        self._position = 0
        self._first_state = copy.deepcopy(scheduler.state_dict())
        self._first_options = [
            {name: copy.deepcopy(group[name]) for name in _ARGUMENT_OPTIONS if name in group}
            for group in optimizer.param_groups
        ]

    def rewind(self) -> None:
        """Go back to the start, with the script's options, as is needed after a load."""
        decided = self.save_decisions()
        self._scheduler.load_state_dict(copy.deepcopy(self._first_state))
        for group, options in zip(self._optimizer.param_groups, self._first_options, strict=False):
            group.update(copy.deepcopy(options))
        self._position = 0
        self.load_decisions(decided)

    def seek(self, position: int) -> None:
        if self._follows_metric:
            return
        if position < self._position:
            self.rewind()
        if self._position == 0 < position:
            # torch warns of a scheduler that steps first, as that of a newcomer must.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                self._scheduler.step()
            self._position = 1
        for _ in range(self._position, position):
            self._scheduler.step()
        self._position = position

    def save_decisions(self) -> Any:
        """Return what no position tells: the state of a scheduler that follows a metric."""
        if not self._follows_metric:
            return None
        rates = [group["lr"] for group in self._optimizer.param_groups]
        return self._scheduler.state_dict(), rates

    def load_decisions(self, decided: Any) -> None:
        if decided is None or not self._follows_metric:
            return
        state, rates = decided
        self._scheduler.load_state_dict(state)
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
