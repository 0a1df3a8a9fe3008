import inspect

import pytest
import torch
from support.reference import random_case
from torch import nn
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Mixed(nn.Module):
    """One layer for each thing that can happen to a linear."""

    def __init__(self):
        super().__init__()
        for name in ("called", "functional", "transposed", "hidden", "unused", "dense"):
            self.add_module(name, nn.Linear(32, 16, bias=name != "functional"))
        fpx.quantize_(self, filter_fn=lambda _, name: name != "dense")

    @torch.compiler.disable
    def outside(self, x):
        return self.hidden(x)

    def forward(self, x, *, model=1):
        out = (
            self.called(x) + linear(x, self.functional.weight) + x @ self.transposed.weight.T.abs()
        )
        return (out + self.outside(x) + self.dense(x)) * model


def by_name(explanation):
    return {linear.name: linear for linear in explanation.linears}


def test_each_linear_has_a_verdict():
    explanation = fpx.explain(Mixed(), torch.ones(3, 32), model=2)
    kernel = f"CPU kernel ({core.cpu_instruction_set()})"
    assert str(explanation).splitlines() == [
        "2 of 6 linears are lowered to fpx kernels",
        "  called",
        f"    16x32 fp6_e2m3 + bias + residual: {kernel}",
        "  functional",
        f"    16x32 fp6_e2m3: {kernel}",
        "  transposed",
        "    16x32 fp6_e2m3: not lowered: T reads the weight, which is dequantized for it",
        "  dense",
        "    16x32: not lowered: its weight is not quantized",
        "  hidden, unused",
        "    16x32 fp6_e2m3: not lowered: "
        "it is in no graph: it was not called, or ran outside compiled code",
    ]
    called = by_name(explanation)["called"]
    assert (called.shape, called.format, called.fusions) == (
        (16, 32),
        "fp6_e2m3",
        ("bias", "residual"),
    )


def stack(count):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))
    fpx.quantize_(model)
    return model


def compiled_in_parts(model):
    for layer in model:
        layer.compile(backend="fpx")
    return model


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: torch.compile(model, backend="fpx"),
        compiled_in_parts,
    ],
)
def test_layers_are_named_in_each_form_of_a_model(form):
    for model in (stack(5), stack(5)):  # The second reuses the graph of the first.
        lines = str(fpx.explain(form(model), torch.ones(8))).splitlines()
        assert lines[:2] == ["5 of 5 linears are lowered to fpx kernels", "  0, 1, 2 and 2 more"]


class Gated(nn.Sequential):
    def forward(self, x):
        return x + self[2](self[0](x) * silu(self[1](x))), self[3](x), self[4](x)


def compiled_without_fusion(model):
    model.compile(backend="fpx", options={"fuse": False})
    return model


@pytest.mark.parametrize(
    ("form", "is_fused"),
    [
        (lambda model: model, True),
        (lambda model: torch.compile(model, backend="fpx", options={"fuse": False}), False),
        (lambda model: torch.compile(model.forward, backend="fpx", options={"fuse": False}), False),
        (compiled_without_fusion, False),
        (lambda model: nn.Sequential(compiled_without_fusion(model)), False),
    ],
)
@torch.no_grad()
def test_fusions_follow_the_options_of_the_compile(form, is_fused, device):
    model, x = Gated(*stack(5)).to(device, torch.float16), torch.ones(3, 8, device=device).half()
    linears = fpx.explain(form(model), x).linears
    names = ["swiglu", "swiglu", "residual", "shared input", "shared input"]
    assert [row.fusions for row in linears] == [("bias", name)[: 1 + is_fused] for name in names]
    assert all(row.kernel.startswith(("CPU kernel", "fused small-M kernel")) for row in linears)


def test_a_bare_layer():
    (only,) = fpx.explain(fpx.FpxLinear(8, 4), torch.ones(8)).linears
    assert (only.name, only.shape, only.lowered) == ("the layer", (4, 8), True)


def test_a_function_numbers_its_weights():
    model = stack(2)
    explanation = fpx.explain(lambda x: model(model(x)), torch.ones(8))
    assert [(row.name, row.lowered) for row in explanation.linears] == [
        ("weight 0", True),
        ("weight 1", True),
    ]


def test_a_layer_called_twice_is_counted_once():
    class Twice(nn.Sequential):
        def forward(self, x):
            return self[0](x) + x @ self[0].weight.T.abs() + self[1](x) + linear(x, self[1].weight)

    explanation = fpx.explain(Twice(*stack(2)), torch.ones(8))
    assert str(explanation).startswith("2 of 2 linears are lowered")
    assert "not lowered: T reads the weight" in str(explanation)


def test_linears_inside_a_checkpoint():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = checkpoint(self[0], x, use_reentrant=False)
            return checkpoint(linear, x, self[1].weight, use_reentrant=False)

    explanation = fpx.explain(Checkpointed(*stack(2)), torch.ones(8, requires_grad=True))
    assert [(row.name, row.lowered) for row in explanation.linears] == [("0", True), ("1", True)]


@torch.no_grad()
def test_a_traced_transformer_encoder_avoids_its_dense_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    fpx.quantize_(encoder)
    padding = torch.arange(3) >= torch.tensor([[3], [2]])
    explanation = fpx.explain(encoder, torch.randn(2, 3, 8), src_key_padding_mask=padding)
    assert [row.lowered for row in explanation.linears if row.format] == [True] * 4


def test_the_model_runs_once():
    model = nn.Sequential(*stack(1), nn.BatchNorm1d(8))
    fpx.explain(model, torch.randn(4, 8))
    assert model[1].num_batches_tracked == 1


@pytest.mark.skipif(
    "isolate_recompiles" not in inspect.signature(torch.compile).parameters,
    reason="needs a torch with isolate_recompiles",
)
@torch.no_grad()
def test_explain_leaves_room_for_the_real_compile():
    """Dynamo keeps a limited number of graphs for one function, and then runs it eagerly."""

    def function(layer, x):
        return layer(x)

    x = torch.ones(8)
    with torch._dynamo.config.patch(recompile_limit=2):
        for format in ("fp4", "fp5", "fp6"):
            layer = fpx.FpxLinear(8, 8, format=format)
            assert fpx.explain(function, layer, x).linears[0].lowered
        assert torch.equal(
            torch.compile(function, backend="fpx", fullgraph=True)(layer, x), layer(x)
        )


def test_the_kernel_follows_the_number_of_tokens(gpu):
    layer = random_case("fp6_e3m2", 64, 256, torch.float16, gpu).layer
    for_many = "fused warpgroup" if gpu_of(gpu).target.family == "Hopper" else "dequantize + vendor"
    for tokens, kernel in ((1, "fused small-M kernel"), (4096, for_many)):
        x = torch.ones(tokens, 256, dtype=torch.float16, device=gpu)
        (only,) = fpx.explain(layer, x).linears
        assert only.kernel.startswith(kernel)
        assert only.reason is None


def test_only_a_callable_can_be_explained():
    with pytest.raises(ValueError, match="takes a module or a function, not dict"):
        fpx.explain({})


class Foreign(torch.Tensor):
    """Another library's weight."""


def test_a_weight_of_an_unknown_class_is_named():
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    model.forward = lambda x: model[0](x)
    for layer in model:
        layer.weight = nn.Parameter(torch.ones(8, 8).as_subclass(Foreign), requires_grad=False)
    reasons = [row.reason for row in fpx.explain(model, torch.ones(8)).linears]
    assert reasons == ["its weight is a Foreign, which the backend cannot read"] * 2
