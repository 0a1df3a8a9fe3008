import ml_dtypes
import numpy as np
import pytest
import torch
from support.outside_files import golden
from support.reference import DTYPES, SPLITS, nearest_code, value_table
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fpx_backend as fpx

FLOAT8 = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


def hard_values(format):
    return values_around(value_table(format).chunk(2)[0].float())


def values_around(grid):
    """Each value and each tie, their float32 neighbours, the extremes, and values in between."""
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


@pytest.mark.parametrize("format", FLOAT8)
def test_8_bit_floats_match_ml_dtypes(format, device):
    table = torch.from_numpy(np.arange(256, dtype=np.uint8).view(FLOAT8[format]).astype("float32"))
    decoded = fpx.decode(torch.arange(256, device=device).byte(), format).cpu()
    assert torch.equal(decoded.isnan(), table.isnan())
    assert same_bits(decoded[~table.isnan()], table[~table.isnan()])

    grid = table[:128][table[:128].isfinite()]
    values = values_around(grid)
    # Beyond the range they give NaN or infinity, and we saturate.
    theirs = values.clamp(-grid[-1], grid[-1]).numpy().astype(FLOAT8[format]).view(np.uint8)
    assert torch.equal(fpx.encode(values.to(device), format).cpu(), torch.from_numpy(theirs))
    nans = torch.tensor([torch.nan, -torch.nan], device=device)
    assert table[fpx.encode(nans, format).long().cpu()].isnan().all()


@pytest.mark.parametrize(("format", "count"), [("int4", 16), ("int8", 256)])
def test_integers_are_twos_complement(format, count, device):
    numbers = torch.arange(-count // 2, count // 2, device=device)
    assert torch.equal(fpx.decode((numbers % count).byte(), format), numbers.float())
    values = values_around(torch.arange(count // 2 + 2.0)).to(device)
    expected = values.double().round().clamp(numbers[0], numbers[-1]) % count
    assert torch.equal(fpx.encode(values, format), expected.byte())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", ["fp6_e3m2", "fp7_e6m0", "fp8_e5m2fnuz", "int8"])
def test_every_16_bit_value_has_the_code_of_its_float32(format, dtype, device):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    values = values[~values.isnan()]
    assert torch.equal(fpx.encode(values, format), fpx.encode(values.float(), format))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_one_nan_among_many_values_is_found(nan, dtype, device):
    values = torch.full((301, 129), torch.inf, device=device, dtype=dtype)
    values[200, 77] = nan
    with pytest.raises(ValueError, match="NaN, which has no code in int8"):
        fpx.encode(values.T[1::2], "int8")


@pytest.mark.parametrize(("format", "checks"), [("fp6", ["amax"]), ("fp8_e4m3", [])])
def test_a_check_costs_at_most_one_reduction(format, checks):
    values, passes = torch.randn(100, dtype=torch.float16), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if args[0].numel() > 1 and not op.is_view:
                passes.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    with Watch():
        fpx.decode(fpx.encode(values, format), format)
    assert passes == [*checks, "encode", *checks, "decode"]


def test_casts_match_torchao():
    sweep = golden("torchao_cast_sweep")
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
        ("decode", torch.tensor([16]).byte(), "int4", "16 is no code of int4"),
    ],
)
def test_bad_input_names_its_cause(cast, argument, format, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(fpx, cast)(argument, format)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("fpx", marks=pytest.mark.slow)])
def test_casts_compile_into_one_graph(backend, device):
    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def round_trip(x, format):
        codes = fpx.encode(x.T, format)
        return codes, fpx.decode(codes, format)

    for name, format in (("FP6", "fp6_e3m2"), ("fp5_e3m1", "fp5_e3m1")):
        x = 10 * torch.randn(5, 7, device=device)
        codes, values = round_trip(x, name)
        assert torch.equal(codes, nearest_code(x.T, format))
        assert torch.equal(values.double().cpu(), value_table(format)[codes.long().cpu()])


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(
    ("format", "count", "good"),
    [("fp4_e2m1", 16, [7, 12]), ("fp7_e3m3", 128, [63, 96]), ("int4", 16, [7, 14])],
)
def test_compiled_casts_mark_bad_input(format, count, good, device):
    def casts(x, codes):
        return fpx.encode(x, format), fpx.decode(codes, format)

    x = torch.tensor([torch.nan, -torch.nan, torch.inf, -2.0], device=device)
    every_byte = torch.arange(256, device=device).byte()
    codes, values = torch.compile(casts, backend="aot_eager", fullgraph=True)(x, every_byte)
    assert codes.tolist() == [255, 255, *good]
    assert torch.equal(values[:count], fpx.decode(every_byte[:count], format))
    assert values[count:].isnan().all()


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("fpx", marks=pytest.mark.slow)])
def test_a_compiled_cast_of_nan_to_int8_fails(backend):
    """On the CPU only, since a failed assertion leaves a GPU unusable."""
    encode = torch.compile(lambda x: fpx.encode(x, "int8"), backend=backend, fullgraph=True)
    x = torch.full((1 << 18,), -3.0)
    assert encode(x).view(torch.int8).eq(-3).all()
    x[-5] = torch.nan
    with pytest.raises(RuntimeError, match="NaN, which has no code in int8"):
        encode(x)


@pytest.mark.usefixtures("fresh_dynamo")
def test_one_graph_may_hold_casts_to_several_formats(device):
    def round_trips(x):
        return [fpx.decode(fpx.encode(x, name), name) for name in ("fp8_e5m2", "int4", "mxfp4")]

    x = 10 * torch.randn(5, 7, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(round_trips, backend="aot_eager", fullgraph=True)
    assert torch.equal(torch.stack(compiled(x)), torch.stack(round_trips(x)))
