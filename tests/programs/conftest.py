"""Fixtures for the tests of Stepwell's programs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from gpu import trainer_groups
from harness import BUILD, LIBRARY, Cluster, require, run, unavailable
from programs import storages
from programs.state import StateClient

PROVIDERS_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "RCLONE_", "STORAGE_EMULATOR")


@pytest.fixture(scope="session")
def example() -> Path:
    """The C example, which is these tests' trainer."""
    return BUILD / "bin" / "stepwell-example-mlp"


@pytest.fixture(scope="session")
def train(example: Path) -> Callable[..., None]:
    """`train(cluster, job="default")` leaves a job there that has made three steps."""

    def three_steps(cluster: Cluster, job: str = "default") -> None:
        env = {**cluster.caller_env, "STEPWELL_ADDRESS": cluster.address, "STEPWELL_JOB": job}
        result = run(example, "--steps", "3", env=env)
        assert result.returncode == 0, result.stderr

    return three_steps


@pytest.fixture(scope="session")
def trainer_host() -> Iterator[Callable[..., trainer_groups.TrainerGroup]]:
    with trainer_groups.host_process(LIBRARY) as make:
        yield make


@pytest.fixture
def new_trainers(trainer_host, cluster) -> Iterator[Callable[..., trainer_groups.TrainerGroup]]:
    """`new_trainers(cluster, model, trainers=1, ...)` joins a TrainerGroup, which leaves before
    the clusters stop."""
    with trainer_groups.closing_factory(trainer_host) as factory:
        yield factory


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


@pytest.fixture(scope="session")
def no_outside_credentials():
    require("rclone")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(PROVIDERS_SETTINGS)]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory, no_outside_credentials) -> Iterator[storages.S3]:
    with storages.serving_s3(tmp_path_factory.mktemp("s3")) as store:
        yield store


@pytest.fixture
def bucket(s3, tmp_path: Path) -> Iterator[storages.Bucket]:
    """A prefix in S3. List this fixture before `cluster`, so that it outlives the shards."""
    with closing(storages.Bucket(s3, tmp_path)) as made:
        yield made


@pytest.fixture
def folder(tmp_path: Path) -> storages.Folder:
    return storages.Folder(tmp_path)


@pytest.fixture(params=["folder", "bucket"])
def any_storage(request) -> storages.Storage:
    return request.getfixturevalue(request.param)


@pytest.fixture
def unshare() -> list[str]:
    """The wrapper that gives a command a mount table of its own."""
    command = [require("unshare"), "--map-root-user", "--mount"]
    if (probe := run(*command, "true")).returncode != 0:
        unavailable(f"this machine allows no namespaces: {probe.stderr.strip()}")
    return command
