"""Runs the backend up to Inductor's code generation, which takes seconds a graph on a CPU."""

from typing import NamedTuple

import torch
from torch._inductor import config as inductor_config
from torch._inductor.fx_passes.post_grad import reorder_for_locality

from torch_fpx_backend import _torch_private

FUSED = "fpx.fused_linear"


class Launch(NamedTuple):
    """What one fpx op of a graph does."""

    weights: int = 1
    epilogue: str = "identity"
    gate: bool = False
    residual: bool = False
    activations: torch.dtype | None = None
    concatenates: bool = False
    rounding: str = ""
    ranks: tuple[int, ...] = ()
    margins: tuple[int, int] = (0, 0)
    norm: str = ""


def ops(graph):
    calls = (node.target for node in graph.nodes if node.op == "call_function")
    return [str(target).removesuffix(".default") for target in calls]


def fused_nodes(graph):
    return graph.find_nodes(op="call_function", target=torch.ops.fpx.fused_linear.default)


def launches(graph):
    found = []
    for node in graph.nodes:
        if str(node.target).startswith(FUSED):
            x, codes, *_, epilogue, concatenates, rounding, gate, residual, x_scales, _, _ = (
                node.args
            )
            activations = x_scales and x.meta["val"].dtype
            operands = bool(gate), bool(residual)
            output = concatenates, rounding, tuple(up.meta["val"].shape[1] for up in node.args[6])
            output += (node.args[13:15], node.args[8])
            found.append(Launch(len(codes), epilogue, *operands, activations, *output))
        elif str(node.target).startswith(("fpx.linear.", "fpx.linear_no_grad.")):
            found.append(Launch())
    return found


def skip_codegen(monkeypatch):
    """Returns a list that gets each rewritten ATen graph. The graphs then run op by op."""
    graphs = []

    def trace(module, inputs, options):
        def visit(root, is_backward):
            if not torch.is_grad_enabled() and not is_backward:
                reorder_for_locality(root.graph)
            for part in root.modules():
                if aten_pass := inductor_config.post_grad_custom_pre_pass:
                    aten_pass(part.graph)
                part.graph.lint()
                part.recompile()
            graphs.append(root.graph)

        return _torch_private.trace_as_inductor(module, inputs, options, visit)

    monkeypatch.setattr(_torch_private, "compile_with_inductor", trace)
    return graphs
