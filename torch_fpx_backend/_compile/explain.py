"""Shows what the backend does with each linear of a model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from .._base.form import layer_name
from .._base.messages import printable
from .._experts_op import count_experts
from .._foreign.torchao.tensors import is_torchao_tensor
from .._foreign.weight import is_byte_tensor
from .._formats.packed_bytes import PackedBytes
from .._ops import size_n_of
from .._quantize.convert import diffusers_hook
from .._quantize.layer_choice import quantized_weights
from .._torch_private import compile_arguments, compile_aside
from .._weight import FpxWeight
from .backend import run_passes
from .explain_fusions import Fused, find_fusions
from .graphs import (
    NOT_QUANTIZED,
    dequantized_inputs,
    graph_modules,
    is_experts_linear,
    is_fpx_linear,
    is_own_linear,
    is_torch_linear,
    op_name,
    why_left,
)
from .kernel_choice import LinearCall, experts_m
from .lower_foreign import note_on
from .options import parse_options
from .products import as_product

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class ExplainedLinear:
    name: str
    shape: tuple[int, ...]  # N, K, after the number of experts if it has those
    lowered: bool
    reason: str | None = None  # why it is not lowered, or why it takes a slower path
    format: str | None = None
    fusions: tuple[str, ...] = ()
    kernel: str | None = None
    in_place: bool = False  # whether the kernel reads another library's layout
    is_adapter: bool = False  # whether it is a dense factor of a fused low-rank term


@dataclass(frozen=True, repr=False)
class Explanation:
    linears: tuple[ExplainedLinear, ...]

    def __repr__(self) -> str:
        # A layer has a record for each different use of it.
        lowered = {linear.name for linear in self.linears if linear.lowered}
        total = len({linear.name for linear in self.linears if not linear.is_adapter})
        lines = [f"{len(lowered)} of {total} linears are lowered to fpx kernels"]
        if adapters := {linear.name for linear in self.linears if linear.is_adapter}:
            lines[0] += f", and {len(adapters)} more are their adapters"
        names_by_verdict = defaultdict(list)
        for linear in self.linears:
            names_by_verdict[_verdict(linear)].append(linear.name)
        for verdict, names in names_by_verdict.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines += [f"  {', '.join(names[:_NAMES_SHOWN])}{more}", f"    {verdict}"]
        return "\n".join(map(printable, lines))


def _verdict(linear: ExplainedLinear) -> str:
    if linear.is_adapter:
        return _IS_ADAPTER
    weight = " ".join(filter(None, ["x".join(map(str, linear.shape)), linear.format]))
    if not linear.lowered:
        return f"{weight}: not lowered: {linear.reason}"
    weight += " read in place" if linear.in_place else ""
    fusions = "".join(f" + {fusion}" for fusion in linear.fusions)
    return f"{weight}{fusions}: {linear.kernel}" + (f": {linear.reason}" if linear.reason else "")


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the model once on these arguments, and report what the backend does with each linear.

    The model is traced and rewritten as it is under torch.compile, but no code is generated.
    If it is compiled already, or a module of it is, the same mode and options apply.
    """
    if not callable(model):
        raise ValueError(f"explain takes a module or a function, not {type(model).__name__}")
    recorder = _Recorder(model)
    token = _recorder.set(recorder)
    try:
        compile_aside(model, _observe, **_arguments_of_compile(model))(*args, **kwargs)
    finally:
        _recorder.reset(token)
    return recorder.finish()


def _arguments_of_compile(model: Callable[..., Any]) -> dict[str, Any]:
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    return next(filter(None, map(compile_arguments, parts)), {})


class _Recorder:
    """Hears from the graphs as they run, because one graph may serve many layers."""

    def __init__(self, model: Callable[..., Any]) -> None:
        owner = getattr(model, "__self__", model)
        owner = getattr(owner, "_orig_mod", owner)
        owner = owner if isinstance(owner, nn.Module) else nn.Module()
        modules = owner.named_modules()
        self._layers = {
            name or "the layer": layer for name, layer in modules if isinstance(layer, nn.Linear)
        }
        # Weak, because a computed weight is soon freed, and another tensor then gets its id.
        self._names = WeakIdKeyDictionary()
        for name, tensor in (*owner.named_parameters(), *owner.named_buffers()):
            if isinstance(tensor, PackedBytes):
                self._names[tensor] = name.removesuffix("codes").rstrip("._")
            elif _is_foreign(tensor):
                self._names[tensor] = name.removesuffix(".weight")
        for name, holder in quantized_weights(owner).items():
            self._names[holder._codes(name.rpartition(".")[2])] = layer_name(name) or "the layer"
        for name, layer in self._layers.items():
            self._names[_key_of(layer)] = name
        self._numbers = itertools.count()
        self._records: dict[ExplainedLinear, None] = {}

    def add(self, weight: Tensor, **facts: Any) -> None:
        if weight not in self._names:
            self._names[weight] = f"weight {next(self._numbers)}"
        name = self._names[weight]
        if facts.get("reason") == NOT_QUANTIZED and _is_cast_by_hook(self._layers.get(name)):
            facts["reason"] = _CAST_BY_HOOK
        self._records[ExplainedLinear(name, **facts)] = None

    def finish(self) -> Explanation:
        seen = {record.name for record in self._records}
        unseen = [_unseen(name, layer) for name, layer in self._layers.items() if name not in seen]
        return Explanation((*self._records, *unseen))


def _key_of(layer: nn.Linear) -> Tensor:
    return layer.weight.codes if isinstance(layer.weight, FpxWeight) else layer.weight


def _unseen(name: str, layer: nn.Linear) -> ExplainedLinear:
    if isinstance(weight := layer.weight, FpxWeight):
        return ExplainedLinear(name, tuple(weight.shape), False, _IN_NO_GRAPH, weight.format)
    reason = why_left(layer.weight)
    if _is_cast_by_hook(layer):
        reason = _CAST_BY_HOOK
    elif _is_foreign(layer.weight):
        reason = "no graph has a product with its weight in a form that the backend knows"
    return ExplainedLinear(name, tuple(layer.weight.shape), False, reason)


def _is_foreign(tensor: Tensor) -> bool:
    return is_torchao_tensor(tensor) or is_byte_tensor(tensor)


def _is_cast_by_hook(layer: nn.Module | None) -> bool:
    return layer is not None and diffusers_hook(layer) is not None


_IS_ADAPTER = "dense, and part of a fused low-rank term"
_IN_NO_GRAPH = "it is in no graph: it was not called, or ran outside compiled code"
_CAST_BY_HOOK = "diffusers casts its weight outside the graph; convert_ repacks it"
_recorder: ContextVar[_Recorder] = ContextVar("recorder")


def _observe(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> GraphModule:
    settings = parse_options(mode, options)
    run_passes(module, settings)
    fusions = find_fusions(module, example_inputs, settings)
    for part in graph_modules(module):
        nodes = {node.name: node for node in part.graph.nodes}
        for node in nodes.values():
            if listener := _listener(node, nodes, fusions.get(node, Fused())):
                # Only a call that has run knows its kernel.
                has_kernel = is_fpx_linear(node) or is_experts_linear(node)
                with part.graph.inserting_before(node.next if has_kernel else node):
                    part.graph.call_function(*listener)
        part.recompile()
    return module


def _listener(
    node: Node, nodes: dict[str, Node], fused: Fused
) -> tuple[Any, tuple[Any, ...]] | None:
    """A function that records what the node does, and its arguments."""
    if is_own_linear(node):
        return _fpx_listener(fused, str(node.args[3]), False), (node.args[1], *node.args)
    if is_experts_linear(node):
        return _saw_experts, node.args
    if note := note_on(node):
        if note.format:
            return _fpx_listener(fused, note.format, True), (nodes[note.weight], *node.args)
        return _saw_near_miss, (nodes[note.weight], note.obstacle)
    if weights := dequantized_inputs(node):
        return _saw_other_use, (op_name(node), *weights)
    if is_torch_linear(node) and (product := as_product(node)):
        return _saw_adapter if fused.is_adapter else _saw_torch_linear, (product.weight,)
    return None


def _record(weight: Tensor, **facts: Any) -> None:
    # A checkpoint's body runs again in the backward pass, when no one may be listening.
    if recorder := _recorder.get(None):
        recorder.add(weight, **facts)


def _fpx_listener(fused: Fused, format: str, in_place: bool) -> Callable[..., None]:
    def saw_fpx_linear(weight: Tensor, *arguments: Any) -> None:
        x, _, scales, text, size_k, bias, *_ = arguments
        size_m, size_n = math.prod(x.shape[:-1]), size_n_of(scales, text)
        call = fused.rehearse(size_m, x.device) or LinearCall.plain(*arguments)
        kernel, reason = call.kernel_that_ran(size_m)
        reason = "; ".join(filter(None, [reason, fused.reason])) or None
        fusions = fused.fusions if bias is None else ("bias", *fused.fusions)
        facts = {"format": format, "in_place": in_place, "fusions": fusions, "kernel": kernel}
        _record(weight, shape=(size_n, size_k), lowered=True, reason=reason, **facts)

    return saw_fpx_linear


def _saw_experts(*arguments: Any) -> None:
    x, _, codes, scales, format, size_k, size_n, bias, epilogue, weights = arguments
    call = LinearCall.experts(arguments, x.device)
    kernel, reason = call.kernel_that_ran(experts_m(*arguments) or 0)
    fused = {"bias": bias is not None, epilogue: epilogue != "identity"}
    fused["weighted sum"] = weights is not None
    fusions = tuple(name for name, is_fused in fused.items() if is_fused)
    facts = {"format": format, "fusions": fusions, "kernel": kernel, "reason": reason}
    _record(codes, shape=(count_experts(scales, size_n), size_n, size_k), lowered=True, **facts)


def _saw_near_miss(weight: Tensor, reason: str) -> None:
    _record(weight, shape=tuple(weight.shape), lowered=False, reason=reason)


def _saw_other_use(op: str, *weights: FpxWeight) -> None:
    reason = f"{op} reads the weight, which is dequantized for it"
    for weight in weights:
        shape = tuple(weight.shape)
        _record(weight.codes, shape=shape, lowered=False, reason=reason, format=weight.format)


def _saw_adapter(weight: Tensor) -> None:
    _record(weight, shape=tuple(weight.shape), lowered=False, reason=_IS_ADAPTER, is_adapter=True)


def _saw_torch_linear(weight: Tensor) -> None:
    _record(weight, shape=tuple(weight.shape), lowered=False, reason=why_left(weight))
