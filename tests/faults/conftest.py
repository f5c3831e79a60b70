"""Fixtures for the tests of faults."""

from contextlib import ExitStack

import pytest

from faults.runs import Run


@pytest.fixture(params=["auto", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def storage(tmp_path):
    """A shard's flags for this test's checkpoints."""
    return ["--checkpoint-storage", str(tmp_path / "checkpoints")]


@pytest.fixture
def new_run(cluster, tmp_path_factory):
    """`new_run(cluster, ...)` makes a Run, whose trainers end before the clusters do."""
    with ExitStack() as cleanup:

        def make(started, **keywords):
            run = Run(tmp_path_factory.mktemp("run"), started, **keywords)
            cleanup.callback(run.stop)
            return run

        yield make
