"""Fixtures for every pytest suite. It must not import torch: `native` tests run without it."""

from __future__ import annotations

import importlib
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any

import pytest

import harness
from harness import SANITIZER_REPORT, Cluster


def pytest_configure() -> None:
    harness.forget_outside_settings()
    os.environ["STEPWELL_DEVICE"] = harness.DEVICE
    # A shard whose peer a test has killed would wait half a minute for it, at every test's end.
    os.environ["STEPWELL_STOP_SECONDS"] = "2"
    # Tests run side by side, and the idle threads of OpenMP and OpenBLAS spin.
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Spare `-m native` the import of torch that collecting some suites would cost."""
    name = collection_path.name
    needs_torch = name in ("examples", "huggingface", "pytorch") or name.startswith("test_torch")
    if config.getoption("markexpr") == "native" and needs_torch:
        return True
    return None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Deselect `long` tests unless -m names them. Any other -m would override one in addopts."""
    if "long" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("long")])
        items[:] = [it for it in items if not it.get_closest_marker("long")]


def _clusters(folders: pytest.TempPathFactory) -> Iterator[Callable[..., Cluster]]:
    if not harness.SERVER.exists():
        pytest.fail(f"{harness.SERVER} is missing: build it, or set STEPWELL_TEST_BUILD")
    with ExitStack() as cleanup:

        def make(
            shards: int = 1, *, listen: str = "127.0.0.1:0", start: bool = True, **options: Any
        ) -> Cluster:
            cluster = Cluster(folders.mktemp("cluster"), shards, **options)
            # pytest shows what a teardown printed only if the test failed.
            cleanup.callback(lambda: print(cluster.logs(), end="", file=sys.stderr))
            cleanup.callback(cluster.stop)
            if start:
                cluster.start(listen)
            return cluster

        yield make


@pytest.fixture
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Cluster]]:
    """`cluster(shards=1, env=..., flags=...)` starts a Cluster that lasts until the test ends."""
    yield from _clusters(tmp_path_factory)


@pytest.fixture(scope="session")
def lasting_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Cluster]]:
    """Like `cluster`, for fixtures that share one among tests."""
    yield from _clusters(tmp_path_factory)


@pytest.fixture(scope="session")
def stubs(tmp_path_factory: pytest.TempPathFactory) -> SimpleNamespace:
    """Modules generated from proto/, by name: `stubs.state_pb2`, `stubs.state_pb2_grpc`, ..."""
    source, folder = harness.ROOT / "proto", tmp_path_factory.mktemp("stubs")
    result = harness.run(
        *(sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={source}"),
        *(f"--python_out={folder}", f"--grpc_python_out={folder}"),
        *sorted(source.rglob("*.proto")),
    )
    assert result.returncode == 0, result.stderr
    return _import_stubs(folder / "stepwell")


def _import_stubs(package: Path) -> SimpleNamespace:
    """Import the generated modules. They import from `stepwell.v1`, so an empty package replaces
    the real `stepwell` while they load."""
    stand_in = ModuleType("stepwell")
    stand_in.__path__ = [str(package)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "stepwell", stand_in)
        names = [file.stem for file in sorted(package.glob("v1/*.py"))]
        return SimpleNamespace(
            **{name: importlib.import_module(f"stepwell.v1.{name}") for name in names}
        )


@pytest.fixture
def spawn() -> Iterator[Callable[..., subprocess.Popen[str]]]:
    """`spawn(*command, env=...)` starts a program, on pipes, that lasts until the test ends."""
    processes: list[subprocess.Popen[str]] = []

    def start(*command: str | Path, env: Mapping[str, str] | None = None) -> subprocess.Popen[str]:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {**os.environ, **(env or {})}
        processes.append(subprocess.Popen(command, env=environment, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
    for process in processes:
        with process:
            errors = "" if process.stderr.closed else _read_to_the_end(process.stderr)
        assert not SANITIZER_REPORT.search(errors), errors


def _read_to_the_end(pipe: IO[str]) -> str:
    hangup = select.poll()
    hangup.register(pipe, select.POLLHUP)
    assert hangup.poll(harness.DEADLINE_SECONDS * 1000), "a descendant has outlived the program"
    return pipe.read()
