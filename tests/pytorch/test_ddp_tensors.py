"""Buffers, aliases and parameters of any type behave as under DDP, or are refused at set-up."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import stepwell
from pytorch.ddp import STEPS, adamw, network, sgd, train, values

# ---- Buffers


class Counting(nn.Module):
    """Counts its positive inputs, as a router counts tokens, and uses the counts as a bias."""

    def __init__(self, is_persistent=True, dtype=torch.float32):
        super().__init__()
        self.register_buffer("counts", torch.zeros(96, dtype=dtype), persistent=is_persistent)
        self.register_buffer("lean", torch.zeros(96), persistent=is_persistent)

    def forward(self, hidden):
        self.counts += (hidden > 0).sum(0).to(self.counts.dtype)
        return hidden + self.lean


def sum_the_counts_after_each_step(run, is_persistent, dtype):
    def after(_run, model, *_):
        own = model[1].counts.clone()
        torch.distributed.all_reduce(model[1].counts)
        model[1].lean -= 0.1 * (model[1].counts - model[1].counts.double().mean()).sign()
        model[1].counts.zero_()
        return own

    return train(run, None, after, model=network(Counting(is_persistent, dtype)))


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float64], ids=str)
@pytest.mark.parametrize("is_persistent", [True, False], ids=["persistent", "not persistent"])
def test_a_buffer_is_a_ranks_own_until_the_next_forward(is_persistent, dtype, transport, ranks):
    ranks.assert_matches(sum_the_counts_after_each_step, is_persistent, dtype, transport=transport)


class Remembering(nn.Module):
    """Adds what it remembers of earlier inputs to its own."""

    def __init__(self, first, update, is_persistent=True):
        super().__init__()
        self.register_buffer("memory", first, persistent=is_persistent)
        self.update = update

    def forward(self, hidden):
        self.memory = self.update(self.memory, hidden.detach())
        return hidden + (1.0 * self.memory).abs().mean().sin()


def reassign(memory, hidden):
    return 0.5 * memory + hidden[0].to(memory.dtype)


def grow(memory, hidden):
    return torch.cat([memory, hidden[:1]])


def fill(_, hidden):
    return hidden[0]


def flip(memory, hidden):
    return memory.logical_xor_(hidden[0] > 0)


def add_to_all(memory, hidden):
    return memory.add_(hidden[0, 0])


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(96),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(96, 96)),
    "observer": lambda: torch.ao.quantization.MovingAveragePerChannelMinMaxObserver(ch_axis=1),
    "counts": Counting,
    "counts that are not persistent": lambda: Counting(False),
    "reassigned": lambda: Remembering(torch.zeros(96), reassign),
    "complex": lambda: Remembering(torch.zeros(96, dtype=torch.complex64), reassign),
    "boolean": lambda: Remembering(torch.zeros(96, dtype=torch.bool), flip),
    "transposed": lambda: Remembering(torch.zeros(3, 5).T, add_to_all),
    "of several megabytes": lambda: Remembering(torch.zeros(400_000), add_to_all, False),
    "growing": lambda: Remembering(torch.zeros(0, 96), grow),
    "growing, not persistent": lambda: Remembering(torch.zeros(0, 96), grow, False),
    "None at first": lambda: Remembering(None, fill),
}


def train_with_a_layer(run, name, parts=1, accumulates=False):
    model = network(LAYERS[name](), Counting())
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    seen = []
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(parts):
            if accumulates and part < parts - 1:
                with run.no_sync():
                    run.loss(forward, step, part).backward()
            else:
                run.loss(forward, step, part).backward()
        optimizer.step()
        seen.append(values(model))
    return seen


@pytest.mark.parametrize(
    "passes", [(), (3, False), (3, True)], ids=["one pass", "three passes", "three with no_sync"]
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_rank_has_ddps_buffers_after_every_step(name, passes, ranks):
    ranks.assert_matches(train_with_a_layer, name, *passes)


def evaluate_between_steps(run):
    model = network(nn.BatchNorm1d(96))
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward.train(), step).backward()
        optimizer.step()
        with torch.no_grad():
            losses.append(run.loss(forward.eval(), step))
    return losses


def evaluate_on_one_rank(run):
    def after(run, model, _optimizer, step):
        with torch.no_grad():
            loss = None if run.rank else run.loss(model.eval(), step)
        model.train()
        return loss

    return train(run, None, after, model=network(nn.BatchNorm1d(96)))


def roll_out_before_training(run, is_persistent):
    model = network(Remembering(torch.zeros(96), reassign, is_persistent), nn.BatchNorm1d(96))
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    for step in range(STEPS):
        with torch.no_grad():
            for part in range(step % 3 if is_persistent else 2):
                run.loss(forward, step, 1 + part)
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
    return values(model)


def set_a_buffer_on_one_rank_after_evaluating(run):
    def after(run, model, _optimizer, step):
        with torch.no_grad():
            loss = run.loss(model.eval(), step)
        model.train()
        if run.rank == 0:
            model[1].lean.fill_(loss / 10)

    model = network(Counting())
    train(run, None, after, model=model)
    return [parameter.detach().clone() for parameter in model.parameters()]


def take_an_inputs_gradient_on_one_rank(run):
    def after(run, model, *_):
        if run.rank == 0:
            inputs = torch.ones(2, 16, requires_grad=True)
            torch.autograd.grad(model(inputs).sum(), inputs)
        torch.distributed.barrier()

    return train(run, None, after, model=network(nn.BatchNorm1d(96)).eval())


def train_in_eval_mode(run):
    return train(run, model=network(Remembering(torch.zeros(96), reassign, False)).eval())


def edit_a_buffer_on_each_rank(run):
    def after(run, model, *_):
        model[1].lean += run.rank + 1

    return train(run, None, after, model=network(Counting()))


def begin_with_other_buffers(run):
    model = network(Counting(False), Counting())
    for layer in model[1:3]:
        layer.lean += run.rank + 1
    run.wrap(model, sgd(model.parameters()))
    return values(model)


def compile_the_model(run, is_compiled_first):
    model = network(Counting(), Counting(False))
    if is_compiled_first:
        model = torch.compile(model, backend="eager")
    forward, optimizer = run.wrap(model, sgd(model.parameters()))
    if not is_compiled_first:
        forward = torch.compile(forward, backend="eager", fullgraph=not run.is_ddp)
    for step in range(STEPS):
        optimizer.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
    return values(model)


def recompute_a_layer(run):
    class Recomputed(nn.Sequential):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    return train(run, model=Recomputed(*network(nn.BatchNorm1d(96))))


def run_copies_on_one_rank(run):
    def after(run, model, _optimizer, step):
        copies = [] if run.rank else [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        return [run.loss(each, step) for each in copies]

    return train(run, None, after, model=network(nn.BatchNorm1d(96)))


def read_the_buffers(run):
    model = network(nn.BatchNorm1d(96), Counting())
    train(run, model=model)
    return run.read_job(model, network(nn.BatchNorm1d(96), Counting()))


@pytest.mark.parametrize(
    "script",
    [
        evaluate_between_steps,
        evaluate_on_one_rank,
        pytest.param(partial(roll_out_before_training, is_persistent=True), id="some rollouts"),
        pytest.param(partial(roll_out_before_training, is_persistent=False), id="rollouts always"),
        set_a_buffer_on_one_rank_after_evaluating,
        take_an_inputs_gradient_on_one_rank,
        train_in_eval_mode,
        edit_a_buffer_on_each_rank,
        begin_with_other_buffers,
        pytest.param(partial(compile_the_model, is_compiled_first=True), id="compiled first"),
        pytest.param(partial(compile_the_model, is_compiled_first=False), id="compiled last"),
        recompute_a_layer,
        run_copies_on_one_rank,
        read_the_buffers,
    ],
)
def test_a_loop_over_a_model_with_buffers_matches(script, ranks):
    ranks.assert_matches(script)


# ---- Parameters of other types


class Quantized(nn.Module):
    def __init__(self, dtype, seed):
        super().__init__()
        codes = torch.randint(0, 100, (96, 96), generator=torch.Generator().manual_seed(seed))
        self.codes = nn.Parameter(codes.to(dtype), requires_grad=False)
        self.adapter = nn.Linear(96, 96)

    def forward(self, hidden):
        codes = self.codes.real if self.codes.is_complex() else self.codes
        return hidden @ (codes.float() - 50) / 500 + self.adapter(hidden)


def train_over_frozen_codes(run, dtype):
    # Gloo cannot broadcast every type, so DDP's ranks begin alike.
    model = network(Quantized(dtype, 0 if run.is_ddp else run.rank))
    if run.is_ddp:
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.codes"])
    trained, _ = train(run, model=model)
    stored = run.read_job(model, network(Quantized(dtype, 7)))
    return [
        {name: each.to(torch.complex128) for name, each in d.items()} for d in (trained, stored)
    ]


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int64, torch.uint32),
        *(torch.float8_e4m3fn, torch.float64, torch.complex64, torch.complex128),
    ],
    ids=str,
)
def test_a_frozen_parameter_may_have_any_type(dtype, ranks):
    ranks.assert_matches(train_over_frozen_codes, dtype)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(49, 49, dtype=torch.complex64) / 7)

    def forward(self, hidden):
        return torch.fft.irfft(torch.fft.rfft(hidden) @ self.modes)


def train_complex_modes(run, make, norm_type):
    def before(_run, model, *_):
        return norm_type and nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type)

    def after(_run, model, optimizer, step):
        model[1].modes.data[step] *= 1j
        return copy.deepcopy(optimizer.state[model[1].modes])

    return train(run, before, after, model=network(Spectral()), make=make)


@pytest.mark.parametrize("norm_type", [0, 2, 1, "inf"])
@pytest.mark.parametrize("make", [sgd, adamw])
def test_a_complex_parameter_is_trained(make, norm_type, ranks):
    ranks.assert_matches(train_complex_modes, make, norm_type)


# ---- Aliases and slices


def tied(how):
    model = network(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96))
    first, second = model[1], model[3]
    second.weight = first.weight
    if how == "loaded with assign":
        model.load_state_dict(model.state_dict(), assign=True)
    elif how == "by data":
        second.weight = nn.Parameter(first.weight.data)
    elif how == "transposed":
        second.weight = nn.Parameter(first.weight.T)
    elif how == "a row":
        second.bias = nn.Parameter(first.weight[5])
    elif how == "frozen":
        second.weight = nn.Parameter(first.weight.data, requires_grad=False)
    elif how == "a buffer":
        del second.weight
        second.register_buffer("weight", first.weight.data.T)
    elif how == "halves":
        first.weight, second.weight = map(nn.Parameter, torch.randn(2, 96, 96) / 10)
    elif how == "columns":
        first.bias, second.bias = map(nn.Parameter, torch.randn(96, 2).T)
    return model


def train_tied(run, how):
    return train(run, model=tied(how), make=adamw)


@pytest.mark.parametrize("how", ["loaded with assign", "by data", "transposed", "a row"])
def test_two_trained_parameters_over_one_memory_are_refused(how, ranks):
    ranks.assert_refused(r"1\.weight and 3\.\w+ are two parameters over one", train_tied, how)


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("how", ["as one parameter", "frozen", "a buffer", "halves", "columns"])
def test_other_sharing_of_memory_matches(how, transport, ranks):
    ranks.assert_matches(train_tied, how, transport=transport)


def wrap_under_fsdp(run, uses_own_parameters):
    with warnings.catch_warnings(action="ignore"):
        model = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=uses_own_parameters
        )
    run.wrap(model, sgd(model.parameters()))


@pytest.mark.parametrize("uses_own_parameters", [False, True])
def test_fsdps_slices_are_refused(uses_own_parameters, ranks):
    ranks.assert_refused("this rank's slice", wrap_under_fsdp, uses_own_parameters)


def keep_a_layer_to_each_rank(run, ignore, is_in_our_optimizer=False):
    model = network(nn.BatchNorm1d(96))
    model[1].weight.data += run.rank
    if run.is_ddp or ignore is None:
        names = [f"1.{name}" for name in model[1].state_dict()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    shared = model if is_in_our_optimizer else nn.ModuleList([model[0], model[-1]])
    forward, optimizer = run.wrap(model, sgd(shared.parameters()), ignore=ignore)
    own = sgd(model[1].parameters())
    for step in range(STEPS):
        model.zero_grad()
        run.loss(forward, step).backward()
        optimizer.step()
        own.step()
    return values(model)


@pytest.mark.parametrize("ignore", [None, "1", ["1.weight", "1.bias", "*.running_*", "*.num_*"]])
def test_an_ignored_layer_stays_each_ranks_own(ignore, ranks):
    ranks.assert_matches(keep_a_layer_to_each_rank, ignore)
    ranks.assert_refused(r"1\.weight is ignored.*plain", keep_a_layer_to_each_rank, ignore, True)


def test_ignore_leaves_out_what_no_job_could_hold(wrap):
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    model.unloaded = nn.Linear(2, 2, device="meta").requires_grad_(False)
    with pytest.raises(stepwell.Unsupported, match=r"unloaded\.weight.*ignore="):
        wrap(model)
    for wrong, message in (("grpah", "'grpah', which matches no"), ([model.bias], "give names")):
        with pytest.raises(stepwell.Invalid, match=message):
            wrap(model, ignore=wrong)
    optimizer = wrap(model, ignore=["graph", "unloaded"])
    before = model.bias.detach().clone()
    model.bias.grad = torch.ones(2)
    optimizer.step()
    assert torch.equal(model.bias, before - 1)
    optimizer.load_state_dict(optimizer.state_dict())


# ---- Wrappers in names

WRAPPERS = {
    "bare": lambda model: model,
    "DDP": DistributedDataParallel,
    "DataParallel": nn.DataParallel,
    "compiled DDP": lambda model: torch.compile(DistributedDataParallel(model), backend="eager"),
}


def read_through_a_wrapper(run, trainers, readers):
    model, reader = network(), network()
    wrapped = WRAPPERS[trainers](model)
    optimizer = run.shard(wrapped, sgd(model.parameters()))
    run.loss(model, 0).backward()
    optimizer.step()
    run.read_job(wrapped, WRAPPERS[readers](reader))
    torch.testing.assert_close(values(reader), values(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("trainers", "readers"),
    [("DDP", "bare"), ("bare", "DDP"), ("compiled DDP", "DataParallel"), ("DataParallel", "bare")],
)
def test_a_wrapper_adds_nothing_to_the_names(trainers, readers, ranks):
    ranks.under_stepwell(read_through_a_wrapper, trainers, readers)
