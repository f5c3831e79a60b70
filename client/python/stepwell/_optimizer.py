"""ShardedOptimizer: the torch.optim.Optimizer whose steps are made on the shards."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex, TypeVar, overload

import torch
from torch import Tensor

from stepwell import _interception, _means, _save_and_load, _torch
from stepwell._attachment import Attachment, run_hooks
from stepwell._closing import close_with
from stepwell._device import find_device, refuse_capture, uncompiled
from stepwell._errors import Invalid, Unsupported
from stepwell._frozen_base import FrozenBase
from stepwell._groups import Groups
from stepwell._joined import AMBIGUOUS_GROUPS, JoinedState
from stepwell._member import Member
from stepwell._names import TensorNames
from stepwell._options import check_each_step, make_options, read_limit
from stepwell._progress import Progress, pack_progress
from stepwell._refusals import refuse_unsupported_embeddings, refuse_unsupported_optimizer
from stepwell._scaling import read_scaling
from stepwell._sitting_out import follow_rounds
from stepwell._step_weight import Weight
from stepwell._trainer import LastStep, logger
from stepwell._trainer_side_attachment import TrainerSideAttachment
from stepwell._trainer_side_step import TrainerSideStep
from stepwell._wrapped import WrappedOptimizers

Loss = TypeVar("Loss")


class ShardedOptimizer(_torch.AlwaysStepped):
    """Does what `optimizer` would, on the mean of all trainers' gradients.

    The shards run torch.optim's own classes, and no state is then kept here. Any other class runs
    in every trainer, and its own methods and attributes are reachable through this object.

    It is the whole change to a single-process script: the model needs no wrapper and the trainers
    no process group. Making it waits for the cluster and for every rank, and leaves them all with
    the same weights: the lowest rank's or, on `resume`, the job's. Ctrl-C interrupts any wait, and
    closes the optimizer. Log lines go to the logger named "stepwell".

    On a GPU each call works on torch's current stream for the model's device. It waits for that
    stream, never for the whole device, and cannot be captured in a CUDA graph.

    Args:
        model: Holds every parameter of `optimizer`, on the CPU or on one CUDA device. The shards
            store its other parameters and its persistent buffers too.
        optimizer: A torch.optim.Optimizer, or a list of them with no parameter in common, which
            are then clipped, stepped and saved as one. `param_groups` and `state` are shared with
            them, so a scheduler may be bound to any. Their state moves to the shards of a new job.
        address: The lead's HOST:PORT. Default: STEPWELL_ADDRESS or, for a lone trainer, a private
            shard that ends with the optimizer.
        rank: This trainer's number. Default: from an initialised torch.distributed, then from the
            variables of torchrun, MPI or Slurm.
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
        weight_dtype: The weights' type on the wire. Sums and master weights are float32 regardless.
        overlap_forward: `step` returns once it is decided, and each module's forward waits for its
            own weights. So do `state_dict`, `to` and a copy of the model; other reads may be stale.
        ignore: Tensors that the job neither stores nor touches: their names, their modules' names,
            or patterns such as "*.cache".

    Raises:
        stepwell.Error: From here and from every method, with the cause and the remedy.
    """

    # False under local SGD, whose trainers step the weights themselves between the job's steps.
    _owns_weights = True
    # False in a subclass whose owner reports each forward pass, so that no hook is needed.
    _watches_forward = True

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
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
        ignore: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise Invalid(f"the model is a {type(model).__name__}; pass the torch.nn.Module first")
        names = TensorNames(model, ignore)
        base = ignore if isinstance(ignore, FrozenBase) and ignore else None
        if base:
            names.parameters.append(base.checksums)
        device = find_device(names)
        refuse_capture(device)
        optimizers: list[Any] = [*optimizer] if isinstance(optimizer, list | tuple) else [optimizer]
        wrapped = WrappedOptimizers(optimizers)
        options = make_options(
            rule=wrapped.rule_name,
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
        # This makes the tables of hooks, without the groups and the state that __init__ would add.
        super().__setstate__({"defaults": {}})
        self.defaults = wrapped.find_defaults()
        self._optimizers: list[torch.optim.Optimizer] = optimizers
        self._attachments: list[Attachment] = []
        self._trainer_side_attachments: list[TrainerSideAttachment] = []
        self._joined_state = JoinedState(optimizers)
        if wrapped.shares_hooks:
            _torch.share_hooks(self, optimizers[0])
        self._member = Member(
            model,
            names,
            wrapped,
            options,
            device=device,
            weight_dtype=weight_dtype,
            overlaps_forward=overlap_forward,
            owns_weights=self._owns_weights,
            frozen_base=base,
        )
        self._trainer = self._member.trainer
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._member.close)
        close_with(self, self._cleanup.close)
        try:
            asks_to_resume = resume or min_trainers is not None or os.getenv("STEPWELL_RESUME")
            self._join(names, asks_to_resume=bool(asks_to_resume))
            # A trainer of an elastic job must not wait here for ranks that are already training. It
            # gets these buffers with its first forward pass instead.
            if self.world_size > 1 and min_trainers is None:
                self._member.buffers.sync_outside_job()
        except BaseException:
            self.close()
            raise
        if self._watches_forward and not overlap_forward:
            self._member.watch_forward(model)

    def _join(self, names: TensorNames, *, asks_to_resume: bool) -> None:
        """Join the job, move the wrapped optimizers' state there, and share `state` with them."""
        member = self._member
        if self._owns_weights:
            refuse_unsupported_embeddings(
                names, (binding.tensor for binding in member.model.trained)
            )
        self._check_trainer_side_optimizers()
        _interception.install_unscaling()
        if self.world_size > 1:
            _interception.install()
        # A new Adagrad has state, but none that the shards would not start from anyway.
        state = member.transfer.read_entries(
            {each: each.optimizer.state for each in member.wrapped.on_shards}
        )
        has_state = bool(state.steps) or member.trainer_side.has_entries
        was_trained = bool(state.steps) or member.trainer_side.seems_trained
        member.join()
        member.set_averaged(self._owns_weights)
        is_new = self._trainer.step_count == 0
        if not is_new and not asks_to_resume:
            member.position.note_restart()
        if has_state and is_new:
            with member.calling():
                member.sync.load(state)
        elif member.trainer_side:
            # A schedule-free optimizer is made in eval mode, so that is not the script's choice.
            with member.deferring_rejoined(), member.calling():
                member.sync.take_trainer_side_state(
                    [each.mode or None for each in member.trainer_side.states]
                )
        if was_trained and not is_new:
            logger.warning(
                "the job goes on from its own state at step %d, not from the wrapped optimizer's; "
                "to replace it, call load_state_dict() on every rank",
                self._trainer.step_count,
            )
        for wrapped in member.wrapped.on_shards:
            self._attachments.append(attachment := Attachment(wrapped, member))
            self._cleanup.callback(attachment.release)
        for wrapped, own in member.wrapped.in_trainers.items():
            self._trainer_side_attachments.append(
                trainer_side := TrainerSideAttachment(wrapped, own, member.position)
            )
            self._cleanup.callback(trainer_side.release)
        self._warn_of_unsharded_state()

    def _warn_of_unsharded_state(self) -> None:
        if self.rank != 0:
            return
        reasons = ((each.class_name, each.why_no_rule) for each in self._member.wrapped.in_trainers)
        for name, reason in dict.fromkeys(reasons):
            logger.warning(
                "%s runs in every trainer, and its state is not sharded, because %s", name, reason
            )

    def _check_trainer_side_optimizers(self) -> None:
        for wrapped, state in self._member.wrapped.in_trainers.items():
            if not self._owns_weights:
                raise Unsupported(
                    f"the outer optimizer must run on the shards, and {wrapped.why_no_rule}; use "
                    "one of torch.optim's, such as SGD with nesterov=True"
                )
            for part in state.parts:
                refuse_unsupported_optimizer(part, self.world_size)

    def _adopt_assignments(self) -> None:
        for attachment in self._attachments:
            attachment.adopt_assignments()
        for trainer_side in self._trainer_side_attachments:
            trainer_side.adopt_assignments()

    def __getattr__(self, name: str) -> Any:
        """Return what an optimizer that runs in the trainers has, such as a `train` method.

        If several have a method of that name, the result calls each.
        """
        found = []
        for each in vars(self).get("_trainer_side_attachments", ()):
            if not name.startswith("_") and hasattr(each.wrapped.optimizer, name):
                found.append(getattr(each.wrapped.optimizer, name))
        if len(found) == 1:
            return found[0]
        if found and all(map(callable, found)):
            return lambda *arguments, **keywords: [each(*arguments, **keywords) for each in found]
        if found:
            raise AttributeError(f"several optimizers have {name!r}; ask the one that is meant")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    # `param_groups` and `state` are properties because scripts assign to both, and the job must see
    # the new values.

    @property
    def param_groups(self) -> Groups:
        """The wrapped optimizers' parameter groups, in order."""
        return self._member.wrapped.groups

    @param_groups.setter
    def param_groups(self, groups: Groups) -> None:
        if list(map(id, groups)) != list(map(id, self.param_groups)):
            self.param_groups[:] = groups

    @property
    def state(self) -> Any:
        """The job's state, fetched when it is read. The next step writes back any change."""
        self._adopt_assignments()
        if (lone := self._member.wrapped.lone) is None:
            return self._joined_state
        return self._member.states[lone] if lone.rule else self._optimizers[0].state

    @state.setter
    def state(self, entries: Mapping[Any, Any]) -> None:
        if self._member.wrapped.lone and self._trainer_side_attachments:
            self._optimizers[0].state = entries  # type: ignore[assignment]
        else:
            self.state.replace(entries)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer. With several, call the method of one instead."""
        if not self._member.wrapped.lone:
            raise Invalid(AMBIGUOUS_GROUPS)
        self._adopt_assignments()
        self._optimizers[0].add_param_group(param_group)

    @property
    def rank(self) -> int:
        """This trainer's number, whether it was given or found in the environment."""
        return self._trainer.rank

    @property
    def world_size(self) -> int:
        """The number of trainers, whether it was given or found in the environment."""
        return self._trainer.world_size

    @property
    def step_count(self) -> int:
        """The job's steps so far, applied or skipped, those before a resume included."""
        self._member.position.note_read()
        return self._trainer.step_count

    @property
    def last_step(self) -> LastStep:
        """Whether the last step was `applied`, and the `ranks` whose gradients went into it."""
        return self._member.last_step

    @property
    def progress(self) -> Progress | None:
        """The progress that this trainer last set, or that the job had when it (re)joined."""
        self._member.position.note_read()
        return self._trainer.progress

    @overload
    def step(
        self, closure: None = None, *, weight: Weight | None = None, **keywords: Any
    ) -> None: ...

    @overload
    def step(
        self, closure: Callable[[], Loss], *, weight: Weight | None = None, **keywords: Any
    ) -> Loss: ...

    def step(
        self,
        closure: Callable[[], Loss] | None = None,
        *,
        weight: Weight | None = None,
        **keywords: Any,
    ) -> Loss | None:
        """Make one step on the mean of all ranks' gradients, and bring the new weights back.

        If any gradient is not finite, every rank skips the step: see `last_step`. So they do under
        a torch.amp.GradScaler, if any rank's overflows. Edits of the weights or of `state` since
        the last step are compared among the ranks, and the job takes them first.

        Args:
            closure: Called first, to compute the gradients. What it returns is returned. A lone
                optimizer that runs in the trainers is handed it, to call when it chooses.
            weight: This trainer's share of the mean, such as the count of tokens that its loss is
                the mean over. It is 0, or from 2**-40 to 2**40. With 0, this trainer's gradient
                counts for nothing, even if it is not finite. Every rank gives one, or none does.
                Default: the weight that this step's clip or reduce was given, if any.
            **keywords: For the `step` of the optimizers that run in the trainers.
        """
        if keywords and not self._trainer_side_attachments:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(keywords))!r}")
        self._set_weight(weight)
        if self._trainer_side_attachments and self._member.wrapped.lone:
            return self._step(closure, keywords)  # type: ignore[no-any-return]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Hooks that this object shares with the wrapped optimizer are run by torch.
        hooked = () if self._member.wrapped.shares_hooks else self._attachments
        for attachment in hooked:
            attachment.run_step_hooks("pre")
        self._step(None, keywords)
        for attachment in hooked:
            attachment.run_step_hooks("post")
        return loss

    # A scheduler then sees the steps without wrapping this method, so a script may move one here
    # from the wrapped optimizer.
    _torch.notes_its_steps(step)

    @uncompiled
    def _step(
        self, closure: Callable[[], Any] | None = None, keywords: Mapping[str, Any] | None = None
    ) -> Any:
        loss = None
        with read_scaling(self) as scaling, self._member.working_on_step():
            self._adopt_assignments()
            if self._trainer_side_attachments:
                loss = TrainerSideStep(
                    self._member, self._trainer_side_attachments, keywords or {}
                ).make(scaling, closure)
            else:
                _means.complete_mean(self._member)
                self._member.step(scaling)
        self._note_stepped()
        return loss

    @uncompiled
    def _set_weight(self, weight: Weight | None) -> None:
        """Give the coming step its `weight`, for an owner whose calls cannot pass it on."""
        self._member.weight.give(weight)

    @uncompiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, weight: Weight | None = None
    ) -> Tensor:
        """Have the coming step scale the mean gradient down to `max_norm`, if it is longer.

        Every rank must call it, after its last edit of the gradients, a GradScaler's `unscale_`
        included. `.grad` is left as it is, unless an optimizer runs in the trainers: it then gets
        the clipped mean. To go without the step, call `zero_grad`.

        Args:
            max_norm: The longest that the mean gradient may be.
            norm_type: 1, 2 or infinity. Any other takes a `reduce_gradients`, and scales `.grad`.
            weight: As for `step`. It holds for the rest of the step.

        Returns:
            The norm of the mean gradient before this clip, the same on every rank, on the
            model's device.
        """
        max_norm, norm_type = read_limit(max_norm, norm_type)
        member = self._member
        with member.working_on_step(weight):
            member.follow_groups()
            if _interception.can_measure(member, member.model.trained, norm_type):
                norm = torch.tensor(_means.clip(member, None, max_norm, norm_type), device="cpu")
                return norm.float().to(member.model.device, non_blocking=True)
            with member.calling():
                member.gradients.check_edits()
                member.gradients.withdraw()
            _means.take_mean(member)
        parameters = [binding.tensor for binding in member.model.trained]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    @uncompiled
    def reduce_gradients(self, *, weight: Weight | None = None) -> None:
        """Put the mean of all ranks' gradients in `.grad`, as DDP's backward pass does.

        Every rank must call it. It is for code that reads or edits the gradients by hand, and it
        covers every parameter of the model that requires a gradient.

        Args:
            weight: As for `step`. It holds for the rest of the step.
        """
        with self._member.working_on_step(weight):
            if self.world_size > 1:
                _means.reduce(self._member, None, checks_edits=False)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, along with any clip that was asked for since the last step."""
        self._member.on_zero_grad(set_to_none)
        for attachment in self._attachments:
            attachment.zero_grad(set_to_none)
        for trainer_side in self._trainer_side_attachments:
            trainer_side.zero_grad(set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Mark passes whose gradients and buffers are meant to be a rank's own, as under DDP."""
        return self._member.early.accumulating()

    def sit_out(self, each_step: Callable[[], object] | None = None) -> None:
        """Keep up with the others' steps, and return once every trainer has called this.

        For uneven inputs: every rank calls it after its last batch. Each step meanwhile takes the
        mean over the trainers that are still working. It never raises Rejoined. It ends a pass over
        an ElasticSampler, whose batches that are in no step go to the other trainers.

        Args:
            each_step: Called once for each step that `step_count` gains, as a scheduler's `step`
                needs. Steps that are made again after a rollback do not count twice.
        """
        check_each_step(each_step)
        self._member.batches.stop()
        self._note_stepped()
        self._member.weight.forget()
        for others_work in follow_rounds(self._member, each_step):
            if not others_work:
                return

    def _check_may_sit_out(self) -> None:
        """A subclass raises here if its loop cannot follow a sampler that has ranks sit out."""

    def _note_stepped(self) -> None:
        """Keep a scheduler from warning, even on a rank that has only sat steps out."""
        _torch.note_stepped(self, *self._optimizers)

    @uncompiled
    def push_weights(self) -> None:
        """Make the lowest rank's weights the job's and every rank's, and keep the moments.

        Every rank must call it. An edit that all ranks make alike needs no call. It also writes
        back any change of `state`, which would otherwise wait for the next step.
        """
        self._adopt_assignments()
        with self._member.calling():
            self._member.sync.push_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state in torch.optim's format, on the CPU. No other rank takes part."""
        self._member.finish_step()
        run_hooks(self, "state_dict", "pre")
        for attachment in self._attachments:
            attachment.run_hooks("state_dict", "pre")
        self._adopt_assignments()
        joined = _save_and_load.save(
            self._member, self._attachments, self._trainer_side_attachments
        )
        state_dict: dict[str, Any] = run_hooks(self, "state_dict", "post", joined)
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Make the lowest rank's `state_dict` the job's, along with its model's weights.

        Every rank must call it, before or after it loads the model. In a trainer that has just
        joined others that are stepping, it warns and changes nothing.

        Args:
            state_dict: What `state_dict` returned, or a list with each wrapped optimizer's own.
        """
        self._adopt_assignments()
        _save_and_load.load(self, self._member, self._attachments, state_dict)
        self._member.position.note_read()

    def consolidate_state_dict(self, to: int = 0, *, recipient_rank: int = 0) -> None:
        """Do nothing. Scripts for ZeroRedundancyOptimizer and OSS call it before `state_dict`."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle and copy as the wrapped optimizer would, had it made the steps itself.

        Several give a list of such optimizers.
        """
        self._adopt_assignments()
        reduced = {each.wrapped: each.reduce() for each in self._attachments}
        reduced |= {each.wrapped: each.reduce() for each in self._trainer_side_attachments}
        copies = [reduced[each] for each in self._member.wrapped]
        return copies[0] if len(copies) == 1 else (list, ([_Reduced(each) for each in copies],))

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

        One rank is enough. If several call it, the job keeps the lowest rank's.

        Args:
            batches: The number of batches processed. Default: `step_count`.
            metrics: Up to 64 numbers, by name. Retention orders checkpoints by the first.
            smaller_is_better: Whether a smaller value of the first metric is the better one.
            extra: Up to 1 MiB of your own, such as a scheduler's state. Stepwell never reads it.
            experiment: Retention compares only the checkpoints of one experiment. Default: as last
                set, or "default".
            trial: One run within the experiment. Default: as last set, or the job's name.
        """
        self._member.finish_step()
        last = self._trainer.progress
        progress = pack_progress(
            batches=self._trainer.step_count if batches is None else batches,
            metrics=metrics,
            smaller_is_better=smaller_is_better,
            extra=extra,
            experiment=last.experiment if last and experiment is None else experiment,
            trial=last.trial if last and trial is None else trial,
        )
        self._trainer.set_progress(progress)

    def save_checkpoint(self, **progress: Any) -> int:
        """Have the shards save this step, and return the checkpoint's id once it is durable.

        One rank is enough. The checkpoint has that rank's edits of the trained parameters. The
        other tensors follow the lowest rank: as they are now if that is the caller, or else as they
        were at the last step. The keywords are those of `set_progress`. With none, whatever was set
        since the last step stands.
        """
        self._adopt_assignments()
        # The edits may be weights that are only swapped in, so a save that is sure to be refused
        # must not store them.
        self._member.finish_step()
        if progress:
            self.set_progress(**progress)
        if self._trainer.describe_storage().exists:
            with self._member.deferring_rejoined(), self._member.calling():
                self._member.sync.store_edits()
        # A store of `state` is a load, which drops the progress.
        last = self._trainer.progress
        if progress or last is None or last.step_count != self._trainer.step_count:
            self.set_progress(**progress)
        return self._trainer.save_checkpoint()

    def close(self) -> None:
        """Leave the job, whose state stays on the shards. Collection and exit do this too.

        Only this call gives the job an edit of the trained weights since the last step. It first
        makes sure that a checkpoint keeps the unedited weights, and a warning names that one. If
        none can, as on a cluster with no storage, the edit is left out with a warning. So it is by
        collection, exit and a call during an exception. `push_weights` stores an edit in any case.

        Raises:
            DataLoss: A private shard could not save the job, or the script made no step on the
                last batches of a sampler's pass. At collection or exit, that makes the process
                exit with 1.
        """
        self._member.last_edits.is_close_requested = True
        self._cleanup.close()


class _Reduced:
    """Pickles and copies as the object that a result of `__reduce__` describes."""

    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
