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
from .fuse_residuals import fuse_residuals
from .launch import Launch, find_launches
from .nodes import Order
from .shared_inputs import SharedInputs

_log = logging.getLogger("torch_fpx_backend.backend")


def rewrite(
    graph: Graph, options: Options, assumed_m: int | None = None
) -> dict[Launch, Node | None]:
    """Returns each launch with its new op, or with None if its fpx.linear stays as it was."""
    if not (launches := find_launches(graph)):
        return {}
    order = Order(graph)
    inputs = SharedInputs(graph, order)
    forecast = Forecast(assumed_m)
    if options.fuse:
        launches = _fuse(launches, order, inputs, options, forecast)
    rounding = Rounding(options.activations, launches, forecast)
    for launch in launches:
        launch.activations, launch.why_not_8_bits = rounding.choose(launch)
        if forecast.vendor_gemm(launch, launch.activations) is not None:
            concatenate(launch)
    _report(launches)
    changed = [launch for launch in launches if launch.fusions or options.autotune]
    ops = emit_launches(graph, changed, order, inputs, options.autotune)
    return {launch: ops.get(launch) for launch in launches}


def _fuse(
    launches: list[Launch], order: Order, inputs: SharedInputs, options: Options, forecast: Forecast
) -> list[Launch]:
    """After the vendor's GEMM, an epilogue is a pass over memory of its own.

    Inductor does better where it can join that work to the next kernel: a residual to the next
    norm, or an activation to the rounding of the next linear's input.
    """

    def ending_in_vendor_gemm(launches: list[Launch]) -> set[Launch]:
        rounding = Rounding(options.activations, launches, forecast)
        return {
            launch
            for launch in launches
            if launch.epilogue == "identity"
            and forecast.vendor_gemm(launch, rounding.choose(launch)[0])
            in (core.VendorGemm.wide, core.VendorGemm.scaled)
        }

    left = ending_in_vendor_gemm(launches) if options.activations else set()
    kept = {*fuse_activations([each for each in launches if each not in left], order, inputs)}
    launches = [launch for launch in launches if launch in left or launch in kept]
    left = ending_in_vendor_gemm(launches)
    fuse_residuals([launch for launch in launches if launch not in left], order)
    return inputs.group(launches)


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
