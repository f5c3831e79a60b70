"""The model as the job knows it: its tensors, which of them train, and where they are now."""

import ctypes
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from stepwell import _library
from stepwell._device import current_stream, find_device
from stepwell._errors import Invalid, Unsupported
from stepwell._names import find_buffers, find_parameters, plain_name
from stepwell._sample import DeviceSample, HostSample
from stepwell._slot import DTYPES, Slot
from stepwell._trainer import Loan, Trainer

Groups = list[dict[str, Any]]

# Every model in the process, so that optimizers over one module leave each other's parts alone.
_models: "weakref.WeakSet[Model]" = weakref.WeakSet()
_models_lock = threading.Lock()


class Model:
    """Declares a module's tensors to a trainer, and lends it their memory for each call.

    Whatever a change of groups makes necessary is worked out at that change, so that a steady step
    only reads each trained tensor's addresses, its version and a sample of its elements.
    """

    def __init__(self, module: torch.nn.Module, groups: Groups, trainer: Trainer) -> None:
        self._trainer = trainer
        self.device = find_device(module)
        parameters, buffers = find_parameters(module), find_buffers(module)
        self._slots = [
            Slot(index, named, self.device, is_buffer=index >= len(parameters))
            for index, named in enumerate(parameters + buffers)
        ]
        self._parameters = {id(slot.tensor): slot for slot in self._slots[: len(parameters)]}
        self.buffers = self._slots[len(parameters) :]
        self._weights = (ctypes.c_void_p * len(self._slots))()
        self._gradients = (ctypes.c_void_p * len(self._slots))()
        self._arrays = _library.Arrays(weights=self._weights, gradients=self._gradients)
        self._memory = [slot.dense for slot in self._slots]
        self._versions = [0] * len(parameters)
        # Another optimizer's parameters, which calls neither read nor write.
        self._withheld: set[Slot] = set()

        self._group_of: dict[Slot, int] = {}
        self._adopt(groups, self._assign(groups))
        self._new_sample: type[HostSample | DeviceSample] = (
            DeviceSample if self.device.type == "cuda" else HostSample
        )
        self._trained_sample = self._frozen_sample = self._new_sample([])
        for slot in self._slots:
            idle = _library.BUFFER if slot.is_buffer else _library.FROZEN
            group = self._group_of.get(slot, idle)
            trainer.add_tensor(slot.name, slot.aliases, slot.shape, DTYPES[slot.dtype], group)
        with _models_lock:
            _models.add(self)

    def follow(self, groups: Groups) -> None:
        """Tell the trainer of parameters that were added, moved, removed or unfrozen."""
        if _membership(groups) == self._membership and not any(map(is_awake, self._dormant)):
            return
        group_of = self._assign(groups)
        for slot in self._parameters.values():
            if group_of.get(slot) != self._group_of.get(slot):
                self._trainer.set_group(slot.index, group_of.get(slot, _library.FROZEN))
                self._gradients[slot.index] = None
        self._remember_edits()
        self._adopt(groups, group_of)
        self._sample()

    def _assign(self, groups: Groups) -> dict[Slot, int]:
        """Give each trained parameter its group. One frozen later just has no gradient."""
        group_of: dict[Slot, int] = {}
        for index, group in enumerate(groups):
            for position, parameter in enumerate(group["params"]):
                slot = self._slot_of(parameter, index, position)
                if slot in group_of:
                    raise Invalid(f"{slot.name} is in the optimizer twice; list it once")
                if slot not in self._group_of and not is_awake(parameter):
                    continue
                if slot in self._withheld:
                    raise Invalid(
                        f"this job does not have the value of {slot.name}, because another "
                        "optimizer was training it; close that one, then call push_weights() on "
                        "every rank"
                    )
                group_of[slot] = index
        return group_of

    def _slot_of(self, parameter: Tensor, group: int, position: int) -> Slot:
        slot = self._parameters.get(id(parameter))
        if slot is None:
            raise Invalid(
                f"parameter {position} of group {group}, of shape {list(parameter.shape)}, was not "
                "in the model at set-up; pass a module that holds every parameter, such as a "
                "torch.nn.ModuleList of the parts"
            )
        return slot

    def slots_of(self, groups: Groups) -> list[Slot]:
        """Return the groups' parameters, in the order in which torch numbers them."""
        return [
            self._slot_of(parameter, index, position)
            for index, group in enumerate(groups)
            for position, parameter in enumerate(group["params"])
        ]

    @property
    def tensor_count(self) -> int:
        return len(self._slots)

    def count_through(self, tensors: Iterable[Tensor]) -> int:
        """Return how many of the job's tensors there are up to the last of these."""
        wanted = set(map(id, tensors))
        return max((slot.index + 1 for slot in self._slots if id(slot.find()) in wanted), default=0)

    def trained_slots(self) -> list[Slot]:
        return list(self._group_of)

    def is_written_in_place(self) -> bool:
        """Whether a step leaves nothing to copy into the tensors."""
        return not any(slot.staged for slot in (*self._group_of, *self.buffers))

    def view_densely(self, index: int, tensor: Tensor) -> Tensor | None:
        """Return a gradient or a buffer as the library would read it, if that needs no copy."""
        slot = self._slots[index]
        fits = tensor.layout is torch.strided and tensor.is_cpu and tensor.dtype is slot.dtype
        fits = fits and tensor.numel() == slot.elements > 0 and tensor.is_contiguous()
        return tensor.detach() if fits else None

    def trains(self, slot: Slot) -> bool:
        return slot in self._group_of

    def _adopt(self, groups: Groups, group_of: dict[Slot, int]) -> None:
        self._group_of = group_of
        self._membership = _membership(groups)
        self.trained = [slot.tensor for slot in group_of]
        self._dormant = [
            parameter
            for group in groups
            for parameter in group["params"]
            if self._parameters[id(parameter)] not in group_of
        ]

    def lend_weights(self) -> Loan:
        """Lend the tensors as they now stand, edits included, but for another optimizer's."""
        self._withheld.clear()
        # Binding hides a replaced `.data`, and the edit must still show if the call fails.
        self._remember_edits()
        self._bind(self._slots)
        self._withhold()
        return self._lend(self._memory)

    def _remember_edits(self) -> None:
        for slot in self.edited():
            self._versions[slot.index] = -1

    def forgive_edits(self) -> None:
        """Let the next step overwrite whatever was done to the trained parameters."""
        self._bind(list(self._group_of))
        self._trained_sample = self._new_sample(self._group_of)
        self._note_versions(list(self._group_of))

    def _sample(self) -> None:
        self._trained_sample = self._new_sample(self._group_of)
        self._frozen_sample = self._new_sample(self._frozen())

    def _withhold(self) -> None:
        with _models_lock:
            live = [model for model in _models if model is not self and model._trainer.is_open]
        if not live:
            return
        taken = {id(parameter) for model in live for parameter in model.trained}
        self._withheld.update(slot for slot in self._frozen() if id(slot.tensor) in taken)
        for slot in self._withheld:
            self._weights[slot.index] = None

    def edited(self) -> list[Slot]:
        """Return the parameters that show a change since the library last wrote them."""
        self._withhold()
        changed = {*self._trained_sample.changed(), *self._frozen_sample.changed()}
        return [
            slot
            for slot in self._parameters.values()
            if slot not in self._withheld
            and (
                slot in changed
                or slot.tensor._version != self._versions[slot.index]
                or slot.tensor.data_ptr() != slot.address
            )
        ]

    def changeable(self) -> list[Slot]:
        """Return all but the frozen parameters that show no edit, which may be most of a model."""
        return list({*self._group_of, *self.edited(), *self.buffers})

    def frozen_checksums(self) -> dict[str, int]:
        """Return a checksum for each parameter that was lent and is not trained."""
        return {slot.name: slot.checksum() for slot in self._frozen() if slot not in self._withheld}

    def _frozen(self) -> list[Slot]:
        return [slot for slot in self._parameters.values() if slot not in self._group_of]

    def lend_gradients(self) -> Loan:
        """Lend the gradients, and the weights and buffers for the answer to be written to."""
        self._bind([slot for slot in self.buffers if not slot.is_bound()])
        # A call that ends in Rejoined writes the frozen parameters too.
        if len(_models) > 1:
            self._withhold()
        # Locals, because this loop is most of what Python adds to a step.
        versions, pointers, gradients = self._versions, self._gradients, []
        for slot in self._group_of:
            parameter, index = slot.tensor, slot.index
            if parameter._version != versions[index] or parameter.data_ptr() != slot.address:
                slot.check()
                raise _edit_error(slot, "a step would undo that")
            gradient = parameter.grad
            if gradient is None:
                pointers[index] = None
            else:
                gradient = slot.dense_gradient(gradient)
                pointers[index] = gradient.data_ptr() or _library.EMPTY
                gradients.append(gradient)
        if changed := self._trained_sample.before_step():
            raise _edit_error(changed[0], "a step would undo that")
        return self._lend((self._memory, gradients))

    def _lend(self, owners: object) -> Loan:
        self._arrays.stream = current_stream(self.device)
        return Loan(self._arrays, owners)

    def gradients(self) -> list[Tensor]:
        """Return the trained parameters' gradients, of those that have any elements."""
        return [p.grad for p in self.trained if p.grad is not None and p.numel()]

    def _bind(self, slots: list[Slot]) -> None:
        if not slots:
            return
        # A new list, because an earlier loan may still need the memory in the old one.
        self._memory = self._memory.copy()
        for slot in slots:
            slot.bind()
            self._memory[slot.index] = slot.dense
            self._weights[slot.index] = slot.dense.data_ptr()

    def accept_place(self) -> None:
        """Take in a call that gave the trainer a new place in the job, and its weights."""
        self._accept_all()
        # A sample's views would count as aliases.
        self._trained_sample = self._frozen_sample = self._new_sample([])
        # Trained parameters move to where the shards write, which saves a copy in every step.
        shared = self._trainer.share_weights()
        for slot in self._group_of:
            buffer = shared.buffer(slot.index, slot.tensor.nbytes)
            if buffer is not None and slot.can_move():
                slot.move(buffer)
        self._bind(list(self._group_of))
        self._sample()

    def accept_weights(self) -> None:
        """Take in a call that wrote every tensor that it was lent."""
        self._accept_all()
        self._sample()

    def _accept_all(self) -> None:
        parameters = [slot for slot in self._parameters.values() if slot not in self._withheld]
        self._accept(parameters, [slot.tensor for slot in parameters + self.buffers])

    def accept_step(self) -> None:
        """Take in a step. Buffers keep their versions, as they do when BatchNorm updates them."""
        self.accept_decision()
        self.sample_step()

    def accept_decision(self) -> None:
        """The part of accept_step that must come before the next forward pass."""
        self._accept(list(self._group_of), self.trained)

    def sample_step(self) -> None:
        """The part that must wait for every weight."""
        if undone := self._trained_sample.after_step():
            self._versions[undone[0].index] = -1
            raise _edit_error(undone[0], "the step that has just been made may have undone that")

    def _accept(self, parameters: list[Slot], written: list[Tensor]) -> None:
        for slot in parameters + self.buffers:
            if slot.staged:
                slot.unstage()
        # Autograd must refuse a backward pass through a graph that saved the old values.
        torch.autograd.graph.increment_version(written)
        self._note_versions(parameters)

    def _note_versions(self, parameters: list[Slot]) -> None:
        versions = self._versions
        for slot in parameters:
            versions[slot.index] = slot.tensor._version


def _edit_error(slot: Slot, consequence: str) -> Invalid:
    return Invalid(
        f"{slot.name} was changed outside the optimizer, and {consequence}; call push_weights() on "
        "every rank after loading or editing weights"
    )


def _membership(groups: Groups) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


def is_awake(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def refuse_unfit_tables(model: torch.nn.Module, trained: list[Tensor]) -> None:
    for path, module in model.named_modules():
        if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
            continue
        if not any(module.weight is other for other in trained):
            continue
        name = plain_name(path) or "the model"
        if module.sparse:
            raise Unsupported(
                f"{name} makes sparse gradients, and the shards take dense ones; make it with "
                "sparse=False"
            )
        if module.max_norm is not None:
            raise Unsupported(
                f"{name} has a max_norm, so its forward pass edits weights that the shards hold; "
                "make it with max_norm=None, and limit the norm of its output instead"
            )
