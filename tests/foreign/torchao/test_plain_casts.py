"""A plain fp8 or int8 tensor, which the model's own code casts and scales."""

import logging

import pytest
import torch
from foreign.torchao.checks import LINEAR, assert_product, compiled, spread, work
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._higher_order_ops import scan
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import batch_norm, embedding, linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_fpx_backend as fpx

aten = torch.ops.aten
N, K = 32, 256
FP8 = torch.float8_e4m3fn
BYTE_DTYPES = [FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.int8]


class Layer(nn.Module):
    def __init__(self, function, grid, device, stored=FP8, dtype=torch.bfloat16):
        super().__init__()
        self.function = function
        codes = (torch.randn(N, K) * 40).clamp(-128, 127).to(stored)
        self.w = nn.Parameter(codes, requires_grad=False)
        self.register_buffer("kn", codes.T.contiguous())
        self.register_buffer("s", ((torch.rand(grid or (1, 1)) + 0.5) / 64).to(dtype))
        self.register_buffer("z", torch.randint(-9, 9, grid or (1, 1), dtype=torch.int8))
        self.b = nn.Parameter(torch.randn(N, dtype=dtype))
        self.to(device)

    def forward(self, x):
        return self.function(self, x, x.dtype)

    def values(self):
        return self.w.double() * spread(self.s, (N, K))


def inputs(device, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, K, dtype=dtype, device=device)


def in_groups(codes, scales):
    return (codes.view(N, 2, 128) * scales[..., None]).view(N, K)


def in_blocks(codes, scales):
    return (codes.view(2, 16, 2, 128) * scales[:, None, :, None]).reshape(N, K)


def repeated(scales):
    return scales.repeat_interleave(16, 0).repeat_interleave(128, dim=1)[:N, :K]


def case(name, grid, function):
    return pytest.param(function, grid, id=name)


# Each is x @ (w * s).T, plus b if its name says so.
FORMS = [
    case("row", (N, 1), lambda m, x, t: linear(x, m.w.to(t) * m.s)),
    case("tensor+b", (1, 1), lambda m, x, t: linear(x, m.s[0, 0] * m.w.type_as(x), bias=m.b)),
    case("then T", (N, 1), lambda m, x, t: x @ (m.w.to(x) * m.s).T),
    case("T first", (N, 1), lambda m, x, t: torch.mm(x, m.w.t().to(dtype=t) * m.s.view(-1))),
    case("T between", (N, 1), lambda m, x, t: x.matmul(m.w.to(t).transpose(1, 0).mul(m.s.T))),
    case("float32+b", (N, 1), lambda m, x, t: torch.addmm(m.b, x, (m.w.float() * m.s).to(t).mT)),
    case("stored KN+b", (N, 1), lambda m, x, t: m.b.addmm(x, m.kn.to(t).mul_(m.s.T), beta=1)),
    case("column", (1, K), lambda m, x, t: torch.matmul(x, (m.w.to(t) * m.s[0]).permute(1, 0))),
    case("ATen", (N, 1), lambda m, x, t: aten.mm.default(x, aten.t(aten.mul(m.w.to(t), m.s)))),
    case("groups", (N, 2), lambda m, x, t: linear(x, in_groups(m.w.to(t), m.s))),
    case(
        "flat groups",
        (N, 8),
        lambda m, x, t: linear(x, (m.w.view(-1, 32).to(t) * m.s.view(-1, 1)).view_as(m.w)),
    ),
    case(
        "KN groups",
        (N, 4),
        lambda m, x, t: x @ (m.kn.to(t).view(4, 64, N) * m.s.T[:, None]).flatten(0, 1),
    ),
    case("blocks", (2, 2), lambda m, x, t: linear(x, in_blocks(m.w.to(t), m.s))),
    case("repeated", (2, 2), lambda m, x, t: linear(x, m.w.to(t) * repeated(m.s))),
]


@pytest.mark.parametrize(("function", "grid"), FORMS)
@torch.no_grad()
def test_each_form_becomes_one_op_for_every_m(function, grid, device, graphs, request):
    run = compiled(Layer.forward, dynamic=True)
    for tokens in (3, 70):  # with another weight each time
        layer, x = Layer(function, grid, device), inputs(device, tokens)
        bias = layer.b if "+b" in request.node.name else None
        assert_product(run(layer, x), x, layer.values(), bias)
    assert [*map(work, graphs)] == [[LINEAR]]


@pytest.mark.parametrize("stored", BYTE_DTYPES, ids=str)
@torch.no_grad()
def test_a_bare_cast_of_each_dtype(stored, device, graphs):
    layer = Layer(lambda m, x, t: linear(x, m.w.half()), None, device, stored)
    x = inputs(device, 2, 3, dtype=torch.float16)
    assert_product(compiled(layer, options={"strict": True})(x), x, layer.w.double())
    assert work(graphs[0]) == [LINEAR]


@pytest.mark.parametrize(
    "dequantize",
    [
        lambda m, t: m.w * m.s,
        lambda m, t: (m.w.to(t) - m.z) * m.s,
        lambda m, t: m.w.to(t) / m.s,
        lambda m, t: 0.3 * m.w.to(t),
        lambda m, t: m.w.to(t) * m.s.T[:, :1] * m.s,
        lambda m, t: m.w.view(2, 16, K)[1].to(t) * m.s[16:],
    ],
    ids=["promoted", "zero points", "divided", "number", "two scales", "one of a stack"],
)
@torch.no_grad()
def test_other_arithmetic(dequantize, device, graphs):
    layer = Layer(lambda m, x, t: linear(x, dequantize(m, t)), (N, 1), device, torch.int8)
    x = inputs(device, 3)
    out = compiled(layer, dynamic=True)(x)
    assert_product(out, x, dequantize(layer.double(), torch.float64))
    assert work(graphs[0])[-1] == LINEAR
    assert not {"aten.mm", "aten.sub", "aten.div"} & {*graphs[0]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("grid", [(N, 1), (N, 2), (1, 1)], ids=str)
@torch.no_grad()
def test_a_subnormal_divisor(grid, dtype, device, graphs):
    """Its reciprocal overflows, though no quotient does."""

    def function(m, x, t):
        weight = m.w.float().view(N, grid[1], -1) / m.s[..., None]
        return linear(x, weight.view(N, K).to(t), m.b)

    layer, x = Layer(function, grid, device, dtype=dtype), inputs(device, 3, dtype=dtype)
    layer.s = torch.rand(grid, device=device) + 0.5
    run = compiled(layer)
    assert_product(run(x), x, layer.w.double() / spread(layer.s, (N, K)), layer.b)

    layer.s[:2, 0] = torch.tensor([-(2.0**-130), 2.0**-149])[: grid[0]]
    divisors = spread(layer.s, (N, K))
    codes = layer.w.double().masked_fill(divisors.abs() < 2.0**-126, 0)
    if dtype != torch.float16:
        codes[0, 5] = 2.0**-9
    layer.w.copy_(codes)
    assert layer(x).isfinite().all()
    assert_product(run(x), x, codes / divisors, layer.b)
    assert [work(graph)[-1] for graph in graphs] == [LINEAR]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "scale",
    [
        lambda w, tiny: w * tiny[:, :1] / tiny,
        lambda w, tiny: w / tiny * tiny[0, 1],
        lambda w, tiny: w / 2.0**110 / tiny,
        lambda w, tiny: w * tiny / 2.0**-110,
    ],
    ids=["by row", "by tensor", "two divisors", "a number"],
)
@torch.no_grad()
def test_a_tiny_divisor_that_another_scale_cancels(scale, dtype, device, graphs):
    def function(m, x, t):
        return linear(x, scale(m.w.float().view(N, 2, 128), m.s).view(N, K).to(t))

    layer, x = Layer(function, None, device), inputs(device, 3, dtype=dtype)
    layer.s = (torch.rand(N, 2, 1, device=device) + 0.5) * 2.0**-110
    weight = scale(layer.w.double().view(N, 2, 128), layer.s.double()).view(N, K)
    assert_product(compiled(layer)(x), x, weight)
    assert work(graphs[0])[-1] == LINEAR


@pytest.mark.parametrize("second", [2.0**60, 2.0**-100])
@torch.no_grad()
def test_a_row_of_zeros_with_a_tiny_divisor_spares_the_others(second, device, graphs):
    layer = Layer(lambda m, x, t: linear(x, (m.w.float() / m.s * m.c).to(t)), None, device)
    layer.s, layer.c = torch.rand(N, 1, device=device) + 0.5, torch.tensor(second, device=device)
    layer.w[0], layer.s[0] = 0, 2.0**-149
    x = inputs(device, 3)
    assert_product(compiled(layer)(x), x, layer.w.double() / layer.s.double() * second)
    assert work(graphs[0])[-1] == LINEAR


@torch.no_grad()
def test_a_divisor_by_column_beside_a_scale_by_row(device, graphs):
    layer = Layer(lambda m, x, t: linear(x, m.w.to(t) * m.s / m.c), (N, 1), device)
    layer.c, x = torch.rand(K, device=device).bfloat16() + 0.5, inputs(device, 3)
    assert_product(compiled(layer)(x), x, layer.values() / layer.c.double())
    assert work(graphs[0])[-1] == LINEAR


@torch.no_grad()
def test_a_float16_divisor_that_cannot_be_merged_is_left(device):
    def function(m, x, t):
        return linear(x, (m.w.float() / m.s * m.columns).to(t))

    layer, x = Layer(function, None, device), inputs(device, 3, dtype=torch.float16)
    layer.s, layer.columns = (torch.full(size, 2.0**-110, device=device) for size in ((N, 1), (K,)))
    assert_product(compiled(layer)(x), x, layer.w.double())
    (record,) = fpx.explain(layer, x).linears
    assert "must be merged with the other scale" in record.reason


@torch.no_grad()
def test_weights_that_are_arguments_with_symbolic_sizes(device, graphs):
    run = compiled(lambda x, w, s, c: linear(x, w.to(x.dtype) * s * c), dynamic=True)
    layer = Layer(None, (N, 1), device)
    for tokens, rows, number in ((3, N, 0.5), (5, N, 0.5), (3, 16, 0.5), (3, 16, 0.25)):
        x, w, s = inputs(device, tokens), layer.w[:rows].clone(), layer.s[:rows].clone()
        assert_product(run(x, w, s, number), x, layer.values()[:rows] * number)
        assert tokens == 3 or len(graphs) == 1
    assert all(LINEAR in graph and "aten.mm" not in graph for graph in graphs)


@torch.no_grad()
def test_one_graph_serves_each_expert_of_a_stack(device, graphs):
    layer, x = Layer(None, None, device), inputs(device, 3)
    stack = layer.w.view(4, 8, K)
    run = compiled(lambda x, index: linear(x, stack[index].to(x.dtype)), dynamic=True)
    for index in (2, 3):
        assert_product(run(x, index), x, stack[index].double())
    assert [*map(work, graphs)] == [[LINEAR]]


@torch.no_grad()
def test_autocast(device, graphs):
    layer = Layer(
        lambda m, x, t: linear(x, m.w.float() * m.s, m.b), (N, 1), device, FP8, torch.float
    )
    x = inputs(device, 3, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        out = compiled(layer)(x)
    assert_product(out, x.bfloat16(), layer.values(), layer.b.bfloat16())
    assert LINEAR in graphs[0]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_of_the_input_and_the_bias(checkpointed, device, graphs):
    def product(m, x, t):
        return linear(x, m.w.to(t) * m.s, m.b)

    def function(*arguments):
        if checkpointed:
            return checkpoint(product, *arguments, use_reentrant=False)
        return product(*arguments)

    layer, x = Layer(function, (N, 1), device), inputs(device, 3).requires_grad_()
    out = compiled(layer)(x)
    grad = torch.randn_like(out)
    x_grad, bias_grad = torch.autograd.grad(out, (x, layer.b), grad)
    assert work(graphs[0]) == ["fpx.linear"]
    assert_close(bias_grad, grad.double().sum(0).bfloat16())
    assert_product(x_grad, grad, layer.values().T, rounds_weights=True)


@pytest.mark.usefixtures("fresh_dynamo")
@torch.no_grad()
def test_inductor_allocates_nothing_but_the_result(device):
    layer = Layer(lambda m, x, t: torch.addmm(m.b, x, m.kn.to(t) * m.s.T), (N, 1), device)
    x = inputs(device, 3)
    out, (code,) = run_and_get_code(compiled(layer, dynamic=True), x)
    assert_product(out, x, layer.values(), layer.b)
    call = code.partition("def call(")[2].partition("return (")[0]
    assert LINEAR in call
    assert "empty_strided" not in call
    assert "clone" not in call


def two_consumers(m, x, t):
    weight = m.w.to(t) * m.s
    return linear(x, weight) + weight.sum()


def scales_written(m, x, t):
    weight = m.w.to(t) * m.s
    m.s[3].neg_()
    return linear(x, weight)


def codes_written(m, x, t):
    weight = m.w.to(t)
    m.w[3] = m.w[4]
    return linear(x, weight)


def weight_written(m, x, t):
    weight = m.w.to(t)
    weight[3] = 0
    return linear(x, weight)


def around(action):
    """The action comes between the dequantization and the product."""

    def function(m, x, t):
        weight = m.w.to(t) * m.s
        action(m.s, x)
        return linear(x, weight)

    return function


@torch.library.custom_op("fpx_tests::negate", mutates_args=["tensor"])
def negate(tensor: torch.Tensor) -> None:
    tensor.neg_()


@torch.library.custom_op("fpx_tests::only_reads_", mutates_args=[])
def only_reads_(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.neg()


only_reads_.register_fake(torch.empty_like)


def bias_reshaped_later(m, x, t):
    bias = m.b[None].clone()
    out = linear(x, m.w.to(t), bias)
    return out + bias.squeeze_(0)


def miss(reason, function):
    return pytest.param(function, reason, id=reason)


NEAR_MISSES = [
    miss("another consumer", two_consumers),
    miss("may write", scales_written),
    miss("may write", codes_written),
    miss(
        "may write", around(lambda s, x: batch_norm(x[:, :N], x[0, :N] + 0, s[:, 0], training=True))
    ),
    miss(
        "may write", around(lambda s, x: embedding(torch.arange(4).to(s.device), s, max_norm=1e-3))
    ),
    miss("may write", around(lambda s, x: negate(s))),
    miss("may write to its bias", bias_reshaped_later),
    miss("another consumer", weight_written),
    miss("alpha or a beta", lambda m, x, t: torch.addmm(m.b, x, m.kn.to(t), alpha=2)),
    miss("alpha or a beta", lambda m, x, t: m.b.addmm(x, m.kn.to(t), beta=0)),
    miss("bias is not a vector", lambda m, x, t: torch.addmm(x[:, :N], x, m.kn.to(t))),
    miss("bias is not a vector", lambda m, x, t: linear(x, m.w.to(t), m.b[:1])),
    miss("through torch.bfloat16", lambda m, x, t: linear(x, (m.w.float() * m.s).bfloat16().to(t))),
    miss("through torch.int16", lambda m, x, t: linear(x, (m.w.to(t) / 8).to(torch.int16).to(t))),
    miss("through torch.float64", lambda m, x, t: linear(x.double(), m.w.double())),
    miss("not an int8 zero point", lambda m, x, t: linear(x, m.w.to(t) * m.s - m.s)),
    miss(
        "do not cover blocks",
        lambda m, x, t: linear(x, (m.w.to(t).view(N, -1, 2) * m.s[:2, 0]).view(N, K)),
    ),
    miss("getitem changes", lambda m, x, t: linear(x, m.w.to(t)[:16])),
    miss("add changes", lambda m, x, t: linear(x, m.w.to(t) * m.s + m.s * x[:1])),
    miss("left operand", lambda m, x, t: (m.w.to(t) * m.s) @ x.T),
    miss("needs a copy", lambda m, x, t: linear(x, m.kn.to(t).T.reshape(K, N).T)),
]


@pytest.mark.parametrize(("function", "reason"), NEAR_MISSES)
@torch.no_grad()
def test_a_near_miss_keeps_its_meaning_and_is_explained(function, reason, device, graphs):
    layer = Layer(function, (N, 1), device, torch.int8, torch.float32)
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    x = inputs(device, 3, dtype=torch.float32)
    out = compiled(layer)(x)
    layer.load_state_dict(state)
    assert torch.equal(out, layer(x))
    (only,) = fpx.explain(layer, x).linears
    assert (only.name in ("w", "kn"), only.lowered) == (True, False)
    assert reason in only.reason


@torch.no_grad()
def test_an_op_that_only_reads_the_scales_is_no_obstacle(device, graphs):
    function = around(lambda s, x: (only_reads_(s), s.abs().sum()))
    layer, x = Layer(function, (N, 1), device), inputs(device, 3)
    assert_product(compiled(layer)(x), x, layer.values())
    assert LINEAR in graphs[0]


@torch.no_grad()
def test_products_with_unusual_keywords_compile(graphs):
    def function(x, w):
        return (
            aten.mm.default(self=x, mat2=w),
            torch.matmul(x1=x, x2=w),
            linear(x, w, out=torch.empty_like(x)),
        )

    x, w = torch.randn(3, 8), torch.randn(8, 8)
    assert_close(compiled(function)(x, w), function(x, w))
    assert not any(row.lowered for row in fpx.explain(function, x, w).linears)


def test_scales_that_a_loop_carries_get_their_gradient(graphs):
    codes = torch.randint(-9, 9, (8, 8), dtype=torch.int8)

    def turn(scales, rows):
        return scales + rows[0], linear(rows, codes.float() * scales)

    x = torch.randn(2, 3, 8, requires_grad=True)
    _, ours = compiled(lambda x: scan(turn, torch.ones(8), x))(x)
    scales, first = turn(torch.ones(8), x[0])
    theirs = torch.stack([first, turn(scales, x[1])[1]])
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (ours, theirs)))


def test_scales_that_need_a_gradient_get_it(device, graphs):
    layer = Layer(lambda m, x, t: linear(x, m.w.to(t) * m.s), (N, 1), device)
    x = inputs(device, 3)
    layer.s.requires_grad_()
    ours, theirs = (torch.autograd.grad(run(x).sum(), layer.s) for run in (compiled(layer), layer))
    assert_close(ours, theirs, rtol=0, atol=0)
    assert fpx.explain(layer, x).linears[0].reason == "its scales need a gradient"
    with torch.no_grad():
        assert fpx.explain(layer, x).linears[0].lowered


@torch.no_grad()
def test_a_near_miss_is_logged_and_strict_refuses_it(graphs, caplog):
    layer, x = Layer(two_consumers, (N, 1), "cpu"), inputs("cpu", 3)
    reason = "is not lowered: its dequantized weight has another consumer"
    with pytest.raises(BackendCompilerFailed, match=f"strict is set, and .* {reason}"):
        compiled(layer, options={"strict": True})(x)
    with caplog.at_level(logging.WARNING, "torch_fpx_backend.backend"):
        compiled(layer)(x)
    assert reason in caplog.text


@torch.no_grad()
def test_a_cast_of_an_activation_is_left_and_is_no_slower_path(device, graphs):
    def function(x):
        return x @ x.to(FP8).to(x.dtype).T

    x = inputs(device, 3)
    assert torch.equal(compiled(function, options={"strict": True})(x), function(x))
    assert "it is not a weight" in fpx.explain(function, x).linears[0].reason


@torch.no_grad()
def test_a_size_marked_as_dynamic_stays_so(graphs):
    run, x = compiled(lambda x, keys: x @ keys.to(x.dtype).T), inputs("cpu", 3)
    for length in (5, 9):
        keys = inputs("cpu", length).to(FP8)
        torch._dynamo.mark_dynamic(keys, 0)
        assert torch.equal(run(x, keys), x @ keys.to(x.dtype).T)
    assert len(graphs) == 1


@torch.no_grad()
def test_explain_names_the_weight_and_the_kernel(device, graphs):
    layer = Layer(lambda m, x, t: linear(x, m.w.to(t) * m.s, m.b), (N, 1), device)
    lines = str(fpx.explain(nn.Sequential(layer), inputs(device, 3))).splitlines()
    kernel = "fused small-M kernel" if device.type == "cuda" else "CPU kernel"
    assert lines[:2] == ["1 of 1 linears are lowered to fpx kernels", "  0.w"]
    assert lines[2].startswith(f"    32x256 fp8_e4m3 read in place + bias: {kernel}")


@torch.no_grad()
def test_strict_refuses_a_layout_with_no_fused_kernel(gpu, graphs):
    layer, x = Layer(lambda m, x, t: x @ m.kn.to(t), None, gpu), inputs(gpu, 3)
    with pytest.raises(BackendCompilerFailed, match="dequantize their weight at every M"):
        compiled(layer, options={"strict": True})(x)
    (only,) = fpx.explain(layer, x).linears
    assert only.kernel.startswith("dequantize + vendor GEMM")
    assert only.reason
