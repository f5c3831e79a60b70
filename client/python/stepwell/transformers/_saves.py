"""Writes checkpoints and the final model so that the writer may be killed at any moment."""

import contextlib
import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from stepwell._errors import Timeout
from stepwell._trainer import logger

# Trainer takes no folder with such a name for a checkpoint, and pushes no such file to the Hub.
_STAGING_PREFIX = "_saving-"
_RECEIPT_NAME = "_stepwell_saved"

_LOCK_POLL_SECONDS = 0.05


def write_folder(target: Path, write: Callable[[Path], None]) -> bool:
    """Have `write` fill a new folder of the same name elsewhere, and then rename that to `target`.

    Files that only `target` has are kept, as they would be if `write` had filled that.

    This removes whatever an earlier writer has left unfinished. That writer may only have been
    frozen, and it then returns False.
    """
    for leftover in target.parent.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    staging = target.parent / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    # `write` may make the folder again after it was removed, but not this file.
    proof = staging / "intact"
    proof.touch()
    staged, replaced = staging / target.name, staging / "replaced"
    try:
        write(staged)
        if not proof.exists():
            return False
        with contextlib.suppress(FileNotFoundError):
            target.rename(replaced)
            for name in set(os.listdir(replaced)) - set(os.listdir(staged)):
                (replaced / name).rename(staged / name)
        staged.rename(target)
    except Exception:
        if proof.exists():
            raise
        return False
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return True


def write_once(
    folder: Path, write: Callable[[], None], *, model: str, serial: int, timeout: float
) -> bool:
    """Call `write`, unless another process has finished the same save to `folder`, or a later one.

    The processes take turns under a lock, which passes on if its holder dies. This needs no job, so
    it also serves a rank that is restarted after the others have gone.

    Args:
        model: Names the trained weights.
        serial: Counts this process's saves of them to this folder.

    Returns:
        False if the file system has no locks. Nothing is written then.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _locking(folder / _RECEIPT_NAME, timeout) as receipt:
        if receipt is None:
            return False
        with contextlib.suppress(ValueError, TypeError):
            saved_model, saved_serial, files = json.load(receipt)
            is_whole = all((folder / name).exists() for name in files)
            if saved_model == model and saved_serial >= serial and is_whole:
                return True
        receipt.truncate(0)
        write()
        files = [entry.name for entry in os.scandir(folder) if entry.is_file()]
        json.dump([model, serial, files], receipt)
    return True


@contextlib.contextmanager
def _locking(path: Path, timeout: float) -> Iterator[IO[str] | None]:
    """Yield the file, locked and open at its start, or None if it cannot be locked at all."""
    deadline = time.monotonic() + timeout
    with path.open("a+") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise Timeout(
                        f"another trainer has been saving the model to {path.parent} for "
                        f"{timeout:g} seconds; end it if it is stuck, or raise timeout="
                    ) from None
                time.sleep(_LOCK_POLL_SECONDS)
            except OSError as error:
                logger.warning("%s cannot be locked, so only the chief saves: %s", path, error)
                yield None
                return
        file.seek(0)
        yield file
