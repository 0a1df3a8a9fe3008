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
# The element, the size of a group, the bits of its integers, and whether it has a minimum.
TWO_LEVEL_FORMATS = {
    "q2_k": ("uint2", 16, 4, True),
    "q3_k": ("int3", 16, 6, False),
    "q4_k": ("uint4", 32, 6, True),
    "q5_k": ("uint5", 32, 6, True),
    "q6_k": ("int6", 16, 8, False),
    "iq4_xs": ("iq4", 32, 6, False),
}
NESTED_FORMATS = ["nf4_dq", "fp4_bnb_dq"]
# What other tools' files need. Between them, every width, table and size of a row's zero points.
HUB_FORMATS = [
    *TWO_LEVEL_FORMATS,
    *("nf4_g64_f32", "fp4_bnb_g64", "int4_g128_zp8", "int2_g64_zp8", "int7_g32_zp8"),
    *("int8_g16_zp8", "int5_g32", "uint8_g32_offset"),
    *(*NESTED_FORMATS, "int2_g32_zp4", "int3_g16_zp4"),
]
_FP4_BNB = torch.tensor([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
TABLES = {
    "nf4": torch.tensor(
        [
            *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
            *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
            *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
            *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
        ]
    ),
    "fp4_bnb": torch.cat([_FP4_BNB, 0 - _FP4_BNB]),
    "iq4": torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
}
OTHER_FORMATS = [*BYTE_FLOATS, "int8", *MX_FORMATS, *GROUPED_FORMATS]
ALL_FORMATS = [*SPLITS, "nvfp4", *OTHER_FORMATS, *HUB_FORMATS]
HALF_DTYPES = [torch.float16, torch.bfloat16]
DTYPES = [*HALF_DTYPES, torch.float32]


def value_table(format):
    """The value of each code."""
    element = format.removeprefix("mx").removesuffix("_dq").partition("_g")[0]
    element, *_ = TWO_LEVEL_FORMATS.get(format, [element])
    if element in TABLES:
        return TABLES[element].double()
    if element.startswith("uint"):
        return torch.arange(2 ** int(element[4]), dtype=torch.float64)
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
    rounds_table: bool = False  # to the dtype, in a fused GPU kernel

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
        exact = not x.is_cuda or (few_tokens and self.is_fused and not self.rounds_table)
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


def two_level_terms(format, rows, depth, draw_integers, draw_halves):
    """The records, and each weight's scale and offset. A draw takes a term's number and shape."""
    _, size, bits, has_minimums = TWO_LEVEL_FORMATS[format]
    tiles, groups, terms = -(-depth // 128), 128 // size, range(1 + has_minimums)
    fields = [draw_integers(term, (rows, tiles, groups), 2**bits) for term in terms]
    halves = [draw_halves(term, (rows, tiles, 1)) for term in terms]
    parts = [(half.view(torch.int16).long(), 16) for half in halves] + [(f, bits) for f in fields]
    stream = torch.cat([(n[..., None] >> torch.arange(w) & 1).flatten(2) for n, w in parts], 2)
    stream = nn.functional.pad(stream, (0, -stream.shape[2] % 16))
    records = (stream.unflatten(2, (-1, 8)) << torch.arange(8)).sum(3).byte().flatten(1)
    bias = 0 if has_minimums else 2 ** (bits - 1)
    scales, *minimums = (
        ((field - bias) * half.double()).flatten(1).repeat_interleave(size, 1)[:, :depth]
        for field, half in zip(fields, halves, strict=True)
    )
    return records, scales, -minimums[0] if minimums else torch.zeros_like(scales)


def dynamic_levels():
    """The positive half of bitsandbytes' dynamic map."""
    levels = []
    for decade in range(7):
        count, (low, width) = 2**decade, torch.tensor([0.1, 0.9]).double()
        parts = torch.arange(count + 1, dtype=torch.float64) / count
        edges = torch.where(parts < 0.5, low + width * parts, 1 - width * (1 - parts)).float()
        levels.append((edges[:-1] + edges[1:]) / 2 * 10 ** (decade - 6))
    return torch.cat([*levels, torch.ones(1)])


def nested_terms(rows, depth, draw_integers, draw_floats):
    """The records, and each weight's scale. The draws take a shape, and a count or a dtype."""
    tiles = -(-depth // 128)
    fields = draw_integers((rows, tiles, 2), 256)
    peaks = draw_floats((rows, tiles, 1), torch.float16)
    means = draw_floats((-(-rows // 4), tiles, 1), torch.float32).repeat_interleave(4, 0)[:rows]
    records = torch.cat([peaks.view(torch.uint8), fields.byte(), means.view(torch.uint8)], 2)
    levels = dynamic_levels().to(fields.device)[fields % 128] * (1 - fields // 128 * 2)
    scales = levels * (peaks - means).abs() + means
    return records.flatten(1), scales.double().flatten(1).repeat_interleave(64, 1)[:, :depth]


def stored_zero_points(format, values):
    return values.char().view(torch.uint8) if format.endswith(("_zp4", "_zp8")) else values.half()


def random_case(format, rows, depth, dtype, device, bias=True):
    table = value_table(format).to(device)
    codes = random_codes(format, (rows, depth), device)
    weight = table[codes.long()]
    largest = table[table.isfinite()].max().item()
    block_scales = shifts = None
    if format in TWO_LEVEL_FORMATS:
        terms = two_level_terms(
            format,
            rows,
            depth,
            lambda _, shape, count: torch.randint(count, shape, device="cpu"),
            lambda _, shape: torch.randn(shape, device="cpu").half(),
        )
        block_scales, factors, offsets = (term.to(device) for term in terms)
        weight = weight * factors + offsets
        largest *= 2 ** (TWO_LEVEL_FORMATS[format][2] + 2)
    elif format in NESTED_FORMATS:
        terms = nested_terms(
            rows,
            depth,
            lambda shape, count: torch.randint(count, shape, device="cpu"),
            lambda shape, dtype: torch.randn(shape, device="cpu").to(dtype),
        )
        block_scales, factors = (term.to(device) for term in terms)
        weight, largest = weight * factors, largest * 4
    elif format.startswith(("nv", "mx")) or "_g" in format:
        size, block_scales, factors = _random_groups(format, rows, depth, device)
        group = torch.arange(depth, device=device) // size
        if "_zp" in format:
            shifts = table[random_codes(format, factors.shape, device).long()]
            weight -= shifts[:, group]
            shifts = stored_zero_points(format, shifts)
        weight *= factors[:, group]
        if format.endswith("_offset"):
            shifts = torch.randn_like(block_scales)
            weight += shifts[:, group]
        largest *= {"nv": 448, "mx": 128}.get(format[:2], 4)
    scales = (torch.rand(rows, device=device) + 0.5) / largest
    layer = packed_layer(format, codes, scales, dtype, block_scales, shifts)
    if bias:
        layer.bias = nn.Parameter(torch.randn(rows, device=device, dtype=dtype))
    is_fused, rounds_table = (
        not re.search("fp[67]_e[56]", format),
        format.startswith(("nf4", "fp4_bnb")),
    )
    return Case(layer, weight * scales.double()[:, None], is_fused, rounds_table)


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
