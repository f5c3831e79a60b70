"""The models that an accelerator has prepared for training, which DDP would have wrapped."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from stepwell._errors import Invalid
from stepwell._names import TensorNames, read_patterns
from stepwell._replicas import list_parameters


class PreparedModels:
    """Finds the models of each optimizer's job, and the tensors that the job is to ignore."""

    def __init__(self, ignore: str | Iterable[str] | None, *, shares_buffers: bool) -> None:
        self._models: list[nn.Module] = []
        self._patterns = read_patterns(ignore)
        self._unmatched = set(self._patterns)
        self._shares_buffers = shares_buffers

    def __contains__(self, model: nn.Module) -> bool:
        return model in self._models

    def add(self, model: nn.Module) -> None:
        self._models.append(model)
        self._unmatched -= set(self.find_patterns(model))

    def clear(self) -> None:
        self._models.clear()

    def find_patterns(self, model: nn.Module) -> list[str]:
        """Return the patterns of `ignore` that match a tensor of `model`."""
        return [pattern for pattern in self._patterns if _has_match(model, pattern)]

    def check_patterns(self) -> None:
        if self._unmatched:
            raise Invalid(
                f"ignore has {min(self._unmatched)!r}, which matches no tensor of a prepared "
                "model; give a tensor's name, a module's, or a pattern with *"
            )

    def find_holders(self, optimizer: torch.optim.Optimizer) -> list[nn.Module]:
        """Return the models that hold any of the optimizer's parameters."""
        wanted = set(map(id, list_parameters(optimizer)))
        return [model for model in self._models if wanted & set(map(id, model.parameters()))]

    def combine(
        self, models: Sequence[nn.Module], loose: Sequence[Tensor]
    ) -> tuple[nn.Module, list[str]]:
        """Return one module with `models` and the `loose` parameters, and its `ignore`."""
        if len(models) == 1 and not loose:
            return models[0], self._find_ignored(models[0])
        ignore = [
            f"{index}.{pattern}"
            for index, model in enumerate(models)
            for pattern in self._find_ignored(model)
        ]
        return nn.ModuleList([*models, nn.ParameterList(loose)]), ignore

    def _find_ignored(self, model: nn.Module) -> list[str]:
        buffers = [] if self._shares_buffers else TensorNames(model).all_buffers
        return self.find_patterns(model) + [named.name for named in buffers]

    def has_gradients(self) -> bool:
        return any(each.grad is not None for model in self._models for each in model.parameters())


def find_loose(optimizer: torch.optim.Optimizer, models: Sequence[nn.Module]) -> list[Tensor]:
    """Return the optimizer's parameters that none of `models` holds."""
    held = {id(parameter) for model in models for parameter in model.parameters()}
    return [parameter for parameter in list_parameters(optimizer) if id(parameter) not in held]


def _has_match(model: nn.Module, pattern: str) -> bool:
    try:
        TensorNames(model, pattern)
    except Invalid:
        return False
    return True
