"""How health and reflection treat callers that grpcurl cannot imitate. Messages are raw bytes."""

import grpc
import pytest

from harness import DEADLINE_SECONDS

pytestmark = pytest.mark.native

CHECK = "/grpc.health.v1.Health/Check"
WATCH = "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
SERVING = b"\x08\x01"
MAX_CALLS = 256


@pytest.fixture
def call(cluster):
    """`call(method, *requests)` gives the responses. After the test the shard must be healthy."""
    with grpc.insecure_channel(cluster().address) as channel:

        def start(method, *requests):
            return channel.stream_stream(method)(iter(requests), timeout=DEADLINE_SECONDS)

        yield start
        assert list(start(CHECK, b"")) == [SERVING]


def test_idle_streams_cannot_keep_a_probe_out(call):
    watches = []
    for _ in range(MAX_CALLS):
        watches.append(call(WATCH, b""))
        assert next(watches[-1]) == SERVING
    assert list(call(CHECK, b"")) == [SERVING]
    assert watches[0].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(MAX_CALLS) in watches[0].details()
    assert all(watch.is_active() for watch in watches[1:])


def test_a_caller_that_asks_ahead_gets_every_answer(call):
    name = b"stepwell/v1/training.proto"
    answers = list(call(REFLECT, *[b"\x1a" + bytes([len(name)]) + name] * 500))
    assert len(answers) == 500
    assert len(set(answers)) == 1
    assert b"Heartbeat" in answers[0]


@pytest.mark.parametrize(
    ("method", "requests"),
    [(CHECK, []), (WATCH, []), (WATCH, [b"", b""]), (CHECK, [b"\xff"]), (REFLECT, [b"\x1a\x7f"])],
)
def test_a_malformed_call_is_refused(call, method, requests):
    with pytest.raises(grpc.RpcError) as refusal:
        list(call(method, *requests))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
