"""convert_ on torchao's tensors. test_release_015.py runs this file again, on 0.15."""

import gc
import pickle
import re
import weakref

import pytest
import torch
from foreign.torchao import tensors
from foreign.torchao.checks import assert_product
from foreign.torchao.tensors import KINDS, MX_KINDS, inputs
from torch import nn
from torchao import quantization as q

import torch_fpx_backend as fpx


def assert_same_values(layer, values):
    """But for float32's rounding of a product or a sum, of which there are at most two."""
    ours = layer.dequantize(torch.float32).double()
    assert ((ours - values).abs() <= 2.0**-23 * values.abs()).all()


@pytest.mark.parametrize("kind", KINDS | MX_KINDS)
@torch.no_grad()
def test_values_are_unchanged(kind, device):
    make, format = (KINDS | MX_KINDS)[kind]
    layer, values = make(device)
    dtype, bias = layer.weight.dtype, layer.bias
    (converted,) = fpx.convert_(layer).layers
    assert type(layer) is fpx.FpxLinear
    assert re.fullmatch(format, layer.format)
    assert (converted.format, converted.shape) == (layer.format, values.shape)
    assert (layer.weight.dtype, layer.codes.device.type) == (dtype, device.type)
    assert layer.bias is bias
    assert_same_values(layer, values)
    x = inputs(layer, 3)
    assert_product(layer(x), x, values, bias)


@torch.no_grad()
def test_a_layout_that_only_torch_knows():
    layer, values = tensors.opaque_int4(80, 352)
    fpx.convert_(layer)
    assert_same_values(layer, values)


def test_the_report_and_what_is_left():
    def layer(kind="fp8 row"):
        return KINDS[kind].make(torch.device("cpu"))[0]

    model = nn.ModuleDict({"a": layer(), "b": layer(), "dense": nn.Linear(4, 4)})
    model["activations"] = tensors.quantized_activations("cpu")
    config = q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(8))
    model["small"] = tensors.quantized(tensors.dense_layer("cpu"), config)
    model["head"], model["embedding"] = layer(), nn.Embedding(256, 256)
    model["embedding"].weight = model["head"].weight
    report = fpx.convert_(model)
    assert str(report).splitlines() == [
        "Converted 2 of 6 linear layers",
        "  weights: 133.12 kB -> 133.12 kB",
        "  converted: a, b: Float8Tensor -> fp8_e4m3",
        "  skipped: dense: its weight is not from bitsandbytes, GGUF, torchao or layerwise casting",
        "  skipped: activations: torchao quantizes its activations too",
        "  skipped: small: its groups of 8 are no multiple of 16",
        "  skipped: head: its weight is tied to embedding.weight",
    ]
    assert all(type(model[each.name]) is nn.Linear for each in report.skipped)
    assert fpx.convert_(model).skipped[0].reason == "it is already fp8_e4m3"


def test_a_layer_that_scales_its_input_is_left():
    (skipped,) = fpx.convert_(tensors.int8_with_input_scales("cpu")[0]).skipped
    assert "act_pre_scale" in skipped.reason


def test_nothing_of_torchao_remains():
    layer = KINDS["fp8 row"].make("cpu")[0]
    old = weakref.ref(layer.weight.qdata)
    with torch.inference_mode():
        fpx.convert_(layer)
    gc.collect()
    assert old() is None
    assert b"torchao" not in pickle.dumps(layer)
    assert "format=fp8_e4m3" in repr(layer)
    assert not layer.codes.is_inference()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda layer: layer.weight.scale[3].fill_(torch.nan), "the scales hold NaN"),
        (lambda layer: layer.to("meta"), "its weight is on the meta device"),
    ],
)
@torch.no_grad()
def test_after_an_error_the_model_is_as_it_was(damage, message, device):
    model = nn.Sequential(*(KINDS["fp8 row"].make(device)[0] for _ in range(2)))
    damage(model[1])
    weight, x = model[0].weight, inputs(model[0], 3)
    before = model[0](x)
    with pytest.raises(ValueError, match=f"cannot convert 1: {message}"):
        fpx.convert_(model)
    assert (type(model[0]), model[0].weight is weight) == (nn.Linear, True)
    assert torch.equal(model[0](x), before)


def test_only_a_module_can_be_converted():
    with pytest.raises(ValueError, match=r"takes an nn\.Module, not dict"):
        fpx.convert_({})
