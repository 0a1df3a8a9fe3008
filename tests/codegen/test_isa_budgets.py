"""What the fused kernels' main loops may cost, read from the instructions that compilers emit."""

import re

import pytest
from codegen.amd_builds import DIRECT_LOAD, HIPRTC_7_ONLY, HIPRTC_TARGETS, TOOLCHAINS, layer
from support.configs import config_sizes

from torch_fpx_backend._native import core

LEAST_LOAD_BYTES = 8
# Of a pass's multiplies. Both loops are written to have a load in flight for half of them.
LEAST_IN_FLIGHT = 1 / 4
MOST_VECTOR_INSTRUCTIONS = 1.75
MOST_VECTOR_INSTRUCTIONS_ON_GFX90A = 2.25  # which must multiply subnormals away
LEAST_MATRIX_SHARE = 0.75

# The known misses, each held at what it reaches.
MISSES = pytest.mark.xfail(strict=True, raises=AssertionError, reason="a known miss of the budget")
# Its MFMA is twice as fast as CDNA3's, and the rest of the loop is not.
SHARE_FLOORS = {"gfx950": 0.70}

MANY_TOKENS = 8192
# Other tests compile all of fp6_e3m2's kernels anyway. fp6_e2m3 takes one compiler a target.
CASES = [
    *((name, "fp6_e3m2") for name in TOOLCHAINS),
    *((f"hiprtc-{target}", "fp6_e2m3") for target in HIPRTC_TARGETS),
    *((name, "fp6_e2m3") for name in HIPRTC_7_ONLY),
]
each_case = pytest.mark.parametrize(("toolchain", "format"), CASES, indirect=["toolchain"])


def fused_kernels(toolchain, format):
    problem = layer(format, "float16")
    small_m_tokens = [2, 8, 16, 32] if format == "fp6_e3m2" else [32]
    kernels = [toolchain.small_m(problem, tokens) for tokens in small_m_tokens]
    return [*kernels, toolchain.tiled(problem, MANY_TOKENS)]


def weights_of_a_lane(kernel):
    """In one pass of the loop, by the kernel's config and not by its instructions."""
    facts = dict(kernel.source.properties)
    config = config_sizes(facts["config"])
    tiles = config["n_tiles"] * config.get("stages", 1)
    # RDNA3's WMMA has both half-waves decode the same weights.
    repeats = (kernel.target.family, facts["unit"]) == ("RDNA3", "WMMA")
    return tiles * core.TILE_N * core.TILE_K // (16 if repeats else kernel.target.lanes)


@each_case
def test_weights_come_in_wide_loads(toolchain, format):
    for kernel in fused_kernels(toolchain, format):
        # So the analysis has found every load of weights, and no other.
        assert kernel.loop.weight_bytes * 8 == weights_of_a_lane(kernel) * 6, str(kernel.source)
        assert kernel.loop.narrowest_weight_load >= LEAST_LOAD_BYTES, str(kernel.source)


@each_case
def test_the_loop_multiplies_while_the_next_weights_are_in_flight(toolchain, format):
    for kernel in fused_kernels(toolchain, format):
        in_flight = kernel.loop.multiplies_in_flight / kernel.loop.multiplies
        assert in_flight >= LEAST_IN_FLIGHT, str(kernel.source)


def vector_instructions_a_weight(kernel):
    loop = kernel.loop
    # The portable kernel's multiply-adds stand in for matrix instructions.
    others = loop.vector if loop.matrix else loop.vector - loop.multiplies
    return others / weights_of_a_lane(kernel)


def over(limit, kernels):
    counts = {str(kernel.source): vector_instructions_a_weight(kernel) for kernel in kernels}
    return {name: count for name, count in counts.items() if count > limit}


def vector_budget(toolchain):
    on_gfx90a = toolchain.target.name == "gfx90a"
    return MOST_VECTOR_INSTRUCTIONS_ON_GFX90A if on_gfx90a else MOST_VECTOR_INSTRUCTIONS


@each_case
def test_a_weight_takes_few_vector_instructions(toolchain, format):
    assert over(vector_budget(toolchain), fused_kernels(toolchain, format)) == {}


@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100", "hiprtc-gfx942"], indirect=True)
def test_the_loops_keep_their_budgets_when_they_split_k(toolchain):
    problem, target = core.Problem("fp6_e3m2", "float16", 57344, [(640, False)]), toolchain.target
    sources = [*core.emit_likely(problem, target, 16), *core.emit_likely(problem, target, 512)]
    sources = [each for each in sources if "split_k" in str(each) and "copy" not in str(each)]
    kernels = [toolchain.build(source) for source in sources]
    assert {dict(kernel.source.properties)["kernel"] for kernel in kernels} == {"small_m", "tiled"}
    assert over(vector_budget(toolchain), kernels) == {}
    for kernel in kernels:
        assert kernel.loop.multiplies_in_flight >= LEAST_IN_FLIGHT * kernel.loop.multiplies


@pytest.mark.parametrize(
    ("toolchain", "most_vector", "least_share"),
    # gfx950 transposes its weights, with half an instruction for each.
    [("hiprtc7-gfx90a", 2.5, 0.79), ("hiprtc7-gfx942", 2.1, 0.75), ("hiprtc7-gfx950", 2.3, 0.63)],
    indirect=["toolchain"],
)
def test_direct_loads_stay_in_flight_while_lds_is_read(toolchain, most_vector, least_share):
    """hipRTC 6.3 waits for them before each read, which is right but slow."""
    problem, target = layer("fp6_e2m3", "float16"), toolchain.target
    configs = [config for config in core.tiled_configs(problem, target) if "copy" in str(config)]
    kernels = [toolchain.build(core.emit_tiled(problem, config, target)) for config in configs]
    assert "ping_pong" in str(configs[0])
    assert kernels[0].loop.matrix_share >= least_share
    assert over(most_vector, kernels[:1]) == {}
    for kernel in kernels:
        assert kernel.resources.scratch_bytes == 0
        assert kernel.loop.multiplies_in_flight >= LEAST_IN_FLIGHT * kernel.loop.multiplies
        loop = kernel.listing[: kernel.listing.rindex("v_mfma")]
        assert "ds_write" not in loop
        # A wait for the latest copy is followed by a barrier, and not by a read.
        last_stage = re.split(DIRECT_LOAD, loop)[-1]
        assert "vmcnt" not in last_stage[: last_stage.index("ds_read")], str(kernel.source)


def share_cases():
    for name, format in CASES:
        target = name.split("-")[1]
        for dtype in ("float16", "bfloat16"):
            if target != "gfx906" and (target, dtype) != ("gfx1030", "bfloat16"):
                yield (name, format, dtype), SHARE_FLOORS.get(target)


@pytest.mark.parametrize(
    ("toolchain", "format", "dtype"),
    [pytest.param(*case, marks=[MISSES] if floor else []) for case, floor in share_cases()],
    indirect=["toolchain"],
)
def test_the_widest_tiled_loop_is_mostly_matrix_work(toolchain, format, dtype):
    loop = toolchain.tiled(layer(format, dtype), MANY_TOKENS).loop
    assert loop.matrix_share >= LEAST_MATRIX_SHARE


@pytest.mark.parametrize(
    ("toolchain", "format", "dtype", "floor"),
    [(*case, floor) for case, floor in share_cases() if floor],
    indirect=["toolchain"],
)
def test_a_loop_that_misses_its_matrix_share_gets_no_worse(toolchain, format, dtype, floor):
    assert toolchain.tiled(layer(format, dtype), MANY_TOKENS).loop.matrix_share >= floor


def with_16_and_8_bits(toolchain, kind, format):
    """The widest tiled kernels. A pass of either loop multiplies one tile of K."""
    input = core.activation_type(kind, toolchain.target)
    narrow = core.Problem(format, "float16", 8192, [(28672, True)], input=input)
    kernels = [toolchain.tiled(each, MANY_TOKENS) for each in (layer(format, "float16"), narrow)]
    assert len({dict(kernel.source.properties)["config"] for kernel in kernels}) == 1
    assert kernels[1].loop.multiplies_in_flight >= LEAST_IN_FLIGHT * kernels[1].loop.multiplies
    return kernels


@pytest.mark.parametrize("format", ["fp6_e3m2", "fp6_e2m3"])
@pytest.mark.parametrize("toolchain", ["hiprtc7-gfx950"], indirect=True)
def test_fp8_activations_halve_the_matrix_cycles_on_gfx950(toolchain, format):
    wide, narrow = with_16_and_8_bits(toolchain, "fp8", format)
    assert set(re.findall(r"v_mfma\w+", narrow.listing)) == {"v_mfma_scale_f32_16x16x128_f8f6f4"}
    cycles = [kernel.loop.matrix_share * kernel.loop.issue_cycles for kernel in (wide, narrow)]
    assert cycles[0] == pytest.approx(2 * cycles[1])
    assert narrow.loop.issue_cycles <= 0.62 * wide.loop.issue_cycles
    assert over(MOST_VECTOR_INSTRUCTIONS, [narrow]) == {}


@pytest.mark.parametrize("toolchain", ["hiprtc-gfx1100", "hiprtc7-gfx1100"], indirect=True)
def test_int8_activations_halve_the_lds_traffic_on_rdna3(toolchain):
    wide, narrow = with_16_and_8_bits(toolchain, "int8", "int8")
    assert set(re.findall(r"v_wmma\w+", narrow.listing)) == {"v_wmma_i32_16x16x16_iu8"}
    assert (narrow.loop.matrix, 2 * narrow.loop.lds) == (wide.loop.matrix, wide.loop.lds)
    assert over(0.75, [narrow]) == {}
    assert narrow.loop.matrix_share >= 0.9
