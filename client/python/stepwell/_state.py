"""A job's state as tensors in host memory, to and from a stepwell_state."""

import ctypes
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell import _library
from stepwell._slot import Slot, as_stored
from stepwell._trainer import Loan, Trainer

# Weights are fetched about this many bytes at a time, as a frozen model may be most of the memory.
_FETCH_BYTES = 256 << 20


class State(NamedTuple):
    """Tensors that come from the job are in the form that it stores."""

    step_count: int
    steps: dict[Slot, int]
    moments: dict[str, dict[Slot, Tensor]]
    """By torch.optim's names."""
    weights: dict[Slot, Tensor]
    scalars: dict[Slot, float]


def consolidate(
    trainer: Trainer, slots: Sequence[Slot], moments: Collection[str], masters: Sequence[Slot]
) -> State:
    """Return the steps of `slots` and whichever `moments` they have, and the `masters`' weights."""
    room = State(0, {}, {name: _allocate(slots) for name in moments}, _allocate(masters), {})
    packed = _pack(room, trainer.tensor_count)
    trainer.consolidate(packed)
    return State(
        packed.step_count,
        {slot: packed.steps[slot.index] for slot in slots},
        {
            name: _filled(room.moments[name], packed.moments[position].arrays)
            for position, name in enumerate(moments)
        },
        _filled(room.weights, packed.weights),
        {slot: packed.scalars[slot.index] for slot in slots},
    )


def fetch_weights(trainer: Trainer, slots: Iterable[Slot]) -> Iterator[tuple[Slot, Tensor]]:
    """Yield the job's master of each of these tensors, if it has one."""
    batch: list[Slot] = []
    size = 0
    for slot in slots:
        batch.append(slot)
        size += slot.dense.numel() * slot.stored_dtype.itemsize
        if size >= _FETCH_BYTES:
            yield from consolidate(trainer, [], [], batch).weights.items()
            batch, size = [], 0
    if batch:
        yield from consolidate(trainer, [], [], batch).weights.items()


def restore(trainer: Trainer, loan: Loan, state: State) -> None:
    """Make `state` the job's. Its tensors may be of any device, type and layout."""
    dense = state._replace(
        moments={name: _on_host(tensors) for name, tensors in state.moments.items()},
        weights=_on_host(state.weights),
    )
    trainer.restore(loan, _pack(dense, trainer.tensor_count))


def _allocate(slots: Sequence[Slot]) -> dict[Slot, Tensor]:
    """Room for what the job turns out not to have is never touched, so it costs no memory."""
    return {
        slot: torch.empty(slot.dense.shape, dtype=slot.stored_dtype, device="cpu") for slot in slots
    }


def _on_host(tensors: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    return {
        slot: as_stored(tensor.detach().cpu().to_dense()).to(slot.stored_dtype)
        for slot, tensor in tensors.items()
    }


def _pack(state: State, count: int) -> _library.State:
    """The result keeps its lists alive, but not the tensors."""
    steps = (ctypes.c_uint64 * count)()
    for slot, number in state.steps.items():
        steps[slot.index] = number
    scalars = (ctypes.c_float * count)()
    for slot, scalar in state.scalars.items():
        scalars[slot.index] = scalar
    moments = [
        _library.Moment(name.encode(), _addresses(tensors, count))
        for name, tensors in state.moments.items()
    ]
    return _library.State(
        step_count=state.step_count,
        steps=steps,
        weights=_addresses(state.weights, count),
        moments=(_library.Moment * len(moments))(*moments),
        moment_count=len(moments),
        scalars=scalars,
    )


def _addresses(tensors: Mapping[Slot, Tensor], count: int) -> "ctypes.Array[ctypes.c_void_p]":
    return _library.addresses(count, ((slot.index, tensor) for slot, tensor in tensors.items()))


def _filled(tensors: Mapping[Slot, Tensor], addresses: Sequence[int | None]) -> dict[Slot, Tensor]:
    return {slot: tensor for slot, tensor in tensors.items() if addresses[slot.index]}
