"""Both main loops, launched directly, with the GPU's own unit and with the portable one."""

import pytest
import torch
from gpu.direct import launch
from support.configs import config_sizes
from support.in_place import FUSED_KINDS, shape_for
from support.linear_case import LinearCase
from support.reference import HUB_FORMATS, MAIN_FORMATS, OTHER_FORMATS
from support.tiled_loops import FEATURES, loop_cases

from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core


def run(device, case, kind, unit, tokens, tile=0):
    gpu = gpu_of(device)
    target = gpu.target.portable_twin() if unit == "portable" else gpu.target
    problem = case.problem
    if kind == "tiled":
        source = core.emit_tiled(problem, core.tiled_configs(problem, target)[tile], target)
    else:
        source = core.emit_small_m(
            problem, core.choose_small_m_config(problem, target, tokens), target
        )
    assert unit == "own" or dict(source.properties)["unit"] == "portable"
    case.check(launch(device, case, source))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", MAIN_FORMATS)
@pytest.mark.parametrize("unit", ["own", "portable"])
@pytest.mark.parametrize(("kind", "tokens"), [("small_m", 11), ("tiled", 170)])
def test_matches_float64(kind, tokens, unit, format, dtype, gpu):
    for rows, depth in ((256, 4096), (77, 1003)):
        run(gpu, LinearCase(format, dtype, tokens, [rows], depth), kind, unit, tokens)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", [*OTHER_FORMATS, *HUB_FORMATS])
@pytest.mark.parametrize(
    ("kind", "tokens", "unit"),
    [
        ("small_m", 2, "own"),
        ("small_m", 19, "own"),
        ("small_m", 3, "portable"),
        ("tiled", 170, "own"),
    ],
)
def test_other_formats(kind, tokens, unit, format, dtype, gpu):
    run(gpu, LinearCase(format, dtype, tokens, [150], 4168), kind, unit, tokens)


@pytest.mark.parametrize("format", ["fp6_e2m3", "fp7_e3m3", "mxfp6_e2m3", "fp8_e4m3"])
@pytest.mark.parametrize(("tokens", "row_tiles"), [(2, 1), (8, 2), (16, 1), (16, 3), (32, 4)])
def test_widened_bytes_meet_their_activations(tokens, row_tiles, format, gpu):
    """With few tiles the weights are reordered, and with more the activations."""
    case = LinearCase(format, "float16", tokens, [150], 1100)
    config = core.SmallMConfig(tokens, row_tiles, 2, 2)
    case.check(launch(gpu, case, core.emit_small_m(case.problem, config, gpu_of(gpu).target)))


@pytest.mark.parametrize(("tokens", "unit"), [(27, "own"), (3, "portable")])
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_in_place(kind, tokens, unit, gpu):
    rows, depth = shape_for(kind, 150, 4130)
    run(
        gpu,
        LinearCase(f"in place {kind}", "float16", tokens, [rows], depth),
        "small_m",
        unit,
        tokens,
    )


@pytest.mark.parametrize("tile", range(3))
def test_each_size_of_portable_tile(tile, gpu):
    case = LinearCase("fp6_e3m2", "float16", 261, [2312], 328)
    run(gpu, case, "tiled", "portable", 261, tile)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("feature", FEATURES)
def test_each_tiled_loop(feature, seed, gpu):
    for case, source in loop_cases(feature, gpu_of(gpu).target, seed):
        case.check(launch(gpu, case, source), short_sums=case.x.dtype == torch.float8_e4m3fn)


@pytest.mark.parametrize("split_k", [2, 5])
def test_a_last_round_that_is_split(split_k, gpu):
    target = gpu_of(gpu).target
    tokens = 64 * 5 + 3
    for size_n in range(1024, 8192, 136):
        problem = core.Problem("fp6_e2m3", "float16", 896, [(size_n, True)])
        sizes = config_sizes(core.tiled_configs(problem, target)[-1])
        source = core.emit_tiled(problem, core.TiledConfig(**sizes, split_k=split_k), target)
        if source.schedule(tokens).whole_tiles and source.schedule(tokens).scratch_bytes:
            break
    else:
        pytest.fail("no layer has both whole and split tiles")
    case = LinearCase("fp6_e2m3", "float16", tokens, [size_n], 896)
    case.check(launch(gpu, case, source))


@pytest.mark.parametrize(
    ("rows", "epilogue"), [([200, 17, 64], "identity"), ([136, 136, 21, 21], "swiglu")]
)
@pytest.mark.parametrize("unit", ["own", "portable"])
@pytest.mark.parametrize(("kind", "tokens"), [("small_m", 1), ("small_m", 37), ("tiled", 150)])
def test_segments(kind, tokens, unit, rows, epilogue, gpu):
    run(gpu, LinearCase("fp6_e3m2", "bfloat16", tokens, rows, 520, epilogue), kind, unit, tokens)
