import pytest
import torch
from emulator.launch import Kernel
from support.linear_case import float_bits
from support.rounded_tokens import NormCase, check_rounded, random_parts

from torch_fpx_backend._native import core
from torch_fpx_backend._ops import dtype_name


def run(emulator, target, rounded, parts, words="", operands=(), epsilon=0.0):
    """The codes, the scales and, after a norm, the values."""
    widths, tokens, dtype = [part.shape[1] for part in parts], len(parts[0]), parts[0].dtype
    codes = torch.full((tokens, sum(widths)), 0x55, dtype=torch.uint8).view(getattr(torch, rounded))
    outputs = {"codes": codes, "scales": torch.full((tokens,), torch.nan)}
    fields = {**outputs, "tokens": tokens}
    for i in range(core.MAX_TOKEN_PARTS):
        part = parts[i] if i < len(parts) else None
        fields |= {f"part {i}": part, f"stride {i}": 0 if part is None else part.stride(0)}
    if words:
        outputs["values"] = torch.full(codes.shape, torch.nan, dtype=dtype)
    fields["epsilon"] = float_bits(epsilon)
    fields["values"] = outputs.get("values")
    for i in range(core.MAX_NORM_STEPS):
        rows = operands[i] if i < len(operands) else None
        sizes = (0, 0) if rows is None else (rows.stride(0), tokens // len(rows))
        fields |= {f"operand {i}": rows, f"its stride {i}": sizes[0], f"its run {i}": sizes[1]}
    problem = (dtype_name(dtype), widths, rounded)
    source = core.emit_round_tokens(*problem, core.Target(target), words, bool(words))
    # Too few blocks, so that the kernel has to stride.
    emulator.launch(Kernel.generated(source), (2, 1), fields, [*outputs])
    return outputs.values()


@pytest.mark.parametrize(
    ("target", "dtype", "rounded", "widths"),
    [
        ("gfx942", "bfloat16", "float8_e4m3fnuz", [48, 8192, 16]),
        ("gfx1201", "float16", "float8_e4m3fn", [1296]),
        ("gfx1100", "float32", "int8", [16, 32]),
    ],
)
def test_parts_are_joined_and_rounded(emulator, target, dtype, rounded, widths):
    parts = random_parts(3, widths, getattr(torch, dtype))
    check_rounded(parts, *run(emulator, target, rounded, parts))


@pytest.mark.parametrize(
    ("target", "rounded", "words", "width"),
    [
        ("gfx1201", "float8_e4m3fn", "layer multiply add modulate add", 1296),
        ("gfx90a", "int8", "rms multiply", 8208),
    ],
)
def test_a_norm_comes_first(emulator, target, rounded, words, width):
    case = NormCase(words, width, torch.bfloat16)
    case.check(*run(emulator, target, rounded, [case.x], words, case.operands, case.EPSILON))
