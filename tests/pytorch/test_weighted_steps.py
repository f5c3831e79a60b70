"""Weighted steps give what one process gets from all the ranks' tokens at once."""

import math
from functools import partial

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import stepwell
from pytorch.custom_optimizers import OwnSGD
from pytorch.ddp import adamw, assert_close, network, sgd, values
from pytorch.muon import ExactMuon
from pytorch.recipes import assert_same_bits, seeded, zeros

# Each step's tokens on ranks 0 and 1. A batch with none has a loss of NaN.
TOKENS = [(3, 17), (8, 8), (0, 5), (11, 1), (7, 0)]
MEASURED_AGAIN = "is measured again"


def own_sgd(parameters):
    return OwnSGD(parameters, lr=0.1, momentum=0.5)


def both_kinds(parameters):
    first, *rest = parameters
    return [own_sgd([first]), sgd(rest)]


def muon_and_sgd(parameters, muon=torch.optim.Muon):
    matrices, others = ([each for each in parameters if each.dim() == count] for count in (2, 1))
    return [muon(matrices, lr=0.02), sgd(others)]


def tokens_of(rank, step):
    return torch.randn(TOKENS[step][rank], 16, generator=seeded(rank, step))


def summed_loss(model, tokens):
    return (model(tokens) - 3 * tokens[:, :4].sin()).square().sum()


def mean_loss(model, tokens):
    return summed_loss(model, tokens) / len(tokens)


def in_one_process(make, clip=None):
    """Return the weights and the norms that plain torch gets."""
    model, norms = network(), []
    made = make(list(model.parameters()))
    for step in range(len(TOKENS)):
        model.zero_grad()
        mean_loss(model, torch.cat([tokens_of(rank, step) for rank in (0, 1)])).backward()
        norms.append(clip and clip(model))
        for optimizer in made if isinstance(made, list) else [made]:
            optimizer.step()
    return values(model), [norm for norm in norms if norm is not None]


def train(run, make, finish):
    """`finish(model, optimizer, tokens)` makes a step, and returns any norm that it was given."""
    model, norms = network(), []
    optimizer = run.shard(model, make(list(model.parameters())))
    for step in range(len(TOKENS)):
        model.zero_grad()
        norms.append(finish(model, optimizer, tokens_of(run.rank, step)))
        assert optimizer.last_step.applied
    return values(model), [norm for norm in norms if norm is not None]


def clip_norm(model, norm_type=2.0):
    return clip_grad_norm_(model.parameters(), 0.5, norm_type)


def clip_values(model):
    clip_grad_value_(model[0].parameters(), 0.05)


def clip_in_two_calls(model):
    norm = get_total_norm([each.grad for each in model.parameters()])
    clip_grads_with_norm_(model.parameters(), 0.5, norm)
    return norm


def only_step(model, optimizer, tokens):
    mean_loss(model, tokens).backward()
    optimizer.step(weight=len(tokens))


def with_a_closure(model, optimizer, tokens):
    def closure():
        optimizer.zero_grad()
        mean_loss(model, tokens).backward()

    optimizer.step(closure, weight=torch.tensor(len(tokens)))


def accumulate(model, optimizer, tokens):
    for token in tokens.split(1) if len(tokens) else ():
        (summed_loss(model, token) / len(tokens)).backward()
    optimizer.step(weight=len(tokens) / 1000)


def divide_afterwards(model, optimizer, tokens, clips=False):
    summed_loss(model, tokens).backward()
    for parameter in model.parameters():
        parameter.grad /= max(1, len(tokens))
    norm = optimizer.clip_grad_norm_(0.5, weight=len(tokens)) if clips else None
    optimizer.step(weight=len(tokens))
    return norm


def own_clip(model, optimizer, tokens, norm_type=2.0):
    mean_loss(model, tokens).backward()
    norm = optimizer.clip_grad_norm_(0.5, norm_type, weight=len(tokens))
    optimizer.step()
    return norm


def torchs_clip(clip, model, optimizer, tokens):
    mean_loss(model, tokens).backward()
    optimizer._set_weight(len(tokens))
    norm = clip(model)
    optimizer.step(weight=len(tokens))
    return norm


def read_norm(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()]).norm()


def reduce_first(model, optimizer, tokens):
    mean_loss(model, tokens).backward()
    optimizer.reduce_gradients(weight=len(tokens))
    norm = read_norm(model)
    optimizer.step()
    return norm


def norm_after_step(model, optimizer, tokens):
    only_step(model, optimizer, tokens)
    return get_total_norm([each.grad for each in model.parameters()])


def scale(model, optimizer, tokens, clips=False):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (4 + optimizer.rank))
    scaler.scale(mean_loss(model, tokens) * (1 if len(tokens) else math.nan)).backward()
    norm = None
    if clips:
        scaler.unscale_(optimizer)
        norm = optimizer.clip_grad_norm_(0.5, weight=len(tokens))
    scaler.step(optimizer, weight=len(tokens))
    scaler.update()
    assert scaler.get_scale() == 2.0 ** (4 + optimizer.rank)
    return norm


def spoil_empty_batches(model, optimizer, tokens):
    (mean_loss(model, tokens) * (1 if len(tokens) else math.nan)).backward()
    optimizer.step(weight=len(tokens))


LOOPS = {
    "step": (only_step, None),
    "nan": (spoil_empty_batches, None),
    "closure": (with_a_closure, None),
    "accumulation": (accumulate, None),
    "sum": (divide_afterwards, None),
    "sum and clip": (partial(divide_afterwards, clips=True), clip_norm),
    "own clip": (own_clip, clip_norm),
    "own clip, 3-norm": (partial(own_clip, norm_type=3.0), partial(clip_norm, norm_type=3.0)),
    "torch's clip": (partial(torchs_clip, clip_norm), clip_norm),
    "clip of some values": (partial(torchs_clip, clip_values), clip_values),
    "clip in two calls": (partial(torchs_clip, clip_in_two_calls), clip_in_two_calls),
    "reduce": (reduce_first, read_norm),
    "norm after the step": (norm_after_step, read_norm),
    "scaler": (scale, None),
    "scaler and clip": (partial(scale, clips=True), clip_norm),
}


@pytest.mark.parametrize("make", [adamw, own_sgd, both_kinds])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_matches_one_process_with_all_the_tokens(ranks, loop, make):
    finish, clip = LOOPS[loop]
    first, second = ranks.under_stepwell(train, make, finish)
    assert_same_bits(first[0], second[0])
    assert_close(first, in_one_process(make, clip))


def test_a_rule_over_whole_matrices_gets_the_weighted_mean(ranks):
    first, _ = ranks.under_stepwell(train, muon_and_sgd, own_clip)
    assert_close(first, in_one_process(partial(muon_and_sgd, muon=ExactMuon), clip_norm))


def test_every_transport_gives_the_same_bits(ranks):
    by_grpc = ranks.under_stepwell(train, adamw, own_clip, transport="grpc")
    assert_same_bits(by_grpc, ranks.under_stepwell(train, adamw, own_clip))


def clip_and_then_weigh(clip, model, optimizer, tokens):
    (mean_loss(model, tokens) * (1 if len(tokens) else math.nan)).backward()
    clip(model)
    optimizer.step(weight=len(tokens))


def clip_and_log(model):
    clip_norm(model)
    read_norm(model)


@pytest.mark.parametrize("clip", [clip_norm, clip_and_log])
def test_a_clip_before_the_weight_is_measured_again_with_one_warning(ranks, clip):
    for outcome in ranks.try_stepwell(train, sgd, partial(clip_and_then_weigh, clip)):
        assert outcome.error is None
        assert [MEASURED_AGAIN in each for each in outcome.warnings] == [True]
        assert_close(outcome.result[0], in_one_process(sgd, clip_norm)[0])


def clip_and_edit(model):
    clip_norm(model)
    model[0].weight.grad.mul_(2)


@pytest.mark.parametrize("clip", [clip_values, clip_in_two_calls, clip_and_edit])
def test_a_weight_is_refused_once_the_plain_mean_has_shaped_the_gradients(ranks, clip):
    finish = partial(clip_and_then_weigh, clip)
    ranks.assert_refused("took with no weight; give the weight to", train, sgd, finish)


def change_on_one_rank(model, optimizer, tokens):
    mean_loss(model, tokens).backward()
    optimizer.reduce_gradients(weight=2)
    optimizer.step(weight=2 + optimizer.rank)


def weigh_on_one_rank(model, optimizer, tokens):
    mean_loss(model, tokens).backward()
    optimizer.step(weight=2 if optimizer.rank else None)


def clip_by_hand(model, optimizer, tokens):
    mean_loss(model, tokens).backward()
    norm = read_norm(model)
    for parameter in model.parameters():
        parameter.grad /= norm
    optimizer.step(weight=len(tokens))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (change_on_one_rank, "rank 1 has weight=3 now"),
        (weigh_on_one_rank, "weight"),
        (clip_by_hand, "not in the same way"),
    ],
)
def test_one_ranks_mistake_is_an_error_on_every_rank(ranks, finish, message):
    ranks.assert_refused(message, train, sgd, finish)


def drop_a_mean_first(model, optimizer, tokens):
    mean_loss(model, torch.ones(1, 16)).backward()
    optimizer.reduce_gradients(weight=100)
    model.zero_grad()
    only_step(model, optimizer, tokens)


def test_a_mean_that_was_dropped_does_not_bind_the_weight(ranks):
    assert_close(ranks.under_stepwell(train, sgd, drop_a_mean_first)[0], in_one_process(sgd))


def step_with_no_tokens(run, make, reduces):
    model = network()
    before, optimizer = values(model), run.shard(model, make(list(model.parameters())))
    (run.loss(model, 0) * (math.nan if run.rank else 1)).backward()
    if reduces:
        optimizer.reduce_gradients(weight=0)
    optimizer.step(weight=0)
    assert_same_bits(values(model), before)
    return optimizer.step_count, optimizer.last_step.applied


@pytest.mark.parametrize(("make", "reduces"), [(adamw, False), (adamw, True), (both_kinds, False)])
def test_a_step_in_which_all_weights_are_0_counts_and_changes_nothing(ranks, make, reduces):
    assert ranks.under_stepwell(step_with_no_tokens, make, reduces) == [(1, True)] * 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, OwnSGD])
def test_a_lone_trainers_weight_matters_only_if_it_is_0(wrap, kind):
    model = zeros(3)
    optimizer = wrap(model, kind(model.parameters(), lr=1.0))
    for weight, gradient in [(0, math.nan), (3, 0.1), (0, 5.0)]:
        model[0].grad = torch.full((3,), gradient)
        optimizer.step(weight=weight)
        assert optimizer.last_step.applied
    assert_same_bits(model[0].data, torch.full((3,), -0.1))


def test_a_bad_weight_is_refused_and_changes_nothing(wrap):
    model = zeros(3)
    optimizer = wrap(model)
    model[0].grad = torch.ones(3)
    calls = (optimizer.step, optimizer.reduce_gradients, partial(optimizer.clip_grad_norm_, 0.1))
    bad = [
        -1,
        math.nan,
        math.inf,
        2.0**-41,
        2**41,
        10**400,
        torch.tensor(-2),
        torch.ones(2),
        "3",
        1j,
    ]
    for call in calls:
        for weight in bad:
            with pytest.raises(stepwell.Invalid, match=r"^weight is .*; give"):
                call(weight=weight)
    optimizer.step()
    assert (optimizer.step_count, model[0].tolist()) == (1, [-1] * 3)


def test_local_sgd_refuses_a_weight(shared, job):
    model = zeros(3)
    local = stepwell.LocalSGD(model, sgd(model), every=2, address=shared(2).address, job=job)
    for call in (local.step, local.reduce_gradients, partial(local.clip_grad_norm_, 1.0)):
        with pytest.raises(stepwell.Unsupported, match="takes no weight"):
            call(weight=2)
    local.close()
