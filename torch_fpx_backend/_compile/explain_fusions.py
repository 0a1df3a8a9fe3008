"""Finds out for `explain` what the ATen passes do with each linear of a Dynamo graph."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _torch_private
from .._ops import fused_linear_op
from .backend import reaches_aten_passes, shape_obstacle
from .fusion.rewrite import rewrite
from .graphs import all_nodes, graph_modules, is_own_linear, is_torch_linear
from .kernel_choice import LinearCall
from .likely_kernels import layouts_of
from .options import Options

_TAG = "fpx_linear"
_LOWS = 4  # their place among the arguments after x


@dataclass(frozen=True)
class Fused:
    fusions: tuple[str, ...] = ()
    reason: str | None = None
    arguments: tuple[Any, ...] | None = None  # of fpx.fused_linear, with meta tensors
    is_adapter: bool = False  # a dense linear in a fused low-rank term

    def rehearse(self, size_m: int, device: torch.device) -> LinearCall | None:
        """Runs the op on zeros if it has yet to choose its kernel, as `explain` runs it unfused."""
        if self.arguments is None:
            return None
        call = LinearCall.fused(self.arguments, device)
        if device.type == "cuda" and size_m and call.known_plan(size_m) is None:
            fused_linear_op(*_zeros_for(self.arguments, size_m, device))
        return call


def _zeros_for(arguments: tuple[Any, ...], size_m: int, device: torch.device) -> list[Any]:
    @functools.cache
    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def rows(like: Tensor | None, count: int) -> Tensor | None:
        return None if like is None else zeros(like.dtype, count, like.shape[-1])

    x, *weights, gate, residual, x_scales, dtype, autotune = arguments
    lows = [rows(low, size_m) for low in weights[_LOWS]]
    weights[_LOWS] = []
    weights = _torch_private.tree_map_only(Tensor, lambda t: zeros(t.dtype, *t.shape), weights)
    weights[_LOWS] = lows
    x_scales = None if x_scales is None else zeros(x_scales.dtype, size_m)
    operands = (rows(gate, 1), rows(residual, size_m), x_scales)
    return [rows(x, size_m), *weights, *operands, dtype, autotune]


def _without_8_bits(cause: str | None) -> str | None:
    return cause and f"no 8-bit activations: {cause}"


def find_fusions(module: GraphModule, inputs: Sequence[Any], options: Options) -> dict[Node, Fused]:
    if not reaches_aten_passes(module, options):
        return {}
    linears = [node for node in all_nodes(module) if is_own_linear(node) or is_torch_linear(node)]
    for index, node in enumerate(linears):
        # Tracing copies this entry to the ATen nodes.
        node.meta["custom"] = {**node.meta.get("custom", {}), _TAG: index}
    # A linear with a symbolic N is in no launch.
    found = {
        node: Fused(reason=_without_8_bits(shape_obstacle(node)))
        for node in linears
        if options.activations and is_own_linear(node)
    }

    def sources(nodes: Iterable[Node]) -> list[Node]:
        tags = (node.meta.get("custom", {}).get(_TAG) for node in nodes)
        return [linears[tag] for tag in tags if tag is not None]

    def visit(root: GraphModule, is_backward: bool) -> None:
        for part in [] if is_backward else graph_modules(root):
            for launch, op in rewrite(part.graph, options).items():
                arguments = layouts_of(op) if op else None
                reason = _without_8_bits(launch.why_not_8_bits)
                for weight in launch.weights:
                    # Of the linears in a launch, only some may have an adapter.
                    fused = Fused(replace(launch, weights=[weight]).fusions, reason, arguments)
                    found.update(dict.fromkeys(sources([weight.linear]), fused))
                    factors = (node for term in weight.terms for node in (term.down, term.up))
                    adapters = filter(is_torch_linear, sources(factors))
                    found.update(dict.fromkeys(adapters, Fused(is_adapter=True)))

    _torch_private.trace_as_inductor(module, inputs, options.inductor, visit)
    return found
