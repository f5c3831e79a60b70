"""The job's place in the data, between a stepwell_cursor and the plain values of a state dict."""

import ctypes
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from stepwell import _library
from stepwell._errors import Invalid

_NUMBERS = ("length", "seed", "data_epoch", "first")


def unpack_cursor(cursor: _library.Cursor) -> dict[str, Any] | None:
    """Return the cursor as plain values, or None if the job has never had a sampler."""
    if not cursor.length:
        return None
    used = cursor.used[: 2 * cursor.range_count] if cursor.range_count else []
    numbers = {name: getattr(cursor, name) for name in _NUMBERS}
    return {**numbers, "shuffle": cursor.shuffle, "used": used}


def pack_cursor(saved: object) -> _library.Cursor:
    """Undo unpack_cursor. This checks the types, and the library checks the values."""
    if not (isinstance(saved, Mapping) and saved.keys() == {*_NUMBERS, "shuffle", "used"}):
        raise _damaged("does not have the keys of a cursor")
    used = saved["used"]
    if not isinstance(used, list | tuple) or len(used) % 2:
        raise _damaged("has a 'used' that is not a list of pairs of positions")
    for number in (*(saved[name] for name in _NUMBERS), *used):
        if not (isinstance(number, Integral) and 0 <= int(number) < 2**64):
            raise _damaged(f"has {number!r} in place of a whole number that is not negative")
    if not saved["length"]:
        raise _damaged("is of a data set with no samples")
    return _library.Cursor(
        **{name: saved[name] for name in _NUMBERS},
        shuffle=bool(saved["shuffle"]),
        used=(ctypes.c_uint64 * len(used))(*used),
        range_count=len(used) // 2,
    )


def _damaged(fault: str) -> Invalid:
    return Invalid(f"the dict's 'cursor' {fault}; pass what an optimizer's state_dict() gave")
