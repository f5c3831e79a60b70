"""Optimizers that the shards have no rule for, written from their papers as a user would."""

import random

import torch
from torch.optim import Optimizer


def _evaluate(closure):
    with torch.enable_grad():
        return closure and closure()


def _with_gradients(optimizer):
    for group in optimizer.param_groups:
        yield from ((group, each) for each in group["params"] if each.grad is not None)


class Lion(Optimizer):
    def __init__(self, parameters, lr=0.01, betas=(0.9, 0.99)):
        super().__init__(parameters, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure=None):
        loss = _evaluate(closure)
        for group, parameter in _with_gradients(self):
            average = self.state[parameter].setdefault("exp_avg", torch.zeros_like(parameter))
            direction = average.lerp(parameter.grad, 1 - group["betas"][0]).sign_()
            parameter.sub_(direction, alpha=group["lr"])
            average.lerp_(parameter.grad, 1 - group["betas"][1])
        return loss


class Lamb(Optimizer):
    """It divides by the norm of all its gradients together, and counts its steps in each group.

    Its moments are float32 whatever the parameter's type, which torch's own load would not keep.
    """

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        loss = _evaluate(closure)
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        norm = sum(each.grad.float().square().sum() for _, each in _with_gradients(self)) ** 0.5
        for group, parameter in _with_gradients(self):
            state, gradient = self.state[parameter], parameter.grad.float() / norm
            if not state:
                state.update(first=torch.zeros_like(gradient), second=torch.zeros_like(gradient))
            first = state["first"].lerp_(gradient, 0.1) / (1 - 0.9 ** group["step"])
            second = state["second"].lerp_(gradient**2, 0.01) / (1 - 0.99 ** group["step"])
            update = first / (second.sqrt() + 1e-3)
            parameter.sub_(group["lr"] * parameter.norm() / (update.norm() + 1e-3) * update)
        return loss


class _Counter:
    count = 0


class Scattered(Lamb):
    """It keeps state wherever a class can: in attributes, and in a state dict of its own."""

    def __init__(self, parameters, lr=0.05, noise=0.01):
        super().__init__(parameters, lr)
        self.noise = noise
        self.source = random.Random(1)
        self.generator = torch.Generator().manual_seed(1)
        self.flat = torch.zeros(2)
        self.halves = self.flat.split(1)
        self.counter = _Counter()

    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        self.counter.count += 1
        self.halves[self.counter.count % 2].add_(self.source.random())
        for _, parameter in _with_gradients(self):
            noise = torch.randn(parameter.shape, generator=self.generator) * self.flat.sum()
            parameter.add_(noise.to(parameter), alpha=self.noise / self.counter.count)
        return loss

    def state_dict(self):
        return {**super().state_dict(), "count": self.counter.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.counter.count = state_dict["count"]


class Sam(Optimizer):
    """It climbs along the gradient that the script has made, and steps on the closure's."""

    def __init__(self, parameters, evaluates_first=False):
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.SGD(self.param_groups, momentum=0.5)
        self.param_groups = self.base.param_groups
        self.evaluates_first = evaluates_first

    @torch.no_grad()
    def step(self, closure):
        if self.evaluates_first:
            _evaluate(closure)
        before = {each: each.clone() for _, each in _with_gradients(self)}
        for parameter in before:
            parameter.add_(parameter.grad, alpha=0.05)
        loss = _evaluate(closure)
        for parameter, values in before.items():
            parameter.copy_(values)
        self.base.step()
        return loss


class WithMasters(Optimizer):
    """An inner optimizer steps float32 copies of the parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.masters = [each.detach().float().clone() for each in self.param_groups[0]["params"]]
        self.inner = torch.optim.AdamW(self.masters, lr=0.05)

    @torch.no_grad()
    def step(self, closure=None):
        pairs = list(zip(self.param_groups[0]["params"], self.masters, strict=True))
        for parameter, master in pairs:
            master.grad = parameter.grad.float()
        self.inner.step()
        for parameter, master in pairs:
            parameter.copy_(master)


def lamb_and_adamw(parameters, lamb=Lamb):
    parameters = list(parameters)
    matrices = [each for each in parameters if each.ndim == 2]
    others = [each for each in parameters if each.ndim != 2]
    return [lamb(matrices), torch.optim.AdamW(others, lr=0.05, eps=0.1)]


class OwnSGD(torch.optim.SGD):
    """torch's SGD with a `step` of its own, so that it runs in the trainers."""

    def step(self, closure=None):
        return super().step(closure)
