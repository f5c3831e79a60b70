"""LocalSGD gives what torch's post-local SGD and a plain DiLoCo give, for far fewer bytes."""

import contextlib
import copy
import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW

import stepwell
from harness import DEADLINE_SECONDS, wait_until
from pytorch.muon import muon_and_adamw
from pytorch.peers import process_group
from pytorch.processes import pause
from pytorch.recipes import (
    Recipe,
    assert_matches,
    assert_same_bits,
    network,
    random_gradients,
    regression,
    rule,
    tensors,
    zeros,
)
from pytorch.states import saved
from pytorch.traffic import bytes_during

EVERY = 3
ADAMW = Recipe(network, rule(AdamW, lr=0.01, eps=1e-4), regression, steps=12)
# With no inner state, so that a newcomer is just like the others.
PLAIN = ADAMW._replace(optimizer=rule(SGD, lr=0.1))
NESTEROV = rule(SGD, lr=0.7, momentum=0.9, nesterov=True)


def make(recipe, outer=None, **keywords):
    model = recipe.make_model(keywords.get("rank", 0))
    keywords = {"every": EVERY, "timeout": DEADLINE_SECONDS / 2, **keywords}
    inner = recipe.optimizer(model)
    return model, stepwell.LocalSGD(model, inner, outer=outer and outer(model), **keywords)


@pytest.fixture
def start(shared, job):
    """`start(recipe, ...)` makes a lone trainer in this process, and returns it after its model."""
    with contextlib.ExitStack() as cleanup:

        def make_lone(recipe, outer=None, **keywords):
            keywords = {"address": shared(2).address, "job": job, **keywords}
            model, optimizer = make(recipe, outer, **keywords)
            cleanup.callback(optimizer.close)
            return model, optimizer

        yield make_lone


def run(recipe, model, optimizer, until, rank=0):
    while optimizer.step_count < until:
        optimizer.zero_grad()
        recipe.backward(model, rank, optimizer.step_count)
        for clip in recipe.clips:
            optimizer.clip_grad_norm_(*clip)
        optimizer.step()


def reference(recipe, outer, periods):
    """One process that plays every rank. Each period is a range of steps, and the ranks in it."""
    model = recipe.make_model()
    outer = (outer or rule(SGD, lr=1.0))(model)
    replicas = [copy.deepcopy(model) for _ in range(3)]
    inners = [recipe.optimizer(replica) for replica in replicas]
    for steps, ranks in periods:
        for rank in ranks:
            replicas[rank].load_state_dict(model.state_dict())
            for step in steps:
                inners[rank].zero_grad()
                recipe.backward(replicas[rank], rank, step)
                inners[rank].step()
        for name, parameter in model.named_parameters():
            deltas = [parameter.data - replicas[rank].get_parameter(name).data for rank in ranks]
            parameter.grad = sum(deltas) / len(ranks)
        outer.step()
    return model.state_dict()


def whole_periods(*members):
    return [(range(n * EVERY, (n + 1) * EVERY), ranks) for n, ranks in enumerate(members)]


# ---- The maths


def train_beside_torch(recipe, warmup_steps, store, rank, world_size, **keywords):
    """Return the weights after each step, of LocalSGD and of PostLocalSGDOptimizer."""
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    ours, theirs = [], []
    with process_group(store, rank, world_size):
        model, optimizer = make(
            recipe, warmup_steps=warmup_steps, rank=rank, world_size=world_size, **keywords
        )
        peer = nn.parallel.DistributedDataParallel(recipe.make_model(rank))
        state = hooks.PostLocalSGDState(None, None, warmup_steps, False)
        peer.register_comm_hook(state, hooks.post_localSGD_hook)
        stock = PostLocalSGDOptimizer(
            recipe.optimizer(peer), PeriodicModelAverager(EVERY, warmup_steps)
        )
        for step in range(recipe.steps):
            run(recipe, model, optimizer, step + 1, rank)
            stock.zero_grad()
            recipe.backward(peer, rank, step)
            for clip in recipe.clips:
                nn.utils.clip_grad_norm_(peer.parameters(), *clip)
            stock.step()
            ours.append(copy.deepcopy(model.state_dict()))
            theirs.append(copy.deepcopy(peer.module.state_dict()))
        optimizer.close()
    return ours, theirs


@pytest.mark.parametrize(
    ("recipe", "warmup_steps"),
    [(ADAMW, 4), (ADAMW._replace(clips=((0.3, 2.0),)), 5), (PLAIN, 0)],
    ids=["warm-up", "clipped", "no warm-up"],
)
def test_post_local_sgd_matches_torchs(recipe, warmup_steps, shared, job, processes, tmp_path):
    arguments = train_beside_torch, recipe, warmup_steps, tmp_path / "store"
    first, second = processes.run_ranks(2, *arguments, address=shared(2).address, job=job)
    assert_matches(*first)
    assert_matches(*second)
    pairs = zip(first[0], second[0], strict=True)
    equal = [torch.equal(one["0.weight"], other["0.weight"]) for one, other in pairs]
    assert equal == [n < warmup_steps or (n - warmup_steps) % EVERY == 0 for n in range(12)]


def see_gradients(rank, **keywords):
    recipe = Recipe(partial(tensors, (5,), (5,), (5,)), rule(SGD, lr=0.0))
    model, optimizer = make(recipe, warmup_steps=3, rank=rank, **keywords)
    seen = []
    for size in (2.0**60, 2.0**-60, 1.0):
        model[0].grad = torch.full((5,), size * (1 + 2 * rank))
        model[1].grad = torch.ones(5) if rank == 1 and size > 1 else None
        optimizer.step()
        seen.append([None if p.grad is None else p.grad[0].item() for p in model])
    optimizer.close()
    return seen


def test_the_warm_ups_mean_is_exact_and_a_missing_gradient_stays_so(shared, job, processes):
    for seen in processes.run_ranks(2, see_gradients, address=shared(2).address, job=job):
        assert seen == [[2.0**61, 0.5, None], [2.0**-59, None, None], [2.0, None, None]]


def take_part(recipe, outer, pause_before=None, *, rank, **keywords):
    """Return the last weights, and the last round's members after each step."""
    model, optimizer = make(recipe, outer, rank=rank, **keywords)
    members = {}
    with contextlib.closing(optimizer):
        while (step := optimizer.step_count) < recipe.steps:
            if step == pause_before:
                pause()
            with contextlib.suppress(stepwell.Rejoined):
                run(recipe, model, optimizer, step + 1, rank)
                members[step] = optimizer.last_step.ranks
    return model.state_dict(), members


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_diloco_matches_a_plain_reference(transport, shared, job, processes):
    keywords = {"address": shared(2).address, "job": job, "transport": transport}
    results = processes.run_ranks(3, take_part, ADAMW, NESTEROV, **keywords)
    assert_matches(results[0][0], reference(ADAMW, NESTEROV, whole_periods(*[range(3)] * 4)))
    assert_same_bits(results[1][0], results[0][0])


def test_the_outer_rule_may_work_on_whole_tensors_but_may_not_be_a_list(start, job):
    outer = rule(torch.optim.Adafactor, lr=0.02)
    model, optimizer = start(PLAIN, outer)
    run(PLAIN, model, optimizer, 2 * EVERY)
    assert_matches(model.state_dict(), reference(PLAIN, outer, whole_periods([0], [0])))
    for recipe, outer in (
        (PLAIN, muon_and_adamw),
        (PLAIN._replace(optimizer=muon_and_adamw), None),
    ):
        with pytest.raises(stepwell.Unsupported, match="no list; make a LocalSGD"):
            start(recipe, outer, job=f"{job}-list")


def test_diloco_exchanges_one_in_h_of_the_bytes(start, wrap, job):
    recipe, every = Recipe(partial(tensors, (100_000,))), 8
    model = recipe.make_model()
    sharded = wrap(model, recipe.optimizer(model), job=f"{job}-sharded", transport="grpc")
    always = bytes_during(partial(run, recipe, model, sharded, 2 * every))
    sharded.close()
    model, optimizer = start(recipe, NESTEROV, every=every, transport="grpc")
    seldom = bytes_during(partial(run, recipe, model, optimizer, 2 * every))
    assert always == pytest.approx([2 * every * 400_000] * 2, rel=0.05)
    assert seldom == pytest.approx([count / every for count in always], rel=0.05)


# ---- Elasticity


def ranks_in(cluster):
    return [trainer["rank"] for trainer in (cluster.job() or {}).get("trainers", [])]


def test_diloco_goes_on_after_a_kill_and_takes_a_newcomer(cluster, processes):
    started = cluster(2)
    keywords = {"address": started.address, "job": "default", "world_size": 2, "min_trainers": 1}
    start = partial(processes.start, take_part, PLAIN, NESTEROV, **keywords)
    survivor, lost = start(7, rank=1), start(4, rank=0)
    lost.wait_for_pause()
    lost.kill()
    survivor.wait_for_pause()
    newcomer = start(6, rank=0)
    newcomer.wait_for_pause()
    for trainer in (survivor, newcomer):
        trainer.proceed()
    expected = reference(PLAIN, NESTEROV, whole_periods((0, 1), (1,), (0, 1), (0, 1)))
    for trainer, first in ((survivor, 0), (newcomer, 6)):
        weights, members = trainer.result()
        assert list(members) == list(range(first, 12))
        assert_matches(weights, expected)


def stop_between_a_reduce_and_its_round(rank, **keywords):
    model, optimizer = make(PLAIN, rank=rank, **keywords)
    run(PLAIN, model, optimizer, 2, rank)
    optimizer.zero_grad()
    regression(model, rank, 2)
    optimizer.clip_grad_norm_(math.inf)
    pause()


def test_a_newcomer_takes_over_in_the_middle_of_a_warm_up_step(cluster, processes):
    started = cluster(2)
    keywords = {"address": started.address, "job": "default", "world_size": 2, "min_trainers": 2}
    keywords["warmup_steps"] = 4
    start = partial(processes.start, take_part, PLAIN._replace(steps=8), None, **keywords)
    survivor, lost = (
        start(rank=1),
        processes.start(stop_between_a_reduce_and_its_round, 0, **keywords),
    )
    lost.wait_for_pause()
    lost.kill()
    wait_until(lambda: ranks_in(started) == [1])
    newcomer = start(rank=0)
    # With plain SGD, a step on the mean gradient is the mean of the steps.
    periods = [([step], (0, 1)) for step in range(5)] + [(range(5, 8), (0, 1))]
    for trainer in (survivor, newcomer):
        assert_matches(trainer.result()[0], reference(PLAIN, None, periods))


@pytest.mark.parametrize(
    ("outer", "warmup_steps", "saved_at"), [(NESTEROV, 0, 3), (None, 8, 4)], ids=["diloco", "warm"]
)
def test_it_goes_on_from_a_restore(outer, warmup_steps, saved_at, cluster, start, job, tmp_path):
    storing = cluster(flags=["--checkpoint-storage", str(tmp_path)])
    model, optimizer = start(PLAIN, outer, warmup_steps=warmup_steps, address=storing.address)
    run(PLAIN, model, optimizer, 4)
    optimizer.save_checkpoint(extra=b"then")
    run(PLAIN, model, optimizer, 7)
    assert storing.cli("checkpoint", "restore", "--job", job).returncode == 0
    with pytest.raises(stepwell.Rejoined):
        run(PLAIN, model, optimizer, 12)
    assert (optimizer.step_count, optimizer.progress.batches) == (saved_at, saved_at)
    assert optimizer.progress.extra == b"then"
    run(PLAIN, model, optimizer, 12)
    assert_matches(model.state_dict(), reference(PLAIN, outer, whole_periods(*[[0]] * 4)))


def run_out_of_batches(rank, **keywords):
    model, optimizer = make(PLAIN, NESTEROV, rank=rank, **keywords)
    steps = [4, 8][rank]
    run(PLAIN, model, optimizer, steps, rank)
    followed = []
    optimizer.sit_out(lambda: followed.append(None))
    optimizer.close()
    return model.state_dict(), steps + len(followed), optimizer.step_count


def until_the_batches_end(model, rank, step):
    if step < [4, 8][rank]:
        regression(model, rank, step)


def test_uneven_inputs_end_with_equal_weights_and_lose_no_step(shared, job, processes):
    recipe = PLAIN._replace(backward=until_the_batches_end)
    expected = reference(recipe, NESTEROV, whole_periods((0, 1), (0, 1), (1,)))
    for result in processes.run_ranks(2, run_out_of_batches, address=shared(2).address, job=job):
        assert_matches(result, (expected, 9, 9))


# ---- An optimizer's behaviour


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize(
    ("outer", "warmup_steps"), [(NESTEROV, 0), (None, 7)], ids=["diloco", "warm"]
)
def test_a_state_dict_resumes_to_the_bit_between_rounds(
    outer, warmup_steps, model_first, start, job
):
    model, optimizer = start(ADAMW, outer, warmup_steps=warmup_steps)
    run(ADAMW, model, optimizer, 5)
    weights, state = saved((model.state_dict(), optimizer.state_dict()))
    run(ADAMW, model, optimizer, 12)

    other, resumed = start(ADAMW, outer, warmup_steps=warmup_steps, job=f"{job}-resumed")
    loads = [partial(other.load_state_dict, weights), partial(resumed.load_state_dict, state)]
    for load in loads if model_first else reversed(loads):
        load()
    assert resumed.step_count == 5
    run(ADAMW, other, resumed, 12)
    assert_same_bits(other.state_dict(), model.state_dict())
    assert type(copy.deepcopy(resumed)) is AdamW


def test_a_wrong_state_is_refused(start, job):
    model, optimizer = start(ADAMW)
    for state, message in [
        (AdamW(model.parameters()).state_dict(), "into the inner"),
        (start(ADAMW, every=5, job=f"{job}-5")[1].state_dict(), "every=5"),
        (start(Recipe(), job=f"{job}-other")[1].state_dict(), "other shapes"),
    ]:
        with pytest.raises(stepwell.Invalid, match=message):
            optimizer.load_state_dict(state)


def look_up(model, rank, step):
    model(torch.tensor([step % 7, 8])).square().sum().backward()


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(network, rule(LBFGS, lr=0.1, max_iter=2), regression),
        Recipe(partial(nn.Embedding, 9, 4, sparse=True), rule(torch.optim.SparseAdam), look_up),
        Recipe(partial(tensors, (8, 8)), rule(torch.optim.Muon, lr=0.02)),
    ],
    ids=["LBFGS", "SparseAdam", "Muon"],
)
def test_the_inner_optimizer_may_be_one_that_the_shards_cannot_run(recipe, start):
    def closure(model, step):
        model.zero_grad()
        return recipe.backward(model, 0, step)

    (model, optimizer), plain = start(recipe), recipe.make_model()
    stock = recipe.optimizer(plain)
    for step in range(4):
        optimizer.step(partial(closure, model, step))
        stock.step(partial(closure, plain, step))
    assert_matches(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("warmup_steps", [0, 6])
def test_schedules_edits_new_groups_and_freezing_act_as_without_it(warmup_steps, start):
    def train(model, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(10):
            if step == 2:
                optimizer.add_param_group({"params": [model[2]], "lr": 0.1, "initial_lr": 0.1})
            model[1].requires_grad_(step in (2, 3, 4))
            model.zero_grad()
            random_gradients(model, 0, step)
            optimizer.step()
            scheduler.step()
            model[0].data.clamp_(-1, 1)
        return model.state_dict()

    recipe = Recipe(partial(tensors, (9,), (9,), (9,)), lambda m: AdamW([m[0], m[1]], lr=0.02))
    plain = recipe.make_model()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weights = train(*start(recipe, warmup_steps=warmup_steps))
    assert_matches(weights, train(plain, recipe.optimizer(plain)))


def overflow_twice(rank, **keywords):
    """Rank 1 overflows in the warm-up's first step, and again where a round is due."""
    recipe = Recipe(partial(zeros, ()), rule(SGD, lr=1.0))
    model, optimizer = make(recipe, warmup_steps=2, rank=rank, **keywords)
    scaler, weights = torch.amp.GradScaler("cpu", init_scale=4.0**rank), []
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model[0] * (math.inf if rank == 1 and step != 1 else 1.0 + rank)).backward()
        scaler.step(optimizer)
        scaler.update()
        weights.append(model[0].item())
    optimizer.close()
    return weights


def test_an_overflow_skips_for_all_in_the_warm_up_and_for_one_later(shared, job, processes):
    results = processes.run_ranks(2, overflow_twice, address=shared(2).address, job=job)
    assert results == [[0.0, -1.5, -2.0]] * 2


def test_a_period_that_diverged_is_dropped_and_pushed_weights_are_no_delta(start):
    recipe = Recipe(partial(zeros, ()), rule(SGD, lr=1.0))
    model, optimizer = start(recipe, rule(SGD, lr=0.5), every=1)
    model[0].data.fill_(8.0)
    optimizer.push_weights()
    for gradient, applied, weight in ((math.inf, False, 8.0), (2.0, True, 7.0)):
        model[0].grad = torch.tensor(gradient)
        optimizer.step()
        assert (optimizer.last_step.applied, model[0].item()) == (applied, weight)
    optimizer.close()
    with pytest.raises(stepwell.Invalid, match="closed"):
        optimizer.step()


def test_a_warm_up_step_may_be_abandoned_after_its_clip(start):
    model, optimizer = start(Recipe(partial(zeros, ()), rule(SGD, lr=1.0)), warmup_steps=3)
    for gradient in (100.0, 2.0):
        optimizer.zero_grad()
        (model[0] * gradient).backward()
        assert optimizer.clip_grad_norm_(5.0) == gradient
    optimizer.step()
    assert (optimizer.step_count, model[0].item()) == (1, -2.0)


def test_a_backward_pass_adds_to_the_warm_ups_clipped_mean(start):
    model, optimizer = start(Recipe(partial(zeros, ()), rule(SGD, lr=1.0)), warmup_steps=3)
    model[0].backward()
    optimizer.clip_grad_norm_(0.5)
    model[0].backward()
    optimizer.step()
    assert model[0].item() == pytest.approx(-1.5)


def test_wrong_calls_are_refused_with_the_right_one(shared, job):
    model = zeros(())
    inner, outer = (SGD(model.parameters(), lr=1.0) for _ in range(2))
    keywords = {"every": 1, "outer": outer, "address": shared(2).address, "job": job}
    with contextlib.closing(stepwell.LocalSGD(model, inner, **keywords)) as optimizer:
        model[0].backward()
        for call, remedy in (
            (inner.step, "step only .* the LocalSGD"),
            (outer.step, "step only .* the LocalSGD"),
            (partial(optimizer.clip_grad_norm_, model.parameters(), 1.0), "no parameters"),
            (partial(optimizer.sit_out, 3), "give a function"),
        ):
            with pytest.raises(stepwell.Invalid, match=remedy):
                call()
        optimizer.step()
    inner.step()
    assert model[0] == -2


def step_with_periods_by_rank(run):
    model = network()
    optimizer = run.shard(model, PLAIN.optimizer(model), stepwell.LocalSGD, every=2 + run.rank)
    regression(model, run.rank, 0)
    optimizer.step()


def test_ranks_with_different_periods_are_refused(ranks):
    ranks.assert_refused(r"every=\d and warmup_steps=0, and rank", step_with_periods_by_rank)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"every": 0}, "every is 0"),
        ({"every": 2.5}, "every is 2.5.*whole number"),
        ({"warmup_steps": -1}, "warmup_steps is -1"),
        ({"warmup_steps": 2, "outer": NESTEROV}, "only with plain averaging.*ShardedOptimizer"),
        ({"outer": lambda model: SGD(model[0].parameters())}, r"\[4, 96\].*not in outer"),
        ({"outer": lambda _: SGD}, "an optimizer of its own"),
        ({"outer": rule(LBFGS)}, "LBFGS"),
        ({"recipe": PLAIN._replace(optimizer=lambda _: SGD)}, "steps by itself"),
        ({"recipe": PLAIN._replace(optimizer=rule(LBFGS)), "warmup_steps": 1}, "warmup_steps=0"),
    ],
)
def test_a_wrong_argument_is_refused_at_set_up(keywords, message, start):
    with pytest.raises(stepwell.Error, match=message):
        start(**{"recipe": PLAIN, **keywords})


def test_a_round_that_is_interrupted_leaves_the_trainer_its_own_weights(start, monkeypatch):
    model, optimizer = start(ADAMW)
    alone = ADAMW.make_model()
    regression(alone, 0, 0)
    ADAMW.optimizer(alone).step()  # The first round follows the first step.

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(stepwell.ShardedOptimizer, "_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(ADAMW, model, optimizer, 1)
    assert_matches(dict(model.state_dict()), dict(alone.state_dict()))
