"""Finds the layer or RMS norm that computes a linear's input, with its weights and modulation."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._native import core
from .launch import Launch, Norm
from .nodes import (
    CASTS,
    Order,
    are_equal,
    aten,
    have_one_shape,
    is_contiguous,
    row_source,
    serves_runs,
    value,
)

_SUMS = (aten.add.Tensor, aten.add.Scalar)


def recognize_norms(launches: list[Launch], order: Order) -> None:
    for launch in launches:
        launch.norm = _Matcher(launch, order).match()


def _is(node: Any, *ops: Any) -> bool:
    return isinstance(node, Node) and node.target in ops and not node.kwargs


def _given(node: Node, index: int, name: str) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name)


def _reduces_rows(node: Node, keepdim: Any) -> bool:
    dims = _given(node, 1, "dim")
    return bool(keepdim) and dims in ([-1], [value(node.args[0]).dim() - 1])


class _Matcher:
    def __init__(self, launch: Launch, order: Order) -> None:
        self._launch, self._order = launch, order
        self._dtype = value(launch.x).dtype

    def match(self) -> Norm | None:
        result = row_source(self._launch.x)
        if not is_contiguous(value(result)):
            return None
        node, steps = self._uncast(result), list[tuple[str, Node]]()
        while not (found := self._normalized(node)):
            if len(steps) == core.MAX_NORM_STEPS or (step := self._step(node)) is None:
                return None
            node, steps = self._uncast(step[0]), [step[1:], *steps]
        kind, source, epsilon = found
        # The op reads the source and the operands where the result stood.
        reads = [source, *(operand for _, operand in steps)]
        region = self._order.region[self._launch.linears[0]]
        if value(source).dtype != self._dtype or not self._is_after_barriers(result, reads, region):
            return None
        return Norm(" ".join([kind, *(name for name, _ in steps)]), epsilon, reads, result)

    def _is_after_barriers(self, node: Node, reads: list[Node], region: int) -> bool:
        """Whether all that lies between the node and what it reads is in this region."""
        return node in reads or (
            self._order.region[node] == region
            and all(self._is_after_barriers(each, reads, region) for each in node.all_input_nodes)
        )

    def _uncast(self, node: Any) -> Any:
        """The kernel computes in float32, and so does Inductor between such casts."""
        widths = (self._dtype, torch.float32)
        while isinstance(node, Node) and node.target in CASTS:
            before, after = value(node.args[0]), value(node)
            if before.device != after.device or not {before.dtype, after.dtype} <= {*widths}:
                break
            node = node.args[0]
        return node

    def _step(self, node: Node) -> tuple[Node, str, Node] | None:
        """What it is applied to, its name and its operand."""
        if not _is(node, aten.mul.Tensor, aten.add.Tensor):
            return None
        pair: Any = node.args
        for whole, other in (pair, pair[::-1]):
            name, operand = "add" if _is(node, aten.add.Tensor) else "multiply", self._uncast(other)
            if name == "multiply" and _is(operand, aten.add.Tensor) and operand.args[1] == 1:
                name, operand = "modulate", self._uncast(operand.args[0])
            is_whole = isinstance(whole, Node) and have_one_shape(value(whole), value(node))
            if is_whole and self._is_operand(value(operand), value(node)):
                return whole, name, operand
        return None

    def _is_operand(self, operand: Any, whole: Tensor) -> bool:
        if not isinstance(operand, Tensor):
            return False
        # One that differs for each token is better left to Inductor, with what computes it.
        if have_one_shape(operand, whole) and not are_equal(whole.numel(), whole.shape[-1]):
            return False
        is_alike = (operand.dtype, operand.device) == (self._dtype, whole.device)
        return is_alike and serves_runs(operand, whole)

    def _normalized(self, node: Node) -> tuple[str, Node, float] | None:
        """The kind of norm that it is, its source and its epsilon."""
        if not _is(node, aten.mul.Tensor):
            return None
        scaled, factor = map(self._uncast, node.args)
        if not (_is(factor, aten.rsqrt.default) and _is(factor.args[0], *_SUMS)):
            return None
        variance, epsilon = factor.args[0].args
        if not isinstance(epsilon, int | float):
            return None
        if self._is_mean_square(variance, scaled):
            return "rms", scaled, float(epsilon)
        if _is(scaled, aten.sub.Tensor):
            source, mean = map(self._uncast, scaled.args)
            if self._are_moments(variance, mean, source):
                return "layer", source, float(epsilon)
        return None

    def _is_mean_square(self, mean: Node, source: Node) -> bool:
        if mean.target is not aten.mean.dim or not _reduces_rows(mean, _given(mean, 2, "keepdim")):
            return False
        square: Any = mean.args[0]
        is_square = _is(square, aten.pow.Tensor_Scalar) and square.args[1] == 2
        return is_square and not mean.kwargs.get("dtype") and self._uncast(square.args[0]) is source

    def _are_moments(self, variance: Any, mean: Any, source: Any) -> bool:
        if not (_is(variance, operator.getitem) and _is(mean, operator.getitem)):
            return False
        both = variance.args[0]
        if (variance.args, mean.args) != ((both, 0), (both, 1)):
            return False
        if both.target is not aten.var_mean.correction or both.kwargs.get("correction") != 0:
            return False
        return (
            _reduces_rows(both, both.kwargs.get("keepdim")) and self._uncast(both.args[0]) is source
        )
