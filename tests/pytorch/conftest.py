"""Fixtures for the PyTorch suite: shared clusters, a job for each test, and trainer processes."""

import functools
import itertools
import re
from contextlib import ExitStack, closing

import pytest
import torch

import harness
import stepwell
from pytorch.ddp import Ranks
from pytorch.processes import Processes

MANY_JOBS = ["--max-jobs", "4096"]
_job_numbers = itertools.count()


@pytest.fixture(scope="package", autouse=True)
def _built_library():
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPWELL_LIBRARY", str(harness.LIBRARY))
        yield


@pytest.fixture(scope="session")
def shared(lasting_cluster):
    """`shared(shards)` is a cluster that other tests use too, each under its own job names."""
    return functools.cache(functools.partial(lasting_cluster, flags=MANY_JOBS))


@pytest.fixture
def job(request):
    """A name that no other test uses."""
    return f"{re.sub('^test_', '', request.node.originalname)}-{next(_job_numbers)}"


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="package")
def ranks(lasting_cluster, tmp_path_factory):
    """Two ranks that run a script under DDP and on two shards."""
    storage = str(tmp_path_factory.mktemp("saved"))
    cluster = lasting_cluster(2, flags=[*MANY_JOBS, "--checkpoint-storage", storage])
    with closing(Ranks(tmp_path_factory, cluster.address)) as started:
        yield started


@pytest.fixture
def wrap(shared, job):
    """`wrap(model, optimizer)` makes a lone trainer in this process, on two shared shards."""
    with ExitStack() as cleanup:

        def make(model, optimizer=None, **keywords):
            optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1.0)
            keywords = {"address": shared(2).address, "job": job, "timeout": 60, **keywords}
            sharded = stepwell.ShardedOptimizer(model, optimizer, **keywords)
            cleanup.callback(sharded.close)
            return sharded

        yield make
