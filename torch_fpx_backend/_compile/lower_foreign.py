"""Turns a product with another library's quantized weight into one op that reads it in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._foreign.torchao.fpx_kernel import fpx_spec
from .._foreign.torchao.tensors import is_torchao_tensor
from .._foreign.weight import ForeignWeight, NotAWeight, Part, Unsupported, example, is_byte_tensor
from .._ops import DTYPE_NAMES
from .._torch_private import can_fix_sizes, enters_forward_mode
from .dequantization import Dequantization, find_dequantization
from .graphs import carried_values, graph_modules
from .products import Product, as_product, as_torchao_op, lower_to_op
from .writes import Writes, is_plain, memory

_NOTE = "fpx_note"


@dataclass(frozen=True)
class Note:
    """What the pass found at a product."""

    weight: str  # the name of its node
    obstacle: str | None = None  # why the product was left
    is_weight: bool = True
    format: str | None = None  # if it was lowered


def note_on(node: Node) -> Note | None:
    return node.meta.get(_NOTE)


def lower_foreign(root: GraphModule) -> None:
    for module in graph_modules(root):
        lowering = _Lowering(module.graph, root.graph)
        for node in [*module.graph.nodes]:
            if arguments := as_torchao_op(node):
                lowering.lower_torchao_op(node, *arguments)
            elif product := as_product(node):
                lowering.lower_product(node, product)
        module.recompile()


class _Lowering:
    def __init__(self, graph: Graph, outermost: Graph) -> None:
        self._graph = graph
        self._outermost = outermost
        self._writes = Writes(graph)
        self._has_tangents = enters_forward_mode(outermost)
        inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        self._inputs = {memory(example(node)): node for node in inputs}
        is_training_body = graph is not outermost and torch.is_grad_enabled()
        self._carried = carried_values(graph) if is_training_body else set()

    def lower_torchao_op(
        self, node: Node, exponent_bits: Any, mantissa_bits: Any, x: Node, codes: Node, scales: Node
    ) -> None:
        try:
            self._check_sizes(codes)
            bits = int(example(exponent_bits)), int(example(mantissa_bits))
            spec = fpx_spec(*bits, example(codes))
            if example(node).requires_grad and example(scales).requires_grad:
                raise Unsupported("its scales need a gradient")
            weight = ForeignWeight(spec, Part.of(codes), Part.of(scales))
            self._replace(node, Product(x, codes), weight, codes.name)
        except Unsupported as obstacle:
            node.meta[_NOTE] = Note(codes.name, str(obstacle))

    def lower_product(self, node: Node, product: Product) -> None:
        found = _find_quantized_matrix(product.weight) or _find_autocast_matrix(node, product)
        if found is None:
            self._note_left_operand(node, product)
            return
        source = self._source_of(found)
        name = (source or found.root).name
        try:
            if source is None:
                raise NotAWeight("what is cast is computed in the graph, so it is not a weight")
            self._lower(node, product, found, name)
        except Unsupported as error:
            node.meta[_NOTE] = Note(name, str(error), not isinstance(error, NotAWeight))

    def _source_of(self, found: Dequantization) -> Node | None:
        """The graph's input that holds the codes."""
        if is_torchao_tensor(example(found.root)):
            return found.root
        return self._inputs.get(memory(example(found.root)))

    def _note_left_operand(self, node: Node, product: Product) -> None:
        found = _find_quantized_matrix(product.x) if product.transposed else None
        if found and (source := self._source_of(found)):
            reason = "it is the left operand, and only a weight on the right is lowered"
            # It may as well be a quantized activation.
            node.meta[_NOTE] = Note(source.name, reason, is_weight=False)

    def _lower(self, node: Node, product: Product, found: Dequantization, name: str) -> None:
        if product.obstacle:
            raise Unsupported(product.obstacle)
        if self._has_tangents:
            raise Unsupported("the graph takes forward-mode derivatives")
        # A node's example shows the shape that an op such as squeeze_ gives it later.
        if self._writes.may_change([product.bias], [node]):
            raise Unsupported("the graph may write to its bias")
        # What a loop carries may need a gradient from its second turn on, and does not say so.
        if any(step.operand in self._carried for step in found.steps):
            raise Unsupported("its scales may need a gradient")
        if not found.steps and is_plain(root := example(found.root)):
            if root.requires_grad and example(node).requires_grad:
                raise Unsupported("its weight needs a gradient")
            if self._writes.may_change([found.root], [node]):
                raise Unsupported("the graph may write to the weight")
        self._check_sizes(found.root)
        self._check_sizes(product.bias)
        for step in found.steps:
            self._check_sizes(step.node)
            self._check_sizes(step.operand)
        weight = found.read(product.transposed, example(node).dtype, self._writes)
        self._replace(node, product, weight, name)
        for step in reversed(found.steps):
            if not step.node.users:
                self._graph.erase_node(step.node)

    def _check_sizes(self, node: Any) -> None:
        value = example(node)
        if isinstance(value, torch.Tensor) and not can_fix_sizes(value, self._outermost):
            raise Unsupported("a size of its weight is dynamic, or depends on data")

    def _replace(self, node: Node, product: Product, weight: ForeignWeight, name: str) -> None:
        _check_operands(product, weight, example(node))
        x, spec = Part.of(product.x), weight.spec
        if weight.input_scales:
            if x.value.dtype == torch.float16:  # Under autocast the product may have more range.
                x = x.to(example(node).dtype)
            x = x.call("mul", weight.input_scales)
        grids = (weight.block_scales, weight.zeros)
        arguments = (weight.codes, weight.row_scales, spec.text(), spec.size_k, *grids)
        lower_to_op(node, x, product.bias, arguments, "strided")
        node.meta[_NOTE] = Note(name, format=weight.format)


def _find_quantized_matrix(operand: Node) -> Dequantization | None:
    found = find_dequantization(operand) if example(operand).dim() == 2 else None
    # A product of integers, or of fp8 values, has no dequantization.
    return found if found and (found.steps or is_torchao_tensor(example(found.root))) else None


def _find_autocast_matrix(node: Node, product: Product) -> Dequantization | None:
    """An fp8 weight that autocast widens, in a cast that the graph does not show."""
    weight = example(product.weight)
    is_fp8 = is_plain(weight) and is_byte_tensor(weight) and weight.is_floating_point()
    is_widened = example(node).dtype in (torch.float16, torch.bfloat16)
    return Dequantization(product.weight) if is_fp8 and is_widened and weight.dim() == 2 else None


def _check_operands(product: Product, weight: ForeignWeight, result: torch.Tensor) -> None:
    x, bias = example(product.x), example(product.bias)
    if is_torchao_tensor(x):
        raise Unsupported("its activations are quantized too")
    if not all(
        is_plain(value) for value in (x, result, bias, *weight.tensors) if value is not None
    ):
        raise Unsupported("an operand is a tensor subclass, or is under a function transform")
    if result.dtype not in DTYPE_NAMES:
        raise Unsupported(f"there is no kernel for {result.dtype}")
    if result.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"there is no kernel for the {result.device.type} device")
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != weight.spec.size_n):
        raise Unsupported("its bias is not a vector with one value for each output")
