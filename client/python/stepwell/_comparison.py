"""Comparisons of values among the ranks, made through the lead: their topics and encoding."""

import enum
import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from stepwell._errors import Invalid
from stepwell._library import MAX_COMPARED_BYTES
from stepwell._trainer import BorrowedBuffers, Comparison, Trainer

_DIGEST_BYTES = 8


class Topic(enum.IntEnum):
    """What is compared. The lead answers the lowest topic first, so these are in a step's order."""

    WEIGHTS_ON_SITTING_OUT = enum.auto()
    USED_GRADIENTS = enum.auto()
    BUFFERS_BEFORE_ROLLOUT = enum.auto()
    BUFFERS = enum.auto()
    NEEDED_BUFFERS = enum.auto()
    BUFFER_BYTES = enum.auto()
    SETTINGS = enum.auto()
    PERTURBED_WEIGHTS = enum.auto()
    DROPPED_GRADIENTS = enum.auto()
    EARLIER_GRADIENTS = enum.auto()
    GRADIENTS = enum.auto()
    WEIGHTS = enum.auto()
    WEIGHTS_BEYOND_ROUNDING = enum.auto()
    TRAINER_SIDE_STATE = enum.auto()
    STATE = enum.auto()
    OPTIONS = enum.auto()
    CHANGED_ENTRIES = enum.auto()
    TRAINER_CONTROL = enum.auto()


class NewcomerDeclined(Exception):
    """This trainer has just joined, and its edits differ from those of the established members."""


class Ranks:
    """Compares values with the other trainers. A comparison returns once each is in some call."""

    def __init__(self, trainer: Trainer, lend: Callable[[], BorrowedBuffers]) -> None:
        self._trainer = trainer
        self._lend = lend
        self.own = trainer.rank
        self.are_several = trainer.world_size > 1

    def compare(self, topic: Topic, value: bytes) -> Comparison:
        return self._trainer.compare(self._lend(), topic, value)

    def is_unanimous(self, topic: Topic, value: bytes) -> bool:
        """Whether every trainer that counts gives this very value."""
        answer = self.compare(topic, value)
        return answer.is_unanimous and value in answer.values.values()

    def check_settings(self, settings: str, remedy: str, *, of_newcomers: bool) -> None:
        """Raise Invalid on every rank if another has other settings for the call that it is making.

        A trainer that has just joined checks its own settings only with `of_newcomers`.
        """
        answer = self.compare(Topic.SETTINGS, settings.encode())
        if not (answer.counts or of_newcomers):
            return
        for rank, theirs in answer.values.items():
            if theirs != settings.encode():
                self.fail(
                    f"rank {self.own} has {settings}, and rank {rank} has "
                    f"{theirs.decode(errors='replace')}; {remedy}"
                )

    def fail(self, message: str) -> NoReturn:
        """Raise Invalid here and in the call that each other rank is making. All stay members."""
        self._trainer.compare(self._lend(), Topic.STATE, b"", objection=message)
        raise Invalid(message)


def pack(layout: struct.Struct, rows: Iterable[tuple[Any, ...]]) -> bytes:
    """Encode as many rows as a compared value can hold, followed by a digest of all the rows."""
    whole = b"".join(layout.pack(*row) for row in rows)
    kept = (MAX_COMPARED_BYTES - _DIGEST_BYTES) // layout.size * layout.size
    return whole[:kept] + digest(whole).to_bytes(_DIGEST_BYTES, "little")


def unpack(layout: struct.Struct, value: bytes) -> Iterator[tuple[Any, ...]]:
    return layout.iter_unpack(value[:-_DIGEST_BYTES])


def digest(value: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(value, digest_size=_DIGEST_BYTES).digest(), "little")
