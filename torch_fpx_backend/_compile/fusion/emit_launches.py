"""Writes launches into the graph, in place of the nodes that they stand for."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _torch_private
from ..._native import core
from ..._ops import dtype_name, fused_linear_op
from ..kernel_choice import torch_name
from .emit_low_rank import LowRankOperands
from .emit_rounding import norm_arguments, round_norm, round_parts, shaped_for
from .launch import Join, Launch, Weight
from .nodes import (
    CASTS,
    Order,
    aten,
    call,
    erase_replaced,
    iota,
    items_of,
    leading_sizes,
    require_rows,
    row_readers,
    value,
    with_rows_of,
)
from .requantize import emit_requantize, is_requantized, kernel_format
from .shared_inputs import SharedInputs


def emit_launches(
    graph: Graph, launches: list[Launch], order: Order, inputs: SharedInputs, autotune: bool
) -> dict[Launch, Node]:
    """Returns the op of each launch."""
    emitter = _Emitter(graph, launches, order, inputs, autotune)
    ops = {launch: emitter.emit(launch) for launch in emitter.launches}
    # Only now, because one launch's result may be another's operand.
    for old, new in emitter.replacements.items():
        old.replace_all_uses_with(new)
    erase_replaced(graph, emitter.replacements)
    return ops


class _Emitter:
    def __init__(
        self,
        graph: Graph,
        launches: list[Launch],
        order: Order,
        inputs: SharedInputs,
        autotune: bool,
    ) -> None:
        self._graph, self._order, self._inputs, self._autotune = graph, order, inputs, autotune
        self._quantized: dict[Any, list[Node]] = {}
        self._normalizing = {
            linear
            for launch in launches
            if launch.rounding_norm or launch.kernel_norm
            for linear in launch.linears
        }
        self.replacements: dict[Node, Node] = {}
        self.launches = sorted(launches, key=self.place_of)
        queues: dict[Any, list[Launch]] = {}
        for launch in self.launches:
            queues.setdefault(inputs.stretch(launch), []).append(launch)
        self._low_rank = LowRankOperands(graph, [*queues.values()])

    def _successor(self, launch: Launch) -> Node:
        """A launch runs where its first linear did, unless it has to wait for an operand."""
        if launch.has_operands:
            return launch.results[0].node
        return min(launch.linears, key=self._order.position.__getitem__)

    def place_of(self, launch: Launch) -> int:
        return self._order.position[self._successor(launch)]

    def emit(self, launch: Launch) -> Node:
        graph = self._graph
        first = min(launch.linears, key=self._order.position.__getitem__)
        x: Any = first.args[0]
        with graph.inserting_before(self._successor(launch)):
            op = call(graph, fused_linear_op, *self._arguments(launch, x))
            outputs = self._outputs(launch, op)
        op.meta.update({key: first.meta[key] for key in _KEPT_META if key in first.meta})
        require_rows(op)
        if reader := launch.rounds_for:
            self._quantized[self._inputs.identity(reader), reader.activations] = outputs
            return op
        if launch.join:
            whole = launch.results[0].node
            with graph.inserting_before(whole):
                self.replacements[whole] = _fill_margins(outputs[0], launch.join)
            return op
        for result, output in zip(launch.results, outputs, strict=True):
            if result.reshape:
                sizes: Any = result.reshape.args[1]
                shape = [*sizes[:-1], value(output).shape[-1]]
                with graph.inserting_before(result.node):
                    output = call(graph, aten.reshape.default, output, shape)
            if (dtype := value(result.node).dtype) != value(output).dtype:
                with graph.inserting_before(result.node):
                    output = call(graph, CASTS[0], output, dtype)
            self.replacements[result.node] = output
        return op

    def _outputs(self, launch: Launch, op: Node) -> list[Node]:
        graph = self._graph
        outputs = items_of(op)
        if not launch.concatenates:
            return outputs
        edges = accumulate((weight.size_n for weight in launch.weights), initial=0)
        return [call(graph, aten.slice.Tensor, *outputs, -1, *edge) for edge in pairwise(edges)]

    def _arguments(self, launch: Launch, x: Node) -> tuple[Any, ...]:
        graph, place = self._graph, self.place_of(launch)
        parts = [self._tensors(weight, place) for weight in launch.weights]
        codes, scales, biases = map(list, zip(*parts, strict=True))
        if launch.activations and is_requantized(launch.format, launch.activations):
            stored = (codes, scales, launch.format, launch.size_k)
            codes, scales = emit_requantize(*stored, launch.activations)
        bias_mask = sum(1 << index for index, bias in enumerate(biases) if bias)
        size_n, gate, residual = launch.weights[0].size_n, launch.gate, launch.residual
        if gate:
            gate = call(graph, aten.reshape.default, gate, [-1, size_n])
        dtype, x_scales = dtype_name(value(x).dtype), None
        if launch.activations:
            key = (self._inputs.identity(launch), launch.activations)
            if key not in self._quantized:
                self._quantized[key] = self._round(launch, x, launch.activations)
            x, x_scales = self._quantized[key]
        if norm := launch.kernel_norm:
            x = with_rows_of(x, norm.reads[0])
        if residual and launch.results[0].reshape:
            residual = call(graph, aten.reshape.default, residual, [*leading_sizes(x), size_n])
        rounding = launch.rounds_for and launch.rounds_for.activations
        output = (launch.concatenates, torch_name(rounding) if rounding else "")
        weights = (codes, scales, [*filter(None, biases)], bias_mask)
        terms = self._low_rank.emit(launch, x, x_scales, lambda node: self._available(node, place))
        epilogue = (launch.epilogue, *output, gate, residual)
        return (
            x,
            *weights,
            *terms,
            *norm_arguments(norm),
            kernel_format(launch.format, launch.activations),
            launch.size_k,
            *(launch.join.margins if launch.join else (0, 0)),
            *epilogue,
            x_scales,
            dtype,
            self._autotune,
        )

    def _round(self, launch: Launch, x: Node, dtype: torch.dtype) -> list[Node]:
        if (norm := launch.rounding_norm) is None:
            return round_parts(x, launch.parts, dtype)
        # An adapter, say, may need the values unrounded.
        keeps_values = not row_readers(norm.result) <= self._normalizing
        with self._graph.inserting_before(norm.result):
            codes, scales, *kept = round_norm(norm, dtype, keeps_values)
        if kept:
            self.replacements[norm.result] = kept[0]
        return shaped_for(x, codes, scales)

    def _tensors(self, weight: Weight, place: int) -> list[Node | None]:
        tensors = [node and self._available(node, place) for node in weight.tensors]
        if weight.size_n == value(tensors[1]).shape[0]:
            return tensors
        start, end = weight.first_row, weight.first_row + weight.size_n
        return [
            node and call(self._graph, aten.slice.Tensor, node, 0, start // unit, end // unit)
            for node, unit in zip(tensors, (core.TILE_N, 1, 1), strict=True)
        ]

    def _available(self, node: Node, place: int) -> Node:
        """The node, or a copy of it here if it comes later, as the cast of a bias may."""
        if self._order.position[node] < place:
            return node
        operands = {each: self._available(each, place) for each in node.all_input_nodes}
        return self._graph.node_copy(node, operands.__getitem__)


_KEPT_META = ("custom", "stack_trace", "nn_module_stack")


def _fill_margins(out: Node, join: Join) -> Node:
    """Inductor scatters in place, where it would copy all of `out` for a concatenation."""
    graph, example = out.graph, value(out)
    whole_dims = [None] * (example.dim() - 1)
    for start, parts in ((0, join.before), (example.shape[-1] - join.margins[1], join.after)):
        edges = accumulate((value(part).shape[-1] for part in parts), initial=start)
        for part, (first, end) in zip(parts, pairwise(edges), strict=True):
            index = [*whole_dims, iota(graph, end - first, example.device, first)]
            rows = with_rows_of(out, part)
            out = call(graph, _torch_private.unchecked_index_put, out, index, rows)
    return with_rows_of([*join.before, *join.after][0], out)
