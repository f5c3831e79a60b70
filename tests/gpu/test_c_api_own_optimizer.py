"""An optimizer that runs in GPU trainers, with some of its state on the GPU and some on the host.
Each trainer compares every step with an unbroken run."""

import pytest

from gpu import c_api, own_optimizer
from gpu.trainer_groups import sanitizer_environment
from harness import DEADLINE_SECONDS


@pytest.mark.parametrize(
    ("device", "transport"), [("cuda:0", "auto"), ("cpu", "auto"), ("cuda:0", "grpc")]
)
def test_the_state_is_restored_stepped_and_fetched(
    machine, shards, spawn, request, device, transport
):
    options = {"address": shards(device).address, "job": request.node.name}
    options |= {"transport": transport, "runtime": machine.runtime, "resume": c_api.RESUME_YES}
    for world_size, steps in [(2, {"back_to": 2, "until": 6}), (1, {"until": 7})]:
        ranks = [
            own_optimizer.start(
                spawn,
                machine.library,
                machine.nccl_environment(rank, world_size) | sanitizer_environment(machine.library),
                **(options | steps),
                rank=rank,
                world_size=world_size,
                device=machine.device(rank),
            )
            for rank in range(world_size)
        ]
        for rank in ranks:
            output, errors = rank.communicate(timeout=2 * DEADLINE_SECONDS)
            assert rank.returncode == 0, output + errors
