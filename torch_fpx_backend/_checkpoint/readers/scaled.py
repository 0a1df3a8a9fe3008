"""Reads fp8 weights, with scales for the tensor, a row, a group or a block."""

import torch
from torch import Tensor

from ..._foreign.codes import Codes
from ..._formats.elements import FLOATS, FP8_ELEMENTS
from ..._native import core
from ..other_tensors import SCALE_NAMES
from ..schemes import ROW, TENSOR, USUAL_BLOCK
from .microscaled import block_scales, check_e8m0
from .stored_weight import StoredWeight, ceil_div, round_up

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)

Block = tuple[int, int]


def read_fp8(weight: StoredWeight) -> Codes:
    codes = weight.take("weight", *FP8_ELEMENTS, torch.uint8)
    format = FP8_ELEMENTS.get(codes.dtype, weight.scheme.element)
    if format not in FP8_ELEMENTS.values():
        raise ValueError("its weight is uint8, and nothing says which 8-bit float that is")
    assert format is not None
    weight.check_element(format)
    codes = codes.view(torch.uint8)
    is_comfy_mx = weight.conventions.producer == "comfyui" and weight.scheme.block == (1, 32)
    if is_comfy_mx and codes.shape == (round_up(weight.size_n, 32), round_up(weight.size_k, 32)):
        codes = weight.crop(codes)
    weight.check_shape("weight", codes, weight.size_n, weight.size_k)
    name = next((name for name in SCALE_NAMES if name in weight.parts), None)
    if name is None and weight.conventions.allows_unscaled:
        return Codes.of(format, weight.size_k, codes, codes.new_ones(len(codes), 1).float())
    name = name or "weight_scale"
    scales = weight.take(name, *FLOATS, *_E8M0)
    swizzled = weight.conventions.request.swizzled
    if scales.dtype in _E8M0 and (is_comfy_mx if swizzled is None else swizzled):
        scales = block_scales(weight, scales.view(torch.uint8), weight.size_n, 32, swizzled=True)
    if scales.dim() == 4 and scales.shape[1] == scales.shape[3] == 1:  # ModelOpt's blocks
        scales = scales[:, 0, :, 0]
    usual = [USUAL_BLOCK] if name == "weight_scale_inv" else [ROW, USUAL_BLOCK]
    block = find_block(weight, name, scales, usual)
    if scales.dtype in _E8M0:
        exponents = scales.view(torch.uint8)
        check_e8m0(exponents)
        if block[0] == 1 and (mx := core.format_with(format, "e8m0", block[1])):
            return Codes.of(mx.name, block[1], codes, by_row(weight, exponents, block))
        if scales.dtype == torch.uint8 and block in (TENSOR, ROW):
            raise ValueError(f"its {name} must be floats, not uint8")
        scales = exponents.view(torch.float8_e8m0fnu).float()
    return Codes.of(format, block[1] or weight.size_k, codes, by_row(weight, scales, block))


def by_row(weight: StoredWeight, values: Tensor, block: Block) -> Tensor:
    """[N, groups], from one value for each block."""
    rows = torch.arange(weight.size_n, device=values.device) // (block[0] or weight.size_n)
    return values.reshape(grid_of(weight, block))[rows]


def grid_of(weight: StoredWeight, block: Block) -> Block:
    block_n, block_k = block[0] or weight.size_n, block[1] or weight.size_k
    return ceil_div(weight.size_n, block_n), ceil_div(weight.size_k, block_k)


def find_block(weight: StoredWeight, name: str, scales: Tensor, usual: list[Block]) -> Block:
    """The config's block, or else the only usual one that gives the scales their shape."""

    def fits(block: Block) -> bool:
        grid = grid_of(weight, block)
        if grid == (1, 1):
            return scales.numel() == 1
        return scales.shape == grid or (block == ROW and scales.shape == (weight.size_n,))

    if (block := weight.scheme.block) is not None:
        if not fits(block):
            raise weight.misfit(name, scales, f"{[*grid_of(weight, block)]}, by the config")
        return block
    # A weight_scale_inv is a grid of blocks, and one of 1 by 1 must fit like any other.
    if scales.numel() == 1 and (scales.dim() < 2 or name != "weight_scale_inv"):
        return TENSOR
    # One scale along a dimension means the same for every block size.
    found = [block for block in usual if fits(block)]
    if not found:
        shapes = " or ".join(dict.fromkeys(str([*grid_of(weight, block)]) for block in usual))
        raise weight.misfit(name, scales, f"[1] or {shapes}, unless a config says otherwise")
    if len({block[1] for block in found}) > 1 and scales.shape[-1] > 1 and scales.dim() == 2:
        sizes = " or ".join(str(block[1]) for block in found)
        raise ValueError(f"its groups could be of {sizes}; put the config.json beside the file")
    return found[0]
