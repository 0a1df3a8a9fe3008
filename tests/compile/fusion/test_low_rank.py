"""Low-rank terms are fused whoever wrote them, and the other fusions survive them."""

import copy
import inspect

import pytest
import torch
from compile.fusion.layers import WIDTH, Layers, random_inputs
from diffusers.models.attention import BasicTransformerBlock
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from support.aten_graphs import Launch, launches, ops
from support.reference import dequantized_twin
from support.twins import assert_as_close, assert_matches_twin, compiled
from torch._inductor import fx_utils
from torch._inductor.virtualized import V
from torch.nn.functional import gelu, silu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fpx_backend as fpx
from torch_fpx_backend import _torch_private
from torch_fpx_backend._compile import backend
from torch_fpx_backend._compile.fusion import emit_low_rank


class Recording(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(op)
        return op(*args, **(kwargs or {}))


def halves(m, x, y, g):
    first, second = (m.wide(x) + m.term(x, 20, 2 * WIDTH)).chunk(2, -1)
    return first * gelu(second)


def in_float32(m, x, y, g):
    term = (x.float() @ m.down.float().T) @ m.up[:WIDTH].float().T
    return gelu((m.a(x) + term * 0.5).to(x.dtype))


def by_addmm(**scales):
    def function(m, x, y, g):
        x = x.flatten(0, 1)
        return gelu(m.a(x).addmm_(x @ m.down.T, m.up[:WIDTH].T, **scales))

    return function


FUSED = {
    "addmm": (by_addmm(alpha=0.3), Launch(1, "gelu", ranks=(32,))),
    "an alpha": (lambda m, x, y, g: m.a(x).add_(m.term(x), alpha=0.3), Launch(ranks=(16,))),
    "plain": (lambda m, x, y, g: m.term(x) + m.a(x), Launch(ranks=(16,))),
    "rank 4": (lambda m, x, y, g: silu(m.a(x) + 2 * m.term(x, 4)), Launch(1, "silu", ranks=(16,))),
    "stacked": (
        lambda m, x, y, g: m.a(x) + m.term(x, 5) / 2 + (m.term(x, 20) + m.term(x, 8)) * y[0, 0, 0],
        Launch(ranks=(48,)),
    ),
    "a scale with dimensions": (
        lambda m, x, y, g: m.a(x) + m.term(x) * g[:1, :, :1],
        Launch(ranks=(16,)),
    ),
    "gate and residual": (
        lambda m, x, y, g: y + g * (m.a(x) + m.term(x)),
        Launch(gate=True, residual=True, ranks=(16,)),
    ),
    "some of a shared input": (
        lambda m, x, y, g: (m.a(x) + m.term(x), m.b(x), m.narrow(x) + m.term(x, 20, 24)),
        Launch(3, ranks=(16, 32)),
    ),
    "a unit of two linears": (
        lambda m, x, y, g: silu(m.a(x)) * (m.b(x) + m.term(x)),
        Launch(2, "swiglu", ranks=(16,)),
    ),
    "a unit of halves": (halves, Launch(2, "geglu", ranks=(32, 32))),
    "float32 adapters": (in_float32, Launch(1, "gelu", ranks=(32,))),
}
KEPT = {
    "a beta": by_addmm(beta=0.3),
    "a scaled linear": lambda m, x, y, g: torch.add(m.term(x), m.a(x), alpha=0.3),
    "another input": lambda m, x, y, g: gelu(m.a(x) + m.term(y)),
    "a scale for each row": lambda m, x, y, g: gelu(m.a(x) + m.term(x) * g),
    "a difference": lambda m, x, y, g: gelu(m.a(x) - m.term(x)),
    "a second reader": lambda m, x, y, g: (gelu(m.a(x) + (term := m.term(x))), term),
    "a scale from a result": lambda m, x, y, g: gelu(m.a(x) + m.term(x) * m.b(y).mean()),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("has_16_bits", [False, True])
def test_a_term_is_fused(name, has_16_bits, device, dtype, graphs):
    function, expected = FUSED[name]
    dtype = torch.bfloat16 if has_16_bits else dtype
    model, inputs = Layers(function, device, dtype), random_inputs(device, dtype, 2, 5)
    assert_matches_twin(compiled(model, dynamic=has_16_bits)(*inputs), model, *inputs)
    assert launches(graphs[0]) == [expected]
    products = [op for op in ops(graphs[0]) if op.endswith("mm")]
    assert len(products) == 1, "x is read once for all adapters"


@pytest.mark.parametrize("name", KEPT)
def test_a_look_alike_is_not(name, device, dtype, graphs):
    model, inputs = Layers(KEPT[name], device, dtype), random_inputs(device, dtype, 2, 5)
    assert_matches_twin(compiled(model)(*inputs), model, *inputs)
    assert not any(launch.ranks for launch in launches(graphs[0]))


def test_a_sum_in_float32_is_fused_only_if_it_is_narrowed(graphs):
    def in_wide(m, x, y, g):
        return gelu(m.a(x) + (x.float() @ m.down.float().T) @ m.up[:WIDTH].float().T)

    inputs = random_inputs("cpu", torch.bfloat16, 2, 5)
    for dtype, expected in (
        (torch.float32, Launch()),
        (torch.bfloat16, Launch(1, "gelu", ranks=(32,))),
    ):
        model = Layers(lambda *given, to=dtype: in_wide(*given).to(to), "cpu", torch.bfloat16)
        assert_close(compiled(model)(*inputs), model(*inputs), rtol=2**-6, atol=2**-5)
        assert launches(graphs[-1]) == [expected]


@pytest.mark.parametrize("size", [1e5, 1e-6])
def test_float32_adapters_may_leave_the_range_of_float16(size, device, graphs):
    def function(m, x, y, g):
        wide = x.to(m.down.dtype)
        sums = (m.a(x) + m.term(wide, 5) + m.term(wide), m.b(x) + m.term(wide, 20) * 0.5)
        return [each.to(x.dtype) for each in sums]

    model = Layers(function, device, torch.float16)
    model.down.data, model.up.data = model.down.float() * size, model.up.float() / size
    model.down[3] = 0  # as hot-swapping pads a rank
    inputs = random_inputs(device, torch.float16, 2, 5)
    exact = dequantized_twin(copy.deepcopy(model).float()).double()(*(t.double() for t in inputs))
    for arguments in zip(compiled(model)(*inputs), model(*inputs), exact, strict=True):
        assert_as_close(*arguments)
    assert launches(graphs[0]) == [Launch(2, ranks=(32, 32))]


def adapted_block(device, dtype):
    """With PEFT's adapters on all but the keys, and the same block with none."""
    block = BasicTransformerBlock(WIDTH, 2, 16, cross_attention_dim=WIDTH).to(device, dtype).eval()
    fpx.quantize_(block, "fp6_e2m3")
    plain = copy.deepcopy(block)
    targets = ["to_q", "to_v", "to_out.0", "net.0.proj", "net.2"]
    config = LoraConfig(r=8, lora_alpha=12, target_modules=targets, init_lora_weights=False)
    x, text, _ = random_inputs(device, dtype, 2, 5)
    return inject_adapter_in_model(config, block), plain, (x, None, text)


def test_a_lora_keeps_every_fusion_of_a_block(device, dtype, graphs):
    block, plain, inputs = adapted_block(device, dtype)
    compiled(plain)(*inputs)
    assert_matches_twin(compiled(block)(*inputs), block, *inputs)
    without, with_lora = map(launches, graphs)
    assert [launch._replace(ranks=()) for launch in with_lora] == without
    assert all(launch.ranks for launch in with_lora)
    explanation = str(fpx.explain(block, *inputs))
    assert all(name in explanation for name in ("low rank", "geglu", "residual", "shared input"))


@pytest.mark.parametrize(("room", "kernels"), [(2**25, 1), (7000, 2)])
def test_adapters_are_scaled_together(room, kernels, graphs, monkeypatch):
    monkeypatch.setattr(emit_low_rank, "_BATCH_BYTES", room)
    block, _, inputs = adapted_block("cpu", torch.bfloat16)
    assert_matches_twin(compiled(block)(*inputs), block, *inputs)
    assert ops(graphs[0]).count("aten._foreach_mul.Scalar") == kernels


@pytest.mark.parametrize(
    ("dtype", "scales", "is_free"),
    [
        (torch.float16, (-0.7, -0.7), True),
        (torch.float16, (0.7, 0.5), False),
        (torch.float16, (8.0, 8.0), False),
        (torch.bfloat16, (8.0, 8.0), True),
    ],
)
def test_a_shared_scale_takes_no_kernel(dtype, scales, is_free, device, graphs):
    def function(m, x, y, g):
        return m.a(x) + scales[0] * m.term(x), m.b(x) + scales[1] * m.term(x, 32)

    model, inputs = Layers(function, device, dtype), random_inputs(device, dtype, 2, 5)
    assert_matches_twin(compiled(model)(*inputs), model, *inputs)
    assert launches(graphs[0]) == [Launch(2, ranks=(16, 32))]
    assert any("mul" in op for op in ops(graphs[0])) != is_free


def test_a_large_scale_does_not_overflow_the_lows(device, graphs):
    model = Layers(lambda m, x, y, g: m.a(x) + 1000 * m.term(x), device, torch.float16)
    model.down.mul_(1000)
    model.up.mul_(1e-2)
    inputs = random_inputs(device, torch.float16, 2, 5)
    assert (inputs[0] @ model.down.T * 1000).isinf().any()
    assert_matches_twin(compiled(model)(*inputs), model, *inputs)


def test_inductor_does_not_scale_all_adapters_again_for_each(graphs, monkeypatch):
    runs, rewrite = [], backend.rewrite

    def rewrite_and_update(graph, options):
        is_of_module = "gm" in inspect.signature(fx_utils.FakeTensorUpdater).parameters
        updater = fx_utils.FakeTensorUpdater(graph.owning_module if is_of_module else graph)
        rewrite(graph, options)
        with Recording(runs), V.set_fake_mode(_torch_private.fake_mode_of(graph)):
            updater.incremental_update()

    monkeypatch.setattr(backend, "rewrite", rewrite_and_update)
    block, _, inputs = adapted_block("cpu", torch.bfloat16)
    compiled(block)(*inputs)
    assert runs.count(_torch_private.multiply_each) == 1


def test_an_adapter_is_read_after_it_is_written(graphs):
    def function(m, x, y, g):
        first = m.a(x) + 2 * m.term(x)
        m.up.mul_(-1)
        return first, m.b(y) + 2 * m.term(y)

    model, inputs = (
        Layers(function, "cpu", torch.float32),
        random_inputs("cpu", torch.float32, 2, 5),
    )
    expected = copy.deepcopy(model)(*inputs)
    assert_close(compiled(model)(*inputs), expected)


def test_explain_says_which_adapters_are_fused():
    block, _, inputs = adapted_block("cpu", torch.float32)
    block.ff.net[2].lora_B["default"].bias = torch.nn.Parameter(torch.ones(WIDTH))
    explanation = fpx.explain(block, *inputs)
    left = {each.name for each in explanation.linears if not (each.lowered or each.is_adapter)}
    assert left == {"ff.net.2.lora_A.default", "ff.net.2.lora_B.default"}
    adapted = {each.name for each in explanation.linears if "low rank" in each.fusions}
    assert "attn1.to_q.base_layer" in adapted
    assert "attn1.to_k" not in adapted
    heading = "10 of 12 linears are lowered to fpx kernels, and 14 more are their adapters"
    assert str(explanation).splitlines()[0] == heading


def test_swapped_weights_and_scales_need_no_new_graph(device, dtype):
    block, _, inputs = adapted_block(device, dtype)
    layers = [module for module in block.modules() if isinstance(module, LoraLayer)]
    for layer in layers:  # as PEFT's hot-swapping prepares them
        layer.scaling["default"] = torch.tensor(1.5, device=device)
    function = compiled(block)
    function(*inputs)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layer in layers:
            layer.lora_B["default"].weight.normal_(std=0.1)
            layer.scaling["default"].fill_(0.25)
        assert_matches_twin(function(*inputs), block, *inputs)


def test_adapters_still_get_their_gradients(graphs):
    block, _, inputs = adapted_block("cpu", torch.float32)
    trained = [each for each in block.parameters() if each.requires_grad]
    with torch.enable_grad():
        ours, eager = (
            torch.autograd.grad(run(*inputs).square().mean(), trained)
            for run in (compiled(block), block)
        )
    assert_close(ours, eager)


@pytest.fixture
def given(monkeypatch):
    """The options of each call of Inductor."""
    given = []
    monkeypatch.setattr(
        _torch_private,
        "compile_with_inductor",
        lambda graph, _, patches: given.append(patches) or graph,
    )
    return given


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_adapters_do_not_cost_convolutions_their_layout(layout, given):
    def function(m, x, y, g):
        return m.conv((m.a(x) + (x @ m.first.T) @ m.second.T).unsqueeze(0))

    model = Layers(function, "cpu", torch.float32)
    model.first, model.second = torch.ones(4, WIDTH), torch.ones(WIDTH, 4)
    model.conv = torch.nn.Conv2d(2, 4, 3).to(memory_format=layout)
    compiled(model)(*random_inputs("cpu", torch.float32, 2, 5))
    assert given[0].get("force_layout_optimization", False) == (layout == torch.channels_last)


@pytest.mark.parametrize(
    ("function", "pads"),
    [
        (lambda m, x, y, g: m.a(x) + (x @ m.first.T) @ m.second.T, False),
        (lambda m, x, y, g: m.a(x) @ m.second, True),
    ],
)
def test_inductor_may_not_pad_the_products_of_an_adapter(function, pads, given):
    model = Layers(function, "cpu", torch.float32)
    model.first, model.second = (
        torch.nn.Parameter(torch.ones(each)) for each in ((5, WIDTH), (WIDTH, 5))
    )
    compiled(model)(*random_inputs("cpu", torch.float32, 2, 3))
    assert given[0].get("shape_padding", True) == pads
