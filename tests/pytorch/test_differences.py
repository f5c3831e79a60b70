"""Weights travel as differences, in fewer bytes, and give the bits that whole weights do."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn

import stepwell
from harness import DEADLINE_SECONDS, REFUSED_DIFFERENCES, SENT_BY_GRPC, WITH_DIFFERENCES
from pytorch.custom_optimizers import Lion
from pytorch.recipes import (
    AWKWARD_SHAPES,
    Recipe,
    assert_all_match,
    assert_same_bits,
    joined,
    random_gradients,
    rule,
    tensors,
    train,
)

SMALL_STEPS = Recipe(optimizer=rule(torch.optim.AdamW, lr=1e-3), steps=4)
CLIPPED = SMALL_STEPS._replace(clips=((1.0, 2.0),))
READ_BYTES = "stepwell_read_bytes_total"


def wire(dtype):
    return {"gradient_dtype": dtype, "weight_dtype": dtype}


def with_buffers():
    """Each bucket has parameters of two types, and buffers that end at odd bytes."""
    model = nn.Sequential(*(nn.Module() for _ in range(6)))
    for block in model:
        block.wide = nn.Parameter(torch.randn(20_001))
        block.narrow = nn.Parameter(torch.randn(3001).bfloat16())
        block.register_buffer("count", torch.zeros((), dtype=torch.int64))
        block.register_buffer("mask", torch.zeros(3, dtype=torch.bool))
    return model


def changing_buffers(model, rank, step):
    random_gradients(model, rank, step)
    for block in model:
        block.count += 1 + rank
        block.mask[(rank + step) % 3] ^= True


def sometimes_unused(model, rank, step):
    random_gradients(model, rank, step)
    model[step].grad = None


def editing(model, optimizer):
    return lambda step: step == 1 and model[-2].data.clamp_(-1, 1)


IN_BFLOAT16 = partial(tensors, *AWKWARD_SHAPES, dtype=torch.bfloat16)
# Each training has the most that its weights may take, as a share of their whole size.
TRAININGS = {
    "float32": (CLIPPED, {}, 0.6),
    "bfloat16 wire": (CLIPPED, wire(torch.bfloat16), 0.3),
    "float16 wire": (CLIPPED, wire(torch.float16), 0.3),
    "bfloat16 model": (CLIPPED._replace(model=IN_BFLOAT16), {}, 0.3),
    "a wire that the model rounds": (CLIPPED._replace(model=IN_BFLOAT16), wire(torch.float32), 1),
    "buffers": (CLIPPED._replace(model=with_buffers, backward=changing_buffers), {}, 1),
    "unused tensors": (CLIPPED._replace(backward=sometimes_unused), {}, 0.6),
    "an edit": (CLIPPED._replace(schedule=editing), {}, 0.7),
    "whole tensors": (CLIPPED._replace(optimizer=rule(torch.optim.Adafactor, lr=1e-3)), {}, 0.6),
    # The mean gradient comes back whole, and the weights then take next to nothing.
    "the trainers' own optimizer": (CLIPPED._replace(optimizer=rule(Lion)), {}, 0.51),
    "overlapped forward": (CLIPPED, {"overlap_forward": True}, 0.6),
}


@pytest.fixture(scope="module")
def differing(lasting_cluster):
    return lasting_cluster(2, flags=WITH_DIFFERENCES)


@pytest.fixture(scope="module")
def whole(lasting_cluster):
    return lasting_cluster(2, flags=[*WITH_DIFFERENCES, "--differences=off"])


@contextlib.contextmanager
def counting(cluster, sample):
    """Yield a function that says how much a count has grown."""
    before = cluster.count(sample)
    yield lambda: cluster.count(sample) - before


def train_each(job, **keywords):
    return {
        name: train(recipe, job=f"{job}-{name}", **options, **keywords)
        for name, (recipe, options, _) in TRAININGS.items()
    }


def test_two_ranks_get_the_bits_of_whole_weights_and_refuse_nothing(
    differing, whole, job, processes
):
    def run(cluster):
        common = {"job": job, "address": cluster.address, "world_size": 2, "transport": "grpc"}
        ranks = [processes.start(train_each, rank=rank, **common) for rank in (0, 1)]
        return [rank.result() for rank in ranks]

    assert_same_bits(run(differing), run(whole))
    assert differing.count(REFUSED_DIFFERENCES) == 0


def bytes_of_steps(cluster, recipe, **keywords):
    with (
        joined(recipe, address=cluster.address, transport="grpc", **keywords) as (model, optimizer),
        counting(cluster, SENT_BY_GRPC) as sent,
    ):
        for step in range(recipe.steps):
            recipe.backward(model, 0, step)
            optimizer.step()
        model.state_dict()
        return sent()


@pytest.mark.parametrize("name", TRAININGS)
def test_differences_take_fewer_bytes(name, differing, whole, job):
    recipe, options, most = TRAININGS[name]
    ours, theirs = (bytes_of_steps(each, recipe, job=job, **options) for each in (differing, whole))
    assert ours < most * theirs


def test_early_weights_can_be_differences_too(cluster, job, processes):
    started = cluster(flags=[*WITH_DIFFERENCES, "--early=both"])
    common = {"job": job, "address": started.address, "world_size": 2, "transport": "grpc"}
    ranks = [processes.start(train, SMALL_STEPS, rank=rank, **common) for rank in (0, 1)]
    assert_all_match([rank.result() for rank in ranks], SMALL_STEPS)
    model_bytes = sum(each.nbytes for each in SMALL_STEPS.make_model())
    # The first weights go whole.
    assert started.count(SENT_BY_GRPC) < 2 * (1 + 0.6 * SMALL_STEPS.steps) * model_bytes
    assert started.count(REFUSED_DIFFERENCES) == 0


def test_loopback_gets_whole_weights_by_default(cluster, whole, job):
    default = cluster(2, flags=[*WITH_DIFFERENCES, "--differences=auto"])
    assert bytes_of_steps(default, CLIPPED, job=job) == bytes_of_steps(whole, CLIPPED, job=job)


def test_the_rounds_of_local_sgd_come_as_differences(differing, whole, job):
    def run(cluster):
        model = SMALL_STEPS.make_model()
        keywords = {"address": cluster.address, "job": job, "transport": "grpc"}
        optimizer = stepwell.LocalSGD(model, SMALL_STEPS.optimizer(model), every=2, **keywords)
        with contextlib.closing(optimizer), counting(cluster, SENT_BY_GRPC) as sent:
            for step in range(6):
                random_gradients(model, 0, step)
                optimizer.step()
            return dict(model.state_dict()), sent()

    (ours, our_bytes), (theirs, their_bytes) = run(differing), run(whole)
    assert_same_bits(ours, theirs)
    assert our_bytes < 0.6 * their_bytes


# ---- Readers


@pytest.fixture
def following(differing, job):
    """Yield two functions: one makes steps, and one reads into a model and checks it. The second
    returns the read's bytes as a share of the model's."""
    with joined(SMALL_STEPS, address=differing.address, job=job) as (model, optimizer):

        def make_steps(count=1):
            for _ in range(count):
                random_gradients(model, 0, optimizer.step_count)
                optimizer.step()

        def read(reader):
            with counting(differing, READ_BYTES) as read_bytes:
                stepwell.pull_weights(reader, differing.address, job, timeout=DEADLINE_SECONDS)
                share = read_bytes() / sum(each.nbytes for each in reader)
            for ours, theirs in zip(reader, model, strict=True):
                assert torch.equal(ours, theirs.to(ours.dtype))
            return share

        yield make_steps, read


def mixed_types():
    reader = IN_BFLOAT16()
    reader[1].data = reader[1].data.float()
    return reader


@pytest.mark.parametrize(
    ("make_reader", "most"), [(SMALL_STEPS.model, 0.6), (IN_BFLOAT16, 0.2), (mixed_types, 0.2)]
)
def test_readers_that_follow_a_job_get_differences(make_reader, most, following):
    make_steps, read = following
    readers = make_reader(), make_reader()
    assert [read(each) for each in readers] == [1, 1]
    for count in (1, 1, 3, 1, 1):
        make_steps(count)
        assert max(map(read, readers)) < most
    assert read(readers[0]) < 0.01


def test_a_reader_gets_whole_what_it_has_edited(following):
    make_steps, read = following
    reader = IN_BFLOAT16()
    read(reader)
    make_steps()
    reader[-2].data[0, 0] += 1
    assert 0.2 < read(reader) < 0.7


def test_a_reader_that_has_fallen_behind_the_cache_gets_whole_weights(following):
    make_steps, read = following
    behind, current = SMALL_STEPS.model(), SMALL_STEPS.model()
    read(behind)
    for _ in range(3):
        make_steps()
        read(current)
    assert read(behind) == 1
