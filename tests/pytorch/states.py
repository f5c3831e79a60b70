"""What the tests of moving state share: a small model, its steps, and saving to bytes."""

import io

import torch

from pytorch.recipes import assert_matches, assert_same_bits, random_gradients, tensors

# A scalar, an empty tensor, two of one shape, and one that spans shards.
SHAPES = ((), (0, 8), (33, 31), (33, 31), (7,), (9_001,))


def make_model(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return tensors(*SHAPES, dtype=dtype)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.02, "weight_decay": 0.1, **options})


def run(model, optimizer, steps, rank=0, scheduler=None):
    for step in steps:
        random_gradients(model, rank, step)
        optimizer.step()
        if scheduler:
            scheduler.step()


def to_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


def saved(value, **options):
    """`value` as it would come back from a file."""
    return from_bytes(to_bytes(value), **options)


def assert_same_state(actual, expected, compare=assert_same_bits):
    assert actual["param_groups"] == expected["param_groups"]
    compare({**actual, "param_groups": None}, {**expected, "param_groups": None})


def assert_state_matches(actual, expected):
    assert_same_state(actual, expected, assert_matches)
