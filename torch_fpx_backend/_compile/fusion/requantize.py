"""Weights that 8-bit activations cannot multiply as they are stored.

At each call they are rounded again, to temporary weights of the activations' type.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..._native import core
from ..._ops import dtype_name, requantize_op
from ..._torch_private import without_symbols
from ..kernel_choice import LinearCall, target_of, torch_name
from .nodes import call

# Requantizing moves about 1.6 bytes a weight, and 8 bits then halve the time of two operations a
# token. On the H100, the MI300X and the RX 9070 XT, data sheets make them equal near 500 tokens.
FEWEST_TOKENS_TO_REQUANTIZE = 512


def is_requantized(format: str, activations: torch.dtype | None) -> bool:
    return activations is not None and not core.multiplies_as_stored(
        format, torch_name(activations)
    )


def kernel_format(format: str, activations: torch.dtype | None) -> str:
    """Of the weight that the linear's kernel reads."""
    if activations is not None and is_requantized(format, activations):
        return core.format_of(torch_name(activations))
    return format


def fallback(kind: str | None, *arguments: Any) -> str | None:
    """Why an fpx.linear has no fused kernel, even if `kind` lets it be requantized."""
    plain = LinearCall.plain(*arguments)
    x, _, scales, _, size_k, *_ = arguments
    if kind is None or not plain.fallback():
        return plain.fallback()
    format = core.format_of(core.activation_type(kind, target_of(x.device)))
    problem = core.Problem(
        format, dtype_name(x.dtype), int(size_k), [(len(without_symbols(scales)), False)]
    )
    return replace(plain, problem=problem).fallback()


def emit_requantize(
    codes: list[Node], scales: list[Node], format: str, size_k: int, activations: torch.dtype
) -> tuple[list[Node], list[Node]]:
    """One op serves all weights of a launch."""
    graph, count = codes[0].graph, len(codes)
    op = call(graph, requantize_op, codes, scales, format, size_k, torch_name(activations))
    outputs = [call(graph, operator.getitem, op, i) for i in range(2 * count)]
    return outputs[:count], outputs[count:]
