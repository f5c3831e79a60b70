"""Small LightningModules, and fits of them by Stepwell and by the reference, the `ddp` strategy."""

import copy
import os
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed.nn.functional
from lightning.pytorch import Callback, LightningModule, callbacks, plugins
from lightning.pytorch.plugins.environments import MPIEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytorch.muon import ExactMuon, muon_and_adamw
from stepwell.lightning import StepwellStrategy

__all__ = ["Callback", "DDPStrategy", "callbacks", "plugins"]

SAMPLES, BATCH = 24, 8
warnings.filterwarnings("ignore", module="lightning")
warnings.filterwarnings("error", message=r".*optimizer\.step\(\)")
# Where mpi4py is installed, each Trainer would start MPI to look for a launcher. MPI ends the
# process if it cannot start its daemon.
MPIEnvironment.detect = staticmethod(lambda: False)


def rank():
    return torch.distributed.get_rank()


def ours(**keywords):
    return StepwellStrategy(**{"timeout": 60, **keywords})


def batches(world_size):
    """Return batches for Lightning to divide, so a step's samples do not depend on the ranks."""
    generator = torch.Generator().manual_seed(1)
    inputs, targets = (torch.randn(SAMPLES, size, generator=generator) for size in (6, 2))
    return DataLoader(TensorDataset(inputs, targets), batch_size=BATCH // world_size)


class Net(LightningModule):
    """Each rank makes other weights, so a fit must start from rank 0's."""

    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
        self.body = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16) if norm else nn.Tanh())
        self.head = nn.Linear(16, 2)
        self.register_buffer("offset", torch.randn(6), persistent=False)
        self.notes = []

    def loss(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.head(self.body(inputs + self.offset)).float(), targets)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("checked", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.loss(batch)

    def make_optimizer(self, parameters):
        # With its usual epsilon, Adam would hide a wrong scale, and magnify rounding.
        return torch.optim.AdamW(parameters, lr=0.05, eps=0.1)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Overflowing(Net):
    """One rank overflows in the second step. It notes the gradients that a hook sees."""

    def training_step(self, batch):
        return self.loss(batch) * (1e30 if (self.global_step, self.global_rank) == (1, 1) else 1)

    def on_before_optimizer_step(self, optimizer):
        self.notes.append(self.all_gather(self.head.bias.grad).mean(0).cpu())


class TwoOptimizers(Net):
    """The head steps with every batch, and the body with every second one."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers()[: 2 - index % 2]:
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip(optimizer)
                optimizer.step()
        self.lr_schedulers().step()

    def clip(self, optimizer):
        self.clip_gradients(optimizer, 0.1)

    def configure_optimizers(self):
        first = self.make_optimizer(self.head.parameters())
        second = torch.optim.SGD(self.body.parameters(), lr=0.1, momentum=0.9)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.9)]


class MuonAndAdamW(Net):
    """Both optimizers step with every batch, under one clip. DDP gets the reference's Muon."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        is_ours = isinstance(self.trainer.strategy, StepwellStrategy)
        return muon_and_adamw(self, torch.optim.Muon if is_ours else ExactMuon)


def make_trainer(strategy, **flags):
    defaults = {
        "accelerator": "cpu",
        "devices": flags.get("devices") or torch.distributed.get_world_size(),
        "max_epochs": 2,
        "limit_val_batches": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return lightning.Trainer(strategy=strategy, **{**defaults, **flags})


def fit(strategy, module=None, ckpt_path=None, **flags):
    trainer = make_trainer(strategy, **flags)
    data = batches(trainer.world_size)
    trainer.fit(module or Net(), data, data, ckpt_path=ckpt_path)
    return trainer


def fit_both(make_module=Net, *, tolerance=None, strategy=None, **flags):
    """Fit by each strategy, see that the weights agree, and return our trainer and DDP's."""
    actual = fit(strategy or ours(), make_module(), **copy.deepcopy(flags))
    expected = fit(DDPStrategy(find_unused_parameters=True), make_module(), **flags)
    assert_same_weights(actual, expected, tolerance)
    return actual, expected


def assert_same_weights(actual, expected, tolerance=None):
    """DDP leaves each rank with running statistics of its own, so those are rank 0's."""
    wanted = expected.strategy.broadcast(expected.lightning_module.state_dict())
    limits = {"atol": tolerance, "rtol": 0} if tolerance else {}
    torch.testing.assert_close(actual.lightning_module.state_dict(), wanted, **limits)


def scaled_precision(device="cpu"):
    """On a CPU, Lightning would put bfloat16 in the place of precision="16-mixed"."""
    scaler = torch.amp.GradScaler(device, init_scale=256.0, growth_interval=3)
    return plugins.MixedPrecision("16-mixed", device, scaler)


def shards():
    """Return the ids of this process's children that have not been reaped."""
    lists = (task.read_text() for task in Path("/proc/self/task").glob("*/children"))
    return " ".join(lists).split()


def during_fit(action):
    """A callback that calls `action(trainer)` after the second step."""

    def after_batch(trainer, *_):
        if trainer.global_step == 2:
            action(trainer)

    return callbacks.LambdaCallback(on_train_batch_end=after_batch)


class SharedStatistics(nn.BatchNorm1d):
    """SyncBatchNorm's sums across ranks, forward and backward, for the CPU that it refuses."""

    def forward(self, inputs):
        everyone = torch.cat(torch.distributed.nn.functional.all_gather(inputs))
        return super().forward(everyone).chunk(torch.distributed.get_world_size())[rank()]


class ShareStatistics(plugins.LayerSync):
    def apply(self, model):
        model.body[1] = SharedStatistics(16)
        return model

    def revert(self, model):
        return model
