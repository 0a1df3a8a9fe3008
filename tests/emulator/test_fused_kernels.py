"""Every AMD family's fused kernels in the emulator, against float64."""

import random

import pytest
import torch
from emulator.fused_cases import DTYPES, FAMILIES, KINDS, verify
from support.configs import config_sizes
from support.in_place import FUSED_KINDS, shape_for
from support.linear_case import LinearCase
from support.reference import HUB_FORMATS, MAIN_FORMATS, OTHER_FORMATS, SPLITS, TWO_LEVEL_FORMATS
from support.sampling import sampled

from torch_fpx_backend._native import core

FUSED_SPLITS = [
    split for split in SPLITS if split not in MAIN_FORMATS and int(split.split("_e")[1][0]) <= 4
]

# The formats take turns, so that each family has all three. The other half are slow.
each_family_and_dtype = pytest.mark.parametrize(
    ("target", "dtype", "format"),
    [
        pytest.param(target, dtype, format, marks=[pytest.mark.slow] * ((i + j + k) % 2))
        for i, target in enumerate(FAMILIES)
        for j, dtype in enumerate(DTYPES)
        for k, format in enumerate(MAIN_FORMATS)
    ],
)


def tiles(target, dtype, epilogue="identity"):
    """Each tiled config that takes any K, the widest first, with the rows of its block."""
    problem = core.Problem("fp6_e3m2", dtype, 4104, [(4096, False)] * 2, epilogue)
    for config in core.tiled_configs(problem, core.Target(target)):
        sizes = config_sizes(config)
        yield config, sizes["waves"] * sizes["n_tiles"] * core.TILE_N


@each_family_and_dtype
def test_small_m(emulator, target, dtype, format):
    """With eight waves and two stages, a wave's loop turns twice before its last rounds."""
    tokens, rows, depth = {
        "fp6_e3m2": (1, 21, 6 * 1024 + 8),
        "fp6_e2m3": (7, 32, 6 * 1024),
        "nvfp4": (35, 19, 5 * 1024 + 131),
    }[format]
    verify(emulator, LinearCase(format, dtype, tokens, [rows], depth), "small_m", target)


@each_family_and_dtype
def test_tiled(emulator, target, dtype, format):
    """The formats take turns with the tiles. So small a problem would choose the narrowest."""
    configs = [*tiles(target, dtype)]
    config, block_rows = configs[MAIN_FORMATS.index(format) % len(configs)]
    tokens, rows, depth = {
        "fp6_e3m2": (config.block_m + 3, block_rows - 8, 328),
        "fp6_e2m3": (config.block_m, block_rows, 384),
        "nvfp4": (config.block_m - 5, block_rows + 19, 275),
    }[format]
    verify(emulator, LinearCase(format, dtype, tokens, [rows], depth), "tiled", target, config)


@pytest.mark.parametrize(
    ("epilogue", "rows"), [("identity", [40, 5, 17]), ("swiglu", [37, 37, 8, 8])], ids=["3", "2x2"]
)
@pytest.mark.parametrize(("target", "kind"), sampled(FAMILIES, KINDS, turns=1))
def test_segments(emulator, target, kind, epilogue, rows):
    pick = random.Random(f"{target} {kind} {epilogue}")
    tokens = pick.choice([2, 3, 16]) if kind == "small_m" else 27
    dtype = pick.choice(DTYPES)
    case = LinearCase(pick.choice(MAIN_FORMATS), dtype, tokens, rows, 200, epilogue)
    widest = kind == "tiled" and epilogue == "swiglu"
    config = next(tiles(target, dtype, epilogue))[0] if widest else None
    verify(emulator, case, kind, target, config)


@pytest.mark.parametrize("format", FUSED_SPLITS)
def test_other_splits(emulator, format):
    """CDNA2 and CDNA4 decode in ways of their own, so they take turns with the rest."""
    pick = random.Random(format)
    others = [*FAMILIES, "gfx1151"]
    target = ["gfx90a", "gfx950", pick.choice(others)][FUSED_SPLITS.index(format) % 3]
    tokens, rows, depth = (pick.randint(1, most) for most in (20, 70, 700))
    case = LinearCase(format, pick.choice(DTYPES), tokens, [rows], depth)
    verify(emulator, case, pick.choice(KINDS), target)


@pytest.mark.parametrize(
    ("format", "target", "kind", "dtype"),
    [
        *sampled(OTHER_FORMATS, FAMILIES, KINDS, DTYPES, turns=1),
        *sampled(HUB_FORMATS, FAMILIES, KINDS, DTYPES, turns=1),
    ],
)
def test_other_formats(emulator, format, target, kind, dtype):
    pick = random.Random(f"{format} {target} {kind} {dtype}")
    tokens, rows, depth = pick.randint(1, 20), pick.randint(17, 40), pick.randint(130, 700)
    verify(emulator, LinearCase(format, dtype, tokens, [rows], depth), kind, target)


@pytest.mark.parametrize(
    ("format", "target"),
    [
        pytest.param(
            format,
            target,
            marks=[]
            if f"{format} {target}" in ("q2_k gfx942", "q4_k gfx950")
            else [pytest.mark.slow],
        )
        for format in TWO_LEVEL_FORMATS
        for target in ("gfx90a", "gfx942", "gfx950")
    ],
)
def test_copies_of_few_tokens_share_out_the_groups(emulator, format, target):
    case = LinearCase(format, "float16", 3, [21, 21], 1100, "swiglu", ranks=[16, 0])
    verify(emulator, case, "small_m", target)


@pytest.mark.parametrize(
    ("kind", "target", "dtype"), sampled(FUSED_KINDS, FAMILIES, DTYPES, turns=1)
)
def test_in_place(emulator, kind, target, dtype):
    pick = random.Random(f"{kind} {target} {dtype}")
    rows, depth = shape_for(kind, pick.randint(17, 40), pick.randint(130, 700))
    case = LinearCase(f"in place {kind}", dtype, pick.randint(1, 20), [rows], depth)
    verify(emulator, case, "small_m", target)


@pytest.mark.parametrize("target", ["gfx1030", "gfx1151", "gfx942"])
def test_a_block_of_several_n_tiles(emulator, target):
    """Only a weight too tall for the emulator gets such a config by default."""
    case = LinearCase("fp6_e3m2", "float16", 15, [70], 1100)
    verify(emulator, case, "small_m", target, core.SmallMConfig(16, 3, 2, 2))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("fp6_e2m3", "float16"), ("mxfp6_e3m2", "bfloat16"), ("fp8_e4m3", "float16")],
)
def test_tiles_that_widen_bytes_share_reordered_activations(emulator, format, dtype):
    case = LinearCase(format, dtype, 15, [40], 300)
    verify(emulator, case, "small_m", "gfx950", core.SmallMConfig(16, 2, 2, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_the_smallest_problem(emulator, kind):
    verify(emulator, LinearCase("nvfp4", "float16", 1, [1], 1), kind, "gfx1100")


@pytest.mark.parametrize("target", ["gfx1030", "gfx90a", "gfx950"])
def test_bfloat16_activations_outside_the_range_of_float16(emulator, target):
    case = LinearCase("fp6_e3m2", "bfloat16", 4, [16, 16], 128)
    case.x *= torch.tensor([[2.0**-60], [2.0**-30], [2.0**30], [2.0**60]], dtype=torch.bfloat16)
    verify(emulator, case, "small_m", target)
