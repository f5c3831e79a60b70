"""Moves an optimizer's state between the job and torch's forms of it.

A checkpoint has two halves, the model's weights and the optimizer's state, which scripts load in
either order. The model says what the weights are. A float32 master only adds the bits that the
model's copy lacks, so it is used if it rounds to that copy.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell import _library
from stepwell._cursor import unpack_cursor
from stepwell._groups import Groups
from stepwell._model import Model
from stepwell._rule import Rule
from stepwell._state import State, consolidate, fetch_weights, merge, restore
from stepwell._state_dict import Entry, read_state_dict, write_entry, write_state_dict
from stepwell._tensor_binding import WIRE_DTYPES, TensorBinding, as_stored
from stepwell._trainer import BorrowedBuffers, Trainer
from stepwell._wrapped import Wrapped, WrappedOptimizers


class StateTransfer:
    """Saves, fetches and loads the state of the optimizers that the shards run."""

    def __init__(
        self,
        optimizers: WrappedOptimizers,
        model: Model,
        trainer: Trainer,
        weight_dtype: torch.dtype | None,
    ) -> None:
        self._rules = optimizers.on_shards
        self._model = model
        self._trainer = trainer
        self._weight_dtype = weight_dtype
        # The masters of the last load. They are kept until the next step, since the script may yet
        # load the model's weights, which they belong to.
        self._loaded: dict[TensorBinding, Tensor] = {}

    def bindings(self, wrapped: Wrapped) -> list[TensorBinding]:
        """Return an optimizer's parameters that can have state."""
        listed = self._model.bindings_of(wrapped.groups)
        return [binding for binding in listed if binding and binding.can_train]

    def _find_rules(self) -> dict[TensorBinding, Rule]:
        return {each: rule for owner, rule in self._rules.items() for each in self.bindings(owner)}

    def save(
        self, overrides: Mapping[Wrapped, Mapping[Any, Entry | None]]
    ) -> tuple[dict[Wrapped, dict[str, Any]], dict[str, Any] | None]:
        """Return each optimizer's state dict, and the cursor of the same step if the job has one.

        An optimizer's `overrides` replace the job's entries.
        """
        rules = self._find_rules()
        rounded = [each for each in rules if each in self._model.trained and self._is_rounded(each)]
        packed_cursor = _library.Cursor()
        with self._trainer.lock:
            state = consolidate(self._trainer, rules, rounded, packed_cursor)
            cursor = unpack_cursor(packed_cursor)
        state_dicts = {}
        for wrapped, rule in self._rules.items():
            bindings = self.bindings(wrapped)
            entries = {binding.tensor: write_entry(state, rule, binding) for binding in bindings}
            masters = {
                each.tensor: state.weights[each] for each in bindings if each in state.weights
            }
            state_dicts[wrapped] = write_state_dict(
                {**entries, **overrides[wrapped]}, masters, state.step_count, wrapped.groups
            )
        return state_dicts, cursor

    def fetch(
        self, wrapped: Wrapped, bindings: Sequence[TensorBinding]
    ) -> dict[TensorBinding, Entry]:
        """Return what torch would keep for these parameters, and where it would keep it."""
        rule = self._rules[wrapped]
        state = consolidate(self._trainer, dict.fromkeys(bindings, rule), [])
        counts_on_device = {
            id(parameter)
            for group in wrapped.groups
            if group.get("fused") or group.get("capturable") or rule.name == "asgd"
            for parameter in group["params"]
        }
        return {
            binding: {
                name: value.to(binding.device)
                if name in rule.moments or id(binding.tensor) in counts_on_device
                else value
                for name, value in write_entry(state, rule, binding).items()
            }
            for binding in bindings
        }

    def read(
        self, saved: Mapping[Wrapped, Mapping[str, Any]]
    ) -> tuple[State, dict[Wrapped, Groups]]:
        """Check each optimizer's state dict, and return the state and the groups' options.

        Nothing changes.
        """
        states, options = [], {}
        for wrapped, rule in self._rules.items():
            bindings = self._model.bindings_of(wrapped.groups)
            state, options[wrapped] = read_state_dict(
                saved[wrapped], rule, wrapped.groups, bindings
            )
            states.append(state)
        return merge(states), options

    def read_entries(self, entries: Mapping[Wrapped, Mapping[Any, Any]]) -> State:
        """Check and return the state in each optimizer's `state`, which is keyed by parameter."""
        saved = {}
        for wrapped, own in entries.items():
            listed = set(map(id, wrapped.parameters()))
            state = {key: entry for key, entry in own.items() if id(key) in listed}
            saved[wrapped] = {"state": state, "param_groups": wrapped.groups}
        return self.read(saved)[0]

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
        state = consolidate(self._trainer, self._find_rules(), [])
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
