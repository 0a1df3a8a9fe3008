"""The formats and the linear in float64, written from their definitions and not from our code."""

import copy
import re
from dataclasses import dataclass

import torch
from torch import nn

from torch_fpx_backend import FpxLinear

MAIN_FORMATS = ["fp6_e3m2", "fp6_e2m3", "nvfp4"]
SPLITS = [f"fp{bits}_e{e}m{bits - 1 - e}" for bits in range(3, 8) for e in range(1, bits)]
HALF_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*HALF_DTYPES, torch.float32]


def value_table(format):
    """The value of each code."""
    e, m = (2, 1) if format == "nvfp4" else map(int, re.search(r"e(\d)m(\d)", format).groups())
    bias = 2 ** (e - 1) - 1
    magnitudes = [
        (mantissa / 2**m + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**e)
        for mantissa in range(2**m)
    ]
    return torch.tensor(magnitudes + [-value for value in magnitudes], dtype=torch.float64)


def nearest_code(values, format):
    """Ties go to the even code, and overflow saturates."""
    magnitudes = value_table(format).chunk(2)[0].to(values.device)
    size = values.double().abs().clamp(max=magnitudes[-1])
    above = torch.searchsorted(magnitudes, size.contiguous()).clamp(min=1)
    middle = (magnitudes[above - 1] + magnitudes[above]) / 2
    up = (size > middle) | ((size == middle) & (above % 2 == 0))
    return (above - 1 + up + len(magnitudes) * values.signbit()).to(torch.uint8)


@dataclass
class Case:
    layer: FpxLinear
    weight: torch.Tensor  # float64

    def expected(self, x):
        out = x.double() @ self.weight.T
        return out if self.layer.bias is None else out + self.layer.bias.double()

    def allowance(self, x, exact_weights):
        """One rounding of the result, float32 sums, and a rounding of each weight if there is one.

        Roundings of weights are independent, so they add as a root sum of squares; the bound is
        over ten of its standard deviations, and never more than the worst case.
        """
        info = torch.finfo(x.dtype)
        x, weight = x.double(), self.weight
        absolute = x.abs() @ weight.abs().T
        if self.layer.bias is not None:
            absolute = absolute + self.layer.bias.double().abs()
        allowed = info.eps / 2 * (self.expected(x).abs() + info.tiny) + 2.0**-20 * absolute
        if not exact_weights:
            step = info.eps / 2 * weight.abs().clamp(min=info.tiny)
            spread = (x.square() @ step.square().T).sqrt()
            allowed = allowed + torch.minimum(6 * spread, x.abs() @ step.T)
        return allowed

    @torch.no_grad()
    def check(self, x, out=None):
        out = self.layer(x) if out is None else out
        expected = self.expected(x)
        assert (out.shape, out.dtype) == (expected.shape, x.dtype)
        # On a GPU, many tokens or a wide exponent mean a weight rounded to the dtype of x.
        few_tokens = x.shape[:-1].numel() <= 32
        exact = not x.is_cuda or (few_tokens and not re.search("e[56]", self.layer.format))
        wrong = ~((out.double() - expected).abs() <= self.allowance(x, exact))
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}: "
            f"{out[wrong][0]} for {expected[wrong][0]}"
        )


def random_case(format, rows, depth, dtype, device, bias=True):
    """Codes are uniform, so subnormals and both zeros are common."""
    table = value_table(format).to(device)
    codes = torch.randint(len(table), (rows, depth), device=device, dtype=torch.uint8)
    weight = table[codes.long()]
    if format == "nvfp4":
        scale_codes = torch.randint(0x7F, (rows, -(-depth // 16)), device=device, dtype=torch.uint8)
        scales = scale_codes.view(torch.float8_e4m3fn)
        extra = {"global_scale": torch.tensor(0.7 / 2688)}
        weight *= scales.double().repeat_interleave(16, 1)[:, :depth] * extra["global_scale"].item()
    else:
        scales = (torch.rand(rows, device=device) + 0.5) / table.max().item()
        extra = {}
        weight *= scales.double()[:, None]
    biases = torch.randn(rows, device=device, dtype=dtype) if bias else None
    layer = FpxLinear.from_codes(codes, scales, format, bias=biases, dtype=dtype, **extra)
    return Case(layer, weight)


def dequantized_twin(model):
    """The same model, with an nn.Linear of the same values for each FpxLinear."""
    replacements = {}
    for layer in model.modules():
        if isinstance(layer, FpxLinear):
            dense = nn.Linear(layer.in_features, layer.out_features, False, "meta")
            dense.weight = nn.Parameter(layer.dequantize(), requires_grad=False)
            dense.bias = copy.deepcopy(layer.bias)
            replacements[id(layer)] = dense
    return copy.deepcopy(model, replacements)
