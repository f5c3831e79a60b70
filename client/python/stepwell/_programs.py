"""The commands that pip puts on the PATH. Each executes a native program in the package."""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def run_cli() -> NoReturn:
    """Replace this process with `stepwell`."""
    _execute("stepwell")


def run_server() -> NoReturn:
    """Replace this process with `stepwell-server`."""
    _execute("stepwell-server")


def _name_cublas() -> None:
    """Tell shards where PyTorch's wheels have put cuBLAS, which Muon needs on a GPU."""
    package = importlib.util.find_spec("nvidia")
    if package is None:
        return
    for folder in package.submodule_search_locations or ():
        for library in sorted(Path(folder).glob("*/lib/libcublas.so.*")):
            os.environ.setdefault("STEPWELL_CUBLAS_LIBRARY", str(library))


def _execute(name: str) -> NoReturn:
    _name_cublas()
    program = os.path.join(os.path.dirname(__file__), "bin", name)
    # Python ignores these signals, and an ignored signal would stay ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}; install the stepwell package again")
