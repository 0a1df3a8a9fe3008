"""Writes the op that rounds a launch's input to 8 bits."""

import torch
from torch.fx import Node

from ..._ops import round_tokens_op
from ..kernel_choice import torch_name
from .launch import Norm
from .nodes import aten, call, items_of, leading_sizes, require_rows, value, with_rows_of


def round_parts(x: Node, parts: list[Node], dtype: torch.dtype) -> list[Node]:
    """The codes and scales of x, which is its parts joined."""
    rows = [with_rows_of(x, part) for part in parts] if len(parts) > 1 else [x]
    return _round(rows, torch_name(dtype), *norm_arguments(None), False)


def round_norm(norm: Norm, dtype: torch.dtype, keeps_values: bool) -> list[Node]:
    """The codes and scales of the norm's result, and then that result if it is kept."""
    return _round(norm.reads[:1], torch_name(dtype), *norm_arguments(norm), keeps_values)


def norm_arguments(norm: Norm | None) -> tuple[str, float, list[Node]]:
    if norm is None:
        return "", 0.0, []
    source, *operands = norm.reads
    width = int(value(source).shape[-1])
    rows = [call(source.graph, aten.reshape.default, each, [-1, width]) for each in operands]
    return norm.words, norm.epsilon, rows


def shaped_for(x: Node, codes: Node, scales: Node) -> list[Node]:
    return [with_rows_of(x, codes), call(x.graph, aten.reshape.default, scales, leading_sizes(x))]


def _round(parts: list[Node], *others: object) -> list[Node]:
    op = call(parts[0].graph, round_tokens_op, parts, *others)
    require_rows(op)
    return items_of(op)
