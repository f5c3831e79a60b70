"""Models with almost no arithmetic, so that a step is exchange plus update.

Backward yields real gradients, one tensor at a time and last layer first, for the price of writing
them. They differ by rank, step, tensor and element, and depend on the weights, so that a system
which drops, misplaces or delays anything ends at other weights.
"""

import abc
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]


class Model(abc.ABC):
    """Describes a module and its data. The sum of the module's output is the loss."""

    @abc.abstractmethod
    def blocks(self) -> list[list[Shape]]: ...

    @abc.abstractmethod
    def shrink(self) -> "Model":
        """Returns a model of the same kind that steps in milliseconds."""

    @property
    def shapes(self) -> list[Shape]:
        return [shape for block in self.blocks() for shape in block]

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes))

    def build(self) -> nn.Module:
        """Returns the module, with the same initial weights in every process."""
        generator = torch.Generator().manual_seed(0)
        return nn.Sequential(*(Block(shapes, generator) for shapes in self.blocks()))

    def batch(self, rank: int, step: int) -> Tensor:
        """Returns noise, long enough to give each row and column of any tensor its own number."""
        return torch.randn(2 * max(map(max, self.shapes)), generator=seeded(rank, step))


@dataclass(frozen=True)
class GptShapes(Model):
    """GPT-2's tensors."""

    layers: int
    width: int
    vocabulary: int
    context: int

    def blocks(self) -> list[list[Shape]]:
        width = self.width
        embeddings: list[Shape] = [(self.vocabulary, width), (self.context, width)]
        norm: list[Shape] = [(width,), (width,)]
        attention: list[Shape] = [(width, 3 * width), (3 * width,), (width, width), (width,)]
        perceptron: list[Shape] = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
        return [embeddings, *[norm + attention + norm + perceptron] * self.layers, norm]

    def shrink(self) -> Model:
        return replace(self, layers=2, width=64, vocabulary=256, context=256)


@dataclass(frozen=True)
class EqualTensors(Model):
    """One matrix, cut by rows into `count` tensors."""

    count: int
    rows: int
    columns: int

    def blocks(self) -> list[list[Shape]]:
        return [[(self.rows // self.count, self.columns)] * self.count]

    def shrink(self) -> Model:
        return replace(self, columns=2)


def seeded(rank: int, step: int) -> torch.Generator:
    return torch.Generator().manual_seed(step * 1024 + rank)


class SyntheticLayer(torch.autograd.Function):
    """Stands in for a layer. The weight's gradient is a column plus a row, cut from the input."""

    @staticmethod
    def forward(context: Any, activation: Tensor, weight: Tensor) -> Tensor:
        matrix = weight.view(-1, weight.shape[-1])
        rows, columns = matrix.shape
        context.column = activation[:rows].view(*weight.shape[:-1], 1)
        context.row = activation[-columns:] + matrix[0]
        return activation.roll(1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], context.column + context.row


class Block(nn.Module):
    def __init__(self, shapes: list[Shape], generator: torch.Generator) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            column = 0.02 * torch.randn(*shape[:-1], 1, generator=generator)
            row = 0.02 * torch.randn(shape[-1], generator=generator)
            self.register_parameter(f"weight{index}", nn.Parameter(column + row))

    def forward(self, activation: Tensor) -> Tensor:
        for weight in self.parameters(recurse=False):
            activation = SyntheticLayer.apply(activation, weight)
        return activation
