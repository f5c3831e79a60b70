"""Models whose steps on the shards would not be those of torch.optim, refused before any step."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn

from stepwell._errors import Unsupported
from stepwell._names import Names
from stepwell._slot import Slot


def refuse_unfit_tables(names: Names, trained: Iterable[Tensor]) -> None:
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


def find_aliases(slots: Collection[Slot], trained: Collection[Slot]) -> set[Slot]:
    """Return the tensors that share memory with a trained one and are not trained themselves."""
    aliases = set()
    for first, second in _find_overlaps(slots):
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


def _find_overlaps(slots: Collection[Slot]) -> Iterator[tuple[Slot, Slot]]:
    spans = {slot: _span(slot.tensor) for slot in slots if slot.fits(slot.tensor) and slot.elements}
    reaching: list[Slot] = []
    for slot in sorted(spans, key=lambda each: spans[each].start):
        reaching = [other for other in reaching if spans[other].stop > spans[slot].start]
        for other in reaching:
            if _share_an_element(other.tensor, slot.tensor):
                yield other, slot
        reaching.append(slot)


def _span(tensor: Tensor) -> range:
    """Return the addresses from its first byte to its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in pairs)
    return range(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.itemsize)


def _share_an_element(first: Tensor, second: Tensor) -> bool:
    """Of two whose spans overlap. Columns of one matrix do so, and yet share nothing."""
    offset, misaligned = divmod(second.data_ptr() - first.data_ptr(), first.itemsize)
    if misaligned or first.itemsize != second.itemsize or first.data_ptr() == second.data_ptr():
        return True
    end = max(_span(first).stop, _span(second).stop)
    used = torch.zeros((end - first.data_ptr()) // first.itemsize, dtype=torch.bool, device="cpu")
    used.as_strided(first.shape, first.stride()).fill_(True)
    return bool(used.as_strided(second.shape, second.stride(), offset).any())
