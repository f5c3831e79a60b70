"""A state whose tensors have different rules, through the State service and through checkpoints."""

import json
import math

import grpc
import numpy as np
import pytest
import safetensors.numpy

from programs.state import crash, read_arrays, succeed

pytestmark = pytest.mark.native

# Each tensor's shape, its rule if that is not the header's, and its moments' lengths.
MODEL = {
    "bias": ((5000,), "", {"exp_avg": 5000, "exp_avg_sq": 5000}),
    "stack": ((2, 50, 61), "adafactor", {"row_var": 100, "col_var": 122}),
    "column": ((2000, 1), "adafactor", {"row_var": 2000, "col_var": 1}),
    "gain": ((7,), "adafactor", {"variance": 7}),
    "averaged": ((3000,), "asgd", {"ax": 3000}),
}
SCALARS = [{"name": "eta", "value": 0.5}, {"name": "mu", "value": 0.25}]
ARRAYS = {
    (name, moment): np.random.default_rng([len(name), len(moment), length]).random(length, "f")
    for name, (shape, _, moments) in MODEL.items()
    for moment, length in {"": math.prod(shape), **moments}.items()
}


def parts_of(state, job, arrays=ARRAYS, **changes):
    """Yield the state as StateParts. A keyword gives fields to change in a tensor's entry."""
    part = state.messages.StatePart
    yield part(header={"job": job, "rule": "adamw", "step": 3, "tensors": len(MODEL)})
    entries = [
        {
            "tensor": {"name": name, "shape": shape, "dtype": "DTYPE_FLOAT32"},
            "steps": 3,
            "rule": rule,
            "moments": list(moments),
            "named_scalars": SCALARS if rule == "asgd" else [],
            **changes.get(name, {}),
        }
        for name, (shape, rule, moments) in MODEL.items()
    ]
    yield part(tensors={"tensors": entries})
    for (name, moment), array in arrays.items():
        yield part(elements={"tensor": name, "moment": moment}, payload=array.tobytes())


def as_bytes(arrays):
    return {key: array.tobytes() for key, array in arrays.items()}


def assert_whole(state, **request):
    parts = list(state.parts(**request))
    entries = [entry for part in parts for entry in part.tensors.tensors]
    assert parts[0].header.rule == "adamw"
    assert [entry.rule for entry in entries] == [rule for _, rule, _ in MODEL.values()]
    assert [(each.name, each.value) for each in entries[-1].named_scalars] == [
        ("eta", 0.5),
        ("mu", 0.25),
    ]
    assert as_bytes(state.consolidate(**request).arrays) == as_bytes(ARRAYS)


@pytest.fixture(scope="module")
def shards(lasting_cluster):
    return lasting_cluster(2)


@pytest.fixture
def state(shards, client):
    return client(shards)


@pytest.fixture
def job(state, request):
    state.restore(parts_of(state, request.node.name))
    return request.node.name


def test_listings_and_reads_follow_each_tensors_rule(shards, state, job):
    messages = state.messages
    (listed,) = state.stub.ListTensors(messages.ListTensorsRequest(job=job))
    assert [entry.rule for entry in listed.tensors] == ["adamw", *["adafactor"] * 3, "asgd"]
    assert shards.job(job)["rules"] == ["adamw", "adafactor", "asgd"]
    assert "with adamw's, adafactor's and asgd's state" in succeed(shards.cli("status"))

    def read(**fields):
        request = messages.ReadTensorRequest(job=job, tensor="stack", moment="col_var", **fields)
        return [value for answer in state.stub.ReadTensor(request) for value in answer.values]

    assert read() == list(ARRAYS["stack", "col_var"])
    assert read(first=120, count=2) == list(ARRAYS["stack", "col_var"][120:])
    with pytest.raises(grpc.RpcError, match="has 122 in its col_var"):
        read(first=120, count=3)

    state.restore(list(state.parts(job=job)))
    assert_whole(state, job=job)


def test_a_checkpoint_opens_on_any_number_of_shards(saving_cluster, client, storage, tmp_path):
    shards = saving_cluster(3)
    state = client(shards)
    state.restore(parts_of(state, "default"))
    state.start_save().result()
    crash(shards)

    folder = next(storage.glob("default/00000001-*"))
    named = {(name, moment or "weights"): array for (name, moment), array in ARRAYS.items()}
    assert as_bytes(read_arrays(folder)[0]) == as_bytes(named)
    lines = [json.loads(line) for line in (folder / "tensors.jsonl").read_text().splitlines()]
    assert [line.get("rule", "") for line in lines] == [rule for _, rule, _ in MODEL.values()]

    shards = saving_cluster(2)
    state = client(shards)
    assert_whole(state, job="default", checkpoint=1)
    succeed(shards.cli("checkpoint", "restore", "--job", "default"))
    assert_whole(state, job="default")
    exported = tmp_path / "model.safetensors"
    succeed(shards.cli("export", "--output", str(exported)))
    weights = {name: ARRAYS[name, ""] for name in MODEL}
    assert as_bytes(safetensors.numpy.load_file(exported)) == as_bytes(weights)


def test_a_bad_state_is_refused_and_changes_nothing(state, job):
    def resized(length):
        return {"arrays": {**ARRAYS, ("stack", "row_var"): np.zeros(length, "f")}}

    for changes, cause in [
        ({"stack": {"rule": "lion"}}, "tensor 'stack': there is no update rule"),
        ({"stack": {"moments": ["exp_avg"]}}, "adafactor has no moment 'exp_avg'"),
        ({"stack": {"moments": ["row_var"]}}, "'stack' lacks 'col_var'"),
        ({"gain": {"moments": ["row_var", "col_var"]}}, "keeps no 'row_var' for float32 [7]"),
        ({"gain": {"rule": "muon", "moments": ["momentum_buffer"]}}, "float32 [7] 'gain'"),
        ({"bias": {"rule": "adam"}}, "is of adam, but the job uses adamw for 'bias'"),
        ({"averaged": {"named_scalars": SCALARS[:1]}}, "lacks 'mu'"),
        ({"averaged": {"named_scalars": [{"name": "nu"}]}}, "asgd has no scalar 'nu'"),
        ({"averaged": {"named_scalars": [*SCALARS, {"name": "eta", "value": -1}]}}, "eta of"),
        (resized(101), "the row_var of 'stack' should go on, from element 0 of 100"),
        (resized(99), "the row_var of 'stack' should go on, from element 99 of 100"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            state.restore(parts_of(state, job, **changes))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in caught.value.details()
    assert_whole(state, job=job)
