"""8-bit activations for the formats that must first be requantized."""

import pytest
import torch
from compile.fusion.layers import Layers, random_inputs
from support.aten_graphs import Launch, launches, ops
from support.eight_bits import skip_without_8_bits
from support.reference import random_case, rotated
from support.twins import compiled, run_twin
from torch.nn.functional import silu

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.fusion import eight_bits, requantize
from torch_fpx_backend._compile.kernel_choice import assuming
from torch_fpx_backend._native import core


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("fp8", "nvfp4"),
        ("fp8", "int4_g32_f32_offset"),
        ("int8", "int4_g128_zp"),
        ("int8", "fp7_e5m1"),
    ],
)
def test_every_fusion_is_kept(kind, format, device, graphs):
    def function(m, x, y, g):
        return (y + g * m.b(silu(m.a(x)) * m.no_bias(x)),)

    skip_without_8_bits(kind, device)
    model = Layers(function, device, torch.float16, format)
    inputs = random_inputs(device, torch.float16, 2, 40)
    (out,) = compiled(model, activations=kind)(*inputs)
    (expected,) = run_twin(model, torch.float32, *inputs)
    # A value moves by at most 1/16 of itself in E4M3, or 1/254 of its row's peak in int8.
    assert (out - expected).norm() <= (1 / 16 if kind == "fp8" else 1 / 64) * expected.norm()
    byte = eight_bits.activation_dtype(kind, device)
    fused = [Launch(2, "swiglu"), Launch(gate=True, residual=True)]
    assert launches(graphs[0]) == [each._replace(activations=byte) for each in fused]
    assert ops(graphs[0]).count("fpx.requantize") == 2


def test_int8_rounds_both_operands_after_rotating_them(device):
    skip_without_8_bits("int8", device)
    case = random_case("int8", 40, 256, torch.float16, device, bias=False)
    x = torch.randn(64, 256, device=device).half()
    x[:, 7] = 100
    out = compiled(case.layer, activations="int8")(x)

    def rounded(values):
        steps = values.abs().amax(1, True) / 127
        return (values / steps).round() * steps

    expected = rounded(rotated(x)) @ rounded(16 * rotated(case.weight)).T
    assert (out - expected).norm() < 2**-10 * expected.norm() < (out - case.expected(x)).norm()


@pytest.mark.parametrize(
    ("format", "tokens", "fusions", "reason"),
    [
        ("fp6_e2m3", 64, ("fp8 activations",), None),
        ("nvfp4", 511, (), "under 512 tokens gain less than requantizing costs"),
        ("nvfp4", 512, ("fp8 activations", "requantized weight"), None),
        # It has no fused kernel of its own.
        ("fp6_e5m0", 1, ("fp8 activations", "requantized weight"), None),
    ],
)
def test_explain_says_when_it_pays(format, tokens, fusions, reason, monkeypatch):
    fewest = requantize.FEWEST_TOKENS_TO_REQUANTIZE
    monkeypatch.setattr(eight_bits, "FEWEST_TOKENS_TO_REQUANTIZE", fewest)
    layer = fpx.FpxLinear(32, 16, False, dtype=torch.float16, format=format)
    with assuming(core.Target("gfx1201")):
        explanation = fpx.explain(compiled(layer, activations="fp8"), torch.ones(tokens, 32).half())
    (row,) = explanation.linears
    assert (row.fusions, row.reason) == (fusions, reason and f"no 8-bit activations: {reason}")


def test_a_token_too_long_to_rotate_says_so():
    size_k = core.MAX_ROUNDED_N + 16
    function = compiled(fpx.FpxLinear(size_k, 8), activations="int8", strict=False)
    (row,) = fpx.explain(function, torch.ones(64, size_k)).linears
    assert row.reason == f"no 8-bit activations: K={size_k} is over {core.MAX_ROUNDED_N}"
