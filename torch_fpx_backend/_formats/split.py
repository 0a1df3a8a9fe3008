"""Cuts a packed weight into packed shards with the same values."""

import torch
from torch import Tensor

from .._layout import unpack
from .._native import core, find_format
from .packed_bytes import unguarded


def cuts_between_tiles(dim: int, size: int) -> bool:
    return size % (core.TILE_N, core.TILE_K)[dim] == 0


def repack_in_shards(packed: Tensor, format_name: str, dim: int, size: int, count: int) -> Tensor:
    """Packs each `size` rows or k on their own, and joins `count` of those along `dim`.

    Along K, `size` must be whole groups, of a format with one level of scales. Past the weight's
    end a shard has padding.
    """
    format = find_format(format_name)
    packed = unguarded(packed)
    # fpx::pack takes one-byte scales as uint8.
    codes, *terms = (t.view(torch.uint8) if t.itemsize == 1 else t for t in unpack(packed, format))

    if format.scale_type == "nested" and size % core.MEAN_ROWS:
        means = terms[0].view(torch.float32)[:, 1::2]
        if len(means[means != 0].unique()) > 1:
            raise ValueError(
                f"this {format.name} weight joins several tensors, so a shard must have a multiple "
                f"of {core.MEAN_ROWS} rows, not {size}"
            )

    def cut(values: Tensor, index: int, group_size: int) -> Tensor:
        length = size // group_size if dim == 1 else size
        part = values[(slice(None),) * dim + (slice(index * length, (index + 1) * length),)]
        padding = (0, length - part.shape[1]) if dim == 1 else (0, 0, 0, length - len(part))
        return torch.nn.functional.pad(part, padding)

    shards = []
    for index in range(count):
        parts = [cut(term, index, format.group_size or 1) for term in terms]
        scales, zeros = (*parts, None, None)[:2]
        shards.append(torch.ops.fpx.pack(cut(codes, index, 1), scales, format.name, zeros))
    return torch.cat(shards, dim)
