"""The backend on models as hosts keep them: in float8 under autocast, or not quantized at all."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_fpx_backend as fpx


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_float8_weight_under_autocast_is_lowered(storage, device, fresh_dynamo):
    model = nn.Sequential(nn.Linear(128, 48, device=device)).to(storage)
    x = torch.randn(4, 128, device=device).bfloat16()
    expected = x.double() @ model[0].weight.double().T + model[0].bias.double()
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        (record,) = fpx.explain(model, x).linears
        out = torch.compile(model, backend="fpx", options={"strict": True})(x.float())
    assert (record.lowered, record.in_place) == (True, True)
    assert_close(out, expected.bfloat16())


def test_a_float8_weight_that_is_trained_is_left(fresh_dynamo):
    model = nn.Sequential(nn.Linear(128, 48)).to(torch.float8_e4m3fn)
    with torch.autocast("cpu", torch.bfloat16):
        (record,) = fpx.explain(model, torch.randn(4, 128)).linears
    assert record.reason == "its weight needs a gradient"


def test_it_says_when_nothing_is_lowered(warnings, fresh_dynamo):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(4, 16)
    compiled = torch.compile(model, backend="fpx", options={"strict": True})
    with torch.no_grad():
        compiled(x)
        (warning,) = warnings()
        assert "for 2 of them, its weight is not quantized" in warning
        fpx.quantize_(model[0])
        compiled(x)
    assert not warnings()
