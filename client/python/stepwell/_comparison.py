"""Comparisons among the ranks, through the lead: their topics, and the form of their values."""

import enum
import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from stepwell._errors import Invalid
from stepwell._library import MAX_COMPARED_BYTES
from stepwell._trainer import Comparison, Loan, Trainer

_DIGEST_BYTES = 8


class Topic(enum.IntEnum):
    """In the order in which a step reaches them, since the lead answers the lowest first."""

    BUFFERS = 1
    NEEDED_BUFFERS = 2
    BUFFER_BYTES = 3
    GRADIENTS = 4
    WEIGHTS = 5
    WEIGHTS_BEYOND_ROUNDING = 6
    STATE = 7
    SCHEDULE = 8


class Ranks:
    """The other trainers. A comparison returns once each of them is in some call."""

    def __init__(self, trainer: Trainer, lend: Callable[[], Loan]) -> None:
        self._trainer = trainer
        self._lend = lend
        self.own = trainer.rank
        self.are_several = trainer.world_size > 1

    def compare(self, topic: Topic, value: bytes) -> Comparison:
        return self._trainer.compare(self._lend(), topic, value)

    def fail(self, message: str) -> NoReturn:
        """Raise Invalid here and in the call that each other rank is in. All stay members."""
        self._trainer.compare(self._lend(), Topic.STATE, b"", objection=message)
        raise Invalid(message)


def pack(layout: struct.Struct, rows: Iterable[tuple[Any, ...]]) -> bytes:
    """Return as many rows as a value can hold, and then a digest of them all."""
    whole = b"".join(layout.pack(*row) for row in rows)
    kept = (MAX_COMPARED_BYTES - _DIGEST_BYTES) // layout.size * layout.size
    return whole[:kept] + digest(whole).to_bytes(_DIGEST_BYTES, "little")


def unpack(layout: struct.Struct, value: bytes) -> Iterator[tuple[Any, ...]]:
    return layout.iter_unpack(value[:-_DIGEST_BYTES])


def digest(value: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(value, digest_size=_DIGEST_BYTES).digest(), "little")
