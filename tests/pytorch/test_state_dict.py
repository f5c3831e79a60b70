"""State goes out in torch.optim's format and comes back, and training goes on as if unbroken."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR

import stepwell
from harness import DEADLINE_SECONDS
from pytorch.processes import pause
from pytorch.recipes import (
    Recipe,
    assert_matches,
    assert_same_bits,
    joined,
    random_gradients,
    reference,
    rule,
)
from pytorch.states import (
    adamw,
    assert_same_state,
    assert_state_matches,
    make_model,
    run,
    saved,
)

RULES = {
    "sgd": rule(SGD, lr=0.02),
    "momentum": rule(SGD, lr=0.02, momentum=0.8, dampening=0.3),
    "amsgrad": rule(Adam, lr=0.02, betas=(0.9, 0.5), amsgrad=True),
    "adamw": adamw,
}
each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)


@pytest.fixture
def start(wrap, shared, job):
    """`start(make, seed, ...)` returns a new model and its optimizer, on a job of their own."""
    names = (f"{job}-{number}" for number in range(100))

    def start_job(make=adamw, seed=0, dtype=torch.float32, weights=None, shards=2, **keywords):
        model = make_model(seed, dtype)
        if weights is not None:
            model.load_state_dict(weights)
        keywords = {"address": shared(shards).address, "job": next(names), **keywords}
        return model, wrap(model, make(model), **keywords)

    return start_job


def plain(make=adamw, steps=0):
    model = make_model()
    optimizer = make(model)
    run(model, optimizer, range(steps))
    return model, optimizer


@each_rule
def test_the_state_is_what_torch_would_have(make, start):
    model, optimizer = start(make, shards=4)
    assert_same_state(optimizer.state_dict(), plain(make)[1].state_dict())
    run(model, optimizer, range(3))
    state = saved(optimizer.state_dict())
    # torch's SGD counts no steps.
    assert state.pop("stepwell", None) == (
        None if "betas" in optimizer.defaults else {"step_count": 3}
    )
    assert_state_matches(state, plain(make, 3)[1].state_dict())


def save_alone_then_together(**keywords):
    with joined(Recipe(make_model), **keywords) as (model, optimizer):
        run(model, optimizer, range(2), keywords["rank"])
        alone = optimizer.state_dict() if keywords["rank"] == 2 else None
        pause()
        optimizer.consolidate_state_dict(to=1)
        optimizer.consolidate_state_dict(recipient_rank=-1)
        together = optimizer.state_dict()
        run(model, optimizer, [2], keywords["rank"])
        return alone, together, model.state_dict()


def test_one_rank_gets_the_whole_state_without_the_others(shared, job, processes):
    ranks = processes.start_ranks(3, save_alone_then_together, address=shared(2).address, job=job)
    for rank in ranks:
        rank.wait_for_pause()
    for rank in ranks:
        rank.proceed()
    results = [rank.result() for rank in ranks]
    alone = results[2][0]
    for _, together, _ in results:
        assert_same_state(together, alone)

    model, optimizer = plain()
    model.load_state_dict(reference(Recipe(make_model, steps=2), 3).weights)
    optimizer.load_state_dict(alone)
    replicas = [make_model() for _ in ranks]
    for rank, replica in enumerate(replicas):
        random_gradients(replica, rank, 2)
    for parameter, *copies in zip(model, *replicas, strict=True):
        parameter.grad = sum(each.grad for each in copies) / 3
    optimizer.step()
    assert_matches(results[0][2], model.state_dict())


def interleaved(model):
    model[4].requires_grad_(False)
    odd = {"params": [model[5], model[3], model[1]], "lr": 0.05, "label": "odd"}
    return AdamW([odd, {"params": [model[4], model[2], model[0]]}], lr=0.02)


def test_interleaved_groups_go_out_to_torch_and_back(start):
    model, optimizer = start(interleaved)
    run(model, optimizer, range(2))
    state = optimizer.state_dict()
    assert sorted(state["state"]) == [0, 1, 2, 4, 5]

    model_there, there = plain(interleaved)
    model_there.load_state_dict(model.state_dict())
    there.load_state_dict(state)
    run(model_there, there, range(2, 4))
    there.param_groups[0]["label"] = ["edited"]
    state = there.state_dict()
    untouched = copy.deepcopy(state)

    model, optimizer = start(interleaved, weights=model_there.state_dict(), shards=4)
    optimizer.load_state_dict(state)
    assert_same_state(optimizer.state_dict(), untouched)
    run(model, optimizer, range(4, 6))
    optimizer.param_groups[0]["label"].append("again")
    assert_same_state(state, untouched)
    assert optimizer.step_count == 6
    assert_matches(model.state_dict(), plain(interleaved, 6)[0].state_dict())


def reshaped(change, state):
    entries = state["state"].items()
    return {
        **state,
        "state": {
            key: {name: change(each) for name, each in entry.items()} for key, entry in entries
        },
    }


FORMS = {
    "as it is": lambda tensor: tensor,
    "float64": torch.Tensor.double,
    "column-major": lambda tensor: tensor.t().contiguous().t(),
    "sparse": lambda tensor: tensor.to_sparse() if tensor.dim() else tensor,
}


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_training_goes_on_from_torchs_state(fused, form, start):
    model_there, there = plain(partial(adamw, fused=fused, betas=(0.8, 0.9)), 3)
    model, optimizer = start(weights=model_there.state_dict())
    optimizer.load_state_dict(reshaped(form, saved(there.state_dict(), map_location="cpu")))
    run(model, optimizer, [3])
    run(model_there, there, [3])
    assert_matches(model.state_dict(), model_there.state_dict())
    assert_state_matches(optimizer.state_dict(), there.state_dict())


def test_16_bit_moments_and_plain_numbers_for_steps_are_taken(start):
    state = reshaped(lambda each: each.bfloat16(), plain(steps=2)[1].state_dict())
    expected = reshaped(torch.Tensor.float, state)
    for entry in state["state"].values():
        entry["step"] = 2
    _, optimizer = start()
    optimizer.load_state_dict(state)
    assert_same_state(optimizer.state_dict(), expected)


def two_groups(model):
    return [
        {"params": [model[5], model[2], model[0]], "lr": 0.05},
        {"params": [model[3], model[4]]},
    ]


def train_with_each_peer(store, rank, world_size):
    from fairscale.optim import OSS
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=world_size
    )
    states = []
    for peer in (OSS, ZeroRedundancyOptimizer):
        model = make_model()
        optimizer = peer(two_groups(model), AdamW, lr=0.02)
        run(model, optimizer, range(2))
        optimizer.consolidate_state_dict()
        states += [saved((model.state_dict(), optimizer.state_dict()))] if rank == 0 else []
    torch.distributed.destroy_process_group()
    return states


def test_training_goes_on_from_fairscale_and_from_zero(start, processes, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    (oss, zero), _ = processes.run_ranks(2, train_with_each_peer, tmp_path / "store", env=env)
    expected, _ = plain(lambda model: AdamW(two_groups(model), lr=0.02), 4)
    for weights, state in (oss, zero):
        model, optimizer = start(lambda model: AdamW(two_groups(model)), weights=weights)
        optimizer.load_state_dict(state)
        run(model, optimizer, range(2, 4))
        assert_matches(model.state_dict(), expected.state_dict())


def load_before_set_up(start, weights, state):
    model, optimizer = start(weights=weights)
    optimizer.load_state_dict(state)
    return model, optimizer


def load_model_first(start, weights, state):
    model, optimizer = start()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return model, optimizer


def load_model_through_data(start, weights, state):
    model, optimizer = start()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    optimizer.load_state_dict(state)
    return model, optimizer


def load_model_last(start, weights, state):
    model, optimizer = start()
    optimizer.load_state_dict(state)
    model.load_state_dict(weights)
    return model, optimizer


def load_model_last_and_push(start, weights, state):
    model, optimizer = load_model_last(start, weights, state)
    optimizer.push_weights()
    return model, optimizer


@pytest.mark.parametrize(
    "precision",
    [{}, {"dtype": torch.bfloat16}, {"weight_dtype": torch.float16}],
    ids=["float32", "bfloat16 model", "float16 on the wire"],
)
@pytest.mark.parametrize(
    "load",
    [
        load_before_set_up,
        load_model_first,
        load_model_through_data,
        load_model_last,
        load_model_last_and_push,
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(load, precision, start):
    unbroken_model, unbroken = start(**precision)
    run(unbroken_model, unbroken, range(3))
    weights, state = saved((unbroken_model.state_dict(), unbroken.state_dict()))
    assert list(state.get("stepwell", [])) == (["masters"] if precision else [])
    run(unbroken_model, unbroken, range(3, 6))

    model, optimizer = load(partial(start, seed=1, shards=4, **precision), weights, state)
    run(model, optimizer, range(optimizer.step_count, 6))
    assert_same_bits(model.state_dict(), unbroken_model.state_dict())
    assert_same_state(optimizer.state_dict(), unbroken.state_dict())


@each_rule
def test_each_rule_resumes_with_its_step_count_after_a_skipped_step(make, start):
    unbroken_model, unbroken = start(make)
    run(unbroken_model, unbroken, range(2))
    unbroken_model[0].grad.fill_(torch.inf)
    unbroken.step()
    weights, state = saved((unbroken_model.state_dict(), unbroken.state_dict()))
    plain(make)[1].load_state_dict(state)
    model, optimizer = load_before_set_up(partial(start, make), weights, state)
    assert optimizer.step_count == 3
    run(model, optimizer, [3])
    run(unbroken_model, unbroken, [3])
    assert_same_bits(model.state_dict(), unbroken_model.state_dict())


def test_a_thousand_tiny_updates_add_up_across_a_resume(wrap, job):
    def descend(name, checkpoint=None):
        model = torch.nn.ParameterList([torch.ones(3)])
        sgd = SGD(model.parameters(), lr=1e-5)
        optimizer = wrap(model, sgd, job=f"{job}-{name}", weight_dtype=torch.bfloat16)
        if checkpoint:
            model.load_state_dict(checkpoint[0])
            optimizer.load_state_dict(checkpoint[1])
        model[0].grad = torch.ones(3)
        for _ in range(500):
            optimizer.step()
        return saved((model.state_dict(), optimizer.state_dict()))

    weights, state = descend("second", descend("first"))
    expected = torch.ones(3)
    for _ in range(1000):
        expected -= 1e-5
    assert_same_bits(state["stepwell"], {"step_count": 1000, "masters": {0: expected}})
    assert_same_bits(weights["0"], torch.full((3,), 0.99).bfloat16().float())


@pytest.mark.parametrize("has_masters", [True, False], ids=["with masters", "without"])
def test_only_edited_weights_replace_the_masters_of_a_resumed_job(has_masters, start, job):
    model, optimizer = start(dtype=torch.bfloat16, job=job)
    run(model, optimizer, range(2))
    weights, state = saved((model.state_dict(), optimizer.state_dict()))
    masters = state["stepwell"]["masters"] if has_masters else state.pop("stepwell")["masters"]
    optimizer.close()

    model, optimizer = start(dtype=torch.bfloat16, job=job, resume=True)
    weights["2"].fill_(0.5)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_same_bits(model.state_dict(), weights)
    expected = {**masters, 2: weights["2"].float()}
    assert_same_bits(optimizer.state_dict()["stepwell"]["masters"], expected)


def test_the_wrapped_optimizer_saves_and_loads_the_jobs_state(wrap):
    model = make_model()
    optimizer = wrap(model, wrapped := adamw(model))
    run(model, optimizer, range(2))
    weights, state = saved((model.state_dict(), wrapped.state_dict()))
    run(model, optimizer, [7])
    model.load_state_dict(weights)
    wrapped.load_state_dict(state)
    run(model, optimizer, [2])
    assert_matches(model.state_dict(), plain(steps=3)[0].state_dict())


@pytest.mark.parametrize("bound_to_wrapped", [False, True])
def test_a_scheduler_stays_bound(bound_to_wrapped, wrap):
    model_there, there = plain()
    there.param_groups[0]["label"] = "mine"
    scheduler_there = OneCycleLR(there, 0.1, total_steps=10)
    run(model_there, there, range(3), scheduler=scheduler_there)

    model = copy.deepcopy(model_there)
    wrapped = adamw(model)
    optimizer = wrap(model, wrapped)
    scheduler = OneCycleLR(wrapped if bound_to_wrapped else optimizer, 0.1, total_steps=10)
    optimizer.load_state_dict(there.state_dict())
    scheduler.load_state_dict(saved(scheduler_there.state_dict()))
    run(model, optimizer, range(3, 8), scheduler=scheduler)
    run(model_there, there, range(3, 8), scheduler=scheduler_there)
    assert_matches(model.state_dict(), model_there.state_dict())
    assert_state_matches(saved(optimizer.state_dict()), there.state_dict())
    assert saved(scheduler.state_dict()) == saved(scheduler_there.state_dict())


def test_adamw_keeps_its_decay_decoupled_as_torch_does(start):
    state = plain(rule(Adam, lr=0.02, weight_decay=0.1), 1)[1].state_dict()
    (_, optimizer), (_, there) = start(), plain()
    optimizer.load_state_dict(state)
    there.load_state_dict(state)
    assert_same_state(optimizer.state_dict(), there.state_dict())


def test_the_hooks_of_both_optimizers_run(wrap):
    model, calls = make_model(), []
    wrapped = adamw(model)
    wrapped.register_state_dict_post_hook(lambda _, state: {"inner": state})
    optimizer = wrap(model, wrapped)
    optimizer.register_state_dict_pre_hook(calls.append)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state.pop("inner"))
    wrapped.register_load_state_dict_post_hook(calls.append)
    state = optimizer.state_dict()
    optimizer.load_state_dict(state)
    assert (list(state), calls) == (["inner"], [optimizer] * 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_a_plain_optimizer_that_trains_by_itself(clone, start):
    model, optimizer = start()
    run(model, optimizer, range(2))
    twin_model, twin = clone((model, optimizer))
    assert type(twin) is AdamW
    run(twin_model, twin, range(2, 4))
    assert optimizer.step_count == 2
    run(model, optimizer, range(2, 4))
    assert_matches(twin_model.state_dict(), model.state_dict())
    assert_state_matches(twin.state_dict(), optimizer.state_dict())


def test_state_that_the_wrapped_optimizer_came_with_moves_to_a_new_job(wrap):
    model, wrapped = plain(steps=2)
    optimizer = wrap(model, wrapped)
    assert optimizer.step_count == 2
    run(model, optimizer, range(2, 4))
    assert_matches(model.state_dict(), plain(steps=4)[0].state_dict())


def test_a_job_that_is_resumed_keeps_its_own_state(start, wrap, job, caplog):
    model, optimizer = start(job=job)
    run(model, optimizer, range(3))
    state = optimizer.state_dict()
    optimizer.close()
    optimizer = wrap(*plain(steps=1), resume=True)
    assert_same_state(optimizer.state_dict(), state)
    assert "not from the wrapped optimizer's" in caplog.text


SPOILED = [
    (lambda s: s.pop("state"), "has no 'state'"),
    (lambda s: s.update(param_groups=None), "'param_groups' is not a list"),
    (lambda s: s["param_groups"].append({"params": []}), "2 parameter groups and the optimizer 1"),
    (lambda s: s["param_groups"][0]["params"].pop(), "group 0 has 5 parameters.* 6 in the opt"),
    (lambda s: s["param_groups"][0].update(amsgrad=True), "state of 0 has no 'max_exp_avg_sq'"),
    (lambda s: s["state"].update({9: {}}), "the key 9"),
    (lambda s: s["state"].update({2: []}), "state of 2 is a list"),
    (lambda s: s["state"][5].pop("exp_avg_sq"), "state of 5 has no 'exp_avg_sq'"),
    (lambda s: s["state"][5].pop("step"), "state of 5 has no 'step'"),
    (lambda s: s["state"][5].update(step=1.5), "step of 5 is 1.5"),
    (lambda s: s["state"][5].update(step=torch.tensor(torch.nan)), "step of 5 is tensor.nan"),
    (lambda s: s["state"][5].update(square_avg=0), "5 has the unknown key 'square_avg'"),
    (
        lambda s: s["state"][3].update(exp_avg=torch.ones(31, 33)),
        r"exp_avg of 3 .*\[31, 33\].*\[33, 31\]",
    ),
    (lambda s: s["state"][4].update(exp_avg=torch.ones(7, device="meta")), "exp_avg of 4 .* meta"),
    (lambda s: s["state"][4].update(exp_avg=[0.0] * 7), "exp_avg of 4 is a list"),
    (lambda s: s.update(stepwell={"masters": {4: torch.ones(8)}}), r"master of 4 has shape \[8\]"),
    (lambda s: s.update(stepwell={"step_count": -1}), "step_count is -1"),
]


def test_a_wrong_state_is_refused_by_name_and_changes_nothing(start):
    model, optimizer = start()
    run(model, optimizer, range(2))
    before = saved(optimizer.state_dict())
    for spoil, message in SPOILED:
        state = plain(partial(adamw, lr=0.5), 1)[1].state_dict()
        spoil(state)
        with pytest.raises(stepwell.Invalid, match=message):
            optimizer.load_state_dict(state)
    with pytest.raises(stepwell.Invalid, match="is a str; pass a state_dict"):
        optimizer.load_state_dict("optimizer.pt")
    assert_same_state(optimizer.state_dict(), before)
    run(model, optimizer, [2])
    assert_matches(model.state_dict(), plain(steps=3)[0].state_dict())


def test_a_load_does_not_swallow_a_clip(start):
    model, optimizer = start()
    random_gradients(model, 0, 0)
    optimizer.clip_grad_norm_(1.0)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    expected = reference(Recipe(make_model, steps=1, clips=((1.0, 2.0),)))
    assert_matches(model.state_dict(), expected.weights)


def load_then_train(checkpoint, pause_before=None, **keywords):
    """A script that always starts by loading. Return its weights, and where the load left it."""
    keywords["timeout"] = DEADLINE_SECONDS / 2
    with joined(Recipe(make_model), min_trainers=2, **keywords) as (model, optimizer):
        model.load_state_dict(checkpoint[0])
        optimizer.load_state_dict(checkpoint[1])
        loaded = optimizer.step_count, optimizer.param_groups[0]["lr"]
        optimizer.param_groups[0]["lr"] = 0.02
        while optimizer.step_count < 6:
            if optimizer.step_count == pause_before:
                pause()
            run(model, optimizer, [optimizer.step_count])
        return model.state_dict(), loaded


def test_a_restarted_trainers_load_does_not_reset_the_job(shared, job, processes):
    model, optimizer = plain(steps=2)
    optimizer.param_groups[0]["lr"] = 0.5
    start = partial(processes.start, load_then_train, (model.state_dict(), optimizer.state_dict()))
    keywords = {"address": shared(2).address, "job": job, "world_size": 2}
    survivor, lost = start(rank=1, **keywords), start(4, rank=0, **keywords)
    lost.wait_for_pause()
    lost.kill()
    restarted = start(rank=0, **keywords)
    expected = plain(steps=6)[0].state_dict()
    for trainer, loaded in ((survivor, (2, 0.5)), (restarted, (4, 0.02))):
        assert_matches(trainer.result(), (expected, loaded))
