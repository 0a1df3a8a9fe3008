"""The ops that read other libraries' layouts, against float64."""

import random

import pytest
import torch
from support.in_place import FUSED_KINDS, KINDS, InPlaceLayer, in_place_case, shape_for
from support.reference import BYTE_FLOATS, DTYPES, value_table

from torch_fpx_backend import FpxLinear, _ops
from torch_fpx_backend._foreign.weight import ForeignSpec
from torch_fpx_backend._native import core

KERNEL_ERROR = (ValueError, RuntimeError)  # by the version of torch


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_float64(kind, dtype, device):
    pick = random.Random(f"{kind} {dtype}")
    size_n, size_k = shape_for(kind, pick.randint(1, 300), pick.randint(1, 2500))
    case = in_place_case(kind, size_n, size_k, dtype, device, bias=pick.random() < 0.5)
    dense = case.layer.dequantize(torch.float32)
    torch.testing.assert_close(dense.double(), case.weight, rtol=2**-22, atol=0)
    assert torch.equal(case.layer.dequantize(dtype), dense.to(dtype))
    for size_m in (1, 13, 150):
        case.check(torch.randn(size_m, size_k, dtype=dtype, device=device))


@pytest.mark.parametrize("kind", KINDS)
def test_which_layouts_have_a_fused_kernel(kind):
    case = in_place_case(kind, *shape_for(kind, 40, 300), torch.float16, "cpu")
    assert (core.fused_obstacle(case.layer.problem(torch.float16)) == "") == (kind in FUSED_KINDS)


@pytest.mark.parametrize("columns", [slice(0, 64), slice(1, 65), slice(0, 77), slice(0, 128, 2)])
def test_a_view_of_a_weight(columns, device):
    case = in_place_case("fp8", 20, 128, torch.float16, device)
    data, *scales = case.layer.parts
    case.weight = case.weight[:, columns]
    case.layer.parts = (data[:, columns], *scales)
    case.layer.spec = case.layer.spec._replace(size_k=case.weight.shape[1])
    case.is_fused = False
    case.check(torch.randn(3, case.weight.shape[1], dtype=torch.float16, device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("element", BYTE_FLOATS)
def test_every_code_has_its_value_nan_and_inf_too(element, dtype, device):
    data = torch.zeros(256, 16, dtype=torch.uint8, device=device)
    data[:, 5] = torch.arange(256)
    layer = InPlaceLayer((data, None), ForeignSpec(element, "bytes", 256, 16))
    expected = value_table(element).to(device, dtype)
    out = layer(torch.ones(16, dtype=dtype, device=device))
    for values in (out, layer.dequantize(dtype)[:, 5]):
        torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_block_scale_reaches_its_row_alone(device):
    case = in_place_case("old nvfp4", 20, 64, torch.float16, device)
    case.layer.parts[2][7, 3] = 0x7F
    out = case.layer(torch.ones(64, dtype=torch.float16, device=device))
    assert out.isnan().nonzero().tolist() == [[7]]


def test_gradients_reach_the_input_and_the_bias(device):
    case = in_place_case("int8 groups", 21, 50, torch.float32, device)
    x = torch.randn(3, 50, device=device, requires_grad=True)
    case.layer.bias.requires_grad_()
    grad = torch.randn(3, 21, device=device)
    case.layer(x).backward(grad)
    torch.testing.assert_close(x.grad, (grad.double() @ case.weight).float())
    torch.testing.assert_close(case.layer.bias.grad, grad.sum(0))


@pytest.mark.parametrize("kind", ["fp8", "nvfp4", "int8 groups"])
def test_second_derivatives_of_the_strided_overload(kind, device):
    case = in_place_case(kind, 8, 32, torch.float32, device)
    x = torch.randn(32, device=device, requires_grad=True)
    grad = torch.randn(8, device=device, requires_grad=True)
    out = _ops.strided_linear_op(x, *case.layer.arguments(None))
    (x_grad,) = torch.autograd.grad(out, x, grad, create_graph=True)
    x_grad.sum().backward()
    torch.testing.assert_close(grad.grad, case.weight.sum(1).float())


@pytest.mark.parametrize(
    ("kind", "part", "spoil", "cause"),
    [
        ("fp8", 0, lambda data: data[:-1], r"bytes of shape \[64, 128\]"),
        ("fp8", 0, lambda data: data.short(), "must be bytes"),
        ("fp8", 1, lambda scales: scales[:-1], "1 or 64 floats"),
        ("fp8", 1, lambda scales: scales.view(8, 8), "1 or 64 floats"),
        ("fp8", 1, lambda scales: scales.double(), "16 or 32 bits"),
        ("fpx6", 0, lambda data: data[:, :-1], r"shape \[64, 96\]"),
        ("nvfp4", 2, lambda scales: scales[:-1], "1024 contiguous"),
        ("nvfp4", 2, lambda scales: scales.T, "contiguous"),
        ("old nvfp4", 2, lambda scales: scales[:, :-1], r"at least shape \[64, 8\]"),
        ("old nvfp4", 2, lambda scales: scales.float(), "must be bytes"),
        ("tinygemm", 0, lambda data: data[:-1], r"\[8, 1, 32, 4\]"),
        ("tinygemm", 3, lambda zeros: zeros[:-1], "zeros must have at least"),
        ("int8", 3, lambda zeros: zeros.byte(), "must be int8"),
    ],
)
def test_parts_that_disagree_are_refused(kind, part, spoil, cause, device):
    layer = in_place_case(kind, 64, 128, torch.float16, device).layer
    layer.parts = [spoil(each) if i == part else each for i, each in enumerate(layer.parts)]
    with pytest.raises(KERNEL_ERROR, match=cause):
        layer(torch.ones(128, dtype=torch.float16, device=device))


@pytest.mark.parametrize(
    "text",
    [
        "int8 bytes 4",
        "int8 own 4 1x1 float plain offset",
        "int8 bytes 4 0x1 float plain offset",
        "int8 bytes -4 1x1 float plain offset",
        "int8 bytes 4 1x1 float plain offset more",
    ],
)
def test_a_malformed_description_is_refused(text):
    data = torch.zeros(4, 4, dtype=torch.int8)
    with pytest.raises(KERNEL_ERROR, match="does not describe a weight"):
        torch.ops.fpx.dequantize(data, None, text, 4, "float32")


def test_our_layout_takes_no_separate_block_scales():
    layer = FpxLinear(64, 8)
    with pytest.raises(KERNEL_ERROR, match="among the codes"):
        _ops.dequantize(
            layer.codes, layer.scales, layer.format, 64, torch.float32, torch.ones(8, 1)
        )


def test_only_our_layout_is_fused():
    layer = in_place_case("fp8", 16, 16, torch.float32, "cpu").layer
    codes, scales, format, size_k, *_ = layer.arguments(None)
    weights = ([codes], [scales], [], 0, [], [], 0, "", 0.0, [], format, size_k, 0, 0)
    with pytest.raises(KERNEL_ERROR, match="fusion needs our own layout"):
        _ops.fused_linear_op(
            torch.ones(16), *weights, "identity", False, "", None, None, None, "float32", False
        )


@pytest.mark.parametrize(
    "schema",
    [
        "linear(Tensor x, {}, Tensor? bias)",
        "linear_no_grad(Tensor x, {}, Tensor? bias)",
        "linear_backward(Tensor grad, {})",
        "dequantize({}, str dtype)",
    ],
)
def test_the_calls_that_exported_programs_hold_stay_valid(schema):
    weight = "Tensor codes, Tensor scales, str format, int in_features"
    stored = torch._C.parse_schema(f"fpx::{schema.format(weight)} -> Tensor")
    op = getattr(torch.ops.fpx, schema.partition("(")[0]).default
    assert op._schema.is_backward_compatible_with(stored)


def test_the_tinygemm_layout_is_torchs(gpu):
    if torch.version.hip:
        pytest.skip("ROCm has another layout")
    nibbles = torch.randint(16, (24, 256), dtype=torch.uint8, device=gpu)
    data = torch.ops.aten._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    spec = ForeignSpec("int4", "tinygemm", 24, 256)
    dense = InPlaceLayer((data, None), spec).dequantize(torch.float32)
    assert torch.equal(dense, nibbles.float() - 8)
