"""Brings other tools' arrangements of codes to one code a byte, [N, K]."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._native import core
from .casts import check_codes, describe
from .elements import BYTE_ELEMENTS

_NIBBLES = ("nibbles", "nibbles_high_first")
_ONNX = ("onnx_matmulnbits", "onnx_int4", "onnx_uint4")
_OWN_DTYPES = {element: dtype for dtype, element in BYTE_ELEMENTS.items()}


@dataclass(frozen=True)
class RawWeight:
    """The arguments of from_codes. Of integer codes, int8 ones are signed and uint8 unsigned."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    offsets: Tensor | None = None
    global_scale: Tensor | float | None = None
    group_size: int | tuple[int, int] | None = None


def to_bytes(raw: RawWeight, format: core.Format, packing: str | None, shape: Any) -> RawWeight:
    """Afterwards the codes are uint8 in the format's own coding, and zero points are signed."""
    if shape is not None:
        if not is_pair(shape, least=0):
            raise ValueError(f"shape must be (N, K), not {shape!r}")
        shape = (int(shape[0]), int(shape[1]))
    _check_packing(raw.codes, format, packing)

    is_signed = raw.codes.dtype == torch.int8
    if packing in ("onnx_int4", "onnx_uint4"):
        is_signed = packing == "onnx_int4"
        raw = _from_dequantize_linear(raw, is_signed, shape)
    elif packing == "onnx_matmulnbits":
        raw = _from_matmul_n_bits(raw, shape)
    elif packing is not None:
        raw = replace(raw, codes=_unpack_rows(raw.codes, packing == "nibbles_high_first", shape))
    else:
        raw = replace(raw, codes=_checked_bytes(raw.codes, format, shape))
    if format.is_integer and not is_signed:
        return _to_signed(raw, format, owns_codes=packing is not None)
    return raw


def is_pair(value: object, least: int) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(isinstance(size, Integral) and least <= int(size) < 2**63 for size in value)
    )


def _check_packing(codes: Tensor, format: core.Format, packing: str | None) -> None:
    if packing is not None:
        if packing not in (*_NIBBLES, *_ONNX):
            known = ", ".join(_NIBBLES + _ONNX)
            raise ValueError(f"unknown packing {packing!r}; the packings are {known}")
        if format.bits != 4 or (packing in _ONNX and not format.is_integer):
            holds = "int4" if packing in _ONNX else "4-bit"
            raise ValueError(f"packing={packing!r} holds {holds} codes, not {format.name}")
    own = torch.int8 if format.is_integer else _OWN_DTYPES.get(format.element)
    own = None if packing in _ONNX else own
    if packing is not None and format.element == "fp4_e2m1":
        own = torch.float4_e2m1fn_x2
    if codes.dtype not in (torch.uint8, own):
        other = "" if own is None else f" or {own}"
        raise ValueError(f"codes must be uint8{other}, not {codes.dtype}")


def _checked_bytes(codes: Tensor, format: core.Format, shape: tuple[int, int] | None) -> Tensor:
    if codes.dim() != 2:
        raise ValueError(f"codes must have shape [N, K], not {[*codes.shape]}")
    if shape not in (None, tuple(codes.shape)):
        raise ValueError(f"shape is {shape}, but the codes are {describe(codes)}")
    if codes.dtype == torch.int8 and format.bits < 8:
        lowest, highest = int(format.lowest), int(format.largest)
        for extreme in map(int, codes.aminmax() if codes.numel() > 0 else ()):
            if not lowest <= extreme <= highest:
                raise ValueError(
                    f"{extreme} is no code of {format.element}, which holds {lowest} to {highest}"
                )
        return codes.view(torch.uint8) & (1 << format.bits) - 1
    check_codes(codes.view(torch.uint8), format.name)
    return codes.view(torch.uint8)


def split_nibbles(data: Tensor, high_first: bool = False) -> Tensor:
    """Doubles the last dimension, with no temporary."""
    data = data.view(torch.uint8)
    halves = data.new_empty((*data.shape, 2))
    low, high = halves[..., int(high_first)], halves[..., int(not high_first)]
    low.copy_(data).bitwise_and_(0xF)
    high.copy_(data).bitwise_right_shift_(4)
    return halves.flatten(-2)


def _unpack_rows(data: Tensor, high_first: bool, shape: tuple[int, int] | None) -> Tensor:
    if data.dim() not in (2, 3):
        raise ValueError(
            f"packed codes must have shape [N, K/2] or [N, blocks, block/2], not {[*data.shape]}"
        )
    stored_k = 2 * math.prod(data.shape[1:])
    size_n, size_k = shape or (len(data), stored_k)
    # Only the last byte or block of a row may hold padding.
    unit = 2 if data.dim() == 2 else 2 * data.shape[2]
    if size_n != len(data) or not 0 <= stored_k - size_k < max(unit, 1):
        raise ValueError(f"shape is {shape}, but the packed codes are {describe(data)}")
    return split_nibbles(data, high_first).flatten(1)[:, :size_k]


def _from_matmul_n_bits(raw: RawWeight, shape: tuple[int, int] | None) -> RawWeight:
    if raw.codes.dim() != 3:
        raise ValueError(f"B must have shape [N, blocks, block/2], not {[*raw.codes.shape]}")
    size_n, blocks, block_bytes = raw.codes.shape
    if raw.group_size not in (None, 2 * block_bytes):
        raise ValueError(f"B has blocks of {2 * block_bytes}, but group_size is {raw.group_size}")

    def as_matrix(name: str, tensor: Tensor, columns: int) -> Tensor:
        if tensor.shape not in ((size_n, columns), (size_n * columns,)):
            raise ValueError(
                f"{name} must have shape [{size_n}, {columns}] or [{size_n * columns}], "
                f"not {[*tensor.shape]}"
            )
        return tensor.reshape(size_n, columns)

    zero_points = raw.zero_points
    if zero_points is not None and zero_points.dtype == torch.uint8:
        packed = as_matrix("packed zero_points", zero_points, -(-blocks // 2))
        zero_points = split_nibbles(packed)[:, :blocks]
    elif zero_points is not None:
        zero_points = as_matrix("zero_points", zero_points, blocks)
    return replace(
        raw,
        codes=_unpack_rows(raw.codes, False, shape),
        scales=as_matrix("scales", raw.scales, blocks),
        zero_points=zero_points,
        group_size=2 * block_bytes,
    )


def _from_dequantize_linear(
    raw: RawWeight, is_signed: bool, shape: tuple[int, int] | None
) -> RawWeight:
    """Every tensor is the transpose of ours, and is packed as one run of nibbles."""
    if shape is None:
        raise ValueError("the bytes of an ONNX tensor do not tell its shape; pass shape=(N, K)")
    if raw.offsets is not None:
        raise ValueError("ONNX's DequantizeLinear has no offsets")
    if raw.scales.dim() > 2:
        raise ValueError(f"scales must have at most 2 dimensions, not {[*raw.scales.shape]}")

    def transposed(name: str, data: Tensor, sizes: tuple[int, ...]) -> Tensor:
        count = math.prod(sizes)
        if data.dtype != torch.uint8 or data.numel() != -(-count // 2):
            raise ValueError(
                f"{name} must be {-(-count // 2)} uint8 bytes, for a tensor of shape {[*sizes]}, "
                f"not {describe(data)}"
            )
        return split_nibbles(data.flatten())[:count].view(sizes).t()

    if raw.zero_points is None:
        zero_points = torch.zeros_like(raw.scales.t(), dtype=torch.int8)
    else:
        zero_points = transposed("zero_points", raw.zero_points, tuple(raw.scales.shape))
        if is_signed:
            zero_points = (zero_points ^ 8).to(torch.int8) - 8
    codes = transposed("codes", raw.codes, shape[::-1])
    return replace(raw, codes=codes, scales=raw.scales.t(), zero_points=zero_points)


def _to_signed(raw: RawWeight, format: core.Format, owns_codes: bool) -> RawWeight:
    """Takes half of the range off the codes and the zero points alike."""
    middle = 1 << (format.bits - 1)
    zero_points = raw.zero_points
    if zero_points is not None:
        wide = torch.float64 if zero_points.is_floating_point() else torch.int64
        zero_points = zero_points.to(wide) - middle
    elif format.bits == 8:
        raise ValueError(
            "uint8 codes of int8 are unsigned, and need zero_points; "
            "for two's complement, pass codes.view(torch.int8)"
        )
    codes = raw.codes.bitwise_xor_(middle) if owns_codes else raw.codes ^ middle
    return replace(raw, codes=codes, zero_points=zero_points)
