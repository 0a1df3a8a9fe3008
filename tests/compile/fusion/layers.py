"""Small quantized layers, to write a pattern with."""

import torch
from torch import nn

import torch_fpx_backend as fpx

WIDTH = 32


class Layers(nn.Module):
    def __init__(self, function, device, dtype, format="fp6_e3m2"):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.no_bias = nn.Linear(WIDTH, WIDTH, bias=False)
        self.narrow = nn.Linear(WIDTH, 24)
        self.wide = nn.Linear(WIDTH, 2 * WIDTH)
        self.other_format = nn.Linear(WIDTH, WIDTH)
        # The factors of low-rank terms. Slices of them give lower ranks.
        self.down = nn.Parameter(torch.randn(20, WIDTH) / WIDTH**0.5)
        self.up = nn.Parameter(torch.randn(2 * WIDTH, 20) / 4)
        self.to(device, dtype)
        fpx.quantize_(self.other_format, "fp5_e2m2")
        fpx.quantize_(self, format)

    def term(self, x, rank=16, size_n=WIDTH):
        return nn.functional.linear(x @ self.down[:rank].T, self.up[:size_n, :rank])

    def forward(self, *inputs):
        return self.function(self, *inputs)


def random_inputs(device, dtype, *leading):
    """x and y have one shape, and g has a row for each batch."""
    shapes = ((*leading, WIDTH), (*leading, WIDTH), (leading[0], 1, WIDTH))
    return [2 * torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
