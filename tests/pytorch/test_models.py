"""Models of every make-up: odd shapes, ties, gaps, frozen parts, layouts and buffers."""

import statistics
from functools import partial

import pytest
import torch
from torch import nn

from pytorch.recipes import (
    Recipe,
    assert_all_match,
    assert_matches,
    assert_same_bits,
    joined,
    network,
    random_gradients,
    reference,
    regression,
    rule,
    seeded,
    tensors,
    train,
    zeros,
)

MOMENTUM = rule(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)


def test_a_scalar_and_an_empty_parameter_on_more_shards_than_elements(shared, job, processes):
    recipe = Recipe(partial(tensors, (), (0, 8)), clips=((0.1, 2.0),))
    outcomes = processes.run_ranks(2, train, recipe, address=shared(4).address, job=job)
    assert_all_match(outcomes, recipe)
    assert [weight.shape for weight in outcomes[0].weights.values()] == [(), (0, 8)]


def test_shards_hold_equal_bytes_when_one_tensor_dominates(shared, job):
    recipe = Recipe(partial(tensors, (9000, 100), *[(100, 100)] * 10), steps=2)
    assert_matches(train(recipe, address=shared(4).address, job=job), reference(recipe))
    held = [int(size) for size in shared(4).job(job)["shard_bytes"]]
    assert held == pytest.approx([statistics.mean(held)] * 4, rel=0.05)
    assert sum(held) == pytest.approx(12 * 1_000_000, rel=0.05)


def test_two_thousand_tensors(shared, job):
    recipe = Recipe(partial(tensors, *[(size % 70,) for size in range(2000)]), steps=2)
    assert_matches(train(recipe, address=shared(2).address, job=job), reference(recipe))


def tied():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Tanh(), nn.Linear(32, 50, bias=False))
    model[2].weight = model[0].weight
    return model


def predict_tokens(model, rank, step):
    tokens = torch.randint(50, (33,), generator=seeded(rank, step))
    nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
    assert model[2].weight is model[0].weight


def test_tied_weights_are_one_tensor_with_one_update(shared, job, processes):
    recipe = Recipe(tied, MOMENTUM, predict_tokens)
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)
    assert shared(2).job(job)["tensors"] == 1


def gradients_with_gaps(model, rank, step):
    """Tensor 0 never has one, tensor 1 only on rank 1, and tensor 2 only from step 3."""
    random_gradients(model, rank, step)
    for parameter, present in zip(model, (False, rank == 1, step >= 3), strict=True):
        if not present:
            parameter.grad = None


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_missing_gradient_means_no_decay_no_count_and_no_share(transport, shared, job, processes):
    recipe = Recipe(partial(tensors, (3000,), (3000,), (3000,)), backward=gradients_with_gaps)
    keywords = {"address": shared(2).address, "transport": transport}
    outcomes = processes.run_ranks(3, train, recipe, job=job, **keywords)
    assert_all_match(outcomes, recipe)
    assert_same_bits(outcomes[2].weights["0"], recipe.make_model()[0].detach())
    # Adam is blind to a gradient's scale, so it takes SGD to show the divisor.
    recipe = recipe._replace(optimizer=MOMENTUM)
    assert_all_match(processes.run_ranks(3, train, recipe, job=f"{job}-sgd", **keywords), recipe)


def train_on_micro_batches(recipe, mark, **keywords):
    with joined(recipe, **keywords) as (model, optimizer):
        for step in range(recipe.steps):
            optimizer.zero_grad()
            batches = torch.randn(32, 16, generator=seeded(keywords["rank"], step)).chunk(4)
            for index, inputs in enumerate(batches):
                with optimizer.no_sync() if mark and index < 3 else torch.enable_grad():
                    (nn.functional.mse_loss(model(inputs), inputs[:, :4].sin()) / 4).backward()
            optimizer.step()
        return model.state_dict()


@pytest.mark.parametrize("mark", [False, True], ids=["plain", "no_sync"])
def test_micro_batches_match_one_large_batch(mark, shared, job, processes):
    recipe = Recipe(network, MOMENTUM, regression, steps=20)
    keywords = {"address": shared(2).address, "job": job}
    for weights in processes.run_ranks(2, train_on_micro_batches, recipe, mark, **keywords):
        assert_matches(weights, reference(recipe, 2).weights)


def strided():
    model = nn.ParameterList([torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last)])
    storage = torch.randn(60, 60)
    return model.extend([torch.randn(40, 50).t(), storage[:30], storage[30:, ::2]])


def transposed_gradients(model, rank, step):
    random_gradients(model, rank, step)
    model[2].grad = model[2].grad.t().contiguous().t()


def test_strides_are_kept(shared, job, processes):
    recipe = Recipe(strided, backward=transposed_gradients, clips=((1.0, 2.0),))
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)
    strides = [weight.stride() for weight in outcomes[1].weights.values()]
    assert strides == [parameter.stride() for parameter in strided()]


def partly_frozen():
    model = tensors((2000,), (2000,), (2000,), (2000,))
    model[1].requires_grad_(False)
    return model


def first_two(model):
    return torch.optim.AdamW([model[0], model[1]], lr=0.02)


def thaw_and_add(model, optimizer):
    def after_step(step):
        if step == 1:
            model[1].requires_grad_(True)
        if step == 2:
            optimizer.add_param_group({"params": [model[2]], "lr": 0.1})
        if step == 3:
            model[0].requires_grad_(False)

    return after_step


def test_parameters_may_be_frozen_thawed_added_or_left_out(shared, job, processes):
    recipe = Recipe(partly_frozen, first_two, schedule=thaw_and_add)
    outcomes = processes.run_ranks(2, train, recipe, address=shared(2).address, job=job)
    assert_all_match(outcomes, recipe)


class Counting(nn.Module):
    """Buffers that are changed in place, replaced, strided, constant and not persistent."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4))
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("signs", torch.zeros(16, 32, dtype=torch.bool).t())
        self.register_buffer("positions", torch.arange(4).expand(3, 4))
        self.register_buffer("own", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        self.total = self.total + inputs.sum()
        self.signs.copy_(inputs > 0)
        self.own += inputs.sum()
        return self.layers(inputs)


def train_for_buffers(recipe, **keywords):
    with joined(recipe, **keywords) as (model, optimizer):
        for step in range(recipe.steps):
            recipe.backward(model, keywords["rank"], step)
            optimizer.step()
        return dict(model.named_buffers())


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_persistent_buffers_follow_the_lowest_rank(transport, shared, job, processes):
    recipe = Recipe(Counting, MOMENTUM, regression, steps=3)
    keywords = {"address": shared(2).address, "job": job, "transport": transport}
    first, second = processes.run_ranks(2, train_for_buffers, recipe, **keywords)
    alone = recipe.make_model()
    for step in range(recipe.steps):
        regression(alone, 0, step)
    assert_same_bits(first, dict(alone.named_buffers()))
    assert first.pop("own") != second.pop("own")
    assert_same_bits(second, first)


def test_a_compiled_model_resumes_a_plain_one(wrap):
    plain, compiled = network(), nn.Sequential(*map(torch.compile, network()))
    optimizer = wrap(plain)
    regression(plain, 0, 0)
    optimizer.step()
    optimizer.close()
    wrap(compiled, resume=True)
    assert "0._orig_mod.weight" in compiled.state_dict()
    assert_same_bits(list(compiled.parameters()), list(plain.parameters()))


def test_autograd_knows_that_a_step_changed_the_weights(wrap):
    model = tensors((3,))
    optimizer = wrap(model)
    loss = model[0].square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def edit_by_loading(model):
    model.load_state_dict({"0": torch.full((3,), 5.0)})


def edit_in_place(model):
    with torch.no_grad():
        model[0].clamp_(min=5.0)


def edit_by_replacing(model):
    model[0].data = torch.full((3,), 5.0)


@pytest.mark.parametrize("edit", [edit_by_loading, edit_in_place, edit_by_replacing])
def test_an_edit_is_taken_and_the_moments_stay(edit, wrap):
    model = zeros((3,))
    optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5))
    model[0].grad = torch.ones(3)
    optimizer.step()
    edit(model)
    optimizer.step()
    assert model[0].tolist() == [5.0 - 1.5] * 3
    assert optimizer.step_count == 2


def push_own_rank(**keywords):
    with joined(Recipe(), **keywords) as (model, optimizer):
        for parameter in model:
            nn.init.constant_(parameter, keywords["rank"] + 1)
        optimizer.push_weights()
        return nn.utils.parameters_to_vector(model).unique().tolist()


def test_pushed_weights_are_the_lowest_ranks(shared, job, processes):
    assert processes.run_ranks(3, push_own_rank, address=shared(2).address, job=job) == [[1.0]] * 3
