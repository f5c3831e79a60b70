"""Parameter groups, as torch.optim keeps them."""

from typing import Any

from torch import Tensor

Groups = list[dict[str, Any]]


def is_unfrozen(parameter: Tensor) -> bool:
    """Whether torch.optim would step the parameter, now or after a backward pass."""
    return parameter.requires_grad or parameter.grad is not None
