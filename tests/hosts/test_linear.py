"""fpx.linear, with a low-rank term and 8-bit activations in eager mode."""

import pytest
import torch
from support.reference import random_case
from torch.testing import assert_close

import torch_fpx_backend as fpx

N, K = 1024, 256


def operands(format, device, tokens, rank, dtype=torch.bfloat16):
    case = random_case(format, N, K, dtype, device)
    shapes = (2, tokens // 2, K), (rank, K), (N, rank)
    x, down, up = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    down, up = down / K**0.5, up * float(case.weight.std() * (K / rank) ** 0.5)
    expected = case.expected(x).detach() + x.double() @ down.double().T @ up.double().T
    return case.layer.requires_grad_(False), x, (down, up), expected


def error(out, expected):
    """That of the worst token, so that one wrong row fails."""
    return ((out.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize(("tokens", "rank"), [(2, 4), (600, 32), (70, 33)])
@pytest.mark.parametrize("format", ["fp6_e2m3", "int4_g32_f32_offset"])
def test_a_low_rank_term(format, tokens, rank, device):
    layer, x, factors, expected = operands(format, device, tokens, rank)
    out = fpx.linear(x, layer.weight, layer.bias, low_rank=factors)
    assert (out.shape, out.dtype) == (expected.shape, x.dtype)
    assert error(out, expected) < torch.finfo(x.dtype).eps


# E4M3 has a relative error of 2.7%. That of int8 is 0.7% for normal values. Each is once for the
# input, and once more for a weight that is requantized.
@pytest.mark.parametrize(("kind", "bound"), [("fp8", 0.05), ("int8", 0.02)])
@pytest.mark.parametrize("format", ["fp6_e2m3", "q4_k"])
def test_eight_bit_activations(format, kind, bound, device):
    layer, x, factors, expected = operands(format, device, 600, 16)
    arguments = layer.weight, layer.bias
    exact = fpx.linear(x, *arguments, low_rank=factors)
    out = fpx.linear(x, *arguments, low_rank=factors, activations=kind)
    assert error(exact, expected) < error(out, expected) < bound
    few = x[:, :8]
    assert_close(fpx.linear(few, *arguments, activations=kind), layer(few))


def test_a_permuted_weight(device):
    values = torch.randn(N, K) * torch.rand(K)
    weight = fpx.pack(values.to(device).half(), "int4_g32_zp8_perm")
    x, down, up = (torch.randn(shape).to(weight) for shape in ((5, K), (16, K), (N, 16)))
    expected = x.double() @ (fpx.dequantize(weight).double() + up.double() @ down.double() / 8).T
    assert error(fpx.linear(x, weight, low_rank=(down / 8, up)), expected) < 1e-3


def test_gradients_reach_the_input_and_the_factors():
    layer, x, factors, _ = operands("fp6_e2m3", "cpu", 4, 4, torch.float32)
    x, down, up = leaves = [each.requires_grad_() for each in (x, *factors)]
    ours = fpx.linear(x, layer.weight, low_rank=(down, up))
    dense = x @ (layer.dequantize() + up @ down).T
    gradients = (torch.autograd.grad(each.sum(), leaves) for each in (ours, dense))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="has no gradient"):
        fpx.linear(x, layer.weight, activations="fp8")


def test_it_follows_autocast():
    layer, x, factors, expected = operands("fp6_e2m3", "cpu", 4, 4, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = fpx.linear(x, layer.weight, layer.bias, low_rank=factors)
    assert out.dtype == torch.bfloat16
    assert error(out, expected) < torch.finfo(out.dtype).eps


@pytest.mark.parametrize("activations", [None, "fp8"])
def test_it_compiles_to_one_graph(activations, fresh_dynamo):
    layer, x, factors, _ = operands("fp6_e2m3", "cpu", 64, 8)
    weight = fpx.pack(layer.dequantize())

    def run(x):
        return fpx.linear(x, weight, layer.bias, low_rank=factors, activations=activations)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert error(compiled(x), run(x).double()) < torch.finfo(x.dtype).eps
    if activations is None:
        with torch.no_grad():
            assert "low rank" in fpx.explain(run, x).linears[0].fusions


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight": torch.ones(8, 16)}, "takes a weight from pack"),
        ({"activations": "fp4"}, "'fp8', 'int8' or None"),
        ({"low_rank": (torch.ones(8, 2), torch.ones(2, 16))}, r"\[R, 16\] and \[8, R\]"),
        ({"low_rank": (torch.ones(2, 16), torch.ones(8, 2).half())}, "low_rank is torch.float16"),
        ({"input": torch.ones(3, 8), "activations": "fp8"}, "K=16"),
    ],
)
def test_a_bad_argument_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        fpx.linear(**{"input": torch.ones(3, 16), "weight": fpx.pack(torch.ones(8, 16))} | changes)
