"""Quantized convolutions against float64, and what a compiler makes of their weights."""

import re

import peft
import pytest
import torch
from support.kinds import assert_near, quantize_beside_twin
from support.twins import compiled
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fpx_backend as fpx


class Causal(nn.Conv3d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (1, 1, 1, 1, 2, 0)))


LAYERS = {
    "1d": lambda: nn.Conv1d(32, 19, 3, stride=2),
    "2d": lambda: nn.Conv2d(32, 19, (3, 2), padding=1, bias=False),
    "groups": lambda: nn.Conv2d(32, 18, 3, dilation=2, groups=2, padding="same"),
    "circular": lambda: nn.Conv2d(32, 19, 3, padding=1, padding_mode="circular"),
    "subclass": lambda: Causal(32, 19, 3),
    "transposed": lambda: nn.ConvTranspose2d(32, 10, 3, stride=2, output_padding=1, groups=2),
    "pointwise 1d": lambda: nn.Conv1d(32, 19, 1),
    "pointwise": lambda: nn.Conv2d(32, 19, 1),
    "padded pointwise": lambda: nn.Conv2d(32, 19, 1, padding=1),
    "strided pointwise": lambda: nn.Conv2d(32, 19, 1, stride=2),
}


def results(layer, x):
    x = x.clone().requires_grad_()
    out = layer(x)
    out.square().sum().backward()
    return [out, x.grad, *([] if layer.bias is None else [layer.bias.grad])]


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients(name, device):
    layer = LAYERS[name]().to(device)
    twin = quantize_beside_twin(layer).double()
    assert layer.format == "fp6_e2m3"
    x = torch.randn(2, 32, *[5, 6, 4][: len(layer.kernel_size)], device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for out, exact in zip(results(layer, x), results(twin, x.double()), strict=True):
            assert_near(out, exact)
        with torch.no_grad():
            assert_near(layer(x[0]), twin(x[0].double()))


@pytest.mark.parametrize("name", ["2d", "pointwise"])
def test_the_output_has_the_dense_layers_strides_and_dtype(name):
    layer = LAYERS[name]()
    twin = quantize_beside_twin(layer)
    formats = (torch.contiguous_format, torch.channels_last)
    for of_weight in (*formats, torch.contiguous_format):
        for of_input in formats:
            x = torch.randn(2, 32, 5, 6).to(memory_format=of_input)
            ours, theirs = (each.to(memory_format=of_weight)(x) for each in (layer, twin))
            assert ours.stride() == theirs.stride()
    with torch.autocast("cpu"):
        assert layer(x).dtype == twin(x).dtype == torch.bfloat16


def test_a_transposed_layer_takes_an_output_size():
    layer, x = nn.ConvTranspose1d(8, 32, 3, stride=2), torch.randn(1, 8, 4)
    twin = quantize_beside_twin(layer)
    assert_near(layer(x, output_size=[10]), twin(x, output_size=[10]))


def test_a_pointwise_layer_is_a_linear():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.name())
            return op(*args, **kwargs or {})

    layer, names = LAYERS["pointwise"](), set()
    fpx.quantize_(layer, include=["conv"])
    with Ops(), torch.no_grad():
        layer(torch.randn(1, 32, 3, 3))
    assert {name for name in names if "fpx" in name or "conv" in name} == {"fpx::linear_no_grad"}


def test_autograd_keeps_no_dense_weight():
    layer, saved = LAYERS["2d"](), []
    fpx.quantize_(layer, include=["conv"])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        layer(torch.randn(1, 32, 4, 4, requires_grad=True))
    assert saved
    assert layer.weight.shape not in saved


def test_a_write_makes_it_dense():
    layer = LAYERS["subclass"]()
    twin = quantize_beside_twin(layer)
    for each in (layer, twin):
        each.weight.data.mul_(2)
    assert layer.format == "fp6_e2m3"
    for each in (layer, twin):
        each.weight.data[:, 3] = 1
    assert type(layer) is Causal
    assert torch.equal(layer.weight, twin.weight)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("name", ["1d", "2d", "pointwise"])
def test_peft_adapts_it_and_it_stays_packed(name, use_dora):
    model = nn.Sequential(LAYERS[name]())
    twin = quantize_beside_twin(model)
    x = torch.randn(2, 32, *[5, 6][: len(model[0].kernel_size)])
    for each in (model, twin):
        torch.manual_seed(0)
        options = {"init_lora_weights": False, "use_dora": use_dora}
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"], **options), each)
        each(x).square().sum().backward()
    assert model[0].base_layer.format == "fp6_e2m3"
    assert_near(model(x), twin(x))
    assert_near(*(each[0].lora_A.default.weight.grad for each in (model, twin)))


def test_layers_that_would_not_shrink_are_left():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 7, groups=64))
    reasons = [layer.reason for layer in fpx.quantize_(model, include=["conv"]).skipped]
    assert reasons == ["it has too few weights for each channel to get smaller"] * 2


@pytest.mark.parametrize(
    ("memory_format", "freezing"), [(torch.contiguous_format, True), (torch.channels_last, False)]
)
def test_compiled_code_dequantizes_each_weight_just_before_its_use(
    memory_format, freezing, device, fresh_dynamo
):
    conv = nn.Conv2d(128, 128, 3, padding=1)
    model = nn.Sequential(conv, nn.SiLU(), conv).to(device, memory_format=memory_format).eval()
    twin = quantize_beside_twin(model).double()
    x = torch.randn(1, 128, 4, 4, device=device).to(memory_format=memory_format)
    with (
        torch.no_grad(),
        torch._inductor.config.patch(freezing=freezing),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        out, (code,) = run_and_get_code(compiled(model), x)
        assert_near(out, twin(x.double()))
        assert out.stride() == model(x).stride()
    calls = re.findall(r"= (?:torch\.ops|extern_kernels)\.\S*?(dequantize|convolution)", code)
    assert calls == ["dequantize", "convolution"] * 2
    assert not re.search(r"empty_strided\w*\(\(128, (128|3|1152)", code)
