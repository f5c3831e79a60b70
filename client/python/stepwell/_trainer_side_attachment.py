"""What a ShardedOptimizer does to a wrapped optimizer that runs in the trainers.

Such an optimizer keeps its own `state`, and its own methods run its hooks.
"""

import contextlib
import copy
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stepwell import _torch
from stepwell._errors import Invalid
from stepwell._optimizer_values import OptimizerValues
from stepwell._position import Position
from stepwell._state_dict import OUR_KEY, read_step_count, with_our_key
from stepwell._step_guard import StepGuard
from stepwell._wrapped import Wrapped


class TrainerSideAttachment:
    """Ties one such optimizer to a job that has been joined, until `release`."""

    def __init__(self, wrapped: Wrapped, state: OptimizerValues, position: Position) -> None:
        self.wrapped = wrapped
        self._state = state
        self._position = position
        outer, *inner = state.parts
        remedy = (
            f"only the step of {wrapped.class_name} may step it, so call the ShardedOptimizer's "
            "step. In place of SAM's first_step and second_step, make the first pass and then call "
            "step(closure), with a closure that makes the second"
        )
        self._guards = [StepGuard(outer), *(StepGuard(part, remedy) for part in inner)]
        # A script may load the optimizer itself, and a scheduler must then see the new groups.
        self._load_hooks = [
            part.register_load_state_dict_post_hook(self._after_own_load)
            for part in state.parts[:1]
            if _torch.has_hooks(part, "load_state_dict")
        ]

    def release(self) -> None:
        """Let the optimizer step by itself again."""
        for hook in self._load_hooks:
            hook.remove()
        for guard in self._guards:
            guard.release()

    def adopt_assignments(self) -> None:
        """Take in new `param_groups` that a script, or a load, has given the optimizer."""
        assigned = self.wrapped.optimizer.param_groups
        if assigned is self.wrapped.groups:
            return
        self.wrapped.groups[:] = assigned
        for part in self._state.parts:
            if vars(part).get("param_groups") is assigned:
                part.param_groups = self.wrapped.groups

    def _after_own_load(self, _: object) -> None:
        if not self._state.is_loading:
            self.adopt_assignments()
            self._position.note_read()

    def step(self, closure: Callable[[], Any] | None, keywords: Mapping[str, Any]) -> Any:
        step: Callable[..., Any] = self.wrapped.optimizer.step
        with contextlib.ExitStack() as stack:
            for guard in self._guards:
                stack.enter_context(guard.allowing())
            return step(**keywords) if closure is None else step(closure, **keywords)

    def zero_grad(self, set_to_none: bool) -> None:
        # A class's own method need not take the argument.
        self.wrapped.optimizer.zero_grad(**({} if set_to_none else {"set_to_none": False}))

    def state_dict(self, step_count: int) -> dict[str, Any]:
        """Return a copy of the optimizer's own state dict, on the CPU."""
        self._check_state_is_kept()
        saved: dict[str, Any] = _copy_to_host(self.wrapped.optimizer.state_dict())
        if _has_torchs_format(saved):
            return with_our_key(saved, step_count)
        return {**saved, OUR_KEY: {"step_count": step_count}}

    def reduce(self) -> tuple[Any, ...]:
        """Return the optimizer's own `__reduce__`."""
        self._check_state_is_kept()
        optimizer = self.wrapped.optimizer
        return (
            object.__new__,
            (type(optimizer),),
            optimizer.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[2],
        )

    def _check_state_is_kept(self) -> None:
        if self._state.is_lost:
            raise Invalid(
                f"the state of {self._state.class_names} was dropped, as it was ahead of the job's "
                "when a step failed; to go on with the job, make a new optimizer with resume=True"
            )


def split_step_count(saved: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Undo what an attachment's `state_dict` adds: return the class's own dict, and the steps."""
    counted = saved if _has_torchs_format(saved) else {**saved, "state": {}, "param_groups": []}
    try:
        step_count = read_step_count(counted)
    except (AttributeError, KeyError, TypeError):
        raise Invalid("this is no state dict; pass what an optimizer's state_dict() gave") from None
    return {key: value for key, value in saved.items() if key != OUR_KEY}, step_count


def _has_torchs_format(saved: Mapping[str, Any]) -> bool:
    return isinstance(saved.get("state"), Mapping) and isinstance(saved.get("param_groups"), list)


def _copy_to_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update((key, _copy_to_host(each)) for key, each in value.items())
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(_copy_to_host, value))
    return value
