"""The order of the passes."""

import logging
from collections import Counter

from torch.fx import Graph, Node

from ..._native import core
from ..options import Options
from .concatenate import concatenate
from .eight_bits import Rounding
from .emit_launches import emit_launches
from .forecast import Forecast
from .fuse_activations import fuse_activations
from .fuse_norms import fuse_norms
from .fuse_residuals import fuse_residuals
from .joined_inputs import write_in_place
from .launch import Launch, find_launches
from .low_rank import fuse_low_rank
from .nodes import Order
from .permuted_inputs import split_off_permutations
from .recognize_norm import recognize_norms
from .rejoin_slices import rejoin_slices
from .shared_inputs import SharedInputs

_log = logging.getLogger("torch_fpx_backend.backend")


def rewrite(
    graph: Graph, options: Options, forecast: Forecast | None = None
) -> dict[Launch, Node | None]:
    """Returns each launch with its new op, or with None if its fpx.linear stays as it was."""
    split_off_permutations(graph)
    if options.fuse:
        rejoin_slices(graph)
    if not (launches := find_launches(graph, options.activations)):
        return {}
    order = Order(graph)
    inputs = SharedInputs(graph, order)
    forecast = forecast or Forecast()
    if options.fuse:
        fuse_low_rank(launches, order, inputs)
        launches = fuse_activations(launches, order, inputs)
        recognize_norms(launches, order)
        rounding = Rounding(options.activations, launches, forecast, order)
        fuse_residuals(
            [each for each in launches if not _ends_in_vendor_gemm(each, rounding, forecast)], order
        )
        launches = inputs.group(launches)
    rounding = Rounding(options.activations, launches, forecast, order)
    for launch in launches:
        launch.activations, launch.why_not_8_bits = rounding.choose(launch)
        launch.lows_from_codes = bool(launch.activations) and rounding.has_lows_from_codes(launch)
        if launch.activations and (producer := rounding.producer(launch)):
            producer.rounds_for = launch
        elif launch.activations and options.fuse:
            launch.parts, launch.rounding_norm = rounding.parts(launch), launch.norm
        if forecast.vendor_gemm(launch, launch.activations) is not None:
            concatenate(launch)
    if options.fuse:
        write_in_place(launches, order)
    if options.fuse and not options.autotune:
        fuse_norms(launches, forecast)
    _report(launches)
    changed = [launch for launch in launches if launch.fusions or options.autotune]
    ops = emit_launches(graph, changed, order, inputs, options.autotune)
    return {launch: ops.get(launch) for launch in launches}


def _ends_in_vendor_gemm(launch: Launch, rounding: Rounding, forecast: Forecast) -> bool:
    """A residual would then cost a pass over memory, where Inductor joins it to the next norm."""
    gemm = forecast.vendor_gemm(launch, rounding.choose(launch)[0])
    return launch.epilogue == "identity" and gemm in (core.VendorGemm.wide, core.VendorGemm.scaled)


def identity(options: Options) -> str:
    """What the rewrite depends on besides the graph and our code, which are in every cache key."""
    return f"fpx {options.fuse} {options.activations} {options.autotune}"


def _report(launches: list[Launch]) -> None:
    fusions = Counter(name for launch in launches for name in launch.fusions)
    counts = ", ".join(f"{count} with {name}" for name, count in fusions.items())
    linears = sum(len(launch.linears) for launch in launches)
    _log.info("%d linears run in %d launches: %s", linears, len(launches), counts or "none fused")
    reasons = Counter(launch.why_not_8_bits for launch in launches if launch.why_not_8_bits)
    for reason, count in reasons.items():
        _log.info("%d launches keep their activations as they are: %s", count, reason)
