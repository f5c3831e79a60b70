"""Settles which processes train together, and lets them share results over their process group."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate.state import AcceleratorState, PartialState

from stepwell._errors import Error, Invalid

Result = TypeVar("Result")

# The innermost launcher comes first, as in the library. SLURM_NTASKS is left out, because a batch
# script has it too, and runs only once.
_WORLD_SIZE_VARIABLES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def count_launched_ranks() -> int:
    """Return the number of ranks that the script, or else its launcher, has started."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    sizes = (os.environ.get(variable, "") for variable in _WORLD_SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def include_cpu_ranks(**group_keywords: Any) -> None:
    """Form the process group of ranks that have no GPU.

    accelerate forms it only if it is told `cpu=True`, and otherwise lets each rank train alone.
    """
    if torch.cuda.is_available() or count_launched_ranks() == 1:
        return
    if PartialState._shared_state.get("num_processes", 1) == 1:
        # Every state object shares one dict, so the objects that exist see the new group too.
        AcceleratorState._reset_state(reset_partial_state=True)
        PartialState(cpu=True, **group_keywords)


def check_no_rank_is_alone(num_processes: int) -> None:
    if num_processes == 1 and (launched := count_launched_ranks()) > 1:
        raise Invalid(
            f"{launched} ranks were started, but accelerate formed no process group, so each would "
            "train alone; start them with torchrun, `accelerate launch` or `stepwell local "
            "--trainers`, or give rank=0 and world_size=1 to a process that is to train by itself"
        )


def stay_out_of_groups(*, cpu: bool) -> None:
    """Make accelerate's state that of one process, since a group cannot outlive a lost rank.

    The process keeps its launcher's rank and GPU, so only rank 0 prints and saves.
    """
    if PartialState._shared_state.get("num_processes", 1) > 1:
        raise Invalid(
            "accelerate has already formed a process group, which cannot lose or gain a rank; with "
            "min_trainers, make the StepwellAccelerator before any Accelerator or PartialState"
        )
    if not PartialState._shared_state:
        state = _make_lone_state(cpu=cpu)
        state.process_index = int(os.environ.get("RANK") or 0)
        state.local_process_index = int(os.environ.get("LOCAL_RANK") or 0)


def train_alone(*, cpu: bool) -> None:
    """Keep accelerate from forming a group for a launched process that is to train by itself."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (PartialState._shared_state or has_group):
        _make_lone_state(cpu=cpu)


def _make_lone_state(*, cpu: bool) -> Any:
    """Make accelerate's state as if no launcher had started this process, but on its own GPU."""
    names = [name for name in ("LOCAL_RANK", *_WORLD_SIZE_VARIABLES) if name in os.environ]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        state = PartialState(cpu=cpu)
    finally:
        os.environ.update(hidden)
    if state.device.type == "cuda":
        local_rank = int(os.environ.get("LOCAL_RANK") or 0)
        state.device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(state.device)
    return state


def gather(value: Result) -> list[Result]:
    """Return every rank's `value`."""
    values = [value] * PartialState().num_processes
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def on_rank_zero(action: Callable[[], Result]) -> Result:
    """Run `action` on rank 0, and give every rank its result or its error."""
    outcome: Any = None
    if PartialState().is_main_process:
        try:
            outcome = action()
        except (Error, OSError) as error:
            outcome = error
    shared: Result | Exception = gather(outcome)[0]
    if isinstance(shared, Exception):
        raise shared
    return shared
