"""Fuses `linear(x) + scale * up(down(x))`, as a LoRA computes it, and sums of such terms."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from ..._torch_private import without_symbols
from .launch import Launch, Result, Term
from .nodes import (
    CASTS,
    Order,
    are_equal,
    aten,
    have_one_shape,
    is_contiguous,
    keeps_rows,
    only_user,
    value,
)
from .recognize_activation import recognize_activation
from .shared_inputs import SharedInputs

# Of all adapters of a linear together. Past it, a GEMM of their own is the faster way.
MAX_RANK = 1024
_SUMS = (aten.add.Tensor, aten.addmm.default)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)


def may_have_adapters(inputs: Iterable[object]) -> bool:
    """Whether two of a graph's inputs are shaped like the factors of a term."""
    matrices = (each for each in inputs if isinstance(each, Tensor) and each.dim() == 2)
    shapes = (without_symbols(each).shape for each in matrices if each.is_floating_point())
    ranks = Counter(min(shape) for shape in shapes if min(shape) <= min(MAX_RANK, max(shape) // 2))
    return any(count > 1 for count in ranks.values())


def fuse_low_rank(launches: list[Launch], order: Order, inputs: SharedInputs) -> None:
    for launch in launches:
        _Matcher(launch, order, inputs).fuse()


class _Matcher:
    def __init__(self, launch: Launch, order: Order, inputs: SharedInputs) -> None:
        self._launch, self._order, self._inputs = launch, order, inputs
        self._region = order.region[launch.linears[0]]
        self._dtype = value(launch.x).dtype

    def fuse(self) -> None:
        """Follows the sums. Float32 adapters widen them, and the result is where they narrow."""
        launch, terms = self._launch, list[Term]()
        result = launch.results[0].past_copies()
        while (user := only_user(result.node)) and self._order.region[user] == self._region:
            if not (user.target in CASTS and self._is_as_wide(user)):
                found = self._added_by(user, result.node)
                if found is None or sum(term.rank for term in [*terms, *found]) > MAX_RANK:
                    return
                terms += found
            result = result.at(user)
            if terms and self._narrows(user) and is_contiguous(value(user)):
                launch.weights = [launch.weights[0]._replace(terms=(*terms,))]
                launch.results = [Result(user, result.reshape)]
            result = result.past_copies()

    def _added_by(self, total: Node, base: Node) -> list[Term] | None:
        alpha = total.kwargs.get("alpha", 1)
        factors = () if alpha == 1 else (alpha,)
        if total.target not in _SUMS or total.kwargs.get("beta", 1) != 1:
            return None
        if not (self._is_number(alpha) and have_one_shape(value(base), value(total))):
            return None
        first, *others = total.args
        if first is not base:
            return self._terms(_operands(total)[0], ()) if _summands(total) else None
        if total.target is aten.addmm.default:
            return self._product(*_operands(total), factors)
        is_whole = have_one_shape(value(others[0]), value(total)) and others[0] is not base
        return self._terms(_operands(total)[1], factors) if is_whole else None

    def _narrows(self, node: Node) -> bool:
        """Inductor may have dropped the cast between a float32 sum and an activation."""
        return value(node).dtype == self._dtype or bool(recognize_activation(node, self._dtype))

    def _is_as_wide(self, node: Node) -> bool:
        """Whether it keeps the linear's precision, and its device."""
        tensor = value(node)
        is_here = tensor.device == value(self._launch.x).device
        return is_here and tensor.dtype in (self._dtype, torch.float32)

    def _terms(self, node: Node, factors: tuple[Any, ...]) -> list[Term] | None:
        node, factors = self._unscaled(node, factors)
        if not self._is_own(node):
            return None
        if summands := _summands(node):
            first, second = (self._terms(each, factors) for each in summands)
            return first and second and first + second
        return self._product(*_operands(node), factors) if node.target is aten.mm.default else None

    def _product(self, low: Node, up: Node, factors: tuple[Any, ...]) -> list[Term] | None:
        low, factors = self._unscaled(low, factors)
        if low.target is not aten.mm.default or not self._is_own(low):
            return None
        x, down = _operands(low)
        rank, size_n = value(up).shape
        is_static = isinstance(rank, int) and rank > 0 and isinstance(size_n, int)
        if not (is_static and self._is_movable(up) and self._is_movable(down)):
            return None
        is_same_input = self._inputs.are_equal(self._source(x), self._source(self._launch.x))
        if not is_same_input or size_n != self._launch.weights[0].size_n:
            return None
        return [Term(x, down, low, up, rank, factors)]

    def _is_own(self, node: Node) -> bool:
        """Whether only the term needs it. What autograd saves would be computed twice."""
        is_near = self._order.region[node] == self._region
        return is_near and only_user(node) is not None and self._is_as_wide(node)

    def _is_movable(self, node: Node) -> bool:
        return self._inputs.is_movable(node, self._region)

    def _unscaled(self, node: Node, factors: tuple[Any, ...]) -> tuple[Node, tuple[Any, ...]]:
        """Walks back over views, casts and products with one number."""
        while self._is_own(node):
            if source := self._copied(node):
                node = source
            elif scaling := self._scaling(node):
                node, factors = scaling[0], (*factors, scaling[1])
            else:
                break
        return node, factors

    def _scaling(self, node: Node) -> tuple[Node, Any] | None:
        if node.target is aten.div.Tensor and isinstance(node.args[1], int | float):
            return (node.all_input_nodes[0], 1 / node.args[1]) if node.args[1] else None
        if node.target in _PRODUCTS:
            for scaled, factor in (node.args, node.args[::-1]):
                is_whole = isinstance(scaled, Node) and have_one_shape(value(scaled), value(node))
                if isinstance(scaled, Node) and is_whole and self._is_number(factor):
                    return scaled, factor
        return None

    def _is_number(self, factor: Any) -> bool:
        if not isinstance(factor, Node):
            return isinstance(factor, int | float)
        tensor = value(factor)
        is_single = isinstance(tensor, Tensor) and are_equal(tensor.numel(), 1)
        return is_single and self._is_movable(factor)

    def _copied(self, node: Node) -> Node | None:
        """The node whose rows it has, in that order and with no less precision."""
        source = node.args[0] if node.args else None
        if not (isinstance(source, Node) and isinstance(value(source), Tensor)):
            return None
        is_cast = node.target in CASTS and self._is_as_wide(node) and self._is_as_wide(source)
        return source if is_cast or keeps_rows(node, source) else None

    def _source(self, node: Node) -> Node:
        while self._order.region[node] == self._region and (source := self._copied(node)):
            node = source
        return node


def _operands(product: Node) -> tuple[Node, Node]:
    return cast(tuple[Node, Node], product.args[-2:])


def _summands(node: Node) -> list[Node]:
    """Empty unless it is a plain sum of two tensors of one shape."""
    operands = node.all_input_nodes
    is_sum = node.target is aten.add.Tensor and not node.kwargs and len(operands) == 2
    return operands if is_sum and have_one_shape(*map(value, operands)) else []
