"""A norm is computed by the kernel that rounds its result to 8 bits, or by a decoding linear."""

from contextlib import nullcontext

import pytest
import torch
from compile.fusion.layers import WIDTH, Layers, random_inputs
from support.aten_graphs import launches, ops
from support.eight_bits import skip_without_8_bits
from support.twins import assert_matches_twin, compiled, run_twin
from torch.nn.functional import layer_norm, rms_norm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.kernel_choice import assuming
from torch_fpx_backend._native import core


def norm(x, *affine):
    return layer_norm(x, (WIDTH,), *affine, eps=0.5)


def written_between(m, x, y, g):
    normalized = norm(x)
    x.mul_(y)
    return m.a(normalized)


# Each has the norm that the op is given, and whether it keeps the values.
FUSED = {
    "plain": (lambda m, x, y, g: m.a(norm(x)), "layer", False),
    "affine": (lambda m, x, y, g: m.a(norm(x, m.a.bias, m.b.bias)), "layer multiply add", False),
    "adaLN": (lambda m, x, y, g: m.a(norm(x) * (1 + g) + g.flip(2)), "layer modulate add", False),
    "torch's RMS": (lambda m, x, y, g: m.a(rms_norm(x, (WIDTH,), m.b.bias)), "rms multiply", False),
    "Llama's": (lambda m, x, y, g: m.a(m.llama(x)), "rms multiply", False),
    "Gemma's": (lambda m, x, y, g: m.a(m.gemma(x)), "rms modulate", False),
    "after a sum": (lambda m, x, y, g: m.a(norm(x + y)) + m.b(norm(x + y)), "layer", False),
    "a residual": (lambda m, x, y, g: m.a(u := norm(x) * g) + u, "layer multiply", True),
    "an adapter": (lambda m, x, y, g: m.a(u := norm(x)) + m.term(u), "layer", True),
}
KEPT = {
    "over two dimensions": lambda m, x, y, g: m.a(layer_norm(x, x.shape[1:])),
    "a shift for each token": lambda m, x, y, g: m.a(norm(x) + y),
    "a scale for each position": lambda m, x, y, g: m.a(norm(x) * y[0]),
    "an alpha": lambda m, x, y, g: m.a(torch.add(norm(x), g, alpha=3)),
    "another's variance": lambda m, x, y, g: m.a(x * ((3 * y).pow(2).mean(-1, True) + 1).rsqrt()),
    "fourth powers": lambda m, x, y, g: m.a(x * (x.pow(4).mean(-1, True) + 1).rsqrt()),
    "five steps": lambda m, x, y, g: m.a((norm(x, m.a.bias, m.b.bias) * g + g) * g),
    "an activation": lambda m, x, y, g: m.a(norm(x).relu()),
}


def with_norms(function, device):
    model = Layers(function, device, torch.float16, "fp6_e2m3")
    model.llama, model.gemma = (
        each(WIDTH).to(device).half() for each in (LlamaRMSNorm, GemmaRMSNorm)
    )
    for weight in (model.llama.weight, model.gemma.weight):
        weight.normal_()
    return model


def roundings(function, kind, device, graphs, dynamic=False):
    """The arguments of each, after a check of the result."""
    skip_without_8_bits(kind, device)
    model = with_norms(function, device)
    inputs = [each + 1 for each in random_inputs(device, torch.float16, 2, 300)]
    expected = run_twin(model, torch.float32, *map(torch.clone, inputs))
    for each in inputs[:2] if dynamic else ():
        torch._dynamo.mark_dynamic(each, 1)
    out = compiled(model, activations=kind)(*inputs)
    assert (out - expected).norm() <= (1 / 24 if kind == "fp8" else 1 / 64) * expected.norm()
    found = graphs[0].find_nodes(op="call_function", target=torch.ops.fpx.round_tokens.default)
    return [(node.args[2], node.args[5]) for node in found]


@pytest.mark.parametrize("name", FUSED)
def test_a_norm_is_fused(name, device, graphs):
    function, *expected = FUSED[name]
    kind = "int8" if len(name) % 2 else "fp8"
    assert {*roundings(function, kind, device, graphs)} == {(*expected,)}
    assert "aten.rsqrt" not in ops(graphs[0])


def test_a_norm_is_fused_for_a_symbolic_m(device, graphs):
    function, *expected = FUSED["adaLN"]
    assert roundings(function, "fp8", device, graphs, dynamic=True) == [(*expected,)]


@pytest.mark.parametrize("name", KEPT)
def test_a_look_alike_is_not(name, device, graphs):
    assert roundings(KEPT[name], "int8", device, graphs) == [("", False)]


def test_a_norm_reads_its_source_before_it_is_written(device, graphs):
    roundings(written_between, "int8", device, graphs)


def test_inductor_has_no_kernel_left_and_explain_says_so(device):
    skip_without_8_bits("fp8", device)
    model = Layers(FUSED["affine"][0], device, torch.float16)
    function, inputs = compiled(model, activations="fp8"), random_inputs(device, torch.half, 2, 40)
    _, (code,) = torch._inductor.utils.run_and_get_code(function, *inputs)
    assert "= empty_strided" not in code
    assert fpx.explain(function, *inputs).linears[0].fusions == ("bias", "fp8 activations", "norm")


def norms_of_linears(function, device, graphs, *leading):
    """After a check of the result. The CPU runs what an AMD GPU would."""
    model = with_norms(function, device)
    inputs = [each + 1 for each in random_inputs(device, torch.float16, *leading)]
    with assuming(core.Target("gfx1100")) if device.type == "cpu" else nullcontext():
        out = compiled(model)(*map(torch.clone, inputs))
    assert_matches_twin(out, model, *inputs)
    return {each.norm for each in launches(graphs[0])}


@pytest.mark.parametrize("name", FUSED)
def test_a_decoding_linear_takes_a_norm_that_nothing_else_reads(name, device, graphs):
    function, words, is_read = FUSED[name]
    assert norms_of_linears(function, device, graphs, 1, 1) == {"" if is_read else words}
    assert ("aten.rsqrt" in ops(graphs[0])) == is_read


@pytest.mark.parametrize(
    ("function", "leading"),
    [
        (FUSED["plain"][0], (1, 2)),
        (lambda m, x, y, g: m.a(norm(x, m.a.bias, m.b.bias) * g), (1, 1)),
    ],
)
def test_it_leaves_one_of_more_tokens_or_steps(function, leading, device, graphs):
    assert norms_of_linears(function, device, graphs, *leading) == {""}


def test_it_reads_the_source_before_it_is_written(device, graphs):
    norms_of_linears(written_between, device, graphs, 1, 1)
