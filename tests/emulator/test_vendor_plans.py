"""Whole plans in the emulator, with a float64 product in place of the vendor's GEMM."""

import pytest
import torch
from emulator.launch import Kernel
from support.linear_case import LinearCase
from support.vendor_kernels import DENSE, dequantize_fields, epilogue_fields

from torch_fpx_backend._native import core


def poisoned(dtype, *shape):
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((count,), 0xFF, dtype=torch.uint8).view(dtype).view(shape)


def run(emulator, case, target, label):
    plans = core.emit_plans(case.problem, core.Target(target), 4096)
    (plan,) = (plan for plan in plans if plan.label == f"vendor_gemm {label}".strip())
    dense = poisoned(case.x.dtype, plan.dense_rows, case.x.shape[1])
    biases, scales = (poisoned(dtype, plan.dense_rows) for dtype in (case.dtype, torch.float32))
    gemm_scale = poisoned(torch.float32, 1)
    outputs = case.poisoned_outputs()
    for launch in plan.launches:
        source = plan.kernels[launch.kernel]
        first, last = launch.rows[0], launch.rows[-1]
        places = slice(first.place, last.place + last.size_n)
        out = outputs[0 if case.concatenates else first.segment // case.operands]
        if launch.kind == "dequantize":
            rows = [(each.segment, each.first_row, each.size_n, each.place) for each in launch.rows]
            fields = dequantize_fields(case, (dense, biases, scales, gemm_scale), rows)
            grid = source.grid(max(each.size_n for each in launch.rows))[0], len(rows)
            emulator.launch(Kernel.generated(source), grid, fields, DENSE)
        elif launch.kind == "vendor_gemm":
            sums = case.x.double() @ dense[places].double().T
            if label == "fp8":
                sums *= case.x_scales[:, None].double() * scales[places]
            if label == "fp8 scaled afterwards":
                sums *= gemm_scale.double() ** 2
            if label in ("", "fp8"):
                sums += biases[places]
            product = sums.to(torch.int32 if label == "int8" else case.dtype)
            if (product.shape, product.dtype) == (out.shape, out.dtype):
                out.copy_(product)
        else:
            operands = product.chunk(case.operands, 1)
            others = (scales[places], biases[places], outputs[-1] if case.rounding else None)
            fields = epilogue_fields(case, operands, out, *others)
            # Too few blocks, so that the kernel has to stride.
            emulator.launch(Kernel.generated(source), (2, 1), fields, ["out", "out scales"])
    return outputs


GLU = {"rows": [48, 48], "epilogue": "swiglu", "gates": 3, "residual": True}
ROUNDED = {"rows": [1040, 1040], "epilogue": "geglu", "rounding": "float8_e4m3fnuz"}
CONCATENATED = {"rows": [48, 16, 32], "concatenates": True}


@pytest.mark.parametrize(
    ("target", "format", "dtype", "label", "shape"),
    [
        ("gfx1100", "fp6_e3m2", "float16", "", CONCATENATED),
        ("gfx90a", "int4_g32_zp", "bfloat16", "", {"rows": [37, 37, 8, 8], "epilogue": "geglu"}),
        ("gfx942", "fp6_e2m3", "bfloat16", "fp8", CONCATENATED),
        ("gfx1201", "fp6_e3m2", "float16", "fp8 scaled afterwards", GLU),
        ("gfx942", "fp8_e4m3", "float16", "fp8 scaled afterwards", CONCATENATED),
        ("gfx90a", "int8", "float16", "int8", GLU),
        ("gfx942", "fp6_e3m2", "float16", "fp8 scaled afterwards", ROUNDED),
        ("gfx1100", "int8", "float16", "", {"rows": [528], "epilogue": "gelu", "rounding": "int8"}),
        ("gfx950", "int8", "bfloat16", "int8", {"rows": [32, 16]}),
    ],
)
def test_a_plan_gives_the_right_outputs(emulator, target, format, dtype, label, shape):
    input = label and core.activation_type(label.split()[0], core.Target(target))
    case = LinearCase(format, dtype, 6, depth=208, input=input, **shape)
    case.check(run(emulator, case, target, label), not label, rounds_sums=label != "int8")


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp4_e2m1"])
def test_the_largest_unscaled_sums_fit_float16(emulator, format):
    case = LinearCase(format, "float16", 2, [16], 256, input="float8_e4m3fn")
    (segment,) = case.segments
    codes = torch.full((16, 256), 0x7E if format == "fp8_e4m3" else 7, dtype=torch.uint8)
    segment.layer.codes.data = torch.ops.fpx.pack(codes, None, format)
    largest = 448 if format == "fp8_e4m3" else 6
    scales = segment.layer.scales.view(torch.float32).double()
    segment.weight = (largest * scales)[:, None].expand(16, 256)
    case.x = torch.tensor([[448.0], [2.0**-9]]).repeat(1, 256).to(case.x.dtype)
    case.check(run(emulator, case, "gfx1201", "fp8 scaled afterwards"), rounds_sums=True)


@pytest.mark.parametrize("format", ["fp6_e3m2", "in place int8 groups"])
def test_some_rows_of_a_weight(emulator, format):
    case = LinearCase(format, "float32", 1, [100], 131)
    (segment,) = case.segments
    source = core.emit_dequantize(case.problem, core.Target("gfx1100"))
    dense, biases = poisoned(torch.float32, 40, 131), poisoned(torch.float32, 40)
    fields = dequantize_fields(case, (dense, biases), [(0, 48, 37, 2)])
    emulator.launch(Kernel.generated(source), source.grid(37), fields, DENSE)
    torch.testing.assert_close(dense[2:39].double(), segment.weight[48:85], rtol=2**-21, atol=0)
    assert torch.equal(biases[2:39], segment.layer.bias[48:85])
    assert dense[[0, 1, 39]].isnan().all()
