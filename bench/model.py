"""Models with almost no arithmetic, so that a step is exchange plus update.

Backward yields real gradients, one tensor at a time and last layer first, for the price of writing
them. They differ by rank, step, tensor and element, and depend on the weights, so that a system
which drops, misplaces or delays anything ends at other weights.
"""

import abc
import functools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]

# With its usual epsilon Adam ignores the gradient's scale, and a sum would pass for a mean. An
# epsilon as large as the gradients takes no longer. Powers of two make the decay factor exact in
# every system.
ADAMW: dict[str, Any] = {"lr": 2**-10, "weight_decay": 2**-3, "eps": 1.0}


class Model(abc.ABC):
    """Describes a module and its data. The sum of the module's output is the loss."""

    adamw: ClassVar[dict[str, Any]] = ADAMW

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

    @property
    def max_norm(self) -> float:
        """The limit of a clip, which is a third to a half of the mean gradient's norm."""
        return math.sqrt(self.parameters) / 4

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


class NoisyGptShapes(GptShapes):
    """GPT-2's tensors, whose changes compress no better than those of a GPT trained from scratch.

    Each weight is drawn by itself from N(0, 0.02). Each element of a gradient has new noise for
    each rank and step, and the gradient's norm varies as a real one does. A step moves the weights
    further than Adam does at a rate of 3e-4.
    """

    adamw: ClassVar[dict[str, Any]] = ADAMW | {"lr": 2**-9}

    def build(self) -> nn.Module:
        return NoisyModule(self.blocks())

    def batch(self, rank: int, step: int) -> Tensor:
        """Returns a number for each parameter. Drawing them afresh would take longer than a step,
        so they are cut from a longer sequence at a random place."""
        first = int(torch.randint(self.parameters, (), generator=seeded(rank, step)))
        return draw_noise(2 * self.parameters)[first : first + self.parameters]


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


@functools.cache
def draw_noise(count: int) -> Tensor:
    return torch.randn(count, generator=seeded(0, 0))


class NoisyLayer(torch.autograd.Function):
    """Stands in for a layer. The weight's gradient is its scaled noise plus its first row."""

    @staticmethod
    def forward(context: Any, scale: Tensor, weight: Tensor, noise: Tensor) -> Tensor:
        context.scale = scale.item()
        context.noise = noise.view_as(weight)
        context.row = weight.view(-1, weight.shape[-1])[0].clone()
        return scale.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], context.row.add(context.noise, alpha=context.scale), None


class NoisyBlock(nn.Module):
    def __init__(self, shapes: list[Shape], generator: torch.Generator) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            weight = 0.02 * torch.randn(shape, generator=generator)
            self.register_parameter(f"weight{index}", nn.Parameter(weight))

    def forward(self, scale: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Passes the scale through each layer, and returns the noise that is left over."""
        for weight in self.parameters(recurse=False):
            scale = NoisyLayer.apply(scale, weight, noise[: weight.numel()])
            noise = noise[weight.numel() :]
        return scale, noise


class NoisyModule(nn.Sequential):
    def __init__(self, blocks: list[list[Shape]]) -> None:
        generator = torch.Generator().manual_seed(0)
        super().__init__(*(NoisyBlock(shapes, generator) for shapes in blocks))

    def forward(self, noise: Tensor) -> Tensor:
        scale = (0.8 * noise[0]).exp().clamp(min=0.6)
        for block in self:
            scale, noise = block(scale, noise)
        return scale
