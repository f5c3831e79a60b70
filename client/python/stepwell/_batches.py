"""Follows each batch of an ElasticSampler from the library to the step whose gradient holds it.

A batch is *drawn* from this trainer's share, *received* when the script's loop gets it, and *taken*
when the library is told that it is in the coming step. From its receipt to the end of that step it
is *pending*. A batch that has been given back to the job is *stale*: another trainer may get its
samples, so no step may hold its gradient.

A thread that prefetches may draw and receive, so the methods hold the trainer's lock.
"""

import collections
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Literal

from stepwell import _library
from stepwell._errors import DataLoss, Invalid, Rejoined
from stepwell._gradient_marks import BackwardCounter, GradientMark
from stepwell._look_ahead import (
    CallSite,
    find_call_site,
    find_wrappers,
    is_called_by,
    is_iterator,
    looks_ahead,
)
from stepwell._model import Model
from stepwell._trainer import Trainer

BatchesPerStep = int | Literal["all"] | None

_STEP_AFTER_PASS = "after each pass, call optimizer.step() if sampler.pending_batches"


@dataclasses.dataclass
class Batch:
    indices: list[int]
    generation: int
    """How many times the trainer had given all its batches back when this one was drawn."""


@dataclasses.dataclass
class _Receipt:
    batch: Batch
    thread: int
    mark: GradientMark
    backward_count: int
    is_trained: bool = False
    """Whether a gradient was made between this receipt and the next. It is set by the next."""


@dataclasses.dataclass
class PassRecord:
    """What has happened in one pass over a sampler."""

    sampler: _library.Sampler
    batches_per_step: int | None
    may_skip: bool
    """Whether a step may take batches that have had no backward pass of their own."""
    epoch: int
    """The pass ends when the job has completed this data epoch."""
    site: CallSite
    find_iterator: Callable[[], object]
    """Returns None once the script has let go of the pass."""
    receipts: int = 0
    has_stepped: bool = False
    mark_at_end: GradientMark | None = None
    """None unless the pass has come to its end."""
    wrappers: list[FrameType] = dataclasses.field(default_factory=list)
    """What may hold the batches that were pending at the pass's end."""


class Batches:
    """One trainer's batches, and the latest pass over any of its samplers."""

    def __init__(self, trainer: Trainer, model: Model, drop_gradients: Callable[[], None]) -> None:
        self._trainer = trainer
        self._model = model
        self._drop_gradients = drop_gradients
        self._generation = 0
        self._taken: list[_Receipt] = []
        self._received: collections.deque[_Receipt] = collections.deque()
        self._pass: PassRecord | None = None
        # If a pass has ended with pending batches, the next pass is over this later epoch. The job
        # cannot complete the earlier one before those batches' step, which may need more batches.
        self._next_epoch = 0
        self._stepping_thread: int | None = None
        self._backward = BackwardCounter(model)
        self._backward_count_at_step = 0
        # Whether the script has had an error about its pending batches, so that a close adds none.
        self._has_refused = False
        self.were_drawn = False

    @property
    def pending(self) -> int:
        """The number of pending batches that are not stale."""
        with self._trainer.lock:
            return sum(not self.is_stale(each.batch) for each in (*self._taken, *self._received))

    @property
    def epoch(self) -> int:
        """The job's data epoch, or the next if this trainer's part of it only awaits a step."""
        with self._trainer.lock:
            job_epoch = self._trainer.data_epoch
            if self._pass is None or self._next_epoch <= job_epoch or self._is_idle():
                return job_epoch
            # If a whole step's batches are pending, a wrapper is still handing them to the loop.
            per_step = self._pass.batches_per_step
            return job_epoch if per_step and self.pending >= per_step else self._next_epoch

    @property
    def current_pass(self) -> object:
        """The iterator of a pass that has neither ended nor been broken off, or None."""
        record = self._pass
        return record.find_iterator() if record and record.mark_at_end is None else None

    def is_stale(self, batch: Batch) -> bool:
        return batch.generation != self._generation

    # ---- Passes

    def begin_pass(
        self, iterator: object, sampler: _library.Sampler, batches_per_step: BatchesPerStep
    ) -> PassRecord:
        """Begin a pass, which ends any earlier one."""
        site = find_call_site()
        with self._trainer.lock:
            if self._pass is not None:
                self._settle(self._pass, site)
            self._trainer.set_sampler(sampler)
            self.were_drawn = True
            epoch = max(self._trainer.data_epoch, self._next_epoch)
            limit = batches_per_step if isinstance(batches_per_step, int) else None
            may_skip = batches_per_step == "all"
            self._pass = PassRecord(sampler, limit, may_skip, epoch, site, weakref.ref(iterator))
            return self._pass

    def _settle(self, last: PassRecord, site: CallSite) -> None:
        """Give back those batches of the last pass that the script will not train on."""
        if last.mark_at_end is None or self._only_read(last, site):
            # Under a wrapper, there is no telling which of the batches are in the gradient.
            self._keep(0 if last.batches_per_step else self._count_in_gradient())
        elif last.batches_per_step and last.wrappers and not is_called_by(last.wrappers):
            # The loop may have broken off while its wrapper still held the pass's last batches.
            is_repeated = site == last.site and not last.has_stepped
            if is_repeated and self._count_in_gradient() and self.epoch > self._trainer.data_epoch:
                raise self._needs_step()
            self._keep(0)

    def _is_idle(self) -> bool:
        """Whether the last pass has led to no step and to no gradient."""
        return self._pass is not None and not (self._pass.has_stepped or self._count_in_gradient())

    def _only_read(self, last: PassRecord, site: CallSite) -> bool:
        """Whether a whole pass was made for something other than training, such as statistics.

        A loop that comes round to the same line is still collecting the batches of one step. So is
        an iterator that goes on from one pass into the next.
        """
        if site == last.site or is_called_by([each for each in last.wrappers if is_iterator(each)]):
            return False
        exceeds_a_step = len(self._received) > (last.batches_per_step or 0)
        return exceeds_a_step and self._is_idle()

    def _count_in_gradient(self) -> int:
        """Return how many of the oldest pending batches were received before the last backward."""
        pending = [*self._taken, *self._received]
        while pending and not pending[-1].mark.has_new_gradient():
            pending.pop()
        return len(pending)

    def _keep(self, count: int) -> None:
        """Keep so many of the oldest pending batches for the next step, and give back the rest."""
        if count:
            self._take(count)
            self._received.clear()
            self._trainer.return_batches(used_too=False)
            return
        if self._count_in_gradient():
            self._drop_gradients()
        self.give_back_all()
        self._forget_taken()
        self._received.clear()
        if self._pass is not None:
            self._pass.wrappers.clear()

    def _forget_taken(self) -> None:
        self._taken.clear()
        self._backward_count_at_step = self._backward.count
        self._backward.expects_accumulation = self._backward.was_cleared = False
        self._has_refused = False

    def draw(self, record: PassRecord) -> Batch | None:
        """Return the next batch of this trainer's share, if it has one for this pass."""
        with self._trainer.lock:
            self._check_is_latest(record)
            indices = self._trainer.draw_batch(self._last_epoch(record), record.sampler.batch_size)
            return Batch(indices, self._generation) if indices else None

    def _check_is_latest(self, record: PassRecord) -> None:
        if record is not self._pass:
            raise Invalid(
                "this pass over an ElasticSampler was ended by a later pass, or by sit_out(); make "
                "one pass at a time, and read other data with a sampler of torch's"
            )

    def _last_epoch(self, record: PassRecord) -> int:
        """Return the last epoch to draw from, which a rollback may have put before the pass's."""
        return min(record.epoch, max(self._trainer.data_epoch, self._next_epoch))

    def receive(self, record: PassRecord, batch: Batch) -> bool:
        """Note that the loop gets `batch`. If it is stale, return False instead."""
        with self._trainer.lock:
            self._check_is_latest(record)
            if self.is_stale(batch):
                return False
            self._backward.hook()
            count = self._backward.count
            if record.batches_per_step is None and (earlier := self._received or self._taken):
                last = earlier[-1]
                last.is_trained = count > last.backward_count or last.mark.has_new_gradient()
                self._backward.expects_accumulation = not record.may_skip
            record.receipts += 1
            mark = GradientMark(self._model)
            self._received.append(_Receipt(batch, threading.get_ident(), mark, count))
            return True

    def may_wait(self, record: PassRecord) -> bool:
        """Whether a pass that has nothing to draw is to sit out until it has, and not to end."""
        with self._trainer.lock:
            if self._trainer.data_epoch > record.epoch or self.pending:
                return False
            # Sitting out changes the weights and calls the script, so a thread that prefetches may
            # do it only while the loop is waiting for its first batch.
            return not record.receipts or self._stepping_thread in (None, threading.get_ident())

    def end_pass(self, record: PassRecord) -> None:
        with self._trainer.lock:
            record.mark_at_end = GradientMark(self._model)
            if self._received:
                record.wrappers = find_wrappers()
            if not self.pending:
                return
            if not record.receipts and self._next_epoch > self._trainer.data_epoch:
                raise self._needs_step()
            self._next_epoch = self._last_epoch(record) + 1

    # ---- Steps

    def _in_step(self) -> list[_Receipt]:
        limit = self._pass.batches_per_step if self._pass else None
        return list(itertools.islice((*self._taken, *self._received), limit))

    def check_step(self) -> None:
        """Raise Rejoined if the coming step would hold the gradient of a stale batch."""
        if self._pass is None:
            return
        with self._trainer.lock:
            if any(self.is_stale(each.batch) for each in self._in_step()):
                raise Rejoined(
                    f"rank {self._trainer.rank} gave its batches back when the job moved without "
                    "it, and one of them was in this gradient, so this call was not made; go on "
                    "with the next batch"
                )

    def take(self) -> None:
        """Tell the library which batches are in the gradient that is about to be pushed."""
        if (record := self._pass) is None:
            return
        with self._trainer.lock:
            receipts = self._in_step()
            if record.batches_per_step is None:
                if record.mark_at_end is None and not self.current_pass and receipts:
                    # The loop may have broken off before it used its last batch.
                    self._keep(self._count_in_gradient() or len(receipts))
                    receipts = self._in_step()
                self._check_receipts(record, receipts)
            if not receipts:
                self._check_step_without_batch()
            self._take(len(receipts))

    def _check_step_without_batch(self) -> None:
        if self._backward.count > self._backward_count_at_step:
            # A rank that has joined or sat out would make its first step with the others' second.
            raise Invalid(
                "this step has a new gradient and no batch, since the loop's last batch is in an "
                "earlier step or was given back when Rejoined was raised; step once on each batch "
                "of an ElasticSampler, or use a sampler of torch's. To go on and train "
                "on other data, call optimizer.sit_out() on every rank first"
            )

    def _check_receipts(self, record: PassRecord, receipts: list[_Receipt]) -> None:
        """Refuse a step that would count a batch which the loop has yet to train on."""
        if any(each.thread != threading.get_ident() for each in receipts):
            raise self._looks_ahead("a batch was fetched by another thread than the one that steps")
        if len(receipts) > 1 and not record.may_skip and not self._are_trained(receipts):
            raise self._looks_ahead(
                f"this step would take {len(receipts)} batches, and one of them was not followed "
                "by a backward pass of its own",
                otherwise="if nothing does, and the loop skips batches or collects a step's "
                "batches before it trains on them, give batches_per_step='all'",
            )
        if self._backward.was_cleared:
            self._has_refused = True
            raise Invalid(
                "the script has cleared the gradient of a batch that is in no step yet, so this "
                f"step would count samples that it has not trained on; {_STEP_AFTER_PASS}. To skip "
                "batches on purpose, give the ElasticSampler batches_per_step='all'"
            )
        if not receipts and record.mark_at_end and record.mark_at_end.has_new_gradient():
            raise self._looks_ahead(
                "this step has a new gradient, though its pass has ended and earlier steps have "
                "taken every batch",
                otherwise="in place of itertools.cycle, which replays old batches, loop over the "
                "loader again; or, to train on other data, call optimizer.sit_out() on every rank "
                "first",
            )

    def _looks_ahead(self, evidence: str, otherwise: str = "") -> Invalid:
        self._has_refused = True
        return looks_ahead(evidence, otherwise)

    def _are_trained(self, receipts: list[_Receipt]) -> bool:
        """Whether each receipt was followed by a gradient before the next one.

        From here, a loop that skips a batch looks just like a wrapper that holds it for later.
        """
        *earlier, last = receipts
        if not all(each.is_trained for each in earlier):
            return False
        # A clip changes `.grad` too, so the mark decides only for gradients that are made by hand.
        if self._backward.count == receipts[0].backward_count:
            return last.mark.has_new_gradient()
        return self._backward.count > last.backward_count

    def _take(self, count: int) -> None:
        while len(self._taken) < count:
            if not self.is_stale(self._received[0].batch):
                self._trainer.use_batch()
            self._taken.append(self._received.popleft())

    def end_step(self) -> None:
        if self._pass is None:
            return
        with self._trainer.lock:
            self._pass.has_stepped = True
            self._stepping_thread = threading.get_ident()
            self._forget_taken()
            if not self._received:
                self._next_epoch = 0
                self._pass.wrappers.clear()

    def abandon_step(self) -> None:
        """Give back the batches of a step that will not be made, and drop their gradient."""
        if self._pass is None:
            return
        with self._trainer.lock:
            # This checks the batches as a step does. Once they are forgotten, nothing would show
            # that a wrapper still holds some.
            self.take()
            self._forget_taken()
            self._next_epoch = 0
            self._trainer.return_used_batches()
        self._drop_gradients()

    # ---- Giving everything back

    def give_back_all(self) -> None:
        """Make every batch stale. Those that are pending stay so, since the loop may hold them."""
        with self._trainer.lock:
            self._generation += 1
            self._next_epoch = 0
            if self._pass is not None:
                self._trainer.return_batches(used_too=True)

    def stop(self) -> None:
        """End any pass, give back every batch, and want no share until the next pass."""
        with self._trainer.lock:
            if self._pass is not None:
                # Every rank might give its last batches back, and the epoch would never end.
                if self._lacks_last_step():
                    raise self._needs_step(
                        "sit_out() would drop the gradient of a pass's last batches"
                    )
                self._keep(0)
                self._backward.unhook()
                self._trainer.set_sampler(None)
                self._pass = None

    def release(self) -> None:
        """Remove every hook from the model."""
        self._backward.unhook()

    # ---- A pass's last batches

    def _lacks_last_step(self) -> bool:
        """Whether the loop has trained on all of a pass, and has made no step on its end."""
        record = self._pass
        if record is None or record.mark_at_end is None or not self._count_in_gradient():
            return False
        backward_count = self._backward.count - self._backward_count_at_step
        wrapper_holds_some = record.batches_per_step and backward_count < self.pending
        return self.epoch > self._trainer.data_epoch and not wrapper_holds_some

    def check_close(self) -> None:
        """Raise DataLoss if the script takes an epoch for complete whose last step it left out."""
        if self._lacks_last_step() and not self._has_refused:
            raise DataLoss(
                f"the gradient of rank {self._trainer.rank}'s last batches is in no step, so the "
                f"job has not completed epoch {self._trainer.data_epoch}, and hands them out "
                f"again if it goes on; {_STEP_AFTER_PASS}"
            )

    def _needs_step(
        self, cause: str = "this trainer gets no more batches until its pending ones are in a step"
    ) -> Invalid:
        self._has_refused = True
        return Invalid(f"{cause}; {_STEP_AFTER_PASS}")
