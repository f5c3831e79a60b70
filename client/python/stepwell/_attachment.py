"""What a ShardedOptimizer does to a wrapped optimizer that the shards run, and in its name."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepwell import _torch
from stepwell._groups import Groups
from stepwell._live_state import LiveState
from stepwell._member import Member
from stepwell._step_guard import StepGuard
from stepwell._wrapped import Wrapped


class Attachment:
    """Ties one optimizer to a job that has been joined, until `release`."""

    def __init__(self, wrapped: Wrapped, member: Member) -> None:
        self.wrapped = wrapped
        self._trainer = member.trainer
        self._position = member.position
        self._state: LiveState = member.states[wrapped]
        self._shares_hooks = member.wrapped.shares_hooks
        optimizer = wrapped.optimizer
        self._state.adopt_own_values(optimizer.state)
        optimizer.state.clear()
        optimizer.state = self._state  # type: ignore[assignment]
        self.guard = StepGuard(optimizer)
        self._load_hook = optimizer.register_load_state_dict_post_hook(self._after_own_load)

    def release(self) -> None:
        """Let the optimizer step again, with an empty `state` of its own."""
        self._load_hook.remove()
        self.guard.release()
        optimizer: Any = self.wrapped.find()
        if optimizer is not None and optimizer.state is self._state:
            optimizer.state = defaultdict(dict)

    def adopt_assignments(self) -> None:
        """Take in new `param_groups` or `state` that a script has given the optimizer."""
        if not self._trainer.is_open:
            return
        optimizer: Any = self.wrapped.optimizer
        if optimizer.param_groups is not self.wrapped.groups:
            self.wrapped.groups[:] = optimizer.param_groups
            optimizer.param_groups = self.wrapped.groups
        if optimizer.state is not self._state:
            self._state.replace(optimizer.state)
            optimizer.state = self._state

    def _after_own_load(self, optimizer: Optimizer) -> None:
        """Take in a load of the optimizer itself at once, so that schedulers see the new groups."""
        if optimizer is self.wrapped.find():
            self.adopt_assignments()
            self._position.note_read()

    def finish_load(self, state_dict: Mapping[str, Any], options: Groups) -> None:
        """Take the options and the script's own values from a state dict that was loaded."""
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        parameter_of = dict(zip(keys, self.wrapped.parameters(), strict=True))
        entries = state_dict["state"]
        self._state.adopt_own_values({parameter_of.get(key, key): entries[key] for key in entries})
        # The groups are updated in place, since schedulers and the optimizer hold these dicts.
        for group, saved in zip(self.wrapped.groups, options, strict=True):
            group.update(saved)
        # torch repairs loaded groups in __setstate__. For example, it keeps AdamW's decay
        # decoupled.
        optimizer = self.wrapped.optimizer
        optimizer.__setstate__({"state": {}})
        optimizer.state = self._state  # type: ignore[assignment]

    def zero_grad(self, set_to_none: bool) -> None:
        Optimizer.zero_grad(self.wrapped.optimizer, set_to_none)

    def reduce(self) -> tuple[Any, ...]:
        """Return what the optimizer's `__reduce__` would, had it made the steps itself."""
        moments = self.wrapped.rule.moments if self.wrapped.rule else {}
        entries: dict[Any, Any] = defaultdict(dict)
        for key, entry in self._state.items():
            entries[key] = copy.copy(entry)
            if isinstance(key, Tensor):
                for name in moments.keys() & entry.keys():
                    entries[key][name] = _like_parameter(entry[name], key)
        optimizer = self.wrapped.optimizer
        return object.__new__, (type(optimizer),), {**optimizer.__getstate__(), "state": entries}

    def run_hooks(self, call: str, when: str, *arguments: Any) -> Any:
        """Run the optimizer's hooks as `run_hooks` does, unless they are the wrapper's own too."""
        if self._shares_hooks:
            return arguments[0] if arguments else None
        return run_hooks(self.wrapped.optimizer, call, when, *arguments)

    def run_step_hooks(self, when: str) -> None:
        """Run the hooks that the optimizer's own `step` would have run."""
        optimizer = self.wrapped.optimizer
        with self.guard.allowing():
            for hook in _torch.optimizer_hooks(optimizer, "step", when):
                hook(optimizer, (optimizer,), {})


def run_hooks(optimizer: Optimizer, call: str, when: str, *state_dict: Any) -> Any:
    """Run the hooks round a "state_dict" or a "load_state_dict".

    Where those take a state dict, each may replace it, and the last one is returned.
    """
    for hook in _torch.optimizer_hooks(optimizer, call, when):
        result = hook(optimizer, *state_dict)
        if state_dict and result is not None:
            state_dict = (result,)
    return state_dict[0] if state_dict else None


def _like_parameter(moment: Tensor, parameter: Tensor) -> Tensor:
    """Return a copy of the moment in the parameter's own type, as torch needs for a step."""
    if moment.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(moment)
    return moment.to(parameter, copy=True)
