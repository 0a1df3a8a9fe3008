"""What the backend says about experts, and compiles ahead for them."""

import pytest
import torch
from support.experts_case import ExpertsCase

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.ahead import Survey
from torch_fpx_backend._compile.kernel_choice import assuming
from torch_fpx_backend._experts_op import experts_linear
from torch_fpx_backend._native import core

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.mark.parametrize(
    ("dtype", "on_gpu"), [(torch.half, "fused small-M kernel"), (torch.float32, "scalar kernel")]
)
def test_explain_names_the_kernel(device, dtype, on_gpu):
    case = ExpertsCase("int8", dtype, 2, 32, 16, "swiglu", weights=dtype, device=device)
    (record,) = fpx.explain(experts_linear, *case.arguments()).linears
    assert (record.shape, record.format, record.lowered) == ((5, 32, 16), "int8", True)
    assert record.fusions == ("bias", "swiglu", "weighted sum")
    assert record.kernel.startswith(on_gpu if device.type == "cuda" else "CPU kernel")
    assert (record.reason is not None) == (device.type == "cuda" and dtype == torch.float32)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float32, {}, "experts run on a slow scalar kernel: float32"),
        (torch.half, {"activations": "int8"}, "experts keep their activations as they are"),
    ],
)
def test_strict_refuses_a_slower_path(dtype, options, message):
    case = ExpertsCase("int8", dtype, 2, 32, 16)
    compiled = torch.compile(experts_linear, backend="fpx", options={"strict": True, **options})
    with assuming(core.Target("gfx1100")), pytest.raises(RuntimeError, match=message):
        compiled(*case.arguments())


def test_a_survey_finds_the_kernels_of_every_m():
    case = ExpertsCase("int8", torch.half, 2, 32, 16, weights=torch.half)
    survey = Survey(core.Target("gfx1100"))
    with survey.listening():
        torch.compile(experts_linear, backend="fpx", fullgraph=True)(*case.arguments())
    assert {*survey.sources} == {each.text for each in core.emit_all(case.problem(), survey.target)}
    kinds = {dict(source.properties)["kernel"] for source in survey.sources.values()}
    assert kinds == {"sort_pairs", "small_m", "tiled", "sum_slots"}
