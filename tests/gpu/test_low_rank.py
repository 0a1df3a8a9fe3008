"""Low-rank terms in each fused kernel, launched directly."""

import random

import pytest
import torch
from gpu.direct import launch
from support.linear_case import LinearCase
from support.low_rank import FEATURES, low_rank_case

from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core


def verify(gpu, case, source):
    short_sums = case.x.dtype == torch.float8_e4m3fn
    case.check(launch(gpu, case, source), source.rounds_weights, short_sums=short_sums)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(("kind", "tokens"), [("small_m", 3), ("small_m", 27), ("tiled", 170)])
def test_the_shared_kernels(kind, tokens, feature, gpu):
    case = low_rank_case(feature, tokens, tokens)
    verify(gpu, case, case.emit(kind, gpu_of(gpu).target.name))


@pytest.mark.parametrize("activations", [None, "fp8", "int8"])
@pytest.mark.parametrize("feature", FEATURES)
def test_the_warpgroup_kernel(feature, activations, gpu):
    target = gpu_of(gpu).target
    if target.family != "Hopper":
        pytest.skip("needs Hopper")
    case = low_rank_case(feature, 261, 0, target, activations)
    configs = core.warpgroup_configs(case.problem, target, case.tokens)
    pick = random.Random(feature)
    for splits in (False, True):
        config = pick.choice([each for each in configs if (each.split_k > 1) == splits])
        verify(gpu, case, core.emit_warpgroup(case.problem, config, target))


@pytest.mark.parametrize("config", [(16, 1, 4), (80, 1, 12), (128, 1, 8), (256, 1, 8), (96, 2, 8)])
def test_ranks_that_are_staged_in_several_rounds(config, gpu):
    """With so many tokens, each block takes several work tiles."""
    target = gpu_of(gpu).target
    if target.family != "Hopper":
        pytest.skip("needs Hopper")
    unit = {"epilogue": "swiglu", "ranks": [208, 48]} if config[0] < 96 else {"ranks": [0, 256]}
    case = LinearCase("fp6_e2m3", "bfloat16", 4001, [1032, 1032], 128, **unit)
    verify(gpu, case, core.emit_warpgroup(case.problem, core.WarpgroupConfig(*config, 1), target))
