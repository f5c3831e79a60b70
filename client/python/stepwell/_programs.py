"""The commands that pip puts on the PATH. Each executes a native program in the package."""

import os
import signal
import sys
from typing import NoReturn


def run_cli() -> NoReturn:
    """Replace this process with `stepwell`."""
    _execute("stepwell")


def run_server() -> NoReturn:
    """Replace this process with `stepwell-server`."""
    _execute("stepwell-server")


def _execute(name: str) -> NoReturn:
    program = os.path.join(os.path.dirname(__file__), "bin", name)
    # Python ignores these signals, and an ignored signal would stay ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}; install the stepwell package again")
