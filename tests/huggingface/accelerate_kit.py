"""An ordinary Accelerate script in parts, which runs with either class of accelerator."""

import accelerate
import datasets  # noqa: F401, as accelerate would otherwise import it in every forked rank.
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader

from huggingface.observers import assert_close
from stepwell.accelerate import StepwellAccelerator

__all__ = ["Accelerator", "StepwellAccelerator", "accelerate"]

TOKENS = 32


def forget_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def make(kind=StepwellAccelerator, **keywords):
    forget_state()
    if kind is StepwellAccelerator:
        keywords.setdefault("timeout", 20)
    return kind(cpu=True, **keywords)


def network(*middle, seed=None, width=48):
    """Return a model whose weights differ between ranks, as they do in a script with no seed."""
    torch.manual_seed(torch.distributed.get_rank() if seed is None else seed)
    return nn.Sequential(nn.Embedding(TOKENS, width), *middle, nn.Tanh(), nn.Linear(width, TOKENS))


def adamw(parameters):
    """Return AdamW with a large epsilon. The usual one hides a wrong scale and magnifies noise."""
    return torch.optim.AdamW(parameters, lr=0.05, eps=0.01)


def sequences(count=22):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    return [torch.randint(TOKENS, (length,), generator=generator) for length in lengths]


def loader(count=22):
    return DataLoader(sequences(count), batch_size=2, collate_fn=torch.cat)


def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % TOKENS)


def prepare(accelerator, model=None, make_optimizer=adamw, batches=None):
    model = network() if model is None else model
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    return accelerator.prepare(model, optimizer, batches or loader(), scheduler)


def run_epoch(accelerator, model, optimizer, batches, scheduler=None, max_norm=0.3):
    """Return each step's norm."""
    norms = []
    for tokens in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model, tokens))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), max_norm))
            optimizer.step()
            if scheduler:
                scheduler.step()
            optimizer.zero_grad()
    return norms


def weights(accelerator, *models):
    states = (accelerator.unwrap_model(model).state_dict() for model in models)
    return [{name: tensor.clone() for name, tensor in state.items()} for state in states]


def compare(script, stepwell=None, **keywords):
    """Run `script` with each class, check that the results are close, and return Stepwell's."""
    expected = script(make(Accelerator, **keywords))
    accelerator = make(**keywords, **(stepwell or {}))
    actual = script(accelerator)
    accelerator.free_memory()
    assert_close(actual, expected)
    return actual
