"""Real architectures follow the loss curve of DistributedDataParallel, with two trainers."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepwell
from pytorch.peers import process_group
from pytorch.recipes import seeded

STEPS = 20


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.path = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(*convolution(inputs, outputs, 1, stride) * (stride > 1))

    def forward(self, images):
        return (self.path(images) + self.shortcut(images)).relu()


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet():
    blocks = Block(8, 8, 1), Block(8, 16, 2), Block(16, 32, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3)
    model = nn.Sequential(*convolution(3, 8, 3), nn.ReLU(), *blocks, *head)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-3)


def brightest_colour_loss(model, rank, step):
    generator = seeded(rank, step)
    labels = torch.randint(3, (16,), generator=generator)
    images = torch.randn(16, 3, 8, 8, generator=generator) + torch.eye(3)[labels, :, None, None]
    return nn.functional.cross_entropy(model(images), labels)


def distilgpt2():
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").train()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)


def language_model_loss(model, rank, step):
    tokens = torch.randint(5000, (1, 8), generator=seeded(rank, step % 4))
    return model(tokens, labels=tokens).loss


def follow_the_curve(model, optimizer, clip, loss_of, rank):
    losses = []
    for step in range(STEPS):
        torch.manual_seed(1000 * step + rank)  # for dropout
        optimizer.zero_grad()
        losses.append(loss_of(model, rank, step))
        losses[-1].backward()
        clip(1.0)
        optimizer.step()
    return torch.stack(losses).detach()


def clip_exactly(model, max_norm):
    """Clip with the norm in float64, since over 38M elements torch's float32 norm drifts."""
    norms = [torch.linalg.vector_norm(p.grad, dtype=torch.float64) for p in model.parameters()]
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, torch.stack(norms).norm().float())


def train_both_ways(make, loss_of, store, rank, world_size, **keywords):
    """Return the losses and the buffers under Stepwell, then under DDP."""
    outcomes = []
    with process_group(store, rank, world_size):
        torch.manual_seed(rank)
        model, optimizer = make()
        with contextlib.closing(stepwell.ShardedOptimizer(model, optimizer, **keywords)) as sharded:
            losses = follow_the_curve(model, sharded, sharded.clip_grad_norm_, loss_of, rank)
        outcomes.append((losses, dict(model.named_buffers())))

        torch.manual_seed(rank)
        model, optimizer = make()
        peer = DistributedDataParallel(model, gradient_as_bucket_view=True)
        losses = follow_the_curve(peer, optimizer, partial(clip_exactly, model), loss_of, rank)
        outcomes.append((losses, dict(model.named_buffers())))
    return outcomes


@pytest.mark.parametrize(
    ("make", "loss_of"),
    [
        (resnet, brightest_colour_loss),
        pytest.param(distilgpt2, language_model_loss, marks=pytest.mark.long),
    ],
    ids=["resnet", "distilgpt2"],
)
def test_the_loss_curve_is_that_of_ddp(make, loss_of, cluster, processes, tmp_path, monkeypatch):
    monkeypatch.setattr("pytorch.processes.DEADLINE_SECONDS", 1200)
    arguments = train_both_ways, make, loss_of, tmp_path / "store"
    results = processes.run_ranks(2, *arguments, address=cluster(2).address, timeout=600)
    # DDP gives the others the lowest rank's buffers only in the next forward pass.
    _, (_, expected_buffers) = results[0]
    for (losses, buffers), (expected, _) in results:
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(buffers, expected_buffers, rtol=1e-4, atol=1e-5)
        assert losses[-4:].mean() < losses[:4].mean() / 2
