"""Fixtures for the tests of Stepwell's programs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpu import crews
from harness import BUILD, LIBRARY, SANITIZER_REPORT, Cluster, run
from programs.state import StateClient


@pytest.fixture(scope="session")
def example() -> Path:
    """The C example, which is these tests' trainer."""
    return BUILD / "bin" / "stepwell-example-mlp"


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
            errors = "" if process.stderr.closed else process.stderr.read()
        assert not SANITIZER_REPORT.search(errors), errors


@pytest.fixture(scope="session")
def train(example: Path) -> Callable[..., None]:
    """`train(cluster, job="default")` leaves a job there that has made three steps."""

    def three_steps(cluster: Cluster, job: str = "default") -> None:
        env = {**cluster.caller_env, "STEPWELL_ADDRESS": cluster.address, "STEPWELL_JOB": job}
        result = run(example, "--steps", "3", env=env)
        assert result.returncode == 0, result.stderr

    return three_steps


@pytest.fixture(scope="session")
def crew_host() -> Iterator[Callable[..., crews.Crew]]:
    with crews.host(LIBRARY) as make:
        yield make


@pytest.fixture
def crew(crew_host, cluster) -> Iterator[Callable[..., crews.Crew]]:
    """`crew(cluster, model, trainers=1, ...)` joins a Crew, which leaves before clusters stop."""
    with crews.hiring(crew_host) as hire:
        yield hire


@pytest.fixture
def storage(tmp_path: Path) -> Path:
    return tmp_path / "check points"


@pytest.fixture
def saving_cluster(cluster, storage: Path) -> Callable[..., Cluster]:
    """`saving_cluster(shards=1, *flags)` starts a cluster on this test's `storage`."""

    def start(shards: int = 1, *flags: str, **options: object) -> Cluster:
        return cluster(shards, flags=["--checkpoint-storage", str(storage), *flags], **options)

    return start


@pytest.fixture
def client(stubs) -> Iterator[Callable[..., StateClient]]:
    """`client(cluster)` is the stock gRPC client of its State service."""
    with ExitStack() as cleanup:
        yield lambda cluster, **options: cleanup.enter_context(
            StateClient(stubs, cluster.address, **options)
        )
