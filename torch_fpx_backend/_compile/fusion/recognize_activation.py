"""Recognizes GELU and SiLU by their values, because torch and models spell them in many ways.

Only smooth ops are followed, so a function that agrees at the probes has no kink between them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .nodes import CASTS, aten, have_one_shape, keeps_rows, value

_PROBES = (-60.0, -7.0, -3.1, -1.9, -1.0, -0.37, 0.0, 0.01, 0.6, 1.3, 2.4, 4.2, 9.0, 300.0)
# Constants written to eight digits pass, and the two forms of GELU are 400 times further apart.
_TOLERANCE = 1e-6
_MOST_NODES = 24

_Values = list[float]


def _exp(x: float) -> float:
    return math.exp(min(x, 700))  # Python raises where torch gives infinity


def _sigmoid(x: float) -> float:
    return 1 / (1 + _exp(-x))


def _gelu(x: float, approximate: str = "none") -> float:
    if approximate == "tanh":
        return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + math.erf(x / math.sqrt(2)))


_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gelu(x, "tanh"),
    "silu": lambda x: x * _sigmoid(x),
}
_OPS: dict[Any, Callable[..., float]] = {
    aten.add.Tensor: lambda a, b, alpha=1: a + alpha * b,
    aten.sub.Tensor: lambda a, b, alpha=1: a - alpha * b,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.pow.Tensor_Scalar: math.pow,
    aten.exp.default: _exp,
    aten.erf.default: math.erf,
    aten.erfc.default: math.erfc,
    aten.tanh.default: math.tanh,
    aten.sigmoid.default: _sigmoid,
    aten.gelu.default: _gelu,
    aten.silu.default: _ACTIVATIONS["silu"],
}


def recognize_activation(source: Node) -> tuple[str, Node] | None:
    """The activation that is the only use of `source`, and the node that holds its result."""
    known = {source: [*_PROBES]}
    waiting = [*source.users]
    while waiting and len(known) <= _MOST_NODES:
        node = waiting.pop(0)
        if node in known or (values := _evaluate(node, known, source)) is None:
            continue
        known[node] = values
        waiting += node.users
        name = _name_of(values)
        if name and value(node).dtype == value(source).dtype and _is_only_exit(node, known):
            return name, node
    return None


def _evaluate(node: Node, known: dict[Node, _Values], source: Node) -> _Values | None:
    if not all(operand in known for operand in node.all_input_nodes):
        return None
    result, start = value(node), value(source)
    # A cast to any other type would be a rounding that the model asks for.
    if getattr(result, "dtype", None) not in (start.dtype, torch.float32):
        return None
    if result.device != start.device or not have_one_shape(result, start):
        return None
    first = node.all_input_nodes[0]
    if node.target in CASTS or keeps_rows(node, first):
        return known[first]
    if node.target not in _OPS:
        return None
    columns = (known[arg] if isinstance(arg, Node) else [arg] * len(_PROBES) for arg in node.args)
    try:
        return [_OPS[node.target](*row, **node.kwargs) for row in zip(*columns, strict=True)]
    except (ArithmeticError, ValueError):
        return None


def _name_of(values: _Values) -> str | None:
    for name, function in _ACTIVATIONS.items():
        pairs = zip(_PROBES, values, strict=True)
        if all(abs(function(probe) - seen) <= _TOLERANCE for probe, seen in pairs):
            return name
    return None


def _is_only_exit(last: Node, known: dict[Node, _Values]) -> bool:
    inside, waiting = {last}, [last]
    while waiting:
        operands = [node for node in waiting.pop().all_input_nodes if node in known]
        waiting += [node for node in operands if node not in inside]
        inside.update(operands)
    return all(user in inside for node in inside - {last} for user in node.users)
