"""Closes the optimizers that a program leaves open, and makes it fail if a close loses work."""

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
    finalizer = weakref.finalize(owner, close_implicitly, close)
    if _is_forked_child():
        multiprocessing.util.Finalize(None, finalizer, exitpriority=_CLOSING_PRIORITY)


def close_implicitly(close: Callable[[], object]) -> None:
    """Call `close` where nobody would catch a DataLoss, and turn that into the exit code 1.

    This is for a close by garbage collection, at exit or after an interrupt.
    """
    try:
        close()
    except DataLoss as error:
        logging.getLogger("stepwell").error("%s", error)
        _library.load().stepwellpy_fail_at_exit()
        if _is_forked_child():
            multiprocessing.util.Finalize(None, _fail_forked_child, exitpriority=_LAST_PRIORITY)


def _is_forked_child() -> bool:
    """Whether multiprocessing forked this process, which then ends without any exit handlers."""
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _fail_forked_child() -> None:
    """Exit with 1, unless the child is failing already."""
    error = sys.exc_info()[1]
    if error is None or (isinstance(error, SystemExit) and not error.code):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
