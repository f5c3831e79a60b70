"""Keeps an elastic Trainer out of accelerate's process group, which cannot lose or gain a rank.

TrainingArguments forms that group before any Trainer exists to say that the run is elastic. Ranks
that start together can form it, and leave it again. A rank that starts alone has nobody to form it
with, and its launcher says so by leaving MASTER_ADDR unset. accelerate would fail there, so that is
the only case in which this module changes what the stock classes do.
"""

import contextlib
import functools
import os
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from transformers import TrainingArguments

from stepwell._trainer import logger
from stepwell.accelerate._processes import stay_out_of_groups

# Rank 0 serves a group's store, which a slower rank may still need to finish joining the group.
_stores: list[object] = []


def _has_no_group_to_join() -> bool:
    is_launched = "LOCAL_RANK" in os.environ or "WORLD_SIZE" in os.environ
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_launched and not has_group and not os.environ.get("MASTER_ADDR")


def allow_starting_alone() -> None:
    """Make a rank that has no MASTER_ADDR a single process, on the GPU of its LOCAL_RANK."""
    make_state = PartialState.__init__
    devices = TrainingArguments._setup_devices
    set_up_devices = devices.func

    @functools.wraps(make_state)
    def make_single_state(state: Any, cpu: bool = False, **keywords: Any) -> None:
        if not PartialState._shared_state and _has_no_group_to_join():
            stay_out_of_groups(cpu=cpu)
        make_state(state, cpu, **keywords)

    @functools.wraps(set_up_devices)
    def set_up_own_device(args: Any) -> torch.device:
        device: torch.device = set_up_devices(args)
        # TrainingArguments spreads a single process over all of the machine's GPUs.
        if device.type == "cuda" and _has_no_group_to_join():
            args._n_gpu, device = 1, args.distributed_state.device
            torch.cuda.set_device(device)
        return device

    PartialState.__init__ = make_single_state
    devices.func = set_up_own_device


def leave_process_group(*, cpu: bool) -> None:
    """End this rank's part in the process group, if there is one."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        os.environ["RANK"] = str(torch.distributed.get_rank())
        os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            logger.warning(
                "the ranks have formed a process group, and one that is restarted alone would wait "
                "for it in vain; start the ranks of an elastic run with MASTER_ADDR unset"
            )
        # A slower rank fails if this one closes their gloo connection while that is being made.
        # The call itself fails if a rank is gone, which an elastic run can bear.
        if "cpu:gloo" in torch.distributed.get_backend_config():
            with contextlib.suppress(RuntimeError):
                torch.distributed.all_reduce(torch.zeros(1, device="cpu"))
        _stores.append(torch.distributed.group.WORLD.get_group_store())  # type: ignore[union-attr]
        torch.distributed.destroy_process_group()
    # Any TrainingArguments that is made later would otherwise form the group again.
    os.environ.pop("MASTER_ADDR", None)
    AcceleratorState._reset_state(reset_partial_state=True)
    stay_out_of_groups(cpu=cpu)


def set_process_index(index: int) -> None:
    """Set the index by which transformers and accelerate decide who logs and saves: 0 does."""
    for shared in (PartialState._shared_state, AcceleratorState._shared_state):
        shared.update(process_index=index, local_process_index=index)
