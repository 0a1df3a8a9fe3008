"""Reads the rows that a lazy weight stands for, and packs them in our layout a batch at a time."""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from .._base.form import Form
from .._base.messages import blaming
from .._formats.packed_weight import PackedWeight
from .._native import core
from .._ops import packed_shape
from .codes import SUPER_BLOCK, Codes, check_alike, join_rows
from .lazy import ROW_BITS, LazyWeight, Source
from .weight import Unsupported

_BATCH = 1 << 24  # weights. Unpacked, each takes a few bytes
_PERMUTED = "its columns are permuted, which no kernel for experts can undo"


class Packer:
    def __init__(self) -> None:
        # A fused tensor serves several layers in a row, and a fused layer reads several tensors.
        self._read_whole = lru_cache(3)(lambda source, device: source.read(slice(None), device))

    def pack(self, weight: LazyWeight, form: Form, device: torch.device) -> PackedWeight:
        """`weight` has the shape of `form`. Raises Unsupported if it must be dense."""
        rows = weight.rows
        if form.kind == "conv":
            raise Unsupported("a convolution is packed in another order")
        if rows is None:
            raise Unsupported("its blocks do not follow the model's rows")
        if rows.axis != form.axes[-1]:
            raise Unsupported("its groups run along the outputs")
        matrices = rows.ids.permute(form.axes).reshape(-1, form.out_features)
        batches = [ids for matrix in matrices for ids in _batches(matrix, form.in_features)]
        first = self._gather(weight, batches[0], device)
        if first.group_indices is not None:
            if form.kind == "experts" or rows.tiles is not None:
                raise Unsupported(_PERMUTED)
            batches = [matrices[0]]  # The permutation is stored once, after all rows.
        elif len(batches) > 1:
            first = first.rows(torch.zeros(1, dtype=torch.long, device=device))

        def pack_batch(ids: Tensor, like: str | None = None) -> PackedWeight:
            is_first = len(batches) == 1 and len(ids) == len(first.arrays["codes"])
            codes = first if is_first else self._gather(weight, ids, device)
            check_alike(first, codes)
            with blaming(_names(weight, ids)):
                return codes.pack(like)

        packed = [*map(pack_batch, batches)]
        # The smallest exact format depends on the scales, and all rows need the same one.
        while len(formats := {each.format for each in packed}) > 1:
            widest = max(sorted(formats), key=lambda name: math.prod(packed_shape(name, 1, 1)))
            packed = [
                each if each.format == widest else pack_batch(ids, widest)
                for ids, each in zip(batches, packed, strict=True)
            ]
            if {each.format for each in packed} == formats:
                raise Unsupported("its rows need different formats")
        return _join(packed, form, rows.tiles)

    def dense(self, weight: LazyWeight, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (rows := weight.rows) is None:
            cpu = torch.device("cpu")
            values = weight.compute(lambda each: self.dense(each, torch.float32, cpu))
            return values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        size_k, ids = weight.shape[rows.axis], rows.ids.movedim(rows.axis, -1)
        out = torch.empty(ids.numel(), size_k, dtype=dtype, device=device)
        for batch, slot in zip(_batches(ids.flatten(), size_k), _batches(out, size_k), strict=True):
            for source, places, codes in self._parts(weight, batch, device):
                with blaming(source.name):
                    values = codes.values()
                    if not values.isfinite().all():
                        raise ValueError("its scales hold NaN or Inf")
                slot[places] = values.to(dtype)
        if rows.tiles is not None:
            out = out.unflatten(1, (-1, core.TILE_K))[:, rows.tiles]
        return out.view(*ids.shape[:-1], size_k).movedim(-1, rows.axis).contiguous()

    def _gather(self, weight: LazyWeight, ids: Tensor, device: torch.device) -> Codes:
        _, places, parts = zip(*self._parts(weight, ids, device), strict=True)
        return _pick(join_rows(parts), torch.cat(places).argsort())

    def _parts(
        self, weight: LazyWeight, ids: Tensor, device: torch.device
    ) -> Iterator[tuple[Source, Tensor, Codes]]:
        """Each source's rows, with their places among the ids."""
        numbers = ids >> ROW_BITS
        for number in numbers.unique().tolist():
            source, (places,) = weight.sources[number], (numbers == number).nonzero(as_tuple=True)
            rows = ids[places] - (number << ROW_BITS)
            with blaming(source.name):
                if source.is_read_whole:
                    codes = self._read_whole(source, device)
                else:
                    first, last = map(int, rows.aminmax())
                    codes = source.read(slice(first, last + 1), device)
                    rows -= first
            yield source, places, _pick(codes, rows)


def stored_bytes(weight: LazyWeight) -> int:
    """Its share of the file."""
    sources = weight.sources.values()
    count = sum(each.size_n * each.size_k for each in sources)
    return sum(each.nbytes for each in sources) * weight.numel() // count


def _names(weight: LazyWeight, ids: Tensor) -> str:
    numbers = (ids >> ROW_BITS).unique().tolist()
    return " or ".join(dict.fromkeys(weight.sources[number].name for number in numbers))


def _batches(rows: Tensor, size_k: int) -> tuple[Tensor, ...]:
    """Each is whole tiles, and whole blocks even where those cross the rows."""
    return torch.split(rows, max(1, _BATCH // size_k // SUPER_BLOCK) * SUPER_BLOCK)


def _pick(codes: Codes, rows: Tensor) -> Codes:
    first = int(rows[0])
    if torch.equal(rows, torch.arange(first, first + len(rows), device="cpu")):
        return codes.rows(slice(first, first + len(rows)))
    return codes.rows(rows.to(codes.arrays["codes"].device))


def _join(packed: list[PackedWeight], form: Form, tiles: Tensor | None) -> PackedWeight:
    codes = packed[0].codes if len(packed) == 1 else torch.cat([each.codes for each in packed])
    scales = [each.scales for each in packed]
    if form.kind == "experts":  # Each matrix starts a new tile.
        scales = [torch.nn.functional.pad(each, (0, -len(each) % core.TILE_N)) for each in scales]
    codes = codes if tiles is None else codes[:, tiles].contiguous()
    return packed[0]._replace(codes=codes, scales=torch.cat(scales))
