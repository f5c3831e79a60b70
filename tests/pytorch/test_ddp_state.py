"""Scripts that read, change, save or load `optimizer.state` give DDP's weights."""

import copy
import gc
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

import stepwell
from pytorch.ddp import STEPS, adamw, assert_close, network, sgd, train, values
from pytorch.traffic import bytes_during

RULES = {
    "AdamW": adamw,
    "SGD": sgd,
    "plain SGD": partial(torch.optim.SGD, lr=0.1),
    "NAdam": partial(torch.optim.NAdam, lr=0.05, eps=0.1),
    "RMSprop": partial(torch.optim.RMSprop, lr=0.02, eps=0.1, momentum=0.5, centered=True),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1),
}

# ---- torch.distributed.checkpoint


def two_groups(model, rule):
    return RULES[rule]([{"params": model[0].parameters()}, {"params": model[-1].parameters()}])


def save_and_resume(run, rule, saved_at, options):
    """The second half trains a new model with a new optimizer, as a new process would."""
    options = dcp_state.StateDictOptions(**options)

    def begin():
        model = network(nn.BatchNorm1d(96))
        forward, optimizer = run.wrap(model, two_groups(model, rule))
        return model, forward, optimizer

    def advance(steps):
        for step in steps:
            run.loss(forward, step).backward()
            optimizer.step()
            optimizer.zero_grad()

    def gather():
        weights, state = dcp_state.get_state_dict(forward, optimizer, options=options)
        return {"weights": weights, "state": state}

    model, forward, optimizer = begin()
    advance(range(saved_at))
    optimizer.param_groups[1]["lr"] /= 2
    # Each rank has running statistics of its own, and either's could be saved.
    forward(torch.ones(2, 16))
    dcp.save(gather(), checkpoint_id=run.folder)
    advance(range(saved_at, STEPS))
    unbroken = values(model)

    model, forward, optimizer = begin()
    loaded = gather()
    dcp.load(loaded, checkpoint_id=run.folder)
    dcp_state.set_state_dict(
        forward,
        optimizer,
        model_state_dict=loaded["weights"],
        optim_state_dict=loaded["state"],
        options=options,
    )
    advance(range(saved_at, STEPS))
    return unbroken, values(model)


@pytest.mark.parametrize("rule", RULES)
def test_distributed_checkpoints_save_and_resume(rule, ranks):
    ranks.assert_matches(save_and_resume, rule, 2, {})


@pytest.mark.parametrize(
    ("saved_at", "options"),
    [(0, {}), (2, {"flatten_optimizer_state_dict": True}), (2, {"full_state_dict": True})],
    ids=["before any step", "flattened", "full"],
)
def test_distributed_checkpoints_work_in_their_other_forms(saved_at, options, ranks):
    ranks.assert_matches(save_and_resume, "AdamW", saved_at, options)


# ---- Reading


def read_everything(run, rule):
    def after(run, model, optimizer, _):
        state, first = optimizer.state, model[0].weight
        entries = [dict(state.get(parameter, {})) for parameter in model.parameters()]
        return copy.deepcopy([bool(state), len(state), first in state, entries]) if run.rank else 0

    return train(run, None, after, make=RULES[rule])


@pytest.mark.parametrize("rule", RULES)
def test_the_state_reads_as_torchs_does_and_one_rank_may_read_it_alone(rule, ranks):
    ranks.assert_matches(read_everything, rule)


def keep_references(run):
    model = network()
    inner = adamw(model.parameters())
    forward, optimizer = run.wrap(model, inner)
    seen, entry, moment = [], None, None
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
        if step == 0:
            entry, moment = optimizer.state[model[0].bias], inner.state[model[0].weight]["exp_avg"]
        gc.collect()
        seen.append((entry["step"].item(), entry["exp_avg_sq"].clone(), moment.clone()))
        if step == 2:
            moment.zero_()
    return seen, values(model)


def test_an_entry_that_the_script_keeps_follows_the_steps(ranks):
    ranks.assert_matches(keep_references)


def traffic_of_reads(run):
    model = nn.Sequential(nn.Linear(16, 2000), nn.Linear(2000, 100), nn.Linear(100, 4))
    _, optimizer = run.wrap(model, adamw(model.parameters()))

    def step(read):
        run.loss(model, 0).backward()
        optimizer.step()
        read()

    reads = [list, lambda: bool(optimizer.state), lambda: optimizer.state[model[2].bias], list]
    return [bytes_during(partial(step, read)) for read in reads]


def test_only_what_is_read_is_fetched(ranks):
    for plain, *others in ranks.under_stepwell(traffic_of_reads, transport="grpc"):
        for each in others:
            assert each == pytest.approx(plain, rel=0.03)


# ---- Changing


def clear_all(optimizer, _):
    optimizer.state.clear()


def pop_one(optimizer, model):
    optimizer.state.pop(model[0].weight)


def clear_one(optimizer, model):
    optimizer.state[model[0].bias].clear()


def assign_a_new_dict(optimizer, _):
    optimizer.state = defaultdict(dict)


def halve_the_moments(optimizer, _):
    for entry in optimizer.state.values():
        entry["exp_avg"].mul_(0.5)


def reset_some_rows(optimizer, model):
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[model[0].weight][name][10:20] = 0


def replace_a_moment(optimizer, model):
    optimizer.state[model[0].bias]["exp_avg"] = torch.ones(96)


def restart_the_counts(optimizer, _):
    for entry in optimizer.state.values():
        entry["step"].zero_()


def move_to_the_same_device(optimizer, _):
    for entry in optimizer.state.values():
        for name, value in entry.items():
            entry[name] = value.to("cpu", copy=True)


def keep_a_sum_in_the_state(optimizer, model):
    entry = optimizer.state[model[0].bias]
    entry["total"] = entry.get("total", 0) + model[0].bias.detach()
    optimizer.state["calls"] = {"count": optimizer.state["calls"].get("count", 0) + 1}
    model[0].bias.data.copy_(entry["total"] / optimizer.state["calls"]["count"])


def load_its_own_with_a_change(optimizer, _):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"].neg_()
    optimizer.load_state_dict(saved)


CHANGES = [
    clear_all,
    pop_one,
    clear_one,
    assign_a_new_dict,
    halve_the_moments,
    reset_some_rows,
    replace_a_moment,
    restart_the_counts,
    move_to_the_same_device,
    keep_a_sum_in_the_state,
    load_its_own_with_a_change,
]


def change_the_state(run, change, through, after_a_clip):
    model = network()
    inner = adamw(model.parameters())
    forward, optimizer = run.wrap(model, inner)
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        if after_a_clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if step in (1, 2):
            change(optimizer if through == "ours" else inner, model)
        optimizer.step()
    return values(model), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("through", "after_a_clip"), [("ours", False), ("ours", True), ("the wrapped one", False)]
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_state_reaches_the_next_step(change, through, after_a_clip, ranks):
    ranks.assert_matches(change_the_state, change, through, after_a_clip)


def change_the_state_on_one_rank(run, rank):
    def after(run, model, optimizer, _):
        if run.rank == rank:
            reset_some_rows(optimizer, model)

    return train(run, None, after, make=adamw)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_change_on_one_rank_is_an_error_on_both(rank, ranks):
    message = r"optimizer\.state was changed for 0\.weight.*load_state_dict"
    ranks.assert_refused(message, change_the_state_on_one_rank, rank)


def save_after_a_change(run):
    model = network()
    _, optimizer = run.wrap(model, adamw(model.parameters()))
    run.loss(model, 0).backward()
    optimizer.step()
    halve_the_moments(optimizer, model)
    expected = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(stepwell.Invalid, match=r"push_weights\(\) on every rank"):
        optimizer.save_checkpoint()
    optimizer.push_weights()
    if run.rank == 1:
        optimizer.save_checkpoint()
    torch.distributed.barrier()
    assert_close(optimizer.state_dict()["state"], expected)


def test_a_save_neither_misses_a_change_nor_waits_for_the_other_ranks(ranks):
    ranks.under_stepwell(save_after_a_change)


def test_a_lone_trainers_change_is_saved_and_outlasts_it(wrap, ranks):
    model = network()
    for call in ("save_checkpoint", "close"):
        keywords = {"address": ranks.address, "job": f"lone-{call}"}
        optimizer = wrap(model, adamw(model.parameters()), **keywords)
        model(torch.ones(16)).sum().backward()
        optimizer.step()
        halve_the_moments(optimizer, model)
        expected = copy.deepcopy(optimizer.state_dict()["state"])
        getattr(optimizer, call)()
        optimizer.close()
        resumed = wrap(model, adamw(model.parameters()), resume=True, **keywords)
        assert_close(resumed.state_dict()["state"], expected)
        resumed.close()


def keep_only_a_view_of_a_moment(run):
    views = []

    def before(_run, model, optimizer, step):
        if step == 1:
            views.append(optimizer.state[model[0].weight]["exp_avg"].data[3:])
        for view in views:
            view.mul_(0.1)

    return train(run, before, make=adamw)


def test_a_view_of_a_moment_stays_a_view_of_it(ranks):
    ranks.assert_matches(keep_only_a_view_of_a_moment)
