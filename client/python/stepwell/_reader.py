"""pull_weights: one step of a job, copied into a model that takes no part in its training."""

import contextlib
import ctypes

import torch
from torch import Tensor

from stepwell import _library
from stepwell._errors import Invalid
from stepwell._names import find_buffers, find_parameters
from stepwell._options import make_reader_options
from stepwell._slot import DTYPES, WIRE_DTYPES, check_dense, copy_into
from stepwell._trainer import Loan, Trainer


def pull_weights(
    model: torch.nn.Module,
    address: str | None = None,
    job: str | None = None,
    min_step: int = 0,
    timeout: float = 1800.0,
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

    Raises:
        stepwell.Error: With the cause and the remedy.
    """
    if not isinstance(model, torch.nn.Module):
        raise Invalid(f"the model is a {type(model).__name__}; pass the torch.nn.Module first")
    min_step = _library.whole_number("min_step", min_step)
    options = make_reader_options(address=address, job=job, timeout=timeout)
    with contextlib.closing(Trainer(options)) as reader:
        pairs = _declare(model, reader)
        addresses = (ctypes.c_void_p * len(pairs))(
            *(host.data_ptr() or _library.EMPTY for _, host in pairs)
        )
        try:
            reader.pull_weights(Loan(_library.Arrays(weights=addresses), pairs), min_step)
        finally:
            torch.autograd.graph.increment_version([tensor for tensor, _ in pairs])
    # An evaluator's model may have been made in this mode, and can then be written only in it.
    with torch.inference_mode():
        for tensor, host in pairs:
            if not (tensor.is_cpu and host.data_ptr() == tensor.data_ptr()):
                copy_into(tensor, host)
    return reader.step_count


def _declare(model: torch.nn.Module, reader: Trainer) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor with where the library writes it: itself if possible, or else a copy."""
    pairs = []
    kinds = {_library.FROZEN: find_parameters(model), _library.BUFFER: find_buffers(model)}
    for group, found in kinds.items():
        for named in found:
            tensor = check_dense(named.name, named.find())
            travels = tensor.dtype in (DTYPES if group == _library.BUFFER else WIRE_DTYPES)
            host = tensor.detach().to("cpu", tensor.dtype if travels else torch.float32)
            reader.add_tensor(named.name, named.aliases, host.shape, DTYPES[host.dtype], group)
            pairs.append((tensor, host.contiguous()))
    return pairs
