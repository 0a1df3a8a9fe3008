"""Prints what the fused kernels compile to on each AMD target, as Markdown. It needs no GPU.

    FPX_WITH_HIPRTC_7=build/hiprtc-7/run python benchmarks/isa_table.py [--format fp6_e3m2]

gfx1201 and gfx950 need hipRTC 7. A process holds one hipRTC, so they are compiled in another, which
that program starts. Leave it unset if your own hipRTC is 7 or later.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from torch_fpx_backend._native import core

TARGETS = ("gfx1030", "gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950", "gfx906")
NEED_HIPRTC_7 = ("gfx1201", "gfx950")
SIZE_K = 8192
# The kernel, and the M and N that choose its config.
CASES = {
    "small-M, M = 1": ("small_m", 1, 8192),
    "small-M, M = 32": ("small_m", 32, 8192),
    "tiled, narrowest": ("tiled", 128, 16),
    "tiled, widest": ("tiled", 8192, 28672),
}
COLUMNS = (
    "target",
    "kernel",
    "tokens x rows of a block",
    "vector registers",
    "LDS, KiB",
    "waves a SIMD",
    "vector instructions a weight",
    "matrix share, fp16",
    "matrix share, bf16",
)


def build(source: core.KernelSource) -> tuple[core.Resources, core.MainLoop, float]:
    """Its time is the processor's, which hardly depends on the machine's load."""
    start = time.process_time()
    binary = core.build(source).entry.binary
    seconds = time.process_time() - start
    loop = core.find_main_loop(source.target, core.disassemble_amd(source.target, binary))
    if loop is None:
        raise SystemExit(f"{source} has no main loop")
    return core.read_resources(binary), loop, seconds


def emit(case: str, format: str, dtype: str, target: core.Target) -> tuple[core.KernelSource, str]:
    """The kernel, and the shape of its blocks."""
    kernel, size_m, size_n = CASES[case]
    problem = core.Problem(format, dtype, SIZE_K, [(size_n, True)])
    if kernel == "small_m":
        small_m = core.choose_small_m_config(problem, target, size_m)
        shape = f"{small_m.block_m} x {small_m.n_tiles * core.TILE_N}"  # its waves split K
        return core.emit_small_m(problem, small_m, target), shape
    tiled = core.choose_tiled_config(problem, target, size_m)
    shape = f"{tiled.block_m} x {tiled.waves * tiled.n_tiles * core.TILE_N}"
    return core.emit_tiled(problem, tiled, target), shape


def measure(name: str, format: str) -> tuple[list[list[str]], float]:
    """One target's rows, and its slowest compile."""
    target, rows, slowest = core.Target(name), [], 0.0
    for case in CASES:
        source, shape = emit(case, format, "float16", target)
        used, loop, seconds = build(source)
        _, bfloat16_loop, bfloat16_seconds = build(emit(case, format, "bfloat16", target)[0])
        slowest = max(slowest, seconds, bfloat16_seconds)
        occupancy = core.find_occupancy(target, used, source.threads, source.shared_bytes)
        # The portable kernel's multiply-adds stand in for matrix instructions.
        others = loop.vector if loop.matrix else loop.vector - loop.multiplies
        shares = [
            f"{each.matrix_share:.0%}" if each.matrix else "-" for each in (loop, bfloat16_loop)
        ]
        rows.append(
            [
                name,
                case,
                shape,
                str(used.vector_registers),
                f"{(used.static_lds_bytes + source.shared_bytes) / 1024:.0f}",
                f"{occupancy.waves:g}" if occupancy else "-",
                f"{others / (loop.weight_bytes * 8 / core.find_format(format).bits):.2f}",
                *shares,
            ]
        )
    return rows, slowest


def measure_with_its_compiler(name: str, format: str) -> tuple[list[list[str]], float]:
    launcher = os.environ.get("FPX_WITH_HIPRTC_7")
    if name not in NEED_HIPRTC_7 or not launcher:
        return measure(name, format)
    command = [launcher, sys.executable, __file__, "--format", format, "--json-of", name]
    rows, slowest = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return rows, slowest


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print("|---" * len(columns) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--format", choices=("fp6_e3m2", "fp6_e2m3"), default="fp6_e3m2")
    parser.add_argument("--json-of", metavar="TARGET", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.json_of:
        print(json.dumps(measure(options.json_of, options.format)))
        return

    slowest = {}
    with tempfile.TemporaryDirectory() as cache:
        # A hit in either cache would take no time.
        os.environ.update(FPX_CACHE_DIR=cache, AMD_COMGR_CACHE="0")
        print_header(COLUMNS)
        for name in TARGETS:
            rows, slowest[name] = measure_with_its_compiler(name, options.format)
            for row in rows:
                print_row(row)
    print()
    print_header(["target", "slowest compile, s"])
    for name, seconds in slowest.items():
        print_row([name, f"{seconds:.1f}"])


if __name__ == "__main__":
    main()
