"""What the trainers of an elastic run share beside the job's weights, and its encoding.

The chief sends this to the other trainers whenever it has acted. Each then leaves it with the job
as its progress, so it reaches newcomers, and goes back with the weights in a rollback.
"""

import dataclasses
import json
import time
import zlib
from typing import Any

from transformers.trainer_callback import ExportableState

from stepwell._errors import Exhausted, Invalid
from stepwell._library import MAX_COMPARED_BYTES
from stepwell.accelerate._schedule import Schedule

# The history is sent at every logging step, so only its newest entries are.
MAX_SHARED_LOG_ENTRIES = 4096
# The rest of a compared value is left for the metrics that go with the state.
_MAX_BYTES = MAX_COMPARED_BYTES * 3 // 4

_TRAINER_STATE_FIELDS = (
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
    "total_flos",
    "num_input_tokens_seen",
)
_TRAINER_FIELDS = (
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "_globalstep_last_logged",
    "_total_loss_scalar",
)


@dataclasses.dataclass
class RunState:
    """The fields that Trainer has no place for. `save` and `load` cover Trainer's own too."""

    step_offset: int = 0
    """Trainer's `global_step` less the job's step count, which a checkpoint need not give."""
    epoch_offset: int = 0
    """Trainer's whole epochs less the job's, which a checkpoint need not give either."""
    acted_step: int | None = None
    """The job's step count when a chief last acted."""
    chief: int = 0
    """That chief's rank."""
    stopped_run: str | None = None
    """Describes the run that a callback has stopped, since another run may go on with the job."""
    loss_sum: float = 0.0
    loss_weight: float = 0.0
    """With `loss_sum`, the mean of the losses that have been reported and not yet logged."""
    has_unlogged_steps: bool = False
    """Whether any step has been reported since the last log. A lost trainer reports none."""
    start_time: float = dataclasses.field(default_factory=time.time)

    def save(self, trainer: Any, schedule: Schedule) -> bytes:
        scaler, history = trainer.accelerator.scaler, trainer.state.log_history
        saved = {
            "run": dataclasses.asdict(self),
            "trainer": {name: getattr(trainer, name) for name in _TRAINER_FIELDS},
            "state": {name: getattr(trainer.state, name) for name in _TRAINER_STATE_FIELDS},
            "callbacks": {
                key: callback.state().get("attributes", {})
                for key, callback in _find_stateful_callbacks(trainer).items()
            },
            "schedule": schedule.save_decisions(),
            "scaler": scaler.state_dict() if scaler else None,
        }
        count = min(len(history), MAX_SHARED_LOG_ENTRIES)
        while True:
            first = len(history) - count
            saved.update(history=history[first:], is_history_whole=first == 0)
            encoded = zlib.compress(to_json(saved), 1)
            if len(encoded) <= _MAX_BYTES:
                return encoded
            if count <= 1:
                raise Exhausted(
                    f"the callbacks' state and the last log entry take over {_MAX_BYTES >> 10} "
                    "KiB, which is too much to send to the others; keep large values in files"
                )
            count //= 2

    @classmethod
    def load(cls, encoded: bytes, trainer: Any, schedule: Schedule) -> "RunState":
        try:
            saved = json.loads(zlib.decompress(encoded))
            run = cls(**saved["run"])
        except (zlib.error, ValueError, KeyError, TypeError):
            raise Invalid(
                "the job's progress was not set by an elastic Trainer, so the job is another "
                "script's; choose another name with job=, or delete the job"
            ) from None
        vars(trainer).update(saved["trainer"])
        vars(trainer.state).update(saved["state"])
        history = saved["history"]
        older = [] if saved["is_history_whole"] else trainer.state.log_history
        older = [entry for entry in older if entry["step"] < history[0]["step"]]
        trainer.state.log_history = older + history
        for key, callback in _find_stateful_callbacks(trainer).items():
            for name, value in saved["callbacks"].get(key, {}).items():
                setattr(callback, name, value)
        schedule.load_decisions(saved["schedule"])
        if saved["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
        return run


def to_json(value: object) -> bytes:
    """Encode `value`, whose metrics may be numpy's or torch's numbers, or anything at all."""

    def convert(other: Any) -> object:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, default=convert).encode()


def _find_stateful_callbacks(trainer: Any) -> dict[str, Any]:
    """Return the callbacks that export a state, by their class and their order within it."""
    found: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            earlier = sum(type(each) is type(callback) for each in found.values())
            found[f"{type(callback).__name__} {earlier}"] = callback
    return found
