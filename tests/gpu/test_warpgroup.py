"""Hopper's warpgroup kernel, launched directly and through a layer."""

import random

import pytest
import torch
from gpu.direct import launch
from gpu.hopper_sums import cutting_errors
from support.linear_case import ACTIVATIONS, FP8_FORMATS, LinearCase
from support.reference import HUB_FORMATS, MAIN_FORMATS, OTHER_FORMATS, random_case

from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core


@pytest.fixture
def target(gpu):
    if gpu_of(gpu).target.family != "Hopper":
        pytest.skip("needs a Hopper GPU")
    return gpu_of(gpu).target


@pytest.fixture
def verify(request, gpu, target):
    """With the given config, or with any that fits. The first-use check must agree."""

    def run(case, *sizes):
        configs = core.warpgroup_configs(case.problem, target, case.tokens)
        config = (
            core.WarpgroupConfig(*sizes)
            if sizes
            else random.Random(request.node.name).choice(configs)
        )
        source = core.emit_warpgroup(case.problem, config, target)
        outputs = launch(gpu, case, source)
        is_fp8 = case.x.dtype == torch.float8_e4m3fn
        drift = cutting_errors(case, config.split_k, gpu) if is_fp8 else 0
        case.check(outputs, source.rounds_weights, drift=drift)
        assert all(map(torch.equal, outputs, launch(gpu, case, source)))
        assert gpu_of(gpu).find_fault(source) == ""

    return run


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "format", [*MAIN_FORMATS, "fp3_e1m1", "fp7_e4m2", *OTHER_FORMATS, *HUB_FORMATS]
)
def test_formats(format, dtype, verify):
    verify(LinearCase(format, dtype, 261, [312], 1064))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("tokens", [16, 32, 64, 128])
@pytest.mark.parametrize("format", ["int4_g128_zp", "int4_g16_zp", "mxfp4", "fp4_e2m1_g64"])
def test_a_groups_scale_goes_to_its_sums_or_its_weights(format, tokens, dtype, verify):
    verify(LinearCase(format, dtype, 150, [200], 904), tokens, 1, 8, 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("tokens", "epilogue"), [(16, "identity"), (16, "swiglu"), (32, "identity")]
)
@pytest.mark.parametrize("format", ["q4_k", "uint8_g32_offset", "nf4_g64_f32", "iq4_xs"])
def test_offsets_and_tables_with_few_tokens(format, tokens, epilogue, dtype, verify, target):
    rows = [200] * (2 if epilogue == "swiglu" else 1)
    case = LinearCase(format, dtype, 45, rows, 904, epilogue)
    config = core.WarpgroupConfig(tokens, 1, 8, 2)
    assert not core.emit_warpgroup(case.problem, config, target).rounds_weights
    verify(case, tokens, 1, 8, 2)


@pytest.mark.parametrize("sizes", [(128, 2, 8, 1), (64, 1, 4, 1), (32, 1, 12, 1), (16, 1, 16, 1)])
@pytest.mark.parametrize(("format", "depth"), [("fp6_e3m2", 8), ("fp6_e3m2", 392), ("mxfp4", 264)])
def test_a_block_goes_through_many_outputs(format, depth, sizes, verify):
    verify(LinearCase(format, "float16", 2500, [4504, 136], depth), *sizes)


@pytest.mark.parametrize("splits", [2, 3, 4, 6])
@pytest.mark.parametrize("tokens", [16, 80])
def test_a_cluster_splits_k(tokens, splits, verify):
    case = LinearCase("fp6_e3m2", "float16", 170, [400], 1288, gates=2, residual=True)
    verify(case, tokens, 1, 8, splits)


@pytest.mark.parametrize("epilogue", ACTIVATIONS)
def test_epilogues(epilogue, verify):
    rows = [520] * (2 if "glu" in epilogue else 1)
    verify(LinearCase("fp6_e3m2", "bfloat16", 300, rows, 520, epilogue, gates=3, residual=True))


@pytest.mark.parametrize(
    ("format", "input"),
    [(f, "float8_e4m3fn") for f in FP8_FORMATS] + [("int8", "int8")],
)
def test_8_bit_activations(format, input, verify):
    verify(LinearCase(format, "float16", 300, [280], 5136, input=input, residual=True))


@pytest.mark.parametrize("sizes", [(16, 2, 8, 1), (64, 2, 8, 1)])
@pytest.mark.parametrize(
    ("format", "input"),
    [("fp6_e3m2", "float8_e4m3fn"), ("fp8_e4m3", "float8_e4m3fn"), ("int8", "int8")],
)
def test_8_bit_products_that_queue_up_keep_their_weights(format, input, sizes, verify):
    verify(LinearCase(format, "float16", 300, [280], 5136, input=input), *sizes)


@pytest.mark.parametrize("sizes", [(160, 1, 8, 1), (96, 1, 8, 3), (16, 1, 4, 4)])
def test_each_token_gets_its_own_scale(sizes, verify):
    verify(LinearCase("fp6_e3m2", "float16", 333, [280], 1040, input="float8_e4m3fn"), *sizes)


@pytest.mark.parametrize("tokens", [3, 9, 17])
@pytest.mark.parametrize("format", ["fp6_e3m2", "int4_g128"])
def test_a_layer_with_few_tokens_gets_exact_weights(format, tokens, gpu, target):
    case = random_case(format, 1024, 8192, torch.float16, gpu)
    case.check(torch.randn(tokens, 8192, dtype=torch.float16, device=gpu))
    problem = core.Problem(format, "float16", 8192, [(1024, True)])
    assert dict(core.emit_likely(problem, target, tokens)[0].properties)["kernel"] == "warpgroup"
