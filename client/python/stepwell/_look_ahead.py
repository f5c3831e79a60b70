"""Tells from the call stack what kind of loop, or of wrapper, is asking a sampler for batches.

Under a wrapper that fetches ahead, a step could count a batch whose gradient it lacks, and that
batch would be lost with its trainer.
"""

import inspect
import traceback
from collections.abc import Collection
from types import CodeType, FrameType

from stepwell._errors import Invalid

CallSite = tuple[tuple[CodeType, int], ...]

_MACHINERY = ("stepwell._", "torch.utils.data.", "torch._dynamo.")


def _find_callers() -> list[FrameType]:
    """Return the frames of the script and its libraries that led here, the innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [
        each for each in frames if not each.f_globals.get("__name__", "").startswith(_MACHINERY)
    ]


def find_call_site() -> CallSite:
    return tuple((frame.f_code, frame.f_lineno) for frame in _find_callers())


def find_wrappers() -> list[FrameType]:
    """Return the calling frames that may hold batches: the innermost, and those of iterators."""
    return [
        frame for depth, frame in enumerate(_find_callers()) if depth == 0 or is_iterator(frame)
    ]


def is_iterator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def is_called_by(frames: Collection[FrameType]) -> bool:
    return any(frame in frames for frame in _find_callers())


def looks_ahead(evidence: str, otherwise: str = "") -> Invalid:
    remedy = (
        "give the ElasticSampler batches_per_step, the number of batches in each of this rank's "
        "steps"
    )
    return Invalid(
        f"{evidence}. It seems that something fetches batches ahead of the loop, as a prefetcher "
        "does, so a step would count samples that it has not trained on; "
        + "; or, ".join(filter(None, (remedy, otherwise)))
    )
