"""What StepwellStrategy does only on a GPU, against the `ddp` strategy there.

The ranks meet by gloo, which lets two of them share a GPU.
"""

import gc
import importlib.util

import pytest
import torch

import harness
from gpu import machines
from pytorch.hosted_ranks import on_ranks, start_host

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    machine = machines.hardware()
    if not (torch.cuda.is_available() and importlib.util.find_spec("lightning")):
        pytest.skip("this Python lacks Lightning, or a PyTorch that can use the GPU")
    env = {
        "STEPWELL_LIBRARY": str(harness.LIBRARY),
        "STEPWELL_DEVICE": "auto",
        **machines.NCCL_ON_LOOPBACK,
        **({"STEPWELL_NCCL_LIBRARY": "none"} if machine.gpus < 2 else {}),
    }
    with start_host(tmp_path_factory.mktemp("lightning"), "pytorch.lightning_kit", env) as run:
        yield run


def fit_on_gpus(kit, strategy, module, **flags):
    count = torch.cuda.device_count()
    strategy.parallel_devices = [torch.device("cuda", rank % count) for rank in range(2)]
    return kit.fit(strategy, module, accelerator="cuda", devices="auto", **flags)


def fit_both(kit, make_module, tolerance=None, **flags):
    actual, expected = (
        fit_on_gpus(kit, make(process_group_backend="gloo"), make_module(), **flags)
        for make in (kit.ours, kit.DDPStrategy)
    )
    kit.assert_same_weights(actual, expected, tolerance)
    return actual, expected


@on_ranks(2)
def test_sync_batchnorm_matches(kit):
    fit_both(kit, lambda: kit.Net(norm=True), sync_batchnorm=True, gradient_clip_val=0.1)


@on_ranks(2)
def test_mixed_precision_matches_through_an_overflow(kit):
    # The last bit of a float32 weight can tip its rounding to 16 bits, so the limits are theirs.
    fit_both(kit, kit.Net, 2**-7, precision="bf16-mixed", gradient_clip_val=0.1)
    actual, expected = fit_both(
        kit, kit.Overflowing, 2**-10, precision="16-mixed", gradient_clip_val=0.1
    )
    assert actual.precision_plugin.state_dict() == expected.precision_plugin.state_dict()


@on_ranks(2)
def test_teardown_frees_the_gpu(kit):
    def look(trainer):
        assert trainer.lightning_module.ballast.is_cuda
        assert len(kit.shards()) == (min(torch.cuda.device_count(), 2) if kit.rank() == 0 else 0)

    module = kit.Net()
    module.ballast = torch.nn.Parameter(torch.zeros(1 << 24))
    strategy = kit.ours(process_group_backend="gloo")
    trainer = fit_on_gpus(kit, strategy, module, callbacks=kit.during_fit(look))
    gc.collect()
    assert torch.cuda.memory_allocated() < module.ballast.nbytes
    assert not kit.shards()
    trainer.save_checkpoint("after.ckpt")
    assert torch.load("after.ckpt")["optimizer_states"][0]["state"]
