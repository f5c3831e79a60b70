"""A step of a job in which some optimizers run in the trainers.

The ranks reduce their gradients, each runs those optimizers on the mean, and one ordinary step
commits the lowest rank's weights and state. Until then the result is tentative: if the step is not
applied, the weights go back to a copy, and the state goes back to the job's.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from stepwell import _means
from stepwell._comparison import Topic, digest
from stepwell._errors import Rejoined, Unsupported
from stepwell._member import Member
from stepwell._refusals import REMEDY_FOR_GRAPHS, REMEDY_FOR_REEVALUATION
from stepwell._scaling import Scaling
from stepwell._tensor_binding import TensorBinding
from stepwell._trainer import logger
from stepwell._trainer_side_attachment import TrainerSideAttachment
from stepwell._trainer_side_state import Fingerprints, Snapshot

Closure = Callable[[], Any]

_SHOWN_CHARACTERS = 80


class _NotFinite(BaseException):
    """Leaves an optimizer's `step` from within its closure, past any handler of the optimizer's."""


class TrainerSideStep:
    """One such step."""

    def __init__(
        self,
        member: Member,
        optimizers: Sequence[TrainerSideAttachment],
        keywords: Mapping[str, Any],
    ) -> None:
        """`keywords` are for each optimizer's own `step`."""
        self._member = member
        self._model = member.model
        self._trainer_side = member.trainer_side
        self._optimizers = optimizers
        self._keywords = keywords
        self._weights_before: dict[TensorBinding, Tensor] = {}
        self._others_before: Fingerprints = {}
        self._has_evaluated = False
        self._loss: Any = None

    def make(self, scaling: Scaling | None, closure: Closure | None) -> Any:
        """Make the step, and return the loss. Only a job's lone optimizer is given a closure."""
        member = self._member
        with member.pushing():
            self._trainer_side.check_added_groups()
            member.prepare_step(scaling)
        if closure is None:
            is_finite = self._take_mean(overflowed=bool(scaling and scaling.found_inf))
        else:
            self._prepare_for_closure()
            is_finite = True
        with self._undoing_on_error():
            snapshot = self._run(closure) if is_finite else None
            # On a private shard with no storage, only an undone step would read the job's state.
            may_be_undone = closure is not None or bool(member.wrapped.on_shards)
            is_sent = member.trainer.has_lasting_state or may_be_undone
            member.commit(snapshot, overflowed=snapshot is None, sends_state=is_sent)
        is_applied = member.trainer.last_step.applied
        if snapshot is not None and not is_applied:
            self._undo()
        elif snapshot is None and is_applied:
            with member.calling():
                member.sync.take_trainer_side_state()
        return self._loss

    # ---- The mean gradient

    def _take_mean(self, *, overflowed: bool = False) -> bool:
        """Put the mean in `.grad`, and return whether the optimizers may step on it."""
        member = self._member
        self._refuse_graphs()
        overflowed = (overflowed or member.gradients.drops.skips_step) and not member.weight.is_zero
        if _means.take_mean(member, overflowed=overflowed):
            overflowed = not member.gradients.means_are_finite
        # This comes after the reduce, so that it reaches a trainer which has joined just in time.
        self._compare_options()
        if not overflowed and member.gradients.are_finite(self._model.trained):
            return True
        # Every rank will ask for the skip, so the library's warning cannot name the cause.
        if member.gradients.has_spoiled_means:
            logger.warning(
                "step %d is skipped for rank %d's own gradient, which was not finite",
                member.trainer.step_count,
                member.ranks.own,
            )
        return False

    def _prepare_for_closure(self) -> None:
        # A rank that has edits to compare must not wait for one that is already in the closure,
        # and perhaps in a call of torch.distributed.
        self._compare_options()
        # An optimizer such as SAM reads the gradients of an earlier pass before it evaluates.
        if self._member.gradients.drops.made:
            self._refuse_graphs()
            _means.take_mean(self._member)

    def _refuse_graphs(self) -> None:
        if not self._member.ranks.are_several:
            return
        for binding in self._model.stepped_in_trainers:
            if binding.tensor.grad is not None and binding.tensor.grad.requires_grad:
                raise Unsupported(
                    f"the gradient of {binding.name} was made with create_graph=True, and that "
                    f"graph is of this rank's loss, not of the mean; {REMEDY_FOR_GRAPHS}"
                )

    def _compare_options(self) -> None:
        """Fail unless every rank is about to make the same step, as any may be the lowest."""
        ranks = self._member.ranks
        if not ranks.are_several:
            return
        own = {
            f"{name} of optimizer {index}": _summarize(values)
            for index, state in enumerate(self._trainer_side.states)
            for name, values in state.read_options().items()
        }
        with self._member.calling():
            answer = ranks.compare(Topic.OPTIONS, json.dumps(own).encode())
            for rank, value in answer.values.items():
                theirs = json.loads(value)
                if name := next(
                    (key for key in own if theirs.get(key, own[key]) != own[key]), None
                ):
                    ranks.fail(
                        f"the {name} is {own[name]} on rank {ranks.own} and {theirs[name]} on rank "
                        f"{rank}; give every rank the same optimizers, options and schedule"
                    )

    # ---- The optimizers' own steps

    def _run(self, closure: Closure | None) -> Snapshot | None:
        """Step the optimizers, and return their state. None means that the step is skipped."""
        self._model.bind_trained()
        self._weights_before = {
            each: each.dense.clone() for each in self._model.stepped_in_trainers
        }
        self._others_before = self._trainer_side.fingerprint_others()
        evaluate = closure and functools.partial(self._evaluate, closure)
        try:
            self._step_each(evaluate)
        except _NotFinite:
            self._undo()
            return None
        snapshot = self._trainer_side.capture()
        self._refuse_divided_state(snapshot)
        return snapshot

    def _refuse_divided_state(self, snapshot: Snapshot) -> None:
        """Fail if the ranks have updated different entries, as the job keeps only one rank's."""
        ranks = self._member.ranks
        if not ranks.are_several:
            return
        own = self._trainer_side.digest_changed_entries(snapshot)
        with self._member.calling():
            answer = ranks.compare(Topic.CHANGED_ENTRIES, json.dumps(own).encode())
            for rank, value in answer.values.items():
                rows = zip(self._trainer_side.states, own, json.loads(value), strict=False)
                if state := next((each for each, ours, theirs in rows if ours != theirs), None):
                    ranks.fail(
                        f"{state.class_names} keeps state for different parameters on ranks "
                        f"{ranks.own} and {rank}, and the job would hold only one rank's; use a "
                        "form of it that does not divide its work among the ranks, such as its "
                        "single-device class, or for Muon torch.optim.Muon"
                    )

    def _step_each(self, closure: Closure | None) -> None:
        try:
            for optimizer in self._optimizers:
                self._loss = optimizer.step(closure, self._keywords)
        finally:
            # An undo must reach what a step changed before it failed.
            self._trainer_side.claim_changed(self._others_before)

    def _evaluate(self, closure: Closure) -> Any:
        """Run the script's closure for the optimizer, which then finds the mean in `.grad`."""
        member = self._member
        is_first, self._has_evaluated = not self._has_evaluated, True
        if member.ranks.are_several and not is_first:
            raise Unsupported(
                f"{self._trainer_side.states[0].class_names} evaluates its closure more than once "
                f"in a step; {REMEDY_FOR_REEVALUATION}"
            )
        # What the closure changes, such as a learning rate, is the script's doing.
        self._trainer_side.claim_changed(self._others_before)
        try:
            self._loss = closure()
        finally:
            self._others_before = self._trainer_side.fingerprint_others()
        # A line search deals with its own overflows.
        if is_first:
            with member.calling():
                member.gradients.check_edits()
            if not self._take_mean():
                raise _NotFinite
        return self._loss

    # ---- Undoing them

    @contextlib.contextmanager
    def _undoing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Rejoined:
            # An optimizer may have gone on after the model took the job's values.
            with self._member.calling():
                self._member.sync.take_trainer_side_state(with_weights=True)
            raise
        except BaseException:
            # If the job has no state to go back to, the weights must stay with the newer state.
            if self._trainer_side.is_in_job or not self._member.trainer.is_member:
                self._undo()
            raise

    def _undo(self) -> None:
        weights, self._weights_before = self._weights_before, {}
        if weights:
            self._member.undo_step(weights)


def _summarize(values: list[Any]) -> str:
    """Return a short text that differs if an option does in any group."""
    plain = [value.tolist() if isinstance(value, Tensor) else value for value in values]
    text = json.dumps(
        plain[0] if len(plain) == 1 else plain, default=lambda _: "...", skipkeys=True
    )
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}... (digest {digest(text.encode()):x})"
