"""Moves the state of the optimizers that run in the trainers to the job, and back.

The job holds that state as named tensors, one of which is JSON that says what the others are. Each
call that changes those optimizers' weights carries their state too, so the job never has one
without the other.
"""

import contextlib
import ctypes
import dataclasses
import json
import math
import pickle
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell import _library
from stepwell._comparison import NewcomerDeclined, Ranks, Topic, digest
from stepwell._encoding import Decoder, Encoder, Json, NotPlain
from stepwell._errors import Invalid, Unsupported
from stepwell._model import Model
from stepwell._optimizer_values import OptimizerValues, Place, Values
from stepwell._tensor_binding import DTYPES, is_one_array
from stepwell._trainer import BorrowedBuffers, Trainer
from stepwell._trainer_side_layout import (
    ANOTHER_JOB,
    ClassName,
    Layout,
    check_classes,
    check_layout,
    count_levels,
)

_INDEX_NAME = "optimizer.json"
_FORMAT_VERSION = 1

Fingerprints = dict[str, str]
"""For the path of each value, a text that changes when the value does."""


class _Item(NamedTuple):
    """One encoded value of one optimizer."""

    optimizer: int
    place: Place
    path: str
    encoded: Json
    """The place and the value."""
    tensors: list[str]
    """The names of the tensors that no earlier item has."""


@dataclasses.dataclass
class Snapshot:
    """Encoded values. The tensors are the optimizers' own, so it lasts only until they step."""

    items: list[_Item]
    tensors: dict[str, Tensor]
    fingerprints: Fingerprints | None = None
    """They are kept once they are known, since finding them reads every tensor."""


class Fetched(NamedTuple):
    """The job's state, in host memory."""

    contents: dict[str, Any]
    """The JSON, or nothing if the job has no state."""
    tensors: dict[str, Tensor]

    @property
    def store_id(self) -> str | None:
        """Names the store by which one rank wrote it between two rounds, if one did."""
        return self.contents.get("store_id")


class TrainerSideState:
    """The state of a job's optimizers that run in the trainers, of which it may have none."""

    def __init__(self, states: Sequence[OptimizerValues], model: Model, trainer: Trainer) -> None:
        self.states = states
        self._model = model
        self._trainer = trainer
        # These are the values from before any step, for a rollback to then. `state` is not among
        # them, because a job is given any that the optimizers have at its start.
        snapshot = self._encode(state.read_all() | state.read_extras() for state in states)
        copies = {name: each.to("cpu", copy=True) for name, each in snapshot.tensors.items()}
        self._initial = Snapshot(snapshot.items, copies)
        # The state as of the last round, and as this rank last knew the job to have it. They are
        # None while the job has an older state, because nothing could read it.
        self._agreed: Fingerprints | None = None
        self._stored: Fingerprints | None = None
        self._classes = [[ClassName.of(type(part)) for part in state.parts] for state in states]
        # The layouts that this trainer has sent. It may go back to one, although the script has
        # moved a group since.
        self._sent_layouts: list[Layout] = []
        # A restored layout with its levels, while the script has yet to add some of its groups.
        self._awaited: tuple[Layout, list[int]] | None = None

    def __bool__(self) -> bool:
        return bool(self.states)

    @property
    def is_in_job(self) -> bool:
        """Whether the job has the state of the last step."""
        return self._agreed is not None

    @property
    def has_entries(self) -> bool:
        """Whether any optimizer has something in its `state`, or weights of its own."""
        places = (place for state in self.states for place in state.read_own())
        return any(place.kind in ("state", "master") for place in places)

    @property
    def seems_trained(self) -> bool:
        """Whether any `state` has what a step, or a load, leaves and a constructor does not."""
        entries = (item for state in self.states for item in state.read_own().items())
        return any(_is_learned(value, at.key) for at, value in entries if at.kind == "state")

    def _exist(self) -> bool:
        """Whether the optimizers do, as they may not in a close by the garbage collector."""
        return all(state.exists for state in self.states)

    # ---- Encoding

    def _name_parameters(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return every parameter by a name that all ranks give it, and the names of the job's."""
        named = {}
        for index, state in enumerate(self.states):
            for position, parameter in enumerate(state.find_parameters()):
                if self._model.binding_of(parameter) is None:
                    named[f"optimizer.{index}/parameter.{position}"] = parameter
        weights = {binding.name: binding.tensor for binding in self._model.parameters}
        return named | weights, list(weights)

    def _find_layout(self) -> Layout:
        """Return the optimizers' groups, followed by any that the script has yet to add again."""
        names = {id(tensor): name for name, tensor in self._name_parameters()[0].items()}
        layout = [
            [[names[id(each)] for each in group["params"]] for group in state.parts[0].param_groups]
            for state in self.states
        ]
        if self._awaited:
            present = {name for groups in layout for group in groups for name in group}
            for groups, stored in zip(layout, self._awaited[0], strict=True):
                groups += [[n for n in each if n not in present] for each in stored[len(groups) :]]
        return layout

    def check_added_groups(self) -> None:
        """Refuse groups that the script has added since a restore in another order than before."""
        if self._awaited:
            layout, levels = self._awaited
            check_layout(layout, self._find_layout(), levels)
            self._await_groups(layout, levels)

    def _await_groups(self, layout: Layout, levels: list[int]) -> None:
        pairs = zip(self.states, layout, strict=True)
        lacks_some = any(len(state.parts[0].param_groups) < len(groups) for state, groups in pairs)
        self._awaited = (layout, levels) if lacks_some else None

    def _encode(self, values: Iterable[Values], *, is_strict: bool = False) -> Snapshot:
        """Encode each optimizer's values. One that is not plain is left out, unless `is_strict`."""
        if not self._exist():
            raise Invalid("the wrapped optimizer is gone; close() before you drop the optimizers")
        encoder, items = Encoder(*self._name_parameters()), []
        for index, own in enumerate(values):
            for place, value in own.items():
                path = f"optimizer.{index}{place.describe(encoder.name_key(place.key))}"
                encoded: Json
                try:
                    encoded = [encoder.encode_key(place.key, path), encoder.encode(value, path)]
                except NotPlain as error:
                    if is_strict:
                        raise _refuse(self.states[index], error) from None
                    encoded = _describe_unheld(self.states[index], error)
                items.append(_Item(index, place, path, encoded, encoder.take_new_names()))
        return Snapshot(items, encoder.tensors)

    def capture(self) -> Snapshot:
        """Return the state as it is now, or raise Unsupported if the job could not hold it."""
        return self._encode((state.read_own() for state in self.states), is_strict=True)

    def _fingerprint(self, snapshot: Snapshot) -> Fingerprints:
        """Fingerprint every value but the mode, which matters only when it changes the weights."""
        if snapshot.fingerprints is not None:
            return snapshot.fingerprints
        tensors, device = snapshot.tensors, self._model.device
        on_device = [name for name in tensors if tensors[name].device == device]
        checksums = {name: _checksum(tensors[name]) for name in tensors.keys() - set(on_device)}
        found = self._model.checksum_tensors(tensors[name] for name in on_device)
        checksums.update(zip(on_device, found, strict=True))
        snapshot.fingerprints = {
            item.path: repr((item.encoded, [checksums[name] for name in item.tensors]))
            for item in snapshot.items
            if not item.place.is_mode and item.encoded is not None
        }
        return snapshot.fingerprints

    def describe(self) -> bytes:
        """Return a value that changes when the state does."""
        modes = [state.mode for state in self.states]
        return repr((modes, self._fingerprint(self.capture()))).encode()

    # ---- Changes

    def fingerprint_others(self) -> Fingerprints:
        """Fingerprint the values that are not known to be the optimizers' own, for `claim`."""
        return self._fingerprint(self._encode(state.read_others() for state in self.states))

    def claim_changed(self, before: Fingerprints) -> None:
        """Count as the optimizers' own each value that their steps have changed since `before`."""
        snapshot = self._encode(state.read_others() for state in self.states)
        changed = _differing(self._fingerprint(snapshot), before)
        for item in snapshot.items:
            if item.path in changed and item.encoded is not None:
                self.states[item.optimizer].claim([item.place])

    def digest_changed_entries(self, snapshot: Snapshot) -> list[int]:
        """Digest, for each optimizer, which entries of `state` are new since the last round."""
        changed = _differing(self._fingerprint(snapshot), self._agreed or {})
        paths: list[list[str]] = [[] for _ in self.states]
        for item in snapshot.items:
            if item.place.kind == "state" and item.path in changed:
                paths[item.optimizer].append(item.path)
        return [digest(repr(sorted(each)).encode()) for each in paths]

    def _find_edits(self) -> Fingerprints:
        """Return the values that the script has changed since the last round."""
        if self._agreed is None:
            return {}
        return _differing(self._fingerprint(self.capture()), self._agreed)

    @property
    def is_unstored(self) -> bool:
        """Whether the script has changed the state since this rank last gave or got it."""
        if not self.states or self._stored is None or not self._exist():
            return False
        return self._fingerprint(self.capture()) != self._stored

    def agree_on_edits(self, ranks: Ranks) -> bool:
        """Return whether the script has changed the state, which all ranks must have done alike.

        Raises as `Edits.agree` does if they have not.
        """
        edits = self._find_edits()
        if edits and ranks.are_several:
            value = str(digest(repr(edits).encode())).encode()
            answer = ranks.compare(Topic.TRAINER_SIDE_STATE, value)
            if answer.is_unanimous and value in answer.values.values():
                return True
            if not answer.counts:
                raise NewcomerDeclined
            ranks.fail(
                f"{next(iter(edits))} was changed outside the step on rank {ranks.own}, and not in "
                "the same way on every other; make the same change on every rank, after "
                "reduce_gradients() if it uses .grad, or call push_weights() on every rank to take "
                "the lowest rank's"
            )
        return bool(edits)

    # ---- To the job

    @contextlib.contextmanager
    def sending(
        self, borrowed: BorrowedBuffers, snapshot: Snapshot | None = None, *, alone: bool = False
    ) -> Iterator[BorrowedBuffers]:
        """Yield `borrowed` with the state added, for one call. `alone` is for a store."""
        if not self.states:
            yield borrowed
            return
        snapshot = snapshot or self.capture()
        fingerprints = self._fingerprint(snapshot)
        index = self._write_index(snapshot)
        index["store_id"] = secrets.token_hex(8) if alone else None
        if index["layout"] not in self._sent_layouts:
            self._sent_layouts.append(index["layout"])
        text = bytearray(json.dumps(index, separators=(",", ":"), allow_nan=False).encode())
        tensors = {_INDEX_NAME: torch.frombuffer(text, dtype=torch.uint8), **snapshot.tensors}
        yield _add_state(borrowed, tensors, self._model.device)
        if not alone:
            self._agreed = self._stored = fingerprints
        elif not self._trainer.declined:
            self._stored = fingerprints

    def note_unsent_step(self) -> None:
        self._agreed = self._stored = None

    def _write_index(self, snapshot: Snapshot) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "classes": self._classes,
            "layout": self._find_layout(),
            "device": self._model.device.type,
            "values": [
                [item.optimizer, item.place.part, item.place.kind, item.place.group, *item.encoded]
                for item in snapshot.items
                if isinstance(item.encoded, list)
            ],
        }

    # ---- From the job

    @contextlib.contextmanager
    def fetching(self) -> Iterator[Fetched]:
        """Yield the job's state, whose memory lasts until the body ends."""
        with self._trainer.fetch_optimizer_state() as described:
            tensors = {each.name.decode(errors="replace"): _view(each) for each in described}
            yield Fetched(self._read_index(tensors) if tensors else {}, tensors)

    def _read_index(self, tensors: Mapping[str, Tensor]) -> Any:
        """Return the JSON, after a check that it is of these optimizers."""
        with _reading():
            text = tensors[_INDEX_NAME]
            index = json.loads(ctypes.string_at(text.data_ptr(), text.nbytes))
            if index["version"] != _FORMAT_VERSION:
                raise ValueError(f"its version is {index['version']!r}")
            check_classes(index["classes"], self._classes)
            if index["layout"] not in self._sent_layouts:
                self._await_groups(index["layout"], levels := count_levels(index))
                check_layout(index["layout"], self._find_layout(), levels)
        return index

    def restore(self, fetched: Fetched) -> None:
        """Give the optimizers the job's state, in place of their own."""
        self._write(fetched)
        self._agreed = self._stored = self._fingerprint(self.capture())

    def drop(self) -> None:
        """Empty the optimizers' state, which is ahead of a job that is out of reach."""
        self._write(Fetched({}, {}))
        for state in self.states:
            state.is_lost = True

    def _write(self, fetched: Fetched) -> None:
        reusable = self._encode(state.read_own() for state in self.states).tensors
        with _reading():
            # The job's values come second, since both may go into the same memory.
            initial = self._decode(
                self._write_index(self._initial), self._initial.tensors, reusable
            )
            values = self._decode(fetched.contents, fetched.tensors, reusable)
            for state, own, before in zip(self.states, values, initial, strict=True):
                state.write(own, before)

    def _decode(
        self, index: Mapping[str, Any], tensors: dict[str, Tensor], reusable: dict[str, Tensor]
    ) -> list[Values]:
        values: list[Values] = [{} for _ in self.states]
        if index:
            parameters, _ = self._name_parameters()
            decoder = Decoder(tensors, parameters, self._model.device, index["device"], reusable)
            for optimizer, part, kind, group, key, value in index["values"]:
                place = Place(part, kind, decoder.decode(key), group)
                values[optimizer][place] = decoder.decode(value)
        return values


def _differing(current: Fingerprints, before: Fingerprints) -> Fingerprints:
    """Return the new fingerprints. That of a value which is gone is empty."""
    paths = sorted(current.keys() | before.keys())
    return {path: current.get(path, "") for path in paths if current.get(path) != before.get(path)}


def _describe_unheld(state: OptimizerValues, error: NotPlain) -> str | None:
    """Return a text that changes with a value which the job cannot hold, so a change is refused.

    Code, such as a compiled function, is no state, and gives None.
    """
    if callable(error.value):
        return None
    # An object with attributes is read through those. Others, such as NumPy's arrays and random
    # generators, show their contents only to pickle, and may be what a class's `state_dict` saves.
    if not (hasattr(error.value, "__dict__") or state.read_extras()):
        with contextlib.suppress(Exception):
            return f"{error} {zlib.crc32(pickle.dumps(error.value))}"
    return str(error)


def _is_learned(value: object, parameter: object) -> bool:
    """Whether an entry has a tensor of numbers that is neither a constant nor its parameter."""
    if isinstance(value, dict | list | tuple):
        contents = value.values() if isinstance(value, dict) else value
        return any(_is_learned(each, parameter) for each in contents)
    if not (isinstance(value, Tensor) and is_one_array(value)):
        return False
    if not (value.is_floating_point() or value.is_complex()):
        return False
    value = value.detach()
    is_copy = isinstance(parameter, Tensor) and torch.equal(value, parameter.detach().to(value))
    return not is_copy and bool((value != value.flatten()[:1]).any())


def _checksum(tensor: Tensor) -> int:
    """Return a checksum of a dense tensor that is not on the trainer's device."""
    host = tensor.cpu()
    return zlib.crc32((ctypes.c_char * host.nbytes).from_address(host.data_ptr() or _library.EMPTY))


def _add_state(
    borrowed: BorrowedBuffers, tensors: Mapping[str, Tensor], device: torch.device
) -> BorrowedBuffers:
    reachable = {name: t if t.device == device else t.cpu() for name, t in tensors.items()}
    described = [
        _library.StateTensor(
            name=name.encode(),
            shape=(ctypes.c_uint64 * tensor.ndim)(*tensor.shape),
            dimensions=tensor.ndim,
            dtype=DTYPES[tensor.dtype],
            on_device=tensor.is_cuda,
            data=tensor.data_ptr() or _library.EMPTY,
        )
        for name, tensor in reachable.items()
    ]
    borrowed.arrays.optimizer_state = (_library.StateTensor * len(described))(*described)
    borrowed.arrays.optimizer_state_count = len(described)
    return borrowed._replace(owners=(borrowed.owners, reachable, described))


def _view(described: _library.StateTensor) -> Tensor:
    dtype = next(dtype for dtype, number in DTYPES.items() if number == described.dtype)
    shape = described.shape[: described.dimensions] if described.dimensions else []
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * size).from_address(described.data)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _refuse(state: OptimizerValues, error: NotPlain) -> Unsupported:
    return Unsupported(
        f"the job cannot hold the state of {state.class_names}, since {error}; keep only tensors, "
        "numbers, strings and None there, in any lists, tuples and dicts, and build other objects "
        "from those within the step"
    )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Enclose the reading of a state that a C trainer, or a later release, may have written."""
    try:
        yield
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise Invalid(
            f"the job's optimizer state does not fit these optimizers ({error!r}); use the "
            f"optimizers and the release of Stepwell that wrote it, or {ANOTHER_JOB}"
        ) from error
