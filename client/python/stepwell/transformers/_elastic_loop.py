"""The training loop of an elastic Trainer, which follows the job and keeps no count of its own.

The job may move while this trainer steps, sits out or is away, and it may move backwards. Wherever
the trainer finds it, the trainer sets its schedule from there, runs the callbacks for the end of a
step, and agrees with the others on what the chief is to do. Only then does it take another batch.
"""

import contextlib
import dataclasses
import json
import os
from typing import Any

import torch
from transformers import ProgressCallback, TrainerCallback, set_seed
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer import OPTIMIZER_NAME
from transformers.trainer_utils import get_last_checkpoint

from stepwell._comparison import digest
from stepwell._errors import Exists, Invalid, Rejoined, Unsupported
from stepwell._optimizer import ShardedOptimizer
from stepwell._progress import Progress
from stepwell._trainer import logger
from stepwell.accelerate._processes import count_launched_ranks
from stepwell.accelerate._schedule import Schedule
from stepwell.transformers import _chief
from stepwell.transformers._elastic_data import TrainingData
from stepwell.transformers._elastic_step import Sums, make_step, notify
from stepwell.transformers._process_group import set_process_index
from stepwell.transformers._run_state import RunState, to_json
from stepwell.transformers._schedule import Plan

# The chief's actions are TrainerControl's flags, and these two.
_FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop")
_BEGIN = "begin"
_END_EPOCH = "end_epoch"

# The runs that this process has seen to their end. A run's start time is alike on all its trainers.
_ended_runs: set[float] = set()


class _Finished(Exception):
    """The run has ended while this trainer was waiting for a batch."""


class ElasticLoop:
    """One call of `train`. Making it joins the job."""

    def __init__(self, trainer: Any, checkpoint: Any, ignore_keys_for_eval: Any) -> None:
        self._trainer, self._ignore_keys_for_eval = trainer, ignore_keys_for_eval
        args = trainer.args
        trainer.accelerator.free_memory()
        data = TrainingData(trainer)
        world_size = trainer._stepwell_keywords.get("world_size") or count_launched_ranks()
        self._plan = plan = Plan(args, len(data.dataset), world_size)
        self._run_name = repr((os.getenv("STEPWELL_RUN_ID"), args.max_steps, args.num_train_epochs))

        # From here on the other trainers wait for this one, so nothing slow may follow.
        trainer._prepare_for_training(plan.steps, None, None)
        self._job: ShardedOptimizer = trainer.optimizer.optimizer
        self._schedule = Schedule(trainer.lr_scheduler, trainer.optimizer)
        self._sampler = data.make_sampler(self._job, plan.batch_size, self._after_sitting_out)
        self._loader = data.make_loader(self._sampler, self._job.rank)
        trainer.callback_handler.train_dataloader = self._loader

        self._sums = Sums()
        self._grad_norm: float | None = None
        self._learning_rate: float | None = None
        self._progress: Progress | None = None
        # The job's state that this trainer has last dealt with, and the epoch that it has begun.
        self._followed: tuple[int, int] | None = None
        self._begun_epoch: int | None = None
        self._run = self._start_run(checkpoint)
        self._first_state = self._run.save(trainer, self._schedule)
        self._load_progress()
        if self._run.start_time in _ended_runs:
            raise Exists(
                "the job holds the run that an earlier call of train has ended in this process, so "
                "this call would take that run's weights and its place in the data; make a Trainer "
                "for each run, and give each a name of its own with job="
            )
        self._update_position()

        # Whoever was the chief of a finished run does what its script leaves to process zero.
        self.is_chief = self._job.rank == self._run.chief and (
            self._progress is None or self._is_finished
        )
        self._has_begun_as_chief = self.is_chief
        self._show_role()

    def run(self) -> Any:
        """Train until the run ends, leave the job, and return Trainer's TrainOutput."""
        trainer, job = self._trainer, self._job
        if self._is_finished:
            logger.warning(
                "the job has finished this run already, at step %d, so rank %d only takes its "
                "weights; to train again, choose another name with job=",
                trainer.state.global_step,
                job.rank,
            )
        trainer.model.zero_grad()
        notify(trainer, "on_train_begin")
        self._follow_job()
        with contextlib.suppress(_Finished):
            while not self._is_finished:
                self._make_pass()

        _ended_runs.add(self._run.start_time)
        self.final_state_name = repr(self._job_state)
        # The job keeps the weights of its last step, whatever the model loads from here on.
        trainer.accelerator.close_jobs()
        trainer._tr_loss = self._find_unlogged_loss()
        return trainer._finalize_training(None, self._plan.samples, self._run.start_time)

    # ---- Starting

    def _start_run(self, checkpoint: Any) -> RunState:
        """Set up Trainer's state. Load the checkpoint, unless the job is in a run already."""
        trainer, job, plan = self._trainer, self._job, self._plan
        if checkpoint and job.progress is not None:
            logger.warning(
                "rank %d goes on from the job's own state, and not from a checkpoint; to go back "
                "to one, choose another name with job=",
                job.rank,
            )
            checkpoint = None
        elif checkpoint is True:
            checkpoint = get_last_checkpoint(trainer.args.output_dir)
            if checkpoint is None:
                raise Invalid(
                    f"the job is new, and {trainer.args.output_dir} has no checkpoint to resume "
                    "from; leave out resume_from_checkpoint"
                )
        checkpoint = os.fspath(checkpoint) if checkpoint else None
        trainer._init_training_state(
            plan.steps, plan.steps_per_epoch, plan.epochs, checkpoint, None
        )
        trainer.state.compute_steps(trainer.args, plan.steps)
        run = self._resume(checkpoint) if checkpoint else RunState()
        first_step = job.step_count + run.step_offset
        trainer._initial_global_step = trainer._globalstep_last_logged = first_step
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        trainer._total_loss_scalar = 0.0
        return run

    def _resume(self, checkpoint: str) -> RunState:
        trainer, job, sampler = self._trainer, self._job, self._sampler
        trainer._load_from_checkpoint(checkpoint)
        if os.path.isfile(os.path.join(checkpoint, OPTIMIZER_NAME)):
            trainer._load_optimizer_and_scheduler(checkpoint)
        else:
            job.push_weights()
        trainer._load_scaler(checkpoint)
        self._schedule.rewind()
        epochs, fraction = divmod(trainer.state.epoch, 1)
        if fraction and not sampler.samples_used:
            logger.warning(
                "%s does not say which samples its last epoch had used, as only the checkpoint of "
                "an elastic run does; so that none is lost, that epoch begins again",
                checkpoint,
            )
        return RunState(
            step_offset=trainer.state.global_step - job.step_count,
            epoch_offset=int(epochs) - sampler.epoch,
        )

    # ---- Steps

    def _make_pass(self) -> None:
        trainer = self._trainer
        for batches, sizes in self._loader:
            if self._begun_epoch != self._epoch:
                self._begun_epoch = self._epoch
                notify(trainer, "on_epoch_begin")
            # Each rank has dropout masks of its own, which depend on no step before this one.
            place = trainer.args.seed, trainer.state.global_step, self._job.rank
            set_seed(digest(repr(place).encode()) % 2**32)
            try:
                make_step(trainer, self._job, batches, sizes, self._sums)
            except Rejoined:
                trainer.model.zero_grad()
                self._followed = None
            self._follow_job()
            if self._is_finished:
                return

    def _after_sitting_out(self) -> None:
        self._follow_job()
        if self._is_finished:
            raise _Finished

    # ---- Following the job

    @property
    def _job_state(self) -> tuple[int, int]:
        return self._job._member.trainer.epoch, self._job.step_count

    @property
    def _epoch(self) -> int:
        return self._sampler.epoch + self._run.epoch_offset

    @property
    def _is_finished(self) -> bool:
        state = self._trainer.state
        is_over = state.global_step >= state.max_steps or self._run.stopped_run == self._run_name
        return is_over and self._run.acted_step == self._job.step_count

    def _follow_job(self) -> None:
        """Do what must come between the job's last step and its next, unless that is done."""
        while self._followed != self._job_state or self._progress != self._job.progress:
            try:
                self._load_progress()
                self._learning_rate = self._trainer._get_learning_rate()
                self._update_position()
                # A round needs min_trainers, and the others may have left for good.
                if not self._is_finished:
                    self._end_step()
                self._followed = self._job_state
            except Rejoined:
                self._followed = None

    def _load_progress(self) -> None:
        """Take the run's state from the job, if this trainer has joined or rejoined it."""
        if self._progress != self._job.progress:
            self._progress = self._job.progress
            encoded = self._progress.extra if self._progress else self._first_state
            self._run = RunState.load(encoded, self._trainer, self._schedule)
            self._sums = Sums()

    def _update_position(self) -> None:
        state, sampler = self._trainer.state, self._sampler
        state.global_step = self._job.step_count + self._run.step_offset
        state.epoch = self._epoch + sampler.samples_used / sampler.length
        position = self._plan.find_position(state.global_step, self._epoch, sampler.samples_used)
        # Trainer's own callback ends the run at max_steps, so that grows as steps fall short.
        state.max_steps = state.global_step + self._plan.steps - position
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.total = state.max_steps
        self._schedule.seek(position)

    def _end_step(self) -> None:
        report = {"rank": self._job.rank, **dataclasses.asdict(self._sums)}
        self._sums.grad_norm = self._grad_norm = None
        outcome = _chief.agree(self._job._member, self, self._find_actions(), report, self._act)
        for flag in _FLAGS:
            setattr(self._trainer.control, flag, False)
        if outcome is None:
            return
        events, _, encoded = outcome.partition(b"\n")
        if not self.is_chief:
            self._replay(json.loads(events))
            self._run = RunState.load(encoded, self._trainer, self._schedule)
        self._publish(encoded)

    def _find_actions(self) -> set[str]:
        """Run the callbacks for the end of a step, and return what they ask for."""
        trainer, run = self._trainer, self._run
        if run.acted_step is None:
            return {_BEGIN}
        if run.acted_step == self._job.step_count:
            return set()
        notify(trainer, "on_step_end")
        control = trainer.control
        control.should_training_stop |= trainer.state.global_step >= trainer.state.max_steps
        if control.should_epoch_stop and not control.should_training_stop:
            raise Unsupported(
                "a callback has set should_epoch_stop, but an elastic run uses every sample of an "
                "epoch; set should_training_stop, or leave out min_trainers"
            )
        actions = {flag for flag in _FLAGS if getattr(control, flag)}
        return actions if self._sampler.samples_used else actions | {_END_EPOCH}

    def _publish(self, encoded: bytes) -> None:
        self._job.set_progress(extra=encoded)
        self._progress = self._job.progress

    def add_report(self, report: dict[str, Any]) -> None:
        state, run = self._trainer.state, self._run
        run.has_unlogged_steps |= report["steps"] > 0
        run.loss_sum += report["loss_sum"]
        run.loss_weight += report["loss_weight"]
        state.total_flos += report["flos"]
        state.num_input_tokens_seen += report["tokens"]
        if report["grad_norm"] is not None:
            self._grad_norm = report["grad_norm"]
        if report["rank"] == self._job.rank:
            self._sums = Sums()

    # ---- The chief

    def set_chief(self, is_chief: bool) -> None:
        if is_chief == self.is_chief:
            return
        self.is_chief = is_chief
        self._show_role()
        if is_chief:
            logger.info("rank %d logs, evaluates and saves from now on", self._job.rank)
        if is_chief and not self._has_begun_as_chief:
            self._has_begun_as_chief = True
            self._begin_callbacks_again()

    def _show_role(self) -> None:
        set_process_index(0 if self.is_chief else max(self._job.rank, 1))
        state = self._trainer.state
        state.is_world_process_zero = state.is_local_process_zero = self.is_chief

    def _begin_callbacks_again(self) -> None:
        """Have the callbacks open the progress bars and logs that only process zero has."""
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            # An integration notes that it is set up even in a process where it has opened nothing.
            is_integration = isinstance(callback, tuple(INTEGRATION_TO_CALLBACK.values()))
            if is_integration and getattr(callback, "_initialized", False):
                callback._initialized = False
        encoded = self._run.save(trainer, self._schedule)
        notify(trainer, "on_train_begin")
        self._run = RunState.load(encoded, trainer, self._schedule)

    def _act(self, actions: set[str]) -> bytes:
        """Do as Trainer does after a step. Return the callbacks' events and the run's state."""
        trainer, run = self._trainer, self._run
        for flag in _FLAGS:
            setattr(trainer.control, flag, flag in actions)
        recorder = _Recorder()
        trainer.callback_handler.callbacks.insert(0, recorder)
        try:
            if _BEGIN in actions and trainer.args.eval_on_start:
                trainer._evaluate(None, self._ignore_keys_for_eval, skip_scheduler=True)
            self._log_evaluate_and_save()
            if _END_EPOCH in actions or trainer.control.should_training_stop:
                notify(trainer, "on_epoch_end")
                self._log_evaluate_and_save()
        finally:
            trainer.callback_handler.callbacks.remove(recorder)
        run.acted_step, run.chief = self._job.step_count, self._job.rank
        run.stopped_run = self._run_name if trainer.control.should_training_stop else None
        encoded = run.save(trainer, self._schedule)
        # A trainer that joins after the coming round must find this in the job.
        self._publish(encoded)
        return to_json(recorder.events) + b"\n" + encoded

    def _log_evaluate_and_save(self) -> None:
        trainer, run = self._trainer, self._run
        last_logged = trainer._globalstep_last_logged
        trainer.control.should_log &= run.has_unlogged_steps
        trainer._maybe_log_save_evaluate(
            self._find_unlogged_loss(),
            self._grad_norm,
            trainer.model_wrapped,
            None,
            self._epoch,
            self._ignore_keys_for_eval,
            run.start_time,
            learning_rate=self._learning_rate,
        )
        if trainer._globalstep_last_logged != last_logged:
            run.loss_sum = run.loss_weight = 0.0
            run.has_unlogged_steps = False

    def _find_unlogged_loss(self) -> torch.Tensor:
        """Return the loss in Trainer's form, which is a sum over the steps since the last log."""
        trainer, run = self._trainer, self._run
        if run.has_unlogged_steps:
            mean = run.loss_sum / run.loss_weight if run.loss_weight else 0.0
        else:
            # The losses were lost with their trainers, so the run's mean stays as it is.
            logged_steps = trainer._globalstep_last_logged - trainer._initial_global_step
            mean = trainer._total_loss_scalar / max(logged_steps, 1)
        steps = trainer.state.global_step - trainer._globalstep_last_logged
        return torch.tensor(mean * steps, device=trainer.args.device)

    def _replay(self, events: list[tuple[str, dict[str, Any]]]) -> None:
        """Show this trainer's callbacks what the chief's have seen, as happens under DDP."""
        trainer = self._trainer
        for event, keywords in events:
            if event == "on_log":
                trainer.log(keywords["logs"])
                continue
            # A schedule-free optimizer changes the weights for an evaluation, and all must agree.
            if event == "on_evaluate":
                trainer.optimizer.eval()
            notify(trainer, event, **keywords)


class _Recorder(TrainerCallback):  # type: ignore[misc]
    """Lists the events of the chief's actions."""

    def __init__(self) -> None:
        self.events: list[tuple[str, dict[str, Any]]] = []

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        self.events.append(("on_log", {"logs": dict(logs)}))

    def on_evaluate(self, *_: Any, metrics: dict[str, Any], **__: Any) -> None:
        self.events.append(("on_evaluate", {"metrics": dict(metrics)}))

    def on_save(self, *_: Any, **__: Any) -> None:
        self.events.append(("on_save", {}))

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.events.append(("on_epoch_end", {}))
