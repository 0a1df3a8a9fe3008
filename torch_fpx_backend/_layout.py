"""Reads and writes the packed layout of codegen/device/common/layout.h with torch's own ops."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._native import core

_BATCH_TILES = 4096
SCALE_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "int4": torch.int8,
    "int8": torch.int8,
    "float16": torch.float16,
    "float32": torch.float32,
}


def unpack(tiles: Tensor, format: core.Format) -> list[Tensor]:
    """The [N, K] codes, then the format's `group_terms`. All are padded to whole tiles."""
    byte_indices, shifts, _ = _tables(format, tiles.device)
    codes = tiles.new_zeros(*tiles.shape[:2], core.TILE_N * core.TILE_K)
    for bit in range(format.bits):
        codes |= (tiles[..., byte_indices[bit]] >> shifts[bit] & 1) << bit
    if format.is_integer and format.lowest < 0:  # A tile has their sign bits inverted.
        codes ^= 1 << (format.bits - 1)
    return [_as_rows(codes), *group_terms(tiles, format)]


def group_terms(tiles: Tensor, format: core.Format) -> list[Tensor]:
    """The block scales and then the zeros, as far as the format has them. Each is [N, groups].

    A format with two-level or nested scales has only the bytes of each row's records.
    """
    _, scales, zeros = tiles.tensor_split([format.scales_offset, format.zeros_offset], -1)
    if format.scale_type == "nested":
        zeros = zeros.unflatten(2, (-1, 4)).repeat_interleave(core.MEAN_ROWS, 2).flatten(2)
    elif format.zero_type == "int4":
        nibbles = torch.stack([zeros << 4, zeros], -1).flatten(2)
        zeros = (nibbles.view(torch.int8) >> 4).view(torch.uint8)
    parts = scales, zeros
    if format.field_bits:
        by_row = [part.unflatten(2, (core.TILE_N, part.shape[2] // core.TILE_N)) for part in parts]
        return [_as_rows(torch.cat(by_row, -1).flatten(2))]
    kinds = zip(parts, (format.scale_type, format.zero_type), strict=True)
    return [_as_rows(part).view(SCALE_DTYPES[kind]) for part, kind in kinds if kind]


def group_values(terms: list[Tensor], format: core.Format) -> list[Tensor]:
    """The float32 block scales and zeros that these `group_terms` stand for."""
    if not format.field_bits:
        return [term.float() for term in terms]
    size_n, width = terms[0].shape
    records = terms[0].view(size_n, width // format.record_bytes, format.record_bytes)
    if format.scale_type == "nested":
        peaks, means = records.view(torch.float16)[..., :1], records.view(torch.float32)[..., 1:]
        levels = signed_levels(records.device)[records[..., 2:4].int()]
        return [(levels * (peaks.float() - means).abs() + means).flatten(1)]
    count, bias, starts = _record_fields(format)
    supers = records[..., : 2 * count].contiguous().view(torch.float16).float()
    bits = torch.tensor(starts, device=records.device)
    wide = pad(records, (0, 1)).int()
    windows = wide[..., bits // 8] | wide[..., bits // 8 + 1] << 8
    fields = (windows >> bits % 8 & (1 << format.field_bits) - 1) - bias
    scales, *minimums = (fields.unflatten(-1, (count, -1)) * supers[..., None]).unbind(2)
    return [scales.flatten(1), *(-each.flatten(1) for each in minimums)]


def signed_levels(device: torch.device) -> Tensor:
    """What each byte of a nested scale stands for."""
    levels = torch.tensor(core.LEVELS, dtype=torch.float32, device=device)
    return torch.cat([levels, -levels])


def pack_records(fields: list[Tensor], supers: list[Tensor], format: core.Format) -> Tensor:
    """A two-level format's `group_terms`, from its scales and any minimums.

    Each has int32 `fields` for the groups of whole tiles, and float16 `supers` for those tiles.
    """
    count, bias, starts = _record_fields(format)
    shape = (*supers[0].shape, len(starts) // count)
    stored = torch.cat([each.reshape(shape) for each in fields], -1) + bias
    records = stored.new_zeros(*shape[:2], format.record_bytes + 1, dtype=torch.uint8)
    records[..., : 2 * count] = torch.stack(supers, -1).view(torch.uint8)
    for index, start in enumerate(starts):
        window = stored[..., index] << start % 8
        records[..., start // 8] |= (window & 0xFF).byte()
        records[..., start // 8 + 1] |= (window >> 8).byte()
    return records[..., :-1].flatten(1)


def _record_fields(format: core.Format) -> tuple[int, int, range]:
    """How many float16 a record starts with, its integers' bias, and the first bit of each."""
    count = 1 if format.zero_kind is None else 2
    bits = count * core.TILE_K // (format.group_size or 1) * format.field_bits
    bias = 1 << format.field_bits - 1 if format.zero_kind is None else 0
    return count, bias, range(16 * count, 16 * count + bits, format.field_bits)


def order_tiles(order: Tensor, format: core.Format) -> Tensor:
    """The last row of tiles of a permuted weight, whose stored column k is column order[k]."""
    k_tiles = -(-len(order) // core.TILE_K)
    stored = (order ^ torch.arange(len(order), device=order.device)).int().view(torch.uint8)
    return pad(stored, (0, k_tiles * format.tile_bytes - len(stored))).view(1, k_tiles, -1)


def stored_order(tiles: Tensor, size_k: int) -> Tensor:
    """The inverse of order_tiles, from all the weight's tiles."""
    stored = tiles[-1].flatten()[: 4 * size_k].clone().view(torch.int32)
    return stored ^ torch.arange(size_k, device=tiles.device)


def dequantize_with_aten(out: Tensor, codes: Tensor, scales: Tensor, format_index: int) -> None:
    """The last resort, where our kernel is wrong on a GPU."""
    format = _all_formats()[format_index]
    *_, values = _tables(format, codes.device)
    step = max(1, _BATCH_TILES // codes.shape[1])
    for first in range(0, len(codes), step):
        rows = slice(first * core.TILE_N, (first + step) * core.TILE_N)
        size_n, size_k = out[rows].shape
        unpacked, *terms = (each[:size_n] for each in unpack(codes[first : first + step], format))
        weights = values[unpacked.int()].unflatten(1, (-1, format.group_size or core.TILE_K))
        row_scales = scales[rows].view(torch.float32)[:, None, None]
        terms = [term[..., None] for term in group_values(terms, format)]
        block_scales, *zeros = terms or [weights.new_ones(())]
        if format.zero_kind == "offset":
            weights = torch.addcmul(zeros[0], weights, block_scales) * row_scales
        else:
            weights = (weights - zeros[0] if zeros else weights) * (block_scales * row_scales)
        out[rows].copy_(weights.flatten(1)[:, :size_k])


_all_formats = cache(core.all_formats)


@cache
def _tables(format: core.Format, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each bit of each code of a tile, its byte and its shift; and the values of all codes."""
    positions = torch.tensor(core.code_bit_positions(format), device="cpu").view(format.bits, -1)
    codes = torch.arange(1 << format.bits, dtype=torch.uint8, device="cpu")
    values = torch.ops.fpx.decode(codes, format.name).to(device)
    return (positions // 8).to(device), (positions % 8).byte().to(device), values


def _as_rows(tiles: Tensor) -> Tensor:
    by_row: Tensor = tiles.unflatten(2, (core.TILE_N, -1)).transpose(1, 2)
    # Always a copy, as a file's bytes need not be aligned for a wider dtype.
    return by_row.clone(memory_format=torch.contiguous_format).flatten(2).flatten(0, 1)
