"""Activations of 8 bits, with one scale a token that is found at run time."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _torch_private
from ..._native import core
from ..kernel_choice import target_of
from ..options import Options
from .forecast import Forecast
from .joined_inputs import joined_input
from .launch import Launch
from .nodes import (
    CASTS,
    Order,
    aten,
    call,
    iota,
    is_cheap_and_pure,
    is_view,
    keeps_rows,
    leading_sizes,
    value,
)
from .requantize import FEWEST_TOKENS_TO_REQUANTIZE, fallback, is_requantized

_STEP = 16  # of K
# Below this the weight's bytes are the whole cost.
FEWEST_TOKENS = 64
_LONGEST_HELD_ROW = 8192
# For a lower N, a pass that rounds the input takes longer than it saves. This was timed on Hopper,
# and the other cards with 8 bits have about its ratio of arithmetic to bandwidth.
FEWEST_OUTPUTS = 1536


def activation_dtype(kind: str, device: torch.device) -> torch.dtype:
    """ValueError if the device has no such kernel."""
    dtype: torch.dtype = getattr(torch, core.activation_type(kind, target_of(device)))
    return dtype


def k_obstacle(kind: str, size_k: int) -> str | None:
    if kind == "int8" and size_k > core.MAX_ROUNDED_N:
        return f"K={size_k} is over {core.MAX_ROUNDED_N}"
    return f"K={size_k} is no multiple of {_STEP}" if size_k % _STEP else None


def reading_rows_once(options: Options) -> AbstractContextManager[Any]:
    """Inductor would read a row of over 1024 three times: for a norm, a peak and the codes."""
    is_allowed = options.inductor.get("triton.persistent_reductions", True)
    if options.activations == "fp8" and is_allowed:
        return _torch_private.with_persistent_reductions(_LONGEST_HELD_ROW)
    return nullcontext()


class Rounding:
    """Which launches take 8 bits. `kind` is "fp8", "int8" or None."""

    def __init__(self, kind: str | None, launches: list[Launch], forecast: Forecast) -> None:
        self._kind, self._forecast = kind, forecast
        self._results = {result.node for launch in launches for result in launch.results}
        self._producers = {
            launch.results[0].past_copies().node: launch
            for launch in launches
            if kind and self._can_round(launch)
        }

    def producer(self, launch: Launch) -> Launch | None:
        """The launch that can round this one's input as it computes it."""
        return self._producers.get(launch.x) if {*launch.x.users} == {*launch.linears} else None

    def _can_round(self, launch: Launch) -> bool:
        """After the vendor's GEMM, an activation has a pass of its own that sees whole tokens."""
        return (
            launch.epilogue != "identity"
            and len(launch.results) == 1
            and not launch.has_operands
            and launch.results[0].past_copies().reshape is None
            and launch.weights[0].size_n <= core.MAX_ROUNDED_N
            and self._forecast.vendor_gemm(launch, None) is not None
        )

    def choose(self, launch: Launch) -> tuple[torch.dtype | None, str | None]:
        """The dtype of its activations, or else why they stay as they are."""
        if self._kind is None:
            return None, None
        x = value(launch.x)
        dtype = activation_dtype(self._kind, x.device)
        if obstacle := k_obstacle(self._kind, launch.size_k) or self._why_no_gain(launch, dtype):
            return None, obstacle
        # Under dynamic=True, K may still be a symbol. This makes it a constant.
        if (size_k := int(x.shape[-1])) != launch.size_k:
            raise ValueError(f"the weight has K={launch.size_k}, but the input has K={size_k}")
        return dtype, None

    def _why_no_gain(self, launch: Launch, dtype: torch.dtype) -> str | None:
        if fallback(None, *map(value, launch.linears[0].args)):
            return None  # With 16 bits it would be dequantized, which takes longer still.
        if self._forecast.has_under(FEWEST_TOKENS, launch):
            return f"under {FEWEST_TOKENS} tokens gain nothing from 8 bits"
        if (
            is_requantized(launch.format, dtype)
            and target_of(value(launch.x).device) is not None
            and self._forecast.has_under(FEWEST_TOKENS_TO_REQUANTIZE, launch)
        ):
            return f"under {FEWEST_TOKENS_TO_REQUANTIZE} tokens gain less than requantizing costs"
        if sum(weight.size_n for weight in launch.weights) < (fewest := self._fewest(launch)):
            return f"under {fewest} outputs gain less than the rounding costs here"
        return None

    def parts_for_our_kernel(self, launch: Launch, order: Order | None) -> list[Node]:
        """Empty if Inductor rounds the input. With no order, no concatenation is taken apart."""
        if self._is_inductors(launch.x) or launch.size_k > core.MAX_ROUNDED_N:
            return []
        joined = order and joined_input(launch, order)
        if not joined or joined.has_other_readers or launch.has_low_rank:
            return [launch.x]
        is_regular = not any(width % _STEP for width in joined.widths)
        return (
            joined.parts if is_regular and len(joined.parts) <= core.MAX_TOKEN_PARTS else [launch.x]
        )

    def _fewest(self, launch: Launch) -> int:
        """The outputs that pay for the rounding."""
        if (target := target_of(value(launch.x).device)) is None:
            return 0
        by_vendor = self._forecast.vendor_gemm(launch, None) is not None
        is_free = self.producer(launch) or self._is_inductors(launch.x)
        return FEWEST_OUTPUTS if target.family == "Hopper" or (by_vendor and not is_free) else 0

    def _is_inductors(self, node: Node) -> bool:
        """Whether Inductor computes it, and so can round it in the same kernel."""
        if self._kind == "int8":  # Only our own kernels rotate the values.
            return False
        while node not in self._results and is_cheap_and_pure(node):
            source: Any = node.args[0]
            if not (is_view(node) or (isinstance(source, Node) and keeps_rows(node, source))):
                return True
            node = source
        return False


def quantize(x: Node, dtype: torch.dtype) -> tuple[Node, Node]:
    """Emits fp8 codes, in the kernels' order of K, and their scales."""
    graph, cast = x.graph, CASTS[0]
    largest = float(torch.finfo(dtype).max)
    # With one float32 copy of x for both uses, Inductor would store that copy.
    peaks = call(graph, aten.amax.default, call(graph, aten.abs.default, x), [-1], True)
    scales = call(graph, aten.mul.Tensor, call(graph, cast, peaks, torch.float32), 1 / largest)
    # A row of zeros must have a finite reciprocal.
    scales = call(graph, aten.clamp_min.default, scales, torch.finfo(torch.float32).tiny)
    scaled = call(graph, aten.mul.Tensor, x, call(graph, aten.reciprocal.default, scales))
    scaled = call(graph, aten.clamp_min.default, scaled, -largest)
    scaled = call(graph, aten.clamp_max.default, scaled, largest)
    codes = _in_kernel_order(call(graph, cast, scaled, dtype), leading_sizes(x))
    return codes, call(graph, aten.squeeze.dim, scales, -1)


def _in_kernel_order(codes: Node, leading: list[int | Node]) -> Node:
    """Interleaves the halves of each step.

    Inductor fuses a scatter into the norm's kernel, but gives a transposed view its own kernel.
    """
    graph, example = codes.graph, value(codes)
    size_k, whole_dims = int(example.shape[-1]), [None] * len(leading)
    # In deterministic mode a scatter would be a sort.
    if torch.are_deterministic_algorithms_enabled():
        sources = _transposed_steps(graph, size_k, 2, example.device)
        return call(graph, _torch_private.unchecked_index, codes, [*whole_dims, sources])
    places = _transposed_steps(graph, size_k, _STEP // 2, example.device)
    shape = [*leading, size_k]
    out = call(graph, aten.empty.memory_format, shape, dtype=example.dtype, device=example.device)
    return call(graph, _torch_private.unchecked_index_put, out, [*whole_dims, places], codes)


def _transposed_steps(graph: Graph, size_k: int, columns: int, device: torch.device) -> Node:
    """Where each k goes, if each step is a matrix with so many columns and is transposed."""
    k = iota(graph, size_k, device)

    def digit(unit: int, count: int) -> Node:
        quotient = call(graph, aten.div.Tensor_mode, k, unit, rounding_mode="floor")
        return call(graph, aten.remainder.Scalar, quotient, count)

    rows = _STEP // columns
    within = call(graph, aten.add.Tensor, digit(columns, rows), digit(1, columns), alpha=rows)
    return call(graph, aten.add.Tensor, within, digit(_STEP, size_k // _STEP), alpha=_STEP)
