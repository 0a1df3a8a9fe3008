"""Tokens to round to 8 bits, and the check of the result."""

import torch
from support.linear_case import as_rounded, normalized, unrounded

DTYPES = ["float8_e4m3fn", "float8_e4m3fnuz", "int8"]


def random_parts(tokens, widths, dtype, device="cpu"):
    """With outliers, and with NaN between the rows."""
    parts = [torch.full((tokens, n + 8), torch.nan, dtype=dtype, device=device) for n in widths]
    return [part[:, :-8].normal_().pow_(3) for part in parts]


def check_rounded(parts, codes, scales, allowance=0):
    values, allowed = unrounded(codes.cpu(), scales.cpu())
    expected, off = as_rounded(torch.cat(parts, 1).cpu().double(), allowance, codes.dtype)
    assert ((values - expected).abs() <= allowed + off).all()


class NormCase:
    """Six tokens with a mean, a norm, and what float64 makes of them."""

    EPSILON = 0.125

    def __init__(self, words, width, dtype, device="cpu"):
        _, *steps = words.split()
        (self.x,) = random_parts(6, [width], dtype, device)
        self.x += 3
        self.operands = [
            random_parts([1, 2, 3, 6][i], [width], dtype, device)[0].clamp_(-2, 2)
            for i in range(len(steps))
        ]
        self.expected, sizes = normalized(self.x, words, self.operands, self.EPSILON)
        self.allowance = 2.0**-20 * sizes

    def check(self, codes, scales, *kept):
        check_rounded([self.expected], codes, scales, self.allowance)
        for values in kept:
            limits = torch.finfo(values.dtype)
            allowed = self.allowance + limits.eps / 2 * (self.expected.abs() + limits.tiny)
            assert ((values.cpu() - self.expected).abs() <= allowed).all()
