"""Finds the memory that a graph may write to."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch_private import FakeTensor, HigherOrderOp, may_write, schema_name
from .foreign_weight import inner_tensors
from .graphs import example, op_name

_ASSIGNMENTS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
_KNOWN_MODULES = ("torch", operator.add.__module__, "builtins", "math")


def is_plain(value: object) -> bool:
    """Whether a node's example stands for an ordinary dense tensor."""
    return isinstance(value, FakeTensor) and value.layout == torch.strided and not value.is_nested


def memory(value: Any) -> torch.UntypedStorage | None:
    """The same object for a tensor and all its views."""
    return value.untyped_storage() if is_plain(value) else None


def written_memory(graph: Graph) -> set[Any]:
    written = (example(target) for node in graph.nodes for target in _targets(node))
    return {memory(inner) for value in written for inner in inner_tensors(value)} - {None}


def _targets(node: Node) -> list[Any]:
    if node.op not in ("call_function", "call_method"):
        return []
    if schema_name(node.target):
        return node.all_input_nodes if may_write(node.target, node.kwargs) else []
    module = getattr(node.target, "__module__", None) or "torch"
    if isinstance(node.target, HigherOrderOp) or module.split(".")[0] not in _KNOWN_MODULES:
        return node.all_input_nodes
    name = op_name(node)
    is_in_place = (
        name.strip("_") in _ASSIGNMENTS
        or (name.endswith("_") and not name.endswith("__"))
        or node.kwargs.get("inplace")
        or (module == "torch.nn.functional" and any(flag is True for flag in node.args))
    )
    first = (node.args[:1] or node.kwargs) if is_in_place else None
    written: list[Node] = []
    torch.fx.map_arg((first, node.kwargs.get("out")), written.append)
    return written
