"""torch.compile(model, backend="fpx"), which torch finds by its entry point."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import __version__, _torch_private
from .graphs import all_nodes, dequantized_inputs, example, is_fpx_linear, op_name
from .kernel_choice import LinearCall
from .lower_foreign import is_foreign_linear, lower_foreign, note_on
from .lower_linears import lower_linears
from .options import parse_options

_log = logging.getLogger("torch_fpx_backend.backend")

PASSES = (lower_linears, lower_foreign)


def run_passes(module: GraphModule) -> None:
    for graph_pass in PASSES:
        graph_pass(module)


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Lowers the quantized linears, and leaves the rest of the graph to Inductor."""
    settings = parse_options(mode, options)
    run_passes(module)
    count = sum(is_fpx_linear(node) or is_foreign_linear(node) for node in all_nodes(module))
    _log.info("a graph has %d fpx linears", count)

    slower_paths = _slower_paths(module)
    inductor_can_run = not _uses_gpu(module) or _torch_private.has_triton()
    if not inductor_can_run:
        slower_paths.append("Triton does not run on this GPU, so the graph runs without Inductor")
    if settings.strict and slower_paths:
        raise ValueError(f"strict is set, and {'; '.join(slower_paths)}")
    for reason in slower_paths:
        _log.warning("%s", reason)

    if not inductor_can_run:
        return module
    # Inductor's cache would not notice that an op's gradient has changed with our version.
    return _torch_private.compile_with_inductor(
        module, example_inputs, settings.inductor, f"fpx-{__version__}"
    )


backend.reset = _torch_private.reset_cuda_graphs  # type: ignore[attr-defined]


def _slower_paths(module: GraphModule) -> list[str]:
    reasons = []
    for node in all_nodes(module):
        if call := _linear_call(node):
            if obstacle := call.fallback():
                reasons.append(f"linears dequantize their weight at every M: {obstacle}")
        elif (note := note_on(node)) and note.is_weight:
            reasons.append(f"a product with a quantized weight is not lowered: {note.obstacle}")
        elif dequantized_inputs(node):
            reasons.append(f"{op_name(node)} reads a quantized weight, which is dequantized for it")
    return [*dict.fromkeys(reasons)]


def _linear_call(node: Node) -> LinearCall | None:
    if is_foreign_linear(node):
        x, *others = map(example, node.args)
        return LinearCall.in_place(x, *map(_torch_private.without_symbols, others))
    if not is_fpx_linear(node):
        return None
    x, _, _, format, depth, bias = map(example, node.args)
    # The obstacles do not depend on N, which may be symbolic.
    return LinearCall.packed(x, format, 1, depth, bias is not None)


def _uses_gpu(module: GraphModule) -> bool:
    values = map(example, all_nodes(module))
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
