"""The default configs, for problems that no other test has time to compile."""

import math
import random

import pytest
from support.configs import config_sizes
from support.eight_bits import FAMILIES

from torch_fpx_backend._cli.bench import DECODE_LAYERS, SDXL_SHAPES
from torch_fpx_backend._native import core

LIMITS = {"gfx950": 160, "sm_75": 48, "sm_86": 99, "sm_90": 227, "sm_120": 99}  # KiB; else 64
TARGETS = ["gfx906", "gfx90a", "gfx942", "gfx1010", "gfx1030", "gfx1100", "gfx1201", *LIMITS]
# Under 8 bits, with over four exponent bits.
UNFUSED = ("fp6_e5m0", "fp7_e5m1", "fp7_e6m0")


@pytest.mark.parametrize("name", TARGETS)
def test_every_default_config_can_be_launched(name):
    pick = random.Random(name)
    for _ in range(40):
        rows, depth = (int(2 ** pick.uniform(0, 22)) for _ in range(2))
        format = pick.choice(["fp6_e3m2", "fp7_e4m2", "fp3_e1m1", "nvfp4"])
        dtype = pick.choice(["float16", "bfloat16"])
        count, epilogue = pick.choice([(1, "identity"), (8, "identity"), (2, "swiglu")])
        problem = core.Problem(format, dtype, depth, [(rows, True)] * count, epilogue)
        sources = core.emit_all(problem, core.Target(name))
        fused = [source for source in sources if "config" in dict(source.properties)]
        has_wgmma = name == "sm_90" and rows % 8 == depth % 8 == 0
        kinds = {"small_m", "warpgroup" if has_wgmma else "tiled"}
        assert {dict(source.properties)["kernel"] for source in fused} == kinds
        for source in fused:
            assert source.shared_bytes <= LIMITS.get(name, 64) * 1024, source
            assert source.max_tokens >= 256, source
            x, y = source.schedule(source.max_tokens).grid
            assert x * source.threads < 2**32, source
            assert y <= 65535, source


@pytest.mark.parametrize("epilogue", ["identity", "geglu"])
def test_every_format_has_a_fused_kernel_on_hopper_at_every_size(epilogue):
    pick, target = random.Random(epilogue), core.Target("sm_90")
    for format in core.all_formats():
        rows, depth, tokens = (8 * int(2 ** pick.uniform(0, 14)) for _ in range(3))
        segments = [(rows, True)] * (2 if epilogue == "geglu" else 1)
        problem = core.Problem(format.name, "bfloat16", depth, segments, epilogue, "", True, True)
        sources = core.emit_likely(problem, target, tokens)
        kinds = {dict(source.properties)["kernel"] for source in sources}
        is_fused = bool(kinds & {"small_m", "tiled", "warpgroup"})
        assert is_fused != format.name.startswith(UNFUSED), format.name


@pytest.mark.parametrize("tokens", [8, 16, 32])
def test_no_kernel_for_few_tokens_rounds_a_weight(tokens):
    pick, kinds = random.Random(tokens), set()
    for format in core.all_formats():
        rows, depth = (8 * int(2 ** pick.uniform(6, 13)) for _ in range(2))
        problem = core.Problem(format.name, "float16", depth, [(rows, False)])
        for source in core.emit_likely(problem, core.Target("sm_90"), tokens, autotune=True):
            kinds.add(dict(source.properties)["kernel"])
            assert not source.rounds_weights, source
    assert kinds >= {"small_m", "warpgroup"}


def test_many_tokens_round_only_weights_whose_groups_have_wide_scales():
    for format in core.all_formats():
        problem = core.Problem(format.name, "float16", 4096, [(4096, False)])
        sources = core.emit_likely(problem, core.Target("sm_90"), 2048, autotune=True)
        fused = [source for source in sources if "config" in dict(source.properties)]
        if format.group_size is None or format.name == "nvfp4":
            assert not any(source.rounds_weights for source in fused), format.name
        elif format.name == "mxfp4":
            assert fused[0].rounds_weights


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("gfx1036", "dot2"),
        ("gfx1103", "WMMA"),
        ("gfx90a:sramecc+:xnack-", "MFMA"),
        *((name, "portable") for name in ("gfx908", "gfx90c", "gfx1012", "gfx1250", "sm_70")),
        ("gfx1250-strict:xnack+", "portable"),
    ],
)
def test_a_target_never_gets_another_familys_kernel(name, unit):
    assert core.Target(name).unit == unit


@pytest.mark.parametrize("kind", FAMILIES)
def test_which_families_take_8_bit_activations(kind):
    for target in map(core.Target, TARGETS):
        if target.family in FAMILIES[kind]:
            assert kind.replace("fp", "float") in core.activation_type(kind, target)
        else:
            with pytest.raises(ValueError, match=target.name):
                core.activation_type(kind, target)


@pytest.mark.parametrize("input", ["", "float8_e4m3fn"])
def test_hopper_can_run_the_shared_kernels_alone(monkeypatch, input):
    problem = core.Problem("fp6_e3m2", "float16", 4096, [(4096, False)], input=input)

    def features(name):
        sources = core.emit_all(problem, core.Target(name))
        kinds = {dict(source.properties)["kernel"] for source in sources}
        return kinds & {"tiled", "warpgroup"}, any("FPX_HAS_PDL 1" in s.text for s in sources)

    assert features("sm_90") == ({"warpgroup"}, True)
    monkeypatch.setenv("FPX_HOPPER", "0")
    assert features("sm_90") == ({"tiled"}, False)
    assert core.Target("sm_120").family == "Blackwell"
    monkeypatch.setenv("FPX_HOPPER", "off")
    with pytest.raises(ValueError, match='FPX_HOPPER is 0 or 1, not "off"'):
        core.Target("sm_90")


# Of each family's largest card. On RDNA a block runs on a workgroup processor.
COMPUTE_UNITS = {"gfx1030": 40, "gfx1100": 48, "gfx1201": 32, "gfx90a": 110, "gfx942": 304}
COMPUTE_UNITS |= {"gfx950": 256}


@pytest.mark.parametrize(("name", "units"), COMPUTE_UNITS.items())
def test_some_fused_plan_gives_work_to_nine_in_ten_compute_units(name, units):
    """A layer is large enough with four weight tiles for each unit, or 16 if M needs tiling."""
    layers = {*DECODE_LAYERS, *(shape[1:] for shape in SDXL_SHAPES), (1024, 4096), (640, 2048)}
    buckets = [0, 2, 8, 16, 32, 64, 96, 128, 160, 192, 256, 384, 512]
    for size_n, size_k in layers:
        problem = core.Problem("fp6_e2m3", "float16", size_k, [(size_n, False)])
        tiles = size_n // core.TILE_N * (size_k // core.TILE_K)
        for size_m in (last + 1 for last in buckets[:-1]):  # the fewest blocks of each bucket
            if tiles < units * (4 if size_m <= 32 else 16):
                continue
            sources = core.emit_likely(problem, core.Target(name), size_m)
            blocks = [busy_blocks(s, size_m) for s in sources if "config" in dict(s.properties)]
            assert max(blocks) >= 0.9 * units, (size_m, size_n, size_k)


def busy_blocks(source, size_m):
    """By the config, since a grid may have blocks past N."""
    facts = dict(source.properties)
    config = config_sizes(facts["config"])
    block_n = (
        core.TILE_N * config["n_tiles"] * (config["waves"] if facts["kernel"] == "tiled" else 1)
    )
    tiles = math.ceil(int(facts["n"]) / block_n) * math.ceil(size_m / config["block_m"])
    whole = source.schedule(size_m).whole_tiles
    blocks = whole + (tiles - whole) * config.get("split_k", 1)
    assert math.prod(source.schedule(size_m).grid) >= blocks
    return blocks
