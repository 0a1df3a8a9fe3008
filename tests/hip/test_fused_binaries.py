"""The fused kernels, compiled by hipRTC and launched by our HIP driver, against float64."""

import random

import pytest
from emulator.fused_cases import DTYPES, KINDS
from emulator.hip_client import OUT
from support import tiled_loops
from support.eight_bits import FAMILIES
from support.in_place import FUSED_KINDS, shape_for
from support.linear_case import (
    ACTIVATIONS,
    FP8_FORMATS,
    LinearCase,
    WrongResult,
    split_fields,
)
from support.mutation import DOUBLED_SUMS, mutate
from support.reference import MAIN_FORMATS, OTHER_FORMATS
from support.sampling import sampled
from support.split_k import FEATURES, split_case

from torch_fpx_backend._native import core

ODD_WIDTHS = ["fp3_e2m0", "fp5_e2m2", "fp7_e3m3"]


def verify(amd, case, kind, config=None):
    case.check(amd.run_fused(case, case.emit(kind, amd.target.name, config)))


@pytest.mark.parametrize(
    ("tokens", "format", "dtype"), sampled([1, 2, 7, 16, 35], MAIN_FORMATS, DTYPES, turns=1)
)
def test_small_m(amd, tokens, format, dtype):
    """K is long enough that each wave's loop turns twice before its last rounds."""
    rows, depth = (32, 6 * 1024) if tokens % 2 == 0 else (21, 5 * 1024 + 131)
    verify(amd, LinearCase(format, dtype, tokens, [rows], depth), "small_m")


@pytest.mark.parametrize("feature", tiled_loops.FEATURES)
def test_each_tiled_loop(amd, feature):
    for case, source in tiled_loops.loop_cases(feature, amd.target):
        case.check(amd.run_fused(case, source))


@pytest.mark.parametrize(
    ("format", "kind", "dtype"), sampled([*ODD_WIDTHS, *OTHER_FORMATS], KINDS, DTYPES, turns=1)
)
def test_other_formats(amd, format, kind, dtype):
    pick = random.Random(f"{format} {kind} {dtype}")
    tokens, rows, depth = pick.randint(1, 20), pick.randint(17, 40), pick.randint(130, 700)
    verify(amd, LinearCase(format, dtype, tokens, [rows], depth), kind)


@pytest.mark.parametrize(("packing", "dtype"), sampled(FUSED_KINDS, DTYPES, turns=1))
def test_other_libraries_packings(amd, packing, dtype):
    pick = random.Random(f"{packing} {dtype}")
    rows, depth = shape_for(packing, pick.randint(17, 40), pick.randint(130, 700))
    case = LinearCase(f"in place {packing}", dtype, pick.randint(1, 20), [rows], depth)
    verify(amd, case, "small_m")


@pytest.mark.parametrize("kind", KINDS)
def test_weights_that_share_an_input(amd, kind):
    verify(amd, LinearCase("fp6_e2m3", "float16", 11, [40, 5, 17], 200), kind)


@pytest.mark.parametrize(
    ("epilogue", "kind", "format", "dtype"),
    sampled(ACTIVATIONS, KINDS, MAIN_FORMATS, DTYPES, turns=1),
)
def test_an_activation_with_a_gate_and_a_residual(amd, epilogue, kind, format, dtype):
    rows = [40, 40] if "glu" in epilogue else [37]
    verify(amd, LinearCase(format, dtype, 21, rows, 200, epilogue, gates=3, residual=True), kind)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *(("fp8", format) for format in ["fp6_e2m3", *FP8_FORMATS]),
        ("int8", "int8"),
    ],
)
def test_8_bit_activations(amd, kind, format):
    if amd.target.family not in FAMILIES[kind]:
        pytest.skip(f"needs a GPU that multiplies {kind}")
    pick = random.Random(f"{kind} {format}")
    epilogue, rows = pick.choice([("identity", [37]), ("geglu", [40, 40])])
    input = core.activation_type(kind, amd.target)
    dtype, depth = pick.choice(DTYPES), pick.choice([384, 400])
    verify(amd, LinearCase(format, dtype, 21, rows, depth, epilogue, input, residual=True), "tiled")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("feature", FEATURES)
def test_split_k(amd, feature, kind):
    case, source = split_case(kind, feature, amd.target)
    assert source.schedule(case.tokens).scratch_bytes > 0
    case.check(amd.run_fused(case, source))


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("loop", ["small_m", "registers", "direct loads"])
def test_blocks_start_at_different_k_where_2048_divides_it(amd, loop, split_k):
    if loop == "direct loads" and not amd.target.family.startswith("CDNA"):
        pytest.skip("needs a GPU that loads directly to LDS")
    case = LinearCase("fp6_e2m3", "float16", 3, [88], 2048)
    if loop == "small_m":
        verify(amd, case, "small_m", core.SmallMConfig(4, 1, 2, 2, split_k=split_k))
    else:
        stages = 2 if loop == "direct loads" else 0
        verify(amd, case, "tiled", core.TiledConfig(32, 1, 2, 4, stages, split_k=split_k))


@pytest.mark.parametrize("split_k", [1, 2])
def test_every_tile_has_a_block_when_they_are_numbered_for_chiplets(amd, split_k):
    """Eleven blocks along N end in a narrower strip. The first-use check splits half the tiles."""
    case = LinearCase("fp6_e2m3", "float16", 35, [11 * 32 - 8], 256)
    source = case.emit("tiled", amd.target.name, core.TiledConfig(16, 1, 2, 4, split_k=split_k))
    case.check(amd.run_fused(case, source))
    assert amd.gpu.find_fault(source) == ""


@pytest.mark.parametrize("replays", [False, True], ids=["launched", "replayed from a graph"])
def test_the_default_plan_passes_its_check_and_runs(amd, replays):
    case = LinearCase("fp6_e2m3", "float16", 3, [40], 200)

    def launch(words):
        amd.gpu.launch_fused(case.problem, *split_fields(words)[:-1], amd.stream)

    def replay(words):
        amd.hip.call("hipStreamBeginCapture", amd.stream, 0)
        launch(words)
        graph = amd.hip.call("hipStreamEndCapture", amd.stream, OUT)
        executable = amd.hip.call("hipGraphInstantiate", OUT, graph, 0, 0, 0)
        amd.hip.call("hipGraphLaunch", executable, amd.stream)

    for step in (launch, replay) if replays else (launch,):
        outputs = case.poisoned_outputs()
        amd.run(step, case.arguments(outputs), outputs)
        case.check(outputs)
    plan = amd.gpu.known_plan(case.problem, case.tokens, False)
    assert (plan.path, plan.reason) == ("small_m", "")


def test_a_wrong_binary_fails_both_the_reference_and_the_first_use_check(amd):
    case = LinearCase("fp6_e2m3", "float16", 3, [40], 200)
    source = case.emit("small_m", amd.target.name)
    source.text = mutate(source.text, *DOUBLED_SUMS)
    with pytest.raises(WrongResult):
        case.check(amd.run_fused(case, source))
    assert "outputs are wrong" in amd.gpu.find_fault(source)
