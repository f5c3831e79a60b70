"""Moves a scheduler to wherever an elastic job is, since a trainer may miss or repeat steps."""

import copy
import inspect
import warnings
from typing import Any

# The options that a script gives its optimizer. A checkpoint brings its own values of them, but a
# trainer that joins later reads none, and all trainers must have the same.
_ARGUMENT_OPTIONS = ("lr", "initial_lr", "betas", "eps", "weight_decay")


def follows_metric(scheduler: Any) -> bool:
    """Whether the scheduler is like ReduceLROnPlateau, whose rates no position tells."""
    return "metrics" in inspect.signature(scheduler.step).parameters


class Schedule:
    """Moves a new scheduler to any position, backwards too."""

    def __init__(self, scheduler: Any, optimizer: Any) -> None:
        self._scheduler = scheduler
        self._optimizer = optimizer
        self._follows_metric = follows_metric(scheduler)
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
