"""ElasticSampler: a batch sampler whose place in the data is part of the job."""

import collections
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import torch

from stepwell import _library, _torch
from stepwell._batches import Batch, BatchesPerStep, PassRecord
from stepwell._device import uncompiled
from stepwell._errors import Invalid, Unsupported
from stepwell._optimizer import ShardedOptimizer
from stepwell._options import check_each_step
from stepwell._sitting_out import follow_rounds


class ElasticSampler(torch.utils.data.Sampler[list[int]]):
    """Puts each sample into exactly one step of each epoch, whichever trainers come and go.

    Give it to a DataLoader as `batch_sampler`, or iterate over it for lists of indices. One pass is
    this trainer's part of what is left of the job's current epoch. A step takes every batch that
    the loop has received since the last step, and each must have had its backward pass before the
    next was received. A trainer that has no batch sits the others' steps out, within its loop's
    request for the next one.

    Args:
        optimizer: The ShardedOptimizer whose steps use the batches, or Accelerate's wrapper of it.
        length: The number of samples. All ranks must agree on it, on `shuffle` and on `seed`.
        batch_size: The most samples in one of this trainer's batches.
        shuffle: Whether each epoch has an order of its own, which `seed` determines.
        seed: A whole number from 0 to 2**64 - 1.
        batches_per_step: Each step takes this many of the oldest batches, and no others. Give it if
            anything but the DataLoader itself fetches batches ahead of the loop. "all" is for a
            loop that has no such wrapper, and skips batches or collects several before backward.
        each_step: Called once for each step that this trainer sits out, as in `sit_out`.

    Raises:
        stepwell.Error: From here and from a pass, with the cause and the remedy. A pass never
            raises Rejoined.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        length: int,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        *,
        batches_per_step: BatchesPerStep = None,
        each_step: Callable[[], object] | None = None,
    ) -> None:
        optimizer = _unwrap(optimizer)
        optimizer._check_may_sit_out()
        check_each_step(each_step)
        if batches_per_step not in (None, "all"):
            batches_per_step = _count("batches_per_step", batches_per_step, 2**32, ", or 'all'")
        self._optimizer = optimizer
        self._member = optimizer._member
        self._batches_per_step = batches_per_step
        self._each_step = each_step
        self._rounds: Iterator[bool] = iter(())
        self._options = _library.Sampler(
            length=_count("length", length, _library.MAX_DATA_LENGTH),
            batch_size=_count("batch_size", batch_size, _library.MAX_BATCH_SIZE),
            seed=_library.whole_number("seed", seed),
            shuffle=bool(shuffle),
        )

    @property
    def length(self) -> int:
        """The number of samples in an epoch."""
        return int(self._options.length)

    @property
    def batch_size(self) -> int:
        """The most samples in one of this trainer's batches."""
        return int(self._options.batch_size)

    @property
    def epoch(self) -> int:
        """The number of epochs that the job has completed, those before a resume included.

        If a pass has ended with `pending_batches`, its epoch counts as complete until their step.
        """
        self._member.position.note_read(of_epoch=True)
        return self._member.batches.epoch

    @property
    def samples_used(self) -> int:
        """How many samples of the job's current epoch are in its steps."""
        self._member.position.note_read()
        return self._member.trainer.samples_used

    @property
    def epoch_fraction(self) -> float:
        """The share of the job's current epoch that is done, from 0 up to 1."""
        return self.samples_used / self.length

    @property
    def epochs_done(self) -> float:
        """The samples in the job's steps, in epochs. It is alike on all ranks, for a schedule."""
        return self._member.trainer.data_epoch + self.samples_used / self.length

    @property
    def pending_batches(self) -> int:
        """How many batches the loop has received that are in no step yet."""
        return self._member.batches.pending

    def __len__(self) -> int:
        """Return the batches of a whole epoch, if every rank works and has this batch size."""
        return -(-self.length // (self.batch_size * self._optimizer.world_size))

    def __iter__(self) -> Iterator[list[int]]:
        loader = _torch.LoaderIterator.find_caller()
        if loader is None:
            return _Pass(self)
        if not loader.reads(self):
            raise Unsupported(
                "this ElasticSampler is inside another sampler, or in a loader that is not "
                "torch's own, which may drop or regroup its batches; give it straight to "
                "torch.utils.data.DataLoader, as batch_sampler"
            )
        return _PrefetchedPass(self, loader) if loader.has_workers else _Pass(self)

    def _begin_wait(self) -> None:
        self._rounds = follow_rounds(self._member, self._each_step)

    def _sit_out_round(self) -> None:
        """Sit out one round. Every wait of a pass is made of these, so a subclass can follow it."""
        self._optimizer._note_stepped()
        next(self._rounds)


class _Pass(Iterator[list[int]]):
    """A pass in which each batch goes straight to the loop."""

    def __init__(self, sampler: ElasticSampler) -> None:
        self._sampler = sampler
        self._batches = sampler._member.batches
        self._record: PassRecord | None = None
        self._has_ended = False
        self._drawn_ahead: Batch | None = None

    @property
    def record(self) -> PassRecord:
        """The pass begins at its first use, as a DataLoader also makes one that it never uses."""
        if self._record is None:
            sampler = self._sampler
            self._record = self._batches.begin_pass(
                self, sampler._options, sampler._batches_per_step
            )
            sampler._member.position.note_pass(self._record.epoch)
        return self._record

    @uncompiled
    def __next__(self) -> list[int]:
        for _ in self._attempts():
            batch, self._drawn_ahead = self._peek(), None
            if batch is not None and self._batches.receive(self.record, batch):
                return list(batch.indices)
        raise StopIteration

    def has_next(self) -> bool:
        """Whether the loop can get another batch without making a step first."""
        return self._peek() is not None

    def _peek(self) -> Batch | None:
        if self._drawn_ahead is None or self._batches.is_stale(self._drawn_ahead):
            self._drawn_ahead = self._batches.draw(self.record)
        return self._drawn_ahead

    def _attempts(self) -> Iterator[None]:
        """Yield whenever there may be a batch to draw, until the pass ends."""
        if self._has_ended:
            return
        yield
        self._sampler._begin_wait()
        while self._batches.may_wait(self.record):
            self._sampler._sit_out_round()
            yield
        self._has_ended = True
        self._batches.end_pass(self.record)


class _PrefetchedPass(_Pass):
    """A pass whose batches a DataLoader draws for its workers, and delivers later."""

    def __init__(self, sampler: ElasticSampler, loader: _torch.LoaderIterator) -> None:
        super().__init__(sampler)
        self._loader = loader
        self._with_workers: collections.deque[Batch] = collections.deque()
        loader.intercept_delivery(self._deliver)

    def __next__(self) -> list[int]:
        """Draw a batch for a worker. Unlike most iterators, this may go on after StopIteration."""
        # Any sooner, this error would leave the loader's iterator unable to stop its workers.
        if not self._loader.is_in_order:
            raise Unsupported(
                "a DataLoader with in_order=False does not say which batch it delivers, so a step "
                "could not tell its samples; leave in_order out"
            )
        batch = None if self._has_ended else self._batches.draw(self.record)
        if batch is None:
            raise StopIteration
        self._with_workers.append(batch)
        return batch.indices

    def has_next(self) -> bool:
        self._loader.prefetch()
        return not all(map(self._batches.is_stale, self._with_workers))

    @uncompiled
    def _deliver(self) -> Any:
        """Return the data of the next batch that is not stale."""
        for _ in self._attempts():
            self._loader.prefetch()
            while self._with_workers:
                is_received, data = self._collect()
                if is_received:
                    return data
        # The loader has nothing left, so it stops its workers and raises StopIteration.
        return self._loader.deliver()

    def _collect(self) -> tuple[bool, Any]:
        """Wait for the oldest batch's data, and return with it whether the loop is to get that."""
        before, is_received = self._loader.delivered, False
        try:
            data = self._loader.deliver()
        finally:
            # An error of the data set takes its batch's place, and a timeout does not.
            if self._loader.delivered > before:
                is_received = self._batches.receive(self.record, self._with_workers.popleft())
        return is_received, data


def is_at_last_batch(optimizer: ShardedOptimizer) -> bool:
    """Whether the loop holds the last batch of its pass. Under a wrapper there is no telling."""
    batches = optimizer._member.batches
    current = batches.current_pass
    if not isinstance(current, _Pass) or current.record.batches_per_step or not batches.pending:
        return False
    return not current.has_next()


def _unwrap(optimizer: object) -> ShardedOptimizer:
    found = optimizer
    if not isinstance(found, ShardedOptimizer):
        found = getattr(optimizer, "optimizer", None)
    if not isinstance(found, ShardedOptimizer):
        raise Unsupported(
            f"the optimizer is a {type(optimizer).__name__}, whose steps the job cannot match with "
            "batches; pass a ShardedOptimizer, or use a sampler of torch's"
        )
    return found


def _count(keyword: str, number: object, largest: int, other: str = "") -> int:
    if not (isinstance(number, Integral) and 1 <= int(number) <= largest):
        shown = (
            repr(number) if isinstance(number, int | float | str) else f"a {type(number).__name__}"
        )
        raise Invalid(f"{keyword} is {shown}; give a whole number from 1 to {largest:,}{other}")
    return int(number)
