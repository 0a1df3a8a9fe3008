"""Rounding weights to the type of 8-bit activations."""

import pytest
import torch
from support.eight_bits import skip_without_8_bits
from support.reference import ALL_FORMATS, packed_layer, random_codes, value_table
from support.requantized import (
    FORMAT_OF,
    check_hard_weight,
    check_requantized,
    hard_weight,
    random_weights,
    values_of,
)

from torch_fpx_backend._compile.kernel_choice import target_of
from torch_fpx_backend._native import core
from torch_fpx_backend._ops import requantize_op


@pytest.fixture(params=FORMAT_OF)
def rounded(request, device):
    kind = "int8" if request.param == "int8" else "fp8"
    skip_without_8_bits(kind, device)
    if device.type == "cuda" and core.activation_type(kind, target_of(device)) != request.param:
        pytest.skip("this GPU has the other 8-bit float")
    return request.param


def requantize(layers, rounded):
    """The codes and the scales of each layer."""
    first, tensors = layers[0], zip(*((each.codes, each.scales) for each in layers), strict=True)
    outputs = requantize_op(*map(list, tensors), first.format, first.in_features, rounded)
    return [*zip(outputs[: len(layers)], outputs[len(layers) :], strict=True)]


def verify(format, sizes, size_k, rounded, device):
    layers, weights = random_weights(format, sizes, size_k, device)
    for weight, result in zip(weights, requantize(layers, rounded), strict=True):
        check_requantized(weight, *result, rounded)


def test_every_format(rounded, device):
    some = ["nvfp4", "mxfp8_e5m2", "int4_g128_zp", "int4_g32_f32_offset", "fp7_e6m0", "int8"]
    for format in ALL_FORMATS if device.type == "cpu" else some:
        verify(format, [37, 5], 208, rounded, device)


@pytest.mark.parametrize(("sizes", "size_k"), [([1], 16), ([24, 72] * 16, 128), ([40], 15360)])
def test_any_number_and_size_of_weights(sizes, size_k, rounded, device):
    verify("int4_g128", sizes, size_k, rounded, device)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2"])
def test_zeros_and_extreme_scales(format, rounded, device):
    layer, weight, finite_rows = hard_weight(format, device)
    check_hard_weight(weight, finite_rows, *requantize([layer], rounded)[0], rounded)


@pytest.mark.parametrize("format", ["fp8_e5m2", "fp8_e5m2fnuz", "fp8_e4m3"])
def test_a_code_that_is_not_finite_spoils_only_its_row(format, rounded, device):
    bad = (~value_table(format).isfinite()).nonzero().flatten().byte()
    codes = random_codes(format, (2 * len(bad), 144))
    codes[::2, 143] = bad
    layer = packed_layer(format, codes, torch.ones(len(codes)), torch.float16).to(device)
    values = values_of(*requantize([layer], rounded)[0], rounded)
    assert values.isfinite().all(1).tolist() == [False, True] * len(bad)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3"])
def test_mx_stays_exact_in_fp8(format):
    codes = random_codes(format, (20, 256))
    exponents = torch.randint(120, 132, (20, 8), dtype=torch.uint8)
    scales = torch.rand(20) + 0.5
    layer = packed_layer(format, codes, scales, torch.float16, exponents)
    factors = (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1) * scales[:, None]
    values = values_of(*requantize([layer], "float8_e4m3fn")[0], "float8_e4m3fn")
    assert torch.equal(values, value_table(format)[codes.long()] * factors)


def test_the_traced_shapes_are_the_real_ones():
    layers, _ = random_weights("nvfp4", [21, 48], 144)
    codes, scales = [each.codes.data for each in layers], [each.scales.data for each in layers]
    given = (codes, scales, "nvfp4", 144, "int8")
    results = torch.library.opcheck(requantize_op, given, test_utils="test_faketensor")
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda codes, scales: {"codes": codes * 33, "scales": scales * 33}, "not 33"),
        (lambda codes, scales: {"scales": []}, "scales for all codes"),
        (lambda codes, scales: {"in_features": 24}, "16 to divide K=24"),
        (lambda codes, scales: {"in_features": 256}, "have shape"),
        (lambda codes, scales: {"dtype": ""}, "needs an 8-bit type"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    (layer,), _ = random_weights("nvfp4", [8], 32)
    tensors = {"codes": [layer.codes], "scales": [layer.scales]}
    given = tensors | {"format": "nvfp4", "in_features": 32, "dtype": "int8"}
    with pytest.raises((ValueError, RuntimeError), match=message):
        requantize_op(**given | changes(**tensors))
