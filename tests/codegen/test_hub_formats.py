"""The decoders of tables, two-level scales and byte zero points fit, and keep their budgets."""

import pytest
from codegen.amd_builds import MAIN_TOOLCHAINS, layer
from codegen.test_every_kernel import overflows
from codegen.test_isa_budgets import LEAST_IN_FLIGHT, vector_instructions_a_weight
from support.reference import HUB_FORMATS

from torch_fpx_backend._native import core

# For one token in float16, where the matrix unit or dot2 multiplies.
MOST_VECTOR_INSTRUCTIONS = {"q4_k": 3.0, "q6_k": 3.5, "nf4_g64_f32": 3.5, "int4_g128_zp8": 2.0}
MOST_VECTOR_INSTRUCTIONS |= {"nf4_dq": 4.25, "int2_g32_zp4": 3.0}


def cases(formats, toolchains, usual):
    slow = [pytest.mark.slow]
    return [
        pytest.param(format, name, marks=[] if (format, name) in usual else slow)
        for format in formats
        for name in toolchains
    ]


@pytest.mark.parametrize(
    ("format", "toolchain"),
    cases(
        MOST_VECTOR_INSTRUCTIONS,
        [name for name in MAIN_TOOLCHAINS if not name.endswith("906")],
        [
            ("q4_k", "hiprtc-gfx942"),
            ("q6_k", "hiprtc7-gfx1201"),
            ("nf4_dq", "hiprtc-gfx1100"),
            ("int4_g128_zp8", "hiprtc-gfx942"),
        ],
    ),
    indirect=["toolchain"],
)
def test_one_token_takes_few_instructions(format, toolchain):
    kernel = toolchain.small_m(layer(format, "float16"), 1)
    assert overflows(toolchain, [kernel.source]) == {}
    assert vector_instructions_a_weight(kernel) <= MOST_VECTOR_INSTRUCTIONS[format]
    assert kernel.loop.multiplies_in_flight >= LEAST_IN_FLIGHT * kernel.loop.multiplies


@pytest.mark.parametrize(
    ("format", "toolchain"), cases(HUB_FORMATS, MAIN_TOOLCHAINS, []), indirect=["toolchain"]
)
def test_the_widest_kernels_fit(format, toolchain):
    problem = layer(format, "bfloat16")
    gated = core.Problem(format, "float16", 4096, [(14336, False)] * 2, "swiglu")
    kernels = [toolchain.small_m(problem, 32), toolchain.tiled(problem, 8192)]
    kernels += [toolchain.small_m(gated, 16), toolchain.tiled(gated, 8192)]
    assert overflows(toolchain, [kernel.source for kernel in kernels]) == {}


@pytest.mark.parametrize(
    ("format", "toolchain"),
    [("iq4_xs", "hiprtc-gfx1100"), ("nf4_dq", "hiprtc-gfx1100")],
    indirect=["toolchain"],
)
def test_a_table_stays_in_registers_in_the_plain_kernels(format, toolchain):
    target = toolchain.target
    sources = [core.emit_dequantize(layer(format, "bfloat16"), target)]
    sources += [core.emit_conversion(core.Kind.encode, core.find_format(format), target)]
    assert overflows(toolchain, sources) == {}


@pytest.mark.parametrize("format", ["iq4_xs", "nf4_dq"])
def test_they_compile_under_nvrtc(format, nvrtc):
    target = core.Target("sm_90")
    sources = [*core.emit_defaults(core.Problem(format, "bfloat16", 1000, [(72, True)]), target, 1)]
    for source in [*sources, core.emit_permute("float16", target)]:
        assert f".text.{source.name}".encode() in core.build(source).entry.binary
