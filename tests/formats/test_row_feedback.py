"""Rows that make up for each other's errors."""

import pytest
import torch
from support.calibration import correlated
from support.quantized_weight import values

import torch_fpx_backend as fpx
from torch_fpx_backend._formats.feedback import Feedback
from torch_fpx_backend._formats.row_feedback import WAVES, RowFeedback
from torch_fpx_backend._native import find_format
from torch_fpx_backend._quantize.calibration import block_moments, rounder
from torch_fpx_backend._quantize.calibration.block_moments import widest_block


def hessian(size, device):
    x = correlated(512, size, device)
    return x.T @ x + 20 * torch.eye(size, device=device)


@pytest.mark.parametrize(("name", "size_k"), [("int4_g16", 300), ("q4_k", 72), ("fp6_e2m3", 40)])
def test_waves_match_rounding_one_after_another(name, size_k, device):
    """Each wave's best target is solved for in float64, given the errors of those before it."""
    format, width, size_n = find_format(name), 2 * WAVES, 4 * WAVES - 3
    weight, steps = torch.randn(size_n, size_k, device=device), torch.rand(2, width).to(device) + 1
    steps[1, -3:] = 0
    outputs = torch.stack([hessian(width, device) for _ in steps])
    outputs[1, -3:], outputs[1, :, -3:] = 0, 0
    outputs[1].diagonal()[-3:] = 1
    feedback = Feedback(hessian(size_k, device)[None], format.group_size)
    fed = feedback.round(
        weight[None], format, weight.abs().max()[None], RowFeedback(outputs, steps)
    )

    errors = torch.zeros(2, width, size_k, dtype=torch.float64, device=device)
    errors.flatten(0, 1)[:size_n] = weight - fed.values[0]
    shifts = torch.zeros_like(errors)
    for error, shift, output, step in zip(errors, shifts, outputs.double(), steps, strict=True):
        order = output.diagonal().argsort(stable=True).flip(0)
        scaled = (error / step[:, None]).nan_to_num(0)
        for first in range(2, width, 2):
            done, rest = order[:first], order[first:]
            best = torch.linalg.solve(output[rest][:, rest], output[rest][:, done] @ scaled[done])
            shift[rest[:2]] = best[:2] * step[rest[:2], None]
    targets = (weight + shifts.flatten(0, 1)[:size_n]).float()
    found = RowFeedback(outputs, steps)
    in_waves = found.in_waves(targets - fed.values[0]).mT[:, None].expand(-1, WAVES, -1, -1)
    is_done = torch.ones(WAVES, WAVES, device=device).tril(-1)[..., None, None]
    corrections = found.corrections(in_waves * is_done, slice(None)).mT.flatten(0, 1)
    assert torch.allclose(weight - found.restored(corrections, size_n), targets, atol=1e-4)
    # Had it rounded the weights and not these targets, it would be nearer to the weights.
    assert (targets - fed.values[0]).norm() < 0.9 * (weight - fed.values[0]).norm()


def narrowed(size_n, device):
    """Only a few directions of the first layer's output reach the model's."""
    return torch.nn.Sequential(torch.nn.Linear(128, size_n), torch.nn.Linear(size_n, 6)).to(device)


def quantize_first(model, x):
    report = fpx.quantize_(model, None, lambda _, name: name == "0", bits=4.7, calibration=[x])
    return report.layers[0].format


@pytest.mark.parametrize("widest", [128, 1024])
@torch.no_grad()
def test_bits_beats_its_own_format_where_outputs_are_correlated(widest, device, monkeypatch):
    monkeypatch.setattr(block_moments, "_WIDEST", widest)
    monkeypatch.setattr(rounder, "_BATCH_ELEMENTS", 256 * 128)
    model, (seen, x) = narrowed(304, device), correlated(1024, 128, device).chunk(2)
    exact, weight = model(x), model[0].weight.clone()
    format = quantize_first(model, seen)
    alone = (x @ (values(weight, format, calibration=[seen]).to(x) - weight).T) @ model[1].weight.T
    assert (model(x) - exact).norm() < 0.6 * alone.norm()


@torch.no_grad()
def test_rows_keep_errors_of_their_own_size(device):
    model = narrowed(48, device)
    sizes = torch.tensor([0, 1e-20, 1e-4, 1, 1, 30], device=device).repeat(8)
    weight = model[0].weight.mul_(sizes[:, None]).double()
    quantize_first(model, torch.randn(256, 128, device=device))
    assert ((model[0].dequantize() - weight).norm(dim=1) <= 0.3 * weight.norm(dim=1)).all()


def test_blocks_narrow_to_fit_their_room():
    assert [widest_block(4000, room) for room in (1e9, 1e7, 0)] == [1024, 512, 128]
