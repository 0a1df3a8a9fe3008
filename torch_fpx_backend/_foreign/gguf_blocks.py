"""Unpacks the blocks of GGUF's tensor types."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.optional import need
from .._native import core, find_format
from .codes import SUPER_BLOCK, Codes
from .lazy import LazyWeight, Source

_NO_KERNEL = "no kernel reads its type, so it has a wider one with the same values"
_CROSSES_ROWS = "its blocks cross the rows, so each group has a scale of its own"
# These index a table of vectors, but their values are small integers times a scale for each group.
_AS_INTEGERS = {
    **dict.fromkeys(("Q1_0", "TQ1_0", "TQ2_0"), ("int2", 128)),
    **dict.fromkeys(("IQ1_S", "IQ3_S"), ("int5", 32)),
    **dict.fromkeys(("IQ2_XS", "IQ2_S"), ("int7", 16)),
    "IQ1_M": ("int5", 16),
    "IQ2_XXS": ("int7", 32),
    "IQ3_XXS": ("int6", 32),
}
_UNIT = 2.0**-28  # divides every value of those types


def gguf_weight(
    name: str, type: Any, data: Tensor, shape: tuple[int, ...], scale: Tensor | None = None
) -> Tensor:
    """`data` is the bytes of a tensor of this GGMLQuantizationType and this shape.

    `scale` multiplies NVFP4, and has one value, or one for each matrix.
    """
    if type.name not in _UNPACKERS and type.name not in _AS_INTEGERS:
        raise ValueError(f"its type {type.name} is not supported")
    block, block_bytes = need("gguf").GGML_QUANT_SIZES[type]
    count = math.prod(shape)
    if count == 0 or count % block or data.numel() != count // block * block_bytes:
        raise ValueError(f"its {data.numel()} bytes are no {type.name} of shape {[*shape]}")
    blocks = data.reshape(-1, block_bytes)
    unpack = _UNPACKERS.get(type.name) or partial(_as_integers, type)
    size_k, note = shape[-1], _NO_KERNEL * (type.name in _AS_INTEGERS)
    # A row must hold whole groups. Otherwise the tensor is read as it is stored, and reshaped.
    if size_k % unpack(blocks.new_zeros(1, block_bytes)).group_size:
        size_k = block
    elif size_k % core.TILE_K and block == SUPER_BLOCK:
        note = _CROSSES_ROWS
    size_n = count // size_k

    def read(rows: slice, device: torch.device) -> Codes:
        start, stop = rows.start * size_k, rows.stop * size_k
        first, skip = divmod(start, block)
        codes = unpack(blocks[first : -(-stop // block)].to(device))

        def as_rows(array: Tensor) -> Tensor:
            step = math.gcd(size_k, span := block // array.shape[1])
            flat = array.flatten() if step == span else array.repeat_interleave(span // step)
            return flat[skip // step : (skip + stop - start) // step].view(-1, size_k // step)

        arrays = {key: as_rows(each) for key, each in codes.arrays.items()}
        if scale is not None:
            matrices = torch.arange(rows.start, rows.stop, device="cpu") // (
                size_n // scale.numel()
            )
            arrays["row_scales"] = scale.flatten()[matrices].to(device)
        return replace(codes, arrays=arrays)

    source = Source(name, type.name, size_n, size_k, data.numel(), read, False, note)
    return LazyWeight.of(source).view(shape)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """`run` fields fill the lowest bits of as many bytes, and the next `run` the bits above."""
    runs = data.unflatten(1, (-1, run))
    fields = torch.stack([runs >> shift for shift in range(0, 8, bits)], 2)
    return fields.bitwise_and_((1 << bits) - 1).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16)[:, None]


def _two_level(format: str, codes: Tensor, scales: Tensor, d: Tensor, **others: Tensor) -> Codes:
    size = find_format(format).group_size
    assert size is not None
    return Codes.of(format, size, codes, scales, None, super_scales=_half(d), **others)


def _q8_0(blocks: Tensor) -> Codes:
    return Codes.of("int8", 32, blocks[:, 2:].view(torch.int8), _half(blocks[:, :2]))


def _small(element: str, blocks: Tensor) -> Codes:
    """Q4_0 to Q5_1, and IQ4_NL."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if element.endswith("5"):
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    offsets = _half(blocks[:, 2:4]) if element.startswith("uint") else None
    return Codes.of(element, 32, codes, _half(blocks[:, :2]), offsets=offsets)


def _q2_k(blocks: Tensor) -> Codes:
    both, codes, d, m = blocks.split([16, 64, 2, 2], 1)
    codes = _fields(codes, 2, 32)
    return _two_level("q2_k", codes, both & 15, d, minimums=both >> 4, super_minimums=_half(m))


def _q3_k(blocks: Tensor) -> Codes:
    high, low, scales_low, scales_high, d = blocks.split([32, 64, 8, 4, 2], 1)
    scales = _fields(scales_low, 4, 8) | _fields(scales_high, 2, 4) << 4
    return _two_level(
        "q3_k", _fields(low, 2, 32) | _fields(high, 1, 32) << 2, scales.char() - 32, d
    )


def _q4_k_or_q5_k(format: str, blocks: Tensor) -> Codes:
    d, m, a, b, c = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    codes = _fields(blocks[:, -128:], 4, 32)
    if format == "q5_k":
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    scales = torch.cat([a & 63, c & 15 | a >> 6 << 4], 1)
    minimums = torch.cat([b & 63, c >> 4 | b >> 6 << 4], 1)
    return _two_level(format, codes, scales, d, minimums=minimums, super_minimums=_half(m))


def _q6_k(blocks: Tensor) -> Codes:
    low, high, scales, d = blocks.split([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _two_level("q6_k", codes, scales.view(torch.int8), d)


def _iq4_xs(blocks: Tensor) -> Codes:
    d, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    scales = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
    return _two_level("iq4_xs", _fields(codes, 4, 16), scales.char() - 32, d)


def _mxfp4(blocks: Tensor) -> Codes:
    if (blocks[:, 0] == 255).any():
        raise ValueError("its block scales hold 2^128, which is past float32")
    return Codes.of("mxfp4", 32, _fields(blocks[:, 1:], 4, 16), blocks[:, :1])


def _nvfp4(blocks: Tensor) -> Codes:
    # To ggml these scales have no sign, and E4M3's NaN is zero.
    scales = (blocks[:, :4] & 0x7F).masked_fill_(blocks[:, :4] == 0x7F, 0)
    return Codes.of("nvfp4", 16, _fields(blocks[:, 4:], 4, 8), scales)


def _as_integers(type: Any, blocks: Tensor) -> Codes:
    """The gguf package decodes it exactly, and a group's scale is its values' common divisor."""
    element, size = _AS_INTEGERS[type.name]
    try:
        values = torch.from_numpy(need("gguf").dequantize(blocks.cpu().numpy(), type))
    except NotImplementedError:
        raise ValueError(f"the gguf package cannot decode its type {type.name}") from None
    if not values.isfinite().all():
        raise ValueError("its scales hold NaN or Inf")
    divisors = whole = (values.to(blocks.device) / _UNIT).long().unflatten(1, (-1, size))
    while divisors.shape[2] > 1:
        divisors = torch.gcd(*divisors.chunk(2, 2))
    codes = whole.div_(divisors.clamp(min=1), rounding_mode="trunc").flatten(1)
    return Codes.of(element, size, codes.char(), divisors[..., 0] * _UNIT)


_UNPACKERS: dict[str, Callable[[Tensor], Codes]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_small, "int4"),
    "Q4_1": partial(_small, "uint4"),
    "Q5_0": partial(_small, "int5"),
    "Q5_1": partial(_small, "uint5"),
    "IQ4_NL": partial(_small, "iq4"),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, "q4_k"),
    "Q5_K": partial(_q4_k_or_q5_k, "q5_k"),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
