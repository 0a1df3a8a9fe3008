"""Data and models for calibration."""

from itertools import pairwise

import torch
from torch import nn


def correlated(tokens, size, device="cpu"):
    """Channels of unequal size, which are mostly mixtures of a few causes."""
    x = torch.randn(tokens, size // 8) @ torch.randn(size // 8, size)
    return ((x + 0.3 * torch.randn(tokens, size)) * torch.rand(size) ** 2).to(device)


def output_error(rounded, weight, x):
    return (x.double() @ (rounded.double() - weight).T).norm()


def mlp(*sizes):
    layers = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def notes(report):
    return {layer.name: layer.note for layer in report.layers if layer.note}


def snapshot(model):
    """All that calibration might leave changed."""
    modules = [
        (type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    tensors = {name: (each.device, each.tolist()) for name, each in model.state_dict().items()}
    return modules, tensors, [(p.requires_grad, p.grad is None) for p in model.parameters()]
