"""The op for mixtures of experts, on the CPU and on a GPU."""

import pytest
import torch
from support.experts_case import ExpertsCase
from support.linear_case import ACTIVATIONS
from support.reference import ALL_FORMATS, DTYPES

from torch_fpx_backend._experts_op import experts_linear, experts_linear_op


def check(case, out=None):
    is_ragged = "glu" in case.epilogue and case.rows % 32 != 0
    case.check(case.run() if out is None else out, rounds_sums=is_ragged)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_each_format(device, format):
    dtype = DTYPES[ALL_FORMATS.index(format) % 2]
    check(ExpertsCase(format, dtype, 2, 64, 200, "swiglu", device=device))


@pytest.mark.parametrize("routing", ["mixed", "uniform", "one expert", "none"])
@pytest.mark.parametrize("tokens", [0, 1, 9, 150])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_halves_of_an_mlp(device, dtype, tokens, routing):
    common = {"routing": routing, "device": device}
    check(ExpertsCase("fp6_e3m2", dtype, tokens, 96, 256, "swiglu", bias=False, **common))
    check(ExpertsCase("fp6_e3m2", dtype, tokens, 41, 77, shares_x=False, weights=dtype, **common))


@pytest.mark.parametrize("epilogue", ACTIVATIONS)
@pytest.mark.parametrize("rows", [32, 44])
def test_each_epilogue(device, epilogue, rows):
    weights = {32: torch.float64, 44: torch.float32}[rows]
    check(ExpertsCase("int8", torch.half, 5, rows, 64, epilogue, weights=weights, device=device))


def test_strided_routing_of_32_bits(device):
    case = ExpertsCase("int8", torch.half, 5, 16, 64, routing="uniform", weights=torch.half)
    x, index, *weight, weights = (
        each.to(device) if isinstance(each, torch.Tensor) else each for each in case.arguments()
    )
    index, weights = (each.T.contiguous().T for each in (index.int(), weights))
    check(case, experts_linear(x.T.contiguous().T, index, *weight, weights).cpu())


@pytest.mark.parametrize("shares_x", [True, False])
def test_gradients(device, shares_x):
    options = {"shares_x": shares_x, "weights": torch.float32, "device": device}
    case = ExpertsCase("fp6_e2m3", torch.float32, 7, 40, 50, "swiglu", **options)
    leaves = [each.requires_grad_() for each in (case.x, case.bias, case.weights)]
    out = case.run()
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(case.expected()[0], leaves, grad.double())
    torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), expected)


def test_second_derivatives():
    case = ExpertsCase("fp6_e2m3", torch.float32, 4, 20, 30, "silu")
    x = case.x.requires_grad_()

    def second(out):
        (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second(case.run()), second(case.expected()[0]), rtol=1e-4, atol=1e-4)


@torch.inference_mode()
def test_inference_mode_and_the_meta_device():
    case = ExpertsCase("int8", torch.half, 2, 32, 16, "swiglu", weights=torch.half)
    check(case)
    on_meta = [each.to("meta") if torch.is_tensor(each) else each for each in case.arguments()]
    assert experts_linear(*on_meta).shape == (2, 16)
    with pytest.raises(ValueError, match="the weight is on meta, but the input is on cpu"):
        experts_linear(case.x, *on_meta[1:])


def test_a_fused_call_refuses_a_gradient():
    case = ExpertsCase("int8", torch.float32, 2, 32, 16, "swiglu")
    case.x.requires_grad_()
    with pytest.raises(NotImplementedError, match="traced without gradients"):
        experts_linear_op(*case.arguments()).sum().backward()


def test_autocast(device):
    case = ExpertsCase("int8", torch.bfloat16, 3, 16, 32, device=device)
    x, *weight, bias, _, _ = case.arguments()
    with torch.autocast(device.type, torch.bfloat16):
        check(case, experts_linear(x.float(), *weight, bias.float()))


def test_one_graph_serves_any_number_of_tokens(device, fresh_dynamo):
    compiled = torch.compile(experts_linear, backend="aot_eager", fullgraph=True)
    for tokens in (2, 40):
        options = {"weights": torch.float32, "device": device}
        case = ExpertsCase("int8", torch.half, tokens, 32, 16, "swiglu", **options)
        x, index, *others, weights = case.arguments()
        for each in (x, index, weights):
            torch._dynamo.mark_dynamic(each, 0)
        with torch.compiler.set_stance("default" if tokens == 2 else "fail_on_recompile"):
            check(case, compiled(x, index, *others, weights))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(3, 16), r"K=16 and the index has shape \[2, 3\]"),
        (0, torch.zeros(2, 2, 16), r"the input has shape \[2, 2, 16\]"),
        (0, torch.zeros(2, 16).double(), "must be float16, bfloat16 or float32"),
        (1, torch.zeros(2, 3), "must be int64 or int32"),
        (1, torch.zeros(2).long(), "a row of at most 256"),
        (1, torch.zeros(2, 257).long(), "a row of at most 256"),
        (6, 48, "does not hold whole experts of N=48"),
        (6, 0, "does not hold whole experts of N=0"),
        (7, torch.zeros(32), r"the bias must be float32 of shape \[5, 32\]"),
        (8, "relu", "unknown epilogue 'relu'"),
        (9, torch.zeros(2, 2), r"but the routing weights \[2, 2\]"),
    ],
)
def test_bad_arguments(position, value, message):
    arguments = [*ExpertsCase("int8", torch.float32, 2, 32, 16).arguments()]
    arguments[position] = value
    with pytest.raises((ValueError, RuntimeError), match=message):
        experts_linear(*arguments)
