"""A list of optimizers is one job, in which each optimizer works on its own part as it did."""

import copy
import gc
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch.optim import SGD, AdamW, Muon
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

import stepwell
from pytorch import ddp
from pytorch.muon import ExactMuon, InTurn, exact_pair, muon_and_adamw
from pytorch.recipes import assert_matches, assert_same_bits, random_gradients, tensors
from pytorch.states import assert_same_state, assert_state_matches, run, saved


def make_model(seed=0):
    """Muon gets the tensors 1 and 3, so its keys in a state dict are not the model's."""
    torch.manual_seed(seed)
    return tensors((7,), (33, 31), (9_001,), (5, 40), ())


def plain(steps=0):
    model = make_model()
    run(model, optimizers := exact_pair(model), range(steps))
    return model, optimizers


@pytest.fixture
def start(wrap):
    """`start()` returns a model, its ShardedOptimizer, and the Muon and the AdamW in that."""

    def make(seed=0, **keywords):
        model = make_model(seed)
        optimizers = muon_and_adamw(model)
        return model, wrap(model, optimizers, **keywords), *optimizers

    return make


def train_under_a_clip(run, is_scaled):
    model = ddp.network()
    if run.is_ddp:
        forward, *optimizers = run.wrap(model, *exact_pair(model))
    else:
        forward, *optimizers = run.wrap(model, tuple(muon_and_adamw(model)))
    scaler, norms = torch.amp.GradScaler("cpu", enabled=is_scaled), []
    for step in range(ddp.STEPS):
        model.zero_grad()
        overflows = is_scaled and (run.rank, step) == (1, 1)
        scaler.scale(run.loss(forward, step) * (torch.inf if overflows else 1)).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert norms[0] > 0.3
    return ddp.values(model), norms[2:], scaler.get_scale()


def test_muon_and_adamw_under_one_clip_match_ddp(ranks):
    ranks.assert_matches(train_under_a_clip, False)
    ranks.assert_matches(train_under_a_clip, True, warns="skip")


def test_a_gradient_that_is_not_finite_skips_every_optimizers_step(start):
    model, optimizer, *_ = start()
    random_gradients(model, 0, 0)
    model[0].grad[3] = torch.nan
    optimizer.step()
    assert not optimizer.last_step.applied
    assert_same_bits(model.state_dict(), make_model().state_dict())


def test_a_checkpoint_resumes_to_the_bit_on_another_number_of_shards(start, cluster, job, tmp_path):
    storage = ["--checkpoint-storage", str(tmp_path)]
    model, optimizer, *_ = start(address=(first := cluster(2, flags=storage)).address)
    run(model, optimizer, range(2))
    optimizer.save_checkpoint()
    optimizer.close()
    for shard in first.processes:
        shard.kill()
    model, optimizer, *_ = start(1, address=cluster(3, flags=storage).address, resume=True)
    run(model, optimizer, range(optimizer.step_count, 4))
    unbroken_model, unbroken, *_ = start()
    run(unbroken_model, unbroken, range(4))
    assert_same_bits(model.state_dict(), unbroken_model.state_dict())
    assert_same_state(optimizer.state_dict(), unbroken.state_dict())


# ---- Groups and schedulers


def test_schedulers_on_the_wrapper_and_on_each_optimizer_work_without_a_warning(start):
    cycle = partial(OneCycleLR, max_lr=0.05, total_steps=9)
    model, optimizer, muon, adamw = start()
    twin, optimizers = plain()
    with warnings.catch_warnings(action="error"):
        ours = InTurn([cycle(muon), cycle(adamw), ExponentialLR(optimizer, 0.5)])
        run(model, optimizer, range(3), scheduler=ours)
    theirs = InTurn([*map(cycle, optimizers), *(ExponentialLR(each, 0.5) for each in optimizers)])
    run(twin, optimizers, range(3), scheduler=theirs)
    assert list(map(id, optimizer.param_groups)) == [
        id(*muon.param_groups),
        id(*adamw.param_groups),
    ]
    assert_matches(model.state_dict(), twin.state_dict())


def test_a_scheduler_on_the_wrapper_cannot_cycle_an_option_that_only_some_have(start):
    with pytest.raises(ValueError, match="cycle_momentum"):
        OneCycleLR(start()[1], 0.05, total_steps=9)


def grow(model, muon, wrap):
    """Add a group to the first optimizer, and unfreeze a parameter into the second."""
    model[2].requires_grad_(False)
    model[3].requires_grad_(False)
    first, second = muon([model[1]], lr=0.02), AdamW([model[0], model[2]], lr=0.05, eps=0.1)
    optimizer = wrap([first, second])
    run(model, optimizer, range(2))
    model.requires_grad_(True)
    first.add_param_group({"params": [model[3]], "lr": 0.04})
    run(model, optimizer, range(2, 4))
    return model.state_dict()


def test_groups_are_added_to_a_wrapped_optimizer(wrap):
    model = make_model()
    actual = grow(model, Muon, partial(wrap, model))
    assert_matches(actual, grow(make_model(), ExactMuon, InTurn))


@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_a_parameter_that_moves_to_another_optimizer_starts_afresh(kind, wrap):
    def move(model, wrap):
        first, second = SGD([model[0], model[1]], lr=0.1, momentum=0.5), kind([model[2]], lr=0.1)
        second.param_groups[0]["momentum"] = 0.5
        optimizer = wrap([first, second])
        run(model, optimizer, range(2))
        second.param_groups[0]["params"].append(first.param_groups[0]["params"].pop())
        run(model, optimizer, range(2, 4))
        return model.state_dict()

    model = make_model()
    assert_matches(move(model, partial(wrap, model)), move(make_model(), InTurn))


def test_a_whole_group_that_moves_starts_afresh_even_if_the_order_of_all_groups_stays(wrap):
    def move(model, wrap):
        first = SGD([{"params": model[0]}, {"params": model[1]}], lr=0.1, momentum=0.5)
        second = SGD([model[2]], lr=0.1, momentum=0.5)
        optimizer = wrap([first, second])
        run(model, optimizer, range(2))
        second.param_groups.insert(0, first.param_groups.pop())
        run(model, optimizer, range(2, 4))
        return model.state_dict()

    model = make_model()
    assert_matches(move(model, partial(wrap, model)), move(make_model(), InTurn))


def test_a_change_of_the_wrappers_list_of_groups_is_refused_as_ambiguous(start):
    model, optimizer, *_ = start()
    groups = optimizer.param_groups
    for change in (
        lambda: optimizer.add_param_group({"params": [torch.ones(2)]}),
        lambda: setattr(optimizer, "param_groups", groups[:1]),
        groups.pop,
    ):
        with pytest.raises(stepwell.Invalid, match=r"several optimizers.*its add_param_group"):
            change()
    optimizer.param_groups = list(groups)
    assert type(copy.deepcopy(groups)) is list
    run(model, optimizer, [0])
    assert_matches(model.state_dict(), plain(1)[0].state_dict())


# ---- State


def test_the_state_dict_is_one_optimizers_and_each_part_is_torchs(start):
    model, optimizer, *wrapped = start()
    run(model, optimizer, range(2))
    muon, adamw = (each.state_dict() for each in plain(2)[1])
    for ours, theirs in zip(wrapped, (muon, adamw), strict=True):
        assert_state_matches(ours.state_dict(), theirs)
    joined = {
        "state": muon["state"] | {2 + key: entry for key, entry in adamw["state"].items()},
        "param_groups": [*muon["param_groups"], {**adamw["param_groups"][0], "params": [2, 3, 4]}],
    }
    assert_state_matches(optimizer.state_dict(), joined)


@pytest.mark.parametrize("form", ["joined", "list", "each", "before wrapping"])
def test_state_is_loaded_in_any_form(form, start, wrap, job):
    model, optimizers = plain(2)
    optimizers[0].param_groups[0]["lr"] = 0.03
    parts = saved([each.state_dict() for each in optimizers])
    ours = copy.deepcopy(model)
    wrapped = muon_and_adamw(ours)
    optimizer = None if form == "before wrapping" else wrap(ours, wrapped)
    if form == "joined":
        _, other, *_ = start(job=f"{job}-other")
        other.load_state_dict(parts)
        optimizer.load_state_dict(saved(other.state_dict()))
    elif form == "list":
        optimizer.load_state_dict(parts)
    else:
        for each, part in zip(wrapped, parts, strict=True):
            each.load_state_dict(part)
    optimizer = optimizer or wrap(ours, wrapped)
    run(ours, optimizer, range(2, 4))
    run(model, optimizers, range(2, 4))
    assert_matches(ours.state_dict(), model.state_dict())
    assert optimizer.step_count == (2 if form == "each" else 4)


def test_masters_and_a_scripts_own_values_survive_a_joined_state_dict(start, job):
    model, optimizer, muon, adamw = start(weight_dtype=torch.bfloat16)
    run(model, optimizer, range(2))
    muon.state["count"], adamw.state["count"] = 1, 2
    optimizer.state[model[2]]["mu"] = 3
    weights, state = saved((model.state_dict(), optimizer.state_dict()))
    run(model, optimizer, [2])

    other, resumed, muon, adamw = start(1, weight_dtype=torch.bfloat16, job=f"{job}-resumed")
    other.load_state_dict(weights)
    resumed.load_state_dict(state)
    run(other, resumed, [2])
    assert (muon.state["count"], adamw.state["count"], adamw.state[other[2]]["mu"]) == (1, 2, 3)
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


def test_each_optimizers_state_is_live_and_its_own(start):
    def edit(model, optimizer, muon, adamw):
        run(model, optimizer, range(2))
        assert list(map(id, muon.state)) == [id(model[1]), id(model[3])]
        assert model[1] not in adamw.state
        muon.state[model[1]]["momentum_buffer"].neg_()
        adamw.state.clear()
        run(model, optimizer, range(2, 4))
        return model.state_dict()

    model, optimizer, muon, adamw = start()
    twin, optimizers = plain()
    assert_matches(edit(model, optimizer, muon, adamw), edit(twin, optimizers, *optimizers))
    assert len(optimizer.state) == len(model)
    assert optimizer.state[model[0]] is adamw.state[model[0]]
    optimizer.state = {}
    assert muon.state == adamw.state == {}


def test_a_wrong_state_is_refused_and_changes_nothing(start):
    model, optimizer, *_ = start()
    run(model, optimizer, [0])
    before = saved(optimizer.state_dict())
    muon, adamw = (each.state_dict() for each in plain(3)[1])
    for state, message in [
        ([muon], "1 state dicts, for 2 optimizers"),
        ([muon, None], "is a NoneType; pass a state_dict"),
        ([adamw, muon], "group 0 has 3 parameters in the dict and 2"),
        (muon, "1 parameter groups and the optimizer 2"),
        ([muon, {**adamw, "state": {9: {}}}], "the key 9"),
        ({**before, "state": {9: {}}}, "the key 9"),
        ({**before, "state": {0: before["state"][2]}}, "state of 1 has the unknown key"),
        ({**before, "stepwell": {"masters": {9: torch.ones(1)}}}, "'masters' has the key 9"),
        ({**before, "stepwell": {"optimizers": {1: 5}}}, "'optimizers' is a int"),
    ]:
        with pytest.raises(stepwell.Invalid, match=message):
            optimizer.load_state_dict(state)
    assert_same_state(optimizer.state_dict(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_a_list_of_plain_optimizers(clone, start, wrap, job):
    model, optimizer, *_ = start()
    run(model, optimizer, range(2))
    twin, copies = clone((model, optimizer))
    assert list(map(type, copies)) == [Muon, AdamW]
    run(twin, wrap(twin, copies, job=f"{job}-copy"), [2])
    run(model, optimizer, [2])
    assert_same_bits(twin.state_dict(), model.state_dict())


# ---- Hooks and guards


def test_each_hook_runs_once_for_its_own_optimizer(start):
    _, *optimizers = start()
    calls, sizes = [], []
    for index, each in enumerate(optimizers):
        for call in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                register = getattr(each, f"register_{call}_{when}_hook")
                register(lambda called, *_, n=index: calls.append((optimizers.index(called), n)))
    optimizer, _, adamw = optimizers
    adamw.register_state_dict_post_hook(lambda _, state: {**state, "size": len(state["state"])})
    adamw.register_load_state_dict_pre_hook(lambda _, state: sizes.append(state["size"]))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [(n, n) for n in (0, 1, 2, 1, 2, 0)] * 3
    assert sizes == [0]


def test_no_wrapped_optimizer_steps_or_is_unscaled_until_it_is_let_go(wrap):
    model = make_model()
    optimizers = muon_and_adamw(model)
    optimizer, scaler = wrap(model, optimizers), torch.amp.GradScaler("cpu")
    scaler.scale(model[4]).backward()
    for each in optimizers:
        with pytest.raises(stepwell.Invalid, match="step only the ShardedOptimizer"):
            each.step()
        with pytest.raises(stepwell.Invalid, match="unscaled twice"):
            scaler.unscale_(each)
    optimizer.close()
    scaler.step(optimizers[1])
    assert list(map(id, optimizers[1].state)) == [id(model[4])]


def test_the_wrapper_is_collected_while_its_optimizers_live(shared, job):
    model = make_model()
    optimizers = muon_and_adamw(model)
    find = weakref.ref(
        stepwell.ShardedOptimizer(model, optimizers, address=shared(2).address, job=job)
    )
    gc.collect()
    assert find() is None
    assert [each.state for each in optimizers] == [{}, {}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: [], "list of optimizers is empty"),
        (lambda model: [SGD(model)] * 2, "in the list twice"),
        (lambda model: [Muon([model[1]]), AdamW(model)], "1 is in two optimizers, Muon and AdamW"),
        (lambda model: [muon_and_adamw(model)], "is a list; pass a torch.optim.Optimizer"),
        (lambda model: [Muon([model[1]]), AdamW], "the class AdamW; pass an instance"),
        (lambda model: iter(muon_and_adamw(model)), "or one list of them"),
    ],
)
def test_a_wrong_list_is_refused(make, message, shared, job):
    model = make_model()
    with pytest.raises(stepwell.Error, match=message):
        stepwell.ShardedOptimizer(model, make(model), address=shared(2).address, job=job)


def test_no_scheduler_cycles_momentum_in_place_of_betas(wrap):
    model = torch.nn.Linear(2, 2)
    both = torch.optim.AdamW([model.bias])
    both.defaults["momentum"] = both.param_groups[0]["momentum"] = 0.5
    optimizer = wrap(model, [torch.optim.SGD([model.weight]), both])
    with pytest.raises(ValueError, match="cycle_momentum"):
        OneCycleLR(optimizer, 0.05, total_steps=9)
