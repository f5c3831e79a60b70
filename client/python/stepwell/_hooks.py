"""torch's wrapper of `step`, which runs hooks and marks the call for the profiler.

With nobody listening it still takes a quarter of the Python time of a small model's step.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def wrap_step(func: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Return a `step` that goes through torch's wrapper only when that has something to do."""
    wrapped = Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def choose(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        is_heard = (
            profiler._is_profiler_enabled
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or optimizer._optimizer_step_post_hooks
            or optimizer._guard.has_company(optimizer._optimizer_step_pre_hooks)
        )
        chosen: Callable[..., Result] = wrapped if is_heard else func
        return chosen(optimizer, *arguments, **keywords)

    return cast(Callable[Arguments, Result], choose)
