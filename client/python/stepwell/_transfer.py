"""Moves an optimizer's state between the job and torch's forms of it.

A checkpoint has two halves, the model's weights and the optimizer's state, which scripts load in
either order. The model says what the weights are. A float32 master only adds the bits that the
model's copy lacks, so it is used if it rounds to that copy.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell._model import Groups, Model
from stepwell._rule import Rule
from stepwell._slot import WIRE_DTYPES, Slot, as_stored
from stepwell._state import State, consolidate, fetch_weights, restore
from stepwell._state_dict import Entry, read_state_dict, write_entry, write_state_dict
from stepwell._trainer import Loan, Trainer


class Transfer:
    def __init__(
        self,
        rule: Rule,
        groups: Groups,
        model: Model,
        trainer: Trainer,
        weight_dtype: torch.dtype | None,
    ) -> None:
        self.rule = rule
        self._groups = groups
        self._model = model
        self._trainer = trainer
        self._weight_dtype = weight_dtype
        # From a load until the next step, while the model's half may yet come: the load's masters.
        self._loaded: dict[Slot, Tensor] = {}

    def slots(self) -> list[Slot]:
        """Return the optimizer's parameters that can have state."""
        return [slot for slot in self._model.slots_of(self._groups) if slot and slot.can_train]

    def save(self, overrides: Mapping[Any, Entry | None]) -> dict[str, Any]:
        """Return a state dict. `overrides` has entries, by parameter, that replace the job's."""
        slots = self.slots()
        rounded = [slot for slot in slots if slot in self._model.trained and self._is_rounded(slot)]
        state = consolidate(self._trainer, slots, self.rule.moments, rounded)
        entries = {slot.tensor: write_entry(state, self.rule, slot) for slot in slots}
        masters = {slot.tensor: master for slot, master in state.weights.items()}
        return write_state_dict({**entries, **overrides}, masters, state.step_count, self._groups)

    def fetch(self, slots: Sequence[Slot]) -> dict[Slot, Entry]:
        """Return what torch would keep for these parameters, and where it would keep it."""
        state = consolidate(self._trainer, slots, self.rule.moments, [])
        counts_on_device = {
            id(parameter)
            for group in self._groups
            if group.get("fused") or group.get("capturable")
            for parameter in group["params"]
        }
        return {
            slot: {
                name: value.to(slot.device)
                if name in self.rule.moments or id(slot.tensor) in counts_on_device
                else value
                for name, value in write_entry(state, self.rule, slot).items()
            }
            for slot in slots
        }

    def fetch_steps(self, slots: Sequence[Slot]) -> dict[Slot, int]:
        return consolidate(self._trainer, slots, [], []).steps

    def read(self, saved: Mapping[str, Any]) -> tuple[State, Groups]:
        """Check a state dict, and change nothing."""
        return read_state_dict(saved, self.rule, self._groups, self._model.slots_of(self._groups))

    def read_entries(self, entries: Mapping[Any, Any]) -> State:
        """The same for an optimizer's `state`, which is keyed by the parameters themselves."""
        listed = {id(parameter) for group in self._groups for parameter in group["params"]}
        state = {key: entry for key, entry in entries.items() if id(key) in listed}
        return self.read({"state": state, "param_groups": self._groups})[0]

    def load(self, loan: Loan, state: State, slots: Collection[Slot]) -> None:
        """Make `state` the job's, with the model's weights for `slots`, unless it is declined."""
        self._loaded = {}
        weights = self._choose_weights(state.weights, slots)
        restore(self._trainer, loan, state._replace(weights=weights))
        if not self._trainer.declined:
            self._loaded = state.weights

    @property
    def has_loaded_masters(self) -> bool:
        return bool(self._loaded)

    def loaded_state(self) -> State:
        """Return the job's state with those masters, to load again now that the model has been."""
        state = consolidate(self._trainer, self.slots(), self.rule.moments, [])
        return state._replace(weights=self._loaded)

    def forget_load(self) -> None:
        self._loaded = {}

    def _is_rounded(self, slot: Slot) -> bool:
        return not {slot.dense.dtype, self._weight_dtype} <= {torch.float32, None}

    def _choose_weights(
        self, masters: Mapping[Slot, Tensor], slots: Collection[Slot]
    ) -> dict[Slot, Tensor]:
        """Return the weights to send. The job keeps its own for the rest."""
        chosen = {slot: master for slot, master in masters.items() if _rounds_to(master, slot)}
        others = {slot: slot.dense for slot in slots if slot not in chosen}
        rounded = [slot for slot in others if slot.can_train and self._is_rounded(slot)]
        for slot, held in fetch_weights(self._trainer, rounded):
            if _rounds_to(held, slot):
                del others[slot]
        return chosen | others


def _rounds_to(master: Tensor, slot: Slot) -> bool:
    """By way of any type, since the run that saved it may have had another `weight_dtype`."""
    master, weights = as_stored(master.cpu().to_dense()), slot.dense.cpu()
    return any(torch.equal(master.to(dtype).to(weights.dtype), weights) for dtype in WIRE_DTYPES)
