"""Training loops that use more of torch: compiling, recomputing, autocast and frozen parts."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

import stepwell
from pytorch.peers import process_group
from pytorch.recipes import (
    Recipe,
    assert_all_match,
    assert_matches,
    joined,
    network,
    random_gradients,
    reference,
    regression,
    rule,
    seeded,
    tensors,
    train,
)
from pytorch.traffic import bytes_during

MOMENTUM = rule(SGD, lr=0.1, momentum=0.9)


def with_a_shared_layer():
    return nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 24), nn.Linear(24, 4))


def through_the_middle_twice(call, model, rank, step):
    inputs = torch.randn(32, 16, generator=seeded(rank, step))
    hidden = call(model[1], call(model[1], model[0](inputs)).tanh())
    nn.functional.mse_loss(model[2](hidden), inputs[:, :4].sin()).backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_of_a_shared_layer_matches(reentrant, shared, job, processes):
    plain = partial(through_the_middle_twice, nn.Linear.__call__)
    recipe = Recipe(with_a_shared_layer, MOMENTUM, plain, clips=((0.2, 2.0),))
    recomputing = partial(through_the_middle_twice, partial(checkpoint, use_reentrant=reentrant))
    keywords = {"address": shared(2).address, "job": job}
    ranks = processes.start_ranks(2, train, recipe._replace(backward=recomputing), **keywords)
    assert_all_match([rank.result() for rank in ranks], recipe)
    assert "WARNING" not in ranks[0].log()


def halve_the_rate(_model, optimizer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda _step: scheduler.step()


def with_a_tensor_rate(model):
    return AdamW(model.parameters(), lr=torch.tensor(0.02), eps=1e-3)


COMPILED = Recipe(network, with_a_tensor_rate, regression, 9, ((0.2, 2.0),), halve_the_rate)


def train_compiled(backend, rank, **keywords):
    """Three steps each with the model, the optimizer's step and the whole iteration compiled."""
    compiled = partial(torch.compile, backend=backend)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    with joined(COMPILED, rank=rank, **keywords) as (model, optimizer):
        after_step = COMPILED.schedule(model, optimizer)

        def iterate(forward, step, inputs):
            optimizer.zero_grad()
            nn.functional.mse_loss(forward(inputs), inputs[:, :4].sin()).backward()
            optimizer.clip_grad_norm_(*COMPILED.clips[0])
            step()

        manners = [
            partial(iterate, compiled(model, fullgraph=True), optimizer.step),
            partial(iterate, model, compiled(optimizer.step)),
            partial(compiled(iterate), model, optimizer.step),
        ]
        for number in range(COMPILED.steps):
            manners[number // 3](torch.randn(32, 16, generator=seeded(rank, number)))
            after_step(number)
        return model.state_dict()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_model_step_and_loop_match(backend, shared, job, processes, monkeypatch):
    monkeypatch.setattr("pytorch.processes.DEADLINE_SECONDS", 600)
    keywords = {"address": shared(2).address, "job": job, "timeout": 600}
    for weights in processes.run_ranks(2, train_compiled, backend, **keywords):
        assert_matches(weights, reference(COMPILED, 2).weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_scaler_that_starts_too_high_matches(dtype, wrap):
    def run(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        for step in range(12):
            inputs = torch.randn(8, 16, generator=seeded(0, step))
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    # A power of two, so that both sides get the same bits to round to 16.
    make = rule(SGD, lr=0.125)
    model = Recipe(network).make_model()
    plain = copy.deepcopy(model)
    weights, scale = run(model, wrap(model, make(model)))
    assert_matches((weights, scale), run(plain, make(plain)))
    assert (2.0**12 < scale < 2.0**24) == (dtype is torch.float16)


def test_a_closure_may_clip_and_a_hook_may_replace_it(wrap):
    recipe = Recipe(network, MOMENTUM, regression, steps=3, clips=((0.1, 2.0),))
    model = recipe.make_model()
    optimizer = wrap(model, recipe.optimizer(model))

    def closure():
        optimizer.zero_grad()
        regression(model, 0, optimizer.step_count)
        return optimizer.clip_grad_norm_(0.1).item()

    optimizer.register_step_pre_hook(lambda _, arguments, __: (arguments, {"closure": closure}))
    norms = [optimizer.step() for _ in range(recipe.steps)]
    assert_matches((model.state_dict(), norms), tuple(reference(recipe)))


TENTH = 50_000


def mostly_frozen():
    model = tensors((TENTH,), (9 * TENTH,))
    model[1].requires_grad_(False)
    return model


def test_frozen_tensors_cost_no_moments_and_no_traffic_until_they_thaw(shared, wrap, job):
    model = mostly_frozen()
    plain = copy.deepcopy(model)
    optimizer = wrap(model, AdamW(model.parameters(), lr=0.02), transport="grpc")
    stock = AdamW(plain.parameters(), lr=0.02)
    for step, trained in enumerate([TENTH, TENTH, 10 * TENTH]):
        for each in (model, plain):
            each[1].requires_grad_(trained > TENTH)
            random_gradients(each, 0, step)
        stock.step()
        assert bytes_during(optimizer.step) == pytest.approx([4 * trained] * 2, rel=0.05)
        optimizer.zero_grad()
        held = sum(map(int, shared(2).job(job)["shard_bytes"]))
        assert held == pytest.approx(4 * 10 * TENTH + 8 * trained, rel=0.05)
    assert_matches(model.state_dict(), plain.state_dict())


def wrap_a_fully_sharded_model(store, address):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with process_group(store, 0, 1):
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (1,)))
        stepwell.ShardedOptimizer(model, AdamW(model.parameters()), address=address)


def test_dtensors_are_refused_at_set_up(shared, processes, tmp_path):
    process = processes.start(wrap_a_fully_sharded_model, tmp_path / "store", shared(2).address)
    with pytest.raises(stepwell.Unsupported, match=r"0\.weight is a DTensor.*leave out fully_sh"):
        process.result()
