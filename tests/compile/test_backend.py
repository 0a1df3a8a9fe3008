"""torch.compile(backend="fpx"), through its entry point."""

import logging

import pytest
import torch
from support.aten_graphs import ops, skip_codegen
from support.reference import MAIN_FORMATS, dequantized_twin, random_case
from support.twins import assert_matches_twin
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.nn.functional import linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_fpx_backend as fpx
from torch_fpx_backend import _torch_private

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def graphs():
    """The ops of each graph that Inductor is about to generate code for."""
    seen = []

    def record(graph):
        seen.append(ops(graph))

    # A cached graph would never reach the pass.
    with inductor_config.patch(post_grad_custom_post_pass=record, fx_graph_cache=False):
        yield seen


@pytest.fixture
def traced(monkeypatch):
    """The graphs, with no code generated for them."""
    return skip_codegen(monkeypatch)


def fpx_ops(graph):
    return [op for op in ops(graph) if op.startswith("fpx")]


def compiled(model, **options):
    return torch.compile(model, backend="fpx", **{"fullgraph": True, **options})


def make_layer(device, format="fp6_e3m2", dtype=torch.float32, bias=True):
    return random_case(format, 24, 40, dtype, device, bias).layer


def make_mlp(device):
    model = nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 40, False)).to(device)
    fpx.quantize_(model)
    return model


def through_forward(layer, x):
    return layer(x)


def through_weight(layer, x):
    return linear(x, layer.weight, layer.bias)


both_routes = pytest.mark.parametrize("route", [through_forward, through_weight])


@both_routes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_a_linear_and_its_bias_become_one_op(format, mode, route, device, graphs):
    case = random_case(format, 24, 40, torch.float16, device)
    with mode():
        x = torch.randn(2, 3, 40, dtype=torch.float16, device=device)
        case.check(x, compiled(route, options={"strict": True})(case.layer, x))
    assert graphs == [["fpx.linear_no_grad"]]


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_weight_as_a_graph_input_is_lowered(dynamic, device, graphs):
    layer, x = make_layer(device), torch.randn(3, 40, device=device)
    function = compiled(lambda x, w, b: linear(x, bias=b, weight=w), dynamic=dynamic)
    assert torch.equal(function(x, layer.weight, layer.bias), layer(x))
    assert graphs == [["fpx.linear_no_grad"]]


@torch.no_grad()
def test_reading_a_weights_properties_is_no_slower_path(device, traced):
    def function(layer, x):
        weight = layer.weight
        x = x.to(weight.device, weight.dtype).view(-1, weight.shape[1], weight.size(0))[..., 0]
        x = x.type_as(weight).to(weight)
        zeros = weight.new_zeros(24), torch.zeros_like(weight)
        return linear(x, weight.detach().to(x.dtype), layer.bias), zeros

    layer, x = make_layer(device, dtype=torch.float16), torch.randn(3, 40, 24, device=device)
    out, _ = compiled(function, options={"strict": True})(layer, x)
    assert torch.equal(out, layer(x[..., 0].half()))
    assert fpx_ops(traced[0]) == ["fpx.linear_no_grad"]


@both_routes
@torch.no_grad()
def test_one_graph_serves_every_m(route, device, graphs):
    layer, function = make_layer(device, dtype=torch.float16), compiled(route, dynamic=True)
    for tokens in (3, 2, 16, 17, 40, 300):
        x = torch.randn(tokens, 40, dtype=torch.float16, device=device)
        assert torch.equal(function(layer, x), layer(x))
    assert len(graphs) == 1


@both_routes
@torch.no_grad()
def test_an_unbacked_m_serves_zero_and_one_too(route, device, graphs):
    layer, x = make_layer(device), torch.randn(50, 40, device=device)
    function = compiled(lambda layer, x, keep: route(layer, x[keep]))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for tokens in (5, 0, 1, 50):
            keep = torch.arange(50, device=device) < tokens
            assert torch.equal(function(layer, x, keep), layer(x[:tokens]))
    assert len(graphs) == 1


@both_routes
@torch.no_grad()
def test_a_bare_symint_is_an_input_and_an_output(route, device, graphs):
    layer, x = make_layer(device), torch.randn(50, 40, device=device)
    function = compiled(lambda layer, x, m: (route(layer, x[:m]), m + 1), dynamic=True)
    for tokens in (5, 2, 33):
        out, following = function(layer, x, tokens)
        assert torch.equal(out, layer(x[:tokens]))
        assert following == tokens + 1
    assert len(graphs) == 1


@both_routes
@torch.no_grad()
def test_a_graph_is_reused_for_other_weights_but_not_other_formats(route, device, graphs):
    x, function = torch.randn(3, 40, device=device), compiled(route)
    for format, count in (("fp6_e3m2", 1), ("fp6_e3m2", 1), ("fp6_e2m3", 2)):
        layer = make_layer(device, format)
        assert torch.equal(function(layer, x), layer(x))
        layer.load_state_dict(make_layer(device, format).state_dict())
        assert torch.equal(function(layer, x), layer(x))
        assert len(graphs) == count


@both_routes
@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_one_function_serves_layers_of_other_shapes(dynamic, route, device):
    function = compiled(route, dynamic=dynamic, options={"strict": True})
    for rows, depth in ((24, 40), (50, 200), (7, 300)):
        case = random_case("fp6_e3m2", rows, depth, torch.float16, device)
        x = torch.randn(3, depth, dtype=torch.float16, device=device)
        case.check(x, function(case.layer, x))


@torch.no_grad()
def test_linears_on_both_sides_of_a_graph_break(device, graphs):
    def function(model, x):
        weight = model[2].weight
        hidden = model[0](x)
        torch._dynamo.graph_break()
        return linear(hidden, weight)

    model, x = make_mlp(device), torch.randn(3, 40, device=device)
    assert torch.equal(compiled(function, fullgraph=False)(model, x), model[2](model[0](x)))
    assert graphs == [["fpx.linear_no_grad"]] * 2


@both_routes
@pytest.mark.parametrize("inside", [False, True])
@torch.no_grad()
def test_autocast(inside, route, device, traced):
    autocast = torch.autocast(device.type, torch.bfloat16)
    layer, x = make_layer(device), torch.randn(3, 40, device=device)

    def with_autocast(function, layer, x):
        with torch.autocast(device.type, torch.bfloat16):
            return function(layer, x)

    if inside:
        out = compiled(with_autocast)(route, layer, x)
    else:
        out = with_autocast(compiled(route), layer, x)
    with autocast:
        assert_close(out, layer(x), rtol=0, atol=0)
    assert out.dtype == torch.bfloat16


@both_routes
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_of_the_input_and_the_bias(checkpointed, route, device, traced):
    def block(model, x):
        return route(model[2], route(model[0], x).relu())

    def function(model, x):
        return checkpoint(block, model, x, use_reentrant=False) if checkpointed else block(model, x)

    model = make_mlp(device)
    twin = dequantized_twin(model)
    for tokens in (3, 50):
        x = torch.randn(tokens, 40, device=device, requires_grad=True)
        out, expected = compiled(function, dynamic=True)(model, x), twin(x)
        grad = torch.randn_like(out)
        assert_close(out, expected)
        assert_close(
            torch.autograd.grad(out, (x, model[0].bias), grad),
            torch.autograd.grad(expected, (x, twin[0].bias), grad),
        )
    forward, backward = map(fpx_ops, traced)
    assert forward == ["fpx.linear"] * 2
    assert sorted(backward) == ["fpx.linear"] * checkpointed + ["fpx.linear_backward"] * 2


def test_gradients_in_generated_code(device):
    model = nn.Sequential(make_layer(device, bias=False))
    x = torch.randn(3, 40, device=device, requires_grad=True)
    grad = torch.randn(3, 24, device=device)
    outputs = (each(x) for each in (compiled(model), dequantized_twin(model)))
    assert_close(*(torch.autograd.grad(out, x, grad) for out in outputs))


@pytest.mark.parametrize("backend", ["fpx", "inductor"])
@torch.no_grad()
def test_frozen_parameters(backend):
    layer, x = make_layer("cpu").eval(), torch.randn(3, 40)
    with inductor_config.patch(freezing=True):
        assert torch.equal(torch.compile(layer, backend=backend)(x), layer(x))


@pytest.mark.slow
@torch.no_grad()
def test_a_package_compiled_ahead_of_time(tmp_path):
    layer, x = make_layer("cpu"), torch.randn(3, 40)
    program, path = torch.export.export(layer, (x,)), str(tmp_path / "layer.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    assert torch.equal(torch._inductor.aoti_load_package(path)(x), layer(x))


@pytest.mark.parametrize("tokens", [3, 200])
@torch.no_grad()
def test_reduce_overhead_replays_on_new_inputs(tokens, device):
    model = make_mlp(device).half()
    model[1] = nn.GELU()  # which is fused
    function = compiled(model, mode="reduce-overhead")
    counters.clear()
    for _ in range(4):
        x = torch.randn(tokens, 40, dtype=torch.float16, device=device)
        assert_matches_twin(function(x), model, x)
    if device.type == "cuda":
        from torch._inductor.cudagraph_trees import get_manager

        assert not counters["inductor"]["cudagraph_skips"]
        assert (
            get_manager(x.device.index, create_if_none_exists=False).path_state.name == "EXECUTION"
        )


@pytest.mark.parametrize(
    ("use", "op"),
    [
        (lambda x, w: x @ w.t().abs(), "t"),
        (lambda x, w: x @ w.T[:, 1:], "T"),
        (lambda x, w: x + w.sum(), "sum"),
    ],
)
@torch.no_grad()
def test_another_use_of_a_weight_is_logged_and_strict_refuses_it(use, op, device, caplog, traced):
    def function(layer, x):
        return use(x, layer.weight)

    layer = make_layer(device, dtype=torch.float32)
    x = torch.randn(3, 40, device=device)
    reason = f"{op} reads a quantized weight"
    with pytest.raises(BackendCompilerFailed, match=f"strict is set, and {reason}"):
        compiled(function, options={"strict": True})(layer, x)
    with caplog.at_level(logging.WARNING, "torch_fpx_backend.backend"):
        assert_close(compiled(function)(layer, x), use(x, layer.dequantize()))
    assert reason in caplog.text


@pytest.mark.filterwarnings("error:.*_stable_hash_for_caching")
@torch.no_grad()
def test_cached_graphs_tell_formats_of_one_width_apart():
    x = torch.randn(3, 40)
    for format in ("fp6_e3m2", "fp6_e2m3"):
        torch.compiler.reset()
        weight = make_layer("cpu", format).weight
        assert_close(compiled(lambda x, w: x @ w.T)(x, weight), linear(x, weight))


@torch.no_grad()
def test_a_compiled_write_to_a_weight_is_not_lost():
    layer = make_layer("cpu")
    before = layer.dequantize()
    compiled(lambda: layer.weight.mul_(2), fullgraph=False)()
    assert torch.equal(layer.dequantize(), 2 * before)
    with pytest.raises(RuntimeError, match="read-only"):
        compiled(lambda: layer.weight.add_(1), fullgraph=False)()


def test_a_wrong_k_names_its_cause():
    with pytest.raises((ValueError, RuntimeError), match="the weight has K=40, but the input"):
        compiled(make_layer("cpu"), fullgraph=False)(torch.ones(3, 41))


@torch.no_grad()
def test_without_triton_the_lowered_graph_runs_eagerly(device, monkeypatch, graphs, caplog):
    if device.type == "cpu":
        monkeypatch.setattr("torch_fpx_backend._compile.backend._uses_gpu", lambda _: True)
    monkeypatch.setattr(_torch_private, "has_triton", lambda: False)
    layer = make_layer(device, dtype=torch.float16)
    x = torch.randn(3, 40, dtype=torch.float16, device=device)
    assert torch.equal(compiled(through_weight)(layer, x), layer(x))
    assert graphs == []
    assert "runs without Inductor" in caplog.text
