"""Scripts that read, edit or scale gradients give DDP's weights, or an error on every rank."""

import copy
import pickle
from contextlib import closing, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import utils
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import stepwell
from pytorch.ddp import STEPS, Ranks, adamw, network, sgd, train, values
from pytorch.test_ddp_clips import CLIPS, Branching, clipping, gradients


def norm_of(tensors):
    return torch.cat([each.flatten() for each in tensors]).norm()


def scale_in_place(model):
    factor = min(1.0, 0.3 / norm_of(gradients(model)).item())
    for gradient in gradients(model):
        gradient.mul_(factor)


def scale_through_data(model):
    factor = 0.3 / norm_of(each.data for each in gradients(model))
    for parameter in model.parameters():
        parameter.grad.data *= factor


def scale_by_replacing(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad / parameter.grad.norm()


def scale_through_numpy(model):
    array = model[0].weight.grad.numpy()
    array /= abs(array).max()


def clip_each_unit(model):
    weight = model[0].weight
    limit = 0.01 * weight.detach().norm(dim=1, keepdim=True)
    weight.grad.mul_((limit / weight.grad.norm(dim=1, keepdim=True)).clamp(max=1))


def clip_one_outlier(model):
    gradient = model[0].weight.grad.data
    limit = gradient.abs().flatten().topk(2).values[1]
    gradient.clamp_(-limit, limit)


def hide_a_clip_among_shared_edits(model):
    gradient = model[0].weight.grad
    gradient[3, 1] /= 1 + 9 * gradient[3, 1].abs()
    gradient[::2] = 0
    gradient /= 3


def clip_by_a_value_of_its_own(model):
    utils.clip_grad_value_(model.parameters(), 0.1 * model[0].weight.grad.abs().max())


def clip_by_a_cubic_norm_of_its_own(model):
    clip_grad_norm_(model.parameters(), 0.1 * norm_of(gradients(model)), norm_type=3)


def clip_by_own_norm_in_two_calls(model):
    utils.clip_grads_with_norm_(model.parameters(), 0.3, norm_of(gradients(model)))


HAND_CLIPS = [
    scale_in_place,
    scale_through_data,
    scale_by_replacing,
    scale_through_numpy,
    clip_each_unit,
    clip_one_outlier,
    hide_a_clip_among_shared_edits,
    clip_by_a_value_of_its_own,
    clip_by_a_cubic_norm_of_its_own,
]


def clip_by_hand(run, clip, reduces, then=None):
    def before(run, model, *_):
        if reduces:
            run.reduce_gradients()
        clip(model)
        if then:
            CLIPS[then](model)

    return train(run, before)


@pytest.mark.parametrize("clip", HAND_CLIPS)
def test_a_hand_written_clip_is_an_error_that_names_its_remedy(clip, ranks):
    ranks.assert_refused("reduce_gradients", clip_by_hand, clip, False)
    ranks.assert_matches(clip_by_hand, clip, True)


@pytest.mark.parametrize("then", ["imported early", "by value"])
def test_a_hand_written_clip_is_found_before_one_of_torchs(then, ranks):
    ranks.assert_refused("reduce_gradients", clip_by_hand, scale_in_place, False, then)


def edit_between_passes(run, edit, reduces=False, is_own=False):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(2):
            with run.no_sync() if is_own else nullcontext():
                run.loss(forward, step, part).backward()
            if reduces:
                run.reduce_gradients()
            # The first time, the script only looks.
            (SHARED_EDITS.get(edit, edit) if part else SHARED_EDITS["a copy"])(model)
        run.loss(forward, step, 2).backward()
        optimizer.step()
    return values(model)


@pytest.mark.parametrize("clip", [scale_in_place, scale_by_replacing, clip_one_outlier])
def test_a_hand_written_clip_is_found_before_a_later_backward_pass(clip, ranks):
    ranks.assert_refused("reduce_gradients", edit_between_passes, clip)
    ranks.assert_matches(edit_between_passes, clip, True)
    ranks.assert_matches(edit_between_passes, clip, False, True)


def assign_after_zero_grad(run, reduces):
    def before(run, model, optimizer, _):
        if reduces:
            run.reduce_gradients()
        directions = [each / each.norm() for each in gradients(model)]
        optimizer.zero_grad()
        for parameter, direction in zip(model.parameters(), directions, strict=True):
            parameter.grad = direction

    return train(run, before)


def copy_back_after_zeroing(run, reduces):
    def before(run, model, optimizer, _):
        if reduces:
            run.reduce_gradients()
        directions = [each / each.norm() for each in gradients(model)]
        optimizer.zero_grad(set_to_none=False)
        torch._foreach_copy_(gradients(model), directions)

    return train(run, before)


def clip_the_buffer_behind_the_gradients(run, reduces):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    for step in range(STEPS):
        flat.zero_()
        run.loss(forward, step).backward()
        if reduces:
            run.reduce_gradients()
        flat *= 0.3 / flat.norm()
        clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return values(model)


def add_a_penalty_where_there_is_a_gradient(run, reduces, alpha=0.1):
    def before(run, model, *_):
        if reduces:
            run.reduce_gradients()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.div_(3).add_(parameter.detach(), alpha=alpha)

    return train(run, before, model=Branching(run.rank), find_unused_parameters=True)


@pytest.mark.parametrize(
    "script",
    [
        assign_after_zero_grad,
        copy_back_after_zeroing,
        clip_the_buffer_behind_the_gradients,
        add_a_penalty_where_there_is_a_gradient,
    ],
)
def test_an_indirect_edit_of_a_ranks_own_gradient_is_an_error(script, ranks):
    ranks.assert_refused("reduce_gradients", script, False)
    ranks.assert_matches(script, True)


def test_a_factor_needs_no_gradient_on_a_rank_that_did_not_use_the_parameter(ranks):
    ranks.assert_matches(add_a_penalty_where_there_is_a_gradient, False, 0)


def test_a_clip_by_a_norm_that_differs_between_ranks_is_an_error(ranks):
    clip = clip_by_own_norm_in_two_calls
    ranks.assert_refused("norm of the mean gradient", clip_by_hand, clip, False)
    ranks.assert_matches(clip_by_hand, clip, True)


def clip_by_hand_on_one_rank(run):
    """The ranks' gradients are parallel, and only the second's is long enough to be touched."""
    model = nn.ParameterList([torch.zeros(50)])
    _, optimizer = run.wrap(model, sgd(model.parameters()))
    (model[0] @ torch.linspace(1, 2, 50) * (1 + 2 * run.rank)).backward()
    if (norm := model[0].grad.norm()) > 20:
        model[0].grad *= 20 / norm
    with pytest.raises(stepwell.Invalid, match="reduce_gradients"):
        optimizer.step()
    assert not model[0].any()
    optimizer.reduce_gradients()
    optimizer.step()
    return optimizer.step_count


def test_a_clip_that_acts_on_one_rank_fails_both_and_leaves_them_members(ranks):
    assert ranks.under_stepwell(clip_by_hand_on_one_rank) == [1, 1]


def average_by_hand(model):
    for gradient in gradients(model):
        torch.distributed.all_reduce(gradient)
        gradient /= 2


def scale_and_decay(model):
    for parameter in model.parameters():
        parameter.grad.div_(3).add_(parameter.detach(), alpha=0.1)


def drop_a_layer(model):
    model[0].weight.grad = None


MASK = torch.rand(96, 16, generator=torch.Generator().manual_seed(0)) > 0.5
SHARED_EDITS = {
    "a factor": lambda m: [gradient.div_(3) for gradient in gradients(m)],
    "a factor for all at once": lambda m: torch._foreach_mul_(gradients(m), 0.3),
    "a mask": lambda m: m[0].weight.grad.data.mul_(MASK),
    "a row of zeros": lambda m: m[0].weight.grad[3].zero_(),
    "a new tensor": lambda m: setattr(m[0].weight, "grad", m[0].weight.grad * MASK),
    "a penalty": lambda m: m[0].bias.grad.data.add_(0.01 * m[0].bias.data.sign()),
    "a factor and a decay": scale_and_decay,
    "no gradient": drop_a_layer,
    "a mean by hand": average_by_hand,
    "a copy": lambda m: pickle.loads(pickle.dumps(copy.deepcopy(gradients(m)))),
}


def edit_alike(run, name, order):
    def before(_, model, *__):
        for call in order:
            (SHARED_EDITS[name] if call == "edit" else CLIPS["imported early"])(model)

    return train(run, before)


@pytest.mark.parametrize("order", [["edit"], ["edit", "clip"], ["clip", "edit"]], ids=" then ".join)
@pytest.mark.parametrize("name", SHARED_EDITS)
def test_an_edit_that_all_ranks_share_matches(name, order, ranks):
    ranks.assert_matches(edit_alike, name, order)


@pytest.mark.parametrize("name", SHARED_EDITS)
def test_an_edit_that_all_ranks_share_matches_between_backward_passes(name, ranks):
    ranks.assert_matches(edit_between_passes, name)


def mask_rows_that_one_rank_never_uses(run):
    torch.manual_seed(0)
    model = nn.Embedding(10, 4)
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for _ in range(STEPS):
        optimizer.zero_grad()
        forward(torch.tensor([run.rank, 5])).square().sum().backward()
        clip_grad_norm_(model.parameters(), 0.5)
        model.weight.grad.data[1] = 0
        optimizer.step()
    return values(model)


def clip_each_ranks_own_in_a_hook(run):
    def keep_the_sign(parameter):
        parameter.grad.sign_()

    model = network()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[-1].weight.register_post_accumulate_grad_hook(keep_the_sign)
    return train(run, model=model)


def leave_ddp_in(run, passes_the_wrapper):
    model = network(nn.BatchNorm1d(96))
    forward, optimizer = DistributedDataParallel(model), sgd(model.parameters())
    if not run.is_ddp:
        optimizer = run.shard(forward if passes_the_wrapper else model, optimizer)
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        scale_through_data(model)
        clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
    return values(model)


@pytest.mark.parametrize(
    "script",
    [
        mask_rows_that_one_rank_never_uses,
        clip_each_ranks_own_in_a_hook,
        pytest.param(partial(leave_ddp_in, passes_the_wrapper=False), id="DDP left in"),
        pytest.param(partial(leave_ddp_in, passes_the_wrapper=True), id="DDP as the model"),
    ],
)
def test_what_is_right_under_ddp_gets_no_error_and_no_warning(script, ranks):
    ranks.assert_matches(script)


def read_the_mean(run, dtype):
    model = Branching(run.rank).to(dtype)
    model.never_used = nn.Parameter(torch.ones(3, dtype=dtype))
    forward, _ = run.wrap(model, sgd(model.trunk.parameters()), find_unused_parameters=True)
    run.loss(lambda inputs: forward(inputs.to(dtype)), 0).backward()
    first = model.trunk[0].weight.grad
    run.reduce_gradients()
    assert model.trunk[0].weight.grad is first
    assert model.never_used.grad is None
    return [each.clone() for each in gradients(model)]


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reduce_gradients_gives_every_rank_the_mean(dtype, transport, ranks):
    ranks.assert_matches(read_the_mean, dtype, transport=transport)


def reduce_on_one_rank(run):
    return train(run, lambda run, *_: run.rank and run.reduce_gradients())


def test_a_reduce_on_one_rank_alone_is_an_error(ranks):
    ranks.assert_refused("called reduce_gradients", reduce_on_one_rank)


def train_scaled(run, before_step):
    """Rank 1 overflows in the second step. Returns the weights, and the scale after each step."""
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2), []
    for step in range(2 * STEPS):
        optimizer.zero_grad()
        overflows = (step, run.rank) == (1, 1)
        scaler.scale(run.loss(forward, step) * (1e38 if overflows else 1)).backward()
        if "divide" in before_step:
            SHARED_EDITS["a factor"](model)
        if "unscale" in before_step:
            scaler.unscale_(optimizer)
        for name in CLIPS.keys() & before_step:
            CLIPS[name](model)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        if not (run.is_ddp or overflows or CLIPS.keys() & before_step):
            assert all(each.isfinite().all() for each in gradients(model))
    return values(model), scales


@pytest.mark.parametrize(
    "before_step",
    [
        [],
        ["unscale"],
        ["divide"],
        ["divide", "unscale"],
        ["unscale", "imported early"],
        ["unscale", "by value"],
        ["imported early"],
    ],
    ids=lambda names: ", ".join(names) or "nothing",
)
def test_every_scaler_backs_off_for_one_ranks_overflow_and_grad_is_left_alone(before_step, ranks):
    ranks.assert_matches(train_scaled, before_step, warns="is skipped")


def clip_by_hand_under_a_scaler(run):
    model = network()
    _, optimizer = run.wrap(model, sgd(model.parameters()))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(run.loss(model, 0)).backward()
    scaler.unscale_(optimizer)
    scale_in_place(model)
    scaler.step(optimizer)


def test_a_scaler_does_not_hide_a_hand_written_clip(ranks):
    ranks.assert_refused("reduce_gradients", clip_by_hand_under_a_scaler)


def warm_up(run, name):
    """A LocalSGD is DDP for as long as it warms up."""
    model = network()
    forward, optimizer = model, adamw(model.parameters())
    if run.is_ddp:
        forward, optimizer = run.wrap(model, optimizer)
    else:
        optimizer = run.shard(model, optimizer, stepwell.LocalSGD, every=2, warmup_steps=STEPS)
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        if name in CLIPS:
            CLIPS[name](model)
        else:
            (run if run.is_ddp else optimizer).reduce_gradients()
            scale_in_place(model)
        optimizer.step()
    return values(model)


@pytest.mark.parametrize("name", ["imported early", "one layer", "by value", "by hand"])
def test_clips_in_local_sgds_warm_up_act_on_the_mean(name, ranks):
    ranks.assert_matches(warm_up, name)


def test_more_ranks_than_an_answer_lists_still_match_or_fail(shared, tmp_path_factory):
    with closing(Ranks(tmp_path_factory, shared(2).address, world_size=5)) as five:
        five.assert_matches(edit_alike, "a factor and a decay", ["clip", "edit"])
        five.assert_refused("reduce_gradients", clip_by_hand, scale_in_place, False)
        five.assert_matches(clipping, "by value")
