"""Converts keywords to a stepwell_options, and refuses values that ctypes would silently change.

The library checks the rest, and fills each field left at zero from the environment.
"""

import math
from numbers import Integral, Real

import torch

from stepwell import _library
from stepwell._device import device_name
from stepwell._errors import Invalid, Unsupported
from stepwell._library import encode
from stepwell._tensor_binding import DTYPES, WIRE_DTYPES

# With a longer timeout, a deadline in nanoseconds would not fit 64 bits.
_LONGEST_TIMEOUT_SECONDS = 2**32


def make_options(
    *,
    rule: str,
    device: torch.device,
    address: str | None,
    rank: int | None,
    world_size: int | None,
    job: str | None,
    resume: bool | None,
    min_trainers: int | None,
    timeout: float,
    transport: str,
    gradient_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
) -> _library.Options:
    if resume not in (None, False, True):
        raise Invalid(f"resume is {resume!r}; give True or False")
    rank, world_size = _find_rank(rank, world_size)
    return _library.Options(
        rule=encode(rule),
        address=None if address is None else encode(address),
        job=None if job is None else encode(job),
        transport=encode(transport),
        rank=rank,
        world_size=world_size,
        resume=_library.RESUME[resume],
        gradient_dtype=_wire_dtype("gradient_dtype", gradient_dtype),
        weight_dtype=_wire_dtype("weight_dtype", weight_dtype),
        timeout_ms=timeout_ms(timeout),
        device=encode(device_name(device)),
        min_trainers=_min_trainers(min_trainers),
    )


def make_reader_options(
    *, address: str | None, job: str | None, timeout: float
) -> _library.Options:
    return _library.Options(
        address=None if address is None else encode(address),
        job=None if job is None else encode(job),
        # A reader has no rank, whatever its environment says.
        world_size=1,
        timeout_ms=timeout_ms(timeout),
    )


def read_limit(max_norm: float, norm_type: float) -> tuple[float, float]:
    try:
        return float(max_norm), float(norm_type)
    except (TypeError, ValueError, RuntimeError):
        raise Invalid(
            f"max_norm is a {type(max_norm).__name__} and norm_type a "
            f"{type(norm_type).__name__}; give numbers and no parameters, as in "
            "optimizer.clip_grad_norm_(1.0)"
        ) from None


def check_each_step(each_step: object) -> None:
    if not (each_step is None or callable(each_step)):
        raise Invalid(
            f"each_step is a {type(each_step).__name__}; give a function, as in "
            "optimizer.sit_out(scheduler.step)"
        )


def _find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size, or zeros to have the library read the environment."""
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 0
    given = f"rank is {rank!r} and world_size is {world_size!r}"
    if rank is None or world_size is None:
        raise Invalid(f"{given}; give both or neither")
    whole = all(isinstance(number, Integral) for number in (rank, world_size))
    if not (whole and 0 <= rank < world_size < 2**32):
        raise Invalid(f"{given}; give whole numbers with 0 <= rank < world_size")
    return int(rank), int(world_size)


def _min_trainers(count: int | None) -> int:
    if count is None:
        return 0
    if not (isinstance(count, Integral) and 0 < count < 2**32):
        raise Invalid(f"min_trainers is {count!r}; give a whole number from 1 to the world size")
    return int(count)


def _wire_dtype(keyword: str, dtype: torch.dtype | None) -> int:
    if dtype is None:
        return 0
    if dtype not in WIRE_DTYPES:
        raise Unsupported(f"{keyword} is {dtype!r}; give one of {WIRE_DTYPES}")
    return DTYPES[dtype]


def timeout_ms(seconds: float) -> int:
    if not (isinstance(seconds, Real) and 0 < seconds <= _LONGEST_TIMEOUT_SECONDS):
        raise Invalid(f"timeout is {seconds!r}; give a positive, finite number of seconds")
    return math.ceil(seconds * 1000)
