"""While a call waits for the shards, other threads run, and Ctrl-C ends it."""

import os
import signal
import sys
import threading

import pytest
import torch

import stepwell
from harness import wait_until
from pytorch.processes import pause


def join(model, **keywords):
    return stepwell.ShardedOptimizer(model, torch.optim.Adam(model.parameters()), **keywords)


def is_waiting(thread):
    frame = sys._current_frames()[thread.ident]
    return (
        frame.f_code.co_name == "_poll" and frame.f_locals["function"].__name__ == "stepwell_wait"
    )


def interrupt_the_wait():
    wait_until(lambda: is_waiting(threading.main_thread()))
    os.kill(os.getpid(), signal.SIGINT)


def call_frozen_shard(call, **keywords):
    model = torch.nn.Linear(2, 2)
    optimizer = join(model, **keywords)
    state = optimizer.state_dict()
    model(torch.ones(2)).sum().backward()
    calls = {
        "join": lambda: join(torch.nn.Linear(2, 2), job="another", **keywords),
        "load_state_dict": lambda: optimizer.load_state_dict(state),
        "pull_weights": lambda: stepwell.pull_weights(torch.nn.Linear(2, 2), **keywords),
    }
    pause()
    # Nothing can now take the GIL from this thread, so the other sees the wait only if it lets go.
    sys.setswitchinterval(3600)
    threading.Thread(target=interrupt_the_wait, daemon=True).start()
    (calls.get(call) or getattr(optimizer, call))()


@pytest.mark.parametrize(
    "call",
    ["join", "step", "sit_out", "state_dict", "load_state_dict", "save_checkpoint", "pull_weights"],
)
def test_a_wait_releases_the_gil_and_ends_at_ctrl_c(call, cluster, processes, tmp_path):
    started = cluster(flags=["--checkpoint-storage", str(tmp_path / "checkpoints")])
    trainer = processes.start(call_frozen_shard, call, address=started.address)
    trainer.wait_for_pause()
    shard = started.processes[0]
    shard.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, shard.pid, os.WSTOPPED)
    trainer.proceed()
    with pytest.raises(KeyboardInterrupt):
        trainer.result()
