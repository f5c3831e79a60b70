"""torchft's trainer: a replica group of one process, which gets its state from a live replica."""

import os
from datetime import timedelta
from typing import Any

import torch
import torchft  # type: ignore[import-not-found]
from torch import Tensor, nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.optim import AdamW
from torchft.checkpointing.pg_transport import PGTransport  # type: ignore[import-not-found]

from bench.model import ADAMW
from bench.works.kills.task import Task

# A replica that is not the dead one's neighbour in gloo's ring may learn of the death only by this.
COLLECTIVE_TIMEOUT = timedelta(seconds=5)


def flatten_gradients(model: nn.Module) -> Tensor:
    """Makes each gradient a view of one tensor, and returns that."""
    weights = list(model.parameters())
    sizes = [weight.numel() for weight in weights]
    gradients = torch.zeros(sum(sizes))
    for weight, view in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = view.view_as(weight)
    return gradients


def train(task: Task) -> None:
    rank = int(os.environ["REPLICA"])
    model = task.model.build()
    adamw = AdamW(model.parameters(), fused=True, **ADAMW)

    def load_state(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        adamw.load_state_dict(state["optimizer"])

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout=COLLECTIVE_TIMEOUT)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load_state,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": adamw.state_dict()},
        min_replica_size=1,
        replica_id=f"replica{rank}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, COLLECTIVE_TIMEOUT, torch.device("cpu")),
        init_sync=False,
    )
    # The DistributedDataParallel of torchft 0.2 fails an assertion when gloo reports a dead peer,
    # which ends every survivor. So this script calls the manager's all-reduce itself.
    gradients = flatten_gradients(model)
    optimizer = torchft.Optimizer(manager, adamw)
    while manager.batches_committed() < task.samples:
        optimizer.zero_grad(set_to_none=False)
        before = manager.current_step()
        model(task.sample(before * task.trainers + rank)).mean().backward()
        manager.allreduce(gradients).wait()
        optimizer.step()
        if manager.current_step() > before and not manager.errored():
            task.record(rank, manager.current_step(), manager.batches_committed())


if __name__ == "__main__":
    train(Task.from_command_line())
