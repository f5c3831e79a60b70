"""What StepwellTrainer does only on a GPU, against the stock Trainer there, in one process."""

import gc
import importlib.util
import os

import pytest
import torch

import harness
from gpu import machines
from huggingface.observers import assert_close
from pytorch.hosted_ranks import on_ranks, start_host

pytestmark = pytest.mark.gpu

ON_GPU = {"use_cpu": False}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    machines.hardware()
    if not (torch.cuda.is_available() and all(map(importlib.util.find_spec, ("peft", "trl")))):
        pytest.skip("this Python lacks peft and trl, or a PyTorch that can use the GPU")
    env = {
        "STEPWELL_LIBRARY": str(harness.LIBRARY),
        "STEPWELL_DEVICE": "auto",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    }
    with start_host(tmp_path_factory.mktemp("trainer"), "huggingface.trainer_kit", env) as run:
        yield run


@on_ranks(0)
def test_each_precision_matches(kit):
    assert kit.compare(**ON_GPU).model.device.type == "cuda"
    # After more steps, a difference in a weight's last bit would have changed how it rounds.
    for precision in ("bf16", "fp16"):
        trained = []
        for kind in (kit.Trainer, kit.StepwellTrainer):
            trainer = kit.make(kind, arguments={**ON_GPU, precision: True, "max_steps": 1})
            trainer.train()
            trained.append(kit.weights(trainer))
        assert_close(*trained)


@on_ranks(0)
def test_a_resume_puts_no_optimizer_state_on_the_gpu(kit):
    def measure_first_step(kind, checkpoint=None):
        def note(*_, **__):
            peaks.append(torch.cuda.max_memory_allocated())

        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        peaks, before = [], torch.cuda.memory_allocated()
        arguments = {**ON_GPU, "save_strategy": "steps", "save_steps": 2}
        trainer = kit.make(kind, lambda: kit.model(512), arguments)
        trainer.add_callback(kit.on("step_begin", note))
        trainer.train(checkpoint)
        return (peaks[0] - before) / sum(each.nbytes for each in trainer.model.parameters())

    fresh = measure_first_step(kit.StepwellTrainer)
    # Adam's state is twice the model's size.
    assert measure_first_step(kit.StepwellTrainer, "StepwellTrainer/checkpoint-2") < fresh + 1.5
    assert measure_first_step(kit.Trainer, "StepwellTrainer/checkpoint-2") > 2.9
