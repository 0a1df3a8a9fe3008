"""The kernels compile under the real compilers, and on AMD they fit in their registers."""

import random

import pytest
from compiler.amd_builds import TOOLCHAINS, layer

from torch_fpx_backend._native import core

DTYPES = ["float16", "bfloat16"]
CONVERSIONS = [core.Conversion.encode, core.Conversion.decode, core.Conversion.pack]
# Block scales and a seventh word of codes take the most registers.
HUNGRY_FORMATS = ["nvfp4", "fp7_e3m3", "fp7_e4m2", "fp7_e2m4"]


def overflow(kernel):
    used = core.read_resources(kernel.binary)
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("toolchain", TOOLCHAINS, indirect=True)
def test_every_kernel_of_a_layer_fits(toolchain, dtype):
    sources = core.emit_all(layer("fp6_e3m2", dtype), toolchain.target)
    kinds = {dict(source.properties)["kernel"] for source in sources}
    assert kinds == {"small_m", "tiled", "dequantize"}
    assert overflows(toolchain, sources) == {}


@pytest.mark.parametrize("toolchain", TOOLCHAINS, indirect=True)
def test_the_conversions_fit(toolchain):
    format = core.find_format("fp6_e3m2")
    sources = [core.emit_conversion(kind, format, toolchain.target) for kind in CONVERSIONS]
    assert overflows(toolchain, sources) == {}


@pytest.mark.parametrize(
    "formats", [HUNGRY_FORMATS, [format.name for format in core.formats()]], ids=["hungry", "any"]
)
@pytest.mark.parametrize("toolchain", TOOLCHAINS, indirect=True)
def test_a_sample_of_other_formats_and_shapes_fits(request, toolchain, formats):
    assert overflows(toolchain, [draw_source(request.node.name, toolchain.target, formats)]) == {}


@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100"], indirect=True)
def test_a_kernel_with_too_many_accumulators_is_seen_to_spill(toolchain):
    config = core.TiledConfig(tokens=128, row_tiles=4, waves=4, stage_steps=2)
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
