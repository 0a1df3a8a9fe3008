"""quantize_ to tables, to two levels of scales, and to the other widths of integers."""

import pytest
import torch
from support.quantized_weight import quantized, values
from support.reference import DTYPES, TABLES
from support.sampling import sampled

import torch_fpx_backend as fpx

# The relative error of llama.cpp's own quantizer on normal values, with no importance matrix.
LLAMA_CPP = {
    "q2_k": 0.2962,
    "q3_k": 0.1509,
    "q4_k": 0.0714,
    "q5_k": 0.0361,
    "q6_k": 0.0177,
    "iq4_xs": 0.0767,
    "iq4_nl": 0.0762,
    "q4_0": 0.0861,
    "q4_1": 0.0782,
    "q5_0": 0.0427,
    "q5_1": 0.0379,
}
# The same for bitsandbytes.
ERRORS = LLAMA_CPP | {"nf4": 0.0919, "fp4_bnb": 0.122, "nf4_dq": 0.0919}
FITTED = [name for name in ERRORS if name[-1] not in "01"]


def error(weight, format):
    return (values(weight, format) - weight).norm() / weight.double().norm()


@pytest.mark.parametrize("format", ERRORS)
def test_it_is_as_accurate_as_the_formats_own_tool(format, device):
    allowed = 1 if format in FITTED else 1.01  # The others round by the same rule as llama.cpp.
    assert error(torch.randn(64, 1024, device=device), format) < allowed * ERRORS[format]


@pytest.mark.parametrize(
    "format", ["int2", "int3_g32_zp8", "int3_g16_zp4", "int7", "uint3", "uint8", "int8_g64_zp8"]
)
def test_an_integer_is_within_a_step_of_its_weight(format, device):
    weight = torch.empty(20, 200, device=device).uniform_(-1, 1)
    half = 2 ** (int(format.lstrip("uint")[0]) - 1)
    # Half a step, or a whole one where a zero point is rounded, and the rounding of the scale.
    allowed = (1 if "zp" in format else 0.5) / (half - 0.5) + 2**-10
    assert (values(weight, format) - weight).abs().max() <= allowed


@pytest.mark.parametrize("format", FITTED)
def test_ragged_tiny_and_zero_weights(format, device):
    weight = torch.randn(19, 333, device=device, dtype=torch.bfloat16)
    weight[1], weight[2, :128], weight[3, 7] = 0, 0, 1e30
    weight[4:8] *= 1e-30
    weight[8], weight[9, :128] = weight[8].abs(), 1e-39
    found = values(weight, format)
    assert not found[1].any()
    assert not found[2, :128].any()
    errors = (found - weight).norm(dim=1) / weight.double().norm(dim=1)
    assert errors[2:].max() < 1.5 * ERRORS[format]


@pytest.mark.parametrize(("format", "dtype"), sampled(FITTED, DTYPES, turns=2), ids=str)
def test_the_largest_weights_stay_finite(format, dtype, device):
    weight = torch.empty(64, 64, device=device).uniform_(-1, 1)
    weight[:, 0], weight[::2, 1], weight[0], weight[1] = 1, -1, 1, -1
    weight = (weight * torch.finfo(dtype).max).to(dtype)
    dense = quantized(weight, format).dequantize()
    assert dense.isfinite().all()
    assert (dense[:, 0] / weight[:, 0] > 0.5).all()


@pytest.mark.parametrize("table", TABLES)
def test_a_value_gets_the_nearest_of_a_table(table, device):
    entries = TABLES[table].float().to(device)
    assert torch.equal(fpx.decode(torch.arange(16, device=device).byte(), table), entries)
    numbers = torch.cat([entries, torch.randn(2000, device=device) * entries.max()])
    distances = (fpx.decode(fpx.encode(numbers, table), table) - numbers).abs()
    assert torch.equal(distances, (numbers[:, None] - entries).abs().amin(1))
    ends = fpx.encode(torch.tensor([torch.inf, -torch.inf], device=device), table)
    assert ends.tolist() == [entries.argmax(), entries.argmin()]


def test_a_name_that_fixes_its_groups_takes_no_others():
    assert quantized(torch.randn(4, 64), "nf4", group_size=32).format == "nf4_g32"
    for name in ("q4_k", "q4_0"):
        with pytest.raises(ValueError, match="has groups of 32"):
            quantized(torch.randn(4, 64), name, group_size=64)
