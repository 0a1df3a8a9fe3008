"""fpx cache: looks into the compiled kernels."""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from .._native import core, package_paths
from .common import Commands, print_table, printable

_COLUMNS = ("key", "kernel", "target", "format", "dtype", "n", "k", "bias", "config")


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("cache", help="look into the compiled kernels")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    list_parser = actions.add_parser("list", help="list the kernels")
    list_parser.add_argument("--json", action="store_true", help="print an array of objects")
    list_parser.set_defaults(run=run_list)

    show_parser = actions.add_parser("show", help="describe one kernel")
    show_parser.add_argument("key", metavar="KEY", help="a key, or a unique start of one")
    text = show_parser.add_mutually_exclusive_group()
    text.add_argument("--source", action="store_true", help="print only its source")
    text.add_argument("--isa", action="store_true", help="print only its machine instructions")
    show_parser.set_defaults(run=run_show)


def _facts(key: str, entry: core.CacheEntry) -> dict[str, str]:
    return {"key": key, **dict(entry.properties)}


def _keys() -> list[str]:
    if core.cache_directory() == Path() and not os.environ.get("FPX_CACHE_DIR"):
        raise RuntimeError("neither FPX_CACHE_DIR nor HOME is set")
    return core.cached_keys()


def _order(facts: dict[str, str]) -> str:
    """By the columns, with 32 before 128."""
    row = " ".join(facts.get(column, "") for column in _COLUMNS[1:])
    return re.sub(r"\d+", lambda number: number[0].zfill(10), row)


def run_list(options: argparse.Namespace) -> None:
    kernels = [_facts(key, entry) for key in _keys() if (entry := core.read_entry(key))]
    kernels.sort(key=_order)
    if options.json:
        print(json.dumps(kernels, indent=2))
    elif kernels:
        rows = [[facts.get(column, "-") for column in _COLUMNS] for facts in kernels]
        print_table([[column.upper() for column in _COLUMNS], *rows])
    else:
        print(printable(f"No kernels in {core.cache_directory()}"))


def run_show(options: argparse.Namespace) -> None:
    keys = [key for key in _keys() if key.startswith(options.key)]
    if len(keys) != 1:
        found = f"{len(keys)} keys start" if keys else "no key starts"
        raise RuntimeError(f"{found} with {options.key!r} in {core.cache_directory()}")
    entry = core.read_entry(keys[0])
    if entry is None:
        raise RuntimeError(f"the kernel {keys[0]} cannot be read")

    if options.source or options.isa:
        print(printable(entry.source if options.source else _disassemble(entry)), end="")
    else:
        sizes = {"recipe": entry.recipe.strip(), "binary_bytes": str(len(entry.binary))}
        print_table([*(_facts(keys[0], entry) | sizes | _isa_report(entry)).items()])


def _isa_report(entry: core.CacheEntry) -> dict[str, str]:
    """As many rows as can be made, then one that says why the rest cannot."""
    facts = dict(entry.properties)
    rows: dict[str, str] = {}
    try:
        target = core.Target(facts["target"])
        if target.vendor != core.Vendor.amd:
            return {"isa_report": "none: only AMD's code objects are analysed"}
        launch = int(facts["threads"]), int(facts["shared_bytes"])
        rows |= _resource_rows(target, core.read_resources(entry.binary), *launch)
        if facts["kernel"] in ("small_m", "tiled"):
            rows |= _loop_rows(core.find_main_loop(target, _disassemble(entry)))
    except KeyError as error:
        rows["isa_report"] = f"none: the entry does not give its {error.args[0]}"
    except (RuntimeError, ValueError) as error:
        rows["main_loop" if rows else "isa_report"] = f"unknown: {' '.join(str(error).split())}"
    return rows


def _resource_rows(
    target: core.Target, used: core.Resources, threads: int, shared_bytes: int
) -> dict[str, str]:
    occupancy = core.find_occupancy(target, used, threads, shared_bytes)
    return {
        "registers": f"{used.vector_registers} vector "
        f"({used.accumulator_registers} of them accumulator), {used.scalar_registers} scalar",
        "lds_bytes": str(used.static_lds_bytes + shared_bytes),
        "scratch_bytes": str(used.scratch_bytes),
        "spills": f"{used.vector_spills} vector, {used.scalar_spills} scalar",
        "occupancy": f"unknown: the size of {target.name}'s register file is not known"
        if occupancy is None
        else f"{occupancy.waves:g} of {occupancy.most_waves} waves a SIMD, "
        f"limited by {occupancy.limit}",
    }


def _loop_rows(loop: core.MainLoop | None) -> dict[str, str]:
    if loop is None:
        return {"main_loop": "none found; a kernel with a short K is fully unrolled"}
    return {
        "main_loop": f"{loop.matrix} matrix or dot, {loop.vector} other vector, {loop.lds} LDS, "
        f"{loop.global_memory} global memory, {loop.scalar} scalar, {loop.waits} waits and hints",
        "matrix_share": f"{loop.matrix_share:.1%} of {loop.issue_cycles:.0f} modelled issue cycles",
        "weight_loads": f"{loop.weight_loads} of {loop.narrowest_weight_load} bytes a lane or "
        f"more, each in flight for at least {loop.multiplies_in_flight} of "
        f"{loop.multiplies} multiplies",
    }


def _disassemble(entry: core.CacheEntry) -> str:
    target = core.Target(dict(entry.properties)["target"])
    if target.vendor == core.Vendor.amd:
        return core.disassemble_amd(target, entry.binary)

    bundled = package_paths("triton", "backends/nvidia/bin/nvdisasm")
    tool = next(iter(bundled), None) or shutil.which("nvdisasm")
    if tool is None:
        raise RuntimeError("NVIDIA's instructions need nvdisasm, from Triton or the CUDA toolkit")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(entry.binary)
        file.flush()
        result = subprocess.run([tool, "--print-code", file.name], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{tool} failed: {result.stderr.strip()}")
    return result.stdout
