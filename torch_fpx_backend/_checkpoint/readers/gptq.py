"""Reads GPTQ: a stream of codes down K, zero points along N, and a group for each column."""

import torch
from torch import Tensor

from ..._foreign.codes import Codes, bit_fields
from ..._formats.casts import describe
from ..._formats.elements import FLOATS
from .stored_weight import WIDTHS, StoredWeight, ceil_div

PARTS = {"qweight", "qzeros", "scales", "g_idx"}
_WORDS = (torch.int32, torch.int16, torch.int8, torch.int64)  # GPTQModel's pack_dtype


def shape_of(parts: dict[str, Tensor]) -> tuple[int, int]:
    """Without g_idx, the zero points tell how wide a code is."""
    words, zeros = (matrix_of(parts, name) for name in ("qweight", "qzeros"))
    if "g_idx" in parts:
        return words.shape[1], parts["g_idx"].numel()
    bits = max(1, 8 * zeros[0].nbytes // words.shape[1])
    return words.shape[1], 8 * words[:, 0].nbytes // bits


def matrix_of(parts: dict[str, Tensor], name: str) -> Tensor:
    if name not in parts:
        raise ValueError(f"the file has no {name} for it")
    if parts[name].dim() != 2 or not parts[name].numel():
        raise ValueError(f"its {name} must be a matrix, not {describe(parts[name])}")
    return parts[name]


def read_gptq(weight: StoredWeight) -> Codes:
    weight.check_producer("packed", "gptq")
    words = weight.take("qweight", *_WORDS)
    zeros, scales = weight.take("qzeros", words.dtype), weight.take("scales", *FLOATS)
    bits = _bits(weight, words, zeros)
    indices = weight.take_group_indices("g_idx")
    size = group_size(weight, scales, indices)
    count = ceil_div(weight.size_k, size)
    weight.check_shape("scales", scales, count, weight.size_n)
    weight.check_shape("qzeros", zeros, count, ceil_div(weight.size_n * bits, 8 * words.itemsize))
    indices = weight.unless_in_order("g_idx", indices, size)
    codes = bit_fields(words.T, bits)[:, : weight.size_k]
    points = _zero_points(weight, zeros, bits)
    return Codes.of(f"int{bits}", size, codes, scales.T, indices, zero_points=points.T)


def _bits(weight: StoredWeight, words: Tensor, zeros: Tensor) -> int:
    def shape(bits: int) -> tuple[int, int]:
        return ceil_div(weight.size_k * bits, 8 * words.itemsize), weight.size_n

    stated = weight.scheme.bits
    found = [bits for bits in WIDTHS if words.shape == shape(bits) and stated in (None, bits)]
    if len(found) > 1:
        raise ValueError("its shape fits several widths; put the config.json beside the file")
    if not found:
        raise weight.misfit("qweight", words, f"{[*shape(stated or 4)]} for int{stated or 4}")
    return found[0]


def group_size(weight: StoredWeight, scales: Tensor, indices: Tensor | None = None) -> int:
    """Where the config does not give it, the first group or the count of groups does."""
    if weight.scheme.block is not None:
        return weight.scheme.block[1] or weight.size_k
    if indices is not None:
        return max(1, int((indices == 0).sum()))
    if scales.dim() != 2 or not len(scales) or weight.size_k % len(scales):
        raise ValueError("its groups have no evident size; put the config.json beside the file")
    return weight.size_k // len(scales)


def _zero_points(weight: StoredWeight, zeros: Tensor, bits: int) -> Tensor:
    """Version 1 stores them minus 1, and writers differ in what that makes of a zero."""
    convention, mask = weight.scheme.zeros, (1 << bits) - 1
    if convention == "words" and bits in (2, 4, 8):
        # A zero has borrowed from the next field, so the 1 goes back into the whole word.
        zeros = zeros + ((1 << 8 * zeros.itemsize) - 1) // mask
        convention = "plain"
    points = bit_fields(zeros, bits)[:, : weight.size_n]
    points = points if convention == "plain" else points + 1 & mask
    middle = 1 << bits - 1
    if weight.scheme.symmetric and any((points == middle + step).all() for step in (-1, 1)):
        raise ValueError(
            "it is symmetric, but its qzeros are off by one, so the config's checkpoint_format "
            "is wrong"
        )
    return points
