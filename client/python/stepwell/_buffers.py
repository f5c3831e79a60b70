"""Buffers, as under DDP: each rank takes the lowest rank's before a forward pass.

A step carries the persistent buffers that have changed, since the job stores them. The other ranks
receive them in copies, which the next forward pass puts in place. That pass then compares all the
buffers among the ranks, and sends through the lead any that still differ.

Only a pass in training mode with gradients waits for the other ranks, so that one rank may evaluate
alone. Any other gets what the last step brought. So where such passes train or change buffers, the
step brings those that are not persistent too. If Stepwell saw no forward pass since the last step,
the step itself writes the buffers.
"""

import ctypes
import struct
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stepwell import _torch
from stepwell._comparison import Ranks, Topic, digest, pack, unpack
from stepwell._edits import Checksums, Edits
from stepwell._library import MAX_COMPARED_BYTES, MAX_DISTINCT_VALUES
from stepwell._model import Model
from stepwell._names import Names
from stepwell._slot import Slot, as_stored, copy_into, from_stored, is_one_array
from stepwell._trainer import Trainer

_BUFFER = struct.Struct("<QQQ")  # a key for its name, shape and type; its checksum; its bytes
_KEY = struct.Struct("<Q")


class _Received(NamedTuple):
    """The lowest rank's values of a buffer that differs on this rank."""

    tensor: Tensor
    own_checksum: int
    values: Tensor


class Buffers:
    def __init__(
        self, names: Names, model: Model, trainer: Trainer, ranks: Ranks, edits: Edits
    ) -> None:
        self._model = model
        self._trainer = trainer
        self._ranks = ranks
        self._edits = edits
        self._ignores = names.make_filter()
        self._tables = [(prefix, _torch.buffer_table(module)) for prefix, module in names.modules]
        self.lent: dict[Slot, Tensor] = {}
        """What the coming step reads and writes."""
        self._copies: dict[Slot, Tensor] = {}
        self._at_step: Checksums = {}
        self._arrived: Checksums = {}
        self._arrived_uncarried: list[_Received] = []
        self._saw_forward = False
        self._saw_training = False
        self._saw_rollout = False
        self._is_due = True
        # A rollout is a pass in training mode under no_grad. This is a digest of the buffers at the
        # start of the first rollout since the last training pass.
        self._before_rollout: bytes | None = None

    @property
    def exist(self) -> bool:
        """A buffer that is None counts, since a forward pass may fill it."""
        names = (prefix + key for prefix, table in self._tables for key in table)
        return not all(map(self._ignores, names))

    # ---- With a step

    def prepare_step(self) -> None:
        model = self._model
        if not model.buffers:
            return
        carried = [slot for slot in model.buffers if slot not in model.aliases]
        self._at_step = self._edits.find_unstored(carried)
        self._arrived = {}
        if self._saw_forward:
            self.lent = {slot: self._copy(slot) for slot in self._at_step}
        else:
            # Every rank lends all, as it cannot know which ones the lowest has changed.
            slots = model.bind_untrained(carried) if self._ranks.are_several else self._at_step
            self.lent = {slot: slot.dense for slot in slots}

    def _copy(self, slot: Slot) -> Tensor:
        if slot not in self._copies:
            self._copies[slot] = torch.empty_like(slot.dense)
        return self._copies[slot].copy_(slot.dense)

    def send_uncarried(self) -> None:
        """Before a step: send the buffers that it will not carry, unless a forward pass will."""
        if not self._ranks.are_several or (self._saw_training and not self._saw_rollout):
            return
        carried = {id(slot.tensor) for slot in self._model.bind_untrained(self._model.buffers)}
        received = self._fetch([each for each in self._find_all() if id(each[1]) not in carried])
        if self._saw_forward:
            self._arrived_uncarried = received
        else:
            _write(received)

    def are_written_in_place(self) -> bool:
        return not any(slot.staged for slot in self.lent)

    def end_step(self) -> None:
        if self._trainer.last_step.applied:
            self._edits.stored |= self._at_step
            if not self._saw_forward:
                for slot in self.lent:
                    if slot.staged:
                        slot.write(slot.dense)
            elif not self._trainer.is_lowest:
                self._arrived = self._at_step
        self._at_step, self.lent = {}, {}
        self._saw_forward = self._saw_training = self._saw_rollout = False
        self._is_due, self._before_rollout = True, None

    def forget_step(self) -> None:
        """For when the buffers have been given the job's values in another way."""
        self._at_step, self._arrived, self._arrived_uncarried, self.lent = {}, {}, [], {}

    def install(self) -> None:
        """Put in place what the last step brought, but for what the script has changed since."""
        arrived, self._arrived = self._arrived, {}
        for slot, checksum in self._model.checksums(self._model.bind_untrained(arrived)).items():
            if checksum == arrived[slot]:
                slot.write(self._copies[slot])
        received, self._arrived_uncarried = self._arrived_uncarried, []
        checksums = self._model.checksum_tensors(each.tensor for each in received)
        _write(each for at, each in enumerate(received) if checksums[at] == each.own_checksum)

    # ---- With a forward pass

    def begin_forward(self, *, is_in_training_mode: bool, accumulates: bool) -> None:
        self._saw_forward = True
        if _torch.is_in_ddp_forward():
            self._arrived, self._saw_training = {}, True
            return
        self.install()
        if is_in_training_mode and torch.is_grad_enabled():
            if self._is_due and not self._were_alike_before_rollout():
                _write(self._fetch(list(self._find_all())))
            # DDP leaves the buffers alone between the passes of a `no_sync`.
            self._is_due, self._before_rollout, self._saw_training = not accumulates, None, True
        elif is_in_training_mode and self._is_due and self._before_rollout is None:
            checksums = self._checksums(_by_key(self._find_all()))
            self._before_rollout = _KEY.pack(digest(repr(checksums).encode()))
            self._saw_rollout = True

    def _were_alike_before_rollout(self) -> bool:
        """DDP sends the buffers before a pass under no_grad, and then not before the next pass."""
        before = self._before_rollout
        return bool(before and self._ranks.is_unanimous(Topic.BUFFERS_BEFORE_ROLLOUT, before))

    def _checksums(self, tensors: dict[int, Tensor]) -> dict[int, int]:
        return dict(zip(tensors, self._model.checksum_tensors(tensors.values()), strict=True))

    def _find_all(self) -> Iterator[tuple[str, Tensor]]:
        seen = {id(slot.tensor) for slot in self._model.aliases}
        for prefix, table in self._tables:
            for key, tensor in table.items():
                if tensor is None or id(tensor) in seen or self._ignores(prefix + key):
                    continue
                seen.add(id(tensor))
                if is_one_array(tensor) and tensor.device == self._model.device:
                    yield prefix + key, tensor

    def _fetch(self, named: list[tuple[str, Tensor]]) -> list[_Received]:
        """Return the lowest rank's values of the buffers that differ here.

        A buffer whose shape differs between ranks is left out. DDP would fail on it.
        """
        if not named:
            return []
        tensors = _by_key(named)
        own = self._checksums(tensors)
        rows = ((key, own[key], tensors[key].nbytes) for key in own)
        answer = self._ranks.compare(Topic.BUFFERS, pack(_BUFFER, rows))
        if len(answer.values) < 2 or not answer.counts:
            return []
        source = min(answer.values)
        if answer.silent_rank is not None and answer.silent_rank < source:
            return []
        theirs = {key: rest for key, *rest in unpack(_BUFFER, answer.values[source])}
        needed = {
            key for key, (checksum, _) in theirs.items() if own.get(key, checksum) != checksum
        }
        dense = {key: as_stored(tensor.detach()) for key, tensor in tensors.items()}
        fetched: list[_Received] = []
        # An answer lists only a few ranks' needs, so with many ranks this may take several turns.
        while True:
            answer = self._ranks.compare(Topic.NEEDED_BUFFERS, pack(_KEY, zip(sorted(needed))))
            keys = {key for value in answer.values.values() for (key,) in unpack(_KEY, value)}
            sizes = {key: theirs[key][1] for key in sorted(keys & theirs.keys())}
            if not sizes or (received := self._receive(source, sizes, dense)) is None:
                return fetched
            for key in needed & keys:
                values = received[key].clone().view(dense[key].dtype).view(dense[key].shape)
                fetched.append(_Received(tensors[key], own[key], values))
            needed -= keys
            if len(answer.values) < MAX_DISTINCT_VALUES:
                return fetched

    def _receive(
        self, source: int, sizes: dict[int, int], dense: dict[int, Tensor]
    ) -> dict[int, Tensor] | None:
        """Return the bytes of the source's buffers, or None if that rank has left the job."""
        whole = bytearray()
        if self._trainer.rank == source:
            for host in (dense[key].cpu() for key in sizes):
                whole += ctypes.string_at(host.data_ptr(), host.nbytes)
        received = bytearray()
        for first in range(0, sum(sizes.values()), MAX_COMPARED_BYTES):
            part = bytes(whole[first : first + MAX_COMPARED_BYTES])
            values = self._ranks.compare(Topic.BUFFER_BYTES, part).values
            if not values.get(source):
                return None
            received += values[source]
        parts = torch.frombuffer(received, dtype=torch.uint8).split(list(sizes.values()))
        return dict(zip(sizes, parts, strict=True))


def _write(received: Iterable[_Received]) -> None:
    for tensor, _, values in received:
        copy_into(tensor, from_stored(values, tensor.dtype))


def _by_key(named: Iterable[tuple[str, Tensor]]) -> dict[int, Tensor]:
    return {digest(f"{name} {each.dtype} {each.shape}".encode()): each for name, each in named}


class ForwardWatch:
    """Calls a function before each forward pass of a model, with the module that is called.

    A hook on the model would be copied and pickled with it, and torch.compile would trace it. So
    this uses the hook that all modules share, which also sees a wrapper that torch.compile made.
    The hook is out while the model runs, so that the modules inside pay nothing.
    """

    def __init__(self, model: nn.Module, before_forward: Callable[[nn.Module], None]) -> None:
        self._roots = weakref.WeakSet(_find_roots(model))
        self._before_forward = before_forward
        self._after_forward: RemovableHandle | None = None
        self._key = -id(self)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        self._arm()

    def release(self) -> None:
        self._arm()
        del _torch.global_forward_pre_hooks()[self._key]

    def _arm(self, *_: object) -> None:
        if self._after_forward is not None:
            self._after_forward.remove()
        _torch.global_forward_pre_hooks()[self._key] = self._hear

    def _hear(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        if _torch.without_compilation(module) not in self._roots or _is_no_ordinary_pass():
            return
        _torch.global_forward_pre_hooks().pop(self._key, None)
        self._after_forward = module.register_forward_hook(self._arm, always_call=True)
        self._before_forward(module)


def _find_roots(module: nn.Module) -> Iterator[nn.Module]:
    """Yield what a script would wrap in DDP: the model or, if that has no forward, its parts."""
    if child := _torch.wrapped_child(module):
        yield from _find_roots(getattr(module, child))
    elif type(module).forward is not nn.Module.forward:
        if any(map(_torch.buffer_table, module.modules())):
            yield module
    else:
        for part in module.children():
            yield from _find_roots(part)


def _is_no_ordinary_pass() -> bool:
    """True of a pass that is recomputed, transformed, traced or captured."""
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or _torch.current_backward() != -1 or _torch.is_transformed():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
