"""Recognizes GELU and SiLU by the formula that their nodes spell."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .formula import Formula, NoFormula, X
from .nodes import CASTS, aten, have_one_shape, keeps_rows, value

_MOST_NODES = 24


def _sigmoid(x: Formula) -> Formula:
    return ((x * -1).inside("exp") + 1).reciprocal()


def _cubic(x: Formula) -> Formula:
    return (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    step = _cubic(x).inside("tanh") if approximate == "tanh" else (x * 0.5**0.5).inside("erf")
    return x * 0.5 * (step + 1)


_ACTIVATIONS = {
    "gelu": (_gelu(X), X * 0.5 * (X * -(0.5**0.5)).inside("erfc")),
    "gelu_tanh": (_gelu(X, "tanh"), X * _sigmoid(_cubic(X) * 2)),
    "silu": (X * _sigmoid(X), X * 0.5 * ((X * 0.5).inside("tanh") + 1)),
}
_OPS: dict[Any, Callable[..., Formula]] = {
    aten.add.Tensor: lambda a, b, alpha=1: a + b * alpha,
    aten.sub.Tensor: lambda a, b, alpha=1: a + b * alpha * -1,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: lambda a, b: a * b.reciprocal(),
    aten.neg.default: lambda x: x * -1,
    aten.reciprocal.default: Formula.reciprocal,
    aten.pow.Tensor_Scalar: operator.pow,
    aten.exp.default: lambda x: x.inside("exp"),
    aten.erf.default: lambda x: x.inside("erf"),
    aten.erfc.default: lambda x: x.inside("erfc"),
    aten.tanh.default: lambda x: x.inside("tanh"),
    aten.sigmoid.default: _sigmoid,
    aten.gelu.default: _gelu,
    aten.silu.default: lambda x: x * _sigmoid(x),
}


def recognize_activation(source: Node, dtype: torch.dtype | None = None) -> tuple[str, Node] | None:
    """The activation that is the only use of `source`, and the node that holds its result.

    That has `dtype`, by default the source's.
    """
    dtype = dtype or value(source).dtype
    known = {source: X}
    waiting = [*source.users]
    while waiting and len(known) <= _MOST_NODES:
        node = waiting.pop(0)
        if node in known or (formula := _formula_of(node, known, source, dtype)) is None:
            continue
        known[node] = formula
        waiting += node.users
        name = _name_of(formula)
        if name and value(node).dtype == dtype and _is_only_exit(node, known):
            return name, node
    return None


def _formula_of(
    node: Node, known: dict[Node, Formula], source: Node, dtype: torch.dtype
) -> Formula | None:
    if not all(operand in known for operand in node.all_input_nodes):
        return None
    result, start = value(node), value(source)
    if not have_one_shape(result, start) or result.device != start.device:
        return None
    # A cast to any other type would be a rounding that the model asks for.
    if result.dtype not in (dtype, torch.float32):
        return None
    first = node.all_input_nodes[0]
    if node.target in CASTS or keeps_rows(node, first):
        return known[first]
    if node.target not in _OPS:
        return None
    try:
        operands = (known[arg] if isinstance(arg, Node) else Formula.of(arg) for arg in node.args)
        return _OPS[node.target](*operands, **node.kwargs)
    except NoFormula:
        return None


def _name_of(formula: Formula) -> str | None:
    names = (name for name, forms in _ACTIVATIONS.items() if any(map(formula.matches, forms)))
    return next(names, None)


def _is_only_exit(last: Node, known: dict[Node, Formula]) -> bool:
    inside, waiting = {last}, [last]
    while waiting:
        operands = [node for node in waiting.pop().all_input_nodes if node in known]
        waiting += [node for node in operands if node not in inside]
        inside.update(operands)
    return all(user in inside for node in inside - {last} for user in node.users)
