"""Train PyTorch models against a Stepwell cluster, which holds the weights and optimizer state."""

from typing import TYPE_CHECKING

from stepwell._errors import (
    Aborted,
    DataLoss,
    Error,
    Exhausted,
    Exists,
    Invalid,
    Timeout,
    Unavailable,
    Unsupported,
)

if TYPE_CHECKING:
    from stepwell._optimizer import ShardedOptimizer
else:

    def __getattr__(name):
        # Importing torch takes seconds, which `stepwell status` must not pay.
        if name == "ShardedOptimizer":
            from stepwell._optimizer import ShardedOptimizer

            return ShardedOptimizer
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Aborted",
    "DataLoss",
    "Error",
    "Exhausted",
    "Exists",
    "Invalid",
    "ShardedOptimizer",
    "Timeout",
    "Unavailable",
    "Unsupported",
]
