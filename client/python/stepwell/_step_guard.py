"""Refuses to step, or to unscale for, an optimizer that one of Stepwell's has wrapped."""

import contextlib
import weakref
from collections.abc import Iterator

from torch.optim import Optimizer

from stepwell import _torch
from stepwell._errors import Invalid

_STEP_THE_WRAPPER = (
    "step only the ShardedOptimizer or the LocalSGD, or in Lightning self.optimizers()"
)

_guards: "weakref.WeakSet[StepGuard]" = weakref.WeakSet()


class StepGuard:
    """A hook that refuses such a step, which would use one rank's gradient and bypass the job."""

    def __init__(self, wrapped: Optimizer, remedy: str = _STEP_THE_WRAPPER) -> None:
        # The reference is weak, or a user's hook that names the wrapper would keep the wrapper from
        # being collected.
        self._wrapped = weakref.ref(wrapped)
        self._remedy = remedy
        self._is_allowed = False
        has_hooks = _torch.has_hooks(wrapped)
        self._hook = wrapped.register_step_pre_hook(self._refuse) if has_hooks else None
        _guards.add(self)

    def release(self) -> None:
        _guards.discard(self)
        if self._hook is not None:
            self._hook.remove()

    @contextlib.contextmanager
    def allowing(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False

    def is_for(self, optimizer: Optimizer) -> bool:
        return optimizer is self._wrapped()

    def _refuse(self, optimizer: Optimizer, *_: object) -> None:
        # A ShardedOptimizer shares the hooks of the optimizer that it wraps.
        if self.is_for(optimizer) and not self._is_allowed:
            raise Invalid(
                f"this {type(optimizer).__name__} is wrapped, and its own steps would not reach "
                f"the job; {self._remedy}"
            )


def refuse_unscaling(optimizer: Optimizer) -> None:
    """Refuse a GradScaler's call for a wrapped optimizer.

    The scaler would not know of it when it steps the wrapper, and would unscale a second time.
    """
    if any(guard.is_for(optimizer) for guard in _guards):
        raise Invalid(
            f"this {type(optimizer).__name__} is wrapped, so its gradients would be unscaled "
            "twice; give the GradScaler's unscale_ and step only the ShardedOptimizer or the "
            "LocalSGD"
        )
