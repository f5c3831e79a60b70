"""An optimizer that runs in the trainers gives DDP's result, or an error on every rank."""

import copy
import gc
import logging
import math
import pickle
import types
from functools import partial

import numpy
import pytest
import torch
from schedulefree import AdamWScheduleFree, AdamWScheduleFreeClosure, ScheduleFreeWrapper
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.optim import LBFGS, SGD, AdamW

import stepwell
from pytorch.custom_optimizers import Lamb, Lion, Sam, Scattered, WithMasters, lamb_and_adamw
from pytorch.ddp import NOT_SHARDED, STEPS, assert_close, network, train, values
from pytorch.muon import InTurn
from pytorch.recipes import assert_same_bits, regression
from pytorch.traffic import bytes_during


class DecayingAdamW(AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            group["eps"] *= 10
        return super().step(closure)


class AsOne(InTurn):
    """Plain optimizers with what a GradScaler and a script read of one."""

    @property
    def param_groups(self):
        return [group for optimizer in self for group in optimizer.param_groups]

    @property
    def state(self):
        return {key: entry for optimizer in self for key, entry in optimizer.state.items()}


def wrap_one_or_list(run, model, made, **keywords):
    if isinstance(made, list) and run.is_ddp:
        made = AsOne(made)
    return run.wrap(model, made, **keywords)


# ---- Loops


def plain_loop(run, make):
    return train(run, make=make)


@pytest.mark.parametrize("make", [Lion, Lamb, Scattered, DecayingAdamW, WithMasters])
def test_a_class_gets_the_bits_that_it_gets_under_ddp(make, ranks):
    for transport in ("auto", "grpc"):
        actual = ranks.under_stepwell(plain_loop, make, transport=transport)
        assert_same_bits(actual, ranks.under_ddp(plain_loop, make))


class Awkward(nn.Module):
    """It has buffers, a transposed weight, and parameters that one rank or no rank uses."""

    def __init__(self, rank):
        super().__init__()
        self.body, self.rank = network(nn.BatchNorm1d(96)), rank
        self.body[0].weight.data = self.body[0].weight.data.t().contiguous().t()
        self.sometimes, self.never = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, inputs):
        return self.body(inputs) * (self.sometimes if self.rank else 1)


CLIPS = {
    "none": lambda *_: None,
    "torch's": lambda model, _: clip_grad_norm_(model.parameters(), 0.3),
    "a part": lambda model, _: clip_grad_norm_(model.body[0].parameters(), 0.1),
    "values": lambda model, _: clip_grad_value_(model.parameters(), 0.01),
    "its own": lambda model, optimizer: getattr(
        optimizer, "clip_grad_norm_", partial(clip_grad_norm_, model.parameters())
    )(0.3),
}


def busy_loop(run, make, clip):
    model, seen = Awkward(run.rank), []
    made = make(model.parameters())
    first = made[0] if isinstance(made, list) else made
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first, 0.8)
    first.register_step_pre_hook(lambda *_: seen.append(model.body[0].weight.grad.norm()))
    first.register_step_post_hook(lambda *_: seen.append(model.body[0].weight.detach().norm()))
    forward, optimizer = wrap_one_or_list(run, model, made, find_unused_parameters=True)
    for step in range(STEPS):
        optimizer.zero_grad()
        with run.no_sync():
            run.loss(forward, step).backward()
        run.loss(forward, step, part=1).backward()
        seen.append(CLIPS[clip](model, optimizer))
        optimizer.step()
        scheduler.step()
        if run.rank == 0:
            seen.append(get_total_norm([model.body[0].weight.grad]))
        model.body[0].weight.data.clamp_(-0.2, 0.2)
        if step == 1:
            first.state[model.body[0].weight]["first"].zero_()
    state = {name: dict(optimizer.state.get(each, {})) for name, each in model.named_parameters()}
    return dict(model.named_parameters()), state, [each for each in seen if each is not None]


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("make", [Lamb, lamb_and_adamw])
def test_clips_accumulation_unused_parameters_schedulers_hooks_and_edits(make, clip, ranks):
    ranks.assert_matches(busy_loop, make, clip)


def in_sixteen_bits(run):
    model = network().bfloat16()
    forward, optimizer = run.wrap(model, Lamb(model.parameters()))
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(lambda inputs: forward(inputs.bfloat16()), step).backward()
        optimizer.step()
    return values(model)


def test_a_sixteen_bit_model_gets_ddps_bits(ranks):
    assert_same_bits(ranks.under_stepwell(in_sixteen_bits), ranks.under_ddp(in_sixteen_bits))


def scaled_loop(run, make, unscales):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=256.0)
    made = make(model.parameters())
    forward, optimizer = wrap_one_or_list(run, model, made)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = run.loss(forward, step) * (math.inf if (run.rank, step) == (1, 1) else 1)
        scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()
    return values(model), scaler.get_scale()


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("make", [Scattered, lamb_and_adamw])
def test_an_overflow_on_one_rank_skips_the_step_on_all(make, unscales, ranks):
    ranks.assert_matches(scaled_loop, make, unscales, warns="step 1 is skipped")


def test_the_rank_whose_own_gradient_was_not_finite_says_so(ranks):
    outcomes = ranks.try_stepwell(closure_loop, Lion, 2)
    warnings = [[each for each in one.warnings if "own gradient" in each] for one in outcomes]
    assert warnings == [[], ["step 2 is skipped for rank 1's own gradient, which was not finite"]]


def closure_loop(run, make, poisoned=None):
    """Under DDP the `poisoned` step is left out. Under Stepwell rank 1 makes it a NaN."""
    model, losses = network(), []
    forward, optimizer = run.wrap(model, make(model.parameters()))

    def closure(factor=1.0):
        optimizer.zero_grad()
        (loss := run.loss(forward, step) * factor).backward()
        return loss.detach()

    for step in range(STEPS):
        if step == poisoned and run.is_ddp:
            continue
        if make is Sam:
            closure()
        factor = math.nan if (run.rank, step) == (1, poisoned) else 1.0
        losses.append(optimizer.step(partial(closure, factor)))
    return values(model), losses[-1]


@pytest.mark.parametrize("make", [Lamb, AdamWScheduleFreeClosure, Sam])
def test_a_closure_runs_where_the_optimizer_calls_it_and_a_nan_there_is_undone(make, ranks):
    ranks.assert_matches(closure_loop, make)
    ranks.assert_matches(closure_loop, make, 2, warns="step 2 is skipped")


def spoil_the_shards_gradient_during_the_step(run):
    """The local step has been made by the time that the shards skip it."""
    model = network()
    made = lamb_and_adamw(model.parameters(), Scattered)

    def spoil(*_):
        if (run.rank, step) == (1, 2):
            model[0].bias.grad[0] = math.nan

    made[0].register_step_post_hook(spoil)
    forward, optimizer = wrap_one_or_list(run, model, made)
    for step in range(STEPS):
        if not (run.is_ddp and step == 2):
            optimizer.zero_grad()
            run.loss(forward, step).backward()
            optimizer.step()
    return values(model)


def test_a_step_that_the_shards_skip_is_undone_in_the_trainers(ranks):
    ranks.assert_matches(spoil_the_shards_gradient_during_the_step, warns="step 2 is skipped")


def uneven(run, make):
    """Rank 0 sits out two steps, in eval mode if there is one. Under DDP it takes rank 1's data."""
    model = network()
    forward, optimizer = run.wrap(model, make(model.parameters()))
    switch = {mode: getattr(optimizer, mode, lambda: None) for mode in ("train", "eval")}
    own = run.rank
    for epoch in range(2):
        switch["train"]()
        for step in range(3 if own or run.is_ddp else 1):
            run.rank = 1 if step else own
            optimizer.zero_grad()
            run.loss(forward, 3 * epoch + step).backward()
            optimizer.step()
        switch["eval"]()
        if not run.is_ddp:
            optimizer.sit_out()
    return values(model)


@pytest.mark.parametrize("make", [Scattered, AdamWScheduleFree])
def test_a_rank_that_sits_out_keeps_up_with_the_state(make, ranks):
    ranks.assert_matches(uneven, make)


def unfreeze(run):
    model = network()
    forward, optimizer = run.wrap(model, Lamb(model[2].parameters()))
    for step in range(STEPS):
        if step == 2:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        if step == 3 and not run.is_ddp:
            optimizer.close()
            torch.distributed.barrier()
            optimizer = run.shard(model, Lamb(model[2].parameters()), job=run.job, resume=True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        model.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
    return values(model)


def test_a_group_may_be_added_later_even_after_a_resume(ranks):
    ranks.assert_matches(unfreeze)


# ---- State dicts


def through_state_dicts(run, make):
    """Every rank steps a plain optimizer on its own data, and all then load rank 0's."""
    model = network()
    plain = make(model.parameters())
    each_plain = plain if isinstance(plain, list) else [plain]
    regression(model, 0 if run.is_ddp else run.rank, 0)
    for each in each_plain:
        each.param_groups[0]["lr"] = 0.02
        each.step()
    saved = [copy.deepcopy(each.state_dict()) for each in each_plain]
    made = make(model.parameters())
    each_made = made if isinstance(made, list) else [made]
    for each, state_dict in zip(each_made, saved, strict=True) if run.is_ddp else ():
        each.load_state_dict(state_dict)
    forward, optimizer = wrap_one_or_list(run, model, made)
    if not run.is_ddp:
        optimizer.load_state_dict(saved)
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
        if step == 1 and not run.is_ddp:
            torch.save(optimizer.state_dict(), path := run.folder / f"state-{run.rank}")
            optimizer.load_state_dict(torch.load(path))
            assert optimizer.step_count == 2 + (make is lamb_and_adamw)
    return values(model), [each.state_dict()["state"] for each in each_made]


@pytest.mark.parametrize("make", [Scattered, lamb_and_adamw])
def test_state_dicts_go_both_ways_and_the_lowest_ranks_counts(make, ranks):
    ranks.assert_matches(through_state_dicts, make)


def wrap_with_state(run):
    model = network()
    made = Lamb(model.parameters())
    regression(model, 0 if run.is_ddp else run.rank, 0)
    made.step()
    return train(run, model=model, make=lambda _: made), list(made.state.values())


def test_a_new_job_takes_the_state_that_the_lowest_rank_has_already(ranks):
    ranks.assert_matches(wrap_with_state)


def step_alone(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        regression(model, 0, step)
        optimizer.step()


def test_a_load_that_fails_changes_nothing(wrap):
    model = network()
    first, second = Scattered(model[0].parameters()), Lion(model[2].parameters())
    optimizer = wrap(model, [first, second])
    step_alone(model, optimizer, range(1))
    early = first.state_dict() | {"state": {}, "count": 7}
    early["param_groups"][0]["lr"] = 9.0
    step_alone(model, optimizer, range(1))
    before = optimizer.state_dict()
    second.register_load_state_dict_pre_hook(lambda _, saved: {"state": {}, "param_groups": []})
    with pytest.raises(stepwell.Invalid, match="Lion cannot load"):
        optimizer.load_state_dict([early, second.state_dict()])
    after = optimizer.state_dict()
    assert_same_bits(after.pop("state"), before.pop("state"))
    assert after == before


def test_a_resume_restores_what_the_optimizer_changes_and_leaves_the_scripts_options(wrap):
    model = network()
    optimizer = wrap(model, Scattered(model.parameters(), lr=0.05, noise=0.01))
    optimizer.param_groups[0]["lr"] = 0.04
    step_alone(model, optimizer, range(2))
    optimizer.close()
    resumed = wrap(model, Scattered(model.parameters(), lr=0.5, noise=0.1), resume=True)
    (group,) = resumed.param_groups
    assert (group["lr"], resumed.noise, group["step"], resumed.counter.count) == (0.5, 0.1, 2, 2)
    resumed.close()
    with pytest.raises(stepwell.Invalid, match=r"has the state of Scattered.*runs Lion"):
        wrap(model, Lion(model.parameters()), resume=True)


def by_layer(model, order):
    return [{"params": model[index].parameters()} for index in order]


def in_order(model, order):
    return [each for index in order for each in model[index].parameters()]


@pytest.mark.parametrize(
    ("level", "make"),
    [
        ("optimizer 1", lambda model, order: [Lion([each]) for each in by_layer(model, order)]),
        ("group 1", lambda model, order: AdamWScheduleFreeClosure(by_layer(model, order))),
        ("position 2", lambda model, order: WithMasters(in_order(model, order))),
    ],
)
def test_a_resume_in_another_order_is_refused_and_loses_nothing(level, make, wrap):
    def fit(order, steps, **keywords):
        optimizer = wrap(model := network(), make(model, order), **keywords)
        for step in steps:
            if level != "group 1":
                step_alone(model, optimizer, [step])
            else:
                optimizer.step(lambda step=step: model.zero_grad() or regression(model, 0, step))
        optimizer.close()
        return values(model)

    fit((0, 2), range(2))
    with pytest.raises(stepwell.Invalid, match=rf"2\.weight at [^;]*{level}, and.*former order"):
        fit((2, 0), (), resume=True)
    assert_same_bits(fit((0, 2), range(2, 4), resume=True), fit((0, 2), range(4), job=level[:5]))


def test_state_that_is_only_by_parameter_resumes_in_any_groups(wrap):
    expected, model = network(), network()
    step_alone(expected, Lion(expected.parameters()), range(4))
    step_alone(model, optimizer := wrap(model, Lion(model.parameters())), range(2))
    optimizer.close()
    step_alone(model, wrap(model, Lion(by_layer(model, (2, 0))), resume=True), range(2, 4))
    assert_same_bits(values(model), values(expected))


def test_groups_that_are_added_after_a_resume_must_keep_their_order(wrap):
    model = network()
    first, *later = model.parameters()
    optimizer = wrap(model, Lamb([{"params": each} for each in (first, *later)]))
    step_alone(model, optimizer, range(1))
    optimizer.close()
    optimizer = wrap(model, Lamb([first]), resume=True)
    optimizer.add_param_group({"params": later[-1]})
    with pytest.raises(stepwell.Invalid, match=r"2\.bias at .*group 3, and.*group 1"):
        step_alone(model, optimizer, range(1))


def test_a_class_is_known_by_its_name_and_its_installed_package(wrap):
    def resume(module, job):
        model = network()
        made = type("Lion", (Lion,), {"__module__": module})(model.parameters())
        step_alone(model, optimizer := wrap(model, made, job=job, resume=True), range(1))
        optimizer.close()
        return optimizer.step_count

    assert [resume(each, "own-class") for each in ("__main__", "renamed")] == [1, 2]
    assert [resume(each, "moved-class") for each in ("torch.optim", "torch.nn")] == [1, 2]
    for module in ("schedulefree", "__main__"):
        with pytest.raises(stepwell.Invalid, match=rf"\(from torch\).*Lion \(from {module}\)"):
            resume(module, "moved-class")


def test_a_value_that_only_a_load_has_set_is_restored_too(wrap):
    class Estimating(Lion):
        def __init__(self, parameters):
            super().__init__(parameters)
            self.defaults["d"] = self.param_groups[0]["d"] = 1e-6

    model = network()
    optimizer = wrap(model, Estimating(model.parameters()))
    saved = optimizer.state_dict()
    saved["param_groups"][0]["d"] = 0.25
    optimizer.load_state_dict(saved)
    step_alone(model, optimizer, range(1))
    optimizer.close()
    assert wrap(model, Estimating(model.parameters()), resume=True).param_groups[0]["d"] == 0.25


class Decay:
    """It reads its rate from a scheduler on an optimizer of its own, as SPAM's warm-up does."""

    def __init__(self):
        self.sgd = SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.sgd, 0.5)

    def __call__(self):
        self.sgd.step()
        self.scheduler.step()
        return self.sgd.param_groups[0]["lr"]


class WithHelpers(Lion):
    """Its step changes objects that its state dict leaves out."""

    def __init__(self, parameters, model=None):
        super().__init__(parameters)
        self.model, self.log, self.decay = model, logging.getLogger("test"), Decay()
        self.trackers = {0: [types.SimpleNamespace(total=torch.ones(()), owner=self, gain=1.0)]}
        self.param_groups[0]["tracker"] = types.SimpleNamespace()

    @torch.no_grad()
    def step(self, closure=None):
        super().step(closure)
        (group,), (tracker,) = self.param_groups, self.trackers[0]
        tracker.total += self.decay()
        group["tracker"].count = getattr(group["tracker"], "count", 0) + 1
        group["params"][0].add_(tracker.gain * tracker.total / group["tracker"].count, alpha=0.01)


def test_an_undone_step_and_a_resume_restore_what_the_step_changes_in_helper_objects(wrap):
    expected, model, resumed = network(), network(), network()
    step_alone(expected, plain := WithHelpers(expected.parameters()), range(2))
    plain.trackers[0][0].gain = 2.0
    step_alone(expected, plain, range(2, 4))
    optimizer = wrap(model, made := WithHelpers(model.parameters(), model))
    for step in range(2):
        with made.register_step_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            step_alone(model, optimizer, [step])
        step_alone(model, optimizer, [step])
    optimizer.close()
    made = WithHelpers(resumed.parameters(), resumed)
    made.trackers[0][0].gain = 2.0
    step_alone(resumed, wrap(resumed, made, resume=True), range(2, 4))
    assert_same_bits(values(resumed), values(expected))


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (partial(numpy.zeros, 2), lambda array: array.fill(1)),
        (partial(numpy.random.default_rng, 0), lambda source: source.random()),
    ],
)
def test_a_step_that_changes_an_object_which_the_job_cannot_hold_is_refused(make, change, wrap):
    model = network()
    made = Lion(model.parameters())
    made.opaque = make()
    step_alone(model, optimizer := wrap(model, made), range(1))
    made.register_step_post_hook(lambda *_: change(made.opaque))
    with pytest.raises(stepwell.Unsupported, match=r"attribute/opaque is a .*keep only tensors"):
        step_alone(model, optimizer, range(1))


class KeyedByIdentity(Lion):
    """It keys a table by each parameter's id, as Magma does, and `state` by its address."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.totals = {}

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            total = self.totals.setdefault(id(each), torch.zeros_like(each)).add_(each.grad)
            count = self.state[each.data_ptr()] = self.state.get(each.data_ptr(), 0) + 1
            each.sub_(total, alpha=0.1 / count)


def test_a_resume_restores_state_that_is_keyed_by_a_parameters_id_or_address(wrap):
    expected, model, resumed = network(), network(), network()
    step_alone(expected, KeyedByIdentity(expected.parameters()), range(4))
    step_alone(model, optimizer := wrap(model, KeyedByIdentity(model.parameters())), range(2))
    optimizer.close()
    optimizer = wrap(resumed, KeyedByIdentity(resumed.parameters()), resume=True)
    step_alone(resumed, optimizer, range(2, 4))
    assert_same_bits(values(resumed), values(expected))


class Eager(Lion):
    """Its constructor makes state: zeros, a constant, a copy of the weights and a mask."""

    def __init__(self, parameters):
        super().__init__(parameters)
        for each in self.param_groups[0]["params"]:
            zeros, start = torch.zeros_like(each), each.detach().clone()
            self.state[each].update(exp_avg=zeros, sum=zeros + 0.1, start=start, mask=start > 0)


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("make", [Eager, WithMasters])
def test_a_resume_warns_only_of_state_that_steps_have_made(make, has_stepped, wrap, caplog):
    model, resumed = network(), network()
    step_alone(model, optimizer := wrap(model, make(model.parameters())), range(1))
    optimizer.close()
    step_alone(resumed, made := make(resumed.parameters()), range(has_stepped))
    wrap(resumed, made, resume=True)
    assert ("not from the wrapped optimizer's" in caplog.text) == has_stepped


# ---- Schedule-free


def schedule_free(parameters):
    return AdamWScheduleFree(parameters, lr=0.05, eps=0.1)


def wrapped_schedule_free(parameters):
    return ScheduleFreeWrapper(SGD(parameters, lr=0.1))


def save_and_resume(run, make, mode, trains_first):
    """One rank saves in `mode`. The script that resumes calls `train` before or after it wraps."""
    model = network()
    forward, optimizer = run.wrap(model, make(model.parameters()))
    optimizer.train()
    for step in range(STEPS):
        if step == 2:
            getattr(optimizer, mode)()
            if run.rank == 1 and not run.is_ddp:
                optimizer.save_checkpoint()
            read = run.read_job(model, network())
            if not run.is_ddp:
                optimizer.close()
                torch.distributed.barrier()
                forward = model = network()
                made = make(model.parameters())
                if trains_first:
                    made.train()
                optimizer = run.shard(model, made, job=run.job, resume=True)
            if run.is_ddp or not trains_first:
                optimizer.train()
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
    optimizer.eval()
    return values(model), read


@pytest.mark.parametrize("trains_first", [False, True])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("make", [schedule_free, wrapped_schedule_free])
def test_schedule_free_saves_and_resumes_in_either_mode(make, mode, trains_first, ranks):
    arguments = save_and_resume, make, mode, trains_first
    assert_same_bits(ranks.under_stepwell(*arguments), ranks.under_ddp(*arguments))


def evaluate_on_rank_zero(run):
    def evaluate(run, model, optimizer, step):
        if run.rank == 0:
            optimizer.eval()
            optimizer.train()

    return train(run, lambda *each: each[2].train(), evaluate, make=schedule_free)


def test_one_rank_may_switch_to_eval_mode_and_back(ranks):
    actual = ranks.under_stepwell(evaluate_on_rank_zero)
    assert_close(actual, ranks.under_ddp(evaluate_on_rank_zero))


# ---- A lone trainer


def test_lbfgs_gets_torchs_bits_on_one_trainer_through_a_resume(wrap):
    def fit(model, optimizer, steps):
        for step in steps:
            optimizer.step(lambda step=step: optimizer.zero_grad() or regression(model, 0, step))

    make = partial(LBFGS, max_iter=3, history_size=4, line_search_fn="strong_wolfe")
    expected, model, resumed = network(), network(), network()
    fit(expected, make(expected.parameters()), range(4))
    fit(model, optimizer := wrap(model, make(model.parameters())), range(2))
    optimizer.close()
    fit(resumed, wrap(resumed, make(resumed.parameters()), resume=True), range(2, 4))
    assert_same_bits(values(resumed), values(expected))


def test_the_class_is_reachable_through_the_wrapper_and_the_log_says_where_it_runs(wrap, caplog):
    class Rich(Lion):
        def step(self, closure=None, *, batch_size):
            self.last_size = batch_size

    model = network()
    with caplog.at_level(logging.INFO, "stepwell"):
        optimizer = wrap(model, rich := Rich(model.parameters()))
        optimizer.step(batch_size=3)
        optimizer.step(batch_size=4)
    assert caplog.text.count("Rich runs in every trainer, and its state is not sharded") == 1
    assert (optimizer.last_size, optimizer.state is rich.state) == (4, True)
    assert not hasattr(optimizer, "train")
    with pytest.raises(stepwell.Invalid, match="Rich is wrapped"):
        rich.step(batch_size=1)


def two_lions(run):
    model = network()
    run.wrap(model, [Lion([each]) for each in by_layer(model, (0, 2))])


def test_only_rank_zero_warns_that_the_state_is_not_sharded(ranks):
    warnings = [outcome.warnings for outcome in ranks.try_stepwell(two_lions)]
    assert [[NOT_SHARDED in each for each in own] for own in warnings] == [[True], []]


def test_it_is_collected_with_no_warning_even_in_a_cycle(shared, job, caplog):
    model = network()
    made = Lion(model.parameters())
    made.owner = stepwell.ShardedOptimizer(model, made, address=shared(2).address, job=job)
    step_alone(model, made.owner, range(1))
    trainer = made.owner._trainer
    caplog.clear()
    del made
    gc.collect()
    assert (trainer.is_open, caplog.text) == (False, "")


def test_a_copy_is_a_plain_optimizer_and_a_method_of_several_reaches_each(wrap):
    model = network()
    optimizer = wrap(model, [schedule_free(model[index].parameters()) for index in (0, 2)])
    optimizer.train()
    step_alone(model, optimizer, range(1))
    copies = pickle.loads(pickle.dumps(optimizer))
    assert [(type(each), len(each.state)) for each in copies] == [(AdamWScheduleFree, 2)] * 2


def test_an_error_in_the_step_leaves_the_weights_and_the_state_as_they_were(wrap):
    expected, model = network(), network()
    step_alone(expected, Scattered(expected.parameters()), range(3))
    optimizer = wrap(model, made := Scattered(model.parameters()))
    for step in range(3):
        with made.register_step_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            step_alone(model, optimizer, [step])
        step_alone(model, optimizer, [step])
    assert_same_bits(values(model), values(expected))


def count_bytes(run, make):
    """Return what a step sends and receives, in units of the model's size."""
    model = nn.Sequential(nn.Linear(16, 2000), nn.Linear(2000, 100), nn.Linear(100, 4))
    _, optimizer = run.wrap(model, make(model.parameters()))
    for _ in range(2):
        run.loss(model, 0).backward()
        moved = bytes_during(optimizer.step)
    size = sum(each.nbytes for each in model.parameters())
    return [round(count / size, 1) for count in moved]


@pytest.mark.parametrize(
    ("make", "expected"),
    [(AdamW, [[1, 1], [1, 1]]), (Lion, [[3, 2], [1, 2]]), (Lamb, [[4, 2], [1, 2]])],
)
def test_only_the_lowest_rank_sends_weights_and_state(make, expected, ranks):
    assert ranks.under_stepwell(count_bytes, make, transport="grpc") == expected


def test_a_private_shard_with_no_storage_is_sent_no_state():
    model = nn.Sequential(nn.Linear(16, 2000), nn.Linear(2000, 4))
    optimizer = stepwell.ShardedOptimizer(model, Lamb(model.parameters()), transport="grpc")
    step_alone(model, optimizer, range(2))
    with optimizer._trainer.fetch_optimizer_state() as tensors:
        assert tensors == []
    assert len(optimizer.state_dict()["state"]) == 4
    optimizer.close()


# ---- Refusals


class Opaque(Lion):
    def step(self, closure=None):
        super().step(closure)
        for state in self.state.values():
            state["tracker"] = object()


def step_with_opaque_state(run):
    model = network()
    _, optimizer = run.wrap(model, Opaque(model.parameters()))
    try:
        step_alone(model, optimizer, range(1))
    finally:
        assert_same_bits(values(model), values(network()))
        assert not optimizer.state


def keep_the_graph(run):
    model = network()
    _, optimizer = run.wrap(model, Lion(model.parameters()))
    gradients = torch.autograd.grad(run.loss(model, 0), [*model.parameters()], create_graph=True)
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()


def sparse_gradients(run):
    model = network()
    _, optimizer = run.wrap(model, Lion(model.parameters()))
    model[0].weight.grad = torch.zeros(96, 16).to_sparse()
    optimizer.step()


def rate_by_rank(run, model, optimizer, step):
    optimizer.param_groups[0]["lr"] = 0.5 + run.rank


def state_from_own_gradient(run, model, optimizer, step):
    optimizer.state[model[0].bias]["curvature"] = model[0].bias.grad.square()


def state_from_the_mean(run, model, optimizer, step):
    run.reduce_gradients()
    state_from_own_gradient(run, model, optimizer, step)


def with_hook(run, before_step):
    return train(run, before_step, make=Lion)


class Divided(Eager):
    """Each rank steps a share of the parameters. A real class would then gather the weights."""

    def step(self, closure=None):
        for each in self.param_groups[0]["params"][torch.distributed.get_rank() :: 2]:
            each.grad = None
        super().step(closure)


class LazilyDivided(Divided):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.state.clear()


def step_the_base(run):
    model = network()
    run.wrap(model, Sam(model.parameters()))[1].base.step()


def hidden_wrapper(parameters):
    optimizer = Lion(parameters)
    optimizer.inner = type("OSS", (Lion,), {})(optimizer.param_groups)
    return optimizer


@pytest.mark.parametrize(
    ("message", "script"),
    [
        ("LBFGS evaluates the loss many times.*use one trainer", (plain_loop, LBFGS)),
        ("more than once.*use one trainer", (closure_loop, partial(Sam, evaluates_first=True))),
        (r"0\.weight/tracker is a object; keep only tensors", (step_with_opaque_state,)),
        ("create_graph=True.*use one trainer", (keep_the_graph,)),
        ("sparse gradient.*sparse=False", (sparse_gradients,)),
        ("SparseAdam needs sparse.*use Adam", (plain_loop, torch.optim.SparseAdam)),
        ("weight_dtype", (partial(train, make=Lion, weight_dtype=torch.bfloat16),)),
        ("Divided keeps state for different.*single-device", (plain_loop, Divided)),
        ("Divided keeps state for different.*single-device", (plain_loop, LazilyDivided)),
        (r"SGD is wrapped.*step of Sam.*step\(closure\)", (step_the_base,)),
        ("OSS wraps an optimizer already", (plain_loop, hidden_wrapper)),
        (r"lr of optimizer 0 is \d\.5 on rank \d and \d\.5", (with_hook, rate_by_rank)),
        (r"state/0\.bias was changed.*reduce_gradients", (with_hook, state_from_own_gradient)),
    ],
)
def test_what_would_differ_from_ddp_is_refused_on_every_rank(message, script, ranks):
    ranks.assert_refused(message, *script)


def test_state_may_be_worked_out_from_the_mean(ranks):
    ranks.assert_matches(with_hook, state_from_the_mean)


def test_one_trainer_may_evaluate_twice_and_keep_the_graph(wrap):
    def fit(model, optimizer):
        def closure():
            loss = model(torch.ones(16)).square().sum()
            found = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
            for parameter, gradient in zip(model.parameters(), found, strict=True):
                parameter.grad = gradient

        optimizer.step(closure)
        return values(model)

    model, expected = network(), network()
    actual = fit(model, wrap(model, Sam(model.parameters(), evaluates_first=True)))
    assert_same_bits(actual, fit(expected, Sam(expected.parameters(), evaluates_first=True)))
