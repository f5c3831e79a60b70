"""StepwellTrainer: transformers' Trainer, on a StepwellAccelerator."""

import functools
import os
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import check_torch_load_is_safe

from stepwell._errors import Exists, Invalid
from stepwell.accelerate._accelerator import StepwellAccelerator, take_job_keywords
from stepwell.transformers._elastic import ElasticTrainerMixin
from stepwell.transformers._refusals import refuse_unsupported_arguments


class StepwellTrainerMixin(ElasticTrainerMixin):
    """Makes a subclass of Trainer train on Stepwell. List it first among the bases:

        class StepwellSFTTrainer(StepwellTrainerMixin, SFTTrainer):
            pass

    The class then also takes ShardedOptimizer's keywords, as StepwellAccelerator does. Each call of
    `train` has a job of its own.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        order = cls.__mro__
        if Trainer in order[: order.index(StepwellTrainerMixin)]:
            raise Invalid(
                f"{cls.__name__} would train without Stepwell, as Trainer's methods come before "
                "the mixin's; list StepwellTrainerMixin first among its bases"
            )

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._stepwell_keywords = take_job_keywords(keywords)
        super().__init__(*arguments, **keywords)

    def create_accelerator_and_postprocess(self) -> None:
        """Refuse what cannot run beside Stepwell, and give the trainer a StepwellAccelerator."""
        refuse_unsupported_arguments(self.args, self.model, self._stepwell_keywords)
        # Trainer names the class that it makes, so its accelerator is replaced afterwards.
        super().create_accelerator_and_postprocess()
        keywords = dict(self._stepwell_keywords)
        if keywords.get("min_trainers") is None:
            # A job's own state would not bring back the schedule or the position in the data.
            keywords["resume"] = False
        self.accelerator = StepwellAccelerator(**self._accelerator_arguments, **keywords)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _build_accelerator_args(self, **keywords: Any) -> Any:
        self._accelerator_arguments = super()._build_accelerator_args(**keywords)
        return self._accelerator_arguments

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """Train as Trainer does, and then leave the job and stop any shards that were started."""
        try:
            return super().train(*arguments, **keywords)
        finally:
            self.accelerator.close_jobs()

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        # Trainer does not prepare a model again that an earlier call has compiled.
        if self.model_wrapped is not self.model:
            self.accelerator.prepare_model(self.model_wrapped)
        self.accelerator.may_replace_jobs |= resume_from_checkpoint is not None
        try:
            prepared = super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        except Exists as error:
            if self.accelerator.may_replace_jobs or self._stepwell_keywords.get("min_trainers"):
                raise
            raise Exists(
                "the job is another run's, or is left from an earlier one; choose another job "
                "name, give train a resume_from_checkpoint to replace it, or run `stepwell delete`"
            ) from error
        # With model_init, the next call has a new optimizer, which must get this job's name.
        self.accelerator.may_replace_jobs = True
        return prepared

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Load as Trainer does, but resume only from a folder that has the file it writes last."""
        folder = resume_from_checkpoint
        has_state = os.path.isfile(os.path.join(folder, TRAINER_STATE_NAME))
        if self.is_in_train and os.path.isdir(folder) and not has_state:
            raise Invalid(
                f"{folder} has no {TRAINER_STATE_NAME}, so its save did not finish or it holds "
                "only a model; delete an unfinished checkpoint and resume from the one before, or "
                "load a model with from_pretrained and leave out resume_from_checkpoint"
            )
        super()._load_from_checkpoint(folder, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Load as Trainer does, except that only rank 0 reads the state, and to host memory."""
        if checkpoint is None:
            return
        paths = [os.path.join(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if not all(map(os.path.isfile, paths)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        check_torch_load_is_safe()
        load = functools.partial(torch.load, map_location="cpu", weights_only=True)
        # A file that is mapped is read only as far as its tensors are used.
        self.optimizer.load_state_dict(load(paths[0], mmap=self.optimizer.ignores_loaded_state))
        self.lr_scheduler.load_state_dict(load(paths[1]))


class StepwellTrainer(StepwellTrainerMixin, Trainer):  # type: ignore[misc]
    """Trains as Trainer does under DDP, with the optimizer's state and steps on the shards.

    The model is not wrapped, and no gradient crosses the process group. Checkpoints are in
    Trainer's own format. Beside Trainer's arguments, it takes ShardedOptimizer's keywords, as
    StepwellAccelerator does.
    """
