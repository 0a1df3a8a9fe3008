"""What is fused where many tokens go to the vendor's GEMM. The CPU runs what an AMD GPU would."""

import pytest
import torch
from compile.fusion.layers import Layers, random_inputs
from support.aten_graphs import Launch, launches
from torch.nn.functional import gelu, scaled_dot_product_attention

from torch_fpx_backend._compile.fusion import eight_bits
from torch_fpx_backend._compile.kernel_choice import assuming
from torch_fpx_backend._native import core

MANY, FEW = 200, 16  # tokens in each of two batches
FP8 = torch.float8_e4m3fn
ROUNDED = Launch(2, "geglu", activations=FP8, rounding="float8_e4m3fn")


def attention(m, x, y, g):
    q, k, v = (f(x).view(2, -1, 2, 16).transpose(1, 2) for f in (m.a, m.no_bias, m.b))
    return scaled_dot_product_attention(q, k, v)


def residual(m, x, y, g):
    return y + g * m.a(x)


def mlp(m, x, y, g):
    first, second = m.wide(x).chunk(2, -1)
    return y + m.a(first * gelu(second))


def compiled(function, tokens, graphs, dtype=torch.bfloat16, dynamic=False, **options):
    """The launches, after a check of the result."""
    model, inputs = Layers(function, "cpu", dtype), random_inputs("cpu", dtype, 2, tokens)
    with assuming(core.Target("gfx1201")):
        out = torch.compile(model, backend="fpx", dynamic=dynamic, options=options)(*inputs)
    expected = model(*inputs).float()
    allowed = 2**-4 if options else 2 * torch.finfo(dtype).eps
    assert (out - expected).norm() <= allowed * expected.norm()
    return launches(graphs[-1])


@pytest.mark.parametrize(
    ("function", "tokens", "expected"),
    [
        (attention, MANY, [Launch(3, concatenates=True)]),
        (attention, FEW, [Launch(3)]),
        (residual, MANY, [Launch()]),
        (residual, FEW, [Launch(gate=True, residual=True)]),
        (mlp, MANY, [Launch(2, "geglu"), Launch()]),
        (lambda m, x, y, g: y + gelu(m.a(x)), MANY, [Launch(1, "gelu", residual=True)]),
    ],
)
def test_no_pass_is_added(function, tokens, expected, graphs):
    assert compiled(function, tokens, graphs) == expected


def test_a_symbolic_m_counts_as_it_was_traced(graphs):
    assert compiled(attention, MANY, graphs, dynamic=True) == [Launch(3, concatenates=True)]


@pytest.mark.parametrize(
    ("read", "concatenates"),
    [
        (lambda a: a.view(-1).cumsum(0)[:9], True),
        (lambda a: a.as_strided((9,), (40,)) + 0, False),
        (lambda a: a.transpose(0, 1), False),
    ],
    ids=["flattened", "as_strided", "returned"],
)
def test_readers_of_a_slice(read, concatenates, graphs):
    def function(m, x, y, g):
        return read(m.a(x)), m.b(x).sin()

    model, inputs = Layers(function, "cpu", torch.half), random_inputs("cpu", torch.half, 2, MANY)
    with assuming(core.Target("gfx1201")):
        outputs = torch.compile(model, backend="fpx")(*inputs)
    assert launches(graphs[-1]) == [Launch(2, concatenates=concatenates)]
    torch.testing.assert_close(outputs, model(*inputs), rtol=0, atol=0)


def test_an_activation_rounds_the_next_input(graphs, monkeypatch):
    monkeypatch.setattr(eight_bits, "FEWEST_OUTPUTS", 64)
    assert compiled(mlp, MANY, graphs, activations="fp8") == [ROUNDED, Launch(activations=FP8)]


def test_a_pass_that_applies_scales_takes_the_residual_too(graphs):
    last = Launch(residual=True, activations=FP8)
    assert compiled(mlp, MANY, graphs, torch.float16, True, activations="fp8") == [ROUNDED, last]


def test_an_activation_with_another_reader_is_not_rounded(graphs):
    def function(m, x, y, g):
        hidden = gelu(m.a(x))
        return m.b(hidden) * hidden

    assert not any(each.rounding for each in compiled(function, MANY, graphs, activations="fp8"))


def test_few_outputs_do_not_pay_for_a_pass_that_rounds(graphs, monkeypatch):
    monkeypatch.setattr(eight_bits, "FEWEST_OUTPUTS", 64)
    assert compiled(residual, MANY, graphs, activations="fp8") == [Launch()]
