"""Converts the progress that a trainer reports to and from a stepwell_progress."""

import ctypes
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

from stepwell import _library
from stepwell._errors import Invalid
from stepwell._library import encode, whole_number


class Progress(NamedTuple):
    """The arguments of a `set_progress`, as the job keeps them."""

    step_count: int
    """The job's step count when this progress was set."""
    batches: int
    metrics: dict[str, float]
    smaller_is_better: bool
    extra: bytes
    experiment: str | None
    trial: str | None


def pack_progress(
    *,
    batches: int,
    metrics: Mapping[str, SupportsFloat] | None,
    smaller_is_better: bool,
    extra: bytes | None,
    experiment: str | None,
    trial: str | None,
) -> _library.Progress:
    """Convert the keywords of `set_progress`. The library checks their limits."""
    if smaller_is_better not in (False, True):
        raise Invalid(f"smaller_is_better is {smaller_is_better!r}; give True or False")
    if not isinstance(extra, bytes | bytearray | memoryview | None):
        raise Invalid(
            f"extra is a {type(extra).__name__}; give bytes, such as torch.save writes to an "
            "io.BytesIO"
        )
    numbers, blob = _numbers(metrics), bytes(extra or b"")
    return _library.Progress(
        experiment=None if experiment is None else encode(experiment),
        trial=None if trial is None else encode(trial),
        batches=whole_number("batches", batches),
        metric_names=(ctypes.c_char_p * len(numbers))(*map(encode, numbers)),
        metric_values=(ctypes.c_double * len(numbers))(*numbers.values()),
        metric_count=len(numbers),
        larger_is_better=not smaller_is_better,
        extra=(ctypes.c_char * len(blob)).from_buffer_copy(blob),
        extra_bytes=len(blob),
    )


def unpack_progress(packed: _library.Progress) -> Progress | None:
    """Return a copy of the progress, or None if none was ever set."""
    count = packed.metric_count
    metrics = zip(packed.metric_names[:count], packed.metric_values[:count], strict=True)
    progress = Progress(
        step_count=packed.step_count,
        batches=packed.batches,
        metrics={name.decode(errors="replace"): value for name, value in metrics},
        smaller_is_better=not packed.larger_is_better,
        extra=ctypes.string_at(packed.extra, packed.extra_bytes),
        experiment=packed.experiment.decode(errors="replace") if packed.experiment else None,
        trial=packed.trial.decode(errors="replace") if packed.trial else None,
    )
    return None if progress == Progress(0, 0, {}, True, b"", None, None) else progress


def _numbers(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise Invalid(f"metrics is a {type(metrics).__name__}; give a dict, as in {{'loss': 0.5}}")
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            # torch warns of float() on a loss that still has its graph.
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise Invalid(f"the metric {name!r} is {value!r}; give one number") from None
    return numbers
