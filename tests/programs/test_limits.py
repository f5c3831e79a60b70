"""Going past each limit is refused by name, under a cap on memory, while a healthy job trains."""

import signal
from contextlib import ExitStack

import grpc
import pytest

from gpu import c_api
from gpu.reference_state import Tensor, assert_same, state_at
from harness import DEADLINE_SECONDS, require, wait_until
from programs.state import memory

# Not `native`: a sanitizer's own memory is far beyond the cap.

MIB = 2**20
LIMITS = {
    "message-mib": 4,
    "tensors": 16,
    "name-bytes": 40,
    "jobs": 2,
    "connections": 12,
    "streams": 3,
    "memory-mib": 32,
}


@pytest.fixture
def shard(cluster, new_trainers):
    flags = [f"--max-{name}={value}" for name, value in LIMITS.items()]
    capped = [require("prlimit"), f"--data={512 * MIB}"]
    started = cluster(flags=[*flags, "--threads=1"], wrapper=capped)
    healthy = new_trainers(started, job="healthy")
    healthy.start()
    yield started
    step = healthy.stop()
    healthy.train(1)
    assert_same(healthy.consolidate(), state_at(step + 1))
    assert memory(started.processes[0].pid) < 128 * MIB


@pytest.fixture
def watch(shard):
    """`watch(channel)` keeps a call open, on a connection of its own if no channel is given."""
    with ExitStack() as cleanup:

        def begin(channel=None):
            options = [("grpc.use_local_subchannel_pool", 1)]
            channel = channel or cleanup.enter_context(
                grpc.insecure_channel(shard.address, options)
            )
            call = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            cleanup.callback(call.cancel)
            next(call)
            return channel

        yield begin


def assert_exhausted(caught, words):
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert words in caught.value.details()


def test_a_message_that_is_too_large(shard):
    with grpc.insecure_channel(shard.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/stepwell.v1.State/GetStatus")(bytes(5 * MIB), DEADLINE_SECONDS)
    assert_exhausted(caught, str(4 * MIB))


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        ([Tensor(f"w{index}", (1,)) for index in range(17)], "--max-tensors"),
        ([Tensor("w" * 41, (1,))], "--max-name-bytes"),
        ([Tensor("w", (10 * MIB,))], "--max-memory-mib"),
    ],
    ids=["tensors", "name", "memory"],
)
def test_a_model_that_is_too_large(shard, new_trainers, model, flag):
    with pytest.raises(c_api.Error, match=flag):
        new_trainers(shard, model, job="large")


def test_a_job_name_that_is_too_long(shard, new_trainers):
    with pytest.raises(c_api.Error, match="--max-name-bytes"):
        new_trainers(shard, job="j" * 41)


def test_a_model_whose_description_is_too_large_a_message(shard, new_trainers):
    model = [Tensor(f"{index:01000}", (1,)) for index in range(4300)]
    with pytest.raises(c_api.Error, match="--max-message-mib"):
        new_trainers(shard, model, job="large")


def test_memory_is_there_again_once_a_job_is_deleted(shard, new_trainers):
    for job in ("first", "second", "third"):
        trainers = new_trainers(shard, [Tensor("w", (3 * MIB,))], job=job)
        trainers.train(1)
        trainers.close()
        assert shard.cli("delete", "--job", job, "--force").returncode == 0


def test_a_job_too_many(shard, new_trainers):
    new_trainers(shard, job="second")
    with pytest.raises(c_api.Error, match="--max-jobs"):
        new_trainers(shard, job="third")


def test_a_call_too_many_on_one_connection(watch):
    channel = watch()
    watch(watch(channel))
    with pytest.raises(grpc.RpcError) as caught:
        watch(channel)
    assert_exhausted(caught, "--max-streams")


def test_a_connection_too_many_until_one_closes(shard, watch):
    channels = []
    with pytest.raises(grpc.RpcError) as caught:
        channels.extend(watch() for _ in range(LIMITS["connections"]))
    assert_exhausted(caught, "--max-connections")
    for channel in channels:
        channel.close()
    wait_until(lambda: shard.cli("status").returncode == 0)


@pytest.mark.long
def test_a_burst_of_calls_within_the_limits_is_served(cluster):
    """This happens when a lead comes back to a thousand trainers. By default, a newer gRPC would
    shed some of the calls itself."""
    started = cluster(flags=["--max-streams=4000"])
    with grpc.insecure_channel(started.address) as channel:
        ask = channel.unary_unary("/stepwell.v1.State/GetStatus")
        ask(b"", DEADLINE_SECONDS)
        started.processes[0].send_signal(signal.SIGSTOP)
        calls = [ask.future(b"", DEADLINE_SECONDS) for _ in range(3500)]
        started.processes[0].send_signal(signal.SIGCONT)
        assert {call.details() for call in calls if call.exception()} == set()
