"""One trainer's membership of a job: the order in which each call uses the other modules.

ShardedOptimizer is the public face, and passes each clip, reduce, step, save or close on to its
Member. A Member holds no reference to the torch module or to the optimizers, so that they can be
garbage collected, which then closes the Member.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from stepwell import _library, _torch
from stepwell._buffers import Buffers, ForwardWatch
from stepwell._carried_state import CarriedState, Snapshot
from stepwell._comparison import NewcomerDeclined, Ranks, Topic
from stepwell._device import refuse_capture, uncompiled
from stepwell._early_push import EarlyPush
from stepwell._edits import Edits
from stepwell._errors import Error, Invalid, Rejoined, Timeout
from stepwell._forward_barrier import ForwardBarrier
from stepwell._gradients import Gradients
from stepwell._hyperparameters import Hyperparameters
from stepwell._last_edits import LastEdits
from stepwell._live_state import LiveStates
from stepwell._local_state import LocalState
from stepwell._model import Model
from stepwell._names import TensorNames
from stepwell._scaling import Scaling, unscale
from stepwell._state import State, fetch_weights
from stepwell._state_transfer import StateTransfer
from stepwell._tensor_binding import TensorBinding
from stepwell._trainer import BorrowedBuffers, LastStep, Trainer, logger
from stepwell._wrapped import WrappedOptimizers

# The members of this process whose gradients are averaged with other ranks'. torch's clips must act
# on the mean of these members' gradients.
averaging_members: "weakref.WeakSet[Member]" = weakref.WeakSet()
_serials = itertools.count()

_WAITS_IN_CLIP = (
    "This rank was in a clip or a norm of the gradients, which waits until every rank has pushed; "
    "if the others are in a call of torch.distributed, take the norm on every rank"
)
_WAITS_IN_FORWARD = (
    "This rank was beginning a training pass, which waits for the other ranks' buffers; run a pass "
    "that one rank makes alone under torch.no_grad() or model.eval()"
)


class Member:
    """Owns the trainer and the helpers that follow the script, and calls them in order."""

    def __init__(
        self,
        module: nn.Module,
        names: TensorNames,
        wrapped: WrappedOptimizers,
        options: _library.Options,
        *,
        device: torch.device,
        weight_dtype: torch.dtype | None,
        overlaps_forward: bool,
        owns_weights: bool,
    ) -> None:
        """Open a trainer and declare the model's tensors to it. `join` then enters the job.

        `owns_weights` is false under local SGD, where the script changes the trained weights
        between the job's steps. Those changes are then not edits, and a step overwrites them.
        """
        self.serial = next(_serials)
        """Orders a process's members, so that every rank calls on its jobs in the same order."""
        self.wrapped = wrapped
        self._overlaps_forward = overlaps_forward
        self._owns_weights = owns_weights
        self._deferred: Rejoined | None = None
        self._forward_watch: ForwardWatch | None = None
        self.overflow_flags: list[torch.Tensor] = []
        """A GradScaler's overflow flags for the gradients that it has checked in this step."""
        self.trainer = trainer = Trainer(options)
        self.model = model = Model(names, device, wrapped, trainer, shares=owns_weights)
        self.ranks = ranks = Ranks(trainer, lambda: model.lend(self.buffers.lent))
        self.carried = CarriedState(list(wrapped.in_trainers.values()), model, trainer)
        self._lacks_carried_state = False
        # The ranks of the mean that this trainer last stepped on, by the job's epoch and step.
        self._mean_ranks: dict[tuple[int, int], tuple[int, ...]] = {}
        self._edits = Edits(model, trainer, ranks, self.carried, weight_dtype)
        self.buffers = Buffers(names, model, trainer, ranks, self._edits)
        self.last_edits = LastEdits(
            model, trainer, ranks, self._edits, self.buffers, owns_weights=owns_weights
        )
        self.gradients = Gradients(model, ranks, self._discard, lambda: self.early.is_accumulating)
        self.early = EarlyPush(model, trainer, self._prepare_early_push)
        self._barrier = ForwardBarrier(module, model, self._wait_for)
        self._hyperparameters = Hyperparameters(wrapped, trainer)
        self.transfer = StateTransfer(wrapped, model, trainer, weight_dtype)
        self.states = LiveStates(wrapped, self.transfer, model, trainer, ranks, self.finish_step)

    # ---- Joining and leaving

    def join(self) -> None:
        """Enter the job, and give the model the job's weights."""
        self._hyperparameters.update()
        with self._replacing_all() as borrowed:
            self.trainer.join(borrowed)
        self.model.shared.move_to_new_region(self.model.stepped_on_shards)

    def set_averaged(self, is_averaged: bool) -> None:
        """Set whether the gradients of backward passes are to be averaged with other ranks'."""
        self.gradients.is_averaged = is_averaged and self.trainer.world_size > 1
        if self.gradients.is_averaged:
            averaging_members.add(self)
            self.gradients.hook()
        else:
            averaging_members.discard(self)
            self.gradients.unhook()

    def watch_forward(self, module: nn.Module) -> None:
        """Synchronize the buffers among the ranks before each forward pass of `module`."""
        if self.trainer.world_size > 1 and self.buffers.exist:
            self._forward_watch = ForwardWatch(module, self._on_forward)

    def close(self) -> None:
        """Give the job the last edits and leave it. Raises only an interrupt or DataLoss."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._release_model)
            cleanup.callback(self.trainer.close)
            if not self.trainer.is_member:
                return
            with _warning_on_error("the model may lack some of the last step's weights"):
                self.finish_step()
            if not self.trainer.is_member:
                return
            with _warning_on_error("the job may lack the last edits of the model"):
                if self.last_edits.store():
                    self._check_state_can_be_stored()
                    self._write_back_state()
                    self._edits.store_carried_state()

    def _release_model(self) -> None:
        """Remove every hook from the model."""
        self.set_averaged(False)
        self.early.release()
        self._barrier.disarm()
        watch, self._forward_watch = self._forward_watch, None
        if watch is not None:
            watch.release()

    # ---- Calls on the job, which may raise Rejoined

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Enclose one use of the job.

        This first finishes a step that overlaps forward, and raises any Rejoined that was deferred.
        If the body raises Rejoined, the model gets the job's weights before the caller sees it.
        """
        refuse_capture(self.model.device)
        self.finish_step()
        if self._deferred is not None:
            deferred, self._deferred = self._deferred, None
            self.gradients.forget_history()
            raise deferred
        with self._catching_up():
            self.follow_groups()
            if self._lacks_carried_state:
                self.take_carried_state()
            yield

    def follow_groups(self) -> None:
        """Take in any change that the script has made to the parameter groups."""
        self.finish_step()
        if not self.model.has_current_groups:
            self.model.follow_groups()
            self._hyperparameters.update_rules()
        self.gradients.hook()

    @contextlib.contextmanager
    def _catching_up(self) -> Iterator[None]:
        """If the body raises Rejoined, drop the step under way and take the job's state."""
        try:
            yield
        except Rejoined:
            self.gradients.forget()
            self.early.has_pushed = False
            self.buffers.forget_step()
            self.transfer.forget_load()
            self._edits.catch_up()
            self.states.refresh()
            self.take_carried_state()
            raise

    @contextlib.contextmanager
    def deferring_rejoined(self) -> Iterator[None]:
        """Catch Rejoined, and keep it for the next `calling` to raise.

        This is for code that runs inside torch's functions, because a script expects Rejoined only
        from the optimizer's own methods.
        """
        try:
            yield
        except Rejoined as error:
            self._deferred = error

    def _discard(self) -> None:
        """Take back from the shards any gradients that were pushed ahead of the step."""
        self.early.has_pushed = False
        if self.trainer.is_member:
            self.trainer.discard()

    def _discard_if_sent(self) -> None:
        if self.gradients.are_sent or self.early.has_pushed:
            self._discard()

    def discard_gradients(self) -> None:
        self._discard_if_sent()
        self.gradients.forget_clips()

    def on_zero_grad(self, set_to_none: bool) -> None:
        self._discard_if_sent()
        self.gradients.on_zero_grad(set_to_none)

    # ---- Forward and backward

    @uncompiled
    def _on_forward(self, module: nn.Module) -> None:
        self.begin_forward(is_in_training_mode=module.training)

    def begin_forward(self, *, is_in_training_mode: bool) -> None:
        """Give this rank the lowest rank's buffers before a forward pass, as DDP does."""
        if self.trainer.is_member and self.trainer.world_size > 1:
            with self.deferring_rejoined(), self.calling(), _explaining_timeout(_WAITS_IN_FORWARD):
                self.buffers.begin_forward(
                    is_in_training_mode=is_in_training_mode, accumulates=self.early.is_accumulating
                )

    def _prepare_early_push(self) -> dict[TensorBinding, torch.Tensor]:
        """Prepare for a step's first early push, and return the buffers that go with it."""
        self.finish_step()
        # This runs inside backward. The step meets the same error, and raises it.
        with contextlib.suppress(Error):
            if self.model.has_current_groups:
                self._hyperparameters.update()
            self.buffers.prepare_step()
        return self.buffers.lent

    # ---- Clips and means

    def _lend_gradients(
        self, selected: Iterable[TensorBinding] | None = None, *, overflowed: bool = False
    ) -> BorrowedBuffers:
        """Return the memory for a call that pushes the gradients.

        Before a step's first push, this also brings the job's untrained tensors up to date.
        """
        gradients = self.gradients.dense(self.model.stepped_on_shards)
        if not self.gradients.are_sent:
            self.buffers.sync_outside_job()
            self._edits.store_frozen()
            self.buffers.prepare_step()
        overflowed = overflowed or self.gradients.drops.skips_step
        return self.model.lend(
            self.buffers.lent, gradients=gradients, selected=selected, overflowed=overflowed
        )

    def clip(
        self, bindings: Collection[TensorBinding] | None, max_norm: float, norm_type: float
    ) -> float:
        """Clip the mean gradient of `bindings` on the shards, and return its norm.

        None stands for the optimizer's own clip, which covers every trained parameter and leaves
        `.grad` unscaled.
        """
        with self.calling(), _explaining_timeout(_WAITS_IN_CLIP):
            if max_norm == math.inf and self.gradients.are_used:
                self._check_norm_after_step()
            self.gradients.check_edits()
            norm = self.trainer.clip(self._lend_gradients(bindings), max_norm, norm_type)
        self.gradients.note_clip(
            bindings, 1.0 if max_norm == math.inf else clip_factor(max_norm, norm)
        )
        return norm

    def _check_norm_after_step(self) -> None:
        """Fail if another rank has gone on, since the norm would be of its next gradient."""
        answer = self.ranks.compare(Topic.USED_GRADIENTS, b"")
        if answer.counts and answer.silent_rank is not None:
            self.ranks.fail(
                f"rank {self.ranks.own} asked for the norm of the gradients after their step, when "
                f"rank {answer.silent_rank} had gone on; ask before the step, or on every rank"
            )

    def scale(self, bindings: Collection[TensorBinding], factor: float) -> None:
        """Have the shards multiply the mean gradient of `bindings` by a known factor."""
        with self.calling():
            self.gradients.check_edits()
            self.trainer.scale_gradients(self._lend_gradients(bindings), factor)
        self.gradients.note_clip(bindings, factor)

    def reduce(
        self,
        bindings: Collection[TensorBinding] | None,
        *,
        checks_edits: bool,
        overflowed: bool = False,
    ) -> Collection[TensorBinding]:
        """Put the mean gradient in `.grad`, and return the parameters that got one.

        If `bindings` is None, this covers every parameter that may have a gradient on any rank.
        """
        with self.calling():
            model = self.model
            if checks_edits:
                self.gradients.check_edits()
            self.gradients.withdraw()
            if bindings is None:
                others = (binding for binding in model.untrained if binding.tensor.requires_grad)
                bindings = [*model.trained, *(binding for binding in others if binding.can_train)]
            # A script may list only the parameters that have a gradient on its rank.
            unused = (binding for binding in model.trained if binding.tensor.grad is None)
            outputs = {binding: torch.empty_like(binding.dense) for binding in (*bindings, *unused)}
            overflowed = overflowed or self.gradients.drops.skips_step
            borrowed = model.lend(gradients=self.gradients.dense(bindings), overflowed=overflowed)
            means = model.addresses(outputs)
            self.early.has_pushed = False
            is_finite = self.trainer.reduce(
                borrowed._replace(owners=(borrowed.owners, outputs)), means
            )
        received = {binding: mean for binding, mean in outputs.items() if means[binding.index]}
        self.gradients.accept_means(bindings, received, is_finite=is_finite)
        return received

    def take_mean(self, *, overflowed: bool = False) -> bool:
        """Reduce the gradients that are still this rank's own. Return False if there are none."""
        own = [binding for binding in self.model.trained if not self.gradients.is_mean(binding)]
        if not (own and self.ranks.are_several):
            return False
        self.reduce(own, checks_edits=False, overflowed=overflowed)
        return True

    # ---- Steps

    def step(self, scaling: Scaling | None) -> None:
        """Give the job any edits, push the gradients, and take the new weights."""
        with self.calling():
            self.prepare_step(scaling)
            borrowed = self._lend_gradients(overflowed=bool(scaling and scaling.found_inf))
            overlaps = self._overlaps_forward and self._is_written_in_place()
            if overlaps:
                self.trainer.begin_step(borrowed)
            else:
                self.trainer.step(borrowed)
        self._note_decision()
        # Unscaling changes the gradients after backward, so under a scaler every early push would
        # have to be made again.
        if self._owns_weights and scaling is None:
            self.early.end_step()
        if overlaps:
            self._barrier.arm()
        else:
            self._end_step()

    def prepare_step(self, scaling: Scaling | None) -> None:
        """Give the job any edits, and unscale the gradients. Call within `calling`."""
        self._hyperparameters.update()
        if scaling and scaling.scale is not None and self.gradients.shard_only_factor != 1:
            self.discard_gradients()
            raise Invalid(
                "the gradients were clipped while still scaled, so that clip has been taken "
                "back; call scaler.unscale_(optimizer) before clip_grad_norm_"
            )
        self.gradients.check_edits()
        if self._owns_weights:
            self._take_edits()
        else:
            self.model.bind_trained()
        self._write_back_state()
        # Unscaling comes after all that can refuse the step, because the scaler takes the
        # gradients of a refused step to be still scaled.
        if scaling and scaling.scale is not None:
            self.unscale(scaling.scale)

    def _note_decision(self) -> None:
        self.gradients.end_step()
        self.early.has_pushed = False
        self.share_overflow(not self.trainer.last_step.applied)
        self.model.accept(self.model.trained)

    def unscale(self, scale: torch.Tensor) -> None:
        """Divide the gradients by a GradScaler's scale. The caller has checked any edits."""
        self.gradients.withdraw()
        self.gradients.dense(self.model.trained)  # for its refusals
        if self.early.has_pushed:
            self._discard()
        with _torch.ignoring_subclasses():
            gradients = (binding.tensor.grad for binding in self.model.trained if binding.elements)
            unscale([gradient for gradient in gradients if gradient is not None], scale)

    def share_overflow(self, is_skipped: bool) -> None:
        """Have this rank's scaler back off when any rank's does, as under DDP."""
        flags, self.overflow_flags = self.overflow_flags, []
        if is_skipped:
            for flag in flags:
                flag.fill_(1.0)

    def _is_written_in_place(self) -> bool:
        """Whether the library writes straight into every tensor, with no staged copy."""
        staged = any(binding.staged for binding in self.model.trained)
        return not staged and self.buffers.are_written_in_place()

    def _end_step(self) -> None:
        """Update the helpers once all of a step's weights have arrived."""
        self.buffers.end_step()
        if self._owns_weights:
            self._edits.end_step()
        self.states.refresh()

    @uncompiled
    def _wait_for(self, tensors: int) -> None:
        """Wait until the first `tensors` tensors of a step that overlaps forward have arrived."""
        try:
            with self._catching_up():
                self.trainer.wait_for(tensors)
        except BaseException:
            # The step cannot go on. The barrier must not keep the script from saving the model.
            self._barrier.disarm()
            raise
        if tensors == self.model.tensor_count:
            self._barrier.disarm()
            self._end_step()

    def finish_step(self) -> None:
        """Wait for the rest of the weights, if the last step has returned before they arrived."""
        if self._barrier.is_armed:
            self._wait_for(self.model.tensor_count)

    # ---- Optimizers that run in the trainers

    @property
    def last_step(self) -> LastStep:
        """A rank that is lost between the reduce and the commit has its gradient in the step."""
        trainer = self.trainer
        ranks = self._mean_ranks.get((trainer.epoch, trainer.step_count))
        return trainer.last_step._replace(ranks=ranks) if ranks else trainer.last_step

    def commit(self, snapshot: Snapshot | None, *, overflowed: bool, sends_state: bool) -> None:
        """Make the job's step, with the weights and the state that those optimizers have left."""
        with self.calling():
            self.model.bind_trained()
            borrowed = self._lend_gradients(overflowed=overflowed)
            if sends_state:
                with self.carried.sending(borrowed, snapshot) as with_state:
                    self.trainer.step(with_state)
            else:
                self.trainer.step(borrowed)
                self.carried.note_unsent_step()
        trainer = self.trainer
        self._mean_ranks = {(trainer.epoch, trainer.step_count): trainer.find_reduced_ranks()}
        self._note_decision()
        self._end_step()

    def undo_local_step(self, weights: Mapping[TensorBinding, torch.Tensor]) -> None:
        """Put back these weights from before a step that was not applied, and the state too."""
        if not self.trainer.is_member:
            for binding, values in weights.items():
                binding.write(values)
            self.carried.drop()
            return
        self._edits.overwrite(weights.items())
        if self.carried.is_in_job:
            with self._catching_up():
                self.take_carried_state()

    def take_carried_state(
        self, modes: Iterable[bool | None] | None = None, *, with_weights: bool = False
    ) -> None:
        """Give those optimizers the job's state, and `with_weights` unless the model has those.

        Each schedule-free optimizer is then put back in the mode that the script had chosen, or
        else in that of `modes`, where None stands for the job's.
        """
        states = self.carried.states
        if not states:
            return
        modes = [state.mode for state in states] if modes is None else modes
        # If the fetch fails and the trainer stays usable, its next call must try again.
        self._lacks_carried_state = True
        # An earlier change of mode may have edited weights that no round has written since.
        if with_weights or any(state.mode is not None for state in states):
            self._fetch_local_weights()
        with self.carried.fetching() as fetched:
            if fetched.is_stored_alone:
                self._fetch_local_weights()
            self.carried.restore(fetched)
        self._lacks_carried_state = False
        for state, mode in zip(states, modes, strict=True):
            if mode is not None and mode != state.mode:
                state.set_mode(mode)

    def _fetch_local_weights(self) -> None:
        self._edits.overwrite(fetch_weights(self.trainer, self.model.stepped_locally))

    def _take_lowest_ranks_state(self) -> None:
        """Follow a call that gave the job the lowest rank's weights and state, unless declined."""
        if self.trainer.declined:
            self.take_carried_state()
        elif self.ranks.are_several:
            self.take_carried_state(modes=[None] * len(self.carried.states))

    # ---- Edits

    def _take_edits(self) -> None:
        """Compare the ranks' edits of the trained weights, and give the job those they share."""
        try:
            edited = self._edits.agree()
            if self.carried.agree_on_edits(self.ranks):
                edited += self.model.stepped_locally
        except NewcomerDeclined:
            self._rejoin_without_edits()
        if edited and self.transfer.has_loaded_masters:
            self._push_all()
        elif edited:
            self._edits.assign(edited)
            if self.trainer.declined:
                self.take_carried_state()
        self.transfer.forget_load()

    def _rejoin_without_edits(self) -> NoReturn:
        """Take the job's weights in place of this newcomer's edits, and raise Rejoined.

        The newcomer sits out one step, so that its next step begins where the other trainers' does.
        """
        logger.warning(
            "rank %d has joined while others train the job, so its own weights are not loaded",
            self.trainer.rank,
        )
        self.gradients.withdraw()
        before = self.trainer.step_count
        while self.trainer.step_count == before and self._follow_round():
            pass
        raise Rejoined(
            f"rank {self.trainer.rank} has just joined, and its edits of the weights are not the "
            "other trainers', so this call was not made; go on from the job's step"
        )

    def check_drift(self, bindings: Iterable[TensorBinding]) -> None:
        """Check that the ranks still agree on parameters that another optimizer has stepped."""
        if self._owns_weights and self.trainer.is_member and not self.early.is_accumulating:
            self.model.trained_elsewhere.update(bindings)
            with self.deferring_rejoined(), self.calling():
                self._take_edits()

    def _write_back_state(self) -> None:
        """Load the script's changes of `optimizer.state` into the job, if it has made any.

        The load gives the model the job's weights, so the job must already have any edits of them.
        """
        if (state := self.states.agree_on_changes()) is None:
            return
        self.gradients.withdraw()
        self._edits.bind_trained()
        self.transfer.load(self.model.lend(), state, [])
        self.model.accept(self.model.trained)
        self._edits.accept(self.model.trained)
        self.states.refresh()

    def _check_state_can_be_stored(self) -> None:
        """Refuse to store a change of `optimizer.state` from one rank of several.

        A rank that had yet to read the state would fetch the changed one, and change it again.
        """
        if self.trainer.world_size > 1 and self.states.is_changed:
            raise Invalid(
                "optimizer.state was changed since the last step, and the job takes that only from "
                "all ranks together; call push_weights() on every rank after the change"
            )

    def store_edits(self) -> None:
        """Give the job what this rank has changed since the last step, so that a save has it."""
        with self.calling():
            self._check_state_can_be_stored()
            self._edits.store_untrained()
            if self._owns_weights:
                self._edits.store_trained()
                self._edits.store_carried_state()
            self._write_back_state()

    # ---- Calls that write every tensor

    @contextlib.contextmanager
    def _replacing_all(self) -> Iterator[BorrowedBuffers]:
        """Yield the memory for a call that writes every tensor, and then take in what it wrote."""
        self._edits.bind_trained()
        untrained = self.model.bind_writable()
        yield self.model.lend(untrained)
        self.buffers.forget_step()
        self.model.accept([*self.model.trained, *(s for s in untrained if not s.is_buffer)])
        # Buffers keep their versions, as they do when BatchNorm updates them.
        for binding in untrained:
            if binding.is_buffer and binding.staged:
                binding.write(binding.dense)
        self._edits.accept([*self.model.trained, *untrained])

    def push_weights(self) -> None:
        with self.calling():
            self._push_all()
            self._write_back_state()

    def _push_all(self) -> None:
        """Make the lowest rank's weights the job's, with the masters of a load just before."""
        self.gradients.withdraw()
        if self.transfer.has_loaded_masters:
            self._load(self.transfer.loaded_state())
        else:
            self.early.has_pushed = False
            with self._replacing_all() as borrowed, self.carried.sending(borrowed) as with_state:
                self.trainer.push_weights(with_state)
        self._take_lowest_ranks_state()

    def load(self, state: State, local: Mapping[LocalState, dict[str, Any]] | None = None) -> bool:
        """Make `state` and the model's weights the job's. Return False if the job declines them.

        `local` has state dicts for the optimizers that run in the trainers.
        """
        with self.calling():
            self.gradients.withdraw()
            with contextlib.ExitStack() as undo:
                for each, state_dict in (local or {}).items():
                    each.load(state_dict, undo)
                self._load(state)
                if is_taken := not self.trainer.declined:
                    undo.pop_all()
            self.states.refresh()
            self._take_lowest_ranks_state()
        return is_taken

    def _load(self, state: State) -> None:
        self.early.has_pushed = False
        foreign = self.model.find_foreign()
        changed = self._edits.find_unstored(self.model.untrained + self.model.buffers)
        with self._replacing_all() as lent, self.carried.sending(lent) as borrowed:
            bindings = [
                *self.model.trained,
                *(binding for binding in changed if binding not in foreign),
            ]
            self.transfer.load(borrowed, state, bindings)
        self.model.shared.move_to_new_region(self.model.stepped_on_shards)

    # ---- Sitting out

    def begin_sitting_out(self) -> None:
        """Drop this rank's gradients before it sits out.

        The ranks that sit out last also give the job any edits that followed their last step, so
        that the ranks which are already sitting out get them.
        """
        with self.calling():
            self.gradients.withdraw()
            self.gradients.forget_history()
            if self._owns_weights and self._edits.are_shared_on_sitting_out():
                self._take_edits()

    def follow_round(self) -> bool:
        """Sit out one round. Return False if there was none, because every rank is sitting out."""
        with self.calling():
            self.gradients.withdraw()
            return self._follow_round()

    def _follow_round(self) -> bool:
        self.early.has_pushed = False
        self.buffers.install()
        self._edits.bind_trained()
        untrained = self.model.bind_writable()
        if not self.trainer.sit_out(self.model.lend(untrained)):
            return False
        self.model.accept(
            [*self.model.trained, *(binding for binding in untrained if binding.staged)]
        )
        self._edits.accept(self.model.trained)
        self.states.refresh()
        self.take_carried_state()
        return True


def clip_factor(max_norm: float, norm: float) -> float:
    """Return the factor by which torch's clip_grad_norm_ multiplies the gradients."""
    factor = max_norm / (norm + 1e-6)
    return factor if math.isnan(factor) else min(1.0, factor)


@contextlib.contextmanager
def _explaining_timeout(explanation: str) -> Iterator[None]:
    """Add `explanation` to a Timeout from the body.

    This is for waits that DDP does not have, where a script written for DDP may have sent the other
    ranks to a barrier.
    """
    try:
        yield
    except Timeout as error:
        raise Timeout(f"{error}. {explanation}") from None


@contextlib.contextmanager
def _warning_on_error(consequence: str) -> Iterator[None]:
    """Turn an error from the body into a warning, and ignore Rejoined."""
    try:
        yield
    except Rejoined:
        pass
    except Error as error:
        logger.warning("%s: %s", consequence, error)
