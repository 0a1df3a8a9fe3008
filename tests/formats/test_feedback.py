"""Rounding with error feedback, for one weight."""

import pytest
import torch
from support.calibration import correlated, output_error
from support.quantized_weight import quantized, values
from support.reference import DTYPES
from support.sampling import sampled

from torch_fpx_backend._formats.feedback import Feedback
from torch_fpx_backend._native import find_format
from torch_fpx_backend._quantize.calibration import rounder

FORMATS = [
    *("fp6_e2m3", "int8", "nvfp4", "mxfp4", "fp4_e2m1_g32", "int4", "int4_zp", "int3_g32_zp8"),
    *("int4_g32_offset", "q4_1", "int4_g16_f32", "int4_g32_perm", "nf4", "q2_k", "q4_k", "q6_k"),
    *("iq4_xs", "nf4_dq", "int2_g32_zp4"),
]


@pytest.mark.parametrize("format", FORMATS)
def test_it_lowers_the_error_on_other_data_at_the_same_size(format, device):
    weight = torch.randn(37, 203, device=device)
    seen, unseen = correlated(2048, 203, device).chunk(2)
    plain = quantized(weight, format, search=True)
    layer = quantized(weight, format, calibration=[seen])
    assert (layer.format, layer.codes.shape) == (plain.format, plain.codes.shape)
    errors = [output_error(each.dequantize(), weight, unseen) for each in (layer, plain)]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("name", ["int4_g16", "uint4_g64_offset", "int8"])
def test_codes_match_the_textbook_algorithm_in_float64(name, device):
    """Given the same scales, each column goes to its nearest code, and the rest are solved for."""
    format, size_k = find_format(name), 128
    size = format.group_size or size_k
    weight, x = torch.randn(8, size_k, device=device), correlated(512, size_k, device)
    hessian = x.T @ x + torch.diag(x.square().sum(0) + 10) / 4
    peaks = weight.abs().max()[None]
    fed = Feedback(hessian[None].clone(), format.group_size).round(weight[None], format, peaks)
    rows, *terms = fed.stored
    scales, offsets = torch.ones_like(weight).double(), torch.zeros_like(weight).double()
    for full, term in zip((scales, offsets), terms, strict=True):
        if term is not None:
            full.copy_(term.repeat_interleave(size, 1))
        full.mul_(rows[:, None])
    diagonal = hessian.diagonal().tolist()
    order = sorted(
        range(size_k), key=lambda k: (-max(diagonal[k - k % size :][:size]), -diagonal[k])
    )
    wanted, hessian = weight.double(), hessian.double()
    for turn, k in enumerate(order):
        exact = ((wanted[:, k] - offsets[:, k]) / scales[:, k]).clamp(format.lowest, format.largest)
        chosen = torch.ops.fpx.decode(fed.codes[0, :, k], name).double()
        assert (chosen - exact).abs().max() < 0.501
        rest = order[turn + 1 :]
        error = wanted[:, k] - (chosen * scales[:, k] + offsets[:, k])
        shares = torch.linalg.solve(hessian[rest][:, rest], hessian[rest, k])
        wanted[:, rest] += error[:, None] * shares


@pytest.mark.parametrize("format", ["fp6_e2m3", "nvfp4", "q4_k"])
def test_rows_may_be_taken_in_batches(format, device, monkeypatch):
    weight, x = torch.randn(40, 128, device=device), correlated(256, 128, device)
    whole = values(weight, format, calibration=[x])
    monkeypatch.setattr(rounder, "_BATCH_ELEMENTS", 16 * 128)
    # A sum in another order may tip a code, and then the rest of its row.
    assert (values(weight, format, calibration=[x]) == whole).all(1).sum() >= 36


@pytest.mark.parametrize(("format", "dtype"), sampled(FORMATS, DTYPES, turns=1), ids=str)
def test_extreme_weights_and_dead_inputs(format, dtype, device):
    x = correlated(64, 40, device).to(dtype)
    x[:, 5:30], x[7] = 0, 0
    weight = torch.empty(16, 40, device=device).uniform_(-1, 1)
    weight[:, 0] = 1
    weight[1] = 0
    for size in (1e-4 if dtype == torch.float16 else 1e-30), torch.finfo(dtype).max:
        scaled = (weight * size).to(dtype)
        found = quantized(scaled, format, calibration=[x]).dequantize().double()
        assert not found[1].any()
        assert (found - scaled).norm() < 0.6 * scaled.double().norm()


def test_inputs_that_the_batches_left_silent_are_not_sacrificed(device):
    weight, x = torch.randn(64, 256, device=device), correlated(1024, 256, device)
    seen = x * torch.where(torch.arange(256, device=device) % 8 == 0, 1, 0.01)
    calibrated, plain = (values(weight, "int4", **each) for each in ({"calibration": [seen]}, {}))
    # Damped by their own size alone, they would get nine times the error.
    assert (calibrated - weight).norm() < 2 * (plain - weight).norm()
