"""Each rule's state goes to torch and back, and keeps its bits in a checkpoint and over gRPC."""

import copy
import json

import grpc
import pytest
import torch
from torch.optim import (
    ASGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adamax,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)

import stepwell
from harness import DEADLINE_SECONDS
from pytorch.recipes import assert_matches, assert_same_bits, random_gradients, rule
from pytorch.states import assert_same_state, assert_state_matches, make_model, saved


def adafactor(model):
    """torch's cannot step an empty tensor."""
    return Adafactor([each for each in model if each.numel()], lr=0.02)


RULES = {
    "adadelta": rule(Adadelta),
    "adafactor": adafactor,
    "adagrad": rule(Adagrad, lr_decay=0.1, initial_accumulator_value=0.3),
    "adamax": rule(Adamax),
    "asgd": rule(ASGD, lambd=0.5, t0=1),
    "nadam": rule(NAdam, lr=0.02),
    "radam": rule(RAdam, lr=0.02),
    "rmsprop": rule(RMSprop),
    "rmsprop-centered": rule(RMSprop, centered=True),
    "rmsprop-both": rule(RMSprop, alpha=0.5, eps=1.0, centered=True, momentum=0.5),
    "rprop": rule(Rprop),
}


def run(model, optimizer, steps):
    """Tensors get different histories, and no final value of beta1 accounts for them."""
    for step in steps:
        random_gradients(model, 0, step)
        model[2].grad = None
        if step % 2:
            model[3].grad = None
        if "betas" in optimizer.defaults:
            optimizer.param_groups[0]["betas"] = (0.95 - 0.03 * step, 0.99)
        optimizer.step()


def plain(make, steps):
    model = make_model()
    optimizer = make(model)
    run(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize("make", RULES.values(), ids=RULES)
def test_state_goes_out_to_torch_and_back(make, wrap, job):
    model = make_model()
    optimizer = wrap(model, make(model))
    assert_same_state(optimizer.state_dict(), plain(make, 0)[1].state_dict())
    run(model, optimizer, range(2))
    assert_state_matches(optimizer.state_dict(), plain(make, 2)[1].state_dict())

    state = saved(optimizer.state_dict())
    optimizer.close()
    there = make(model)
    there.load_state_dict(state)
    run(model, there, range(2, 4))

    optimizer = wrap(model, make(model), job=f"{job}-back")
    optimizer.load_state_dict(saved(there.state_dict()))
    assert_same_bits(optimizer.state_dict()["state"], there.state_dict()["state"])
    run(model, optimizer, range(4, 7))

    model_copy, optimizer_copy = copy.deepcopy((model, optimizer))
    run(model_copy, optimizer_copy, [7])
    unbroken_model, unbroken = plain(make, 8)
    assert_matches(model_copy.state_dict(), unbroken_model.state_dict())
    assert_matches(optimizer_copy.state_dict()["state"], unbroken.state_dict()["state"])


def test_muons_state_goes_out_to_torch_and_back(wrap, job):
    """Its momentum does not depend on the weights, which torch steps in a lower precision."""

    def make(model):
        return Muon([model[2], model[3]])

    model = make_model()
    optimizer = wrap(model, make(model))
    run(model, optimizer, range(3))
    state = saved(optimizer.state_dict())
    assert_state_matches(state, {**plain(make, 3)[1].state_dict(), "stepwell": {"step_count": 3}})
    optimizer.close()
    there = make(model)
    there.load_state_dict(state)
    run(model, there, [3, 4])

    optimizer = wrap(model, make(model), job=f"{job}-back")
    optimizer.load_state_dict(saved(there.state_dict()))
    assert_same_state(optimizer.state_dict(), there.state_dict())
    run(model, optimizer, [5, 6])
    assert_matches(optimizer.state_dict()["state"], plain(make, 7)[1].state_dict()["state"])


def copy_job(stubs, source, target, job):
    with grpc.insecure_channel(source) as there, grpc.insecure_channel(target) as here:
        request = stubs.state_pb2.ConsolidateRequest(job=job)
        parts = stubs.state_pb2_grpc.StateStub(there).Consolidate(request, timeout=DEADLINE_SECONDS)
        stubs.state_pb2_grpc.StateStub(here).Restore(parts, timeout=DEADLINE_SECONDS)


@pytest.mark.parametrize("name", ["adafactor", "adagrad", "asgd", "nadam", "rmsprop-centered"])
def test_a_checkpoint_and_a_copy_by_grpc_keep_every_bit(
    name, wrap, cluster, shared, stubs, job, tmp_path
):
    def train(last_step, **keywords):
        model = make_model()
        optimizer = wrap(model, RULES[name](model), resume=True, **keywords)
        began = optimizer.step_count
        run(model, optimizer, range(began, last_step))
        return began, model, optimizer

    storage = ["--checkpoint-storage", str(tmp_path)]
    first = cluster(2, flags=storage)
    _, _, optimizer = train(2, address=first.address)
    optimizer.save_checkpoint()
    (index,) = tmp_path.rglob("tensors.jsonl")
    stored = json.loads(index.read_text().splitlines()[0]).get("values", {}).get("mu_product", 0)
    assert float(stored) == optimizer.state_dict()["state"][0].get("mu_product", 0)
    optimizer.close()
    for shard in first.processes:
        shard.kill()

    second = cluster(1, flags=storage)
    began, _, optimizer = train(4, address=second.address)
    assert began == 2
    optimizer.close()

    copy_job(stubs, second.address, shared(2).address, job)
    began, model, optimizer = train(6)
    assert began == 4
    _, unbroken_model, unbroken = train(6, job=f"{job}-unbroken")
    assert_same_bits(model.state_dict(), unbroken_model.state_dict())
    assert_same_state(optimizer.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_adagrad_brings_no_state_to_a_job(dtype, wrap, shared, job, caplog):
    model = make_model(dtype=dtype)
    optimizer = wrap(model, RULES["adagrad"](model))
    held = shared(2).job(job)
    plain_model = make_model(dtype=dtype)
    wrap(plain_model, job=f"{job}-sgd")
    assert held["shard_bytes"] == shared(2).job(f"{job}-sgd")["shard_bytes"]
    run(model, optimizer, [0])
    optimizer.close()
    assert wrap(model, RULES["adagrad"](model), resume=True).step_count == 1
    assert "own state" not in caplog.text


def test_a_sum_that_was_edited_before_the_first_step_is_kept(wrap):
    def make(model):
        optimizer = RULES["adagrad"](model)
        optimizer.state[model[4]]["sum"][3] = 50
        return optimizer

    model = make_model()
    optimizer = wrap(model, make(model))
    run(model, optimizer, range(2))
    assert_state_matches(optimizer.state_dict(), plain(make, 2)[1].state_dict())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("nadam", lambda entry: entry.pop("mu_product"), "state of 4 has no 'mu_product'"),
        ("nadam", lambda entry: entry.update(mu_product=torch.nan), "mu_product of 4 is nan"),
        ("nadam", lambda entry: entry.update(mu_product=torch.ones(7)), "from 0 to 1"),
        ("asgd", lambda entry: entry.pop("eta"), "state of 4 has no 'eta'"),
        ("asgd", lambda entry: entry.update(eta=torch.inf), "eta of 4 is inf"),
        ("adafactor", lambda entry: entry.pop("variance"), "state of 5 has no 'variance'"),
        ("adafactor", lambda entry: entry.update(row_var=torch.ones(1)), "unknown key 'row_var'"),
        ("radam", lambda entry: entry.update(mu_product=0.5), "unknown key 'mu_product'"),
        ("rmsprop-centered", lambda entry: entry.pop("grad_avg"), "state of 4 has no 'grad_avg'"),
    ],
)
def test_a_damaged_state_is_refused_by_name(name, damage, message, wrap):
    state = plain(RULES[name], 1)[1].state_dict()
    damage(state["state"][4])
    model = make_model()
    with pytest.raises(stepwell.Invalid, match=message):
        wrap(model, RULES[name](model)).load_state_dict(state)
