"""What a framework's integration does to each rank's model before its job, and after it."""

from collections.abc import Iterable

import torch

from stepwell._names import TensorNames
from stepwell._tensor_binding import as_stored, copy_into, from_stored, is_one_array


def broadcast_model(model: torch.nn.Module, ignore: Iterable[str]) -> None:
    """Give every rank of the process group rank 0's tensors, as DDP's constructor does."""
    names = TensorNames(model, ignore)
    for named in names.parameters + names.all_buffers:
        if (tensor := named.find()) is not None and is_one_array(tensor):
            values = as_stored(tensor.detach())
            torch.distributed.broadcast(values.view(-1).view(torch.uint8), 0)
            copy_into(tensor, from_stored(values, tensor.dtype))


def leave_shared_memory(optimizer: torch.optim.Optimizer) -> None:
    """Copy the parameters out of the trainer's region, which stays mapped while any is in it."""
    for parameter in list_parameters(optimizer):
        if not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()


def list_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
