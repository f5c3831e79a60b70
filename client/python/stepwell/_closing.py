"""Closes what a program leaves open, and turns a last save that fails into its exit code."""

import logging
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable

from stepwell import _library
from stepwell._errors import DataLoss

# multiprocessing runs its finalizers from the highest priority to the lowest.
_CLOSING_PRIORITY = 0
_LAST_PRIORITY = -sys.maxsize


def close_with(owner: object, close: Callable[[], object]) -> None:
    """Call `close` when `owner` is collected, or else when the process ends."""
    finalizer = weakref.finalize(owner, close_unasked, close)
    if _is_forked_child():
        multiprocessing.util.Finalize(None, finalizer, exitpriority=_CLOSING_PRIORITY)


def close_unasked(close: Callable[[], object]) -> None:
    """Close at collection, at exit or on an interrupt, where nobody would catch a DataLoss."""
    try:
        close()
    except DataLoss as error:
        logging.getLogger("stepwell").error("%s", error)
        _library.load().stepwellpy_fail_at_exit()
        if _is_forked_child():
            multiprocessing.util.Finalize(None, _fail_forked_child, exitpriority=_LAST_PRIORITY)


def _is_forked_child() -> bool:
    """Such a child of multiprocessing ends with `os._exit`, which runs no exit handlers."""
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _fail_forked_child() -> None:
    error = sys.exc_info()[1]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
