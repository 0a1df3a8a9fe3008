"""Packs the integers and tables of other tools' files, in the smallest format that holds them."""

import math

import torch
from torch import Tensor

from .._layout import order_tiles, pack_records
from .._native import core, find_format
from .casts import check_codes, describe
from .groups import GROUP_SIZES, grouped_format, narrow_if_exact
from .nested import NESTED_GROUP, nested_records
from .packed_weight import PackedWeight


def pack_groups(
    element: str,
    codes: Tensor,
    scales: Tensor,
    group_size: int,
    *,
    zero_points: Tensor | None = None,
    offsets: Tensor | None = None,
    group_indices: Tensor | None = None,
    like: str | None = None,
) -> PackedWeight:
    """A weight whose values are (q - zero point) * scale, q * scale + offset or table[q] * scale.

    Args:
        element: a signed integer, an unsigned one or a table, for those three in turn.
        codes: [N, K]. uint8 holds the unsigned q, and int8 holds q minus the default zero point.
        scales, zero_points, offsets: [N, groups]. A zero point is unsigned, and 2^(bits - 1) by
            default.
        group_indices: [K], the group of each column, where groups are not runs of columns.
        like: a format. If it has float32 scales or zero points, the result has them too.
    """
    base = find_format(element)
    if not (base.is_integer or base.table):
        raise ValueError(f"{element} is neither an integer nor a table")
    codes = _own_codes(codes, base)
    size_n, size_k = codes.shape
    if group_size < 1:
        raise ValueError(f"the size of a group must be positive, not {group_size}")
    shape = (size_n, -(-size_k // group_size))
    scales = _checked("scales", scales, shape).float()
    floor = find_format(like or base.element)
    zero_kind, zeros = _zeros(base, shape, zero_points, offsets, floor)
    order = None if group_indices is None else _order(group_indices, size_k, group_size)

    is_whole_row = shape[1] == 1
    size = core.TILE_K if is_whole_row else math.gcd(group_size, core.TILE_K)
    if size not in GROUP_SIZES:
        raise ValueError(f"a group must span a multiple of 16 along K, not {group_size}")
    if is_whole_row and zeros is None and base.group_size is floor.group_size is None:
        tiles = torch.ops.fpx.pack(codes, None, base.name)
        return PackedWeight(tiles, scales[:, 0].clone(), base.name, size_k)

    terms = torch.cat([scales, zeros], 1) if zeros is not None and offsets is not None else scales
    if floor.scale_type == "float32":
        row_scales = terms.new_ones(size_n, 1)
    elif is_whole_row and offsets is None:
        row_scales, terms = scales, torch.ones_like(scales, dtype=torch.float16)
    else:
        row_scales, terms = narrow_if_exact(terms)
    scales, zeros = (terms, zeros) if offsets is None else terms.tensor_split(2, 1)
    fields = base.element, str(scales.dtype).removeprefix("torch."), size, zero_kind
    if zeros is None or zeros.dtype != torch.uint8:
        format = grouped_format(*fields)
    else:
        nibbles = None if floor.zero_type == "int8" else core.format_with(*fields, "int4")
        format = nibbles or grouped_format(*fields, "int8")

    groups = torch.arange(0, size_k, size, device=codes.device) // group_size
    zeros = None if zeros is None else zeros[:, groups]
    codes = codes if order is None else codes[:, order]
    tiles = torch.ops.fpx.pack(codes, scales[:, groups], format.name, zeros)
    if order is not None:
        format = find_format(f"{format.name}_perm")
        tiles = torch.cat([tiles, order_tiles(order, format).to(tiles.device)])
    return PackedWeight(tiles, row_scales[:, 0].clone(), format.name, size_k)


def pack_two_level(
    format: str,
    codes: Tensor,
    scales: Tensor,
    super_scales: Tensor,
    minimums: Tensor | None = None,
    super_minimums: Tensor | None = None,
) -> PackedWeight:
    """A weight whose rows are whole tiles.

    Args:
        codes: uint8 [N, K], unsigned.
        scales, minimums: integers [N, groups]. The scales are signed if there are no minimums.
        super_scales, super_minimums: float16 [N, tiles].
    """
    found = find_format(format)
    if found.scale_type != "two_level":
        raise ValueError(f"{found.name} has no two-level scales")
    assert found.group_size is not None
    codes = _own_codes(codes, found)
    size_n, size_k = codes.shape
    if size_k % core.TILE_K:
        raise ValueError(f"{describe(codes)} cannot be a {found.name} weight")
    has_minimums = found.zero_kind is not None
    if not (minimums is not None) == (super_minimums is not None) == has_minimums:
        raise ValueError(f"{found.name} {'needs' if has_minimums else 'has no'} minimums")
    given = {"scales": (scales, super_scales), "minimums": (minimums, super_minimums)}
    lowest = 0 if has_minimums else -(1 << found.field_bits - 1)
    fields, supers = [], []
    for name, (integers, factors) in given.items():
        if integers is not None and factors is not None:
            _checked(name, integers, (size_n, size_k // found.group_size))
            fields.append(_integers(name, integers, lowest, lowest + (1 << found.field_bits) - 1))
            supers.append(_checked(f"super-{name}", factors, (size_n, size_k // core.TILE_K)))
            if factors.dtype != torch.float16:
                raise ValueError(f"the super-{name} must be float16, not {factors.dtype}")
    tiles = torch.ops.fpx.pack(codes, pack_records(fields, supers, found), found.name)
    return PackedWeight(tiles, tiles.new_ones(size_n, dtype=torch.float32), found.name, size_k)


def pack_nested(
    element: str, codes: Tensor, levels: Tensor, peaks: Tensor, means: Tensor
) -> PackedWeight:
    """A weight of a table's codes. The others are as `nested_records` takes them."""
    format = grouped_format(element, "nested", NESTED_GROUP, None)
    records = nested_records(levels, peaks, means)
    tiles = torch.ops.fpx.pack(_own_codes(codes, format), records, format.name)
    return PackedWeight(tiles, means.new_ones(len(codes)), format.name, codes.shape[1])


def _is_signed(format: core.Format) -> bool:
    return format.is_integer and format.lowest < 0


def _own_codes(codes: Tensor, format: core.Format) -> Tensor:
    """As fpx::pack takes them, with signed integers in two's complement."""
    if codes.dim() != 2:
        raise ValueError(f"the codes must be a matrix, not {describe(codes)}")
    if codes.dtype == torch.int8 and _is_signed(format):
        _require_range("codes", codes, int(format.lowest), int(format.largest))
        return codes.view(torch.uint8) & (1 << format.bits) - 1
    check_codes(codes, format.element)
    return codes ^ 1 << format.bits - 1 if _is_signed(format) else codes


def _checked(name: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    if values.shape != shape:
        raise ValueError(f"the {name} must have shape {[*shape]}, not {[*values.shape]}")
    if values.is_floating_point() and not values.float().isfinite().all():
        raise ValueError(f"the {name} hold NaN or Inf")
    return values


def _require_range(name: str, values: Tensor, lowest: int, highest: int) -> None:
    if values.numel() and (int(values.min()) < lowest or int(values.max()) > highest):
        raise ValueError(f"the {name} must lie between {lowest} and {highest}")


def _integers(name: str, values: Tensor, lowest: int, highest: int) -> Tensor:
    if values.is_floating_point():
        raise ValueError(f"the {name} must be integers, not {values.dtype}")
    _require_range(name, values, lowest, highest)
    return values.int()


def _zeros(
    base: core.Format,
    shape: tuple[int, int],
    zero_points: Tensor | None,
    offsets: Tensor | None,
    floor: core.Format,
) -> tuple[str | None, Tensor | None]:
    """Their kind, and float32 offsets or the zero points as fpx::pack takes them."""
    if (offsets is not None) != (base.zero_kind == "offset"):
        raise ValueError(f"{base.element} {'needs' if offsets is None else 'has no'} offsets")
    if zero_points is not None and not _is_signed(base):
        raise ValueError(f"{base.element} has no zero points")
    if offsets is not None:
        return "offset", _checked("offsets", offsets, shape).float()
    if zero_points is None:
        return None, None
    # GPTQ's readers add 1 to a zero point, which may take it one past the codes.
    _checked("zero points", zero_points, shape)
    signed = _integers("zero points", zero_points, 0, 1 << base.bits) + int(base.lowest)
    if not signed.any() and floor.zero_kind is None:
        return None, None
    if floor.zero_type == "float16" or (signed > torch.iinfo(torch.int8).max).any():
        return "zero_point", signed.half()
    return "zero_point", signed.to(torch.int8).view(torch.uint8)


def _order(group_indices: Tensor, size_k: int, group_size: int) -> Tensor | None:
    """The columns, sorted by their groups. None if they are already."""
    _checked("group indices", group_indices, (size_k,))
    in_runs = torch.arange(size_k, device=group_indices.device) // group_size
    groups, order = group_indices.long().sort(stable=True)
    if not torch.equal(groups, in_runs):
        raise ValueError(f"the group indices do not make groups of {group_size} columns")
    return None if torch.equal(group_indices.long(), in_runs) else order
