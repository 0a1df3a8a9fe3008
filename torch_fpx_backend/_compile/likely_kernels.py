"""Compiles a graph's kernels in parallel, which its ops would do one by one at their first call."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _torch_private
from .._base.workers import Sources, compile_ahead
from .._native import core
from .._ops import dtype_name, fused_linear_op, permute_columns_op, requantize_op, round_tokens_op
from .fusion.nodes import value
from .graphs import decodes_weight, is_experts_linear, is_fpx_linear
from .kernel_choice import LinearCall, experts_m, linear_problem, target_of

TargetOf = Callable[[torch.device], core.Target | None]


def compile_likely_kernels(graph: Graph) -> None:
    needed, candidates = likely_kernels(graph, target_of)
    compile_ahead(needed)
    start = time.perf_counter()
    compile_ahead(candidates, core.seconds_left_to_compile())
    core.spend_on_timing(time.perf_counter() - start)


def likely_kernels(graph: Graph, target_of: TargetOf) -> tuple[Sources, Sources]:
    """For an ATen graph, at its M or, if that is symbolic, at any.

    The second list is only for the first use's timing, whose time is limited.
    """
    needed = rounding_kernels(graph, target_of) + decoding_kernels(graph, target_of)
    candidates: Sources = []
    allows_timing = not torch.are_deterministic_algorithms_enabled()
    for call, size_m, target in calls_of(graph, target_of):
        with suppress(ValueError):
            needed += core.emit_defaults(call.problem, target, size_m)
            if allows_timing and call.autotune:
                needed += core.emit_likely(call.problem, target, size_m, autotune=True)
            elif allows_timing and core.times_paths(target):
                candidates += core.emit_likely(call.problem, target, size_m)
    return needed, candidates


def rounding_kernels(graph: Graph, target_of: TargetOf) -> Sources:
    sources: Sources = []
    for node in graph.find_nodes(op="call_function", target=round_tokens_op):
        parts, rounded, norm, _, _, keeps_values = layouts_of(node)
        if target := target_of(value(node)[0].device):
            widths = [part.shape[-1] for part in parts]
            problem = (dtype_name(parts[0].dtype), widths, rounded)
            sources.append(core.emit_round_tokens(*problem, target, norm, keeps_values))
    for node in graph.find_nodes(op="call_function", target=requantize_op):
        if target := target_of(value(node)[0].device):
            _, _, format, size_k, rounded = layouts_of(node)
            sources.append(core.emit_requantize(format, size_k, rounded, target))
    for node in graph.find_nodes(op="call_function", target=permute_columns_op):
        if target := target_of(value(node).device):
            sources.append(core.emit_permute(dtype_name(value(node).dtype), target))
    return sources


def decoding_kernels(graph: Graph, target_of: TargetOf) -> Sources:
    sources: Sources = []
    seen = set()
    for node in filter(decodes_weight, graph.nodes):
        arguments, op = layouts_of(node), getattr(node.target, "overloadpacket", None)
        # The other two ops take an input before the weight.
        weight = arguments if op is torch.ops.fpx.dequantize else arguments[1:]
        target = target_of(value(node).device)
        if target is None or (key := (op, target.name, repr(weight))) in seen:
            continue
        seen.add(key)
        codes, scales, format, size_k, dtype, *grids = weight
        emit = core.emit_gather if op is torch.ops.fpx.embedding else core.emit_dequantize
        with suppress(ValueError):
            packed = (codes, scales, format, size_k)
            sources.append(
                emit(linear_problem(getattr(torch, dtype), *packed, None, *grids), target)
            )
    return sources


def calls_of(
    graph: Graph, target_of: TargetOf
) -> Iterator[tuple[LinearCall, int | None, core.Target]]:
    """The different calls that reach a GPU's kernel, each with its M unless that is symbolic."""
    seen = set()
    for node in graph.nodes:
        is_fused = node.target is fused_linear_op
        if not (is_fused or is_fpx_linear(node) or is_experts_linear(node)):
            continue
        x = value(node.args[0])
        if (target := target_of(x.device)) is None:
            continue
        size_m = _size_m(node)
        arguments = layouts_of(node)
        # A meta tensor prints as its sizes and dtype.
        if (key := (target.name, size_m, repr(arguments))) in seen:
            continue
        seen.add(key)
        # The op says what is wrong with a problem when it is called.
        with suppress(ValueError):
            if is_fpx_linear(node):
                call = LinearCall.plain(*arguments)
            else:
                call = (LinearCall.fused if is_fused else LinearCall.experts)(arguments, x.device)
            if size_m != 0 and not call.is_empty:
                yield call, size_m, target


def _size_m(node: Node) -> int | None:
    if is_experts_linear(node):
        return experts_m(*map(value, node.args))
    size_m = math.prod(value(node.args[0]).shape[:-1])
    return size_m if isinstance(size_m, int) else None


def layouts_of(node: Node) -> Any:
    """The node's arguments, with a meta tensor for each tensor."""
    with _torch_private.outside_fake_mode():
        return torch.fx.map_arg(node.args, lambda each: _torch_private.without_symbols(value(each)))
