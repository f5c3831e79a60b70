"""Refuses calls that go round Stepwell's optimizer, to the one that it wraps or to its own state.

Each would work without a word, and leave the trainers with different weights or a lost edit.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sized

from torch.optim import Optimizer

from stepwell._errors import Invalid, Unsupported


class WrappedGuard:
    """Watches an optimizer whose steps are made on the shards. Its wrapper shares its hooks."""

    def __init__(self, wrapped: Optimizer) -> None:
        # Weak, or a user's hook that names the wrapper would keep it from being collected.
        self._wrapped = weakref.ref(wrapped)
        self._hooks = [
            wrapped.register_step_pre_hook(self._refuse_step),
            wrapped.register_state_dict_pre_hook(self._refuse_empty_state),
        ]

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def has_company(self, step_pre_hooks: Sized) -> bool:
        """Whether there are any but its own, which does nothing in the wrapper's step."""
        return len(step_pre_hooks) > bool(self._hooks)

    def _refuse_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is self._wrapped():
            raise Invalid(
                f"this {type(optimizer).__name__} is wrapped, and the shards make its steps; step "
                "only the ShardedOptimizer or the LocalSGD, or in Lightning self.optimizers()"
            )

    def _refuse_empty_state(self, optimizer: Optimizer) -> None:
        if optimizer is self._wrapped():
            raise Invalid(
                "the wrapped optimizer's state is on the shards, so its own state_dict() would be "
                "empty; call the ShardedOptimizer's"
            )


def refuse_local_state(wrapper: Optimizer, wrapped: Optimizer) -> None:
    if wrapped.param_groups is not wrapper.param_groups:
        raise Unsupported(
            "the wrapped optimizer has loaded state or param_groups was replaced, and the "
            "shards know nothing of that; load only the ShardedOptimizer, and change "
            "param_groups in place"
        )
    if any(wrapper.state.values()) or any(wrapped.state.values()):
        raise Unsupported(
            "optimizer.state was written to, but the state is on the shards; clear it, and "
            "pass an edited state_dict() to the ShardedOptimizer's load_state_dict()"
        )


class InnerGuard:
    """Watches a LocalSGD's inner optimizer, whose own steps would never lead to a round."""

    def __init__(self, inner: Optimizer) -> None:
        self._is_allowed = False
        # Some wrappers of optimizers never call Optimizer.__init__, and so have no hooks.
        has_hooks = hasattr(inner, "_optimizer_step_pre_hooks")
        self._hook = inner.register_step_pre_hook(self._refuse_step) if has_hooks else None

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    @contextlib.contextmanager
    def allowing(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False

    def _refuse_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._is_allowed:
            raise Invalid(
                f"this {type(optimizer).__name__} belongs to a LocalSGD, and its own steps would "
                "never lead to a round; step only the LocalSGD"
            )
