"""A tensor that stands for a file's quantized weight, and has no values until it is placed.

transformers and diffusers turn a file's tensors into a model's by splitting, joining, stacking and
transposing them. Run on these stand-ins, their own code tells us where each stored row goes.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._native import core
from .._torch_private import make_wrapper_subclass, no_torch_function, tree_leaves, tree_map_only
from .codes import Codes

aten = torch.ops.aten

ROW_BITS = 32
_COPIES = {aten.alias, aten.clone, aten.detach, aten._to_copy}
_VIEWS = {aten.view, aten._unsafe_view, aten.squeeze}
# These only move elements, and leave an axis in order if they leave its size.
_MOVES = {
    *(aten.cat, aten.stack, aten.split, aten.split_with_sizes, aten.unbind, aten.slice),
    *(aten.select, aten.index, aten.index_select, aten.t, aten.transpose, aten.permute),
    aten.unsqueeze,
}
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Source:
    """A quantized matrix of a file."""

    name: str
    kind: str  # for the report
    size_n: int
    size_k: int
    nbytes: int
    read: Callable[[slice, torch.device], Codes]
    is_read_whole: bool = True  # whether `read` ignores the slice, and gives all rows
    note: str = ""  # why it will take more memory than in the file
    number: int = field(default_factory=_numbers.__next__)


@dataclass(frozen=True)
class Rows:
    """Which stored rows a tensor is made of."""

    ids: Tensor  # its shape, with 1 for K. Each is a source's number above ROW_BITS, and a row
    axis: int  # of K
    tiles: Tensor | None = None  # the order of the tiles along K, if it has changed


Reader = Callable[["LazyWeight"], Tensor]  # gives float32 values


class LazyWeight(Tensor):
    """It has `rows`, or else is the result of an operation that only dense values allow."""

    sources: dict[int, Source]
    rows: Rows | None
    compute: Callable[[Reader], Tensor]

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, shape: Any, sources: dict[int, Source], rows: Rows | None) -> "LazyWeight":
        self: LazyWeight = make_wrapper_subclass(cls, shape, dtype=torch.float32, device="cpu")
        self.sources, self.rows = sources, rows
        return self

    @classmethod
    def of(cls, source: Source) -> "LazyWeight":
        ids = torch.arange(source.size_n, device="cpu")[:, None] + (source.number << ROW_BITS)
        return cls((source.size_n, source.size_k), {source.number: source}, Rows(ids, 1))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({[*self.shape]})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        sources = {number: s for each in inputs for number, s in each.sources.items()}
        if op._schema.is_mutable:
            name = next(iter(sources.values())).name
            raise ValueError(f"{name} is quantized, and its conversion needs {op}")
        if op.overloadpacket in _COPIES:
            same = cls(inputs[0].shape, sources, inputs[0].rows)
            vars(same).update(vars(inputs[0]))
            return same
        result = op(*tree_map_only(Tensor, _on_meta, args), **kwargs)
        shapes = [each.shape for each in _listed(result)]
        found = _follow_rows(op, args, kwargs, inputs, shapes)
        outputs = [
            cls(shape, sources, found[i] if found else None) for i, shape in enumerate(shapes)
        ]

        def compute(index: int) -> Callable[[Reader], Tensor]:
            return lambda read: _listed(op(*tree_map_only(cls, read, args), **kwargs))[index]

        for index, output in enumerate(() if found else outputs):
            output.compute = compute(index)
        return outputs[0] if isinstance(result, Tensor) else outputs


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [*result]


def _follow_rows(
    op: Any, args: Any, kwargs: Any, inputs: list[LazyWeight], shapes: list[torch.Size]
) -> list[Rows] | None:
    """For each result. None if the operation does not keep the rows whole."""
    rows = inputs[0].rows
    if rows is None or any(each.rows is None or each.rows.tiles is not None for each in inputs):
        return None
    size_k = inputs[0].shape[rows.axis]
    if op.overloadpacket in _VIEWS:
        (shape,) = shapes
        keeps_rows = rows.axis == rows.ids.dim() - 1 and shape[-1:] == (size_k,)
        return [Rows(rows.ids.reshape(*shape[:-1], 1), len(shape) - 1)] if keeps_rows else None
    indexed = [each is not None for each in args[1]] if op.overloadpacket is aten.index else []
    if indexed == [False, True] and rows.axis == 1:
        return _moved_tiles(rows, args[1][1], size_k)
    is_mixed = isinstance(args[0], list | tuple) and len(args[0]) != len(inputs)
    if op.overloadpacket not in _MOVES or is_mixed:
        return None
    try:
        results = _listed(op(*tree_map_only(LazyWeight, lambda x: x.rows.ids, args), **kwargs))
    except (IndexError, RuntimeError):  # It reaches into K.
        return None
    found = []
    for ids, shape in zip(results, shapes, strict=False):
        changed = [axis for axis, size in enumerate(shape) if ids.shape[axis] != size]
        if [(ids.shape[axis], shape[axis]) for axis in changed] != [(1, size_k)]:
            return None
        found.append(Rows(ids, changed[0]))
    return found if len(found) == len(shapes) else None


def _moved_tiles(rows: Rows, columns: Tensor, size_k: int) -> list[Rows] | None:
    if columns.shape != (size_k,) or size_k % core.TILE_K:
        return None
    tiles = columns[:: core.TILE_K] // core.TILE_K
    whole = (tiles[:, None] * core.TILE_K + torch.arange(core.TILE_K, device="cpu")).flatten()
    return [replace(rows, tiles=tiles)] if torch.equal(whole, columns) else None
