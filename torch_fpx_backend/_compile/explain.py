"""Shows what the backend does with each linear of a model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from .._linear import FpxLinear
from .._torch_private import compile_aside
from .._weight import FpxWeight, linear_operands
from .backend import run_passes
from .graphs import dequantized_inputs, graph_modules, is_fpx_linear, is_torch_linear, op_name
from .kernel_choice import LinearCall

_NAMES_SHOWN = 3


@dataclass(frozen=True)
class ExplainedLinear:
    name: str
    shape: tuple[int, ...]  # N, K
    lowered: bool
    reason: str | None = None  # why it is not lowered, or why it takes a slower path
    format: str | None = None
    fusions: tuple[str, ...] = ()
    kernel: str | None = None


@dataclass(frozen=True, repr=False)
class Explanation:
    linears: tuple[ExplainedLinear, ...]

    def __repr__(self) -> str:
        # A layer has a record for each different use of it.
        lowered = {linear.name for linear in self.linears if linear.lowered}
        total = len({linear.name for linear in self.linears})
        lines = [f"{len(lowered)} of {total} linears are lowered to fpx kernels"]
        names_by_verdict = defaultdict(list)
        for linear in self.linears:
            names_by_verdict[_verdict(linear)].append(linear.name)
        for verdict, names in names_by_verdict.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines += [f"  {', '.join(names[:_NAMES_SHOWN])}{more}", f"    {verdict}"]
        return "\n".join(lines)


def _verdict(linear: ExplainedLinear) -> str:
    weight = " ".join(filter(None, ["x".join(map(str, linear.shape)), linear.format]))
    if not linear.lowered:
        return f"{weight}: not lowered: {linear.reason}"
    fusions = "".join(f" + {fusion}" for fusion in linear.fusions)
    return f"{weight}{fusions}: {linear.kernel}" + (f": {linear.reason}" if linear.reason else "")


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the model once on these arguments, and report what the backend does with each linear.

    The model is traced and rewritten as it is under torch.compile, but Inductor is not run.
    """
    if not callable(model):
        raise ValueError(f"explain takes a module or a function, not {type(model).__name__}")
    recorder = _Recorder(model)
    token = _recorder.set(recorder)
    try:
        compile_aside(model, _observe)(*args, **kwargs)
    finally:
        _recorder.reset(token)
    return recorder.finish()


class _Recorder:
    """Hears from the graphs as they run, because one graph may serve many layers."""

    def __init__(self, model: Callable[..., Any]) -> None:
        owner = getattr(model, "__self__", model)
        owner = getattr(owner, "_orig_mod", owner)
        modules = owner.named_modules() if isinstance(owner, nn.Module) else ()
        self._layers = {
            name or "the layer": layer for name, layer in modules if isinstance(layer, nn.Linear)
        }
        # Weak, because a computed weight is soon freed, and another tensor then gets its id.
        self._names = WeakIdKeyDictionary()
        for name, layer in self._layers.items():
            self._names[layer.codes if isinstance(layer, FpxLinear) else layer.weight] = name
        self._numbers = itertools.count()
        self._records: dict[ExplainedLinear, None] = {}

    def add(self, weight: Tensor, **facts: Any) -> None:
        if weight not in self._names:
            self._names[weight] = f"weight {next(self._numbers)}"
        self._records[ExplainedLinear(self._names[weight], **facts)] = None

    def finish(self) -> Explanation:
        seen = {record.name for record in self._records}
        unseen = [
            ExplainedLinear(
                name,
                (layer.out_features, layer.in_features),
                lowered=False,
                reason="it is in no graph: it was not called, or ran outside compiled code",
                format=layer.format,
            )
            if isinstance(layer, FpxLinear)
            else ExplainedLinear(name, tuple(layer.weight.shape), False, _NOT_QUANTIZED)
            for name, layer in self._layers.items()
            if name not in seen
        ]
        return Explanation((*self._records, *unseen))


_NOT_QUANTIZED = "its weight is not quantized"
_recorder: ContextVar[_Recorder] = ContextVar("recorder")


def _observe(module: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
    run_passes(module)
    for part in graph_modules(module):
        for node in [*part.graph.nodes]:
            # Only a call that has run knows its kernel.
            with part.graph.inserting_before(node.next if is_fpx_linear(node) else node):
                if is_fpx_linear(node):
                    part.graph.call_function(_saw_fpx_linear, node.args)
                elif weights := dequantized_inputs(node):
                    part.graph.call_function(_saw_other_use, (op_name(node), *weights))
                elif is_torch_linear(node):
                    weight = linear_operands(*node.args, **node.kwargs)[1]
                    part.graph.call_function(_saw_torch_linear, (weight,))
        part.recompile()
    return module


def _record(weight: Tensor, **facts: Any) -> None:
    # A checkpoint's body runs again in the backward pass, when no one may be listening.
    if recorder := _recorder.get(None):
        recorder.add(weight, **facts)


def _saw_fpx_linear(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, depth: int, bias: Tensor | None
) -> None:
    call = LinearCall(format, len(scales), depth, bias is not None, x.dtype, x.device)
    kernel, reason = call.kernel_that_ran(math.prod(x.shape[:-1]))
    _record(
        codes,
        shape=(call.rows, depth),
        lowered=True,
        reason=reason,
        format=format,
        fusions=("bias",) if call.has_bias else (),
        kernel=kernel,
    )


def _saw_other_use(op: str, *weights: FpxWeight) -> None:
    reason = f"{op} reads the weight, which is dequantized for it"
    for weight in weights:
        shape = tuple(weight.shape)
        _record(weight.codes, shape=shape, lowered=False, reason=reason, format=weight.format)


def _saw_torch_linear(weight: Tensor) -> None:
    _record(weight, shape=tuple(weight.shape), lowered=False, reason=_NOT_QUANTIZED)
