"""The grouped kernels on a GPU. tests/ops/test_experts.py has the op's other cases."""

import pytest
import torch
from support.experts_case import ExpertsCase, route

from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._experts_op import experts_linear
from torch_fpx_backend._native import core


def default_ran(case, gpu):
    size_m = core.experts_m(*case.index.shape, case.experts)
    plan = gpu_of(gpu).known_plan(case.problem(), size_m, False)
    assert plan.reason == ""
    return core.emit_plans(case.problem(), gpu_of(gpu).target, size_m)[0]


@pytest.mark.parametrize("tokens", [1, 30, 700])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_an_mlp_replays_with_new_routing(gpu, dtype, tokens):
    """Consecutive kernels may overlap, and each reads what the last one wrote."""
    common = {"experts": 16, "slots": 4, "routing": "uniform", "device": gpu}
    up = ExpertsCase("fp6_e2m3", dtype, tokens, 512, 1024, "swiglu", **common)
    down = ExpertsCase(
        "fp6_e2m3", dtype, tokens, 1024, 256, shares_x=False, weights=dtype, **common
    )
    chosen = up.index.clone()

    def run():
        up.index = down.index = chosen + 0
        down.x = up.run()
        return down.run()

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    for routing in ("one expert", "mixed", "none", "uniform"):
        chosen.copy_(route(routing, tokens, 4, 16))
        graph.replay()
        up.check(down.x)
        down.check(out)
        first = out.clone()
        graph.replay()
        assert torch.equal(out, first)
    for case in (up, down):
        assert "expert_by_expert" not in default_ran(case, gpu).label


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4_g32_zp", "fp8_e4m3"])
@pytest.mark.parametrize("tokens", [10, 400])
def test_formats_with_a_sort(gpu, format, tokens):
    case = ExpertsCase(format, torch.bfloat16, tokens, 160, 320, "swiglu", device=gpu)
    out = case.run()
    case.check(out, rounds_weights=any(k.rounds_weights for k in default_ran(case, gpu).kernels))


@pytest.mark.slow
def test_an_input_past_32_bit_offsets(gpu):
    """It is cut into several launches."""
    case = ExpertsCase("int8", torch.half, 1100, 16, 64, weights=torch.float32, device=gpu)
    x, *others = case.arguments()
    spread = x.new_empty(1100, 2**21)[:, :64].copy_(x)
    case.check(experts_linear(spread, *others))
