import pytest
import torch
from emulator.launch import Kernel
from support.rounded_tokens import check_rounded, random_parts

from torch_fpx_backend._native import core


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
    codes = torch.full((3, sum(widths)), 0x55, dtype=torch.uint8).view(getattr(torch, rounded))
    scales = torch.full((3,), torch.nan)
    fields = {"codes": codes, "scales": scales, "tokens": 3}
    for i in range(core.MAX_TOKEN_PARTS):
        part = parts[i] if i < len(parts) else None
        fields |= {f"part {i}": part, f"stride {i}": 0 if part is None else part.stride(0)}
    source = core.emit_round_tokens(dtype, widths, rounded, core.Target(target))
    # Too few blocks, so that the kernel has to stride.
    emulator.launch(Kernel.generated(source), (2, 1), fields, ["codes", "scales"])
    check_rounded(parts, codes, scales)
