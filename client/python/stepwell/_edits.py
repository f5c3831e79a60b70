"""Finds the weights that a script has changed outside the optimizer, and gives them to the job.

Each tensor has two checksums: of the value that the ranks last agreed on, and of the value that the
job holds. A trained tensor that differs from the first is compared among the ranks at the next
step, and the job takes it if all have made the same edit. A frozen one that differs from the second
is stored by the lowest rank, and no other rank hears of it.
"""

import contextlib
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from stepwell._comparison import Ranks, Topic, digest, pack, unpack
from stepwell._errors import Rejoined
from stepwell._model import Model, find_untrained
from stepwell._slot import Slot
from stepwell._state import fetch_weights
from stepwell._trainer import Comparison, Trainer

Checksums = dict[Slot, int]

_EDIT = struct.Struct("<IQ")  # a tensor's index, and its checksum


class Overruled(Exception):
    """This trainer has just joined, and its edits are not those of the trainers that count."""


class Edits:
    def __init__(
        self, model: Model, trainer: Trainer, ranks: Ranks, weight_dtype: torch.dtype | None
    ) -> None:
        self._model = model
        self._trainer = trainer
        self._ranks = ranks
        self._weight_dtype = weight_dtype
        self._agreed: Checksums = {}
        self.stored: Checksums = {}
        # What this rank has stored since the last step, which the job loses if it is loaded again.
        self._stored_alone: set[Slot] = set()
        self._epoch = 0
        self._dropped: set[Slot] = set()
        # Trained tensors that the call which raised Rejoined may not have written.
        self._unwritten: list[Slot] = []

    # ---- What the library has written

    def accept(self, slots: Collection[Slot]) -> None:
        """Note that these tensors hold the job's values."""
        places = self._model.shared.places
        checksums = self._model.checksums([slot for slot in slots if slot not in places])
        self._agreed |= checksums
        self.stored |= checksums

    def end_step(self) -> None:
        """Take in a step's weights."""
        self._forget_lost_stores()
        self._stored_alone.clear()
        self._model.shared.end_step(self._model.trained)
        self.accept(self._model.trained)

    def catch_up(self) -> None:
        """After Rejoined: give the job's values to the tensors that the call could not write."""
        model = self._model
        model.accept(model.trained)
        moved = model.shared.find_edited()
        moved += [slot for slot in model.trained if not (slot.staged or slot.is_bound())]
        moved += self._unwritten
        self._unwritten = []
        model.shared.evict(moved)
        stale = [*dict.fromkeys(moved), *model.bind_writable()]
        for slot, master in fetch_weights(self._trainer, stale):
            slot.write(self._as_sent(slot, master))
        model.bind_trained()
        model.accept(model.bind_untrained(slot for slot in stale if slot not in model.trained))
        model.shared.move_to_new_region(model.trained)
        self.accept({*model.trained, *stale})

    def _as_sent(self, slot: Slot, master: Tensor) -> Tensor:
        """Return what a trainer gets of a master."""
        wire_dtype = self._weight_dtype if slot.can_train else None
        return master.to(wire_dtype or master.dtype).to(slot.device, slot.dense.dtype)

    # ---- Trained tensors

    def bind_trained(self) -> None:
        """Make every trained parameter's `dense`, or else its place in the region, its value."""
        shared = self._model.shared
        leaving = [slot for slot in shared.places if slot not in self._model.trained]
        if leaving := [*dict.fromkeys(leaving + shared.find_edited())]:
            ranges = [(shared.places[slot], slot.range[1]) for slot in leaving]
            found = self._trainer.checksums(ranges, self._model.device)
            self._agreed.update(zip(leaving, found, strict=True))
            self.stored.update(zip(leaving, found, strict=True))
            shared.evict(leaving)
        self._model.bind_trained()

    def _checksum_trained(self) -> Checksums:
        """Return those of the trained parameters that may have changed."""
        self.bind_trained()
        places = self._model.shared.places
        return self._model.checksums([slot for slot in self._model.trained if slot not in places])

    def agree(self) -> list[Slot]:
        """Return the trained parameters that every rank has edited alike, for `assign`.

        Raises:
            Invalid: On every rank, if the ranks have drifted apart.
            Overruled: If only this newcomer has.
        """
        model = self._model
        current = self._checksum_trained()
        if model.trained_elsewhere and self._ranks.are_several:
            others = model.trained_elsewhere - model.find_foreign() - model.trained.keys()
            current |= model.checksums(model.bind_untrained(others))
        self._forget_lost_stores()
        edited = _differing(current, self._agreed)
        agreed = self._compare(edited) if edited and self._ranks.are_several else edited
        for slot, checksum in edited.items():
            if slot not in model.trained:
                self._agreed[slot] = checksum
            elif slot not in agreed:
                self._agreed[slot] = self.stored[slot] = checksum
        if edited:
            model.shared.note_edit()
        self._take_back_stores(current)
        return [slot for slot in agreed if slot in model.trained]

    def are_shared_on_sitting_out(self) -> bool:
        """Whether every rank of the last step is sitting out now, with this rank's edits."""
        if not (edited := self.take_back_stores()):
            return False
        answer = self._ranks.compare(Topic.WEIGHTS_ON_SITTING_OUT, _describe(edited))
        expected = len(self._trainer.last_step.ranks) or self._trainer.world_size
        return answer.counts and answer.is_unanimous and answer.rank_count >= expected

    def _compare(self, edited: Checksums) -> Checksums:
        if self._ranks.is_unanimous(Topic.WEIGHTS, _describe(edited)):
            return edited
        # Adding a rank's own perturbation and taking it away again, as SAM may, leaves rounding.
        edited = self._beyond_rounding(edited)
        if not edited:
            return edited
        answer = self._ranks.compare(Topic.WEIGHTS_BEYOND_ROUNDING, _describe(edited))
        if answer.is_unanimous and _describe(edited) in answer.values.values():
            return edited
        if not answer.counts:
            self._unwritten = list(edited)
            raise Overruled
        return self._ranks.fail(self._explain_drift(answer))

    def _beyond_rounding(self, edited: Checksums) -> Checksums:
        """Return the edits that take a tensor further from the job's value than rounding would."""
        beyond = dict(edited)
        candidates = [slot for slot in edited if slot.can_train and slot.elements]
        for slot, master in fetch_weights(self._trainer, candidates):
            if slot in self._stored_alone and slot in self._model.trained:
                continue  # the job's value is this rank's own edit
            theirs = self._as_sent(slot, master).float()
            # A perturbation of up to the tensor's mean size leaves this much in an element.
            sizes = theirs.abs()
            limits = torch.finfo(slot.dense.dtype).eps * (sizes + sizes.mean() / 2)
            limits += torch.finfo(torch.float32).eps * (1 + sizes.max())
            if ((slot.dense - theirs).abs() <= limits).all():
                del beyond[slot]
        return beyond

    def _explain_drift(self, answer: Comparison) -> str:
        edits = {rank: set(unpack(_EDIT, value)) for rank, value in answer.values.items()}
        if answer.silent_rank is not None:
            edits[answer.silent_rank] = set()
        first, second = sorted(edits)[:2]
        differing = edits[first] ^ edits[second] or edits[first]
        slot = self._model.parameters[min(differing)[0]]
        found = f"ranks {first} and {second} have drifted apart: they hold different values of "
        if slot not in self._model.trained:
            return (
                f"{found}{slot.name}, which gets gradients but is not in this optimizer, so "
                "nothing averages them; wrap its optimizer too, as a job of its own, or call "
                "reduce_gradients() before it steps, or push_weights() to take the lowest rank's"
            )
        return (
            f"{found}{slot.name}, which was changed outside the optimizer; make the same edit on "
            "every rank, or call push_weights() on every rank to take the lowest rank's. If "
            "another optimizer steps it, wrap that one too"
        )

    def assign(self, slots: list[Slot]) -> None:
        """Make the lowest rank's values of these trained parameters the job's, and every rank's."""
        with self._sending(slots) as values:
            self._trainer.push_weights(self._model.lend(values, selected=slots))
        for slot in slots:
            if values[slot] is not slot.dense:
                slot.dense.data.copy_(values[slot])
        # A newcomer that is the lowest rank sits the round out, and is then sent every weight.
        written = self._model.trained if self._trainer.declined else slots
        self._model.accept(written)
        self.accept(written)

    @contextlib.contextmanager
    def _sending(self, slots: Iterable[Slot]) -> Iterator[dict[Slot, Tensor]]:
        """Yield the values to send. Elements that were not edited keep the bits the wire drops."""
        # A call that ends in Rejoined writes what it was lent, so another optimizer's are copied.
        foreign = self._model.find_foreign()
        values = {slot: slot.dense.clone() if slot in foreign else slot.dense for slot in slots}
        is_narrow = self._weight_dtype not in (None, torch.float32)
        trained = (slot for slot in values if is_narrow and slot in self._model.trained)
        rounded = [slot for slot in trained if slot.dense.dtype is torch.float32]
        for slot, master in fetch_weights(self._trainer, rounded):
            is_unedited = self._as_sent(slot, master) == slot.dense
            values[slot] = torch.where(is_unedited, master.to(slot.device), slot.dense)
        try:
            yield values
        except Rejoined:
            self._unwritten = rounded
            raise

    # ---- Stores, in which no other rank takes part

    def find_unstored(self, slots: Iterable[Slot]) -> Checksums:
        """Return the checksums of those untrained tensors whose values the job does not have."""
        self._forget_lost_stores()
        return _differing(self._model.checksums(self._model.bind_untrained(slots)), self.stored)

    def store_frozen(self) -> None:
        """Before a step: bring the job's frozen parameters up to date. The step carries buffers."""
        model = self._model
        if not self._trainer.is_lowest or not (model.untrained or model.buffers):
            return
        unfit = {s for s in model.untrained + model.buffers if not s.fits(find_untrained(s))}
        self._store(self.find_unstored(model.untrained), dropped=unfit - self._dropped)
        self._dropped = unfit

    def store_untrained(self) -> None:
        """Before a save or on leaving: bring the frozen parameters and the buffers up to date."""
        if self._trainer.is_lowest:
            self._store(self.find_unstored(self._model.untrained + self._model.buffers))

    def store_trained(self, *, if_unanimous: bool) -> None:
        """Give the job this rank's edits now. The next step still compares them."""
        current = self._checksum_and_take_back()
        unstored = _differing(current, self.stored)
        if unstored and if_unanimous:
            # Every rank must propose the same tensors, whatever it has stored by itself.
            unstored |= _differing(current, self._agreed)
        self._store(unstored, unanimous=if_unanimous)

    def find_unstored_trained(self) -> Checksums:
        """Return the checksums of the trained parameters whose values the job does not have."""
        return _differing(self._checksum_and_take_back(), self.stored)

    def take_back_stores(self) -> Checksums:
        """Undo the stores of weights that have been put back, and return this rank's edits."""
        return _differing(self._checksum_and_take_back(), self._agreed)

    def _checksum_and_take_back(self) -> Checksums:
        current = self._checksum_trained()
        self._forget_lost_stores()
        self._take_back_stores(current)
        return current

    def _take_back_stores(self, current: Checksums) -> None:
        """A script may save while other weights are swapped in, and then put the job's back."""
        self._store(
            {
                slot: checksum
                for slot, checksum in _differing(current, self.stored).items()
                if slot in self._model.trained and checksum == self._agreed.get(slot)
            }
        )

    def _store(
        self, checksums: Checksums, *, dropped: Collection[Slot] = (), unanimous: bool = False
    ) -> None:
        if not (checksums or dropped):
            return
        name = digest(_describe(checksums | dict.fromkeys(dropped, 0)))
        with self._sending(checksums) as values:
            loan = self._model.lend(values, selected=checksums)
            self._trainer.store(loan, self._model.flags(dropped), name, unanimous=unanimous)
        if self._trainer.declined:
            return
        self._forget_lost_stores()
        self.stored |= checksums
        self._stored_alone.update(checksums)
        for slot in dropped:
            self.stored.pop(slot, None)

    def _forget_lost_stores(self) -> None:
        """The shards may have been restarted from a checkpoint of this step that lacks them."""
        if self._epoch != self._trainer.epoch:
            self._epoch = self._trainer.epoch
            for slot in self._stored_alone:
                self.stored.pop(slot, None)


def _differing(current: Checksums, before: Mapping[Slot, int]) -> Checksums:
    if current.items() <= before.items():
        return {}
    return {slot: checksum for slot, checksum in current.items() if checksum != before.get(slot)}


def _describe(edited: Checksums) -> bytes:
    return pack(_EDIT, sorted((slot.index, checksum) for slot, checksum in edited.items()))
