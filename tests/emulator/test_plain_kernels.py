"""The kernels that all AMD families share, in both wave sizes: dequantize and the conversions."""

import pytest
import torch
from emulator.launch import Kernel
from support.linear_case import LinearCase
from support.reference import nearest_code, value_table
from support.vendor_kernels import dequantize_fields

from torch_fpx_backend._native import core


@pytest.mark.parametrize(
    ("target", "format", "dtype", "rows", "depth"),
    [
        ("gfx1030", "fp6_e3m2", "float16", 37, 328),
        ("gfx1100", "nvfp4", "bfloat16", 21, 131),
        ("gfx1201", "fp7_e6m0", "float32", 16, 128),
        ("gfx90a", "nvfp4", "float16", 48, 256),
        ("gfx950", "fp6_e2m3", "bfloat16", 5, 77),
        ("gfx942", "int4_g32_f32_offset", "float32", 19, 200),
        ("gfx1100", "int4_g128_zp", "float16", 19, 200),
        ("gfx1201", "mxfp8_e5m2", "bfloat16", 19, 200),
        ("gfx1030", "fp8_e4m3fnuz", "float16", 19, 200),
        ("gfx1030", "q4_k", "float32", 19, 200),
        ("gfx942", "nf4_dq", "float32", 19, 200),
        ("gfx942", "nf4_g64_f32", "float32", 19, 200),
        ("gfx1100", "in place fpx6", "float16", 64, 192),
        ("gfx942", "in place nvfp4", "bfloat16", 37, 208),
        ("gfx90a", "in place int8 groups", "float32", 37, 131),
        ("gfx1201", "in place tinygemm", "bfloat16", 21, 160),
    ],
)
def test_dequantize(emulator, target, format, dtype, rows, depth):
    linear = LinearCase(format, dtype, 1, [rows], depth)
    (case,) = linear.segments
    source = core.emit_dequantize(linear.problem, core.Target(target))
    out = torch.full((rows, depth), torch.nan, dtype=getattr(torch, dtype))
    arguments = dequantize_fields(linear, [out])
    emulator.launch(Kernel.generated(source), source.grid(rows), arguments, ["out"])
    info = torch.finfo(out.dtype)
    rounding, float32_products = info.eps / 2, 2**-22
    torch.testing.assert_close(
        out.double(), case.weight, rtol=rounding + float32_products, atol=rounding * info.tiny
    )


def convert(emulator, conversion, format, target, arguments):
    """Two blocks are too few for any test's items, so the kernel has to stride."""
    source = core.emit_conversion(conversion, core.find_format(format), core.Target(target))
    emulator.launch(Kernel.generated(source), (2, 1), arguments, ["out"])


@pytest.mark.parametrize(("target", "format"), [("gfx1100", "fp6_e3m2"), ("gfx942", "fp5_e1m3")])
def test_encode_and_decode(emulator, target, format):
    table = value_table(format)
    ties = (table[1:] + table[:-1]) / 2
    values = torch.cat([table, ties, torch.randn(13000) * table.max() / 2]).float()
    codes = torch.full_like(values, 0xFF, dtype=torch.uint8)
    arguments = {"in": values, "out": codes, "count": len(values)}
    convert(emulator, core.Kind.encode, format, target, arguments)
    assert torch.equal(codes, nearest_code(values, format))

    decoded = torch.full_like(values, torch.nan)
    arguments = {"in": codes, "out": decoded, "count": len(values)}
    convert(emulator, core.Kind.decode, format, target, arguments)
    assert torch.equal(decoded.double(), table[codes.long()])


@pytest.mark.parametrize(
    ("target", "format"),
    [
        ("gfx1100", "nvfp4"),
        ("gfx942", "fp5_e2m2"),
        ("gfx942", "nf4_dq"),
        ("gfx1100", "int2_g32_zp4"),
    ],
)
def test_pack_gives_the_bytes_that_the_cpu_does(emulator, target, format):
    rows, depth = 37, 300
    codes = torch.randint(len(value_table(format)), (rows, depth), dtype=torch.uint8)
    scales = shifts = None
    if width := {"nvfp4": 19, "nf4_dq": 24}.get(format):
        scales = torch.randint(0x7F, (rows, width), dtype=torch.uint8)
    elif "_zp" in format:
        scales, shifts = torch.randn(rows, 10).half(), torch.randint(-2, 3, (rows, 10)).byte()
    expected = torch.ops.fpx.pack(codes, scales, format, shifts)
    out = ~expected
    arguments = {
        "codes": codes,
        "block scales": scales,
        "shifts": shifts,
        "out": out,
        "rows": rows,
        "depth": depth,
    }
    convert(emulator, core.Kind.pack, format, target, arguments)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("target", "dtype"), [("gfx1100", "float16"), ("gfx942", "float32")])
@pytest.mark.parametrize(
    ("m", "k", "stride", "start"),
    [(11, 300, 305, 0), (3, 304, 312, 1), (3, 8, 8, 0), (3, 304, 312, 0), (2, 16392, 16400, 0)],
)
def test_columns_are_permuted_and_restored(emulator, target, dtype, m, k, stride, start):
    x = torch.randn(m, stride).to(getattr(torch, dtype))[:, start : start + k]
    order = torch.randperm(k)
    stored = torch.nn.functional.pad(order ^ torch.arange(k), (0, -k % core.TILE_K)).int()
    kernel = Kernel.generated(core.emit_permute(dtype, core.Target(target)))
    for restores, expected in enumerate([x[:, order], x[:, order.argsort()]]):
        out = torch.full((m, k), torch.nan, dtype=x.dtype)
        arguments = {"in": x, "stride": stride, "out": out, "order": stored}
        emulator.launch(kernel, (2, 1), arguments | {"m": m, "k": k, "back": restores}, ["out"])
        assert torch.equal(out, expected)
