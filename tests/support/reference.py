"""The formats and the linear in float64, written from their definitions and not from our code."""

import copy
import re
from dataclasses import dataclass

import torch
from torch import nn

from torch_fpx_backend import FpxLinear

MAIN_FORMATS = ["fp6_e3m2", "fp6_e2m3", "nvfp4"]
SPLITS = [f"fp{bits}_e{e}m{bits - 1 - e}" for bits in range(3, 8) for e in range(1, bits)]
BYTE_FLOATS = {
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8_e5m2fnuz": torch.float8_e5m2fnuz,
}
MX_FORMATS = ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2"]
# Between them, every size of group, type of scale and kind of shift.
GROUPED_FORMATS = [
    "int4_g128",
    "int4_g128_zp",
    "int4_g16_zp",
    "int4_g32_f32_offset",
    "int4_g64_offset",
    "int8_g64_f32_zp",
    "fp8_e4m3_g128_f32",
    "fp6_e3m2_g16_f32",
    "fp5_e2m2_g32",
]
OTHER_FORMATS = [*BYTE_FLOATS, "int8", *MX_FORMATS, *GROUPED_FORMATS]
ALL_FORMATS = [*SPLITS, "nvfp4", *OTHER_FORMATS]
HALF_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*HALF_DTYPES, torch.float32]


def value_table(format):
    """The value of each code."""
    element = format.removeprefix("mx").partition("_g")[0]
    if element in BYTE_FLOATS:
        return torch.arange(256, dtype=torch.uint8).view(BYTE_FLOATS[element]).double()
    if element.startswith("int"):
        half = 2 ** (int(element[3]) - 1)
        return torch.arange(-half, half, dtype=torch.float64).roll(half)
    split = re.search(r"e(\d)m(\d)", element)
    e, m = map(int, split.groups()) if split else (2, 1)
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


def rotated(values):
    """Each 16 values of a row, as int8 holds them: signs, then a Hadamard transform, over 16."""
    bits = torch.arange(16)[:, None] >> torch.arange(4) & 1
    signs = (-1.0) ** (bits[:, 0] * bits[:, 1] + bits[:, 2] * bits[:, 3])
    matrix = (signs[:, None] * (-1.0) ** (bits @ bits.T) / 16).to(values.device, torch.float64)
    return (values.double().unflatten(-1, (-1, 16)) @ matrix).flatten(-2)


@dataclass
class Case:
    layer: FpxLinear
    weight: torch.Tensor  # float64
    is_fused: bool = True  # on a GPU, for few tokens

    def expected(self, x):
        out = x.double() @ self.weight.T
        return out if self.layer.bias is None else out + self.layer.bias.double()

    def sum_allowance(self, x, weight_dtype=None):
        """Float32 sums, and a rounding of each weight to that dtype.

        Roundings of weights are independent, so they add as a root sum of squares; the bound is
        over ten of its standard deviations, and never more than the worst case.
        """
        x, weight = x.double(), self.weight
        absolute = x.abs() @ weight.abs().T
        if self.layer.bias is not None:
            absolute = absolute + self.layer.bias.double().abs()
        allowed = 2.0**-20 * absolute
        if weight_dtype is not None:
            info = torch.finfo(weight_dtype)
            step = info.eps / 2 * weight.abs().clamp(min=info.tiny)
            spread = (x.square() @ step.square().T).sqrt()
            allowed = allowed + torch.minimum(6 * spread, x.abs() @ step.T)
        return allowed

    def allowance(self, x, exact_weights):
        """That, and one rounding of the result."""
        info = torch.finfo(x.dtype)
        rounding = info.eps / 2 * (self.expected(x).abs() + info.tiny)
        return rounding + self.sum_allowance(x, None if exact_weights else x.dtype)

    @torch.no_grad()
    def check(self, x, out=None):
        out = self.layer(x) if out is None else out
        expected = self.expected(x)
        assert (out.shape, out.dtype) == (expected.shape, x.dtype)
        # On a GPU, many tokens or no fused kernel mean a weight rounded to the dtype of x.
        few_tokens = x.shape[:-1].numel() <= 32
        exact = not x.is_cuda or (few_tokens and self.is_fused)
        wrong = ~((out.double() - expected).abs() <= self.allowance(x, exact))
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}: "
            f"{out[wrong][0]} for {expected[wrong][0]}"
        )


def random_codes(format, shape, device="cpu"):
    """Uniform among the finite ones, so subnormals and both zeros are common."""
    finite = value_table(format).isfinite().nonzero().flatten().byte().to(device)
    return finite[torch.randint(len(finite), shape, device=device)]


def packed_layer(format, codes, row_scales, dtype, block_scales=None, shifts=None):
    """In exactly this format, where from_codes would choose among its variants."""
    layer = FpxLinear(codes.shape[1], len(codes), False, codes.device, dtype, format=format)
    layer.codes.data = torch.ops.fpx.pack(codes, block_scales, format, shifts)
    layer.scales.data = row_scales.view(torch.int32)
    return layer


def _random_groups(format, rows, depth, device):
    """The size of a group, and its scales as they are stored and as values."""
    size = int(re.search(r"_g(\d+)", format)[1]) if "_g" in format else 32 if "mx" in format else 16
    shape = (rows, -(-depth // size))
    if format == "nvfp4":
        stored = torch.randint(0x7F, shape, device=device, dtype=torch.uint8)
        return size, stored, stored.view(torch.float8_e4m3fn).double()
    if "mx" in format:
        stored = torch.randint(120, 135, shape, device=device, dtype=torch.uint8)
        return size, stored, 2.0 ** (stored.double() - 127)
    stored = torch.randn(shape, device=device).to(torch.float32 if "f32" in format else torch.half)
    return size, stored, stored.double()


def random_case(format, rows, depth, dtype, device, bias=True):
    table = value_table(format).to(device)
    codes = random_codes(format, (rows, depth), device)
    weight = table[codes.long()]
    largest = table[table.isfinite()].max().item()
    block_scales = shifts = None
    if format.startswith(("nv", "mx")) or "_g" in format:
        size, block_scales, factors = _random_groups(format, rows, depth, device)
        group = torch.arange(depth, device=device) // size
        if format.endswith("_zp"):
            shifts = table[random_codes(format, factors.shape, device).long()].half()
            weight -= shifts[:, group]
        weight *= factors[:, group]
        if format.endswith("_offset"):
            shifts = torch.randn_like(block_scales)
            weight += shifts[:, group]
        largest *= {"nv": 448, "mx": 128}.get(format[:2], 4)
    scales = (torch.rand(rows, device=device) + 0.5) / largest
    layer = packed_layer(format, codes, scales, dtype, block_scales, shifts)
    if bias:
        layer.bias = nn.Parameter(torch.randn(rows, device=device, dtype=dtype))
    return Case(layer, weight * scales.double()[:, None], not re.search("fp[67]_e[56]", format))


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
