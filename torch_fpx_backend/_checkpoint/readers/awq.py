"""Reads AWQ's gemm version: 4-bit codes and zero points, both packed along N."""

import torch
from torch import Tensor

from ..._foreign.codes import Codes, bit_fields
from ..._formats.elements import FLOATS
from .gptq import group_size, matrix_of
from .stored_weight import StoredWeight, ceil_div

# From the lowest, a word's nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7.
_NIBBLE_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


def is_awq(parts: dict[str, Tensor]) -> bool:
    """GPTQ has the same names, but a column of qweight for each column of scales."""
    return 8 * matrix_of(parts, "qweight").shape[1] == matrix_of(parts, "scales").shape[1]


def shape_of(parts: dict[str, Tensor]) -> tuple[int, int]:
    size_k, words = matrix_of(parts, "qweight").shape
    return 8 * words, size_k


def read_awq(weight: StoredWeight) -> Codes:
    weight.check_producer("packed", "awq")
    words, zeros = (weight.take(name, torch.int32) for name in ("qweight", "qzeros"))
    scales = weight.take("scales", *FLOATS)
    size = group_size(weight, scales)
    count, width = ceil_div(weight.size_k, size), ceil_div(weight.size_n, 8)
    weight.check_shape("qweight", words, weight.size_k, width)
    weight.check_shape("qzeros", zeros, count, width)
    weight.check_shape("scales", scales, count, weight.size_n)
    return Codes.of("int4", size, _rows(words), scales.T, zero_points=_rows(zeros))


def _rows(words: Tensor) -> Tensor:
    # Transposing the words moves an eighth as many elements.
    nibbles: Tensor = bit_fields(words.T, 4).unflatten(1, (-1, 8)).transpose(1, 2)
    return nibbles[:, _NIBBLE_OF_ROW].flatten(0, 1)
