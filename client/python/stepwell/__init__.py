"""Train PyTorch models against a Stepwell cluster, which holds the weights and optimizer state."""

import contextlib
import sys
from typing import TYPE_CHECKING

from stepwell._errors import (
    Aborted,
    DataLoss,
    Error,
    Exhausted,
    Exists,
    Invalid,
    Rejoined,
    Timeout,
    Unavailable,
    Unsupported,
)

if TYPE_CHECKING:
    from stepwell import lightning as lightning
    from stepwell._local_sgd import LocalSGD
    from stepwell._optimizer import ShardedOptimizer
    from stepwell._reader import pull_weights
    from stepwell._sampler import ElasticSampler
else:

    def __getattr__(name):
        # Importing torch takes seconds, which `stepwell status` must not pay.
        if name == "ShardedOptimizer":
            from stepwell._optimizer import ShardedOptimizer

            return ShardedOptimizer
        if name == "LocalSGD":
            from stepwell._local_sgd import LocalSGD

            return LocalSGD
        if name == "ElasticSampler":
            from stepwell._sampler import ElasticSampler

            return ElasticSampler
        if name == "pull_weights":
            from stepwell._reader import pull_weights

            return pull_weights
        if name == "lightning":
            import stepwell.lightning

            return stepwell.lightning
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    # This registers strategy="stepwell". A Lightning that is too old says so when it is asked for.
    if "lightning.pytorch" in sys.modules:
        with contextlib.suppress(ImportError):
            __getattr__("lightning")


__all__ = [
    "Aborted",
    "DataLoss",
    "ElasticSampler",
    "Error",
    "Exhausted",
    "Exists",
    "Invalid",
    "LocalSGD",
    "Rejoined",
    "ShardedOptimizer",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "pull_weights",
]
