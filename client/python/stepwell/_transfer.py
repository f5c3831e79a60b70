"""Moves an optimizer's state between the job and torch's forms of it.

A checkpoint has two halves, the model's weights and the optimizer's state, which scripts load in
either order. The model says what the weights are. A float32 master only adds the bits that the
model's copy lacks, so it is used if it rounds to that copy.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepwell._model import Groups, Model
from stepwell._rule import find_rule
from stepwell._slot import WIRE_DTYPES, Slot
from stepwell._state import State, consolidate, restore
from stepwell._state_dict import read_state_dict, write_entry, write_state_dict
from stepwell._trainer import Trainer, logger


class Transfer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: Model,
        trainer: Trainer,
        weight_dtype: torch.dtype | None,
    ) -> None:
        self._optimizer = optimizer
        self._groups = optimizer.param_groups
        self._rule = find_rule(optimizer)
        self._model = model
        self._trainer = trainer
        self._weight_dtype = weight_dtype
        # From a load until the next step, while the model's half may yet come: the load's masters.
        self._loaded: dict[Slot, Tensor] | None = None

    def save(self) -> dict[str, Any]:
        slots = self._model.slots_of(self._groups)
        rounded = [slot for slot in slots if self._model.trains(slot) and self._is_rounded(slot)]
        state = consolidate(self._trainer, slots, self._rule.moments, rounded)
        return write_state_dict(state, self._rule, self._groups, slots)

    def plain_state(self) -> dict[Tensor, dict[str, Tensor]]:
        """Return the `state` with which the wrapped optimizer could step by itself."""
        state = self._consolidate_moments()
        plain: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        for group in self._groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for slot in self._model.slots_of([group]):
                for name, value in write_entry(state, self._rule, slot).items():
                    if name in self._rule.moments:
                        value = torch.empty_like(slot.tensor).copy_(value)
                    elif counts_on_device:
                        value = value.to(slot.device)
                    plain[slot.tensor][name] = value
        return plain

    def read(self, saved: Mapping[str, Any]) -> tuple[State, Groups]:
        """Check a state dict, and change nothing."""
        return read_state_dict(saved, self._rule, self._groups, self._model.slots_of(self._groups))

    def read_wrapped(self) -> State | None:
        """Do so for the state that the wrapped optimizer came with, if any."""
        if not any(self._optimizer.state.values()):
            return None
        # Keyed by the parameters themselves, so that no hook of the user's runs.
        return self.read({"state": self._optimizer.state, "param_groups": self._groups})[0]

    def move_wrapped(self, state: State) -> None:
        """A new Adagrad has state, but none that the shards would not start from anyway."""
        if state.steps and self._trainer.step_count == 0:
            self.load(state)
        elif state.steps:
            logger.warning(
                "the job goes on from its own state at step %d, not from the wrapped optimizer's; "
                "to replace it, call load_state_dict() on every rank",
                self._trainer.step_count,
            )
        self._optimizer.state.clear()

    def load(self, state: State) -> bool:
        """Make `state` and the model's weights the job's, unless the job declines them."""
        self._loaded = None
        loan = self._model.lend_weights()
        restore(self._trainer, loan, state._replace(weights=self._choose_weights(state.weights)))
        self._model.accept_place()
        if not self._trainer.declined:
            self._loaded = state.weights
        return not self._trainer.declined

    def adopt_options(self, options: Groups) -> None:
        """In place, since schedulers and the wrapped optimizer hold these very dicts."""
        for group, saved in zip(self._groups, options, strict=True):
            group.update(saved)
        # This is where torch mends a loaded group, as by keeping AdamW's decay decoupled.
        self._optimizer.__setstate__({})

    def push_weights(self) -> None:
        if self._loaded:
            self.load(self._consolidate_moments()._replace(weights=self._loaded))
        else:
            self._trainer.push_weights(self._model.lend_weights())
            self._model.accept_weights()

    def finish_load(self) -> None:
        """Before a step: take in weights that were loaded after the optimizer's state was."""
        if self._loaded is not None and self._model.edited():
            self.push_weights()
        self.forget_load()

    def forget_load(self) -> None:
        self._loaded = None

    def _consolidate_moments(self) -> State:
        slots = self._model.slots_of(self._groups)
        return consolidate(self._trainer, slots, self._rule.moments, [])

    def _is_rounded(self, slot: Slot) -> bool:
        return not {slot.dtype, self._weight_dtype} <= {torch.float32, None}

    def _choose_weights(self, masters: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        """Return the weights to send. The job keeps its own for the rest."""
        chosen = {slot: master for slot, master in masters.items() if _rounds_to(master, slot)}
        others = [slot for slot in self._model.changeable() if slot not in chosen]
        if rounded := [slot for slot in others if not slot.is_buffer and self._is_rounded(slot)]:
            held = consolidate(self._trainer, [], [], rounded).weights
            others = [
                slot for slot in others if slot not in held or not _rounds_to(held[slot], slot)
            ]
        return chosen | {slot: slot.dense for slot in others}


def _rounds_to(master: Tensor, slot: Slot) -> bool:
    """By way of any type, since the run that saved it may have had another `weight_dtype`."""
    master, weights = master.cpu().to_dense(), slot.dense.cpu()
    return any(torch.equal(master.to(dtype).to(slot.dtype), weights) for dtype in WIRE_DTYPES)
