"""The values that quantize_ chooses in the formats that test_rounding.py leaves out."""

import pytest
import torch
from support.quantized_weight import quantized, values
from support.reference import BYTE_FLOATS, DTYPES, MX_FORMATS, Case, value_table
from support.sampling import sampled

from torch_fpx_backend._formats import rounding

# One of each way to store scales, with a bound on its error for Gaussian weights.
ERRORS = {
    "fp8_e5m2fnuz": 0.06,
    "int8": 0.01,
    "mxfp4": 0.125,
    "mxfp8_e5m2": 0.06,
    "fp6_e2m3_g32": 0.03,
    "fp7_e6m0_g16": 0.21,
    "fp8_e4m3_g128_f32": 0.03,
    "int4": 0.115,
    "int4_zp": 0.11,
    "int8_g64_f32_zp": 0.01,
    "int8_g32_offset": 0.01,
    "int4_g32_f32_offset": 0.09,
}


def varied_weight(dtype, device):
    """Ragged, and with sizes that differ from row to row and along a row."""
    sizes = 2 ** torch.empty(37, 1).uniform_(-6, 4) * 2 ** torch.linspace(-2, 2, 203)
    weight = torch.randn(37, 203) * sizes
    weight[0], weight[1] = weight[0].abs(), -weight[1].abs()
    return weight.to(device, dtype)


def grid(element):
    """The finite values, in order."""
    table = value_table(element)
    return table[table.isfinite()].unique()


def extremes(weight, size):
    """The lowest and highest of each weight's group and 0."""
    groups = weight.double().cpu().split(size, 1)
    low = torch.cat([g.amin(1, keepdim=True).expand_as(g) for g in groups], 1)
    high = torch.cat([g.amax(1, keepdim=True).expand_as(g) for g in groups], 1)
    return low.clamp(max=0), high.clamp(min=0)


def to_11_bits(scales):
    """Rounded as float16 is, whatever the exponent."""
    mantissas, exponents = scales.frexp()
    return mantissas.half().double() * 2.0 ** exponents.double()


def assert_nearest(weight, format, element, choose):
    """`choose(nudge)` gives the scales and what is added, in float64.

    What lies within float32's error of a tie may go either way: a scale, an offset or a weight.
    """
    actual, weight = values(weight, format).cpu(), weight.double().cpu()
    is_right = torch.zeros_like(weight, dtype=torch.bool)
    for nudge in (1 - 2**-21, 1 + 2**-21):
        scales, added = choose(nudge)
        options = grid(element) * scales[..., None] + added[..., None]
        slack = 2**-20 * (weight.abs() + scales.abs() * (added != 0) * grid(element)[-1])
        is_on_grid = (options - actual[..., None]).abs().amin(-1) <= 2 * slack
        least = (options - weight[..., None]).abs().amin(-1)
        is_right |= is_on_grid & ((actual - weight).abs() <= least + 2 * slack)
    assert is_right.all()


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("element", [*BYTE_FLOATS, "int8", "fp6_e3m2"])
def test_the_largest_weight_gets_the_largest_code(element, size, device):
    weight = varied_weight(torch.bfloat16, device)
    low, high = extremes(weight, size or 203)
    scales = torch.maximum(-low, high) / grid(element)[-1]

    def choose(nudge):
        return to_11_bits(scales * nudge) if size else scales, torch.zeros_like(scales)

    assert_nearest(weight, f"{element}_g{size}" if size else element, element, choose)


@pytest.mark.parametrize("format", MX_FORMATS)
def test_mx_clips_by_less_than_half_a_step(format, device):
    weight = varied_weight(torch.float32, device)
    low, high = extremes(weight, 32)
    second, largest = grid(format)[-2:]
    reach = largest + (largest - second) / 2
    scales = (torch.maximum(-low, high) / reach).log2().ceil().exp2()
    assert_nearest(weight, format, format, lambda _: (scales, torch.zeros_like(scales)))


@pytest.mark.parametrize("size", [16, 128])
def test_int4_uses_all_16_codes(size, device):
    weight = varied_weight(torch.float32, device)
    low, high = extremes(weight, size)
    scales = torch.where(
        high > -low, -(high / 8).maximum(-low / 7.5), (-low / 8).maximum(high / 7.5)
    )

    def choose(nudge):
        return to_11_bits(scales * nudge), torch.zeros_like(scales)

    assert_nearest(weight, f"int4_g{size}", "int4", choose)


@pytest.mark.parametrize("suffix", ["_zp", "_f32_zp", "_offset", "_f32_offset"])
@pytest.mark.parametrize("element", ["int4", "int8"])
def test_shifted_codes_span_their_group(element, suffix, device, monkeypatch):
    monkeypatch.setattr(rounding, "_BATCH_ELEMENTS", 16 * 203)
    weight = varied_weight(torch.float32, device).T.contiguous().T
    low, high = extremes(weight, 64)
    lowest, highest = grid(element)[[0, -1]]
    stored = (lambda x: x) if "f32" in suffix else to_11_bits

    def choose(nudge):
        scales = stored((high - low) / (highest - lowest) * nudge)
        if suffix.endswith("zp"):
            return scales, -(lowest - (low / scales).round().clamp(min=lowest - highest)) * scales
        return scales, stored(low * nudge - lowest * scales)

    assert_nearest(weight, f"{element}_g64{suffix}", element, choose)


@pytest.mark.parametrize("format", ERRORS)
def test_search_makes_no_row_worse_and_the_layer_runs(format, device):
    weight = torch.randn(32, 200, device=device, dtype=torch.float16)
    layer = quantized(weight, format, search=True)
    searched = layer.dequantize(torch.float32).double()
    before, after = ((each - weight).norm(dim=1) for each in (values(weight, format), searched))
    assert (after <= before * (1 + 1e-6)).all()
    # In MX with a wide exponent, no other power of two rounds any better.
    # Halving a power of two clips the peak too much to count as a gain.
    assert format.startswith("mx") or after.norm() < before.norm()
    case = Case(layer, searched, is_fused="e6m0" not in format)
    case.check(torch.randn(3, 200, device=device, dtype=torch.float16))


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("format", ERRORS)
def test_zeros_stay_zero_beside_outliers(format, search, device):
    weight = torch.randn(16, 384, device=device, dtype=torch.bfloat16)
    weight[1], weight[2], weight[3, :128] = 0.0, -0.0, 0.0
    weight[4, 100], weight[5, 200], weight[6, :128] = -1e30, 1e4, 1e-39
    weight[4:, 7::61] = 0.0
    actual = values(weight, format, search=search)
    assert actual.isfinite().all()
    zeros = weight == 0
    if "offset" in format:  # whose grid holds 0 only if the whole group is 0
        zeros = zeros.view(16, -1, 32).all(-1).repeat_interleave(32, 1)
    assert not actual[zeros].any()
    errors = (actual - weight).norm(dim=1) / weight.double().norm(dim=1)
    # A power of two may put an outlier at 5, between E2M1's 4 and 6. Other scales fit it closely.
    assert errors[4:6].max() <= (0.2 if format == "mxfp4" else 0.1)
    assert errors[7:].mean() < ERRORS[format]
    assert not values(torch.zeros_like(weight), format, search=search).any()


@pytest.mark.parametrize(
    ("format", "dtype", "search"), sampled(ERRORS, DTYPES, [False, True], turns=2), ids=str
)
def test_the_largest_weights_stay_finite(format, dtype, search, device):
    weight = torch.empty(64, 32, device=device).uniform_(-1, 1)
    weight[:, 0], weight[::2, 1], weight[0], weight[1] = 1, -1, 1, -1
    weight[2::3] *= -1
    weight = (weight * torch.finfo(dtype).max).to(dtype)
    dense = quantized(weight, format, search=search).dequantize()
    assert dense.isfinite().all()
    # The code below an infinite one is a step away, which with no mantissa bit is a half.
    assert (dense[:, 0] / weight[:, 0] > (0.499 if "m0" in format else 0.7)).all()


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e-6), (torch.bfloat16, 1e-30)])
@pytest.mark.parametrize("format", ERRORS)
def test_tiny_weights_keep_their_precision(format, dtype, size, device):
    weight = (torch.randn(16, 256, device=device) * size).to(dtype)
    assert (values(weight, format) - weight).norm() < ERRORS[format] * weight.double().norm()


@pytest.mark.parametrize("format", ERRORS)
def test_a_gpu_rounds_as_the_cpu_does(format, gpu):
    weight = torch.randn(77, 1000, dtype=torch.bfloat16)
    on_cpu, on_gpu = quantized(weight, format), quantized(weight.to(gpu), format)
    assert torch.equal(on_gpu.codes.cpu(), on_cpu.codes)
    assert torch.equal(on_gpu.scales.cpu(), on_cpu.scales)
