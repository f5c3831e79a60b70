"""What `StepwellAccelerator.prepare` returns for a DataLoader that reads an ElasticSampler."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader


class ElasticLoader:
    """Moves each batch to the device, and otherwise is the DataLoader.

    accelerate's own wrapper would divide this rank's share among the ranks again. It also reads one
    batch ahead, which the sampler would count as trained on.
    """

    def __init__(
        self, loader: DataLoader[Any], device: torch.device | None, *, non_blocking: bool
    ) -> None:
        self._loader = loader
        self._device = device
        self._non_blocking = non_blocking

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if self._device is None:
                yield batch
            else:
                yield send_to_device(batch, self._device, non_blocking=self._non_blocking)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)
