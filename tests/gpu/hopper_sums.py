"""How Hopper adds products of 8-bit floats, in float64.

An instruction adds 32 products to a sum. It cuts every term to 14 bits at the largest term's
exponent, and the result at its own. Such errors add up, so no small allowance covers them.
"""

import itertools

import torch
from support.reference import value_table

from torch_fpx_backend._native import core

NO_EXPONENT = -200


def exponents(values, smallest_normal=2.0**NO_EXPONENT):
    of_magnitudes = values.abs().clamp(min=smallest_normal).frexp().exponent - 1
    return of_magnitudes.where(values != 0, NO_EXPONENT)


def cut(values, exponent):
    unit = ((exponent.long() - 13 + 1023) << 52).view(torch.float64)
    return (values / unit).trunc() * unit


def short_sums(x, weight, smallest_normal_weight):
    sums = x.new_zeros(len(x), len(weight))
    for a, b in zip(x[:, None].split(32, 2), weight.split(32, 1), strict=True):
        of_products = exponents(a, 2.0**-6) + exponents(b, smallest_normal_weight)
        largest = of_products.amax(2).maximum(exponents(sums))
        sums = cut(a * b, largest[..., None]).sum(2) + cut(sums, largest)
        sums = cut(sums, exponents(sums))
    return sums


def cutting_errors(case, splits, device, index=0):
    """Of each sum of a LinearCase's segment, where each split of K starts a sum of its own."""
    segment, format = case.segments[index], case.description[0]
    row_scales = segment.layer.scales.view(torch.float32).double()
    x = (case.values() / case.x_scales[:, None]).float().double().to(device)
    weight = (segment.weight / row_scales[:, None]).float().double().to(device)
    smallest_normal = value_table(format)[2 ** int(format[-1])].item()
    tiles = -(-x.shape[1] // core.TILE_K)
    edges = [split * tiles // splits * core.TILE_K for split in range(splits + 1)]
    sums = sum(
        short_sums(x[:, start:end], weight[:, start:end], smallest_normal)
        for start, end in itertools.pairwise(edges)
    )
    return (sums - x @ weight.T).cpu() * case.x_scales[:, None] * row_scales
