"""fpx::embedding against float64."""

import subprocess
import sys

import pytest
import torch
from support.reference import ALL_FORMATS, DTYPES, random_case


def look_up(case, indices, dtype=torch.float32):
    layer = case.layer
    weight = (layer.codes, layer.scales, layer.format, layer.in_features)
    return torch.ops.fpx.embedding(indices, *weight, str(dtype).removeprefix("torch."))


def assert_rows(case, indices, dtype):
    out, info = look_up(case, indices, dtype), torch.finfo(dtype)
    assert out.dtype == dtype
    # An offset may cancel most of a product that was rounded to float32.
    least = 2**-22 * case.weight.abs().max().item() if "offset" in case.layer.format else 0
    rounding = info.eps / 2
    torch.testing.assert_close(
        out.double(),
        case.weight[indices],
        rtol=rounding + 2**-22,
        atol=rounding * info.tiny + least,
    )


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_every_format(format):
    assert_rows(
        random_case(format, 37, 150, torch.float32, "cpu"), torch.randperm(37), torch.float32
    )


@pytest.mark.parametrize(
    ("format", "dtype"), [*zip(["fp6_e2m3", "int4_g32_zp", "nvfp4"], DTYPES, strict=True)]
)
def test_indices_of_any_shape_stride_and_width(format, dtype, device):
    case = random_case(format, 53, 264, dtype, device)
    indices = torch.randint(53, (3, 14), device=device)
    for each in (indices, indices.int(), indices.T, indices[:, ::2], indices[0, 0], indices[:0]):
        assert_rows(case, each, dtype)


@pytest.mark.parametrize("index", [-1, 37, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    case = random_case("fp6_e2m3", 37, 16, torch.float32, "cpu")
    with pytest.raises(
        (IndexError, RuntimeError), match=f"index {index} is out of range .* 37 rows"
    ):
        look_up(case, torch.tensor([0, index]))


def test_an_index_out_of_range_stops_a_gpu(gpu):
    """The process cannot use its GPU afterwards."""
    program = """
import torch, torch_fpx_backend as fpx
layer = fpx.FpxLinear(16, 37, device="cuda")
index = torch.tensor([37], device="cuda")
print(torch.ops.fpx.embedding(index, layer.codes, layer.scales, layer.format, 16, "float16").cpu())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert torch.version.hip or "out of range for the quantized embedding" in result.stderr


def test_indices_must_be_integers():
    case = random_case("fp6_e2m3", 37, 16, torch.float32, "cpu")
    with pytest.raises((ValueError, RuntimeError), match="must be int64 or int32"):
        look_up(case, torch.ones(2))
