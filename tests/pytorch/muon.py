"""Muon in float64, as a reference. torch's own multiplies in bfloat16, and so is only near."""

import math

import torch

# How each adjust_lr_fn scales the rate of a matrix with so many rows and columns.
RATIOS = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


class ExactMuon(torch.optim.Muon):
    """It has torch's groups and state. Only what it stores between steps is rounded."""

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, self.state[parameter], group)


def _update(parameter, state, group):
    stored = state.setdefault("momentum_buffer", torch.zeros_like(parameter))
    gradient, momentum, rate = parameter.grad.double(), group["momentum"], float(group["lr"])
    average = momentum * stored.double() + (1 - momentum) * gradient
    direction = momentum * average + (1 - momentum) * gradient if group["nesterov"] else average
    ratio = RATIOS[group["adjust_lr_fn"]](*parameter.shape)
    decayed = parameter.double() * (1 - rate * group["weight_decay"])
    parameter.copy_(decayed - rate * ratio * _orthogonalize(direction, group))
    stored.copy_(average)


def _orthogonalize(matrix, group):
    """Apply the polynomial to the singular values, as the Newton-Schulz products do."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm().clamp(min=group["eps"])
    first, third, fifth = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        values = first * values + third * values**3 + fifth * values**5
    return left * values @ right


def exact(kind):
    """Return the class whose results the shards' should match to float32 rounding."""
    return ExactMuon if kind is torch.optim.Muon else kind


def muon_and_adamw(model, muon=torch.optim.Muon):
    """Return the usual pair: Muon for the matrices, and AdamW for the other parameters."""
    matrices = [each for each in model.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if each.dim() != 2]
    # With its usual epsilon, Adam would hide a wrong scale, and magnify rounding.
    return [muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.05, eps=0.1)]


def exact_pair(model):
    return InTurn(muon_and_adamw(model, ExactMuon))


class InTurn(list):
    """Plain optimizers that a loop steps one after the other."""

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self:
            optimizer.step()


def assert_near(actual, expected, start):
    """Assert that each tensor is within 5% of the distance that it has moved from `start`."""
    for name, wanted in expected.items():
        error, distance = (actual[name] - wanted).norm(), (wanted - start[name]).norm()
        assert error < 0.05 * distance, (name, error, distance)
