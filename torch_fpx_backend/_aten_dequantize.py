"""Dequantizes with torch's own ops: the last resort, where our kernel is wrong on a GPU."""

from functools import cache

import torch
from torch import Tensor

from ._native import core

_BATCH_TILES = 4096


@cache
def _tables(format: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each bit of each code of a tile, its byte and its shift; and the values of all codes."""
    found = core.find_format(format)
    positions = torch.tensor(core.code_bit_positions(found), device="cpu").view(found.bits, -1)
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    values = torch.ops.fpx.decode(every_byte[: 1 << found.bits], format)
    block_scales = every_byte.view(torch.float8_e4m3fn).float()
    shifts = (positions % 8).byte()
    return (
        (positions // 8).to(device),
        shifts.to(device),
        values.to(device),
        block_scales.to(device),
    )


def dequantize_with_aten(out: Tensor, codes: Tensor, scales: Tensor, format_index: int) -> None:
    format = core.formats()[format_index]
    byte_indices, shifts, values, block_scales = _tables(format.name, codes.device)
    step = max(1, _BATCH_TILES // codes.shape[1])
    for first in range(0, len(codes), step):
        tiles = codes[first : first + step]
        unpacked = tiles.new_zeros(*tiles.shape[:2], byte_indices.shape[1])
        for bit in range(format.bits):
            unpacked |= (tiles[..., byte_indices[bit]] >> shifts[bit] & 1) << bit

        rows = slice(first * core.TILE_ROWS, (first + step) * core.TILE_ROWS)
        part = out[rows]
        factors = scales[rows].view(torch.float32)[:, None]
        if format.block_size is not None:
            scale_bytes = tiles[..., -unpacked.shape[2] // format.block_size :]
            each = block_scales[scale_bytes.int()].repeat_interleave(format.block_size, -1)
            factors = factors * _as_rows(each, part.shape)
        part.copy_(_as_rows(values[unpacked.int()], part.shape) * factors)


def _as_rows(tiles: Tensor, shape: torch.Size) -> Tensor:
    padded: Tensor = (
        tiles.unflatten(2, (core.TILE_ROWS, -1)).transpose(1, 2).flatten(2).flatten(0, 1)
    )
    return padded[: shape[0], : shape[1]]
