"""Helpers for reading the graphs that Dynamo makes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._ops import linear_no_grad_op, linear_op
from .._weight import FpxWeight


def graph_modules(root: GraphModule) -> Iterator[GraphModule]:
    """The root, and the bodies of checkpoints, conditions and the like."""
    return (module for module in root.modules() if isinstance(module, GraphModule))


def all_nodes(root: GraphModule) -> list[Node]:
    return [node for module in graph_modules(root) for node in module.graph.nodes]


def example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_fpx_linear(node: Node) -> bool:
    return node.target in (linear_op, linear_no_grad_op)


def is_torch_linear(node: Node) -> bool:
    return node.target is torch.nn.functional.linear


def dequantized_inputs(node: Node) -> list[Node]:
    """The quantized weights that this node needs as dense tensors."""
    result = example(node)
    passes_them_on = node.op == "output" or isinstance(result, FpxWeight)
    has_body = any(source.op == "get_attr" for source in node.all_input_nodes)
    reads_metadata = node.target is getattr and node.args[1] in ("codes", "scales")
    if passes_them_on or has_body or reads_metadata or isinstance(result, int | torch.SymInt):
        return []
    return [source for source in node.all_input_nodes if isinstance(example(source), FpxWeight)]


def op_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
