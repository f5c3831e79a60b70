"""Scripts that call torch's own clips give DDP's weights, or an error on every rank."""

import copy
import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import utils

# Imported before any job exists, as in a script.
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.clip_grad import clip_grad_value_ as clamp_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stepwell
from pytorch.ddp import STEPS, adamw, assert_close, measure_traffic, network, sgd, train, values


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def deprecated_clip(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return utils.clip_grad_norm(model.parameters(), 0.3)


def in_two_calls(model):
    norm = utils.get_total_norm(gradients(model))
    utils.clip_grads_with_norm_(model.parameters(), 0.3, norm)
    return norm


CLIPS = {
    "by its full name": lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), 0.3),
    "imported early": lambda m: clip_grad_norm_(m.parameters(), 0.3),
    "by keywords": lambda m: clip_grad_norm_(max_norm=0.3, parameters=m.parameters(), foreach=True),
    "deprecated": deprecated_clip,
    "not reached": lambda m: clip_grad_norm_(m.parameters(), 1e6),
    "1-norm": lambda m: clip_grad_norm_(m.parameters(), 3.0, 1),
    "infinity-norm": lambda m: clip_grad_norm_(m.parameters(), 0.02, "inf"),
    "3-norm": lambda m: clip_grad_norm_(m.parameters(), 0.1, 3),
    "one layer": lambda m: clip_grad_norm_(m[0].parameters(), 0.1),
    "one tensor": lambda m: clip_grad_norm_(m[-1].weight, 0.1),
    "each tensor": lambda m: [clip_grad_norm_(p, 0.1) for p in m.parameters()],
    "a layer, then all": lambda m: [
        clip_grad_norm_(m[0].parameters(), 0.1),
        clip_grad_norm_(m.parameters(), 0.2),
        clip_grad_norm_(m.parameters(), math.inf, 1),
    ],
    "a tensor listed twice": lambda m: clip_grad_norm_([*m.parameters(), m[0].bias], 0.3),
    "by value": lambda m: clamp_gradients(m.parameters(), 0.02),
    "one layer by value": lambda m: utils.clip_grad_value_(m[0].parameters(), clip_value=0.01),
    "by value, then norm": lambda m: (
        clamp_gradients(m[-1].parameters(), 0.05) or clip_grad_norm_(m.parameters(), 0.2)
    ),
    "by norm, then value": lambda m: [
        clip_grad_norm_(m.parameters(), 0.5),
        clamp_gradients(m.parameters(), 0.01),
    ][0],
    "in two calls": in_two_calls,
    "the norm of aliases": lambda m: utils.get_total_norm([g.detach() for g in gradients(m)]),
    "the 3-norm alone": lambda m: utils.get_total_norm(gradients(m), 3.0),
}


def clipping(run, name):
    return train(run, lambda _, model, *__: CLIPS[name](model))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("name", CLIPS)
def test_torchs_clips_act_on_the_mean(name, transport, ranks):
    ranks.assert_matches(clipping, name, transport=transport)


def clip_by_our_method(run, norm_type):
    def clip(run, model, optimizer, _):
        if run.is_ddp:
            return clip_grad_norm_(model.parameters(), 0.1, norm_type)
        return optimizer.clip_grad_norm_(0.1, norm_type)

    return train(run, clip)


@pytest.mark.parametrize("norm_type", [2, 0.5, 3])
def test_our_method_takes_any_type_of_norm(norm_type, ranks):
    ranks.assert_matches(clip_by_our_method, norm_type)


def traffic_of_each_clip(run):
    model, optimizer, bytes_of_step = measure_traffic(run)

    def clip_and_read(clip):
        clip()
        if run.rank == 0:
            model[1].weight.grad.data.abs().max()

    clips = [partial(optimizer.clip_grad_norm_, 0.01)]
    for name in ("imported early", "each tensor", "a layer, then all", "in two calls"):
        clips.append(partial(CLIPS[name], model))
    return [bytes_of_step(partial(clip_and_read, clip)) for clip in clips]


def test_torchs_norm_clips_move_no_more_than_ours_even_if_one_rank_reads_the_result(ranks):
    for ours, *others in ranks.under_stepwell(traffic_of_each_clip, transport="grpc"):
        assert 900_000 < ours[0] < 1_000_000
        for each in others:
            assert each == pytest.approx(ours, rel=0.01)


class CountElements(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.total += result.numel()
        return result


def count_elements_written(run, clip):
    model = network()
    _, optimizer = run.wrap(model, sgd(model.parameters()))
    counter = CountElements()
    for step in range(STEPS):
        run.loss(model, step).backward()
        with counter:
            clip and CLIPS[clip](model)
            optimizer.step()
            optimizer.zero_grad()
    return counter.total


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("clip", [None, "imported early", "in two calls"])
def test_a_step_with_no_edit_neither_copies_nor_scales_a_tensor(clip, transport, ranks):
    assert max(ranks.under_stepwell(count_elements_written, clip, transport=transport)) < 50


def two_jobs_under_one_clip(run):
    model = network()
    optimizers = sgd(model[0].parameters()), adamw(model[-1].parameters())
    forward, *optimizers = run.wrap(model, *optimizers)
    norms = []
    for step in range(STEPS):
        model.zero_grad()
        run.loss(forward, step).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.3))
        for optimizer in optimizers:
            optimizer.step()
    return values(model), norms


def two_jobs_that_share_a_layer(run):
    model = network()
    forward, *optimizers = run.wrap(model, sgd(model.parameters()), adamw(model[-1].parameters()))
    for step in range(STEPS):
        model.zero_grad()
        run.loss(forward, step).backward()
        clip_grad_norm_(model.parameters(), 0.3)
        for optimizer in optimizers[step % 2 :]:
            optimizer.step()
    return values(model)


def clip_with_a_layer_that_is_never_stepped(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model[-1].parameters()))
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.3))
        optimizer.step()
    return values(model), norms


class Branching(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.trunk, self.branch, self.rank = network(), nn.Linear(4, 4), rank

    def forward(self, inputs):
        return self.branch(self.trunk(inputs)) if self.rank == 0 else self.trunk(inputs)


def clip_those_with_gradients(run, clip, **keywords):
    def before(_, model, *__):
        return clip([p for p in model.parameters() if p.grad is not None], 0.05, **keywords)

    return train(run, before, model=Branching(run.rank), find_unused_parameters=True)


def clip_every_part_of_an_accumulation(run, uses_our_method):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    norms = []
    for step in range(STEPS):
        model.zero_grad(set_to_none=step % 2 == 0)
        for part in range(3):
            run.loss(forward, step, part).backward()
            if uses_our_method and not run.is_ddp:
                norms.append(optimizer.clip_grad_norm_(0.5))
            else:
                norms.append(clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
    return values(model), norms


def never_clear_the_gradients(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for step in range(STEPS):
        run.loss(forward, step).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    optimizer.step()
    return values(model)


def skip_a_step_by_its_norm(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for step in range(2 * STEPS):
        model.zero_grad()
        (run.loss(forward, step) * (100 if (step % 3, run.rank) == (1, 1) else 1)).backward()
        if clip_grad_norm_(model.parameters(), 0.5) < 20:
            optimizer.step()
    return values(model)


def log_the_norm_on_one_rank(run):
    def before(run, model, *_):
        norm = utils.get_total_norm(gradients(model)) if run.rank == 1 else None
        clip_grad_norm_(model.parameters(), 0.3)
        return norm

    return train(run, before)


def recompute_each_layer(run, is_reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, hidden):
            hidden = hidden.requires_grad_()
            for layer in self:
                hidden = checkpoint(layer, hidden, use_reentrant=is_reentrant)
            return hidden

    def before(_, model, *__):
        model[0].weight.grad.mul_(0.5)
        return clip_grad_norm_(model.parameters(), 0.3)

    return train(run, before, model=Recomputed(*network()))


def compile_the_clip(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    forward = torch.compile(forward, backend="eager", fullgraph=not run.is_ddp)

    @torch.compile(backend="eager")
    def finish():
        model[0].bias.grad.mul_(2)
        norm = clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        return norm

    norms = []
    for step in range(STEPS):
        model.zero_grad()
        for part in range(2):
            run.loss(forward, step, part).backward()
        norms.append(finish())
    return values(model), norms


@pytest.mark.parametrize(
    "script",
    [
        two_jobs_under_one_clip,
        two_jobs_that_share_a_layer,
        clip_with_a_layer_that_is_never_stepped,
        pytest.param(partial(clip_those_with_gradients, clip=clip_grad_norm_), id="unused, norm"),
        pytest.param(partial(clip_those_with_gradients, clip=clamp_gradients), id="unused, value"),
        pytest.param(partial(clip_those_with_gradients, clip=clip_grad_norm_, norm_type=3), id="3"),
        pytest.param(partial(clip_every_part_of_an_accumulation, uses_our_method=False), id="each"),
        pytest.param(partial(clip_every_part_of_an_accumulation, uses_our_method=True), id="ours"),
        never_clear_the_gradients,
        skip_a_step_by_its_norm,
        log_the_norm_on_one_rank,
        pytest.param(partial(recompute_each_layer, is_reentrant=False), id="recomputed"),
        pytest.param(partial(recompute_each_layer, is_reentrant=True), id="reentrant"),
        compile_the_clip,
    ],
)
def test_a_loop_around_a_clip_matches(script, ranks):
    ranks.assert_matches(script)


def clip_outside_the_job(run):
    model, other = network(), network()
    run.wrap(model, sgd(model.parameters()))
    run.loss(other, 0).backward()
    own = copy.deepcopy(gradients(other))
    norm = clip_grad_norm_(other.parameters(), 0.1)
    assert norm == torch.stack([each.norm() for each in own]).norm()
    assert_close(gradients(other), [each * 0.1 / norm for each in own])
    clamp_gradients(other.parameters(), 1e-3)
    assert max(each.max() for each in gradients(other)) == torch.tensor(1e-3)
    with warnings.catch_warnings(record=True, action="always") as heard:
        assert clip_grad_norm_((each for each in ()), 1.0) == 0
    assert "empty generator" in str(heard[0].message) if heard else torch.__version__ < "2.8"
    return norm


def test_tensors_that_no_job_trains_are_clipped_as_before(ranks):
    first, second = ranks.under_stepwell(clip_outside_the_job)
    assert first != second


def ask_for_an_error_on_overflow(run):
    model = network()
    run.wrap(model, sgd(model.parameters()))
    (run.loss(model, 0) * (math.inf if run.rank else 1)).backward()
    with pytest.raises(RuntimeError, match="non-finite, so it cannot be clipped"):
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


def test_an_overflow_on_one_rank_is_torchs_error_on_every_rank_if_that_is_asked_for(ranks):
    ranks.under_stepwell(ask_for_an_error_on_overflow)


def wrap_under_a_foreign_clip(run):
    model = network()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "clip_grad_norm_", lambda parameters, max_norm: None)
        run.wrap(model, sgd(model.parameters()))


def test_a_clip_that_cannot_be_reached_is_an_error_at_set_up(ranks):
    ranks.assert_refused(
        "clip_grad_norm_ cannot be made to act on the mean", wrap_under_a_foreign_clip
    )


def log_the_norm_after_the_step(run, loggers):
    def after(run, model, *_):
        return utils.get_total_norm(gradients(model)) if run.rank in loggers else None

    return train(run, None, after)


def test_a_norm_after_the_step_is_never_of_another_ranks_next_gradient(ranks):
    ranks.assert_refused("before the step, or on every rank", log_the_norm_after_the_step, [0])
    ranks.assert_matches(log_the_norm_after_the_step, [0, 1])


def clip_two_jobs_of_which_one_rank_uses_one(run):
    model = nn.ModuleDict({"trunk": network(), "head": nn.Linear(4, 4)})
    model.forward = lambda x, uses: model.head(model.trunk(x)) if uses else model.trunk(x)
    parts = sgd(model.trunk.parameters()), sgd(model.head.parameters())
    forward, *optimizers = run.wrap(model, *parts, find_unused_parameters=True)
    for step in range(STEPS):
        model.zero_grad(set_to_none=False)
        run.loss(partial(forward, uses=not (step and run.rank)), step).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
    return values(model)


def test_a_rank_with_no_new_gradient_for_a_job_is_not_asking_after_the_step(ranks):
    ranks.assert_matches(clip_two_jobs_of_which_one_rank_uses_one)


def wait_while_the_other_is_at_a_barrier(run, call):
    model = network(nn.BatchNorm1d(96))
    run.wrap(model, sgd(model.parameters()), timeout=3)
    run.loss(model, 0).backward()
    try:
        if run.rank == 0 and call == "a norm":
            utils.get_total_norm(gradients(model))
        elif run.rank == 0:
            run.loss(model, 1)
    finally:
        torch.distributed.barrier()


@pytest.mark.parametrize("call", ["a norm", "a training pass"])
def test_a_wait_that_ddp_does_not_have_names_its_call(call, ranks):
    waiter, _ = ranks.try_stepwell(wait_while_the_other_is_at_a_barrier, call)
    with pytest.raises(stepwell.Timeout, match=f"rank 1.*This rank was .*{call}"):
        raise waiter.error
