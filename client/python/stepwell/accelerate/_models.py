"""The models that an accelerator has prepared for training, which DDP would have wrapped."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from stepwell._errors import Invalid
from stepwell._frozen_base import FrozenBase
from stepwell._names import TensorNames, read_patterns
from stepwell._replicas import broadcast_model, list_parameters


class PreparedModels:
    """Finds the models of each optimizer's job, and the tensors that the job is to ignore."""

    def __init__(self, ignore: str | Iterable[str] | None, *, shares_buffers: bool) -> None:
        self._models: list[nn.Module] = []
        self._leaves_out_base = ignore is None
        self._patterns = read_patterns(ignore)
        self._unmatched = set(self._patterns)
        self._shares_buffers = shares_buffers

    def __contains__(self, model: nn.Module) -> bool:
        return model in self._models

    def add(self, model: nn.Module) -> None:
        self._models.append(model)
        self._unmatched -= set(self._find_patterns(model))

    def clear(self) -> None:
        self._models.clear()

    def broadcast(self, model: nn.Module) -> None:
        """Give every rank rank 0's tensors. A frozen base travels only where it differs."""
        ignored = self._find_ignored(model)
        if self._leaves_out_base:
            base = FrozenBase(model)
            base.broadcast()
            ignored += base
        broadcast_model(model, ignored)

    def check_patterns(self) -> None:
        if self._unmatched:
            raise Invalid(
                f"ignore has {min(self._unmatched)!r}, which matches no tensor of a prepared "
                "model; give a tensor's name, a module's, or a pattern with *"
            )

    def has_gradients(self) -> bool:
        return any(each.grad is not None for model in self._models for each in model.parameters())

    def find_holders(self, optimizer: torch.optim.Optimizer) -> list[nn.Module]:
        """Return the models that hold any of the optimizer's parameters."""
        wanted = set(map(id, list_parameters(optimizer)))
        return [model for model in self._models if wanted & set(map(id, model.parameters()))]

    def combine(
        self, models: Sequence[nn.Module], loose: Sequence[Tensor]
    ) -> tuple[nn.Module, Iterable[str]]:
        """Return one module with `models` and the `loose` parameters, and its job's `ignore`."""
        if len(models) == 1 and not loose:
            whole, ignored = models[0], self._find_ignored(models[0])
        else:
            whole = nn.ModuleList([*models, nn.ParameterList(loose)])
            ignored = [
                f"{index}.{pattern}"
                for index, model in enumerate(models)
                for pattern in self._find_ignored(model)
            ]
        if self._leaves_out_base and (base := _BaseAndOthers(whole, ignored)):
            return whole, base
        return whole, ignored

    def _find_ignored(self, model: nn.Module) -> list[str]:
        buffers = [] if self._shares_buffers else TensorNames(model).all_buffers
        return self._find_patterns(model) + [named.name for named in buffers]

    def _find_patterns(self, model: nn.Module) -> list[str]:
        """Return those patterns of `ignore` that are for this model, and not for another."""
        return [pattern for pattern in self._patterns if _has_match(model, pattern)]


class _BaseAndOthers(FrozenBase):
    """An `ignore` that names other tensors beside the frozen base."""

    def __init__(self, model: nn.Module, others: list[str]) -> None:
        super().__init__(model)
        self._others = others

    def __iter__(self) -> Iterator[str]:
        return iter([*super().__iter__(), *self._others])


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
