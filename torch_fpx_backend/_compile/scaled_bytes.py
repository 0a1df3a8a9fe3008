"""Replays a hand-written dequantization on the codes and scales, without making the weight."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .foreign_weight import ForeignWeight, NotAWeight, Part, Unsupported, byte_matrix
from .graphs import example, op_name
from .writes import is_plain, memory

Shape = tuple[int, ...]


class ScaledBytes:
    """(data - zero points) * scales.

    Scales and zero points have the data's rank. Along each dimension, one of their elements serves
    an equal run of the data's.
    """

    def __init__(self, data: Part) -> None:
        if 0 in data.shape:
            raise Unsupported("its weight is empty")
        self._data = data
        self._scales: list[Part] = []
        self._zero_points: list[Part] = []

    def permute(self, order: Shape) -> None:
        self._data = self._data.call("permute", order)
        for parts in (self._scales, self._zero_points):
            parts[:] = [part.call("permute", order) for part in parts]

    def reshape(self, shape: Shape) -> None:
        for parts in (self._scales, self._zero_points):
            parts[:] = [
                part.reshape(_regroup(self._data.shape, part.shape, shape)) for part in parts
            ]
        reshaped = self._data.reshape(shape)
        if memory(reshaped.value) is not memory(self._data.value):
            raise Unsupported("its weight is reshaped in a way that needs a copy")
        self._data = reshaped

    def subtract(self, operand: Any) -> None:
        if self._scales or self._zero_points or self._data.value.dtype != torch.int8:
            raise Unsupported("what is subtracted from its weight is not an int8 zero point")
        self._zero_points.append(self._grid(operand))

    def scale(self, operand: Any, inverse: bool) -> None:
        grid = self._grid(operand)
        self._scales.append(grid.to(torch.float32).call("reciprocal") if inverse else grid)

    def finish(self) -> ForeignWeight:
        return byte_matrix(self._data, self._scales, *self._zero_points)

    def _grid(self, operand: Any) -> Part:
        shape = self._data.shape
        value = example(operand)
        if not isinstance(value, Tensor):
            return self._data.call("new_full", (1,) * len(shape), operand, dtype=torch.float32)
        if not is_plain(value) or value.device != self._data.value.device:
            raise Unsupported("its scales are not a plain tensor on the weight's device")
        sizes = (1,) * (len(shape) - value.dim()) + Part.of(operand).shape
        if len(sizes) > len(shape) or any(
            a not in (1, b) for a, b in zip(sizes, shape, strict=True)
        ):
            raise NotAWeight("its scales are larger than the weight")
        grid = _before_repeats(operand)
        if math.prod(grid.shape) == math.prod(shape) and min(shape) > 1:
            raise NotAWeight("it has a scale for each weight")
        grid = grid.call("detach") if grid.value.requires_grad else grid
        return grid.reshape((1,) * (len(shape) - value.dim()) + grid.shape)


def _before_repeats(node: Node) -> Part:
    """The scales, before repeat_interleave spread each over its block."""
    source = node.args[0] if node.args else None
    if isinstance(source, Node) and is_plain(before := example(source)) and len(source.users) == 1:
        after = example(node)
        repeats = node.kwargs.get("repeats", node.args[1] if len(node.args) > 1 else None)
        is_repeat = op_name(node) == "repeat_interleave" and isinstance(
            example(repeats), int | torch.SymInt
        )
        is_whole_slice = (
            op_name(node) == "getitem"
            and memory(before) is memory(after)
            and Part.of(node).shape == Part.of(source).shape
            and before.stride() == after.stride()
        )
        if (is_repeat and before.dim() == after.dim()) or is_whole_slice:
            return _before_repeats(source)
    return Part.of(node)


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
