"""Tokens to round to 8 bits, and the check of the result."""

import torch
from support.linear_case import as_rounded, unrounded

DTYPES = ["float8_e4m3fn", "float8_e4m3fnuz", "int8"]


def random_parts(tokens, widths, dtype, device="cpu"):
    """With outliers, and with NaN between the rows."""
    parts = [torch.full((tokens, n + 8), torch.nan, dtype=dtype, device=device) for n in widths]
    return [part[:, :-8].normal_().pow_(3) for part in parts]


def check_rounded(parts, codes, scales):
    values, allowed = unrounded(codes.cpu(), scales.cpu())
    expected, off = as_rounded(torch.cat(parts, 1).cpu().double(), 0, codes.dtype)
    assert ((values - expected).abs() <= allowed + off).all()
