"""Consolidate and Restore, through the stock gRPC client and real grpcurl."""

import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import json_format

from gpu import c_api
from gpu.reference_state import MODEL, assert_same, assert_same_arrays, state_at, weights_at, wide
from harness import DEADLINE_SECONDS, require, wait_until
from programs.state import assemble, checkpoints, succeed, weights_of

pytestmark = pytest.mark.native

# With its momentum, this is more than all the buffers between a shard and a client can hold.
LARGE = wide(3_000_000)


@pytest.fixture(scope="module")
def shards(lasting_cluster):
    return lasting_cluster(3)


@pytest.fixture
def job(request):
    return request.node.name


def grpcurl(cluster, method, text):
    command = [require("grpcurl"), "-plaintext", "-d", "@", cluster.address]
    command.append(f"stepwell.v1.State/{method}")
    options = {"capture_output": True, "text": True, "timeout": DEADLINE_SECONDS}
    return succeed(subprocess.run(command, input=text, check=False, **options))


def test_grpcurl_copies_one_step_of_a_training_job_to_other_shards(
    shards, cluster, new_trainers, client, stubs, job
):
    trainers = new_trainers(shards, trainers=2, job=job)
    trainers.start()
    output = grpcurl(shards, "Consolidate", json.dumps({"job": job, "min_step": 5}))
    trainers.stop()
    texts = re.findall(r"(?ms)^\{.*?^\}", output)
    state = assemble(json_format.Parse(text, stubs.state_pb2.StatePart()) for text in texts)
    assert state.step >= 5
    assert_same(state, state_at(state.step))

    other = cluster(2)
    assert json.loads(grpcurl(other, "Restore", output)) == {"job": job, "step": str(state.step)}
    assert_same(client(other).consolidate(), state)
    new_trainers(other, job=job, resume=True).train(2)
    assert_same(client(other).consolidate(), state_at(state.step + 2))


def test_readers_at_once_each_get_one_step(shards, new_trainers, client, job):
    model = wide(300_000)
    trainers, reader = new_trainers(shards, model, trainers=2, job=job), client(shards)
    trainers.start()
    streams = [reader.parts(job=job, min_step=step, weights_only=step == 4) for step in (2, 4, 8)]
    with ThreadPoolExecutor(len(streams)) as threads:
        first, second, third = threads.map(assemble, streams)
    trainers.stop()
    assert (first.step >= 2, second.step >= 4, third.step >= 8) == (True, True, True)
    assert_same(first, state_at(first.step, model))
    assert_same(second, weights_of(state_at(second.step, model)))
    assert_same(third, state_at(third.step, model))


def test_a_tensor_of_eight_megabytes_fits_a_stock_clients_limits(shards, client, job):
    model, state_client = wide(2_000_000), client(shards)
    state_client.restore(state_client.split(state_at(3, model), model, job))
    assert_same(state_client.consolidate(job=job), state_at(3, model))


def test_stalled_and_killed_readers_hold_up_neither_training_nor_a_save(
    saving_cluster, new_trainers, client, spawn
):
    shards = saving_cluster(2)
    trainers = new_trainers(shards, LARGE)
    trainers.train(1)
    stalled = client(shards, options=[("grpc.http2.bdp_probe", 0)]).parts()
    assert next(stalled).header.step == 1
    command = [require("grpcurl"), "-plaintext", shards.address, "stepwell.v1.State/Consolidate"]
    frozen, killed = spawn(*command), spawn(*command)
    assert (frozen.stdout.readline(), killed.stdout.readline()) == ("{\n", "{\n")
    frozen.send_signal(signal.SIGSTOP)
    trainers.train(1)
    killed.kill()
    trainers.train(1)
    saved = trainers.save()
    trainers.train(1)
    assert [each["step"] for each in checkpoints(shards)] == [3]
    assert_same(client(shards).consolidate(checkpoint=saved), state_at(3, LARGE))
    assert_same(trainers.consolidate(), state_at(4, LARGE))
    stalled.cancel()


def test_a_restore_under_trainers_makes_them_rejoin(shards, new_trainers, client, job):
    trainers, state_client = new_trainers(shards, trainers=2, job=job), client(shards)
    trainers.train(2)
    assert state_client.restore(state_client.split(state_at(7), job=job)).step == 7
    with pytest.raises(c_api.Error) as caught:
        trainers.train(1)
    assert caught.value.args[0] == c_api.REJOINED
    assert trainers.step_count() == 7
    for rank in (0, 1):
        assert_same_arrays(trainers.weights(rank), weights_at(7))
    trainers.train(2)
    assert_same(state_client.consolidate(job=job), state_at(9))


# Each function below spoils the parts of a valid state, which are a header, the list of tensors,
# and then the elements.


def entry(parts, name):
    return next(each for each in parts[1].tensors.tensors if each.tensor.name == name)


def wrong_shape(parts):
    entry(parts, "half").tensor.shape.reverse()


def unknown_tensor(parts):
    entry(parts, "expert").tensor.name = "stranger"
    for part in parts[2:]:
        part.elements.tensor = part.elements.tensor.replace("expert", "stranger")


def unlisted_tensor(parts):
    parts[-1].elements.tensor = "stranger"


def unknown_moment(parts):
    entry(parts, "expert").moments[0] = "velocity"


def another_rule(parts):
    parts[0].header.rule = "lion"


def out_of_order(parts):
    parts[-3], parts[-1] = parts[-1], parts[-3]


def a_gap(parts):
    parts[-3].elements.first = 1


def half_an_element(parts):
    parts[-3].payload = parts[-3].payload[:-2]


def too_many_elements(parts):
    parts[-3].payload += bytes(4)


def a_part_too_many(parts):
    parts.append(parts[-1])


def cut_off(parts):
    del parts[-1]


def no_header(parts):
    del parts[0]


def nothing(parts):
    parts.clear()


BAD_INPUTS = {
    wrong_shape: r"\[683, 3\] 'half'",
    unknown_tensor: "stranger",
    unlisted_tensor: "norm.batches",
    unknown_moment: "velocity",
    another_rule: "lion",
    out_of_order: "frozen",
    a_gap: "frozen",
    half_an_element: "frozen",
    too_many_elements: "frozen",
    a_part_too_many: "after|more",
    cut_off: "norm.batches",
    no_header: "header",
    nothing: "no request",
}


def test_bad_input_is_named_and_leaves_the_live_job_as_it_was(shards, new_trainers, client, job):
    trainers, state_client = new_trainers(shards, trainers=2, job=job), client(shards)
    epoch = shards.job(job)["epoch"]
    for step, (spoil, complaint) in enumerate(BAD_INPUTS.items(), 1):
        trainers.train(1)
        parts = list(state_client.split(state_at(50), job=job))
        spoil(parts)
        with pytest.raises(grpc.RpcError) as caught:
            state_client.restore(parts)
        assert caught.value.code() != grpc.StatusCode.DEADLINE_EXCEEDED, spoil.__name__
        assert re.search(complaint, caught.value.details()), spoil.__name__
        assert_same(state_client.consolidate(job=job), state_at(step))
    trainers.train(1)
    assert shards.job(job)["epoch"] == epoch


def test_a_restore_whose_sender_goes_away_changes_nothing(shards, new_trainers, client, job):
    trainers, state_client = new_trainers(shards, job=job), client(shards)
    trainers.train(2)
    gone = threading.Event()

    def all_but_the_last_part():
        yield from list(state_client.split(state_at(50), job=job))[:-1]
        gone.wait(DEADLINE_SECONDS)

    call = state_client.stub.Restore.future(all_but_the_last_part())
    wait_until(lambda: shards.job(job)["activity"])
    call.cancel()
    gone.set()
    wait_until(lambda: not shards.job(job)["activity"])
    trainers.train(1)
    assert_same(state_client.consolidate(job=job), state_at(3))


def test_a_trainer_that_waits_for_a_lost_jobs_restore_hears_when_that_fails(
    cluster, new_trainers, client
):
    started = cluster(2)
    trainer, state_client = new_trainers(started), client(started)
    trainer.train(1)
    trainer.close()
    started.processes[1].kill()
    started.start_shard(1)
    wait_until(lambda: "lost its state" in started.logs())
    gone = threading.Event()

    def all_but_the_last_part():
        yield from list(state_client.split(state_at(50)))[:-1]
        gone.wait(DEADLINE_SECONDS)

    call = state_client.stub.Restore.future(all_but_the_last_part())
    wait_until(lambda: started.job()["activity"])
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(new_trainers(started, resume=True, join=False).join)
        wait_until(lambda: started.job()["trainers"])
        call.cancel()
        gone.set()
        assert joining.exception().args[0] == c_api.DATA_LOSS


def test_a_failed_restore_makes_no_job(shards, client, job):
    state_client = client(shards)
    with pytest.raises(grpc.RpcError):
        state_client.restore(list(state_client.split(state_at(1), MODEL, job))[:-1])
    assert shards.job(job) is None


def test_weights_restored_without_adams_moments_start_its_bias_correction_again(
    shards, client, job
):
    state_client = client(shards)
    parts = list(state_client.split(weights_of(state_at(7)), job=job))
    parts[0].header.rule = "adam"
    state_client.restore(parts)
    restored = state_client.consolidate(job=job)
    assert (restored.step, set(restored.steps.values())) == (7, {0})
