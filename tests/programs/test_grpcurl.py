"""Real grpcurl against a live cluster, with no .proto files."""

import json
import re

import pytest

from harness import DEADLINE_SECONDS, require, run, wait_until

pytestmark = pytest.mark.native

SERVICES = {
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
    "stepwell.v1.Cluster",
    "stepwell.v1.State",
    "stepwell.v1.Training",
}


def grpcurl(address, *arguments, requests=()):
    data = ["-d", "".join(map(json.dumps, requests))] if requests else []
    return run(require("grpcurl"), "-plaintext", *data, address, *arguments)


def call(address, method, *requests):
    """The responses of a call that must succeed. grpcurl ends each at the start of a line."""
    result = grpcurl(address, method, requests=requests)
    assert result.returncode == 0, result.stderr
    return [json.loads(text) for text in re.findall(r"(?ms)^\{\}|^\{.*?^\}", result.stdout)]


@pytest.fixture(scope="module")
def shards(lasting_cluster):
    return lasting_cluster(2)


@pytest.fixture(scope="module")
def lead(shards, train):
    """The address of a cluster with one trained job."""
    train(shards)
    return shards.address


def test_every_shard_lists_its_services(shards):
    for server in shards.processes:
        assert set(grpcurl(server.address, "list").stdout.split()) == SERVICES


def test_describe_shows_the_comments(shards):
    service = grpcurl(shards.address, "describe", "stepwell.v1.State").stdout
    assert "// Frees a job's weights and optimizer state." in service
    assert "rpc ReadTensor" in service


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_answers_every_kind_of_question_in_one_stream(shards, version):
    symbols = [
        "State.GetStatus",
        "JobStatus.Phase",
        "JobStatus.PHASE_IDLE",
        "JobStatus.step",
        "Frame.body",
    ]
    unknown = ["stepwell.v1", "stepwell.v1.", "stepwell.v1.State.Get", "stepwell.v1.Stat", "."]
    questions = [
        *(({"file_containing_symbol": symbol}, 5) for symbol in unknown),
        ({"file_by_filename": "../state.proto"}, 5),
        ({"file_containing_extension": {"containing_type": "stepwell.v1.Frame"}}, 5),
        ({"all_extension_numbers_of_type": "Nothing"}, 5),
        ({}, 3),
        ({"all_extension_numbers_of_type": "stepwell.v1.Frame"}, None),
        ({"list_services": ""}, None),
        ({"file_by_filename": "stepwell/v1/model.proto"}, None),
        *(({"file_containing_symbol": f"stepwell.v1.{symbol}"}, None) for symbol in symbols),
    ]
    method = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    answers = call(shards.address, method, *(question for question, _ in questions))
    codes = [answer.get("errorResponse", {}).get("errorCode") for answer in answers]
    assert codes == [code for _, code in questions]
    with_its_import = answers[-1]["fileDescriptorResponse"]["fileDescriptorProto"]
    assert len(with_its_import) == 2


@pytest.mark.parametrize("service", ["", "stepwell.v1.State", "stepwell.v1.Training"])
def test_health_check(shards, service):
    for server in shards.processes:
        responses = call(server.address, "grpc.health.v1.Health/Check", {"service": service})
        assert responses == [{"status": "SERVING"}]


@pytest.mark.parametrize(("length", "code"), [(1, "NotFound"), (5000, "ResourceExhausted")])
def test_health_check_refusals(shards, length, code):
    service = "x" * length
    result = grpcurl(shards.address, "grpc.health.v1.Health/Check", requests=[{"service": service}])
    assert code in result.stderr


@pytest.mark.parametrize(("service", "status"), [("", "SERVING"), ("nothing", "SERVICE_UNKNOWN")])
def test_health_watch_lasts_until_the_shard_stops(cluster, spawn, service, status):
    shard = cluster()
    flags = ["-plaintext", "-max-time", str(DEADLINE_SECONDS), "-format", "text"]
    request = ["-d", f'service: "{service}"']
    watch = spawn(
        require("grpcurl"), *flags, *request, shard.address, "grpc.health.v1.Health/Watch"
    )
    assert watch.stdout.readline() == f"status: {status}\n"
    shard.stop()
    assert "the shard is stopping" in watch.stderr.read()


def test_get_status(lead):
    (status,) = call(lead, "stepwell.v1.State/GetStatus")
    assert [shard["connected"] for shard in status["shards"]] == [True, True]
    assert [(job["name"], job["step"]) for job in status["jobs"]] == [("default", "3")]


def test_list_tensors(lead):
    responses = call(lead, "stepwell.v1.State/ListTensors")
    tensors = [tensor for response in responses for tensor in response["tensors"]]
    assert len(tensors) == 6
    assert tensors[0]["tensor"]["name"] == "layers.0.weight"
    assert tensors[0]["tensor"]["shape"] == ["64", "2"]
    assert tensors[0]["moments"] == ["exp_avg", "exp_avg_sq"]


def test_read_tensor_gives_numbers_across_shards(lead):
    def read(**request):
        request["tensor"] = "layers.1.weight"
        responses = call(lead, "stepwell.v1.State/ReadTensor", request)
        assert {response["step"] for response in responses} == {"3"}
        return [value for response in responses for value in response["values"]]

    weights = read()
    assert len(weights) == 64 * 64
    assert all(0 < abs(weight) < 1 for weight in weights)
    assert read(first=1000, count=2100) == weights[1000:3100]
    squares = read(moment="exp_avg_sq")
    assert 0 <= min(squares) < max(squares)


def test_an_unknown_tensor_is_named(lead):
    result = grpcurl(lead, "stepwell.v1.State/ReadTensor", requests=[{"tensor": "layers.9.bias"}])
    assert "NotFound" in result.stderr
    assert "layers.9.bias" in result.stderr


def test_delete_job(cluster, train):
    shards = cluster(2)
    train(shards)
    wait_until(lambda: not shards.job()["trainers"])
    assert call(shards.address, "stepwell.v1.State/DeleteJob") == [{"job": "default", "step": "3"}]
    assert shards.job() is None
