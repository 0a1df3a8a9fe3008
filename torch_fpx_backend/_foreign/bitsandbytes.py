"""Reads bitsandbytes' NF4, FP4 and LLM.int8 weights, by the names in a layer's state dict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.json_objects import Json, check_limit, field, parse_object
from .._formats.casts import describe
from .._formats.elements import FLOATS
from .._formats.nested import NESTED_GROUP, nearest_levels, peaks_of
from .._formats.raw_packings import split_nibbles
from .._layout import signed_levels
from .._native import core, find_format
from .codes import Codes
from .lazy import Source
from .weight import Unsupported

_TABLES = {
    "weight.quant_state.bitsandbytes__nf4": "nf4",
    "weight.quant_state.bitsandbytes__fp4": "fp4_bnb",
}
_SCALES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
PARTS = {"SCB", *_TABLES, *(f"weight.{name}" for name in _SCALES)}
_LARGEST_STATE = 10_000

Parts = Mapping[str, Tensor]


def bitsandbytes_source(name: str, parts: dict[str, Tensor]) -> Source:
    """Takes its tensors out of `parts`."""
    own = {key: parts.pop(key) for key in parts.keys() & {*PARTS, "weight", "weight_format"}}
    size = sum(each.nbytes for each in own.values())
    if "weight" not in own:
        raise ValueError("the file has scales for it, but no weight")
    return _int8(name, own, size) if "SCB" in own else _four_bits(name, own, size)


def _part(parts: Parts, name: str, count: int, *dtypes: torch.dtype) -> Tensor:
    if name not in parts:
        raise ValueError(f"the file has no {name} for it")
    if parts[name].dtype not in dtypes or parts[name].shape != (count,):
        raise ValueError(f"its {name} must be {count} of {dtypes[0]}, not {describe(parts[name])}")
    return parts[name]


def _int8(name: str, parts: Parts, size: int) -> Source:
    codes, order = parts["weight"], parts.get("weight_format")
    if codes.dtype != torch.int8 or codes.dim() != 2 or not codes.numel():
        raise ValueError(f"its weight must be a matrix of int8, not {describe(codes)}")
    if order is not None and (order.numel() != 1 or order.float().any()):
        raise ValueError("its weight_format is a GPU's tiled order, which is not supported")
    peaks = _part(parts, "SCB", len(codes), *FLOATS)

    def read(rows: slice, device: torch.device) -> Codes:
        scales = peaks[rows, None].to(device, torch.float32) / 127
        return Codes.of("int8", codes.shape[1], codes[rows].to(device), scales)

    return Source(name, "LLM.int8", len(codes), codes.shape[1], size, read, False)


def _state(parts: Parts) -> tuple[str, Json]:
    names = [*parts.keys() & _TABLES.keys()]
    if len(names) != 1:
        raise ValueError(f"it must have one weight.quant_state, not {len(names)}")
    text = parts[names[0]]
    check_limit("bytes in its quant_state", text.nbytes, _LARGEST_STATE)
    state = parse_object(bytes(text.flatten().view(torch.uint8).tolist()), "its quant_state")
    return _TABLES[names[0]], state


def _block_size(state: Json, key: str) -> int:
    if not 0 < (size := field(state, key, int, 0)) < 2**31:
        raise ValueError(f"its quant_state has no valid {key}")
    return size


def _four_bits(name: str, parts: Parts, size: int) -> Source:
    element, state = _state(parts)
    shape, block = field(state, "shape", list, []), _block_size(state, "blocksize")
    # quant_storage may have given the bytes a float dtype.
    data = parts["weight"].flatten().view(torch.uint8)
    is_matrix = len(shape) == 2 and all(type(each) is int and each > 0 for each in shape)
    if not is_matrix or len(data) != (math.prod(shape) + 1) // 2:
        raise ValueError(f"its weight has {len(data)} bytes, but its quant_state says {shape}")
    size_n, size_k = shape
    table = _part(parts, "weight.quant_map", 16, *FLOATS).cpu()
    if not torch.allclose(
        table.float(), table.float().new_tensor(find_format(element).table), 1e-6, 0
    ):
        raise ValueError(f"its weight.quant_map is not the table of {element[:3].upper()}")
    count = -(-size_n * size_k // block)
    is_nested = "nested_blocksize" in state or "weight.nested_absmax" in parts
    absmax = _part(parts, "weight.absmax", count, *((torch.uint8,) if is_nested else FLOATS))
    nesting = _nesting(parts, state, count) if is_nested else None
    group = math.gcd(size_k, block)
    note = "its blocks cross the rows, so its groups are shorter" * (group < block)
    peaks = None
    if nesting is not None and not note and block <= NESTED_GROUP:
        try:
            peaks = nesting.exact_peaks(absmax, block, size_k)
        except Unsupported as reason:
            note = f"its twice quantized scales are held as float32 ({reason})"

    def read(rows: slice, device: torch.device) -> Codes:
        start, stop = rows.start * size_k, rows.stop * size_k
        codes = split_nibbles(data[start // 2 : (stop + 1) // 2].to(device), high_first=True)
        codes = codes[start % 2 :][: stop - start].view(-1, size_k)
        blocks = (
            torch.arange(start, stop, group, device=absmax.device).view(len(codes), -1) // block
        )
        scales, others = absmax[blocks], {}
        if nesting is not None:
            stored, outer = scales.long(), blocks // nesting.block
            scales = nesting.levels[stored] * nesting.spans[outer] + nesting.mean
            if peaks is not None:
                others["levels"] = nearest_levels(nesting.levels)[stored].to(device)
                others["peaks"] = peaks[outer[:, :: core.TILE_K // block]].to(device)
                others["means"] = scales.new_full((len(codes), 1), nesting.mean, device=device)
        return Codes.of(element, group, codes, scales.to(device), None, **others)

    return Source(name, element[:3].upper(), size_n, size_k, size, read, False, note)


@dataclass(frozen=True)
class _Nesting:
    """Scale j is levels[absmax[j]] * spans[j // block] + mean."""

    levels: Tensor
    spans: Tensor
    mean: float
    block: int

    def exact_peaks(self, absmax: Tensor, group: int, size_k: int) -> Tensor:
        """For each span. Raises Unsupported unless a `_dq` format holds the very same scales."""
        if group != NESTED_GROUP:
            raise Unsupported(f"its blocks are not {NESTED_GROUP} long")
        if size_k % core.TILE_K or self.block * group % core.TILE_K:
            raise Unsupported(f"its rows or nested blocks are no multiple of {core.TILE_K} long")
        is_ours = torch.isin(self.levels, signed_levels(self.levels.device))
        if not is_ours[absmax.int()].all():
            raise Unsupported("one has the level 0, or nested_quant_map is unusual")
        if (peaks := peaks_of(self.spans, self.mean)) is None:
            raise Unsupported("float16 does not hold the original weights")
        return peaks


def _nesting(parts: Parts, state: Json, count: int) -> _Nesting:
    block, mean = (
        _block_size(state, "nested_blocksize"),
        field(state, "nested_offset", float, math.nan),
    )
    if not abs(mean) <= torch.finfo(torch.float32).max:
        raise ValueError("its quant_state has no valid nested_offset")
    levels = _part(parts, "weight.nested_quant_map", 256, *FLOATS).float()
    spans = _part(parts, "weight.nested_absmax", -(-count // block), *FLOATS).float()
    if not levels.isfinite().all():
        raise ValueError("its weight.nested_quant_map holds NaN or Inf")
    return _Nesting(levels, spans, mean, block)
