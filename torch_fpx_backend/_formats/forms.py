"""Turns a module's weight into a packed matrix, and back."""

import math

import torch
from torch import Tensor

from .._base.form import Form
from .._native import core
from .._ops import packed_shape
from .packed_weight import PackedWeight
from .rounding import RoundedWeight, round_weight


def round_in_form(
    weight: Tensor, form: Form, format: core.Format, search: bool, batch: int | None = None
) -> RoundedWeight:
    ordered = weight.permute(form.axes)
    if form.kind != "experts":
        return round_weight(ordered.flatten(1), format, search, batch)
    # One at a time, so that each gets the bits of a linear layer, and no stack is copied.
    codes, scales, *_ = empty_weight(form, format.name, weight.device)
    errors = norms = 0.0
    slots = zip(codes.chunk(len(ordered)), scales.zero_().chunk(len(ordered)), strict=True)
    for matrix, (own_codes, own_scales) in zip(ordered, slots, strict=True):
        rounded = round_weight(matrix, format, search, batch)
        own_codes.copy_(rounded.codes)
        own_scales[: len(matrix)] = rounded.scales
        errors, norms = errors + rounded.squared_error, norms + rounded.squared_norm
    return RoundedWeight(codes, scales, errors, norms)


def empty_weight(form: Form, format: str, device: torch.device | str = "meta") -> PackedWeight:
    shape = packed_shape(format, form.packed_rows, form.in_features)
    codes = torch.empty(shape, dtype=torch.uint8, device=device)
    scales = codes.new_empty(form.packed_rows, dtype=torch.float32)
    return PackedWeight(codes, scales, format, form.in_features)


def packed_bytes(form: Form, format: str) -> int:
    rows = form.packed_rows
    return math.prod(packed_shape(format, rows, form.in_features)) + 4 * rows


def as_weight(matrix: Tensor, form: Form) -> Tensor:
    """A view of the dequantized matrix, with the shape of the module's weight."""
    if form.kind == "experts":
        matrix = matrix.unflatten(0, (form.shape[0], -1))[:, : form.out_features]
    inverse = [form.axes.index(axis) for axis in range(len(form.axes))]
    return matrix.view(form.ordered_shape).permute(inverse)
