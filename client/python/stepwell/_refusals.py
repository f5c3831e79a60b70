"""Refuses, before any step, models and optimizers whose steps would differ from DDP's."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from stepwell._errors import Unsupported
from stepwell._names import TensorNames
from stepwell._tensor_binding import TensorBinding

REMEDY_FOR_GRAPHS = "use a first-order optimizer with a plain backward(), or use one trainer"
REMEDY_FOR_REEVALUATION = (
    "each rank would steer by its own loss, so use one trainer, or an optimizer that takes one "
    "gradient for each step"
)


def refuse_unsupported_optimizer(optimizer: torch.optim.Optimizer, world_size: int) -> None:
    """Refuse an optimizer whose class shows that it cannot run in the trainers."""
    name = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise Unsupported(
            f"{name} needs sparse gradients, and the shards take dense ones; make the embeddings "
            "with sparse=False, and use Adam"
        )
    if world_size > 1 and isinstance(optimizer, torch.optim.LBFGS):
        raise Unsupported(
            f"{name} evaluates the loss many times in a step; {REMEDY_FOR_REEVALUATION}"
        )
    # This is timm's mark.
    if world_size > 1 and getattr(optimizer, "is_second_order", False):
        raise Unsupported(
            f"{name} differentiates the gradients, and each rank has the graph of its own only; "
            f"{REMEDY_FOR_GRAPHS}"
        )


def refuse_unsupported_embeddings(names: TensorNames, trained: Iterable[Tensor]) -> None:
    """Refuse a trained embedding that has sparse gradients or a `max_norm`."""
    weights = set(map(id, trained))
    for prefix, module in names.modules:
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        if id(module.weight) not in weights:
            continue
        name = prefix.removesuffix(".") or "the model"
        if module.sparse:
            raise Unsupported(
                f"{name} makes sparse gradients, and the shards take dense ones; make it with "
                "sparse=False"
            )
        if module.max_norm is not None:
            raise Unsupported(
                f"{name} has a max_norm, so each rank's forward pass edits other rows of its "
                "weights; make it with max_norm=None, and renormalise every row after each step"
            )


def find_aliases(
    bindings: Collection[TensorBinding], trained: Collection[TensorBinding]
) -> set[TensorBinding]:
    """Return the tensors that share memory with a trained one and are not trained themselves."""
    aliases = set()
    for first, second in _find_overlaps(bindings):
        if first in trained and second in trained:
            raise Unsupported(
                f"{first.name} and {second.name} are two parameters over one memory, as tied "
                "weights are after load_state_dict(assign=True), and the shards would step them "
                "apart; tie them again by making one module's parameter the other's, before "
                "making the optimizer"
            )
        if first in trained or second in trained:
            aliases.add(second if first in trained else first)
    return aliases


def _find_overlaps(
    bindings: Collection[TensorBinding],
) -> Iterator[tuple[TensorBinding, TensorBinding]]:
    """Yield each pair of tensors that share an element, by a sweep over their address ranges."""
    ranges = {
        binding: _address_range(binding.tensor)
        for binding in bindings
        if binding.fits(binding.tensor) and binding.elements
    }
    open_ranges: list[TensorBinding] = []
    for binding in sorted(ranges, key=lambda each: ranges[each].start):
        open_ranges = [other for other in open_ranges if ranges[other].stop > ranges[binding].start]
        for other in open_ranges:
            if _share_an_element(other.tensor, binding.tensor):
                yield other, binding
        open_ranges.append(binding)


def _address_range(tensor: Tensor) -> range:
    """Return the addresses from the tensor's first byte to its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in pairs)
    return range(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.itemsize)


def _share_an_element(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors whose address ranges overlap share an element.

    They need not: two columns of one matrix are interleaved, and share nothing.
    """
    offset, misaligned = divmod(second.data_ptr() - first.data_ptr(), first.itemsize)
    if misaligned or first.itemsize != second.itemsize or first.data_ptr() == second.data_ptr():
        return True
    end = max(_address_range(first).stop, _address_range(second).stop)
    used = torch.zeros((end - first.data_ptr()) // first.itemsize, dtype=torch.bool, device="cpu")
    used.as_strided(first.shape, first.stride()).fill_(True)
    return bool(used.as_strided(second.shape, second.stride(), offset).any())
