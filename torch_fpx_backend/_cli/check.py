"""fpx check: runs each kind of kernel on each GPU, against the CPU's result."""

import argparse
import platform
from collections.abc import Iterator
from contextlib import suppress

from .. import __version__
from .._base.messages import printable
from .._native import core, find_format
from .common import Commands, settings_in_force

_MAIN_FORMATS = ("fp6_e2m3", "fp6_e3m2", "nvfp4", "mxfp4", "int4_zp", "fp8_e4m3")
# N, K and bias. Each is long enough for the main loops, and the second is ragged at every edge.
_LAYERS = {"float16": (272, 4096, False), "bfloat16": (77, 1003, True), "float32": (77, 1003, True)}


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "check",
        help="test the kernels on this machine's GPUs",
        description="Run each kind of kernel on each GPU, and compare its results with the CPU's. "
        "It talks to the GPU runtime itself, so any build of torch will do.",
    )
    parser.add_argument(
        "--format", action="append", help=f"may be repeated; default: {', '.join(_MAIN_FORMATS)}"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    formats = [find_format(name) for name in options.format or _MAIN_FORMATS]
    vendor, runtime = _runtime_with_devices()
    _show(f"fpx {__version__} on {platform.platform()}")
    _show(f"runtime:  {runtime.path} (version {runtime.version})")
    _show(f"compiler: {core.compiler_path(vendor)}")
    for name, value in settings_in_force().items():
        _show(f"setting:  {name}={value}")

    faults = []
    for ordinal in range(runtime.devices):
        gpu = core.Gpu.get(vendor, ordinal)
        _show(f"device {ordinal}: {gpu.name}, {gpu.target.name} ({gpu.target.family})")
        for format in formats:
            for source in _kernels(format, gpu.target):
                faults.append(_find_fault(gpu, source))
                _show(f"  FAILED  {source}\n    {faults[-1]}" if faults[-1] else f"  ok  {source}")
    if failed := sum(map(bool, faults)):
        raise RuntimeError(f"{failed} of {len(faults)} kernels failed; please report this output")
    _show(f"All {len(faults)} kernels are right.")


def _show(line: str) -> None:
    print(printable(line, multiline=True), flush=True)


def _runtime_with_devices() -> tuple[core.Vendor, core.Runtime]:
    reasons = []
    for vendor in (core.Vendor.amd, core.Vendor.nvidia):
        try:
            runtime = core.Runtime(vendor)
        except RuntimeError as error:
            if vendor == core.Vendor.amd and "FPX_HIP" in settings_in_force():
                raise
            reasons.append(f"{str(error).partition(' Searched')[0].rstrip('.')}.")
            continue
        if runtime.devices > 0:
            return vendor, runtime
        reasons.append(f"{runtime.path}: {runtime.error or 'it has no device'}.")
    raise RuntimeError(f"there is no GPU to check. {' '.join(reasons)}")


def _kernels(format: core.Format, target: core.Target) -> Iterator[core.KernelSource]:
    if format.is_permuted:
        yield from (core.emit_permute(dtype, target) for dtype in _LAYERS)
        format = format.in_order
    for dtype, (size_n, size_k, has_bias) in _LAYERS.items():
        problem = core.Problem(format.name, dtype, size_k, [(size_n, has_bias)])
        sources = core.emit_all(problem, target)
        if not core.fused_obstacle(problem):
            # So small a layer would never get the wide tiles that a real one does.
            sources += [
                core.emit_tiled(problem, c, target) for c in core.tiled_configs(problem, target)
            ]
        yield from {source.text: source for source in sources}.values()
    yield core.emit_gather(problem, target)
    yield from _fusions(format, target)
    yield from _experts(format, target)
    for conversion in (core.Kind.encode, core.Kind.decode, core.Kind.pack):
        yield core.emit_conversion(conversion, format, target)


def _fusions(format: core.Format, target: core.Target) -> Iterator[core.KernelSource]:
    """Of a layer with everything in its epilogue, and each type of activations that it may have."""
    inputs = [""]
    for kind in ("fp8", "int8"):
        with suppress(ValueError):
            inputs.append(core.activation_type(kind, target))
    for input in inputs:
        name, halves = format.name, [(136, True), (136, True)]
        if not core.multiplies_as_stored(name, input):
            yield core.emit_requantize(name, 1040, input, target)
            name = core.format_of(input)
        problem = core.Problem(name, "float16", 1040, halves, "geglu", input, True, True)
        kinds = {source.name: source for source in core.emit_all(problem, target)}
        yield from (
            source
            for source in kinds.values()
            if not input or "activations" in dict(source.properties)
        )
        if input:
            yield core.emit_round_tokens("float16", [1040], input, target, "layer modulate add")
    problem = core.Problem(format.name, "bfloat16", 1040, halves, "swiglu", norm="rms multiply")
    if not core.fused_obstacle(problem):
        yield from core.emit_defaults(problem, target, 1)


def _experts(format: core.Format, target: core.Target) -> Iterator[core.KernelSource]:
    """Of the plans for one token and for many."""
    problem = core.experts_problem(format.name, "bfloat16", 264, 96, True, "swiglu", sums=True)
    plans = [core.emit_plans(problem, target, 1)[0], *core.emit_plans(problem, target, 128)]
    yield from {source.text: source for plan in plans for source in plan.kernels}.values()


def _find_fault(gpu: core.Gpu, source: core.KernelSource) -> str:
    try:
        return gpu.find_fault(source)
    except RuntimeError as error:  # the report is worth more if it goes on
        return str(error)
    except ValueError as error:  # the compiler lacks the target, which is no fault of the usage
        raise RuntimeError(str(error)) from None
