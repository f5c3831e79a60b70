"""pull_weights: one step of a job, copied into a model that takes no part in its training."""

import contextlib
import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from stepwell import _library
from stepwell._errors import Invalid
from stepwell._frozen_base import find_base
from stepwell._names import TensorNames
from stepwell._options import make_reader_options
from stepwell._tensor_binding import DTYPES, as_stored, check_dense, copy_into, from_stored
from stepwell._trainer import BorrowedBuffers, Trainer, logger


def pull_weights(
    model: torch.nn.Module,
    address: str | None = None,
    job: str | None = None,
    min_step: int = 0,
    timeout: float = 1800.0,
    *,
    strict: bool = True,
) -> int:
    """Copy one step's weights and persistent buffers into `model`, and return that step.

    Any process may call it, and training does not wait for it. After an error or Ctrl-C the model
    may hold a mixture of old and new weights.

    Args:
        model: Has some or all of the job's tensors, by name, on any devices and in any layout.
            Parameters may be of any floating-point type.
        address: The lead's HOST:PORT. Default: STEPWELL_ADDRESS.
        job: Default: STEPWELL_JOB, then "default".
        min_step: Wait until the job exists and has made this many steps.
        timeout: The deadline, in seconds.
        strict: If false, tensors that the job does not have are left as they are, and a warning
            names them. A PEFT model's frozen base may be missing in either case.

    Raises:
        stepwell.Error: With the cause and the remedy.
    """
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a {type(model).__name__}; pass the torch.nn.Module first")
    min_step = _library.whole_number("min_step", min_step)
    options = make_reader_options(address=address, job=job, timeout=timeout)
    names = TensorNames(model)
    base = {named.name for named in find_base(model, names)}
    with contextlib.closing(Trainer(options)) as reader:
        targets = _declare(names, reader)
        addresses = _library.addresses(len(targets), enumerate(each.host for each in targets))
        missing = (ctypes.c_bool * len(targets))()
        is_lenient = bool(base) or not strict
        arrays = _library.Arrays(weights=addresses, missing=missing if is_lenient else None)
        try:
            reader.pull_weights(BorrowedBuffers(arrays, targets), min_step)
        finally:
            torch.autograd.graph.increment_version([each.tensor for each in targets])
    for (_, tensor, host), is_missing in zip(targets, missing, strict=True):
        if not (is_missing or (tensor.is_cpu and host.data_ptr() == tensor.data_ptr())):
            copy_into(tensor, from_stored(host, tensor.dtype))
    absent = (each.name for each, is_missing in zip(targets, missing, strict=True) if is_missing)
    if left := [name for name in absent if name not in base]:
        if strict:
            raise Invalid(
                f"the job has no values for {left[0]}; use the trainers' model, or strict=False"
            )
        logger.warning("the job has no values for these, which are unchanged: %s", ", ".join(left))
    return reader.step_count


class _Target(NamedTuple):
    name: str
    tensor: Tensor
    host: Tensor
    """Where the library writes the tensor: its own memory if possible, or else a copy."""


def _declare(names: TensorNames, reader: Trainer) -> list[_Target]:
    """Declare the model's tensors to `reader`, and return them in that order."""
    targets = []
    for group, found in {_library.FROZEN: names.parameters, _library.BUFFER: names.buffers}.items():
        for named in found:
            tensor = check_dense(named.name, named.find())
            host = as_stored(tensor.detach().cpu())
            reader.add_tensor(named.name, named.aliases, host.shape, DTYPES[host.dtype], group)
            targets.append(_Target(named.name, tensor, host))
    return targets
