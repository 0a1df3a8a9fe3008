"""The kernel of an embedding compiles, fits, and stores whole vectors."""

import re

import pytest
from codegen.amd_builds import MAIN_TOOLCHAINS

from torch_fpx_backend._native import core

PROBLEM = ("fp6_e2m3", "bfloat16", 4096, [(128256, False)])


@pytest.mark.parametrize(
    "toolchain",
    [
        pytest.param(name, marks=[] if name.endswith(("1100", "950")) else [pytest.mark.slow])
        for name in MAIN_TOOLCHAINS
    ],
    indirect=True,
)
def test_it_keeps_its_budget(toolchain):
    kernel = toolchain.build(core.emit_gather(core.Problem(*PROBLEM), toolchain.target))
    assert kernel.resources.scratch_bytes == 0
    assert kernel.resources.vector_registers <= 96  # with which RDNA3 runs all its 16 waves
    assert {*re.findall(r"global_store_(\w+)", kernel.listing)} in ({"b128"}, {"dwordx4"})
    assert "s_trap" in kernel.listing


def test_it_compiles_under_nvrtc(nvrtc):
    source = core.emit_gather(core.Problem(*PROBLEM), core.Target("sm_90"))
    assert b"out of range" in core.build(source).entry.binary
