"""options={"activations": ...}"""

import pytest
import torch
from compile.fusion.layers import Layers, random_inputs
from support.aten_graphs import Launch, launches, ops
from support.eight_bits import skip_without_8_bits
from support.reference import random_case
from support.twins import compiled, run_twin
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.functional import gelu, linear, silu

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.fusion import eight_bits
from torch_fpx_backend._compile.fusion.eight_bits import activation_dtype

FORMAT = "fp6_e2m3"  # exact in fp8
both_kinds = pytest.mark.parametrize("kind", ["fp8", "int8"])


def byte_dtype(kind, device):
    skip_without_8_bits(kind, device)
    return activation_dtype(kind, device)


def rows_and_their_rounding(tokens, depth, byte, device):
    """Float16 rows of several sizes, each value a little off one that fp8 holds exactly."""
    largest = torch.finfo(byte).max
    codes = (torch.randn(tokens, depth) * largest / 3).clamp(-largest, largest).to(byte).double()
    moved = codes * (1 + torch.empty_like(codes).uniform_(-0.003, 0.003))
    moved = moved.clamp(-largest, largest)
    peaks = (torch.arange(tokens), torch.randint(depth, (tokens,)))
    codes[peaks] = moved[peaks] = largest * (1 - 2 * torch.randint(2, (tokens,)).double())
    scales = 2.0 ** torch.randint(-6, 1, (tokens, 1))
    scales[1] = 0
    return ((values * scales).to(device, torch.float16) for values in (moved, codes))


def check_rounding(device, **options):
    case = random_case(FORMAT, 40, 80, torch.float16, device)
    function = compiled(case.layer, activations="fp8", **options)
    x, rounded = rows_and_their_rounding(70, 80, byte_dtype("fp8", device), device)
    case.check(rounded, function(x))
    with pytest.raises(AssertionError, match="are wrong"):
        case.check(x, function(x))

    x[2, 3], x[4, 5] = torch.nan, torch.inf
    assert (~function(x).isfinite()).all(-1).nonzero().flatten().tolist() == [2, 4]


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_each_row_is_rounded_to_its_nearest_codes(is_deterministic, device, graphs):
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    check_rounding(device)
    assert launches(graphs[0]) == [Launch(activations=byte_dtype("fp8", device))]


def test_the_same_in_generated_code(device):
    torch.use_deterministic_algorithms(False)
    check_rounding(device, dynamic=True)


@both_kinds
def test_an_input_is_quantized_once_and_one_graph_serves_every_size(kind, device, graphs):
    def function(m, x, y, g):
        return y + g * m.b(silu(m.a(x)) * m.no_bias(x)), m.wide(x), gelu(m.narrow(x))

    model, byte = Layers(function, device, torch.float16, FORMAT), byte_dtype(kind, device)
    function = compiled(model, dynamic=True, activations=kind)
    for sizes in ((2, 40), (3, 2), (4, 100)):
        inputs = random_inputs(device, torch.float16, *sizes)
        exact = run_twin(model, torch.float32, *inputs)
        for out, expected in zip(function(*inputs), exact, strict=True):
            # A value moves by at most 1/16 of itself in E4M3, or 1/254 of its row's peak in int8.
            assert (out - expected).norm() <= (
                1 / 16 if kind == "fp8" else 1 / 64
            ) * expected.norm()
    (graph,) = graphs
    expected = [Launch(2, "swiglu"), Launch(gate=True, residual=True), Launch(), Launch(1, "gelu")]
    assert sorted(launches(graph)) == sorted(each._replace(activations=byte) for each in expected)
    assert ops(graph).count("fpx.round_tokens") == 2


def test_layers_that_are_left_say_why(graphs, caplog):
    class Three(nn.ModuleDict):
        def forward(self, x):
            return self["many"](x), self["few"](x[:63]), self["odd"](x[:, :24])

    sizes = {"many": 32, "few": 32, "odd": 24}
    model, x = Three({name: nn.Linear(k, 8) for name, k in sizes.items()}), torch.randn(64, 32)
    fpx.quantize_(model)
    function = compiled(model, activations="fp8", strict=False)
    assert [(row.fusions, row.reason) for row in fpx.explain(function, x).linears] == [
        (("bias", "fp8 activations"), None),
        (("bias",), "no 8-bit activations: under 64 tokens gain nothing from 8 bits"),
        (("bias",), "no 8-bit activations: K=24 is no multiple of 16"),
    ]
    assert [*map(torch.equal, function(x), model(x))] == [False, True, True]
    assert "K=24 is no multiple of 16" in caplog.text
    with pytest.raises(BackendCompilerFailed, match=r"strict is set, and .*K=24"):
        compiled(model, activations="fp8")(x)


def test_a_weight_with_a_symbolic_n_says_why(graphs):
    layer, x = fpx.FpxLinear(32, 48), torch.randn(64, 32)

    def product(x, weight):
        return linear(x, weight)

    function = compiled(product, dynamic=True, activations="fp8", strict=False)
    (row,) = fpx.explain(function, x, layer.weight).linears
    assert row.reason.startswith("no 8-bit activations: N is symbolic")
    with pytest.raises(BackendCompilerFailed, match=r"strict is set, and .*N is symbolic"):
        compiled(product, dynamic=True, activations="fp8")(x, layer.weight)
    compiled(lambda x, layer: product(x, layer.weight), dynamic=True, activations="fp8")(x, layer)
    assert launches(graphs[-1]) == [Launch(activations=torch.float8_e4m3fn)]


@torch.enable_grad()
def test_gradients_are_refused():
    with pytest.raises(BackendCompilerFailed, match="refused: a linear needs a gradient"):
        compiled(fpx.FpxLinear(32, 8), activations="fp8")(torch.ones(64, 32))


def test_a_weight_in_another_layout_is_refused():
    function = compiled(lambda x, weight: linear(x, weight.to(x.dtype)), activations="fp8")
    with pytest.raises(BackendCompilerFailed, match=r"refused: .*convert_ repacks it"):
        function(torch.ones(64, 32), torch.ones(8, 32).to(torch.float8_e4m3fn))


def test_it_is_refused_where_the_pass_would_not_run():
    function = compiled(fpx.FpxLinear(32, 8), activations="fp8", use_post_grad_passes=False)
    with pytest.raises(BackendCompilerFailed, match="refused: it needs Inductor's post-grad"):
        function(torch.ones(64, 32))


def test_a_narrow_linear_keeps_16_bits_where_that_is_faster(gpu, monkeypatch):
    monkeypatch.setattr(eight_bits, "FEWEST_OUTPUTS", 128)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)).to(gpu).half()
    fpx.quantize_(model, "fp6_e2m3")
    model = torch.compile(model, backend="fpx", options={"activations": "int8"})
    explanation = str(fpx.explain(model, torch.randn(512, 64, device=gpu).half()))
    assert explanation.count("int8 activations") == explanation.count("under 128 outputs") == 1
