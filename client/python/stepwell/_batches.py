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

from stepwell import _library
from stepwell._errors import Invalid, Rejoined
from stepwell._gradient_marks import GradientMark
from stepwell._look_ahead import CallSite, find_call_site, find_wrappers, is_called_by, looks_ahead
from stepwell._model import Model
from stepwell._trainer import Trainer, logger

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


@dataclasses.dataclass
class PassRecord:
    """What has happened in one pass over a sampler."""

    sampler: _library.Sampler
    batches_per_step: int | None
    epoch: int
    """The pass ends when the job has completed this data epoch."""
    site: CallSite
    find_iterator: Callable[[], object]
    """Returns None once the script has let go of the pass."""
    first_receipt_site: CallSite = ()
    receipts: int = 0
    has_stepped: bool = False
    mark_at_end: GradientMark | None = None
    """None unless the pass has come to its end."""
    wrappers: list[FrameType] = dataclasses.field(default_factory=list)
    """With `batches_per_step`: what may hold the batches that were pending at the pass's end."""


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

    def is_stale(self, batch: Batch) -> bool:
        return batch.generation != self._generation

    # ---- Passes

    def begin_pass(
        self, iterator: object, sampler: _library.Sampler, batches_per_step: int | None
    ) -> PassRecord:
        """Begin a pass, which ends any earlier one."""
        site = find_call_site()
        with self._trainer.lock:
            if self._pass is not None:
                self._settle(self._pass, site)
            self._trainer.set_sampler(sampler)
            self.were_drawn = True
            epoch = max(self._trainer.data_epoch, self._next_epoch)
            self._pass = PassRecord(sampler, batches_per_step, epoch, site, weakref.ref(iterator))
            return self._pass

    def _settle(self, last: PassRecord, site: CallSite) -> None:
        """Give back those batches of the last pass that the script will not train on."""
        if last.mark_at_end is None or self._only_read(last, site):
            # Under a wrapper, there is no telling which of the batches are in the gradient.
            self._keep(0 if last.batches_per_step else self._count_in_gradient())
        elif last.wrappers and not is_called_by(last.wrappers):
            # The loop may have broken off while its wrapper still held the pass's last batches.
            is_repeated = site == last.site and not last.has_stepped
            if is_repeated and self._count_in_gradient() and self.epoch > self._trainer.data_epoch:
                raise _needs_step()
            self._keep(0)

    def _is_idle(self) -> bool:
        """Whether the last pass has led to no step and to no gradient."""
        return self._pass is not None and not (self._pass.has_stepped or self._count_in_gradient())

    def _only_read(self, last: PassRecord, site: CallSite) -> bool:
        """Whether a whole pass was made for something other than training, such as statistics.

        A loop that comes round to the same line is still collecting the batches of one step.
        """
        exceeds_a_step = len(self._received) > (last.batches_per_step or 0)
        return site != last.site and exceeds_a_step and self._is_idle()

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
        self._taken.clear()
        self._received.clear()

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
            if record.batches_per_step is None and record.receipts < 2:
                self._check_first_receipts(record)
            record.receipts += 1
            self._received.append(_Receipt(batch, threading.get_ident(), GradientMark(self._model)))
            return True

    def _check_first_receipts(self, record: PassRecord) -> None:
        """Refuse a wrapper that fetches one batch to begin with, and then always the next."""
        site = find_call_site()
        if record.receipts == 0:
            record.first_receipt_site = site
            return
        is_unused = self._received and not self._received[-1].mark.has_new_gradient()
        if is_unused and site != record.first_receipt_site:
            raise looks_ahead(
                "a pass's second batch was asked for before any backward pass on its first, and "
                "from another line of code"
            )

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
            if record.batches_per_step and self._received:
                record.wrappers = find_wrappers()
            if not self.pending:
                return
            if not record.receipts and self._next_epoch > self._trainer.data_epoch:
                raise _needs_step()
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
                self._check_receipts(record, receipts)
                if record.mark_at_end is None and record.find_iterator() is None and receipts:
                    # The loop may have broken off before it used its last batch.
                    self._keep(self._count_in_gradient() or len(receipts))
                    return
            self._take(len(receipts))

    def _check_receipts(self, record: PassRecord, receipts: list[_Receipt]) -> None:
        if any(each.thread != threading.get_ident() for each in receipts):
            raise looks_ahead("a batch was fetched by another thread than the one that steps")
        if not receipts and record.mark_at_end and record.mark_at_end.has_new_gradient():
            raise looks_ahead(
                "this step has a new gradient, though its pass has ended and earlier steps have "
                "taken every batch",
                otherwise="to train on other data, call optimizer.sit_out() on every rank first",
            )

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
            self._taken.clear()
            if not self._received:
                self._next_epoch = 0
                self._pass.wrappers.clear()

    def abandon_step(self) -> None:
        """Give back the batches of a step that will not be made, and drop their gradient."""
        if self._pass is None:
            return
        with self._trainer.lock:
            self._take(len(self._in_step()))
            self._taken.clear()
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
                self._keep(0)
                self._trainer.set_sampler(None)
                self._pass = None

    def warn_of_last_batches(self) -> None:
        """Before a close, warn if the script's loop has left an epoch's last batches unstepped."""
        if self.epoch > self._trainer.data_epoch:
            logger.warning(
                "the last %d batches of rank %d are in no step, so the job has not completed epoch "
                "%d; %s",
                self.pending,
                self._trainer.rank,
                self._trainer.data_epoch,
                _STEP_AFTER_PASS,
            )


def _needs_step() -> Invalid:
    return Invalid(
        "this trainer gets no more batches until those that it has received are in a step; "
        f"{_STEP_AFTER_PASS}"
    )
