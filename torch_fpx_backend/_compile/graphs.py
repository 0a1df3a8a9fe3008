"""Helpers for reading the graphs that Dynamo makes."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from .._experts_op import experts_linear_op
from .._foreign.weight import example
from .._native import core
from .._ops import linear_no_grad_op, linear_op, strided_linear_no_grad_op, strided_linear_op
from .._torch_private import FakeTensor, HigherOrderOp, schema_name, tree_leaves
from .._weight import FpxWeight

_TORCH_MODULES = (
    *("torch", "torch._tensor", "torch._C._nn", "torch._C._linalg"),
    *("_operator", "builtins"),
)


def graph_modules(root: GraphModule) -> Iterator[GraphModule]:
    """The root, and the bodies of checkpoints, conditions and the like."""
    return (module for module in root.modules() if isinstance(module, GraphModule))


def all_nodes(root: GraphModule) -> list[Node]:
    return [node for module in graph_modules(root) for node in module.graph.nodes]


def carried_values(body: Graph) -> set[Node]:
    """If this is a loop's body, the nodes that may depend on its previous turn."""
    outputs = tree_leaves(body.output_node().args)
    pairs = zip(body.find_nodes(op="placeholder"), outputs, strict=False)
    carried = {old for old, new in pairs if _is_float(old) and has_shape_of(old, new)}
    for node in body.nodes:
        holds_tensors = isinstance(example(node), torch.Tensor | tuple | list)
        if holds_tensors and carried & {*_values_read(node)}:
            carried.add(node)
    return carried


def _is_float(node: Node) -> bool:
    return isinstance(value := example(node), torch.Tensor) and value.is_floating_point()


def has_shape_of(first: Node, second: Node) -> bool:
    # As text, because comparing symbolic sizes would add a guard.
    return len({str(getattr(example(node), "shape", None)) for node in (first, second)}) == 1


def is_fpx_linear(node: Node) -> bool:
    return node.target in (
        linear_op,
        linear_no_grad_op,
        strided_linear_op,
        strided_linear_no_grad_op,
    )


def is_experts_linear(node: Node) -> bool:
    return node.target is experts_linear_op


def decodes_weight(node: Node) -> bool:
    """Whether it gives a packed weight's values, or some rows of them."""
    op = getattr(node.target, "overloadpacket", node.target)
    return op in (torch.ops.fpx.dequantize, torch.ops.fpx.dequantize_for, torch.ops.fpx.embedding)


def is_own_linear(node: Node) -> bool:
    """Whether it is an fpx linear with a weight in our layout. Only those are fused."""
    return is_fpx_linear(node) and core.WeightSpec(str(node.args[3])).is_own


def is_torch_linear(node: Node) -> bool:
    return node.target is torch.nn.functional.linear


NOT_QUANTIZED = "its weight is not quantized"


def why_left(weight: torch.Tensor) -> str:
    """For a linear whose weight, real or fake, no pass knows."""
    if type(weight) in (torch.Tensor, torch.nn.Parameter, FakeTensor):
        return NOT_QUANTIZED
    return f"its weight is a {type(weight).__name__}, which the backend cannot read"


def dequantized_inputs(node: Node) -> list[Node]:
    """The quantized weights that this node needs as dense tensors."""
    result = example(node)
    passes_them_on = node.op == "output" or isinstance(result, FpxWeight)
    has_body = isinstance(node.target, HigherOrderOp)
    reads_parts = op_name(node) in ("codes", "scales")
    if passes_them_on or has_body or reads_parts or isinstance(result, int | torch.SymInt):
        return []
    return [source for source in _values_read(node) if isinstance(example(source), FpxWeight)]


def _values_read(node: Node) -> list[Node]:
    """A node's inputs, less those that only lend it a dtype, a device or a shape."""
    name = op_name(node)
    if name in ("to", "type_as", "expand_as", "view_as", "reshape_as"):
        return node.all_input_nodes[:1]
    if name.startswith("new_") or name.endswith("_like"):
        return node.all_input_nodes[1:]
    return node.all_input_nodes


def op_name(node: Node) -> str:
    # Tensor.T is a getattr in some versions of torch, and numpy_T in others.
    if node.target is getattr:
        return str(node.args[1])
    return str(getattr(node.target, "__name__", node.target)).removeprefix("numpy_")


def torch_name(node: Node) -> str | None:
    """One name for a tensor's method, torch's function, ATen's op and Python's operator."""
    if node.op not in ("call_function", "call_method"):
        return None
    if schema := schema_name(node.target):
        namespace, name = schema.split("::")
        return name.removeprefix("numpy_") if namespace == "aten" else None
    module = getattr(node.target, "__module__", None) or "torch"
    return op_name(node) if module in _TORCH_MODULES else None
