"""A process group, for references that are torch's own distributed training."""

import contextlib

import torch


@contextlib.contextmanager
def process_group(store, rank, world_size):
    """`store` is the path of a file that does not exist yet."""
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=world_size
    )
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
