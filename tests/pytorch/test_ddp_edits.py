"""Scripts that edit weights outside the optimizer give DDP's result, or an error on every rank."""

import contextlib
import copy
import ctypes
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.optim import swa_utils

import stepwell
from pytorch.ddp import STEPS, adamw, measure_traffic, network, sgd, train, values
from pytorch.recipes import seeded

# ---- Edits that every rank makes


def clamp(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.clamp_(-0.1, 0.1)


def reset_a_row(model):
    model[0].weight.data[77] = 0.5


def write_through_numpy(model):
    model[0].weight.detach().numpy()[5, 3] += 1


def write_to_the_address(model):
    ctypes.memset(model[0].weight.data_ptr() + 4100, 0, 4)


def swap_two_elements(model):
    flat = model[-1].weight.data.view(-1)
    flat[[0, 9]] = flat[[9, 0]]


def assign_data(model):
    model[0].weight.data = nn.functional.normalize(model[0].weight.data)


def assign_transposed_data(model):
    model[0].weight.data = (0.9 * model[0].weight.data).T.contiguous().T


def assign_one_vector(model):
    vector_to_parameters(0.9 * parameters_to_vector(model.parameters()), model.parameters())


def load_the_first_weights(model):
    model.load_state_dict(network().state_dict())


def prune_the_smallest(model):
    prune.l1_unstructured(model[0], "weight", amount=0.3)
    prune.remove(model[0], "weight")


EDITS = [
    clamp,
    reset_a_row,
    write_through_numpy,
    write_to_the_address,
    swap_two_elements,
    assign_data,
    assign_transposed_data,
    assign_one_vector,
    load_the_first_weights,
    prune_the_smallest,
]


def edit_at(run, edit, moment):
    def hook(_run, model, _optimizer, step):
        if moment == "before a clipped step":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if step != 2:
            edit(model)

    return train(run, *([None] * (moment == "after the step")), hook, make=adamw)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("moment", ["after the step", "before the step", "before a clipped step"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_every_rank_makes_needs_no_call(edit, moment, transport, ranks):
    ranks.assert_matches(edit_at, edit, moment, transport=transport)


def reset_one_row_of_a_large_table(run, uses_alias):
    """The table is edited seldom, so it leaves shared memory and comes back several times."""
    model = nn.Embedding(20_000, 32)
    alias = model.weight.detach() if uses_alias else None
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for step in range(24):
        optimizer.zero_grad()
        forward(torch.tensor([run.rank, 12_345])).sin().sum().backward()
        optimizer.step()
        if step in (1, 8, 9, 22):
            (model.weight.data if alias is None else alias)[12_345] = step
    return model.weight[[0, 1, 12_345]].detach()


@pytest.mark.parametrize("uses_alias", [False, True], ids=["data", "an older alias"])
def test_one_row_of_a_large_table_is_not_missed(uses_alias, ranks):
    ranks.assert_matches(reset_one_row_of_a_large_table, uses_alias)


def keep_a_mask_from_pruning(run):
    def before(_run, model, _optimizer, step):
        if step == 1:
            prune.l1_unstructured(model[0], "weight", amount=0.5)

    return train(run, before)


def look_ahead(run):
    slow = [parameter.detach().clone() for parameter in network().parameters()]

    def after(_run, model, _optimizer, step):
        for kept, parameter in zip(slow, model.parameters(), strict=True):
            if step % 2:
                parameter.data.copy_(kept.lerp_(parameter.data, 0.5))

    return train(run, None, after)


def minimise_sharpness(run, restores_by_copy):
    """SAM, as its authors run it under DDP: the first pass is each rank's own."""
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    parameters = list(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        with run.no_sync():
            run.loss(forward, step).backward()
        norm = torch.stack([each.grad.norm() for each in parameters]).norm()
        kept = [each.data.clone() for each in parameters]
        ascents = [0.05 * each.grad / norm for each in parameters]
        for parameter, ascent in zip(parameters, ascents, strict=True):
            parameter.data.add_(ascent)
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        for parameter, old, ascent in zip(parameters, kept, ascents, strict=True):
            parameter.data = old if restores_by_copy else parameter.data.sub_(ascent)
        optimizer.step()
    return values(model)


def evaluate_an_average_on_one_rank(run):
    model = network()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))

    def after(run, model, _optimizer, step):
        average.update_parameters(model)
        if run.rank == 0:
            return None
        kept = copy.deepcopy(model.state_dict())
        model.load_state_dict(average.module.state_dict())
        with torch.no_grad():
            loss = run.loss(model, step)
        model.load_state_dict(kept)
        return loss

    return train(run, None, after, model=model)


def keep_the_data_that_was_replaced(run):
    """The script runs for long enough that the parameter could move back to shared memory."""
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    anchor = model[0].weight.data
    model[0].weight.data = anchor * 0.5
    for step in range(12):
        optimizer.zero_grad()
        (run.loss(forward, step) + (model[0].weight - anchor).square().sum()).backward()
        optimizer.step()
    return values(model), anchor.clone()


def reset_the_state_too_and_push(run):
    def after(run, model, optimizer, step):
        if step == 1:
            clamp(model)
            optimizer.state.clear()
            if not run.is_ddp:
                optimizer.push_weights()

    return train(run, None, after)


def clamp_with_uneven_inputs(run):
    model = network()
    forward, optimizer = run.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1))
    joining = run.is_ddp and forward.join(divide_by_initial_world_size=False)
    with joining or contextlib.nullcontext():
        for step in range(2 + 2 * run.rank):
            optimizer.zero_grad()
            run.loss(forward, step).backward()
            optimizer.step()
            clamp(model)
    if not run.is_ddp:
        optimizer.sit_out()
    return values(model)


def thaw_what_was_edited(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model[-1].parameters()))
    for step in range(STEPS):
        model.zero_grad()
        if step == 1:
            model[0].weight.data.mul_(2)
        if step == 2:
            optimizer.add_param_group({"params": model[0].parameters()})
        run.loss(forward, step).backward()
        optimizer.step()
    return values(model)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(
    "script",
    [
        keep_a_mask_from_pruning,
        look_ahead,
        pytest.param(partial(minimise_sharpness, restores_by_copy=True), id="SAM, by copy"),
        pytest.param(partial(minimise_sharpness, restores_by_copy=False), id="SAM, by subtraction"),
        evaluate_an_average_on_one_rank,
        keep_the_data_that_was_replaced,
        reset_the_state_too_and_push,
        clamp_with_uneven_inputs,
        thaw_what_was_edited,
    ],
)
def test_a_recipe_that_edits_weights_matches(script, transport, ranks):
    ranks.assert_matches(script, transport=transport)


@pytest.mark.parametrize("edit", [reset_a_row, load_the_first_weights])
def test_edits_are_taken_when_the_forward_pass_overlaps_the_step(edit, ranks):
    ranks.assert_matches(edit_at, edit, "before the step", overlap_forward=True)


def traffic_of_each_edit(run):
    model, _, bytes_of_step = measure_traffic(run)
    edits = [lambda: None, lambda: model[1].weight.neg_().neg_(), model[2].bias.zero_]
    return [bytes_of_step(torch.no_grad()(edit)) for edit in edits]


def test_only_a_tensor_that_has_changed_is_sent(ranks):
    for plain, put_back, small in ranks.under_stepwell(traffic_of_each_edit, transport="grpc"):
        assert put_back == pytest.approx(plain, rel=0.01)
        assert small == pytest.approx(plain, rel=0.01)


# ---- Ranks that drift apart


def edit_by_rank(run, name, amounts, mends):
    def after(run, model, optimizer, step):
        if step == 1:
            model.get_parameter(name).data.view(-1)[-1] += amounts[0 if run.is_ddp else run.rank]
        if step == 1 and mends and not run.is_ddp:
            with pytest.raises(stepwell.Invalid, match="drifted apart"):
                optimizer.step()
            optimizer.push_weights()

    return train(run, None, after)


@pytest.mark.parametrize("amounts", [(1, 0), (0, 1), (1, 2), (1e-4, 0)], ids=str)
@pytest.mark.parametrize("name", ["0.weight", "2.bias"])
def test_ranks_that_differ_get_an_error_that_names_the_tensor_and_the_remedy(name, amounts, ranks):
    ranks.assert_refused(rf"of {name}, .*push_weights", edit_by_rank, name, amounts, False)
    ranks.assert_matches(edit_by_rank, name, amounts, True)


def perturb_in_bfloat16(run, is_undone):
    model = network().bfloat16()
    _, optimizer = run.wrap(model, sgd(model.parameters()))
    for step in range(STEPS):
        noise = 0.001 * torch.randn(96, 16, generator=seeded(run.rank, step)).sign().bfloat16()
        model[0].weight.data += noise
        optimizer.zero_grad()
        run.loss(lambda inputs: model(inputs.bfloat16()), step).backward()
        if is_undone:
            model[0].weight.data -= noise
        optimizer.step()
    return values(model)


def test_an_ordinary_update_of_a_16_bit_model_is_not_taken_for_rounding(ranks):
    ranks.assert_refused("drifted apart", perturb_in_bfloat16, False)
    torch.testing.assert_close(*ranks.under_stepwell(perturb_in_bfloat16, True), rtol=0, atol=0)


def train_with_a_plain_optimizer_too(run, order, reduces=False, wraps_both=False):
    model = network()
    matrices = sgd([each for each in model.parameters() if each.ndim == 2])
    forward, rest = run.wrap(model, adamw([each for each in model.parameters() if each.ndim < 2]))
    if wraps_both and not run.is_ddp:
        matrices = run.shard(model, matrices)
    for step in range(STEPS):
        model.zero_grad()
        run.loss(forward, step).backward()
        if reduces:
            run.reduce_gradients()
        for optimizer in (matrices, rest)[::order]:
            optimizer.step()
    return values(model)


@pytest.mark.parametrize("order", [1, -1], ids=["plain first", "plain last"])
def test_a_plain_optimizer_beside_ours_is_an_error_with_two_remedies(order, ranks):
    message = r"0\.weight, which gets gradients.*wrap its optimizer too.*reduce_gradients"
    ranks.assert_refused(message, train_with_a_plain_optimizer_too, order)
    ranks.assert_matches(train_with_a_plain_optimizer_too, order, True)
    ranks.assert_matches(train_with_a_plain_optimizer_too, order, False, True)


def descend_by_hand_on_a_layer(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model[-1].parameters()))
    for step in range(STEPS):
        model.zero_grad()
        run.loss(forward, step).backward()
        model[0].bias.data -= 0.1 * model[0].bias.grad
        optimizer.step()


def switch_to_a_plain_optimizer(run):
    model = network()
    forward, ours = run.wrap(model, adamw(model.parameters()))
    for step, optimizer in enumerate([ours, sgd(model.parameters())]):
        model.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()


@pytest.mark.parametrize("script", [descend_by_hand_on_a_layer, switch_to_a_plain_optimizer])
def test_steps_on_a_ranks_own_gradient_are_an_error(script, ranks):
    ranks.assert_refused("drifted apart", script)


def adapt_a_copy(run):
    """An inner loop, as in meta-learning, that steps the model itself and then puts it back."""

    def after(run, model, *_):
        kept, inner = copy.deepcopy(model.state_dict()), sgd(model.parameters())
        with run.no_sync():
            run.loss(model, 7).backward()
            inner.step()
        model.load_state_dict(kept)

    return train(run, None, after)


def test_a_rank_may_step_by_itself_within_no_sync(ranks):
    ranks.assert_matches(adapt_a_copy)


# ---- What the job holds


class SelfDistilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = network()
        self.teacher = network().requires_grad_(False)
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs):
        return self.student(inputs) - 0.5 * self.teacher(inputs)

    def update_teacher(self):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)
        self.updates += 1


def distil(run, steps, **keywords):
    model = SelfDistilling()
    forward, optimizer = run.wrap(model, sgd(model.student.parameters()), **keywords)
    for step in steps:
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
        model.update_teacher()
        model.student[0].weight.data.clamp_(-0.2, 0.2)
    return model, optimizer


def read_after_closing(run):
    model, optimizer = distil(run, range(STEPS))
    if not run.is_ddp:
        optimizer.close()
    return run.read_job(model, SelfDistilling())


def read_after_the_next_step(run):
    model, optimizer = distil(run, range(STEPS))
    optimizer.step()
    return run.read_job(model, SelfDistilling())


def resume_in_a_new_model(run):
    if run.is_ddp:
        return values(distil(run, range(2 * STEPS))[0])
    distil(run, range(STEPS))[1].close()
    torch.distributed.barrier()
    return values(distil(run, range(STEPS, 2 * STEPS), job=run.job, resume=True)[0])


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(
    "script", [read_after_closing, read_after_the_next_step, resume_in_a_new_model]
)
def test_a_frozen_average_is_current_in_the_job(script, transport, ranks):
    ranks.assert_matches(script, transport=transport)


def keep_a_frozen_tensor_of_each_ranks_own(run):
    def before(run, model, *_):
        model[0].bias.add_(run.rank + 1)

    model = network()
    model[0].requires_grad_(False)
    return train(run, before, model=model), run.read_job(model, network())


def test_a_frozen_tensor_may_differ_and_the_job_follows_the_lowest_rank(ranks):
    ranks.assert_matches(keep_a_frozen_tensor_of_each_ranks_own)


def edit_on_both_sides_of_a_save(run):
    model = network()
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    run.loss(forward, 0).backward()
    optimizer.step()
    reset_a_row(model)
    if run.rank == 0 and not run.is_ddp:
        optimizer.save_checkpoint()
    swap_two_elements(model)
    if not run.is_ddp:
        optimizer.close()
    return run.read_job(model, network())


def test_the_last_edit_reaches_the_job_though_one_rank_saved_the_one_before(ranks):
    ranks.assert_matches(edit_on_both_sides_of_a_save)


def save_other_weights_and_stop(run, saves, fails):
    model = network()
    _, optimizer = run.wrap(model, sgd(model.parameters()), min_trainers=1)
    for step in range(2 + 2 * run.rank):
        optimizer.zero_grad()
        run.loss(model, step).backward()
        optimizer.step()
    if run.rank == 0 and saves:
        kept = copy.deepcopy(model.state_dict())
        load_the_first_weights(model)
        optimizer.save_checkpoint()
        model.load_state_dict(kept)
    if run.rank == 0 and fails:
        with contextlib.suppress(OSError), contextlib.closing(optimizer):
            raise OSError("the data is gone")
    else:
        optimizer.sit_out()
    return values(model)


@pytest.mark.parametrize("fails", [False, True], ids=["sits out", "fails"])
def test_the_others_do_not_go_on_from_weights_that_were_swapped_in_for_a_save(fails, ranks):
    runs = (ranks.under_stepwell(save_other_weights_and_stop, s, fails) for s in (True, False))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
