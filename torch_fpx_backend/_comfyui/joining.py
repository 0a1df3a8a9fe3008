"""ComfyUI joins and reorders the rows of a file with diffusers' names. Here they stay packed."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.messages import printable
from .._foreign.lazy import ROW_BITS
from .._native import core, find_format
from .._weight import dense_values, is_packed_matrix, standalone

Tensors = dict[str, Tensor]
Run = tuple[Tensor, int, int]  # a matrix, and the start and end of some of its rows


def converted(tensors: Tensors, convert: Callable[[Tensors], Tensors | None]) -> Tensors | None:
    """`convert` writes into what it is given, so it gets each matrix as a column of row ids."""
    matrices: dict[int, Tensor] = {}
    stand_ins = {**tensors}
    for number, (name, each) in enumerate(tensors.items(), 1):
        if each.dim() == 2:
            matrices[number] = each
            stand_ins[name] = torch.arange(len(each))[:, None] + (number << ROW_BITS)
    if (results := convert(stand_ins)) is None:
        return None
    return {
        name: _joined(_runs(name, each[:, 0], matrices)) if each.dim() == 2 else each
        for name, each in results.items()
    }


def _runs(name: str, ids: Tensor, matrices: dict[int, Tensor]) -> list[Run]:
    runs = []
    for run in ids.tensor_split((ids.diff() != 1).nonzero()[:, 0] + 1):
        number, start = divmod(int(run[0]), 1 << ROW_BITS)
        if number not in matrices or start + len(run) > len(matrices[number]):
            raise ValueError(f"the file lacks a part of {printable(name)}")
        runs.append((matrices[number], start, start + len(run)))
    return runs


def _joined(runs: list[Run]) -> Tensor:
    first = runs[0][0]
    if len(runs) == 1 and runs[0][1:] == (0, len(first)):
        return first
    tiles = [
        (each.codes[start // core.TILE_N : end // core.TILE_N], each.scales[start:end])
        for each, start, end in runs
        if is_packed_matrix(each) and start % core.TILE_N == end % core.TILE_N == 0
    ]
    layouts = {(each.format, each.depth) for each, *_ in runs if is_packed_matrix(each)}
    if len(tiles) == len(runs) and len(layouts) == 1:
        ((format, size_k),) = layouts
        if not find_format(format).is_permuted:
            codes, scales = map(torch.cat, zip(*tiles, strict=True))
            return standalone(codes, scales, format, size_k, first.dtype)
    return torch.cat([dense_values(each)[start:end] for each, start, end in runs])
