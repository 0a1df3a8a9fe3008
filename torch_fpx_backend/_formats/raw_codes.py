"""Checks and packs the codes and scales that another tool made."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layout import SCALE_DTYPES
from .._native import core, find_format
from .casts import check_device, check_tensor, describe
from .elements import has_byte_scales
from .groups import (
    GROUP_SIZES,
    grouped_format,
    named_group_size,
    narrow_if_exact,
)
from .packed_weight import PackedWeight
from .raw_packings import RawWeight, is_pair, to_bytes


class _Scales(NamedTuple):
    """As they are stored."""

    format: core.Format
    rows: Tensor
    blocks: Tensor | None = None
    zeros: Tensor | None = None


def pack_raw_codes(
    raw: RawWeight, name: str, packing: str | None = None, shape: Any = None
) -> PackedWeight:
    format = find_format(name)
    _check_arguments(raw, format)
    raw = replace(raw, group_size=named_group_size(name, raw.group_size) or raw.group_size)
    raw = to_bytes(raw, format, packing, shape)
    scales = _byte_scales(raw, format) if has_byte_scales(format) else _float_scales(raw, format)
    tiles = torch.ops.fpx.pack(raw.codes, scales.blocks, scales.format.name, scales.zeros)
    row_scales = scales.rows.clone(memory_format=torch.contiguous_format)
    return PackedWeight(tiles, row_scales, scales.format.name, raw.codes.shape[1])


def check_bias(bias: Tensor, size_n: int, device: torch.device) -> None:
    check_tensor("bias", bias)
    if bias.shape != (size_n,) or bias.device != device:
        raise ValueError(
            f"the bias must have shape [{size_n}] and be on {device}, "
            f"not {[*bias.shape]} on {bias.device}"
        )


def unswizzle(scales: Tensor, size_n: int, columns: int) -> Tensor:
    """[rows, columns] block scales, from the padded tiles of 128 by 4 that NVIDIA's GEMMs read."""
    down, across = -(-size_n // 128), -(-columns // 4)
    if scales.numel() != down * across * 512:
        raise ValueError(
            f"{size_n} by {columns} swizzled scales take {down * across * 512} bytes, "
            f"not {describe(scales)}"
        )
    # In a tile, row 32a + b and column c are at 16b + 4a + c.
    tiles = scales.reshape(down, across, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)[:size_n, :columns]


def _check_arguments(raw: RawWeight, format: core.Format) -> None:
    if format.field_bits or format.is_permuted or format.lowest == 0:
        raise ValueError(
            f"from_codes cannot make {format.name}. Name a signed integer, whose uint8 codes are "
            "unsigned, with one scale for each group"
        )
    zeros = {"zero_points": raw.zero_points, "offsets": raw.offsets}
    given = {name: tensor for name, tensor in zeros.items() if tensor is not None}
    for name, tensor in {"codes": raw.codes, "scales": raw.scales, **given}.items():
        check_tensor(name, tensor)
        if tensor.device != raw.codes.device:
            raise ValueError(
                f"the codes are on {raw.codes.device}, but the {name} are on {tensor.device}"
            )
    check_device("the codes are", raw.codes.device)
    if given and (has_byte_scales(format) or not format.is_integer):
        raise ValueError(f"{format.name} has no {' or '.join(given)}; only integers do")
    if raw.global_scale is not None and format.scale_type != "e4m3":
        raise ValueError(f"{format.name} has no global scale")
    if not isinstance(raw.global_scale, Tensor | Real | None):
        raise ValueError(f"global_scale must be one number, not {raw.global_scale!r}")


def _byte_scales(raw: RawWeight, format: core.Format) -> _Scales:
    assert format.group_size is not None
    assert format.scale_type is not None
    size_n, size_k = raw.codes.shape
    shape = (size_n, -(-size_k // format.group_size))
    own = SCALE_DTYPES[format.scale_type]
    if raw.scales.shape != shape or raw.scales.dtype not in (own, torch.uint8):
        raise ValueError(
            f"scales must be {str(own).removeprefix('torch.')} or uint8 of shape {[*shape]}, "
            f"not {describe(raw.scales)}"
        )
    blocks = raw.scales.view(torch.uint8)
    # MX gives its NaN scale a meaning. In NVFP4 it is a sign of damage.
    if format.scale_type == "e4m3" and (blocks & 0x7F == 0x7F).any():
        raise ValueError("the block scales hold NaN")
    scalar = torch.as_tensor(1.0 if raw.global_scale is None else raw.global_scale)
    if scalar.numel() != 1:
        raise ValueError(f"global_scale must be one number, not {describe(scalar)}")
    scalar = _finite("scales", scalar.to(blocks.device, torch.float32))
    return _Scales(format, scalar.flatten().expand(size_n), blocks)


def _finite(name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"the {name} hold NaN or Inf")
    return values


def _float_scales(raw: RawWeight, format: core.Format) -> _Scales:
    """Chooses the smallest stored form that changes no value."""
    size_n, size_k = raw.codes.shape
    block = _block(raw.group_size)
    scales = _finite("scales", _grid("scales", raw.scales, size_n, size_k, block).float())
    zero_kind, zeros = _zeros(raw, format, scales, block)
    is_one_group = scales.shape[1] == 1
    if is_one_group and zero_kind is None and (by_row := core.format_with(format.element)):
        return _Scales(by_row, scales[:, 0])

    given_size = block[1] if block and not is_one_group else GROUP_SIZES[-1] * max(size_k, 1)
    size = math.gcd(given_size, GROUP_SIZES[-1])
    if size not in GROUP_SIZES:
        raise ValueError(f"a group must span a multiple of 16 along K, not {given_size}")
    groups = torch.arange(0, size_k, size, device=scales.device) // given_size

    if is_one_group and zero_kind != "offset":
        row_scales, scales = scales, torch.ones_like(scales, dtype=torch.float16)
    elif zeros is not None and zero_kind == "offset":
        row_scales, both = narrow_if_exact(torch.cat([scales, zeros], 1))
        scales, zeros = both.tensor_split(2, 1)
    else:
        row_scales, scales = narrow_if_exact(scales)
    scale_type = "float16" if scales.dtype == torch.float16 else "float32"
    return _Scales(
        grouped_format(format.element, scale_type, size, zero_kind),
        row_scales[:, 0],
        scales[:, groups],
        None if zeros is None else zeros[:, groups],
    )


def _block(group_size: Any) -> tuple[int, int] | None:
    """The rows and the k that share a scale. None is whole rows."""
    if group_size is None:
        return None
    pair = group_size if isinstance(group_size, tuple | list) else (1, group_size)
    if not is_pair(pair, least=1):
        raise ValueError(f"group_size must be a size or a pair of sizes, not {group_size!r}")
    return int(pair[0]), int(pair[1])


def _grid(
    name: str, values: Tensor, size_n: int, size_k: int, block: tuple[int, int] | None
) -> Tensor:
    """As [N, groups]."""
    kind = "numbers" if name == "zero_points" else "floats"
    has_kind = values.is_floating_point() or name == "zero_points"
    has_kind &= not values.is_complex() and values.dtype != torch.float4_e2m1fn_x2
    if block is None:
        if not has_kind or (values.numel() != 1 and values.shape not in ((size_n,), (size_n, 1))):
            raise ValueError(
                f"{name} must be {size_n} {kind} or one, not {describe(values)}; "
                "with more than one a row, pass group_size"
            )
        return values.reshape(-1, 1).expand(size_n, 1)
    shape = (-(-size_n // block[0]), -(-size_k // block[1]))
    if not has_kind or values.shape != shape:
        raise ValueError(
            f"{name} must be {kind} of shape {[*shape]}, for a [{size_n}, {size_k}] weight in "
            f"blocks of {block[0]} by {block[1]}, not {describe(values)}"
        )
    # Not every 8-bit float can be indexed.
    return values.double()[torch.arange(size_n, device=values.device) // block[0]]


def _zeros(
    raw: RawWeight, format: core.Format, scales: Tensor, block: tuple[int, int] | None
) -> tuple[str | None, Tensor | None]:
    """A format has whole zero points or offsets, so any other zero point joins the offset."""
    size_n, size_k = raw.codes.shape
    offsets = None
    if raw.offsets is not None:
        offsets = _grid("offsets", raw.offsets, size_n, size_k, block).double()
    if raw.zero_points is not None:
        points = _grid("zero_points", raw.zero_points, size_n, size_k, block).double()
        _finite("zero_points", points)
        fits = torch.equal(points, points.round().clamp(-format.largest - 1, format.largest))
        if not fits and not raw.zero_points.is_floating_point():
            raise ValueError(f"integer zero_points must lie in the range of {format.element} codes")
        if fits and offsets is None:
            return ("zero_point", points.half()) if points.any() else (None, None)
        offsets = (0 if offsets is None else offsets) - points * scales
    return (None, None) if offsets is None else ("offset", _finite("offsets", offsets.float()))
