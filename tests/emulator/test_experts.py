"""The kernels of a mixture of experts in the emulator, against float64."""

import pytest
import torch
from emulator.fused_cases import DTYPES, FAMILIES
from emulator.launch import Kernel
from support.configs import config_sizes
from support.experts_case import ExpertsCase, route
from support.sampling import sampled

from torch_fpx_backend._native import core

SCALAR_BLOCK_M = 16
GROUPED = ["nvfp4", "mxfp4", "int4_g32_zp", "int4_g64_offset", "fp8_e4m3_g128_f32", "nf4_dq"]


def routing_fields(index, experts, pairs_per_row, block_m):
    """Those of struct Routing, and the number of tiles."""
    pairs = index.numel()
    fields = {"index": index, "pairs": pairs, "experts": experts, "pairs_per_row": pairs_per_row}
    fields |= {"block_m": block_m, "order": None, "tiles": None}
    if block_m <= 4:
        return fields, pairs
    tiles = pairs // block_m + experts + 1
    fields["order"] = torch.full((pairs,), -(2**30), dtype=torch.int32)
    fields["tiles"] = torch.full((tiles, 4), 2**30, dtype=torch.int32)
    return fields, tiles


def linear_fields(case, out):
    """Those of LinearArguments. A segment has the rows from its first expert's to the end."""
    x = case.x.flatten(0, -2)
    fields = {"x": x, "x_stride": x.stride(0), "size_m": case.index.numel()}
    fields |= {f"fused or norm {i}": None for i in range(10)}
    layer = case.all.layer
    for first in range(0, case.rows, out.shape[-1]):
        segment = {"codes": layer.codes[first // 16 :], "scales": layer.scales[first:]}
        segment |= {"block scales": None, "zeros": None}
        segment["bias"] = None if case.bias is None else case.bias.flatten()[first:]
        segment["out"] = None if first else out
        segment |= {f"low rank {i}": None for i in range(4)}
        fields |= {f"{name} {first}": value for name, value in segment.items()}
    return fields


def run(emulator, case, sources):
    """Launches them as the op does."""
    by_kind = {dict(source.properties)["kernel"]: source for source in sources}
    sort, add = by_kind.pop("sort_pairs", None), by_kind.pop("sum_slots", None)
    (gemm,) = by_kind.values()
    config = dict(gemm.properties).get("config")
    block_m = config_sizes(config)["block_m"] if config else SCALAR_BLOCK_M
    tokens, slots = case.index.shape
    pairs_per_row = slots if case.x.dim() == 2 else 1
    routing, tiles = routing_fields(case.index, case.experts, pairs_per_row, block_m)
    if sort:
        grid = sort.grid(case.experts + 1)
        emulator.launch(Kernel.generated(sort), grid, routing, ["order", "tiles"])
    width = case.rows // (2 if "glu" in case.epilogue else 1)
    products = case.x.new_full((tokens, slots, width), torch.nan)
    fields = routing | linear_fields(case, products)
    emulator.launch(Kernel.generated(gemm), gemm.grid(tiles * block_m), fields, ["out 0"])
    if not add:
        return products
    out = case.x.new_full((tokens, width), torch.nan)
    fields = {"products": products, "out": out, "index": case.index, "weights": case.weights}
    fields |= {"is float32": case.weights.dtype == torch.float32}
    fields |= {"tokens": tokens, "slots": slots, "experts": case.experts}
    emulator.launch(Kernel.generated(add), add.grid(out.numel()), fields, ["out"])
    return out


def verify(emulator, case, target, size_m, path):
    plan = core.emit_plans(case.problem(), core.Target(target), size_m)[0]
    assert plan.label.startswith(path)
    case.check(run(emulator, case, plan.kernels))


HALVES = {
    "up": {"rows": 64, "depth": 256, "epilogue": "swiglu"},
    "down": {"rows": 41, "depth": 139, "shares_x": False, "weights": torch.float32},
}
PATHS = {1: "small_m", 8: "small_m", 64: "tiled"}


@pytest.mark.parametrize(
    ("target", "size_m", "half", "dtype"), sampled(FAMILIES, [*PATHS], [*HALVES], DTYPES, turns=1)
)
def test_each_path(emulator, target, size_m, half, dtype):
    tokens = {1: 3, 8: 9, 64: 40}[size_m]
    case = ExpertsCase("fp6_e3m2", getattr(torch, dtype), tokens, **HALVES[half])
    verify(emulator, case, target, size_m, PATHS[size_m])


@pytest.mark.parametrize(
    ("target", "format", "dtype", "half"),
    [("gfx1100", "int4_g32_zp", "float32", "up"), ("gfx942", "fp7_e5m1", "float16", "down")],
)
def test_what_has_no_fused_kernel(emulator, target, format, dtype, half):
    case = ExpertsCase(format, getattr(torch, dtype), 14, **HALVES[half])
    verify(emulator, case, target, 1, "scalar")


@pytest.mark.parametrize(
    ("size_m", "format", "target"), sampled(PATHS, GROUPED, ["gfx1100", "gfx950"], turns=1)
)
def test_other_formats(emulator, format, target, size_m):
    case = ExpertsCase(format, torch.half, 5, 32, 200, "geglu")
    verify(emulator, case, target, size_m, PATHS[size_m])


@pytest.mark.parametrize("routing", ["one expert", "none", "uniform"])
@pytest.mark.parametrize("size_m", PATHS)
def test_extreme_routing(emulator, size_m, routing):
    tokens = {1: 2, 8: 8, 64: 64}[size_m]  # one expert's pairs then fill their last tile
    case = ExpertsCase("fp6_e2m3", torch.half, tokens, 16, 128, routing=routing, bias=False)
    verify(emulator, case, "gfx1201", size_m, PATHS[size_m])


@pytest.mark.parametrize(
    ("target", "copies"),
    [
        ("gfx950", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in FAMILIES[:5]),
        pytest.param("gfx942", True, marks=pytest.mark.slow),
    ],
)
def test_each_length_of_the_last_tile(emulator, target, copies):
    counts = torch.tensor([1, 32, 33, 65, 96, 128 + 97])
    case = ExpertsCase("fp6_e2m3", torch.half, 452, 24, 128, experts=6, slots=1, routing="uniform")
    case.index = torch.arange(6).repeat_interleave(counts)[torch.randperm(452), None]
    target = core.Target(target)
    sources = core.emit_plans(case.problem(), target, 256)[0].kernels
    if copies:
        sources[1] = core.emit_tiled(case.problem(), core.TiledConfig(128, 2, 4, 4, 2), target)
    case.check(run(emulator, case, sources))


def test_the_sort_takes_many_batches_and_tiles(emulator):
    index = route("mixed", 1200, 4, 2)
    sort = core.emit_plans(core.experts_problem("int8", "float16", 8, 8), core.Target("gfx942"), 8)
    sort = sort[0].kernels[0]
    fields, _ = routing_fields(index, 2, 1, 5)
    emulator.launch(Kernel.generated(sort), sort.grid(3), fields, ["order", "tiles"])
    experts, _, counts, _ = fields["tiles"].T
    assert fields["order"].sort().values.tolist() == [*range(index.numel())]
    assert (counts.cumsum(0) - counts)[counts > 0].equal(fields["tiles"][counts > 0, 1].long())
    named = index.where((index >= 0) & (index < 2), 2).flatten()
    assert named[fields["order"]].equal(experts.repeat_interleave(counts).long())


CHECKED = ("fp6_e3m2", "float16", 136, 32, True, "swiglu", True)
BUGS = {
    "the first expert's codes": (1, "small_m", "tile.expert * kBytes", "0"),
    "the first expert's bias": (8, "small_m", "tile.expert * kRows", "0"),
    "no zeros": (1, "scalar", "if (row < kN)", "if (false)"),
    "a short tail": (64, "tiled", "(pairs.tile.count - 1) /", "(pairs.tile.count - 2) /"),
    "an index of 32 bits": (8, "sort_pairs", "none(i64 number", "none(int number"),
    "slots with no expert": (8, "sum_slots", "adds ? sum : sums[j]", "sum"),
}


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=[pytest.mark.slow] * (i > 0)) for i, bug in enumerate(BUGS)]
)
def test_the_first_use_passes_a_kernel_and_finds_its_bug(stand_in, bug):
    size_m, kind, *mutation = BUGS[bug]
    assert stand_in.connect().find_experts_fault(CHECKED, size_m, kind) == ""
    stand_in.mutate(*mutation)
    fault = stand_in.connect().find_experts_fault(CHECKED, size_m, kind)
    assert "are wrong" in fault or "not its expert's" in fault
