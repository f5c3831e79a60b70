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
from stepwell._state import State, consolidate, fetch_weights, restore
from stepwell._state_dict import Entry, read_state_dict, write_entry, write_state_dict
from stepwell._tensor_binding import WIRE_DTYPES, TensorBinding, as_stored
from stepwell._trainer import BorrowedBuffers, Trainer


class StateTransfer:
    """Saves, fetches and loads the state of one optimizer's parameters."""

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
        # The masters of the last load. They are kept until the next step, since the script may yet
        # load the model's weights, which they belong to.
        self._loaded: dict[TensorBinding, Tensor] = {}

    def bindings(self) -> list[TensorBinding]:
        """Return the optimizer's parameters that can have state."""
        return [
            binding
            for binding in self._model.bindings_of(self._groups)
            if binding and binding.can_train
        ]

    def save(self, overrides: Mapping[Any, Entry | None]) -> dict[str, Any]:
        """Return a state dict. `overrides` has entries, by parameter, that replace the job's."""
        bindings = self.bindings()
        rounded = [
            binding
            for binding in bindings
            if binding in self._model.trained and self._is_rounded(binding)
        ]
        state = consolidate(self._trainer, bindings, self.rule.moments, rounded)
        entries = {binding.tensor: write_entry(state, self.rule, binding) for binding in bindings}
        masters = {binding.tensor: master for binding, master in state.weights.items()}
        return write_state_dict({**entries, **overrides}, masters, state.step_count, self._groups)

    def fetch(self, bindings: Sequence[TensorBinding]) -> dict[TensorBinding, Entry]:
        """Return what torch would keep for these parameters, and where it would keep it."""
        state = consolidate(self._trainer, bindings, self.rule.moments, [])
        counts_on_device = {
            id(parameter)
            for group in self._groups
            if group.get("fused") or group.get("capturable")
            for parameter in group["params"]
        }
        return {
            binding: {
                name: value.to(binding.device)
                if name in self.rule.moments or id(binding.tensor) in counts_on_device
                else value
                for name, value in write_entry(state, self.rule, binding).items()
            }
            for binding in bindings
        }

    def fetch_steps(self, bindings: Sequence[TensorBinding]) -> dict[TensorBinding, int]:
        return consolidate(self._trainer, bindings, [], []).steps

    def read(self, saved: Mapping[str, Any]) -> tuple[State, Groups]:
        """Check a state dict, and return its state and its groups' options. Nothing changes."""
        return read_state_dict(
            saved, self.rule, self._groups, self._model.bindings_of(self._groups)
        )

    def read_entries(self, entries: Mapping[Any, Any]) -> State:
        """Check and return the state in an optimizer's `state`, which is keyed by parameter."""
        listed = {id(parameter) for group in self._groups for parameter in group["params"]}
        state = {key: entry for key, entry in entries.items() if id(key) in listed}
        return self.read({"state": state, "param_groups": self._groups})[0]

    def load(
        self, borrowed: BorrowedBuffers, state: State, bindings: Collection[TensorBinding]
    ) -> None:
        """Load `state` into the job, with the model's weights for `bindings`. It may decline."""
        self._loaded = {}
        weights = self._choose_weights(state.weights, bindings)
        restore(self._trainer, borrowed, state._replace(weights=weights))
        if not self._trainer.declined:
            self._loaded = state.weights

    @property
    def has_loaded_masters(self) -> bool:
        return bool(self._loaded)

    def loaded_state(self) -> State:
        """Return the job's state with the last load's masters, to load again after the model."""
        state = consolidate(self._trainer, self.bindings(), self.rule.moments, [])
        return state._replace(weights=self._loaded)

    def forget_load(self) -> None:
        self._loaded = {}

    def _is_rounded(self, binding: TensorBinding) -> bool:
        """Whether the model's own type, or the wire's, drops some bits of the job's master."""
        return not {binding.dense.dtype, self._weight_dtype} <= {torch.float32, None}

    def _choose_weights(
        self, masters: Mapping[TensorBinding, Tensor], bindings: Collection[TensorBinding]
    ) -> dict[TensorBinding, Tensor]:
        """Return the weights to send. The job keeps its own for the rest."""
        chosen = {
            binding: master for binding, master in masters.items() if _rounds_to(master, binding)
        }
        others = {binding: binding.dense for binding in bindings if binding not in chosen}
        rounded = [binding for binding in others if binding.can_train and self._is_rounded(binding)]
        for binding, stored in fetch_weights(self._trainer, rounded):
            if _rounds_to(stored, binding):
                del others[binding]
        return chosen | others


def _rounds_to(master: Tensor, binding: TensorBinding) -> bool:
    """Whether rounding `master` gives the model's weights.

    The rounding may go through any wire type, since the run that saved the master may have had
    another `weight_dtype`.
    """
    master, weights = as_stored(master.cpu().to_dense()), binding.dense.cpu()
    return any(torch.equal(master.to(dtype).to(weights.dtype), weights) for dtype in WIRE_DTYPES)
