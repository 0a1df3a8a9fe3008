from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from reference import DTYPES, SPLITS, nearest_code, value_table
from safetensors.torch import load_file

import torch_fpx_backend as fpx

TORCHAO_SWEEP = Path(__file__).parents[3] / "shared/golden/torchao_cast_sweep.safetensors"


def hard_values(format):
    """Each value and each tie, their float32 neighbours, the extremes, and values in between."""
    grid = value_table(format).chunk(2)[0].float()
    marks = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    neighbours = [marks.nextafter(torch.tensor(towards)) for towards in (0.0, torch.inf)]
    extremes = torch.tensor([1e-45, 1e-39, 2 * grid[-1], 3e38, torch.inf])
    between = 2 ** torch.empty(2000).uniform_(grid[1].log2() - 3, grid[-1].log2() + 1)
    magnitudes = torch.cat([marks, *neighbours, extremes, between])
    return torch.cat([magnitudes, -magnitudes])


def same_bits(a, b):
    """Unlike equality, tells -0 from 0."""
    return torch.equal(a.cpu().view(torch.int32), b.view(torch.int32))


@pytest.mark.parametrize("format", [*SPLITS, "nvfp4"])
def test_casts_match_the_definition(format, device):
    table = value_table(format).float()
    codes = torch.arange(len(table), dtype=torch.uint8, device=device)
    assert same_bits(fpx.decode(codes, format), table)
    values = hard_values(format)
    assert torch.equal(fpx.encode(values.to(device), format).cpu(), nearest_code(values, format))


@pytest.mark.parametrize(
    ("format", "peer"),
    [
        ("fp6_e3m2", ml_dtypes.float6_e3m2fn),
        ("fp6_e2m3", ml_dtypes.float6_e2m3fn),
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_casts_match_ml_dtypes(format, peer):
    values = hard_values(format)
    theirs = values.numpy().astype(peer)
    codes = fpx.encode(values, format)
    assert torch.equal(codes, torch.from_numpy(theirs.view(np.uint8)))
    assert same_bits(fpx.decode(codes, format), torch.from_numpy(theirs.astype(np.float32)))


@pytest.mark.skipif(not TORCHAO_SWEEP.exists(), reason="needs torchao's results in ../shared")
def test_casts_match_torchao():
    sweep = load_file(TORCHAO_SWEEP)
    for format in SPLITS:
        values, codes, table = (sweep[f"{format[4:]}.{key}"] for key in ("input", "code", "table"))
        assert torch.equal(fpx.encode(values, format), codes), format
        assert same_bits(fpx.decode(torch.arange(len(table)).byte(), format), table), format


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape_and_stride(dtype, device):
    base = (10 * torch.randn(301, 3, 129, device=device)).to(dtype).requires_grad_()
    table = value_table("fp6_e3m2").float().to(device)
    for x in (base, base[0, 0, 0], base[:0], base.permute(2, 0, 1), base[1:, :, 1::2]):
        expected = nearest_code(x.detach(), "fp6_e3m2")
        assert torch.equal(fpx.encode(x, "fp6_e3m2"), expected)
        assert torch.equal(fpx.decode(expected, "fp6_e3m2"), table[expected.long()])
    codes = nearest_code(base.detach(), "fp6_e3m2")[1:, 1, ::2].T
    assert torch.equal(fpx.decode(codes, "fp6_e3m2"), table[codes.long()])


@pytest.mark.parametrize(
    ("name", "format"),
    [("fp6", "fp6_e3m2"), ("FP5", "fp5_e2m2"), ("fp4", "fp4_e2m1"), ("FP6_E2M3", "fp6_e2m3")],
)
def test_short_and_upper_case_names(name, format):
    values = hard_values(format)
    codes = fpx.encode(values, name)
    assert torch.equal(codes, nearest_code(values, format))
    assert torch.equal(fpx.decode(codes, name).double(), value_table(format)[codes.long()])


@pytest.mark.parametrize(
    ("cast", "argument", "format", "cause"),
    [
        ("encode", torch.tensor([1, torch.nan]), "fp6", "NaN, which has no code in fp6_e3m2"),
        ("encode", torch.ones(2, dtype=torch.float64), "fp6", "unsupported dtype torch.float64"),
        ("encode", torch.ones(2), "fp6_e3m3", "unknown format .fp6_e3m3.; the formats are"),
        ("encode", torch.ones(2), 6, "a format is a name"),
        ("encode", [1.0], "fp6", "x must be a tensor, not list"),
        ("decode", [1], "fp6", "codes must be a tensor, not list"),
        ("decode", torch.ones(2), "fp6", "codes must be uint8, not torch.float32"),
        ("decode", torch.tensor([64]).byte(), "fp6", "64 is no code of fp6_e3m2"),
    ],
)
def test_bad_input_names_its_cause(cast, argument, format, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(fpx, cast)(argument, format)


@pytest.mark.usefixtures("fresh_dynamo")
def test_casts_compile_into_one_graph(device):
    @torch.compile(backend="fpx", fullgraph=True, dynamic=True)
    def round_trip(x, format):
        codes = fpx.encode(x.T, format)
        return codes, fpx.decode(codes, format)

    for name, format in (("FP6", "fp6_e3m2"), ("fp5_e3m1", "fp5_e3m1")):
        x = 10 * torch.randn(5, 7, device=device)
        codes, values = round_trip(x, name)
        assert torch.equal(codes, nearest_code(x.T, format))
        assert torch.equal(values.double().cpu(), value_table(format)[codes.long().cpu()])
