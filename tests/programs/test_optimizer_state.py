"""An optimizer that runs in the trainers, through the C API: its state in kills, restarts,
checkpoints and the State service. Each trainer compares every step with an unbroken run."""

import json

import grpc
import numpy as np
import pytest
import safetensors.numpy

from gpu import c_api, own_optimizer
from gpu.own_optimizer import MODEL, assert_same, unbroken
from gpu.trainer_groups import sanitizer_environment
from harness import DEADLINE_SECONDS, LIBRARY, wait_until
from programs.state import checkpoints, offline, read_arrays, succeed

pytestmark = pytest.mark.native


@pytest.fixture
def start(spawn):
    def start_rank(shards, rank=0, world_size=1, until=0, **options):
        options |= {"address": shards.address, "job": "default", "resume": c_api.RESUME_YES}
        options |= {"rank": rank, "world_size": world_size, "until": until}
        return own_optimizer.start(spawn, LIBRARY, sanitizer_environment(LIBRARY), **options)

    return start_rank


def finish(*ranks):
    for rank in ranks:
        output, errors = rank.communicate(timeout=DEADLINE_SECONDS)
        assert rank.returncode == 0, output + errors


def wait_for_steps(shards, *ranks):
    """Waits until the job has these trainers, and has then made three more steps."""

    def step():
        assert all(rank.poll() is None for rank in ranks), [it.communicate() for it in ranks]
        job = shards.job()
        return int(job["step"]) + 1 if job and len(job["trainers"]) == len(ranks) else 0

    first = wait_until(step)
    wait_until(lambda: step() >= first + 3)


def flat(arrays):
    return {name: each.ravel() for name, each in arrays.items() if each.size}


def state_of(parts):
    """Returns the step of some StateParts, and the optimizer state in them."""
    entries = [entry.tensor for part in parts for entry in part.tensors.tensors]
    dtypes = {number: name for name, number in c_api.DTYPES.items()}
    state = {}
    for tensor in (entry for entry in entries if entry.optimizer):
        data = b"".join(part.payload for part in parts if part.elements.tensor == tensor.name)
        state[tensor.name] = np.frombuffer(data, dtypes[tensor.dtype]).reshape(tensor.shape)
    return parts[0].header.step, state


def test_no_step_is_lost_to_killed_trainers_or_to_restarted_shards(saving_cluster, start, client):
    shards = saving_cluster(2)
    elastic = {"world_size": 2, "min_trainers": 1}
    lowest, other = start(shards, 0, **elastic), start(shards, 1, transport="grpc", **elastic)
    wait_for_steps(shards, lowest, other)
    lowest.kill()
    wait_for_steps(shards, other)
    newcomer = start(shards, 0, **elastic)
    wait_for_steps(shards, newcomer, other)

    step, state = state_of(list(client(shards).parts()))
    assert_same(state, unbroken(step)[1])

    assert shards.processes[1].stop() is None
    replacement = shards.start_shard(1)
    wait_for_steps(shards, newcomer, other)
    assert "went back" not in shards.logs()
    replacement.kill()
    shards.start_shard(1)
    wait_until(lambda: "went back" in shards.logs())
    wait_for_steps(shards, newcomer, other)

    for rank in (newcomer, other):
        rank.kill()
    wait_until(lambda: not shards.job()["trainers"])
    step = int(shards.job()["step"])
    shards.stop()
    for count in (3, 1):
        shards = saving_cluster(count)
        assert int(checkpoints(shards)[-1]["step"]) == step
        step += 2
        finish(start(shards, until=step))
        shards.stop()


def test_checkpoints_and_the_state_service_have_the_state_and_exports_do_not(
    saving_cluster, cluster, start, client, storage, tmp_path
):
    shards = saving_cluster(3)
    finish(start(shards, until=7, back_to=4))
    weights, state = unbroken(7)
    service = client(shards)
    saved = service.start_save().result()
    assert not saved.nonfinite
    succeed(shards.cli("checkpoint", "verify"))
    assert "a trainer-side optimizer's" in succeed(shards.cli("status"))

    folder = next(storage.glob(f"default/{saved.id:08}-*"))
    lines = [json.loads(line) for line in (folder / "tensors.jsonl").read_text().splitlines()]
    assert [line["name"] for line in lines if line.get("optimizer")] == list(state)
    assert [(line["rule"], line["steps"]) for line in lines[1:3]] == [("trainer", 7)] * 2
    stored = read_arrays(folder)[0]
    assert_same({name: stored[name, "weights"] for name in flat(state)}, flat(state))

    listing = service.stub.ListTensors(service.messages.ListTensorsRequest())
    assert [it.tensor.name for each in listing for it in each.tensors] == [*MODEL, *state]

    def read(**fields):
        answers = service.stub.ReadTensor(service.messages.ReadTensorRequest(**fields))
        return [value for answer in answers for value in answer.values]

    expected = state["own.momentum"][1000:200_000]
    assert read(tensor="own.momentum", first=1000, count=len(expected)) == expected.tolist()
    for fields, code in [
        ({"tensor": "none"}, grpc.StatusCode.NOT_FOUND),
        ({"tensor": "text", "moment": "exp_avg"}, grpc.StatusCode.NOT_FOUND),
        ({"tensor": "limit", "first": 2}, grpc.StatusCode.OUT_OF_RANGE),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            read(**fields)
        assert caught.value.code() == code

    output = tmp_path / "model.safetensors"
    for export in (
        lambda *flags: shards.cli(*flags),
        lambda *flags: shards.cli(*flags, "--checkpoint", str(saved.id)),
        lambda *flags: offline(storage, *flags, "--job", "default"),
    ):
        succeed(export("export", "--output", str(output)))
        exported = safetensors.numpy.load_file(output)
        output.unlink()
        assert_same(dict(sorted(exported.items())), dict(sorted(weights.items())))

    parts = list(service.parts(checkpoint=saved.id))
    assert_same(state_of(parts)[1], state)
    other = cluster(2)
    client(other).restore(parts)
    finish(start(other, until=9))

    # A state with no moments is also one with no optimizer state.
    client(other).restore(list(service.parts(weights_only=True)))
    assert state_of(list(client(other).parts())) == (7, {})


def test_a_restore_that_lists_the_state_wrongly_is_refused(cluster, start, client):
    shards = cluster(flags=["--max-name-bytes", "20"])
    finish(start(shards, until=2))
    service = client(shards)

    def first_of_state(parts):
        return parts[1].tensors.tensors[len(MODEL)]

    def put_first(parts):
        parts[1].tensors.tensors.sort(key=lambda entry: not entry.tensor.optimizer)

    for edit, message in [
        (put_first, "list it after the model's tensors"),
        (lambda parts: setattr(first_of_state(parts), "no_weights", True), "give its elements"),
        (lambda parts: setattr(first_of_state(parts).tensor, "buffer", False), "`buffer` too"),
        (lambda parts: setattr(first_of_state(parts).tensor, "name", "own"), "two tensors"),
        (lambda parts: setattr(first_of_state(parts).tensor, "name", "x" * 21), "--max-name-bytes"),
        (lambda parts: parts.pop(), "the state ends where the weights of 'limit'"),
    ]:
        parts = list(service.parts())
        edit(parts)
        with pytest.raises(grpc.RpcError, match=message):
            service.restore(parts)
    finish(start(shards, until=3))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-memory-mib", "5"], "the trainers' optimizer state needs 1.1 MiB here"),
        (["--max-tensors", "7"], "with the optimizer state, 8 tensors are over the limit of 7"),
    ],
)
def test_a_state_past_a_limit_is_refused_and_the_job_keeps_its_last_step(
    cluster, start, client, flags, message
):
    shards = cluster(flags=flags)
    _, errors = start(shards, until=2).communicate(timeout=DEADLINE_SECONDS)
    assert message in errors
    step, state = state_of(list(client(shards).parts()))
    assert step == 1
    assert_same(state, unbroken(1)[1])
