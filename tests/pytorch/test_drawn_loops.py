"""Whole training loops drawn from a seed give DDP's weights, or an error on every rank.

Only a loop that has one of the hazards may get the error.
"""

import contextlib
import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

import stepwell
from pytorch import test_ddp_clips as clips
from pytorch import test_ddp_edits as edits
from pytorch import test_ddp_gradients as gradients
from pytorch import test_ddp_state as state
from pytorch import test_ddp_tensors as tensors
from pytorch.ddp import adamw, assert_close, network, sgd, values


class Loop:
    """What the pieces act on."""

    def __init__(self, run, model, make):
        self.run, self.model = run, model
        self.inner = make([each for each in model.parameters() if each.is_floating_point()])
        self.log(model, type(self.inner).__name__)
        self.forward, self.optimizer = run.wrap(model, self.inner)
        self.saved = None
        self.seen = []

    def log(self, *words):
        """Leave a record of the loop, for when it fails."""
        if self.run.rank == 0:
            with (self.run.folder / "loop").open("a") as record:
                print(*words, file=record)


# ---- Models


class Aliased(nn.Linear):
    """Uses its weight a second time, under another name."""

    def __init__(self, make_alias):
        super().__init__(96, 96)
        self.alias = make_alias(self.weight)

    def forward(self, hidden):
        return super().forward(hidden).tanh() @ self.alias


def frozen_layer():
    return nn.Linear(96, 96).requires_grad_(False)


LAYERS = [
    partial(nn.BatchNorm1d, 96),
    partial(nn.LayerNorm, 96),
    frozen_layer,
    partial(tensors.Quantized, torch.uint8, 0),
    partial(Aliased, lambda weight: weight),
    partial(Aliased, lambda weight: nn.Parameter(weight.data.T, requires_grad=False)),
    *(tensors.LAYERS[name] for name in ("spectral norm", "observer", "reassigned", "transposed")),
    *(tensors.LAYERS[name] for name in ("growing, not persistent", "None at first")),
]

# ---- Between backward and the step


def clip(loop, chance):
    loop.log(name := chance.choice(sorted(clips.CLIPS)))
    loop.seen.append(clips.CLIPS[name](loop.model))


def edit_gradients(loop, chance):
    names = ["a factor", "a factor for all at once", "a mask", "a penalty", "a copy"]
    loop.log(name := chance.choice(names))
    gradients.SHARED_EDITS[name](loop.model)


def clip_the_mean_by_hand(loop, _):
    loop.run.reduce_gradients()
    gradients.scale_in_place(loop.model)


def read_gradients_on_one_rank(loop, chance):
    if chance.randrange(2) == loop.run.rank:
        loop.model[0].weight.grad.abs().mean()


# ---- At any time


def edit_weights(loop, chance):
    small = [edits.reset_a_row, edits.write_through_numpy, edits.swap_two_elements]
    chance.choice([*small, edits.assign_data])(loop.model)


def shrink_any_parameter(loop, chance):
    chance.choice(loop.optimizer.param_groups[0]["params"]).data.mul_(0.9)


def swap_weights_on_one_rank(loop, chance):
    if chance.randrange(2) == loop.run.rank:
        for parameter in loop.model.parameters():
            kept = parameter.data.clone()
            parameter.data.zero_()
            parameter.data.copy_(kept)


def change_the_state(loop, chance):
    change = chance.choice([state.clear_all, state.clear_one, state.assign_a_new_dict])
    change(chance.choice([loop.optimizer, loop.inner]), loop.model)


def scale_the_moments(loop, _):
    for entry in loop.optimizer.state.values():
        for value in entry.values():
            value.mul_(0.5 if value.ndim else 1)


def read_the_state(loop, chance):
    if chance.randrange(2) == loop.run.rank:
        loop.seen.append(copy.deepcopy(dict(loop.optimizer.state.get(loop.model[0].bias, {}))))


def change_the_rate(loop, chance):
    loop.optimizer.param_groups[0]["lr"] = chance.choice([0.02, 0.1])


# ---- Between steps


def save(loop, _):
    parameters = {name: each.data for name, each in loop.model.named_parameters()}
    loop.saved = copy.deepcopy((parameters, loop.optimizer.state_dict()))


def load(loop, chance):
    if loop.saved:
        parameters, saved_state = copy.deepcopy(loop.saved)
        loads = [
            partial(loop.model.load_state_dict, parameters, strict=False),
            partial(loop.optimizer.load_state_dict, saved_state),
        ]
        for each in chance.sample(loads, chance.randint(1, 2)):
            each()


def pass_through_dcp(loop, _):
    # With a parameter that has no state, torch cannot load what it has saved.
    entries = loop.optimizer.state_dict()["state"].values()
    if sum(map(bool, entries)) == len(loop.optimizer.param_groups[0]["params"]):
        loop.model.zero_grad()
        saved = copy.deepcopy(dcp_state.get_optimizer_state_dict(loop.model, loop.optimizer))
        dcp_state.set_optimizer_state_dict(loop.model, loop.optimizer, saved)


def save_a_checkpoint_on_one_rank(loop, chance):
    if chance.randrange(2) == loop.run.rank and not loop.run.is_ddp:
        try:
            loop.optimizer.save_checkpoint()
        except stepwell.Invalid as error:
            if "optimizer.state was changed" not in str(error):
                raise


def edit_buffers_by_rank(loop, _):
    for buffer in loop.model.buffers():
        if buffer.is_floating_point():
            buffer.mul_(1 + 0.1 * (loop.run.rank + 1))


ANY_TIME = [
    *(edit_weights, shrink_any_parameter, swap_weights_on_one_rank),
    *(change_the_state, scale_the_moments, read_the_state, change_the_rate),
]
BEFORE_STEP = [*[clip] * 6, *[edit_gradients] * 2, clip_the_mean_by_hand, *ANY_TIME]
BEFORE_STEP += [read_gradients_on_one_rank]
AFTER_STEP = [save, save, load, load, pass_through_dcp, edit_buffers_by_rank, *ANY_TIME]
AFTER_STEP += [save_a_checkpoint_on_one_rank]

# ---- Hazards, which are wrong or undefined unless the gradients are the mean or the ranks agree


def clip_by_hand(loop, chance):
    by_hand = [gradients.scale_in_place, gradients.scale_through_numpy, gradients.clip_each_unit]
    chance.choice([*by_hand, gradients.clip_one_outlier])(loop.model)


def edit_weights_on_one_rank(loop, chance):
    if chance.randrange(2) == loop.run.rank:
        edits.reset_a_row(loop.model)


def step_a_plain_optimizer(loop, _):
    sgd(loop.model[0].parameters()).step()


def clear_the_state_on_one_rank(loop, chance):
    if chance.randrange(2) == loop.run.rank:
        loop.optimizer.state.clear()


HAZARDS = [clip_by_hand, edit_weights_on_one_rank, step_a_plain_optimizer]
HAZARDS += [clear_the_state_on_one_rank]
TRAINED_ALIAS = partial(Aliased, lambda weight: nn.Parameter(weight.data))


def has_hazard(seed):
    return seed % 4 == 3


def run_loop(run, seed):
    chance = random.Random(seed)
    layers = chance.choices(LAYERS, k=chance.randrange(4))
    steps = chance.randint(3, 7)
    hazard = chance.choice([*HAZARDS * 2, TRAINED_ALIAS]) if has_hazard(seed) else None
    hazard_step = chance.randrange(steps)
    layers += [hazard] * (hazard is TRAINED_ALIAS)
    loop = Loop(run, network(*(make() for make in layers)), chance.choice([sgd, adamw]))

    def run_pieces(pieces):
        for piece in chance.sample(pieces, len(pieces)):
            loop.log(piece.__name__)
            piece(loop, random.Random(chance.random()))

    for step in range(steps):
        clearer, set_to_none = chance.choice([loop.model, loop.optimizer]), chance.random() < 0.7
        parts, syncs_each = chance.choice([1, 1, 2, 3]), chance.random() < 0.5
        loop.log(f"\n{step=} {set_to_none=} {parts=} {syncs_each=}")
        clearer.zero_grad(set_to_none)
        for part in range(1, parts + 1):
            with contextlib.nullcontext() if syncs_each or part == parts else run.no_sync():
                run.loss(loop.forward, step, part).backward()
        hazards = [hazard] * (step == hazard_step and hazard in HAZARDS)
        pieces = chance.choices(BEFORE_STEP, k=chance.randrange(4))
        # A reduce after an edit says that the edit was meant for each rank's own gradient.
        run_pieces([p for p in pieces if not (hazards and p is clip_the_mean_by_hand)] + hazards)
        if hazards or chance.random() < 0.9:
            loop.log("step")
            loop.optimizer.step()
        run_pieces(chance.choices(AFTER_STEP, k=chance.randrange(3)))
    # A load gives every rank the lowest rank's buffers at once, and DDP only now.
    run.loss(loop.forward, steps).backward()
    seen = [each for each in loop.seen if each is not None]
    entries = loop.optimizer.state_dict()["state"]
    return values(loop.model), {key: entry for key, entry in entries.items() if entry}, seen


BATCHES = [0, *(pytest.param(batch, marks=pytest.mark.long) for batch in range(1, 80))]


@pytest.mark.parametrize("batch", BATCHES)
def test_a_drawn_loop_matches_ddp_or_fails_on_every_rank(batch, ranks):
    for seed in range(20 * batch, 20 * (batch + 1)):
        print(f"seed {seed}, whose record is the file named loop in the newest script folders")
        outcomes = ranks.try_stepwell(run_loop, seed, transport=("auto", "grpc")[batch % 2])
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if errors and has_hazard(seed):
            assert len(errors) == 2
            assert set(map(type, errors)) <= {stepwell.Invalid, stepwell.Unsupported}
        elif errors:
            raise errors[0]
        else:
            assert_close([each.result for each in outcomes], ranks.under_ddp(run_loop, seed))
