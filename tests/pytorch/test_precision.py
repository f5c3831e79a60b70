"""16-bit types on the wire keep float32 sums and masters, and non-finite steps are skipped."""

import math
import re
from functools import partial

import pytest
import torch

import stepwell
from pytorch.recipes import (
    Recipe,
    assert_matches,
    assert_same_bits,
    joined,
    random_gradients,
    reference,
    rule,
    tensors,
    train,
    zeros,
)
from pytorch.traffic import bytes_during

both_transports = pytest.mark.parametrize("transport", ["auto", "grpc"])
both_halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def beyond_sixteen_bits(model, rank, _step):
    model[0].grad = torch.tensor([[256.0, 1e5], [1.0, 0.0], [1.0, 0.0]][rank])


@both_transports
def test_bfloat16_gradients_are_summed_in_float32(transport, shared, job, processes):
    recipe = Recipe(partial(zeros, (2,)), rule(torch.optim.SGD, lr=3.0), beyond_sixteen_bits, 1)
    keywords = {"address": shared(2).address, "job": job, "transport": transport}
    outcomes = processes.run_ranks(3, train, recipe, gradient_dtype=torch.bfloat16, **keywords)
    rounded = torch.tensor(1e5).bfloat16().item()
    assert_matches(outcomes[0].weights["0"], -torch.tensor([258.0, rounded]))


def rounded_gradients(dtype, model, rank, step):
    random_gradients(model, rank, step)
    for parameter in model:
        parameter.grad = parameter.grad.to(dtype).float()


@both_halves
@both_transports
def test_gradients_are_rounded_as_torch_rounds(dtype, transport, shared, job):
    outcome = train(
        Recipe(), address=shared(2).address, job=job, transport=transport, gradient_dtype=dtype
    )
    assert_matches(outcome, reference(Recipe(backward=partial(rounded_gradients, dtype))))


@both_halves
@both_transports
def test_weights_are_the_rounded_masters(dtype, transport, shared, job):
    keywords = {"address": shared(2).address, "job": job, "transport": transport}
    rounded = train(Recipe(), weight_dtype=dtype, **keywords).weights
    masters = train(Recipe(), resume=True, **keywords).weights
    assert_matches(masters, reference(Recipe()).weights)
    assert_same_bits(rounded, {name: master.to(dtype).float() for name, master in masters.items()})


@pytest.mark.parametrize(
    ("keyword", "widths"), [("gradient_dtype", (2, 4)), ("weight_dtype", (4, 2))], ids=["out", "in"]
)
def test_a_16_bit_type_on_the_wire_halves_the_bytes_one_way(keyword, widths, wrap):
    model = tensors((1_000_000,))
    optimizer = wrap(model, transport="grpc", **{keyword: torch.bfloat16})
    random_gradients(model, 0, 0)
    expected = [width * 1_000_000 for width in widths]
    assert bytes_during(optimizer.step) == pytest.approx(expected, rel=0.05)


@both_halves
def test_updates_too_small_for_a_16_bit_model_still_add_up(dtype, wrap):
    model = torch.nn.ParameterList([torch.ones(3, dtype=dtype)])
    optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=2**-13))
    model[0].grad = torch.ones_like(model[0])
    for _ in range(128):
        optimizer.step()
    assert model[0].tolist() == [1 - 2**-6] * 3


def train_past_a_bad_gradient(recipe, poison, **keywords):
    """Put an extra step first, in which rank 1 has one bad element."""
    with joined(recipe, **keywords) as (model, optimizer):
        random_gradients(model, keywords["rank"], 99)
        if keywords["rank"] == 1:
            model[5].grad[2, -1] = poison
        optimizer.step()
        reports = [(optimizer.step_count, *optimizer.last_step)]
        for step in range(recipe.steps):
            recipe.backward(model, keywords["rank"], step)
            optimizer.step()
        return model.state_dict(), [*reports, (optimizer.step_count, *optimizer.last_step)]


@both_transports
@pytest.mark.parametrize(
    ("poison", "dtype"), [(math.inf, None), (math.nan, None), (1e5, torch.float16)], ids=str
)
def test_every_shard_skips_a_non_finite_step_and_its_sender_is_named(
    poison, dtype, transport, shared, job, processes
):
    recipe = Recipe(backward=partial(rounded_gradients, torch.float16), steps=2)
    keywords = {"address": shared(2).address, "transport": transport, "gradient_dtype": dtype}
    ranks = processes.start_ranks(2, train_past_a_bad_gradient, recipe, poison, job=job, **keywords)
    for rank in ranks:
        weights, reports = rank.result()
        assert_matches(weights, reference(recipe, 2).weights)
        assert reports == [(1, False, (0, 1)), (3, True, (0, 1))]
        assert re.search(r"WARNING .*rank 1\b", rank.log())
    assert int(shared(2).job(job)["skipped_steps"]) == 1


def test_the_norm_of_a_non_finite_gradient_is_not_finite(wrap):
    model = zeros((3,))
    optimizer = wrap(model)
    model[0].grad = torch.tensor([1.0, math.inf, 1.0])
    assert not optimizer.clip_grad_norm_(1.0).isfinite()
    optimizer.step()
    assert (optimizer.last_step.applied, model[0].tolist()) == (False, [0.0] * 3)


def test_a_hundred_skips_in_a_row_are_an_error(wrap):
    model = tensors((3,))
    optimizer = wrap(model)
    model[0].grad = torch.full((3,), math.nan)
    for _ in range(99):
        optimizer.step()
    with pytest.raises(stepwell.Error, match="100"):
        optimizer.step()


def step_on_huge_gradients(run):
    model = zeros((5000,))
    _, optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=1e-35))
    outcomes = []
    for value in (3e38, 3e35):
        model[0].grad = torch.full((5000,), value)
        optimizer.step()
        outcomes.append((optimizer.last_step.applied, round(model[0][-1].item())))
    return outcomes


@pytest.mark.parametrize("gradient_dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_finite_gradients_whose_sum_would_overflow_are_skipped(transport, gradient_dtype, ranks):
    keywords = {"transport": transport, "gradient_dtype": gradient_dtype, "warns": "is skipped"}
    outcomes = ranks.under_stepwell(step_on_huge_gradients, **keywords)
    assert outcomes == [[(False, 0), (True, -3)]] * 2
