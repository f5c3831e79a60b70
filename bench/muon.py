"""The optimizers of the Muon work: Muon for the layers' matrices, and AdamW for the rest.

torch.optim.Muon multiplies in bfloat16, which many processors do very slowly, while a CPU shard
multiplies in float32. So the peers and the reference run the same algorithm in float32.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# At this rate a step moves a weight about as far as a step of the benchmark's AdamW does.
MUON: dict[str, Any] = {"lr": 2**-4, "weight_decay": 2**-9, "momentum": 0.95}
# These are torch.optim.Muon's defaults.
COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
EPSILON = 1e-7


def split_parameters(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Returns Muon's parameters, and then AdamW's. The first block holds the embeddings."""
    _, *layers = model.children()
    matrices: list[Tensor] = [
        each for layer in layers for each in layer.parameters() if each.dim() == 2
    ]
    taken = set(map(id, matrices))
    return matrices, [each for each in model.parameters() if id(each) not in taken]


def orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    linear, cubic, quintic = COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=EPSILON)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Float32Muon(Optimizer):
    def __init__(self, params: Iterable[Any], **options: Any) -> None:
        super().__init__(params, options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            rate, share = group["lr"], group["momentum"]
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - share)
                update = orthogonalize(weight.grad.lerp(momentum, share))
                rows, columns = weight.shape
                weight.mul_(1 - rate * group["weight_decay"])
                weight.add_(update, alpha=-rate * math.sqrt(max(1, rows / columns)))
