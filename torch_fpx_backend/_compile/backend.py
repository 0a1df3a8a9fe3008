"""torch.compile(model, backend="fpx"), which torch finds by its entry point."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _torch_private
from .._base.messages import printable
from .._foreign.weight import example
from .._formats.packed_bytes import PackedBytes
from .ahead import Survey
from .fix_floats import fix_floats
from .fusion import eight_bits
from .fusion.low_rank import may_have_adapters
from .fusion.requantize import fallback
from .fusion.rewrite import identity, rewrite
from .graphs import (
    all_nodes,
    decodes_weight,
    dequantized_inputs,
    is_experts_linear,
    is_fpx_linear,
    is_own_linear,
    is_torch_linear,
    op_name,
    torch_name,
    why_left,
)
from .kernel_choice import LinearCall
from .likely_kernels import compile_likely_kernels
from .lower_foreign import lower_foreign, note_on
from .lower_linears import lower_linears
from .options import Options, parse_options
from .products import as_product

_LONGEST_HELD_ROW = 8192
_log = logging.getLogger("torch_fpx_backend.backend")

PASSES = (lower_linears, lower_foreign)


def run_passes(module: GraphModule, settings: Options) -> None:
    for graph_pass in PASSES:
        graph_pass(module)
    if settings.fuse:
        fix_floats(module)
    if settings.activations:
        _check_activations(module, settings.activations, settings)


def reaches_aten_passes(module: GraphModule, settings: Options) -> bool:
    has_passes = _torch_private.inductor_option(settings.inductor, "use_post_grad_passes")
    return has_passes and _inductor_can_run(module) and any(map(is_own_linear, all_nodes(module)))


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
    run_passes(module, settings)
    count = sum(map(is_fpx_linear, all_nodes(module)))
    others = sum(map(is_torch_linear, all_nodes(module)))
    _log.info("a graph has %d fpx linears, and %d that are left to torch", count, others)

    slower_paths = _slower_paths(module, settings)
    inductor_can_run = _inductor_can_run(module)
    if not inductor_can_run:
        slower_paths.append("Triton does not run on this GPU, so the graph runs without Inductor")
    if settings.strict and slower_paths:
        raise ValueError(f"strict is set, and {'; '.join(slower_paths)}")
    for reason in slower_paths:
        _log.warning("%s", reason)
    if not slower_paths:
        _warn_if_nothing_is_lowered(module)

    if Survey.current:
        return Survey.current.take(module, example_inputs, settings)
    _torch_private.guard_each_class_once()
    if not inductor_can_run:
        return module
    patches = settings.inductor
    if count or any(map(is_experts_linear, all_nodes(module))):
        aten_pass = partial(_rewrite_aten_graph, settings)
        patches = _torch_private.with_aten_pass(patches, aten_pass, identity(settings))
    if count and settings.fuse and may_have_adapters(example_inputs):
        # Inductor pads a product's operands if a timing favours that, which hides a low-rank term.
        patches = {"shape_padding": False, **patches}
        if _has_channels_last(module):
            # It gives up that layout at 300 nodes a convolution, and adapters take SDXL past it.
            patches = {"force_layout_optimization": True, **patches}
    with _reading_rows_once(settings) if count else nullcontext():
        compiled = _torch_private.compile_with_inductor(module, example_inputs, patches)
    has_packed_bytes = any(isinstance(each, PackedBytes) for each in example_inputs)
    return _skipping_torch_function(compiled) if has_packed_bytes else compiled


backend.reset = _torch_private.reset_cuda_graphs  # type: ignore[attr-defined]


def _warn_if_nothing_is_lowered(module: GraphModule) -> None:
    """Also under `strict` it is no error, as a graph break may leave a dense layer by itself."""
    nodes = [*all_nodes(module)]
    if any(is_fpx_linear(n) or is_experts_linear(n) or decodes_weight(n) for n in nodes):
        return
    products = filter(None, map(as_product, filter(is_torch_linear, nodes)))
    if reasons := Counter(why_left(example(product.weight)) for product in products):
        _log.warning(
            "no linear of this graph is lowered, so it runs as under Inductor: %s. "
            "Unless a graph break has cut it from a quantized model, call quantize_ first",
            "; ".join(f"for {count} of them, {reason}" for reason, count in reasons.items()),
        )


def _has_channels_last(module: GraphModule) -> bool:
    """Whether a convolution has that layout, and all have static sizes."""
    images = [example(node) for node in all_nodes(module) if torch_name(node) == "conv2d"]
    is_static = all(isinstance(size, int) for image in images for size in image.shape)
    layout = torch.channels_last
    return is_static and any(image.is_contiguous(memory_format=layout) for image in images)


def _reading_rows_once(settings: Options) -> AbstractContextManager[Any]:
    """Inductor would loop twice over a norm's row of more than 1024, which takes twice as long."""
    if settings.fuse and settings.inductor.get("triton.persistent_reductions", True):
        return _torch_private.with_persistent_reductions(_LONGEST_HELD_ROW)
    return nullcontext()


def _skipping_torch_function(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo has traced that of the packed bytes, and torch 2.11 would run it again at each op."""

    @wraps(compiled)
    def run(*args: Any) -> Any:
        with _torch_private.without_torch_function():
            return compiled(*args)

    return run


def _rewrite_aten_graph(settings: Options, graph: Graph) -> None:
    rewrite(graph, settings)
    compile_likely_kernels(graph)


def _check_activations(module: GraphModule, kind: str, settings: Options) -> None:
    linears = [*filter(is_fpx_linear, all_nodes(module))]
    try:
        for node in linears:
            if not is_own_linear(node):
                raise ValueError(
                    "a weight is read in another library's layout; convert_ repacks it"
                )
            if example(node).requires_grad:
                raise ValueError("a linear needs a gradient; call the model under torch.no_grad()")
            eight_bits.activation_dtype(kind, example(node).device)
            if obstacle := _fallback(node, kind):
                raise ValueError(obstacle)
        if linears and not reaches_aten_passes(module, settings):
            raise ValueError("it needs Inductor's post-grad passes")
    except ValueError as cause:
        raise ValueError(f"activations={kind!r} is refused: {cause}") from None


def _slower_paths(module: GraphModule, settings: Options) -> list[str]:
    reasons = []
    for node in all_nodes(module):
        if is_fpx_linear(node):
            if obstacle := _fallback(node, settings.activations):
                reasons.append(f"linears dequantize their weight at every M: {obstacle}")
            elif settings.activations and (obstacle := shape_obstacle(node)):
                reasons.append(f"linears keep their activations as they are: {obstacle}")
        elif is_experts_linear(node):
            call = LinearCall.experts(tuple(map(example, node.args)), example(node).device)
            if obstacle := call.fallback():
                reasons.append(f"experts run on a slow scalar kernel: {obstacle}")
            elif settings.activations:
                reasons.append(
                    "experts keep their activations as they are: they have no 8-bit kernel"
                )
        elif (note := note_on(node)) and note.is_weight:
            reasons.append(f"a product with a quantized weight is not lowered: {note.obstacle}")
        elif dequantized_inputs(node):
            reasons.append(f"{op_name(node)} reads a quantized weight, which is dequantized for it")
    return [*map(printable, dict.fromkeys(reasons))]


def shape_obstacle(linear: Node) -> str | None:
    """Why the weight of an fpx linear cannot take 8-bit activations, if it cannot."""
    _, _, scales, _, size_k, *_ = map(example, linear.args)
    # K becomes a constant first, as N may have the same symbol.
    if obstacle := eight_bits.k_obstacle(int(size_k)):
        return obstacle
    if _torch_private.is_known(scales.shape[0] == len(_torch_private.without_symbols(scales))):
        return None
    return "N is symbolic; pass the layer and not its weight, or compile with dynamic=False"


def _fallback(linear: Node, activations: str | None) -> str | None:
    return fallback(activations, *map(example, linear.args))


def _inductor_can_run(module: GraphModule) -> bool:
    return not _uses_gpu(module) or _torch_private.has_triton()


def _uses_gpu(module: GraphModule) -> bool:
    values = map(example, all_nodes(module))
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
