"""Writes the operands of a launch's low-rank terms: `low` for each token, and `up` for each row."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _torch_private
from ..._foreign.weight import ForeignSpec
from ..._native import core
from ..._ops import strided_linear_no_grad_op
from ..kernel_choice import torch_name
from .launch import Launch, Term, Weight
from .nodes import CASTS, are_equal, aten, call, items_of, require_rows, value

Stack = tuple[Term, ...]
Available = Callable[[Node], Node]
# Of the adapters that are scaled and joined at one time. A kernel for each would take longer to
# launch than to run.
_BATCH_BYTES = 2**25
# Of an `up` that is computed, and not read where it is stored.
_LAST_STEPS = (*CASTS, aten.mul.Tensor, aten.cat.default, aten.constant_pad_nd.default)


class LowRankOperands:
    """`queues` has the launches in order, apart where an adapter may be written between them."""

    def __init__(self, graph: Graph, queues: list[list[Launch]]) -> None:
        self._graph = graph
        self._batches = {launch: batch for q in queues for batch in _batches(q) for launch in batch}
        self._adapters: dict[Launch, _Adapters] = {}

    def emit(
        self, launch: Launch, x: Node, x_scales: Node | None, available: Available
    ) -> tuple[list[Node], list[Node], int]:
        """The lows, the ups, and the mask of the weights that have them."""
        if not launch.has_low_rank:
            return [], [], 0
        if launch not in self._adapters:
            batch = {
                each: _Adapters(self._graph, each, available) for each in self._batches[launch]
            }
            _join_downs(self._graph, [*batch.values()])
            _compute_ups_together(self._graph, [*batch.values()])
            self._adapters |= batch
        adapters = self._adapters[launch]
        if launch.lows_from_codes and x_scales:
            lows = adapters.lows_from_codes(x, x_scales)
        else:
            lows = adapters.lows(available)
        mask = sum(bool(weight.terms) << index for index, weight in enumerate(launch.weights))
        return [lows[each.terms] for each in launch.weights if each.terms], adapters.ups, mask


def _batches(launches: list[Launch]) -> list[list[Launch]]:
    batches: list[list[Launch]] = []
    room = 0
    for launch in launches:
        values = sum(_rank(each.terms) * (each.size_n + launch.size_k) for each in launch.weights)
        if (size := values * value(launch.x).element_size()) == 0:
            continue
        if size > room:
            batches.append([])
            room = _BATCH_BYTES
        batches[-1].append(launch)
        room -= size
    return batches


def _join_downs(graph: Graph, batch: list["_Adapters"]) -> None:
    """Inductor copies all inputs of one concatenation in one kernel."""
    groups: dict[Any, list[_Adapters]] = {}
    for adapters in batch:
        if len(adapters.downs) > 1:
            example = value(adapters.downs[0])
            groups.setdefault((example.dtype, example.device, adapters.size_k), []).append(adapters)
    for group in groups.values():
        whole = call(graph, aten.cat.default, [rows for each in group for rows in each.downs])
        counts = [sum(value(rows).shape[0] for rows in each.downs) for each in group]
        for adapters, count, end in zip(group, counts, accumulate(counts), strict=True):
            adapters.downs = [call(graph, aten.slice.Tensor, whole, 0, end - count, end)]


def _compute_ups_together(graph: Graph, batch: list["_Adapters"]) -> None:
    """Inductor makes one kernel of a foreach op and of what computes its inputs."""
    places = [
        (each.ups, i) for each in batch for i, up in enumerate(each.ups) if up.target in _LAST_STEPS
    ]
    if len(places) > 1:
        ups = [ups[i] for ups, i in places]
        op = graph.call_function(_torch_private.multiply_each, (ups, 1))
        # Inductor renews these. Were they apart from the inputs, it would first run the whole op
        # once for each input to look for aliases, which takes minutes for SDXL.
        op.meta["val"] = [*map(value, ups)]
        for (ups, i), up in zip(places, items_of(op), strict=True):
            ups[i] = up


def _rank(terms: Stack) -> int:
    return sum(term.rank for term in terms)


def _padding(terms: Stack) -> int:
    return -_rank(terms) % core.RANK_STEP


def _number(term: Term) -> float:
    return float(math.prod(each for each in term.factors if not isinstance(each, Node)))


def _scale_of_lows(launch: Launch) -> float:
    """A scale that all terms share is free in the GEMM, where scaling `up` takes a kernel."""
    scale, *others = {*map(_number, launch.terms)}
    stays_in_range = value(launch.x).dtype != torch.float16 or 2**-4 <= abs(scale) <= 1
    return scale if scale and stays_in_range and not (others or launch.lows_from_codes) else 1


class _Adapters:
    """Those of a launch. One GEMM serves all, in the widest of their dtypes, so x is read once."""

    def __init__(self, graph: Graph, launch: Launch, available: Available) -> None:
        self._graph, self._dtype, self._available = graph, value(launch.x).dtype, available
        self.size_k = launch.size_k
        weights = [weight for weight in launch.weights if weight.terms]
        stacks = [*dict.fromkeys(weight.terms for weight in weights)]
        ends = accumulate(_rank(terms) + _padding(terms) for terms in stacks)
        self._columns = {
            terms: (end - _rank(terms) - _padding(terms), end)
            for terms, end in zip(stacks, ends, strict=True)
        }
        inputs = (term.x for terms in stacks for term in terms)
        self._x = max(inputs, key=lambda node: value(node).element_size())
        self.downs = [rows for terms in stacks for rows in self._downs_of(terms)]
        self._norms = self._norms_of_downs()  # what the lows are divided by
        self._scale = 1 if self._norms else _scale_of_lows(launch)
        self.ups = [*map(self._up, weights)]

    def _call(self, op: Any, *args: Any) -> Node:
        return call(self._graph, op, *args)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self._call(CASTS[0], node, dtype)

    def _joined(self, parts: list[Node], dim: int, padding: int = 0) -> Node:
        whole = self._call(aten.cat.default, parts, dim) if len(parts) > 1 else parts[0]
        sides = [0, padding] if dim else [0, 0, 0, padding]
        return self._call(aten.constant_pad_nd.default, whole, sides, 0) if padding else whole

    def _transposed(self, node: Node) -> Node:
        return self._call(aten.permute.default, node, [1, 0])

    def _stored(self, factor: Node) -> Node:
        """Its transpose, which is usually an nn.Linear's weight."""
        if factor.target is aten.permute.default and factor.args[1] == [1, 0]:
            return self._available(factor.all_input_nodes[0])
        return self._transposed(self._available(factor))

    def _slice(self, node: Node, dim: int, start: int, end: int) -> Node:
        is_whole = start == 0 and are_equal(value(node).shape[dim], end)
        return node if is_whole else self._call(aten.slice.Tensor, node, dim, start, end)

    def _downs_of(self, terms: Stack) -> list[Node]:
        dtype = value(self._x).dtype
        *first, last = (self._cast(self._stored(t.down), dtype) for t in terms)
        return [*first, self._joined([last], 0, _padding(terms))]

    def lows(self, available: Available) -> dict[Stack, Node]:
        (rows,) = self.downs
        operands = (available(self._x), self._transposed(rows))
        if self._scale == 1:
            whole = self._call(aten.mm.default, *operands)
        else:
            # With a beta of 0 any addend will do, and this one takes no kernel to make.
            unread = self._slice(self._call(aten.select.int, rows, 0, 0), 0, 0, 1)
            whole = call(
                self._graph, aten.addmm.default, unread, *operands, beta=0, alpha=self._scale
            )
        if self._norms:
            whole = self._call(aten.div.Tensor, whole, self._norms)
        return self._apart(self._cast(whole, self._dtype))

    def lows_from_codes(self, codes: Node, scales: Node) -> dict[Stack, Node]:
        """The rounded x serves as a weight that is read in place, with a row for each token."""
        (rows,), size_k = self.downs, self.size_k
        halves = self._call(aten.reshape.default, rows, [-1, size_k // 16, 2, 8])
        paired = self._call(aten.permute.default, halves, [0, 1, 3, 2])  # as k and k + 8 are in x
        dense = call(self._graph, aten.clone.default, paired, memory_format=torch.contiguous_format)
        rows = self._call(aten.reshape.default, dense, [-1, size_k])
        element = core.format_of(torch_name(value(codes).dtype))
        layout = ForeignSpec(element, "bytes", value(scales).numel(), size_k).text()
        weight = (
            self._call(aten.reshape.default, codes, [-1, size_k]),
            self._call(aten.reshape.default, scales, [-1]),
        )
        op = self._call(strided_linear_no_grad_op, rows, *weight, layout, size_k, None)
        require_rows(op)
        lows = self._transposed(op)
        return self._apart(
            call(self._graph, aten.clone.default, lows, memory_format=torch.contiguous_format)
        )

    def _apart(self, whole: Node) -> dict[Stack, Node]:
        columns = self._columns.items()
        return {terms: self._slice(whole, 1, *ends) for terms, ends in columns}

    def _norms_of_downs(self) -> Node | None:
        """Float32 adapters may leave float16's range, but a low over its L1 norm stays in x's."""
        if (self._dtype, value(self._x).dtype) != (torch.float16, torch.float32):
            return None
        sizes = self._call(aten.abs.default, self._joined(self.downs, 0))
        norms = self._call(aten.sum.dim_IntList, sizes, [1])
        return self._call(aten.clamp_min.default, norms, torch.finfo(torch.float32).tiny)

    def _up(self, weight: Weight) -> Node:
        dtype = torch.float32 if self._norms else self._dtype
        parts = [self._cast(self._scaled_rows(term, weight), dtype) for term in weight.terms]
        rows = self._joined(parts, 1, _padding(weight.terms))
        if not self._norms:
            return rows
        norms = self._call(aten.slice.Tensor, self._norms, 0, *self._columns[weight.terms])
        return self._cast(self._call(aten.mul.Tensor, rows, norms), self._dtype)

    def _scaled_rows(self, term: Term, weight: Weight) -> Node:
        """Any other scale goes here, because `low` times it could leave float16's range."""
        end = weight.first_row + weight.size_n
        rows = self._slice(self._stored(term.up), 0, weight.first_row, end)
        tensors = [self._available(each) for each in term.factors if isinstance(each, Node)]
        operands: list[Any] = [self._call(aten.reshape.default, each, []) for each in tensors]
        if (number := _number(term) / self._scale) != 1:
            operands.append(number)
        if tensors or self._norms:  # A product with a number is taken in float32 as it is.
            rows = self._cast(rows, torch.float32)
        for operand in operands:
            rows = self._call(aten.mul.Tensor, rows, operand)
        return rows
