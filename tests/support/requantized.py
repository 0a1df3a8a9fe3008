"""Weights to requantize, and what float64 says of the result."""

import torch
from support.reference import packed_layer, random_case, rotated, value_table

FORMAT_OF = {"float8_e4m3fn": "fp8_e4m3", "float8_e4m3fnuz": "fp8_e4m3fnuz", "int8": "int8"}


def random_weights(format, sizes, size_k, device="cpu"):
    """Their layers, and their values."""
    cases = [random_case(format, n, size_k, torch.float16, device, bias=False) for n in sizes]
    return [case.layer for case in cases], [case.weight for case in cases]


def code_values(tiles, dtype):
    """With the padding, by the rules of docs/file-format.md for codes of 8 bits."""
    # Step pair, quarter, row, step, and the byte's two bits, which count 1 and 8 along k.
    parts = tiles.cpu().view(*tiles.shape[:2], 4, 4, 16, 2, 2, 2)
    stored = parts.permute(0, 4, 1, 2, 5, 7, 3, 6).reshape(16 * len(tiles), -1)
    return stored.double() - 128 if dtype == "int8" else stored.view(getattr(torch, dtype)).double()


def values_of(tiles, scales, dtype):
    return code_values(tiles, dtype)[: len(scales)] * scales.cpu().view(torch.float32)[:, None]


def check_requantized(weight, tiles, scales, dtype):
    """Each code is a nearest one, each row uses its codes' range, and the padding is zero."""
    (size_n, size_k), weight = weight.shape, weight.cpu()
    padded = code_values(tiles, dtype)
    assert not padded[size_n:].any()
    assert not padded[:, size_k:].any()
    codes, scales = padded[:size_n, :size_k], scales.cpu().view(torch.float32).double()[:, None]
    peaks, is_zero = codes.abs().amax(1), ~weight.any(1)
    if dtype == "int8":
        weight, step = 16 * rotated(weight), 1
        assert (peaks == 127 * ~is_zero).all()
    else:
        limits = torch.finfo(getattr(torch, dtype))
        step = 2 ** codes.abs().clamp(min=limits.tiny).log2().floor() / 8
        assert ((peaks >= limits.max / 2) | is_zero).all()
    float32_error = 2.0**-21 * weight.abs().amax(1, True) if dtype == "int8" else 2.0**-22 * weight
    assert ((codes * scales - weight).abs() <= step / 2 * scales.abs() + float32_error.abs()).all()


def hard_weight(format, device="cpu"):
    """An MX layer of K=80, its values, and how many of its first rows are finite."""
    table = value_table(format)
    finite = table.isfinite().nonzero().flatten().byte()
    codes = finite[torch.randint(len(finite), (10, 80))]
    exponents, scales = torch.full((10, 3), 127, dtype=torch.uint8), torch.ones(10)
    codes[0] = 0
    codes[1, :32], exponents[1] = 0, torch.tensor([254, 100, 100])  # a huge scale of zeros
    codes[2] = 1  # only the smallest code
    exponents[3], scales[3] = 254, 2.0**-100
    exponents[4], scales[4] = 0, 1.3 * 2.0**100
    scales[5], scales[6] = -1e-25, 1e30
    exponents[7, 2], scales[8], scales[9] = 255, torch.nan, torch.inf
    factors = (2.0 ** (exponents.double() - 127)).repeat_interleave(32, 1)[:, :80]
    weight = table[codes.long()] * factors * scales.double()[:, None]
    layer = packed_layer(format, codes, scales, torch.float16, exponents).to(device)
    return layer, weight, 7


def check_hard_weight(weight, finite_rows, tiles, scales, dtype):
    finite = scales.cpu().view(torch.float32).isfinite()
    assert finite.tolist() == [row < finite_rows for row in range(len(weight))]
    tiles = tiles.cpu().clone()
    tiles.view(*tiles.shape[:2], 16, 16, 8)[:, :, :, finite_rows : len(weight)] = (
        0x80 if dtype == "int8" else 0
    )
    check_requantized(weight[:finite_rows], tiles, scales[:finite_rows], dtype)
