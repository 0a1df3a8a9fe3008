"""Code that would compile, and pass in the emulator, but be wrong on a real card."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from codegen.amd_builds import DIRECT_LOAD, layer
from codegen.hiprtc_process import OtherHipRtc
from support.mutation import mutate

from torch_fpx_backend._native import core

ROOT = Path(__file__).parents[2]


def masked_wmmas(listing):
    """Those between an instruction that narrows EXEC and the next that restores it."""
    count, is_narrowed = 0, False
    for line in listing.splitlines():
        if re.search(r"v_cmpx_|s_and\w*_saveexec|s_and\w* exec", line):
            is_narrowed = True
        elif re.search(r"s_(or|mov)_b32 exec", line):
            is_narrowed = False
        count += is_narrowed and "v_wmma" in line
    return count


def with_half_the_lanes_storing(toolchain):
    problem = layer("fp6_e2m3", "float16")
    source = core.emit_small_m(
        problem, core.choose_small_m_config(problem, toolchain.target, 8), toolchain.target
    )
    source.text = mutate(source.text, "kCount % Mma::kM == 0 || token < kCount", "lane < 9")
    return source


@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100", "hiprtc7-gfx1201"], indirect=True)
def test_no_wmma_sinks_into_the_branch_that_stores_its_sums(toolchain):
    listing = toolchain.build(with_half_the_lanes_storing(toolchain)).listing
    assert "v_wmma" in listing
    assert masked_wmmas(listing) == 0


@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100"], indirect=True)
def test_without_the_guard_a_wmma_is_seen_to_sink(toolchain, hiprtc_6_3):
    source = with_half_the_lanes_storing(toolchain)
    source.text = mutate(source.text, 'asm volatile("" : "+v"(value));', "")
    assert masked_wmmas(toolchain.build(source).listing) > 0


def waits_that_count_direct_loads(listing):
    """Partial waits for LDS after a direct load, with no full one in between."""
    count, follows_a_load = 0, False
    for event in re.findall(rf"{DIRECT_LOAD}|lgkmcnt\(\d+\)", listing):
        if event.startswith("global"):
            follows_a_load = True
        elif event == "lgkmcnt(0)":
            follows_a_load = False
        else:
            count += follows_a_load
    return count


def copying_kernels(target):
    problem = layer("fp6_e2m3", "float16")
    configs = [config for config in core.tiled_configs(problem, target) if "copy" in str(config)]
    return [core.emit_tiled(problem, config, target) for config in configs]


@pytest.mark.parametrize(
    "toolchain", ["hiprtc7-gfx90a", "hiprtc7-gfx942", "hiprtc7-gfx950"], indirect=True
)
def test_no_wait_for_an_lds_read_counts_a_direct_load(toolchain):
    listings = [toolchain.build(source).listing for source in copying_kernels(toolchain.target)]
    assert {waits_that_count_direct_loads(listing) for listing in listings} == {0}


@pytest.mark.parametrize("toolchain", ["hiprtc7-gfx90a", "hiprtc7-gfx950"], indirect=True)
def test_without_the_guard_a_wait_is_seen_to_follow_a_direct_load(toolchain):
    source = copying_kernels(toolchain.target)[-1]
    source.text = mutate(source.text, "commit_copies() {", "commit_copies() { return;")
    assert waits_that_count_direct_loads(toolchain.build(source).listing) > 0


@pytest.mark.parametrize("name", ["gfx1200", "gfx1201"])
def test_a_hiprtc_without_rdna4s_waits_is_refused(hiprtc_6_3, name):
    source = core.emit_conversion(core.Kind.decode, core.formats()[0], core.Target(name))
    with pytest.raises(ValueError, match=f"too old for {name}"):
        core.build(source)
    assert not core.is_cached(source)


@pytest.mark.parametrize("toolchain", ["hiprtc7-gfx1201"], indirect=True)
def test_hiprtc_7_is_accepted_for_rdna4_and_adds_the_waits(toolchain):
    assert "s_wait_alu" in toolchain.small_m(layer("fp6_e3m2", "float16"), 2).listing


def test_hiprtc_7_is_refused_if_its_waits_are_turned_off(with_hiprtc_7):
    source = core.emit_conversion(core.Kind.decode, core.formats()[0], core.Target("gfx1201"))
    flags = {"HIPRTC_COMPILE_OPTIONS_APPEND": "-mllvm -amdgpu-sgpr-hazard-wait=0"}
    with (
        closing(OtherHipRtc(with_hiprtc_7, **flags)) as compiler,
        pytest.raises(ValueError, match="leaves out waits that RDNA4 needs"),
    ):
        compiler.build(source)


@pytest.mark.parametrize(
    ("flags", "has_waits"), [((), True), (("-mllvm", "-amdgpu-sgpr-hazard-wait=0"), False)]
)
def test_the_probe_tells_whether_a_compiler_adds_the_waits(clang, flags, has_waits):
    text, target = '#include "codegen/device/arch/amd/sgpr_hazard.h"', core.Target("gfx1201")
    binary = clang.compile_text(text, target, f"-I{ROOT}", "-c", *flags)
    assert core.has_scalar_register_waits(binary) == has_waits
