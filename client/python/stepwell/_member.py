"""One trainer's part in a job: the order in which a clip, a reduce or a step uses the other parts.

It holds neither the module nor the optimizers, so that they can be collected and it can then close.
"""

import contextlib
import itertools
import math
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import NoReturn

import torch
from torch import nn

from stepwell import _library, _torch
from stepwell._buffers import Buffers, ForwardWatch
from stepwell._comparison import Ranks, Topic
from stepwell._device import refuse_capture, uncompiled
from stepwell._early_push import EarlyPush
from stepwell._edits import Edits, Overruled
from stepwell._errors import Error, Invalid, Rejoined, Timeout
from stepwell._gradients import Gradients
from stepwell._live_state import LiveState
from stepwell._model import Groups, Model
from stepwell._names import Names
from stepwell._overlap import ForwardGate
from stepwell._rule import Hyperparameters, find_rule
from stepwell._scaling import Scaling, unscale
from stepwell._slot import Slot
from stepwell._state import State
from stepwell._trainer import Loan, Trainer, logger
from stepwell._transfer import Transfer

# The members whose gradients are averaged with other ranks', so that clips must be of the mean.
averaging: "weakref.WeakSet[Member]" = weakref.WeakSet()
_serials = itertools.count()

# From the lead's answer to a save on a cluster with no storage. Its code is that of a failed save.
_NO_STORAGE = "there is nowhere to keep checkpoints"

_WAITS_IN_CLIP = (
    "This rank was in a clip or a norm of the gradients, which waits until every rank has pushed; "
    "if the others are in a call of torch.distributed, take the norm on every rank"
)
_WAITS_IN_FORWARD = (
    "This rank was beginning a training pass, which waits for the other ranks' buffers; run a pass "
    "that one rank makes alone under torch.no_grad() or model.eval()"
)


class Member:
    def __init__(
        self,
        module: nn.Module,
        names: Names,
        optimizer: torch.optim.Optimizer,
        options: _library.Options,
        *,
        device: torch.device,
        weight_dtype: torch.dtype | None,
        overlaps_forward: bool,
        owns_weights: bool,
    ) -> None:
        """With `owns_weights` false, a step overwrites whatever was done to the trained weights."""
        self.serial = next(_serials)
        """Orders a process's members, so that every rank calls on its jobs in the same order."""
        self.groups: Groups = optimizer.param_groups
        self._overlaps_forward = overlaps_forward
        self._owns_weights = owns_weights
        self._deferred: Rejoined | None = None
        self._forward_watch: ForwardWatch | None = None
        self.overflow_flags: list[torch.Tensor] = []
        """A GradScaler's own, for the gradients that it has checked since the last step."""
        self.trainer = trainer = Trainer(options)
        self.job_outlives_trainers = trainer.has_lasting_state
        """Whether anyone could read or resume the job after its trainers have closed."""
        self.is_close_requested = False
        """Whether the script itself has called `close`, rather than exit or garbage collection."""
        self.model = model = Model(names, device, self.groups, trainer, shares=owns_weights)
        self.ranks = ranks = Ranks(trainer, lambda: model.lend(self.buffers.lent))
        self._edits = Edits(model, trainer, ranks, weight_dtype)
        self.buffers = Buffers(names, model, trainer, ranks, self._edits)
        self.gradients = Gradients(model, ranks, self._discard, lambda: self.early.is_accumulating)
        self.early = EarlyPush(model, trainer, self._prepare_offers)
        self._gate = ForwardGate(module, model, self._wait_for)
        self._hyperparameters = Hyperparameters(optimizer, trainer)
        self.transfer = Transfer(find_rule(optimizer), self.groups, model, trainer, weight_dtype)
        self.state = LiveState(self.transfer, model, trainer, ranks, self.finish_step)

    # ---- Joining and leaving

    def join(self) -> None:
        self._hyperparameters.update(self.groups)
        with self._replacing_all() as loan:
            self.trainer.join(loan)
        self.model.shared.move_to_new_region(self.model.trained)

    def set_averaged(self, is_averaged: bool) -> None:
        """Say whether backward passes make gradients for the job."""
        self.gradients.is_averaged = is_averaged and self.trainer.world_size > 1
        if self.gradients.is_averaged:
            averaging.add(self)
            self.gradients.hook()
        else:
            averaging.discard(self)
            self.gradients.unhook()

    def watch_forward(self, module: nn.Module) -> None:
        if self.trainer.world_size > 1 and self.buffers.exist:
            self._forward_watch = ForwardWatch(module, self._hear_forward)

    def close(self) -> None:
        """Give the job the last edits, and leave it. It raises only an interrupt or DataLoss."""
        with contextlib.ExitStack() as then:
            then.callback(self._release_model)
            then.callback(self.trainer.close)
            if self.trainer.is_member:
                self._wind_up()

    def _release_model(self) -> None:
        self.set_averaged(False)
        self.early.release()
        self._gate.open()
        watch, self._forward_watch = self._forward_watch, None
        if watch is not None:
            watch.release()

    def _wind_up(self) -> None:
        failure = _find_failure()
        with _warning_on_error("the model may lack some of the last step's weights"):
            self.finish_step()
        if not self.trainer.is_member:
            return
        # The model may have been moved or converted once its training was over.
        has_weights = self._owns_weights and all(slot.is_unchanged() for slot in self.model.trained)
        with _warning_on_error("the job may lack the last edits of the model"):
            if failure is not None:
                self._leave_edits_out(failure, has_weights=has_weights)
                return
            self.buffers.install()
            # A swap for an evaluation reaches the buffers too, so they stay out with the weights.
            if has_weights and not self._may_replace_trained_weights():
                return
            self._edits.store_untrained()
            if has_weights:
                # A lone trainer must not wait for the ranks that an earlier run stepped with.
                self._edits.store_trained(if_unanimous=self.ranks.are_several)
            self._check_state_can_be_stored()
            self._write_back_state()

    def _may_replace_trained_weights(self) -> bool:
        """Return whether this close may store its edits over the weights of the last step.

        A deliberate last edit looks just like other weights that were swapped in for an evaluation
        when the script was stopped. So only a call of `close` stores an edit of a trained weight,
        and only once a checkpoint holds what the edit replaces. A warning gives the outcome.
        """
        trainer = self.trainer
        if not self.job_outlives_trainers or trainer.step_count == 0:
            return True
        edited = self._edits.find_unstored_trained()
        if not edited:
            return True
        is_deliberate = self.is_close_requested and not isinstance(sys.exc_info()[1], SystemExit)
        # The job takes the edit only once every rank has proposed it. So the lowest rank decides
        # and warns for all, and its checkpoint is durable before the weights can change.
        if not trainer.is_lowest:
            return is_deliberate

        name, step = next(iter(edited)).name, trainer.step_count
        left_out = (
            f"the job does not get the edit of {name}, or any other since the last step, and keeps "
            f"the weights of step {step}"
        )
        if not is_deliberate:
            logger.warning(
                "%s: the optimizer is closed by an exit or by garbage collection, when other "
                "weights may be swapped in; to keep a last edit, call close() after it",
                left_out,
            )
            return False
        stored = f"close() gives the job the edit of {name} since the last step"
        if trainer.world_size > 1:
            stored += ", if every rank of that step closes with the same edit"
        try:
            checkpoint = trainer.save_checkpoint()
        except Error as error:
            if _NO_STORAGE not in str(error):
                logger.warning("%s, as those could not be saved first: %s", left_out, error)
                return False
            logger.warning(
                "%s; no checkpoint holds the weights of step %d without it, as the cluster has no "
                "--checkpoint-storage",
                stored,
                step,
            )
            return True
        logger.warning(
            "%s, so later checkpoints and a resume have it. Until retention removes it, checkpoint "
            "%d holds the weights of step %d as the job had them; if other weights were only "
            "swapped in, go back with `stepwell checkpoint restore --checkpoint %d`",
            stored,
            checkpoint,
            step,
            checkpoint,
        )
        return True

    def _leave_edits_out(self, failure: BaseException, *, has_weights: bool) -> None:
        """A script that is failing may have stopped in the middle of an edit."""
        edited = self._edits.find_unstored(self.model.untrained if self.trainer.is_lowest else ())
        if has_weights:
            edited |= self._edits.take_back_stores()
        if edited:
            logger.warning(
                "the job does not get the edit of %s since the last step, as the optimizer is "
                "closed during a %s; if the edit is whole, close it after the exception's handler",
                next(iter(edited)).name,
                type(failure).__name__,
            )

    # ---- When the job has moved

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around each use of the job. The model is up to date before the caller hears Rejoined."""
        refuse_capture(self.model.device)
        self.finish_step()
        if self._deferred is not None:
            deferred, self._deferred = self._deferred, None
            self.gradients.forget_history()
            raise deferred
        with self._catching_up():
            self.follow_groups()
            yield

    def follow_groups(self) -> None:
        self.finish_step()
        self.model.follow(self.groups)
        self.gradients.hook()

    @contextlib.contextmanager
    def _catching_up(self) -> Iterator[None]:
        try:
            yield
        except Rejoined:
            self.gradients.forget()
            self.early.has_offered = False
            self.buffers.forget_step()
            self.transfer.forget_load()
            self._edits.catch_up()
            self.state.refresh()
            raise

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """As `calling`, for torch's functions, whose callers expect Rejoined only from the step."""
        try:
            yield
        except Rejoined as error:
            self._deferred = error

    def _discard(self) -> None:
        self.early.has_offered = False
        if self.trainer.is_member:
            self.trainer.discard()

    def _discard_if_sent(self) -> None:
        if self.gradients.are_sent or self.early.has_offered:
            self._discard()

    def discard_gradients(self) -> None:
        self._discard_if_sent()
        self.gradients.forget_clips()

    def hear_zero_grad(self, set_to_none: bool) -> None:
        self._discard_if_sent()
        self.gradients.hear_zero_grad(set_to_none)

    # ---- Forward and backward

    @uncompiled
    def _hear_forward(self, module: nn.Module) -> None:
        self.begin_forward(is_in_training_mode=module.training)

    def begin_forward(self, *, is_in_training_mode: bool) -> None:
        if self.trainer.is_member and self.trainer.world_size > 1:
            with self.deferring(), self.calling(), _explaining_timeout(_WAITS_IN_FORWARD):
                self.buffers.begin_forward(
                    is_in_training_mode=is_in_training_mode, accumulates=self.early.is_accumulating
                )

    def _prepare_offers(self) -> dict[Slot, torch.Tensor]:
        """Return the buffers that the step will carry."""
        self.finish_step()
        # Whatever is wrong is for the step to say.
        with contextlib.suppress(Error):
            self._hyperparameters.update(self.groups)
            self.buffers.prepare_step()
        return self.buffers.lent

    # ---- Clips and means

    def _lend_gradients(
        self, selected: Iterable[Slot] | None = None, *, overflowed: bool = False
    ) -> Loan:
        """The first push of a step also brings the job's untrained tensors up to date."""
        gradients = self.gradients.dense(self.model.trained)
        if not self.gradients.are_sent:
            self.buffers.send_uncarried()
            self._edits.store_frozen()
            self.buffers.prepare_step()
        lent, overflowed = self.buffers.lent, overflowed or self.gradients.drops.skips_step
        return self.model.lend(lent, gradients=gradients, selected=selected, overflowed=overflowed)

    def clip(self, slots: Collection[Slot] | None, max_norm: float, norm_type: float) -> float:
        """Clip the mean gradient, and return its norm. With no `slots`, `.grad` is left alone."""
        with self.calling(), _explaining_timeout(_WAITS_IN_CLIP):
            if max_norm == math.inf and self.gradients.are_used:
                self._check_norm_after_step()
            self.gradients.check_edits()
            norm = self.trainer.clip(self._lend_gradients(slots), max_norm, norm_type)
        self.gradients.note_clip(
            slots, 1.0 if max_norm == math.inf else clip_factor(max_norm, norm)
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

    def scale(self, slots: Collection[Slot], factor: float) -> None:
        with self.calling():
            self.gradients.check_edits()
            self.trainer.scale_gradients(self._lend_gradients(slots), factor)
        self.gradients.note_clip(slots, factor)

    def reduce(
        self, slots: Collection[Slot] | None, *, checks_edits: bool, overflowed: bool = False
    ) -> Collection[Slot]:
        """Put the mean in `.grad`, and return the parameters that got one.

        With no `slots`, that is of every parameter that may have a gradient on any rank.
        """
        with self.calling():
            model = self.model
            if checks_edits:
                self.gradients.check_edits()
            self.gradients.withdraw()
            if slots is None:
                others = (slot for slot in model.untrained if slot.tensor.requires_grad)
                slots = [*model.trained, *(slot for slot in others if slot.can_train)]
            # A script may list only the parameters that have a gradient on its rank.
            unused = (slot for slot in model.trained if slot.tensor.grad is None)
            room = {slot: torch.empty_like(slot.dense) for slot in (*slots, *unused)}
            overflowed = overflowed or self.gradients.drops.skips_step
            loan = model.lend(gradients=self.gradients.dense(slots), overflowed=overflowed)
            means = model.addresses(room)
            self.early.has_offered = False
            is_finite = self.trainer.reduce(loan._replace(owners=(loan.owners, room)), means)
        received = {slot: mean for slot, mean in room.items() if means[slot.index]}
        self.gradients.accept_means(slots, received, is_finite=is_finite)
        return received

    # ---- Steps

    def step(self, scaling: Scaling | None) -> None:
        with self.calling():
            self._hyperparameters.update(self.groups)
            if scaling and scaling.scale is not None and self.gradients.hidden_factor != 1:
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
            # Last, so that a step that is refused leaves the gradients as its scaler believes.
            if scaling and scaling.scale is not None:
                self.unscale(scaling.scale)
            loan = self._lend_gradients(overflowed=bool(scaling and scaling.found_inf))
            overlaps = self._overlaps_forward and self._is_written_in_place()
            (self.trainer.begin_step if overlaps else self.trainer.step)(loan)
        self.gradients.end_step()
        self.early.has_offered = False
        self.share_overflow(not self.trainer.last_step.applied)
        # A scaler's gradients are edited after backward, so they would always be pushed twice.
        if self._owns_weights and scaling is None:
            self.early.end_step()
        self.model.accept(self.model.trained)
        if overlaps:
            self._gate.shut()
        else:
            self._end_step()

    def unscale(self, scale: torch.Tensor) -> None:
        """Undo a GradScaler's scale. Any edits have been checked."""
        self.gradients.withdraw()
        self.gradients.dense(self.model.trained)  # for its refusals
        if self.early.has_offered:
            self._discard()
        with _torch.ignoring_subclasses():
            gradients = (slot.tensor.grad for slot in self.model.trained if slot.elements)
            unscale([gradient for gradient in gradients if gradient is not None], scale)

    def share_overflow(self, is_skipped: bool) -> None:
        """Have this rank's scaler back off when any rank's does, as under DDP."""
        flags, self.overflow_flags = self.overflow_flags, []
        for flag in flags if is_skipped else ():
            flag.fill_(1.0)

    def _is_written_in_place(self) -> bool:
        staged = any(slot.staged for slot in self.model.trained)
        return not staged and self.buffers.are_written_in_place()

    def _end_step(self) -> None:
        """Call once every weight is in."""
        self.buffers.end_step()
        if self._owns_weights:
            self._edits.end_step()
        self.state.refresh()

    @uncompiled
    def _wait_for(self, tensors: int) -> None:
        """Wait for the first so many tensors of a step that has returned."""
        try:
            with self._catching_up():
                self.trainer.wait_for(tensors)
        except BaseException:
            # The step is over, and the model must still be there to save.
            self._gate.open()
            raise
        if tensors == self.model.tensor_count:
            self._gate.open()
            self._end_step()

    def finish_step(self) -> None:
        if self._gate.is_shut:
            self._wait_for(self.model.tensor_count)

    # ---- Edits

    def _take_edits(self) -> None:
        try:
            edited = self._edits.agree()
        except Overruled:
            self._give_way()
        if edited and self.transfer.has_loaded_masters:
            self._push_all()
        elif edited:
            self._edits.assign(edited)
        self.transfer.forget_load()

    def _give_way(self) -> NoReturn:
        """Sit out one step, so that the next begins where the other trainers' does."""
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

    def check_drift(self, slots: Iterable[Slot]) -> None:
        """After another optimizer has stepped these: see that the ranks still agree."""
        if self._owns_weights and self.trainer.is_member and not self.early.is_accumulating:
            self.model.trained_elsewhere.update(slots)
            with self.deferring(), self.calling():
                self._take_edits()

    def _write_back_state(self) -> None:
        """This gives the model the job's weights, so the job must have taken any edits of those."""
        if (state := self.state.agree_on_changes()) is None:
            return
        self.gradients.withdraw()
        self._edits.bind_trained()
        self.transfer.load(self.model.lend(), state, [])
        self.model.accept(self.model.trained)
        self._edits.accept(self.model.trained)
        self.state.refresh()

    def _check_state_can_be_stored(self) -> None:
        """A rank cannot do this by itself: another that has yet to read the state would get it."""
        if self.trainer.world_size > 1 and self.state.is_changed:
            raise Invalid(
                "optimizer.state was changed since the last step, and the job takes that only from "
                "all ranks together; call push_weights() on every rank after the change"
            )

    def store_edits(self) -> None:
        """Before a save: give the job what this rank has changed since the last step."""
        with self.calling():
            self._check_state_can_be_stored()
            self._edits.store_untrained()
            if self._owns_weights:
                self._edits.store_trained(if_unanimous=False)
            self._write_back_state()

    # ---- Calls that write every tensor

    @contextlib.contextmanager
    def _replacing_all(self) -> Iterator[Loan]:
        self._edits.bind_trained()
        untrained = self.model.bind_writable()
        yield self.model.lend(untrained)
        self.buffers.forget_step()
        self.model.accept([*self.model.trained, *(s for s in untrained if not s.is_buffer)])
        # Buffers keep their versions, as they do when BatchNorm updates them.
        for slot in untrained:
            if slot.is_buffer and slot.staged:
                slot.write(slot.dense)
        self._edits.accept([*self.model.trained, *untrained])

    def push_weights(self) -> None:
        with self.calling():
            self._push_all()
            self._write_back_state()

    def _push_all(self) -> None:
        self.gradients.withdraw()
        if self.transfer.has_loaded_masters:
            self._load(self.transfer.loaded_state())
            return
        self.early.has_offered = False
        with self._replacing_all() as loan:
            self.trainer.push_weights(loan)

    def load(self, state: State) -> bool:
        """Make `state` and the model's weights the job's, unless the job declines them."""
        with self.calling():
            self.gradients.withdraw()
            self._load(state)
            is_taken = not self.trainer.declined
            self.state.refresh()
        return is_taken

    def _load(self, state: State) -> None:
        self.early.has_offered = False
        foreign = self.model.find_foreign()
        changed = self._edits.find_unstored(self.model.untrained + self.model.buffers)
        with self._replacing_all() as loan:
            slots = [*self.model.trained, *(slot for slot in changed if slot not in foreign)]
            self.transfer.load(loan, state, slots)
        self.model.shared.move_to_new_region(self.model.trained)

    # ---- Sitting out

    def begin_sitting_out(self) -> None:
        """The last ranks to sit out give the others the edits that followed their last step."""
        with self.calling():
            self.gradients.withdraw()
            self.gradients.forget_history()
            if self._owns_weights and self._edits.are_shared_on_sitting_out():
                self._take_edits()

    def follow_round(self) -> bool:
        """Sit out one round of the others. False if there was none, as all are sitting out."""
        with self.calling():
            self.gradients.withdraw()
            return self._follow_round()

    def _follow_round(self) -> bool:
        self.early.has_offered = False
        self.buffers.install()
        self._edits.bind_trained()
        untrained = self.model.bind_writable()
        if not self.trainer.sit_out(self.model.lend(untrained)):
            return False
        self.model.accept([*self.model.trained, *(slot for slot in untrained if slot.staged)])
        self._edits.accept(self.model.trained)
        self.state.refresh()
        return True


def clip_factor(max_norm: float, norm: float) -> float:
    """Return what torch multiplies the gradients by."""
    factor = max_norm / (norm + 1e-6)
    return factor if math.isnan(factor) else min(1.0, factor)


def _find_failure() -> BaseException | None:
    """At exit the exception is in `last_value`, where an interactive session keeps an old one."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = sys.exc_info()[1] or uncaught
    if isinstance(error, SystemExit):
        return error if error.code else None
    return None if isinstance(error, StopIteration | GeneratorExit) else error


@contextlib.contextmanager
def _explaining_timeout(explanation: str) -> Iterator[None]:
    """Around a wait that DDP does not have, since the other ranks may be at a barrier."""
    try:
        yield
    except Timeout as error:
        raise Timeout(f"{error}. {explanation}") from None


@contextlib.contextmanager
def _warning_on_error(consequence: str) -> Iterator[None]:
    try:
        yield
    except Rejoined:
        pass
    except Error as error:
        logger.warning("%s: %s", consequence, error)
