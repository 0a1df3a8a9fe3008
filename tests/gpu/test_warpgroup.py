"""Hopper's warpgroup kernel, launched directly."""

import random

import pytest
import torch
from gpu.direct import launch
from model.linear_case import ACTIVATIONS, FP8_FORMATS, INT8_FORMATS, LinearCase
from reference import MAIN_FORMATS, OTHER_FORMATS

from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core


@pytest.fixture
def verify(request, gpu):
    """With the given config, or with any that fits. The first-use check must agree."""
    target = gpu_of(gpu).target
    if target.family != "Hopper":
        pytest.skip("needs a Hopper GPU")

    def run(case, *sizes):
        configs = core.warpgroup_configs(case.problem, target, case.tokens)
        config = (
            core.WarpgroupConfig(*sizes)
            if sizes
            else random.Random(request.node.name).choice(configs)
        )
        source = core.emit_warpgroup(case.problem, config, target)
        outputs = launch(gpu, case, source)
        rounds_weights = "mx" in case.description[0] or "_g" in case.description[0]
        case.check(outputs, rounds_weights, short_sums=case.x.dtype == torch.float8_e4m3fn)
        assert all(map(torch.equal, outputs, launch(gpu, case, source)))
        assert gpu_of(gpu).find_fault(source) == ""

    return run


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", [*MAIN_FORMATS, "fp3_e1m1", "fp7_e4m2", *OTHER_FORMATS])
def test_formats(format, dtype, verify):
    verify(LinearCase(format, dtype, 261, [312], 1064))


@pytest.mark.parametrize("sizes", [(128, 2, 8, 1), (64, 1, 4, 1), (32, 1, 12, 1), (16, 1, 16, 1)])
@pytest.mark.parametrize("depth", [8, 392])
def test_a_block_goes_through_many_outputs(depth, sizes, verify):
    verify(LinearCase("fp6_e3m2", "float16", 2500, [4504, 136], depth), *sizes)


@pytest.mark.parametrize("splits", [2, 3, 4])
def test_a_cluster_splits_k(splits, verify):
    case = LinearCase("fp6_e3m2", "float16", 170, [400], 1288, gates=2, residual=True)
    verify(case, 80, 1, 8, splits)


@pytest.mark.parametrize("epilogue", ACTIVATIONS)
def test_epilogues(epilogue, verify):
    rows = [520] * (2 if "glu" in epilogue else 1)
    verify(LinearCase("fp6_e3m2", "bfloat16", 300, rows, 520, epilogue, gates=3, residual=True))


@pytest.mark.parametrize(
    ("format", "input"),
    [(f, "float8_e4m3fn") for f in FP8_FORMATS] + [(f, "int8") for f in INT8_FORMATS[:5]],
)
def test_8_bit_activations(format, input, verify):
    verify(LinearCase(format, "float16", 300, [280], 5136, input=input, residual=True))
