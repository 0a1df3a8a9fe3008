"""The arguments of the kernels around the vendor's GEMM, as names of their 64-bit fields."""

from support.linear_case import weight_data

from torch_fpx_backend._native import core

# What the dequantize kernel writes.
DENSE = ["out", "biases", "row scales", "gemm scale"]


def dequantize_fields(case, outputs, rows=None):
    """`rows` has (segment, first row, N, place) for each weight. The default is all of one."""
    fields = dict.fromkeys(DENSE) | dict(zip(DENSE, outputs, strict=False))
    rows = rows or [(0, 0, len(case.segments[0].weight), 0)]
    for i, (segment, first_row, size_n, place) in enumerate(rows):
        layer = case.segments[segment].layer
        own = {"bias": layer.bias, "first row": first_row, "rows": size_n, "place": place}
        fields |= {f"{name} {i}": value for name, value in (weight_data(layer) | own).items()}
    unused = 9 * (core.MAX_SEGMENTS - len(rows)) if len(case.segments) > 1 else 0
    return fields | {f"unused {i}": 0 for i in range(unused)}


def epilogue_fields(case, operands, out, scales=None, biases=None, out_scales=None):
    fused = dict([*case.arguments([out] * len(case.segments)).items()][3:10])
    fields = {"first": operands[0], "last": operands[-1], "out": out, "tokens": case.tokens}
    strides = {"operand stride": operands[0].stride(0), "out stride": out.stride(0)}
    others = {"scales": scales, "biases": biases, "out scales": out_scales}
    return fields | fused | strides | others
