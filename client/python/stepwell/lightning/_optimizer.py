"""A ShardedOptimizer that can take the place of a module's own, wherever Lightning looks."""

import functools
from typing import Any

import torch

from stepwell._errors import Unsupported
from stepwell._optimizer import ShardedOptimizer


class LightningShardedOptimizer(ShardedOptimizer):
    """A ShardedOptimizer that passes assignments to Lightning's proxy on to the real object.

    Lightning gives user code a proxy, made as a subclass of this class, which forwards only reads.
    """

    # The strategy says when a pass begins, since a LightningModule's steps need not call forward.
    _watches_forward = False

    @property
    def original(self) -> torch.optim.Optimizer:
        """The module's own optimizer. Lightning steps each by itself, so each is a job."""
        return self._optimizers[0]

    def _check_may_sit_out(self) -> None:
        raise Unsupported(
            "Lightning's loop needs the same number of batches on every rank, which an "
            "ElasticSampler does not give; use a sampler of torch's, or a loop of your own"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        proxied = vars(self).get("_optimizer")
        if proxied is not None and name in vars(proxied):
            setattr(proxied, name, value)
        else:
            super().__setattr__(name, value)


def wrap_optimizer(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer, **keywords: Any
) -> LightningShardedOptimizer:
    return _named(type(optimizer).__name__)(module, optimizer, **keywords)


@functools.cache
def _named(name: str) -> type[LightningShardedOptimizer]:
    """Return a subclass with this name, since LearningRateMonitor names metrics after the class."""
    return type(name, (LightningShardedOptimizer,), {"__module__": __name__})
