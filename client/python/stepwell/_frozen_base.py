"""Leaves the frozen base of a PEFT model out of its job, which holds only checksums of it.

Every trainer loads the base for itself. The checksums are one small frozen tensor of the job, so
they reach newcomers and checkpoints, and no trainer goes on with an adapter that was trained on
another base.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from stepwell._errors import Invalid
from stepwell._names import NamedTensor, TensorNames

# PEFT keeps the original of a module that it trains whole under this name. That is often a new
# head, whose random weights differ between ranks.
_REPLACED_MODULE = "original_module"


def find_base(model: nn.Module, names: TensorNames) -> list[NamedTensor]:
    """Return the frozen parameters that belong to no adapter, or none if there is no adapter.

    An adapter that is frozen for now is not part of the base, since a script may switch to it.
    """
    adapters = {name for module in model.modules() for name in vars(module).get("peft_config", ())}
    if not adapters:
        return []
    outside_base = adapters | {_REPLACED_MODULE}
    return [
        named
        for named in names.parameters
        if _is_frozen(named.find()) and outside_base.isdisjoint(named.name.split("."))
    ]


class FrozenBase:
    """A value for ShardedOptimizer's `ignore`. It ignores nothing in a model with no adapter."""

    def __init__(self, model: nn.Module) -> None:
        names = TensorNames(model)
        self._tensors = find_base(model, names)
        trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
        self._device = next((parameter.device for parameter in trained), torch.device("cpu"))
        self._own = self._find_checksums()
        # The library reads and writes this tensor like any of the model's.
        self._in_job = nn.Parameter(self._own.clone(), requires_grad=False)

    def __iter__(self) -> Iterator[str]:
        return (named.name for named in self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def checksums(self) -> NamedTensor:
        """The tensor that the job holds in place of the base."""
        return NamedTensor("frozen_base_checksums", [], lambda: self._in_job)

    def broadcast(self) -> None:
        """Give every rank of the default process group rank 0's base, as DDP does."""
        if not self._tensors:
            return
        lowest = self._own.clone()
        torch.distributed.broadcast(lowest, 0)
        differs = (lowest != self._own).int()
        torch.distributed.all_reduce(differs)
        for named, count in zip(self._tensors, differs.tolist(), strict=True):
            if count and (tensor := named.find()) is not None:
                values = tensor.detach().contiguous()
                torch.distributed.broadcast(values, 0)
                tensor.data.copy_(values)
        self._own = lowest
        self._in_job.data.copy_(lowest)

    def check(self) -> None:
        """Refuse a base that is not the job's, and note any edit for the job's next step.

        The library has written the job's checksums if this trainer has just joined or rejoined.
        """
        before, now = self._own, self._find_checksums()
        if (differs := (self._in_job != before) & (self._in_job != now)).any():
            name = self._tensors[int(differs.nonzero()[0])].name
            raise Invalid(
                f"{name} differs from the one that the job's adapter is trained on, and a PEFT "
                "model's frozen base is not stored in the job; load the same base in the same type "
                "on every rank, and call set_seed() before making any of it at random, or pass "
                "ignore=() to a new job, so that it stores the base"
            )
        self._own = now
        self._in_job.data.copy_(now)

    def _find_checksums(self) -> Tensor:
        sums = [_sum_words(named.find()).to(self._device) for named in self._tensors]
        return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.int64)


def _is_frozen(parameter: Tensor | None) -> bool:
    return parameter is not None and not parameter.requires_grad


def _sum_words(parameter: Tensor | None) -> Tensor:
    """Return the sum, modulo 2**64, of the parameter's memory as 64-bit words.

    The library's checksums need an open trainer, and these are needed before there is one. A
    parameter with no plain memory of its own, such as one that is offloaded, gives 0.
    """
    values = None if parameter is None else parameter.data
    if type(values) is not Tensor or values.is_meta or values.layout != torch.strided:
        return torch.tensor(0)
    octets = values.reshape(-1).view(torch.uint8)
    if not octets.numel() or octets.numel() % 8 or octets.storage_offset() % 8:
        octets = nn.functional.pad(octets, (0, 8 - octets.numel() % 8))
    return octets.view(torch.int64).sum()
