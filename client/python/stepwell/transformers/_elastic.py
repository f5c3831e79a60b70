"""The methods in which a Trainer with `min_trainers` differs from one without."""

import collections
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from stepwell._errors import Unsupported
from stepwell.transformers import _process_group, _saves
from stepwell.transformers._elastic_data import refuse_other_samplers
from stepwell.transformers._elastic_loop import ElasticLoop

# The mixin is checked as a Trainer, but at run time it leaves the choice of one to its subclass.
if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object

_process_group.allow_starting_alone()

# The arguments that an elastic run cannot honour, and why.
_REFUSED_ARGUMENTS = {
    "auto_find_batch_size": "each trainer would start again alone, with a schedule of its own",
    "dataloader_drop_last": "every sample is trained on, and a short step has its own weight",
    "enable_jit_checkpoint": "a signal to one trainer would stop all, and its loss costs no step",
    "ignore_data_skip": "a resume goes straight to the samples that are left",
    "save_on_each_node": "one trainer saves, to a folder that all can read",
}


class ElasticTrainerMixin(_Base):  # type: ignore[misc, valid-type]
    """A base of StepwellTrainerMixin. Without `min_trainers`, each method is Trainer's own."""

    _stepwell_keywords: dict[str, Any]
    # The folder that stands in for `output_dir` while a checkpoint is being written.
    _staging_folder: Path | None = None
    # Names the weights that the last call of `train` has ended with.
    _trained_model: str | None = None

    @property
    def _is_elastic(self) -> bool:
        return self._stepwell_keywords.get("min_trainers") is not None

    def create_accelerator_and_postprocess(self) -> None:
        """Make the accelerator. An elastic run first leaves any process group."""
        if self._is_elastic:
            _refuse_arguments(self.args)
            _process_group.leave_process_group(cpu=self.args.device.type == "cpu")
            os.makedirs(self.args.output_dir, exist_ok=True)
        super().create_accelerator_and_postprocess()

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_elastic:
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        refuse_other_samplers(self)
        # Only the job can say whether the checkpoint is needed, and it may no longer exist.
        self._requested_checkpoint = resume_from_checkpoint
        self._trained_model = None
        return super().train(None, *arguments, **keywords)

    def _inner_training_loop(self, batch_size: int | None = None, **keywords: Any) -> Any:
        if not self._is_elastic:
            return super()._inner_training_loop(batch_size, **keywords)
        if keywords.get("trial") is not None:
            raise Unsupported(
                "a hyperparameter search shares its trials over a process group, and an elastic "
                "run has none; leave out min_trainers, or run each trial as a job of its own"
            )
        loop = ElasticLoop(self, self._requested_checkpoint, keywords.get("ignore_keys_for_eval"))
        output = loop.run()
        self._trained_model = loop.final_state_name
        self._save_counts = collections.Counter[Path]()
        return output

    # ---- Saving

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging_folder or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Save as Trainer does, but give the checkpoint its name only once it is whole."""
        if not self._is_elastic:
            super()._save_checkpoint(model, trial)
            return
        args, state, save = self.args, self.state, super()._save_checkpoint
        folder = Path(self._get_output_dir(trial))
        target = folder / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"

        def write(staged: Path) -> None:
            pushes, args.push_to_hub = args.push_to_hub, False
            self._staging_folder = staged.parent
            try:
                save(model, trial)
            except (OSError, RuntimeError) as error:
                if target.exists() or str(target) not in str(error).replace(str(staged), ""):
                    raise
                raise Unsupported(
                    f"{type(self).__name__} has used {target} while saving, but with min_trainers "
                    "a checkpoint gets that name only once it is whole; in _save_checkpoint, use "
                    "self._get_output_dir(trial) in place of args.output_dir"
                ) from error
            finally:
                args.push_to_hub, self._staging_folder = pushes, None
            # Trainer has looked for the best checkpoint in the staging folder.
            best = folder / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
            if best == target or best.is_dir():
                state.best_model_checkpoint = str(best)
            state.save_to_json(staged / TRAINER_STATE_NAME)

        if not (args.should_save and _saves.write_folder(target, write)):
            return
        if args.push_to_hub:
            self._push_from_checkpoint(str(target))
        rotate_checkpoints(
            output_dir=str(folder),
            save_total_limit=args.save_total_limit,
            best_model_checkpoint=state.best_model_checkpoint,
            use_mtime=True,
        )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as Trainer does. After an elastic run, the first trainer that is able to does it."""
        save = super().save_model
        if self._trained_model is None or _internal_call:
            save(output_dir, _internal_call)
            return

        def write() -> None:
            index = self.args.process_index
            _process_group.set_process_index(0)
            try:
                save(output_dir)
            finally:
                _process_group.set_process_index(index)

        folder = Path(output_dir or self.args.output_dir).resolve()
        self._save_counts[folder] += 1
        is_saved = _saves.write_once(
            folder,
            write,
            model=self._trained_model,
            serial=self._save_counts[folder],
            timeout=self._stepwell_keywords.get("timeout") or self.args.ddp_timeout,
        )
        if not is_saved:
            save(output_dir)


def _refuse_arguments(args: Any) -> None:
    for name, reason in _REFUSED_ARGUMENTS.items():
        if getattr(args, name):
            raise Unsupported(f"{name} cannot be set with min_trainers: {reason}; leave it out")
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise Unsupported(
                f"{name} cannot be set with min_trainers: each trainer reads whole batches for "
                "itself; leave it out of accelerator_config"
            )
