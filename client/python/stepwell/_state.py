"""Moves a job's state between a stepwell_state and tensors in host memory."""

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import _library
from stepwell._rule import Rule
from stepwell._tensor_binding import TensorBinding, as_stored
from stepwell._trainer import BorrowedBuffers, Trainer

# Weights are fetched about this many bytes at a time, as a frozen model may be most of the memory.
_FETCH_BYTES = 256 << 20


class State(NamedTuple):
    """Some or all of a job's state. Tensors from the job are in the form that it stores."""

    step_count: int
    steps: dict[TensorBinding, int]
    moments: dict[str, dict[TensorBinding, Tensor]]
    """The moments, by torch.optim's names for them."""
    weights: dict[TensorBinding, Tensor]
    scalars: dict[str, dict[TensorBinding, float]]
    rules: dict[TensorBinding, str]
    """The rule of each parameter that has been stepped. A frozen one has no group to say it."""
    cursor: _library.Cursor | None = None
    """The job's place in the data. A load without one keeps the job's."""


def empty_state(step_count: int = 0) -> State:
    return State(step_count, {}, {}, {}, {}, {})


def merge(states: Iterable[State]) -> State:
    """Return the states of several optimizers, which share no parameter, as one."""
    merged = empty_state()
    for state in states:
        merged = merged._replace(step_count=max(merged.step_count, state.step_count))
        merged.steps.update(state.steps)
        merged.rules.update(state.rules)
        merged.weights.update(state.weights)
        for name, tensors in state.moments.items():
            merged.moments.setdefault(name, {}).update(tensors)
        for name, scalars in state.scalars.items():
            merged.scalars.setdefault(name, {}).update(scalars)
    return merged


def consolidate(
    trainer: Trainer,
    rules: Mapping[TensorBinding, Rule],
    masters: Sequence[TensorBinding],
    cursor: _library.Cursor | None = None,
) -> State:
    """Fetch the state that each parameter has under its rule, and the weights of `masters`.

    This fills any `cursor` too, whose list lasts until the trainer's next call.
    """
    outputs = empty_state()._replace(
        weights={each: _allocate(each, each.shape) for each in masters}, cursor=cursor
    )
    for binding, rule in rules.items():
        for name in rule.moments:
            outputs.moments.setdefault(name, {})
        for name, shape in rule.moment_shapes(binding.shape, binding.dtype).items():
            outputs.moments[name][binding] = _allocate(binding, shape)
        for name in rule.scalars:
            outputs.scalars.setdefault(name, {})[binding] = 0.0
    packed = _pack(outputs, trainer.tensor_count)
    trainer.consolidate(packed)
    return State(
        packed.step_count,
        {binding: packed.steps[binding.index] for binding in rules},
        {
            name: _filled(tensors, packed.moments[position].arrays)
            for position, (name, tensors) in enumerate(outputs.moments.items())
        },
        _filled(outputs.weights, packed.weights),
        {
            name: {each: packed.named_scalars[position].values[each.index] for each in bindings}
            for position, (name, bindings) in enumerate(outputs.scalars.items())
        },
        {binding: rule.name for binding, rule in rules.items() if packed.steps[binding.index]},
    )


def fetch_steps(trainer: Trainer, bindings: Iterable[TensorBinding]) -> dict[TensorBinding, int]:
    packed = _pack(empty_state(), trainer.tensor_count)
    trainer.consolidate(packed)
    return {binding: packed.steps[binding.index] for binding in bindings}


def fetch_weights(
    trainer: Trainer, bindings: Iterable[TensorBinding]
) -> Iterator[tuple[TensorBinding, Tensor]]:
    """Yield the job's master of each of these tensors, if it has one."""
    batch: list[TensorBinding] = []
    size = 0
    for binding in bindings:
        batch.append(binding)
        size += binding.dense.numel() * binding.stored_dtype.itemsize
        if size >= _FETCH_BYTES:
            yield from consolidate(trainer, {}, batch).weights.items()
            batch, size = [], 0
    if batch:
        yield from consolidate(trainer, {}, batch).weights.items()


def restore(trainer: Trainer, borrowed: BorrowedBuffers, state: State) -> None:
    """Make `state` the job's. Its tensors may be of any device, type and layout."""
    dense = state._replace(
        moments={name: _on_host(tensors) for name, tensors in state.moments.items()},
        weights=_on_host(state.weights),
    )
    trainer.restore(borrowed, _pack(dense, trainer.tensor_count))


def _allocate(binding: TensorBinding, shape: torch.Size) -> Tensor:
    """Return an empty host tensor for the binding's weights, or for a moment of this shape.

    A tensor that the job turns out not to have is never written, so it costs no memory.
    """
    stored_shape = (*shape, *binding.dense.shape[len(binding.shape) :])
    return torch.empty(stored_shape, dtype=binding.stored_dtype, device="cpu")


def _on_host(tensors: Mapping[TensorBinding, Tensor]) -> dict[TensorBinding, Tensor]:
    return {
        binding: as_stored(tensor.detach().cpu().to_dense()).to(binding.stored_dtype)
        for binding, tensor in tensors.items()
    }


def _pack(state: State, count: int) -> _library.State:
    """Return `state` for the library. The result keeps its arrays alive, but not the tensors."""
    rules = {binding: name.encode() for binding, name in state.rules.items()}
    scalars = [
        _library.Scalar(name.encode(), _by_tensor(ctypes.c_float, count, values))
        for name, values in state.scalars.items()
    ]
    moments = [
        _library.Moment(name.encode(), _addresses(tensors, count))
        for name, tensors in state.moments.items()
    ]
    return _library.State(
        step_count=state.step_count,
        steps=_by_tensor(ctypes.c_uint64, count, state.steps),
        weights=_addresses(state.weights, count),
        moments=(_library.Moment * len(moments))(*moments),
        moment_count=len(moments),
        named_scalars=(_library.Scalar * len(scalars))(*scalars),
        named_scalar_count=len(scalars),
        rules=_by_tensor(ctypes.c_char_p, count, rules),
        cursor=None if state.cursor is None else ctypes.pointer(state.cursor),
    )


def _by_tensor(kind: Any, count: int, values: Mapping[TensorBinding, object]) -> Any:
    """Return a C array with an entry for each tensor, which is 0 if it is not given."""
    array = (kind * count)()
    for binding, value in values.items():
        array[binding.index] = value
    return array


def _addresses(
    tensors: Mapping[TensorBinding, Tensor], count: int
) -> "ctypes.Array[ctypes.c_void_p]":
    return _library.addresses(
        count, ((binding.index, tensor) for binding, tensor in tensors.items())
    )


def _filled(
    tensors: Mapping[TensorBinding, Tensor], addresses: Sequence[int | None]
) -> dict[TensorBinding, Tensor]:
    """Return the tensors that the library has written. It has set the others' addresses to NULL."""
    return {binding: tensor for binding, tensor in tensors.items() if addresses[binding.index]}
