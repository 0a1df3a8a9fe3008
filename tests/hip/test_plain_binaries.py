"""The kernels around the vendor's GEMM and the conversions, compiled by hipRTC."""

import pytest
import torch
from support.linear_case import LinearCase, format_for
from support.reference import nearest_code, value_table
from support.vendor_kernels import dequantize_fields, epilogue_fields

from torch_fpx_backend._native import core


@pytest.mark.parametrize(
    ("format", "dtype", "rows", "depth"),
    [
        ("fp6_e2m3", "float16", 37, 328),
        ("nvfp4", "bfloat16", 21, 131),
        ("fp7_e6m0", "float32", 16, 128),
        ("int4_g128_zp", "float16", 19, 200),
        ("mxfp8_e5m2", "bfloat16", 19, 200),
        ("in place fpx6", "float16", 64, 192),
        ("in place nvfp4", "bfloat16", 37, 208),
        ("in place int8 groups", "float32", 37, 131),
    ],
)
def test_dequantize(amd, format, dtype, rows, depth):
    linear = LinearCase(format, dtype, 1, [rows], depth)
    (case,) = linear.segments
    source = core.emit_dequantize(linear.problem, amd.target)
    out = torch.full((rows, depth), torch.nan, dtype=linear.dtype)
    amd.run_plain(source, rows, dequantize_fields(linear, [out]))
    info = torch.finfo(out.dtype)
    rounding, float32_products = info.eps / 2, 2**-22
    torch.testing.assert_close(
        out.double(), case.weight, rtol=rounding + float32_products, atol=rounding * info.tiny
    )


@pytest.mark.parametrize(
    ("epilogue", "dtype", "rows"), [("geglu", "float16", [40, 40]), ("silu", "bfloat16", [37])]
)
def test_the_epilogue(amd, epilogue, dtype, rows):
    case = LinearCase("fp6_e2m3", dtype, 21, rows, 64, epilogue, gates=3, residual=True)
    products = [segment.expected(case.x).detach().to(case.dtype) for segment in case.segments]
    (out,) = case.poisoned_outputs()
    fields = epilogue_fields(case, products, out)
    amd.run_plain(core.emit_epilogue(case.problem, 0, amd.target), out.numel(), fields)
    case.check([out], rounds_sums=True)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_the_kernels_around_an_8_bit_gemm_pass_their_check(amd, kind):
    try:
        input = core.activation_type(kind, amd.target)
    except ValueError as error:
        pytest.skip(str(error))
    problem = core.Problem(
        format_for(kind, "fp6_e2m3"), "float16", 208, [(48, True)] * 2, "geglu", input, output=input
    )
    plans = core.emit_plans(problem, amd.target, 4096)
    sources = [source for plan in plans if plan.dense_rows for source in plan.kernels]
    sources += [core.emit_requantize(name, 208, input, amd.target) for name in ("nvfp4", "int4_zp")]
    assert {amd.gpu.find_fault(source) for source in sources} == {""}


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("fp6_e2m3", "float32"), ("fp6_e3m2", "bfloat16"), ("fp4_e2m1", "float16")],
)
def test_encode(amd, format, dtype):
    table = value_table(format)
    ties = (table[1:] + table[:-1]) / 2
    values = torch.cat([table, ties, torch.randn(9000) * table.max() / 2]).to(getattr(torch, dtype))
    codes = torch.full_like(values, 0xFF, dtype=torch.uint8)
    source = core.emit_conversion(core.Kind.encode, core.find_format(format), amd.target, dtype)
    amd.run_plain(source, len(values), {"in": values, "out": codes, "count": len(values)})
    assert torch.equal(codes, nearest_code(values, format))


@pytest.mark.parametrize("format", ["fp6_e2m3", "fp5_e1m3"])
def test_decode(amd, format):
    table = value_table(format)
    codes = torch.randint(len(table), (4099,), dtype=torch.uint8)
    values = torch.full(codes.shape, torch.nan)
    source = core.emit_conversion(core.Kind.decode, core.find_format(format), amd.target)
    amd.run_plain(source, len(codes), {"in": codes, "out": values, "count": len(codes)})
    assert torch.equal(values.double(), table[codes.long()])


@pytest.mark.parametrize("format", ["fp6_e2m3", "nvfp4"])
def test_pack_gives_the_bytes_that_the_cpu_does(amd, format):
    rows, depth = 37, 300
    codes = torch.randint(len(value_table(format)), (rows, depth), dtype=torch.uint8)
    scales = torch.randint(0x7F, (rows, 19), dtype=torch.uint8) if format == "nvfp4" else None
    expected = torch.ops.fpx.pack(codes, scales, format)
    out = ~expected
    fields = {"codes": codes, "block scales": scales, "shifts": None, "out": out}
    source = core.emit_conversion(core.Kind.pack, core.find_format(format), amd.target)
    # One block is too few for these tiles, so the kernel has to stride.
    amd.run_plain(source, 1, fields | {"rows": rows, "depth": depth})
    assert torch.equal(out, expected)
