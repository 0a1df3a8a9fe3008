"""The kernels compile under the real compilers, and on AMD they fit in their registers."""

import random
import re

import pytest
import torch
from codegen.amd_builds import MAIN_TOOLCHAINS, TOOLCHAINS, layer
from support.in_place import FUSED_KINDS, in_place_case, shape_for
from support.linear_case import ACTIVATIONS
from support.reference import OTHER_FORMATS
from support.sampling import sampled
from support.split_k import FEATURES, split_case

from torch_fpx_backend._native import core

DTYPES = ["float16", "bfloat16"]
CONVERSIONS = [core.Kind.encode, core.Kind.decode, core.Kind.pack]
# Block scales and a seventh word of codes take the most registers.
HUNGRY_FORMATS = ["nvfp4", "fp7_e3m3", "fp7_e4m2", "fp7_e2m4"]

one_of_each_wave_size = pytest.mark.parametrize(
    "toolchain",
    [
        pytest.param(name, marks=[] if name.endswith(("1100", "942")) else [pytest.mark.slow])
        for name in TOOLCHAINS
    ],
    indirect=True,
)


def overflow(kernel):
    used = kernel.resources
    amounts = {
        "scratch bytes": used.scratch_bytes,
        "vector spills": used.vector_spills,
        "scalar spills": used.scalar_spills,
    }
    return {name: amount for name, amount in amounts.items() if amount}


def overflows(toolchain, sources):
    assert sources
    found = {str(source): overflow(toolchain.build(source)) for source in sources}
    return {name: amounts for name, amounts in found.items() if amounts}


def draw_problem(draw, formats):
    """Ragged or not, of one segment or more, and now and then with two operands."""
    depth = draw.choice([320, 1000, 4096, 4099, 11008])
    rows = [draw.choice([77, 1280, 4096, 5001, 14336]) for _ in range(draw.choice([1, 1, 2, 3]))]
    epilogue = draw.choice(["identity", "identity", "swiglu"])
    if epilogue == "swiglu":
        rows = rows[:1] * 2
    segments = [(count, draw.random() < 0.5) for count in rows]
    return core.Problem(draw.choice(formats), draw.choice(DTYPES), depth, segments, epilogue)


def draw_source(seed, target, formats):
    draw = random.Random(seed)
    return draw.choice(core.emit_all(draw_problem(draw, formats), target))


@pytest.mark.parametrize("toolchain", TOOLCHAINS, indirect=True)
def test_both_main_loops_fit_under_every_compiler(toolchain):
    problem = layer("fp6_e3m2", "float16")
    assert overflow(toolchain.small_m(problem, 2)) == overflow(toolchain.tiled(problem, 8192)) == {}


@pytest.mark.parametrize(
    "toolchain",
    [
        *(f"hiprtc7-{target}" for target in ("gfx950", "gfx1201")),
        *(
            pytest.param(f"hiprtc7-{each}", marks=pytest.mark.slow)
            for each in ("gfx1100", "gfx942")
        ),
    ],
    indirect=True,
)
def test_the_other_kinds_fit_and_disassemble_under_every_compiler(toolchain):
    target = toolchain.target
    problem = core.Problem("fp6_e2m3", "bfloat16", 1280, [(5120, True)] * 2, "geglu")
    in_place = in_place_case("fp8", *shape_for("fp8", 64, 4096), torch.float16, "cpu").layer
    kinds = {dict(source.properties)["kernel"]: source for source in core.emit_all(problem, target)}
    assert kinds.keys() == {"small_m", "tiled", "dequantize", "epilogue"}
    sources = [
        *kinds.values(),
        core.emit_all(in_place.problem(torch.float16), target)[-1],
        *(core.emit_conversion(kind, core.find_format("fp6_e2m3"), target) for kind in CONVERSIONS),
    ]
    assert overflows(toolchain, sources) == {}
    for source in sources:
        kernel = toolchain.build(source)
        assert kernel.resources.vector_registers > 0, str(source)
        assert "s_endpgm" in kernel.listing, str(source)
        assert "<unknown>" not in kernel.listing, str(source)


@pytest.mark.parametrize(
    ("toolchain", "kind", "feature"),
    sampled(MAIN_TOOLCHAINS, ["small_m", "tiled"], FEATURES, turns=1),
    indirect=["toolchain"],
)
def test_kernels_that_split_k_fit(toolchain, kind, feature):
    assert overflows(toolchain, [split_case(kind, feature, toolchain.target)[1]]) == {}


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
@one_of_each_wave_size
def test_every_kernel_of_a_layer_fits(toolchain, dtype):
    sources = core.emit_all(layer("fp6_e3m2", dtype), toolchain.target)
    kinds = {dict(source.properties)["kernel"] for source in sources}
    assert kinds == {"small_m", "tiled", "dequantize"}
    assert overflows(toolchain, sources) == {}


@one_of_each_wave_size
def test_the_conversions_fit(toolchain):
    format = core.find_format("fp6_e3m2")
    sources = [core.emit_conversion(kind, format, toolchain.target) for kind in CONVERSIONS]
    sources += [core.emit_permute(dtype, toolchain.target) for dtype in ("bfloat16", "float32")]
    assert overflows(toolchain, sources) == {}


@pytest.mark.parametrize(
    "formats", [HUNGRY_FORMATS, [format.name for format in core.formats()]], ids=["hungry", "any"]
)
@one_of_each_wave_size
def test_a_sample_of_other_formats_and_shapes_fits(request, toolchain, formats):
    assert overflows(toolchain, [draw_source(request.node.name, toolchain.target, formats)]) == {}


@pytest.mark.parametrize(
    ("format", "toolchain"),
    sampled(OTHER_FORMATS, MAIN_TOOLCHAINS, turns=1),
    indirect=["toolchain"],
)
def test_bytes_and_groups_fit(request, toolchain, format):
    draw = random.Random(request.node.name)
    problem = layer(format, draw.choice(DTYPES))
    kernels = [toolchain.small_m, toolchain.tiled]
    assert overflow(draw.choice(kernels)(problem, 8192)) == {}


@pytest.mark.parametrize(
    ("kind", "toolchain"), sampled(FUSED_KINDS, MAIN_TOOLCHAINS, turns=1), indirect=["toolchain"]
)
def test_weights_in_place_fit(request, toolchain, kind):
    draw = random.Random(request.node.name)
    dtype = getattr(torch, draw.choice(DTYPES))
    problem = in_place_case(kind, *shape_for(kind, 64, 4096), dtype, "cpu").layer.problem(dtype)
    assert overflows(toolchain, [draw.choice(core.emit_all(problem, toolchain.target)[-2:])]) == {}


@pytest.mark.parametrize(
    ("toolchain", "epilogue"), sampled(TOOLCHAINS, [*ACTIVATIONS], turns=1), indirect=["toolchain"]
)
def test_epilogues_fit(request, toolchain, epilogue):
    draw = random.Random(request.node.name)
    segments = [(5120, True)] * (2 if "glu" in epilogue else 1)
    problem = core.Problem(
        "fp6_e3m2", draw.choice(DTYPES), 1280, segments, epilogue, "", True, True
    )
    sources = [
        toolchain.tiled(problem, 8192).source,
        core.emit_epilogue(problem, 0, toolchain.target),
    ]
    assert overflows(toolchain, sources) == {}


@pytest.mark.parametrize("tokens", [2, 160])
@one_of_each_wave_size
def test_the_most_segments_fit(toolchain, tokens):
    segments = [(640 << i % 2, i % 3 == 0) for i in range(core.MAX_SEGMENTS)]
    problem = core.Problem("fp6_e3m2", "float16", 2048, segments)
    kernel = toolchain.small_m(problem, 2) if tokens == 2 else toolchain.tiled(problem, tokens)
    assert overflow(kernel) == {}


@pytest.mark.parametrize(
    "toolchain", [name for name in MAIN_TOOLCHAINS if name.endswith(("1201", "942"))], indirect=True
)
def test_the_kernels_around_an_8_bit_gemm_fit(toolchain):
    input = "float8_e4m3fnuz" if toolchain.target.family == "CDNA3" else "int8"
    format, segments = "int8" if input == "int8" else "fp6_e2m3", [(core.MAX_ROUNDED_N, True)] * 2
    problem = core.Problem(format, "bfloat16", 1280, segments, "geglu", input, output=input)
    sources = [
        core.emit_dequantize(problem, toolchain.target),
        core.emit_epilogue(problem, 0, toolchain.target),
        core.emit_round_tokens("bfloat16", [3072, 12288], input, toolchain.target),
        core.emit_round_tokens(
            "float16", [32768], input, toolchain.target, "layer modulate add", True
        ),
    ]
    assert overflows(toolchain, sources) == {}


EIGHT_BITS = [("fp8", "fp6_e3m2"), ("int8", "int8")]
INT8_TOOLCHAINS = [name for name in TOOLCHAINS if not name.endswith("906")]


@pytest.mark.parametrize(
    ("toolchain", "kind", "format"),
    [
        (name, kind, format)
        for name in INT8_TOOLCHAINS
        for kind, format in EIGHT_BITS
        if kind == "int8" or not name.endswith(("1030", "1100", "1151", "90a"))
    ],
    indirect=["toolchain"],
)
def test_8_bit_activations_fit(toolchain, kind, format):
    input = core.activation_type(kind, toolchain.target)
    problem = core.Problem(format, "bfloat16", 1280, [(5120, True)] * 2, "geglu", input)
    kernel = toolchain.tiled(problem, 8192)
    assert overflow(kernel) == {}
    instruction = "_fp8_fp8|_f8f6f4" if kind == "fp8" else "i32_16x16x|dot4c?_i32_i8"
    assert re.search(instruction, kernel.listing)


@pytest.mark.parametrize(
    ("format", "input"),
    [("int8_g128", ""), ("int8_g32_f32_offset", ""), ("int8", "int8")],
)
@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100", "hiprtc7-gfx1100"], indirect=True)
def test_a_gated_unit_fits_where_a_lane_decodes_whole_rows(toolchain, format, input):
    problem = core.Problem(format, "bfloat16", 1296, [(28672, True)] * 2, "geglu", input)
    configs = core.tiled_configs(problem, toolchain.target)
    sources = [core.emit_tiled(problem, config, toolchain.target) for config in configs]
    assert overflows(toolchain, sources) == {}


@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100", "hiprtc7-gfx1100"], indirect=True)
def test_too_many_accumulators_are_seen_to_spill_under_every_compiler(toolchain):
    config = core.TiledConfig(block_m=128, n_tiles=4, waves=4, stage_steps=2)
    source = core.emit_tiled(layer("fp6_e3m2", "float16"), config, toolchain.target)
    assert overflow(toolchain.build(source)).keys() >= {"scratch bytes", "vector spills"}


@pytest.mark.parametrize(
    ("target", "format", "dtype"),
    [("sm_75", "fp6_e3m2", "float16"), ("sm_80", "nvfp4", "bfloat16"), ("sm_90", "fp6", "float16")],
)
def test_each_kind_of_kernel_compiles_under_nvrtc(nvrtc, target, format, dtype):
    sources = core.emit_all(core.Problem(format, dtype, 1000, [(72, True)]), core.Target(target))
    kinds = {dict(source.properties)["kernel"]: source for source in reversed(sources)}
    assert kinds.keys() == {"small_m", "warpgroup" if target == "sm_90" else "tiled", "dequantize"}
    for source in kinds.values():
        binary = core.build(source).entry.binary
        assert binary.startswith(b"\x7fELF")
        assert f".text.{source.name}".encode() in binary


@pytest.mark.parametrize("toolchain", MAIN_TOOLCHAINS, indirect=True)
def test_low_rank_terms_fit_beside_the_accumulators(toolchain):
    segments = [(14336, True)] * 2
    problem = core.Problem("fp6_e2m3", "float16", 4096, segments, "geglu", has_low_rank=True)
    widest = core.tiled_configs(problem, toolchain.target)[0]
    assert overflows(toolchain, [core.emit_tiled(problem, widest, toolchain.target)]) == {}
    assert overflow(toolchain.small_m(problem, 16)) == {}


@pytest.mark.parametrize("toolchain", MAIN_TOOLCHAINS, indirect=True)
def test_a_norm_fits_in_the_small_m_kernel(toolchain):
    segments = [(14336, False)] * 2
    problem = core.Problem("fp6_e2m3", "bfloat16", 4096, segments, "swiglu", norm="rms multiply")
    assert overflows(toolchain, core.emit_defaults(problem, toolchain.target, 1)) == {}
