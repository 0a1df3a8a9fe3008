"""Replays a hand-written dequantization on the codes and scales, without making the weight."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._foreign.weight import ForeignWeight, NotAWeight, Part, Unsupported, byte_matrix, example
from .graphs import torch_name
from .writes import is_plain, memory

Shape = tuple[int, ...]

# The reciprocal of a subnormal float32 overflows. A scale above _HUGE is divided by _SHIFT, and x
# makes up for that. Any code but 0 overflows float16 at _HUGE, and float32 at _HUGE * _SHIFT.
_HUGE = 2.0**100
_SHIFT = 2.0**49


class ScaledBytes:
    """(codes - zero points) * scales.

    Scales and zero points have the codes' rank. Along each dimension, one of their elements serves
    an equal run of the codes.
    """

    def __init__(self, codes: Part) -> None:
        if 0 in codes.shape:
            raise Unsupported("its weight is empty")
        self._codes = codes.detach()
        self._scales: list[Part] = []
        self._zero_points: list[Part] = []
        self._may_overflow = False

    def permute(self, order: Shape) -> None:
        self._codes = self._codes.call("permute", order)
        for parts in (self._scales, self._zero_points):
            parts[:] = [part.call("permute", order) for part in parts]

    def reshape(self, shape: Shape) -> None:
        for parts in (self._scales, self._zero_points):
            parts[:] = [
                part.reshape(_regroup(self._codes.shape, part.shape, shape)) for part in parts
            ]
        reshaped = self._codes.reshape(shape)
        if memory(reshaped.value) is not memory(self._codes.value):
            raise Unsupported("its weight is reshaped in a way that needs a copy")
        self._codes = reshaped

    def subtract(self, operand: Any) -> None:
        if self._scales or self._zero_points or self._codes.value.dtype != torch.int8:
            raise Unsupported("what is subtracted from its weight is not an int8 zero point")
        self._zero_points.append(self._grid(operand))

    def multiply(self, operand: Any) -> None:
        self._scales.append(self._grid(operand))

    def divide(self, operand: Any) -> None:
        grid = self._grid(operand)
        is_ordinary = isinstance(operand, int | float) and abs(operand) >= 1 / _HUGE
        may_be_tiny = not (is_ordinary or grid.value.dtype == torch.float16)
        self._may_overflow |= may_be_tiny
        divisors = grid.to(torch.float64 if may_be_tiny else torch.float32)
        self._scales.append(divisors.call("reciprocal"))

    def finish(self, dtype: torch.dtype) -> ForeignWeight:
        """`dtype` is that of the product."""
        scales, input_scale = self._scales, None
        if self._may_overflow:
            scales, input_scale = _within_range(_merged(scales), dtype)
        weight = byte_matrix(self._codes, scales, *self._zero_points)
        return replace(weight, input_scales=input_scale)

    def _grid(self, operand: Any) -> Part:
        shape = self._codes.shape
        value = example(operand)
        if not isinstance(value, Tensor):
            # A symbolic number stays an input in a product, but would be fixed in `new_full`.
            ones = self._codes.call("new_ones", (1,) * len(shape), dtype=torch.float32)
            return ones.call("mul", operand)
        if not is_plain(value) or value.device != self._codes.value.device:
            raise Unsupported("its scales are not a plain tensor on the weight's device")
        sizes = (1,) * (len(shape) - value.dim()) + Part.of(operand).shape
        if len(sizes) > len(shape) or any(
            a not in (1, b) for a, b in zip(sizes, shape, strict=True)
        ):
            raise NotAWeight("its scales are larger than the weight")
        grid = Part.of(spreading_of(operand)[-1]).detach()
        if math.prod(grid.shape) == math.prod(shape) and min(shape, default=1) > 1:
            raise NotAWeight("it has a scale for each weight")
        return grid.reshape((1,) * (len(shape) - value.dim()) + grid.shape)


def _merged(scales: list[Part]) -> list[Part]:
    """Their product in float64, where one may cancel another, unless that needs a larger grid."""
    product, *others = sorted(scales, key=lambda scale: -math.prod(scale.shape))
    for scale in others:
        if any(a not in (1, b) for a, b in zip(scale.shape, product.shape, strict=True)):
            return scales
        product = product.to(torch.float64).call("mul", scale.to(torch.float64))
    return [product]


def _within_range(scales: list[Part], dtype: torch.dtype) -> tuple[list[Part], Part | None]:
    """Scales that float32 holds, and a factor for x, which together give the same product."""
    if dtype == torch.float16:  # x has no range for a factor.
        if len(scales) > 1:
            raise Unsupported(
                "in float16, a float32 or bfloat16 divisor must be merged with the other scale, "
                "and they divide the weight in different ways"
            )
        return [_limited(scales[0])], None
    shifted, factor = [], None
    for scale in scales:
        if scale.value.dtype != torch.float64:
            shifted.append(scale)
            continue
        is_huge = scale.call("abs").call("gt", _HUGE).call("any")
        shift = is_huge.to(torch.float32).call("mul", _SHIFT).call("clamp_min", 1)
        shifted.append(_limited(scale.call("mul", shift.call("reciprocal"))))
        factor = shift.call("mul", factor) if factor else shift
    return shifted, factor


def _limited(scale: Part) -> Part:
    """An infinite scale stays so, as it makes a code of 0 NaN."""
    limited = scale.call("clamp", -_HUGE, _HUGE).call("where", scale.call("isfinite"), scale)
    return limited.to(torch.float32)


def spreading_of(node: Node) -> list[Node]:
    """The nodes from this one back to the scales that repeat_interleave spread over blocks."""
    source = node.args[0] if node.args else None
    if isinstance(source, Node) and is_plain(before := example(source)) and len(source.users) == 1:
        after = example(node)
        repeats = node.kwargs.get("repeats", node.args[1] if len(node.args) > 1 else None)
        is_repeat = torch_name(node) == "repeat_interleave" and isinstance(
            example(repeats), int | torch.SymInt
        )
        is_whole_slice = (
            torch_name(node) == "getitem"
            and memory(before) is memory(after)
            # As text, because comparing symbolic sizes would add a guard.
            and str((before.shape, before.stride())) == str((after.shape, after.stride()))
        )
        if (is_repeat and before.dim() == after.dim()) or is_whole_slice:
            return [node, *spreading_of(source)]
    return [node]


def _regroup(shape: Shape, grid: Shape, new_shape: Shape) -> Shape:
    """The shape that a grid of scales takes when its weight is reshaped."""
    # A flat index is a number in mixed radix. The scale depends on some of its digits.
    digits: list[tuple[int, bool]] = []
    for size, count in zip(shape, grid, strict=True):
        for radix, matters in ((count, True), (size // count, False)):
            if digits and digits[-1][1] == matters:
                digits[-1] = (digits[-1][0] * radix, matters)
            elif radix > 1:
                digits.append((radix, matters))
    new_grid = []
    for size in new_shape:
        count = run = 1
        while size > 1:
            radix, matters = digits.pop(0)
            taken = min(radix, size)
            if radix % taken or size % taken or (matters and run > 1):
                raise Unsupported("its scales do not cover blocks of the weight")
            if radix > taken:
                digits.insert(0, (radix // taken, matters))
            count, run = (count * taken, run) if matters else (count, run * taken)
            size //= taken
        new_grid.append(count)
    return tuple(new_grid)
