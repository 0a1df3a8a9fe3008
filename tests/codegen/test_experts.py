"""The grouped kernels compile for AMD, fit their registers, and keep the main loops' budgets."""

from itertools import chain

import pytest
from codegen.amd_builds import MAIN_TOOLCHAINS, TOOLCHAINS
from codegen.test_every_kernel import overflows
from codegen.test_isa_budgets import LEAST_IN_FLIGHT, LEAST_LOAD_BYTES, over, vector_budget
from support.configs import config_sizes

from torch_fpx_backend._native import core


def each_toolchain(usual):
    cases = [pytest.param(name, marks=[pytest.mark.slow] * (name != usual)) for name in TOOLCHAINS]
    return pytest.mark.parametrize("toolchain", cases, indirect=True)


def default_kernels(problem, target, size_m):
    kernels = core.emit_plans(problem, target, size_m)[0].kernels
    return {dict(source.properties)["kernel"]: source for source in kernels}


@each_toolchain(usual="hiprtc7-gfx950")
def test_the_loops_keep_their_budgets(toolchain):
    """K is long enough for every kernel to have a loop."""
    problem = core.experts_problem("fp6_e3m2", "float16", 8192, 4096)
    sources = [
        default_kernels(problem, toolchain.target, size_m)[kind]
        for size_m, kind in ((1, "small_m"), (8, "small_m"), (1024, "tiled"))
    ]
    assert overflows(toolchain, sources) == {}
    kernels = [*map(toolchain.build, sources)]
    assert over(vector_budget(toolchain), kernels) == {}
    for kernel in kernels:
        assert kernel.loop.narrowest_weight_load >= LEAST_LOAD_BYTES, str(kernel.source)
        assert kernel.loop.multiplies_in_flight >= LEAST_IN_FLIGHT * kernel.loop.multiplies


@each_toolchain(usual="hiprtc-gfx1100")
def test_the_other_kernels_fit(toolchain):
    problem = core.experts_problem("fp6_e2m3", "float32", 1003, 96, True, "swiglu", sums=True)
    kernels = default_kernels(problem, toolchain.target, 1)
    assert [*kernels] == ["sort_pairs", "scalar", "sum_slots"]
    assert overflows(toolchain, kernels.values()) == {}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp6_e2m3", "nvfp4", "mxfp4", "int4_g128_zp"])
@pytest.mark.parametrize("toolchain", MAIN_TOOLCHAINS, indirect=True)
def test_the_largest_blocks_of_real_experts_fit(toolchain, format):
    problem = core.experts_problem(format, "bfloat16", 2880, 5760, True, "swiglu")
    sources = [default_kernels(problem, toolchain.target, m).values() for m in (32, 1024)]
    assert overflows(toolchain, [*chain(*sources)]) == {}


@pytest.mark.parametrize("target", ["gfx1100", "gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("tokens", "slots", "experts", "sorts"),
    [(1, 8, 128, False), (4, 8, 128, False), (1, 2, 8, False), (5, 8, 128, True), (2, 2, 8, True)],
)
def test_few_tokens_need_no_sort(target, tokens, slots, experts, sorts):
    problem = core.experts_problem("fp6_e2m3", "bfloat16", 2048, 1536, epilogue="swiglu")
    kernels = default_kernels(problem, core.Target(target), core.experts_m(tokens, slots, experts))
    assert [*kernels] == ["sort_pairs"] * sorts + ["small_m"]
    assert config_sizes(dict(kernels["small_m"].properties)["config"])["block_m"] <= 8


def test_a_grouped_kernel_does_not_split_k():
    problem = core.experts_problem("int8", "float16", 4096, 16)
    with pytest.raises(ValueError, match="does not split K"):
        core.emit_small_m(problem, core.SmallMConfig(8, 1, 2, 2, split_k=2), core.Target("gfx1100"))
