"""ShardedOptimizer: the torch.optim.Optimizer whose steps are made on the shards."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsFloat, SupportsIndex, TypeVar, overload

import torch

from stepwell._advance import Advance
from stepwell._bypass import WrappedGuard, refuse_local_state
from stepwell._clip import read_limit
from stepwell._device import find_device, refuse_capture, uncompiled
from stepwell._errors import Error, Invalid, Rejoined
from stepwell._hooks import wrap_step
from stepwell._model import Model, refuse_unfit_tables
from stepwell._options import check_each_step, make_options, may_resume
from stepwell._overlap import ForwardGate, warning_of_stale_weights
from stepwell._progress import Progress, pack_progress
from stepwell._rule import Hyperparameters, find_rule
from stepwell._scaling import Scaling, mark_overflow, read_scaling, unscale
from stepwell._stock_clip import StockClipWatch
from stepwell._trainer import LastStep, Loan, Trainer, logger
from stepwell._transfer import Transfer

Loss = TypeVar("Loss")

_HOOKS = [
    f"_optimizer_{call}_{when}_hooks"
    for call in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
]


class ShardedOptimizer(torch.optim.Optimizer):
    """Does what `optimizer` would, on the mean of all trainers' gradients, with no state here.

    It is the whole change to a single-process script: the model needs no wrapper and the trainers
    no process group. Making it waits for the cluster and for every rank, and leaves them all with
    the same weights: the lowest rank's or, on `resume`, the job's. Ctrl-C interrupts any wait, and
    closes the optimizer. Log lines go to the logger named "stepwell".

    On a GPU each call works on torch's current stream for the model's device. It waits for that
    stream, never for the whole device, and cannot be captured in a CUDA graph.

    Args:
        model: Holds every parameter of `optimizer`, on the CPU or on one CUDA device. The shards
            store its other parameters and its persistent buffers too.
        optimizer: A torch.optim.SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Adagrad or
            Adadelta. The two share `param_groups`, so a scheduler may be bound to either. Any state
            that it has moves to the shards of a new job.
        address: The lead's HOST:PORT. Default: STEPWELL_ADDRESS or, for a lone trainer, a private
            shard that ends with the optimizer.
        rank: This trainer's number. Default: from an initialised torch.distributed, then RANK.
        world_size: The number of trainers. Give it with `rank`, or leave both out.
        job: The name of this model's state on the cluster. Default: STEPWELL_JOB, then "default".
        resume: Whether to go on with a job that has stepped. Default: STEPWELL_RESUME, then
            only if `min_trainers` is given.
        min_trainers: The job goes on without lost trainers while it has this many, pauses below
            that, and takes newcomers at any step. Default: a lost rank is an error for the others.
        timeout: The deadline of each wait, in seconds.
        transport: "auto" takes device regions, shared memory and NCCL where it can;
            "grpc" never does.
        gradient_dtype: The gradients' type on the wire. Default: each parameter's own.
        weight_dtype: The same for weights. Sums and master weights are float32 regardless.
        overlap_forward: `step` returns once it is decided, and each module's forward waits for its
            own weights. So do `state_dict`, `to` and a copy of the model; other reads may be stale.

    Raises:
        stepwell.Error: From here and from every method, with the cause and the remedy.
    """

    # Has a GradScaler call step() even on a rank that overflowed: see _scaling.py.
    _step_supports_amp_scaling = True
    # False where the gradients that it is given are not those of a backward pass.
    _follows_backward = True
    profile_hook_step = staticmethod(wrap_step)

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        address: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        job: str | None = None,
        resume: bool | None = None,
        min_trainers: int | None = None,
        timeout: float = 1800.0,
        transport: str = "auto",
        gradient_dtype: torch.dtype | None = None,
        weight_dtype: torch.dtype | None = None,
        overlap_forward: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise Invalid(f"the model is a {type(model).__name__}; pass the torch.nn.Module first")
        device = find_device(model)
        refuse_capture(device)
        options = make_options(
            rule=find_rule(optimizer).name,
            device=device,
            address=address,
            rank=rank,
            world_size=world_size,
            job=job,
            resume=resume,
            min_trainers=min_trainers,
            timeout=timeout,
            transport=transport,
            gradient_dtype=gradient_dtype,
            weight_dtype=weight_dtype,
        )
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self._overlaps_forward = False
        self._parts = contextlib.ExitStack()
        weakref.finalize(self, self._parts.close)
        self._stock_clip = StockClipWatch()
        self._parts.callback(self._stock_clip.release)
        self._trainer = Trainer(options)
        self._share_with(optimizer)
        try:
            self._join(model, weight_dtype, may_resume=may_resume(options))
        except BaseException:
            self.close()
            raise
        self._overlaps_forward = overlap_forward

    def _share_with(self, optimizer: torch.optim.Optimizer) -> None:
        self._wrapped = optimizer
        self.param_groups = optimizer.param_groups
        for name in _HOOKS:
            setattr(self, name, getattr(optimizer, name))
        self._guard = WrappedGuard(optimizer)
        self._parts.callback(self._guard.release)

    def _join(
        self, model: torch.nn.Module, weight_dtype: torch.dtype | None, *, may_resume: bool
    ) -> None:
        self._model = Model(model, self.param_groups, self._trainer)
        self._advance = Advance(self._model, self._trainer, self._prepare_offers)
        self._parts.callback(self._advance.release)
        self._gate = ForwardGate(model, self._model, self._wait_for)
        self._parts.callback(self._gate.release, self._trainer)
        if self._follows_backward:
            refuse_unfit_tables(model, self._model.trained)
        self._hyperparameters = Hyperparameters(self._wrapped, self._trainer)
        self._hyperparameters.update(self.param_groups)
        self._transfer = Transfer(self._wrapped, self._model, self._trainer, weight_dtype)
        state = self._transfer.read_wrapped()
        loan = self._model.lend_weights()
        before = self._model.frozen_checksums() if may_resume else {}
        self._trainer.join(loan)
        self._model.accept_place()
        if before and self.step_count:
            _warn_of_replaced(before, self._model.frozen_checksums())
        if state is not None:
            self._transfer.move_wrapped(state)
        if self._follows_backward and self._trainer.world_size > 1:
            self._stock_clip.watch(self._model.trained)

    @property
    def step_count(self) -> int:
        """The job's steps so far, applied or skipped, those before a resume included."""
        return self._trainer.step_count

    @property
    def last_step(self) -> LastStep:
        """Whether the last step was `applied`, and the `ranks` whose gradients went into it."""
        return self._trainer.last_step

    @property
    def progress(self) -> Progress | None:
        """What was last set here, or what the job had when this trainer joined or rejoined."""
        return self._trainer.progress

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Make one step on the mean of all ranks' gradients, and bring the new weights back.

        If any gradient is not finite, every rank skips the step: see `last_step`. So they do under
        a torch.amp.GradScaler, if any rank's overflows.

        Args:
            closure: Called first, to compute the gradients. What it returns is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    # So a scheduler need not wrap it to see a step, and may be moved here from the wrapped one.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    @uncompiled
    def _step(self) -> None:
        with self._rejoining(), read_scaling(self) as scaling:
            loan = self._prepare_step(scaling)
            overlaps = self._overlaps_forward and self._model.is_written_in_place()
            (self._trainer.begin_step if overlaps else self._trainer.step)(loan)
            self._advance.forget()
            # A scheduler that is bound to either optimizer warns unless it sees this.
            self._opt_called = self._wrapped._opt_called = True  # type: ignore[attr-defined]
            # A scaler's gradients are edited after backward, so they would always be pushed twice.
            if self._follows_backward and scaling is None:
                self._advance.early.end_step()
            if overlaps:
                self._model.accept_decision()
                self._gate.shut()
            else:
                self._model.accept_step()

    @uncompiled
    def _wait_for(self, tensors: int) -> None:
        """Wait for the first so many tensors of a step that has returned."""
        try:
            with self._rejoining():
                self._trainer.wait_for(tensors)
        except BaseException:
            # The step is over, and the model must still be there to save.
            self._gate.open()
            raise
        if tensors == self._model.tensor_count:
            self._gate.open()
            self._model.sample_step()

    def _finish_step(self) -> None:
        if self._overlaps_forward and self._gate.is_shut:
            self._wait_for(self._model.tensor_count)

    def _prepare_offers(self) -> None:
        self._finish_step()
        # Whatever is wrong with them is for the step to say.
        with contextlib.suppress(Error):
            self._hyperparameters.update(self.param_groups)

    @uncompiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Have the coming step scale the mean gradient down to `max_norm`, if it is longer.

        Every rank must call it, after its last change to the gradients, a GradScaler's `unscale_`
        included. `.grad` is left as it is. To go without the step, call `zero_grad`.

        Args:
            max_norm: The longest that the mean gradient may be.
            norm_type: 1, 2 or infinity.

        Returns:
            The norm of the mean gradient before this clip, the same on every rank, on the
            model's device.
        """
        max_norm, norm_type = read_limit(max_norm, norm_type)
        with self._rejoining():
            norm = self._trainer.clip(self._lend_gradients(clipping=True), max_norm, norm_type)
        self._advance.hold_clip(max_norm, norm)
        return torch.tensor(norm, dtype=torch.float32).to(self._model.device, non_blocking=True)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, along with any clip that was asked for since the last step."""
        self._advance.discard()
        super().zero_grad(set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Mark backward passes that only accumulate. Results are the same without it."""
        return self._advance.early.accumulating()

    def sit_out(self, each_step: Callable[[], object] | None = None) -> None:
        """Keep up with the others' steps, and return once every trainer has called this.

        For uneven inputs: every rank calls it after its last batch. Each step meanwhile takes the
        mean over the trainers that are still working. It never raises Rejoined.

        Args:
            each_step: Called once for each step that `step_count` gains, as a scheduler's `step`
                needs. Steps that are made again after a rollback do not count twice.
        """
        check_each_step(each_step)
        self._discard_clip_before("sit_out")
        # A scheduler warns unless it sees this, and this rank may have had no batch at all.
        self._opt_called = self._wrapped._opt_called = True  # type: ignore[attr-defined]
        counted, following = self.step_count, True
        while following:
            with contextlib.suppress(Rejoined), self._rejoining():
                following = self._follow_round()
            while each_step and counted < self.step_count:
                counted += 1
                each_step()

    def _follow_round(self) -> bool:
        loan, before = self._lend_gradients(clipping=False), self.step_count
        if not self._trainer.sit_out(loan):
            return False
        if self.step_count > before:
            self._model.accept_step()
        else:
            self._model.accept_weights()
        return True

    @uncompiled
    def push_weights(self) -> None:
        """Make the lowest rank's weights the job's and every rank's, and keep the moments.

        Every rank must call it after loading or editing weights. A step refuses to undo an edit.
        It sees one made in place through `.data` by a sample, so it can miss a few elements.
        """
        self._discard_clip_before("push_weights")
        with self._rejoining():
            self._transfer.push_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state in torch.optim's format, on the CPU. No other rank takes part."""
        self._finish_step()
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state_dict = self._transfer.save()
        for after in self._optimizer_state_dict_post_hooks.values():
            result = after(self, state_dict)
            state_dict = state_dict if result is None else result
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the lowest rank's `state_dict` the job's, along with its model's weights.

        Every rank must call it, before or after it loads the model. In a trainer that has just
        joined others that are stepping, it warns and changes nothing.
        """
        if not isinstance(state_dict, Mapping):
            raise Invalid(f"the state is a {type(state_dict).__name__}; pass a state_dict()")
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            result = before(self, state_dict)
            state_dict = state_dict if result is None else result
        self._finish_step()
        state, options = self._transfer.read(state_dict)
        self._discard_clip_before("load_state_dict")
        with self._rejoining():
            if not self._transfer.load(state):
                return
        self._transfer.adopt_options(options)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def consolidate_state_dict(self, to: int = 0, *, recipient_rank: int = 0) -> None:
        """Do nothing. Scripts for ZeroRedundancyOptimizer and OSS call it before `state_dict`."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle and copy as the wrapped optimizer would, had it made the steps itself."""
        self._finish_step()
        state = {**self._wrapped.__getstate__(), "state": self._transfer.plain_state()}
        return object.__new__, (type(self._wrapped),), state

    def set_progress(
        self,
        *,
        batches: int | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
        smaller_is_better: bool = True,
        extra: bytes | None = None,
        experiment: str | None = None,
        trial: str | None = None,
    ) -> None:
        """Say how far training is, after a step, for checkpoints and for trainers that join.

        One rank is enough. If several call it, the lowest counts.

        Args:
            batches: How many have been processed. Default: `step_count`.
            metrics: Up to 64 numbers. The first ranks checkpoints.
            smaller_is_better: Of the first metric.
            extra: Up to 1 MiB of your own, such as a scheduler's state. Stepwell never reads it.
            experiment: Retention compares the checkpoints of one. Default: as before, or "default".
            trial: One run within the experiment. Default: as before, or the job's name.
        """
        self._finish_step()
        last = self.progress
        progress = pack_progress(
            batches=self.step_count if batches is None else batches,
            metrics=metrics,
            smaller_is_better=smaller_is_better,
            extra=extra,
            experiment=last.experiment if last and experiment is None else experiment,
            trial=last.trial if last and trial is None else trial,
        )
        self._trainer.set_progress(progress)

    def save_checkpoint(self, **progress: Any) -> int:
        """Have the shards save this step, and return the checkpoint's id once it is durable.

        One rank is enough. The keywords are those of `set_progress`. With none, whatever was set
        since the last step stands.
        """
        self._finish_step()
        if progress or self.progress is None or self.progress.step_count != self.step_count:
            self.set_progress(**progress)
        return self._trainer.save_checkpoint()

    def close(self) -> None:
        """Leave the job, whose state stays on the shards. Collection and exit do this too."""
        with warning_of_stale_weights():
            self._finish_step()
        self._trainer.close()
        self._parts.close()

    @contextlib.contextmanager
    def _rejoining(self) -> Iterator[None]:
        """Bring the model up to date with the job before the caller hears that it has moved."""
        try:
            yield
        except Rejoined:
            self._advance.forget()
            self._transfer.forget_load()
            self._model.accept_place()
            raise

    def _discard_clip_before(self, call: str) -> None:
        refuse_capture(self._model.device)
        self._finish_step()
        if self._advance.has_clip_waiting():
            raise Invalid(
                f"{call} would take back the clip that is waiting for its step; call it before "
                "clip_grad_norm_, or after step() or zero_grad()"
            )
        self._advance.discard()

    def _prepare_step(self, scaling: Scaling | None) -> Loan:
        if scaling and scaling.scale is not None and self._advance.has_clip_waiting():
            self._advance.discard()
            raise Invalid(
                "the gradients were clipped while still scaled, so that clip has been taken back; "
                "call scaler.unscale_(optimizer) before clip_grad_norm_"
            )
        loan = self._lend_gradients(clipping=False)
        self._hyperparameters.update(self.param_groups)
        if scaling is None:
            return loan
        # Last, so that a step that is refused leaves the gradients as its scaler believes they are.
        self._undo_scaling(scaling)
        return self._model.lend_gradients()

    def _undo_scaling(self, scaling: Scaling) -> None:
        if scaling.scale is not None:
            self._advance.discard()
            unscale(self._model.gradients(), scaling.scale)
        # After a clip the shards have the gradients already, and any overflow with them.
        if self._advance.clip is None:
            if scaling.found_inf:
                mark_overflow(self._model.gradients())
        elif math.isfinite(self._advance.clip.norm) and scaling.found_inf:
            logger.warning("an overflow was edited away before the clip, so no rank skips the step")

    def _lend_gradients(self, *, clipping: bool) -> Loan:
        refuse_capture(self._model.device)
        self._finish_step()
        refuse_local_state(self, self._wrapped)
        self._transfer.finish_load()
        self._model.follow(self.param_groups)
        self._stock_clip.check(self._model.trained)
        self._advance.check(clipping=clipping)
        return self._model.lend_gradients()


def _warn_of_replaced(before: dict[str, int], after: dict[str, int]) -> None:
    names = [name for name, checksum in before.items() if after[name] != checksum]
    if names:
        logger.warning(
            "resuming replaced %s%s, which this optimizer does not train, with the job's values as "
            "of its set-up or its last push_weights(); to keep other values, load them now and "
            "call push_weights() on every rank",
            names[0],
            f" and {len(names) - 1} more" if names[1:] else "",
        )
