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

# The reciprocal of a subnormal float32 overflows. Below _TINY a divisor is first multiplied by
# _SHIFT, which also leaves room for a second scale.
_TINY = 2.0**-100
_SHIFT = 2.0**48
# Any code but 0 overflows float16 when it is scaled by this, even times the smallest x.
_HUGE = 2.0**100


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
        self._input_scale: Part | None = None
        self._needs_one_scale = False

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

    def divide(self, operand: Any, dtype: torch.dtype) -> None:
        """`dtype` is that of the product."""
        grid = self._grid(operand)
        divisors = grid.to(torch.float32)
        is_ordinary = isinstance(operand, int | float) and abs(operand) >= _TINY
        may_be_tiny = not (is_ordinary or grid.value.dtype == torch.float16)
        if may_be_tiny and dtype == torch.float16:  # x has no range to make up for a shift.
            divisors, self._needs_one_scale = grid.to(torch.float64), True
        elif may_be_tiny:
            is_tiny = divisors.call("abs").call("lt", _TINY).call("any")
            shift = is_tiny.to(torch.float32).call("mul", _SHIFT).call("clamp_min", 1)
            divisors, earlier = divisors.call("mul", shift), self._input_scale
            self._input_scale = shift.call("mul", earlier) if earlier else shift
        self._scales.append(divisors.call("reciprocal"))

    def finish(self) -> ForeignWeight:
        scales = [_float16_product(self._scales)] if self._needs_one_scale else self._scales
        weight = byte_matrix(self._codes, scales, *self._zero_points)
        return replace(weight, input_scales=self._input_scale)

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


def _float16_product(scales: list[Part]) -> Part:
    """One float32 scale that gives the same float16 weights. float64 holds every reciprocal."""
    product, *others = sorted(scales, key=lambda scale: -math.prod(scale.shape))
    for scale in others:
        if any(a not in (1, b) for a, b in zip(scale.shape, product.shape, strict=True)):
            raise Unsupported(
                "in float16, a float32 or bfloat16 divisor must be merged with the other scale, "
                "and they divide the weight in different ways"
            )
        product = product.to(torch.float64).call("mul", scale.to(torch.float64))
    # An infinite scale stays so, as it makes a code of 0 NaN.
    limited = product.call("clamp", -_HUGE, _HUGE).call("where", product.call("isfinite"), product)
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
