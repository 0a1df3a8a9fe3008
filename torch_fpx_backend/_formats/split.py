"""Cuts a packed weight into packed shards with the same values."""

import torch
from torch import Tensor

from .._layout import unpack
from .._native import core, find_format
from .packed_bytes import unguarded

_TILE = (core.TILE_N, core.TILE_K)


def cuts_between_tiles(dim: int, size: int) -> bool:
    return size % _TILE[dim] == 0


def repack_in_shards(packed: Tensor, format_name: str, dim: int, size: int, count: int) -> Tensor:
    """Packs each `size` rows or k on their own, and joins `count` of those along `dim`.

    Along K, `size` must be whole groups, or with two levels of scales whole tiles. Past the
    weight's end a shard has padding.
    """
    format = find_format(format_name)
    packed = unguarded(packed)
    if cuts_between_tiles(dim, size) and packed.shape[dim] * _TILE[dim] == size * count:
        return packed
    # fpx::pack takes one-byte scales as uint8.
    codes, *terms = (t.view(torch.uint8) if t.itemsize == 1 else t for t in unpack(packed, format))

    def cut(values: Tensor, index: int, group_size: int) -> Tensor:
        length = size // group_size if dim == 1 else size
        part = values[(slice(None),) * dim + (slice(index * length, (index + 1) * length),)]
        padding = (0, length - part.shape[1]) if dim == 1 else (0, 0, 0, length - len(part))
        return torch.nn.functional.pad(part, padding)

    shards = []
    for index in range(count):
        # Records are cut only along N, where a group's size plays no part.
        parts = [cut(term, index, format.group_size or 1) for term in terms]
        scales, zeros = (*parts, None, None)[:2]
        shards.append(torch.ops.fpx.pack(cut(codes, index, 1), scales, format.name, zeros))
    return torch.cat(shards, dim)
