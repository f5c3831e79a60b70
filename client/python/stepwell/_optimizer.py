"""ShardedOptimizer: the torch.optim.Optimizer whose steps are made on the shards."""

import contextlib
import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat, SupportsIndex, TypeVar, overload

import torch
from torch import Tensor

from stepwell import _interception, _torch
from stepwell._closing import close_with
from stepwell._device import find_device, refuse_capture, uncompiled
from stepwell._errors import Invalid, Rejoined
from stepwell._member import Member
from stepwell._model import Groups
from stepwell._names import TensorNames
from stepwell._options import check_each_step, make_options, read_limit
from stepwell._progress import Progress, pack_progress
from stepwell._refusals import refuse_unsupported_embeddings
from stepwell._rule import find_rule
from stepwell._scaling import read_scaling
from stepwell._step_guard import StepGuard
from stepwell._trainer import LastStep, logger

Loss = TypeVar("Loss")


class ShardedOptimizer(_torch.AlwaysStepped):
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
            Adadelta. The two share `param_groups` and `state`, so a scheduler may be bound to
            either. Any state that it has moves to the shards of a new job.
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
        ignore: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise Invalid(f"the model is a {type(model).__name__}; pass the torch.nn.Module first")
        names = TensorNames(model, ignore)
        device = find_device(names)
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
        self._wrapped = optimizer
        _torch.share_hooks(self, optimizer)
        self._member = Member(
            model,
            names,
            optimizer,
            options,
            device=device,
            weight_dtype=weight_dtype,
            overlaps_forward=overlap_forward,
            owns_weights=self._owns_weights,
        )
        self._trainer = self._member.trainer
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._member.close)
        close_with(self, self._cleanup.close)
        try:
            self._join(names)
            # A trainer of an elastic job must not wait here for ranks that are already training. It
            # gets these buffers with its first forward pass instead.
            if self.world_size > 1 and min_trainers is None:
                self._member.buffers.sync_outside_job()
        except BaseException:
            self.close()
            raise
        if self._watches_forward and not overlap_forward:
            self._member.watch_forward(model)

    def _join(self, names: TensorNames) -> None:
        """Join the job, move the wrapped optimizer's state there, and share `state` with it."""
        member, wrapped = self._member, self._wrapped
        if self._owns_weights:
            refuse_unsupported_embeddings(
                names, (binding.tensor for binding in member.model.trained)
            )
        if self.world_size > 1:
            _interception.install()
        # A new Adagrad has state, but none that the shards would not start from anyway.
        state = member.transfer.read_entries(wrapped.state)
        member.join()
        member.set_averaged(self._owns_weights)
        if state.steps and self.step_count == 0:
            member.load(state)
        elif state.steps:
            logger.warning(
                "the job goes on from its own state at step %d, not from the wrapped optimizer's; "
                "to replace it, call load_state_dict() on every rank",
                self.step_count,
            )
        member.state.adopt_own_values(wrapped.state)
        wrapped.state.clear()
        wrapped.state = member.state  # type: ignore[assignment]
        self._cleanup.callback(_unshare_state, weakref.ref(wrapped), member)
        self._cleanup.callback(StepGuard(wrapped).release)
        hook = wrapped.register_load_state_dict_post_hook(_LoadHook(wrapped, member))
        self._cleanup.callback(hook.remove)

    # `param_groups` and `state` are properties because scripts assign to both, and the job must see
    # the new values. Until there is a member, they are the plain attributes that Optimizer.__init__
    # fills.

    @property
    def param_groups(self) -> Groups:
        """The wrapped optimizer's parameter groups."""
        return self._member.groups if hasattr(self, "_member") else vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: Groups) -> None:
        if hasattr(self, "_member"):
            self._member.groups[:] = groups
        else:
            vars(self)["param_groups"] = groups

    @property
    def state(self) -> Any:
        """The job's state, fetched when it is read. The next step writes back any change."""
        if not hasattr(self, "_member"):
            return vars(self)["state"]
        _adopt_assignments(self._wrapped, self._member)
        return self._member.state

    @state.setter
    def state(self, entries: Mapping[Any, Any]) -> None:
        if hasattr(self, "_member"):
            self.state.replace(entries)
        else:
            vars(self)["state"] = entries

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
        return self._trainer.step_count

    @property
    def last_step(self) -> LastStep:
        """Whether the last step was `applied`, and the `ranks` whose gradients went into it."""
        return self._trainer.last_step

    @property
    def progress(self) -> Progress | None:
        """The progress that this trainer last set, or that the job had when it (re)joined."""
        return self._trainer.progress

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Make one step on the mean of all ranks' gradients, and bring the new weights back.

        If any gradient is not finite, every rank skips the step: see `last_step`. So they do under
        a torch.amp.GradScaler, if any rank's overflows. Edits of the weights or of `state` since
        the last step are compared among the ranks, and the job takes them first.

        Args:
            closure: Called first, to compute the gradients. What it returns is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    # A scheduler then sees the steps without wrapping this method, so a script may move one here
    # from the wrapped optimizer.
    _torch.notes_its_steps(step)

    @uncompiled
    def _step(self) -> None:
        with read_scaling(self) as scaling:
            _adopt_assignments(self._wrapped, self._member)
            self._member.step(scaling)
        _torch.note_stepped(self, self._wrapped)

    @uncompiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Have the coming step scale the mean gradient down to `max_norm`, if it is longer.

        Every rank must call it, after its last edit of the gradients, a GradScaler's `unscale_`
        included. `.grad` is left as it is. To go without the step, call `zero_grad`.

        Args:
            max_norm: The longest that the mean gradient may be.
            norm_type: 1, 2 or infinity. Any other takes a `reduce_gradients`, and scales `.grad`.

        Returns:
            The norm of the mean gradient before this clip, the same on every rank, on the
            model's device.
        """
        max_norm, norm_type = read_limit(max_norm, norm_type)
        member = self._member
        member.follow_groups()
        if _interception.can_measure(member.model.trained, norm_type):
            norm = torch.tensor(member.clip(None, max_norm, norm_type), device="cpu")
            return norm.float().to(member.model.device, non_blocking=True)
        member.reduce(member.model.trained, checks_edits=True)
        parameters = [binding.tensor for binding in member.model.trained]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    @uncompiled
    def reduce_gradients(self) -> None:
        """Put the mean of all ranks' gradients in `.grad`, as DDP's backward pass does.

        Every rank must call it. It is for code that reads or edits the gradients by hand, and it
        covers every parameter of the model that requires a gradient.
        """
        if self.world_size > 1:
            self._member.reduce(None, checks_edits=False)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, along with any clip that was asked for since the last step."""
        self._member.on_zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Mark passes whose gradients and buffers are meant to be a rank's own, as under DDP."""
        return self._member.early.accumulating()

    def sit_out(self, each_step: Callable[[], object] | None = None) -> None:
        """Keep up with the others' steps, and return once every trainer has called this.

        For uneven inputs: every rank calls it after its last batch. Each step meanwhile takes the
        mean over the trainers that are still working. It never raises Rejoined.

        Args:
            each_step: Called once for each step that `step_count` gains, as a scheduler's `step`
                needs. Steps that are made again after a rollback do not count twice.
        """
        check_each_step(each_step)
        # This rank may have had no batch at all, and its scheduler must not warn of that.
        _torch.note_stepped(self, self._wrapped)
        counted, following = self.step_count, True
        with contextlib.suppress(Rejoined):
            self._member.begin_sitting_out()
        while following:
            with contextlib.suppress(Rejoined):
                following = self._member.follow_round()
            while each_step and counted < self.step_count:
                counted += 1
                each_step()

    @uncompiled
    def push_weights(self) -> None:
        """Make the lowest rank's weights the job's and every rank's, and keep the moments.

        Every rank must call it. An edit that all ranks make alike needs no call. It also writes
        back any change of `state`, which would otherwise wait for the next step.
        """
        _adopt_assignments(self._wrapped, self._member)
        self._member.push_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state in torch.optim's format, on the CPU. No other rank takes part."""
        self._member.finish_step()
        for before in _torch.optimizer_hooks(self, "state_dict", "pre"):
            before(self)
        state_dict = self._member.transfer.save(self.state.overrides())
        for after in _torch.optimizer_hooks(self, "state_dict", "post"):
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
        for before in _torch.optimizer_hooks(self, "load_state_dict", "pre"):
            result = before(self, state_dict)
            state_dict = state_dict if result is None else result
        _adopt_assignments(self._wrapped, self._member)
        self._member.finish_step()
        state, options = self._member.transfer.read(state_dict)
        if not self._member.load(state):
            return
        self.state.adopt_own_values(_key_by_parameter(state_dict, self.param_groups))
        # The groups are updated in place, since schedulers and the wrapped optimizer hold these
        # dicts.
        for group, saved in zip(self.param_groups, options, strict=True):
            group.update(saved)
        # torch repairs loaded groups in __setstate__. For example, it keeps AdamW's decay
        # decoupled.
        self._wrapped.__setstate__({"state": {}})
        self._wrapped.state = self._member.state  # type: ignore[assignment]
        for after in _torch.optimizer_hooks(self, "load_state_dict", "post"):
            after(self)

    def consolidate_state_dict(self, to: int = 0, *, recipient_rank: int = 0) -> None:
        """Do nothing. Scripts for ZeroRedundancyOptimizer and OSS call it before `state_dict`."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle and copy as the wrapped optimizer would, had it made the steps itself."""
        entries: dict[Any, Any] = defaultdict(dict)
        for key, entry in self.state.items():
            entries[key] = copy.copy(entry)
            if not isinstance(key, Tensor):
                continue
            # torch steps only with moments of the parameter's own type.
            for name in self._member.transfer.rule.moments:
                if name in entry:
                    entries[key][name] = torch.empty_like(key).copy_(entry[name])
        state = {**self._wrapped.__getstate__(), "state": entries}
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

        One rank is enough. The checkpoint has that rank's edits of the trained parameters. The
        other tensors follow the lowest rank: as they are now if that is the caller, or else as they
        were at the last step. The keywords are those of `set_progress`. With none, whatever was set
        since the last step stands.
        """
        _adopt_assignments(self._wrapped, self._member)
        with self._member.deferring_rejoined():
            self._member.store_edits()
        if progress or self.progress is None or self.progress.step_count != self.step_count:
            self.set_progress(**progress)
        return self._trainer.save_checkpoint()

    def close(self) -> None:
        """Leave the job, whose state stays on the shards. Collection and exit do this too.

        Only this call gives the job an edit of the trained weights since the last step. It first
        makes sure that a checkpoint keeps the unedited weights, and a warning names that one. If
        none can, as on a cluster with no storage, the edit is left out with a warning. So it is by
        collection, exit and a call during an exception. `push_weights` stores an edit in any case.

        Raises:
            DataLoss: A private shard could not save the job. At collection or exit, that makes the
                process exit with 1.
        """
        self._member.last_edits.is_close_requested = True
        self._cleanup.close()


def _adopt_assignments(wrapped: torch.optim.Optimizer, member: Member) -> None:
    """Take in new `param_groups` or `state` that a script has given the wrapped optimizer."""
    if not member.trainer.is_open:
        return
    if wrapped.param_groups is not member.groups:
        member.groups[:] = wrapped.param_groups
        wrapped.param_groups = member.groups
    entries: Any = wrapped.state
    if entries is not member.state:
        member.state.replace(entries)
        wrapped.state = member.state  # type: ignore[assignment]


class _LoadHook:
    """Takes in a load of the wrapped optimizer at once, so that schedulers see the new groups."""

    def __init__(self, wrapped: torch.optim.Optimizer, member: Member) -> None:
        self._wrapped = weakref.ref(wrapped)
        self._member = member

    def __call__(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is self._wrapped():
            _adopt_assignments(optimizer, self._member)


def _unshare_state(find_wrapped: "weakref.ref[torch.optim.Optimizer]", member: Member) -> None:
    """Give the wrapped optimizer an empty `state` of its own again, when the job is left."""
    wrapped: Any = find_wrapped()
    if wrapped is not None and wrapped.state is member.state:
        wrapped.state = defaultdict(dict)


def _key_by_parameter(state_dict: Mapping[str, Any], groups: Groups) -> dict[Any, Any]:
    """Return the entries of a checked state dict, keyed as an optimizer's `state` is."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    parameter_of = dict(zip(keys, (p for group in groups for p in group["params"]), strict=True))
    return {parameter_of.get(key, key): entry for key, entry in state_dict["state"].items()}
