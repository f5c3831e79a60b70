"""The model as the job knows it: its tensors, which of them train, and where they are now."""

import ctypes
import threading
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell import _library, _torch
from stepwell._device import current_stream
from stepwell._errors import Invalid, Unsupported
from stepwell._names import Names
from stepwell._refusals import find_aliases
from stepwell._shared_weights import SharedWeights
from stepwell._slot import DTYPES, Slot, as_stored
from stepwell._trainer import Loan, Trainer

Groups = list[dict[str, Any]]

# Every model in the process, so that optimizers over one module leave each other's parts alone.
_models: "weakref.WeakSet[Model]" = weakref.WeakSet()
_models_lock = threading.Lock()


class Model:
    """Declares a module's tensors to a trainer, and lends it their memory for each call."""

    def __init__(
        self, names: Names, device: torch.device, groups: Groups, trainer: Trainer, *, shares: bool
    ) -> None:
        self._trainer = trainer
        self.device = device
        self._ignored = {id(named.find()): named.name for named in names.ignored}
        self._slots = [
            Slot(index, named, device, is_buffer=index >= len(names.parameters))
            for index, named in enumerate(names.parameters + names.buffers)
        ]
        self.parameters = self._slots[: len(names.parameters)]
        self.buffers = self._slots[len(names.parameters) :]
        self.shared = SharedWeights(trainer if shares else None)
        # The parameters are kept, so that their ids stay theirs if the module replaces them.
        self._by_id = {id(slot.tensor): (slot, slot.tensor) for slot in self.parameters}

        self.trained: dict[Slot, int] = {}
        """Each trained parameter's group."""
        self.trained_elsewhere: set[Slot] = set()
        """Parameters that have had gradients while the job did not train them."""
        self._adopt(groups, self._assign(groups))
        for slot in self._slots:
            idle = _library.BUFFER if slot.is_buffer else _library.FROZEN
            shape, dtype = slot.dense.shape, DTYPES[slot.dense.dtype]
            trainer.add_tensor(slot.name, slot.aliases, shape, dtype, self.trained.get(slot, idle))
        with _models_lock:
            _models.add(self)

    # ---- Groups

    def follow(self, groups: Groups) -> None:
        """Tell the trainer of parameters that were added, moved, removed or unfrozen."""
        if _membership(groups) == self._membership and not any(map(is_awake, self._dormant)):
            return
        before = self.trained
        self._adopt(groups, self._assign(groups))
        for slot in self.parameters:
            if self.trained.get(slot) != before.get(slot):
                self._trainer.set_group(slot.index, self.trained.get(slot, _library.FROZEN))

    def _assign(self, groups: Groups) -> dict[Slot, int]:
        """Give each trained parameter its group. One frozen later just has no gradient."""
        trained: dict[Slot, int] = {}
        for index, group in enumerate(groups):
            for position, parameter in enumerate(group["params"]):
                slot = self.slot_of(parameter)
                if slot is None:
                    self._check_outsider(parameter, index, position)
                elif slot in trained:
                    raise Invalid(f"{slot.name} is in the optimizer twice; list it once")
                elif slot in self.trained or is_awake(parameter):
                    if not slot.can_train:
                        raise Unsupported(
                            f"parameter '{slot.name}' is {str(slot.dtype).removeprefix('torch.')}, "
                            "which Stepwell cannot train; freeze it, or convert it to float32, "
                            "bfloat16, float16 or complex64"
                        )
                    trained[slot] = index
        return trained

    def _check_outsider(self, parameter: Tensor, group: int, position: int) -> None:
        name = self._ignored.get(id(parameter))
        if name is None:
            raise Invalid(
                f"parameter {position} of group {group}, of shape {list(parameter.shape)}, was not "
                "in the model at set-up; pass a module that holds every parameter, such as a "
                "torch.nn.ModuleList of the parts. If it was made later, as a new head is, close "
                "this optimizer and make another, with another job"
            )
        if is_awake(parameter):
            raise Unsupported(
                f"{name} is ignored, by ignore= or by the model's list for DDP, and yet it is in "
                "the optimizer; to train it on each rank by itself, give it a plain optimizer"
            )

    def _adopt(self, groups: Groups, trained: dict[Slot, int]) -> None:
        for slot, parameter in self._by_id.values():
            if slot in trained:
                slot.tensor = parameter
        self.aliases = find_aliases(self._slots, trained)
        self.trained = trained
        self.untrained = [slot for slot in self.parameters if slot not in trained]
        self._membership = _membership(groups)
        self._dormant = [
            parameter
            for group in groups
            for parameter in group["params"]
            if self.slot_of(parameter) not in trained
        ]

    def slot_of(self, parameter: Tensor) -> Slot | None:
        found = self._by_id.get(id(parameter))
        return found[0] if found else None

    def slots_of(self, groups: Groups) -> list[Slot | None]:
        """Return the groups' parameters in torch's order, with None for one that is ignored."""
        self._assign(groups)  # for its refusals
        return [self.slot_of(parameter) for group in groups for parameter in group["params"]]

    @property
    def tensor_count(self) -> int:
        return len(self._slots)

    def count_through(self, tensors: Iterable[Tensor]) -> int:
        """Return how many of the job's tensors must have arrived before these may be read."""
        wanted = set(map(id, tensors))
        if any(id(slot.find()) in wanted for slot in self.buffers):
            return self.tensor_count
        return max((s.index + 1 for s in self.parameters if id(s.tensor) in wanted), default=0)

    # ---- Tensors that the job does not train

    def find_foreign(self) -> set[Slot]:
        """Return the tensors that another open optimizer trains, or that alias a trained one.

        The job stores them, but no call may write to them.
        """
        with _models_lock:
            others = [model for model in _models if model is not self and model._trainer.is_open]
        taken = {id(slot.tensor) for model in others for slot in model.trained}
        return self.aliases | {slot for slot in self.untrained if id(slot.tensor) in taken}

    def bind_untrained(self, slots: Iterable[Slot]) -> list[Slot]:
        """Bind each to what its module now holds, and return those that the job can still store."""
        bound = []
        for slot in slots:
            tensor = find_untrained(slot)
            if tensor is None or not slot.fits(tensor) or tensor.device != self.device:
                continue
            if tensor is not slot.tensor or not slot.is_bound():
                slot.tensor = tensor
                slot.bind()
            bound.append(slot)
        return bound

    def bind_writable(self) -> list[Slot]:
        """Bind, and return, the untrained tensors that may be given the job's values."""
        foreign = self.find_foreign()
        return self.bind_untrained(s for s in self.untrained + self.buffers if s not in foreign)

    # ---- Lending

    def bind_trained(self) -> None:
        for slot in self.trained:
            if slot not in self.shared.places and not slot.is_bound():
                slot.check_unchanged()
                slot.bind()

    def lend(
        self,
        others: Mapping[Slot, Tensor] | Collection[Slot] = (),
        *,
        gradients: Mapping[Slot, Tensor] | None = None,
        selected: Iterable[Slot] | None = None,
        overflowed: bool = False,
    ) -> Loan:
        """Lend the trained parameters, as they were last bound, for one call.

        Args:
            others: Untrained tensors to lend too, each in its own memory or in the one given.
            gradients: In the form that the library reads.
            selected: What a clip, an assignment or a store is of.
            overflowed: Whether every rank must skip the step.
        """
        memory = {slot: slot.dense for slot in self.trained}
        memory |= others if isinstance(others, Mapping) else {s: s.dense for s in others}
        weights = self.addresses(memory)
        for slot, address in self.shared.places.items():
            weights[slot.index] = address
        arrays = _library.Arrays(
            weights=weights,
            gradients=self.addresses(gradients or {}),
            stream=current_stream(self.device),
            selected=None if selected is None else self.flags(selected),
            overflowed=overflowed,
        )
        return Loan(arrays, (memory, gradients))

    def addresses(self, tensors: Mapping[Slot, Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
        # Taking the address of a watched gradient must not count as the script's use of it.
        with _torch.ignoring_subclasses():
            return _library.addresses(len(self._slots), ((s.index, t) for s, t in tensors.items()))

    def flags(self, slots: Iterable[Slot]) -> "ctypes.Array[ctypes.c_bool]":
        flags = (ctypes.c_bool * len(self._slots))()
        for slot in slots:
            flags[slot.index] = True
        return flags

    def checksums(self, slots: Collection[Slot]) -> dict[Slot, int]:
        """Return one for each slot's `dense`."""
        found = self._trainer.checksums([slot.range for slot in slots], self.device)
        return dict(zip(slots, found, strict=True))

    def checksum_tensors(self, tensors: Iterable[Tensor]) -> list[int]:
        """Return one for each tensor's values, however they are laid out."""
        dense = [as_stored(tensor.detach()) for tensor in tensors]
        ranges = [(each.data_ptr(), each.nbytes) for each in dense]
        return self._trainer.checksums(ranges, self.device)

    def accept(self, slots: Collection[Slot]) -> None:
        """Take in a call that wrote these tensors in their `dense`."""
        for slot in slots:
            if slot.staged:
                slot.write(slot.dense)
        # Autograd must refuse a backward pass through a graph that saved the old values.
        torch.autograd.graph.increment_version([slot.tensor for slot in slots])


def find_untrained(slot: Slot) -> Tensor | None:
    tensor = slot.find()
    # Pruning and parametrizations move a parameter to another name.
    return slot.tensor if tensor is None and not slot.is_buffer else tensor


def _membership(groups: Groups) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


def is_awake(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None
