"""The tensors that a module's `state_dict` would save, each once, under the job's names."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Named(NamedTuple):
    name: str
    aliases: list[str]
    """Its other names, if it is tied."""
    find: Callable[[], Tensor | None]
    """Gives it afresh, since a module may replace a buffer."""


def find_parameters(model: torch.nn.Module) -> list[Named]:
    return _merge_tied(
        (name, functools.partial(_itself, parameter))
        for name, parameter in model.named_parameters(remove_duplicate=False)
    )


def find_buffers(model: torch.nn.Module) -> list[Named]:
    return _merge_tied(
        (f"{path}.{key}", functools.partial(module._buffers.get, key))
        for path, module in model.named_modules(remove_duplicate=False)
        for key, buffer in module._buffers.items()
        if buffer is not None and key not in module._non_persistent_buffers_set
    )


def plain_name(name: str) -> str:
    """Drop torch.compile's prefixes, so that compiled and plain models can share a job."""
    return ".".join(part for part in name.split(".") if part not in ("", "_orig_mod"))


def _merge_tied(found: Iterable[tuple[str, Callable[[], Tensor | None]]]) -> list[Named]:
    merged: dict[int, Named] = {}
    for path, find in found:
        name = plain_name(path)
        named = merged.setdefault(id(find()), Named(name, [], find))
        if name != named.name:
            named.aliases.append(name)
    return list(merged.values())


def _itself(parameter: Tensor) -> Tensor:
    return parameter
