"""Writes the operands of a launch's low-rank terms: `low` for each token, and `up` for each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._native import core
from .launch import Launch, Term, Weight
from .nodes import CASTS, aten, call, value


def emit_low_rank(
    graph: Graph, launch: Launch, available: Callable[[Node], Node]
) -> tuple[list[Node], list[Node], int]:
    """The lows, the ups, and the mask of the weights that have them."""
    emitter = _Emitter(graph, value(launch.x).dtype, available)
    weights = [weight for weight in launch.weights if weight.terms]
    lows = emitter.lows([*dict.fromkeys(weight.terms for weight in weights)])
    mask = sum(bool(weight.terms) << index for index, weight in enumerate(launch.weights))
    return [lows[weight.terms] for weight in weights], [*map(emitter.up, weights)], mask


def _rank(terms: tuple[Term, ...]) -> int:
    return sum(term.rank for term in terms)


def _padding(terms: tuple[Term, ...]) -> int:
    return -_rank(terms) % core.RANK_STEP


class _Emitter:
    def __init__(self, graph: Graph, dtype: torch.dtype, available: Callable[[Node], Node]) -> None:
        self._graph, self._dtype, self._available = graph, dtype, available
        self._norms: dict[tuple[Term, ...], Node] = {}  # what each low was divided by

    def _call(self, op: Any, *args: Any) -> Node:
        return call(self._graph, op, *args)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self._call(CASTS[0], node, dtype)

    def _joined(self, parts: list[Node], dim: int, padding: int = 0) -> Node:
        whole = self._call(aten.cat.default, parts, dim) if len(parts) > 1 else parts[0]
        sides = [0, padding] if dim else [0, 0, 0, padding]
        return self._call(aten.constant_pad_nd.default, whole, sides, 0) if padding else whole

    def lows(self, stacks: list[tuple[Term, ...]]) -> dict[tuple[Term, ...], Node]:
        """One GEMM serves all adapters, in the widest of their dtypes, so x is read once."""
        if not stacks:
            return {}
        inputs = (term.x for terms in stacks for term in terms)
        x = self._available(max(inputs, key=lambda node: value(node).element_size()))

        def rows_of(term: Term) -> Node:
            rows = self._call(aten.permute.default, self._available(term.down), [1, 0])
            return self._cast(rows, value(x).dtype)

        downs = [self._joined([*map(rows_of, terms)], 0, _padding(terms)) for terms in stacks]
        rows = self._joined(downs, 0)
        whole = self._call(aten.mm.default, x, self._call(aten.permute.default, rows, [1, 0]))
        norms = self._norms_of(rows)
        if norms:
            whole = self._call(aten.div.Tensor, whole, norms)
        whole = self._cast(whole, self._dtype)
        lows, start = {}, 0
        for terms in stacks:
            end = start + _rank(terms) + _padding(terms)
            lows[terms] = self._call(aten.slice.Tensor, whole, 1, start, end)
            if norms:
                self._norms[terms] = self._call(aten.slice.Tensor, norms, 0, start, end)
            start = end
        return lows

    def _norms_of(self, downs: Node) -> Node | None:
        """Float32 adapters may leave float16's range, but a low over its L1 norm stays in x's."""
        if (self._dtype, value(downs).dtype) != (torch.float16, torch.float32):
            return None
        norms = self._call(aten.sum.dim_IntList, self._call(aten.abs.default, downs), [1])
        return self._call(aten.clamp_min.default, norms, torch.finfo(torch.float32).tiny)

    def up(self, weight: Weight) -> Node:
        norms = self._norms.get(weight.terms)
        dtype = torch.float32 if norms else self._dtype
        parts = [self._cast(self._scaled_rows(term, weight), dtype) for term in weight.terms]
        rows = self._joined(parts, 1, _padding(weight.terms))
        return self._cast(self._call(aten.mul.Tensor, rows, norms), self._dtype) if norms else rows

    def _scaled_rows(self, term: Term, weight: Weight) -> Node:
        """The scale goes here, because `low` times it could overflow float16."""
        rows = self._call(aten.permute.default, self._available(term.up), [1, 0])
        end = weight.first_row + weight.size_n
        rows = self._call(aten.slice.Tensor, rows, 0, weight.first_row, end)
        for factor in term.factors:
            operand = factor
            if isinstance(factor, Node):
                operand = self._call(aten.reshape.default, self._available(factor), [])
            rows = self._call(aten.mul.Tensor, self._cast(rows, torch.float32), operand)
        return rows
