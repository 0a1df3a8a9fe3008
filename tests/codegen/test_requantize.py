"""The kernel that rounds weights to 8 bits compiles, fits, and has few instructions a weight."""

import re

import pytest
from codegen.amd_builds import TOOLCHAINS
from support.eight_bits import FAMILIES

from torch_fpx_backend._native import core

# Vector instructions for each weight, over both passes.
BUDGETS = {("fp8", "nvfp4"): 13, ("fp8", "int4_g128"): 11, ("int8", "fp6_e2m3"): 29}


def takes(toolchain, kind):
    return core.Target(toolchain.partition("-")[2]).family in FAMILIES[kind]


@pytest.mark.parametrize(
    ("toolchain", "kind", "format"),
    [(name, *case) for name in TOOLCHAINS for case in BUDGETS if takes(name, case[0])],
    indirect=["toolchain"],
)
def test_it_keeps_to_its_budget(toolchain, kind, format):
    input = core.activation_type(kind, toolchain.target)
    kernel = toolchain.build(core.emit_requantize(format, 15360, input, toolchain.target))
    used = kernel.resources
    assert (used.scratch_bytes, used.vector_spills, used.scalar_spills) == (0, 0, 0)
    instructions = re.findall(r"\b(v_\w+)", kernel.listing)
    # Each of the two loops has one row of a tile.
    assert len(instructions) <= BUDGETS[kind, format] * core.TILE_K
    conversions = sum("cvt_pk_fp8" in each for each in instructions)
    assert conversions == (core.TILE_K // 2 if kind == "fp8" else 0)


@pytest.mark.parametrize("input", ["float8_e4m3fn", "int8"])
def test_it_compiles_under_nvrtc(nvrtc, input):
    source = core.emit_requantize("int4_g32_zp", 1296, input, core.Target("sm_90"))
    assert f".text.{source.name}".encode() in core.build(source).entry.binary
