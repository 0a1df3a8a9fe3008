"""Reads integers: packed as compressed-tensors does, or in bytes as ModelOpt and ComfyUI do too."""

import torch
from torch import Tensor

from ..._foreign.codes import Codes, bit_fields
from ..._formats.elements import FLOATS
from ..schemes import ROW
from .scaled import Block, by_row, find_block, grid_of
from .stored_weight import WIDTHS, StoredWeight, ceil_div


def read_integers(weight: StoredWeight) -> Codes:
    scales = weight.take("weight_scale", *FLOATS)
    block = find_block(weight, "weight_scale", scales, [ROW, *_groups(weight, scales)])
    if "weight_packed" in weight.parts:
        weight.check_producer("a packed integer weight", "compressed-tensors")
        words = weight.take("weight_packed", torch.int32)
        bits, crosses = _packing(weight, words)
        codes = weight.crop(_fields(words, bits, crosses))
    else:
        weight.check_producer("an integer weight", "compressed-tensors", "modelopt", "comfyui")
        codes = weight.take("weight", torch.int8)
        weight.check_shape("weight", codes, weight.size_n, weight.size_k)
        bits, crosses = weight.scheme.bits or 8, True
    weight.check_element(f"int{bits}")
    size = block[1] or weight.size_k
    indices = _take_group_indices(weight, size)
    points = _take_zero_points(weight, grid_of(weight, block), bits, crosses)
    points = None if points is None else by_row(weight, points, block)
    scales = by_row(weight, scales, block)
    return Codes.of(f"int{bits}", size, codes, scales, indices, zero_points=points)


def _groups(weight: StoredWeight, scales: Tensor) -> list[Block]:
    """Equal groups, or a power of two with a short group at the end."""
    count = scales.shape[1] if scales.dim() == 2 else 0
    if count < 2:
        return []
    sizes = {2**power for power in range(4, 13) if ceil_div(weight.size_k, 2**power) == count}
    if weight.size_k % count == 0:
        sizes.add(weight.size_k // count)
    return [(1, size) for size in sorted(sizes)]


def _count_words(count: int, bits: int, crosses: bool) -> int:
    return ceil_div(count * bits, 32) if crosses else ceil_div(count, 32 // bits)


def _packing(weight: StoredWeight, words: Tensor) -> tuple[int, bool]:
    """The width of a field, and whether fields cross words, as they did not in version 0.14."""
    shapes = {
        (bits, crosses): (weight.size_n, _count_words(weight.size_k, bits, crosses))
        for bits in WIDTHS
        for crosses in ((True, False) if 32 % bits else (True,))
    }
    widths = [weight.scheme.bits] if weight.scheme.bits else [4, 8]
    found = [key for key, shape in shapes.items() if words.shape == shape]
    # Without a config only the usual widths are taken, and only where no other one fits.
    found = [(bits, c) for bits, c in found if bits in widths or (c and not weight.scheme.bits)]
    if len(found) > 1:
        raise ValueError("its shape fits several packings; put the config.json beside the file")
    if not found or found[0][0] not in widths:
        needed = " or ".join(f"{[*shapes[bits, True]]} for int{bits}" for bits in widths)
        raise weight.misfit("weight_packed", words, needed)
    return found[0]


def _fields(words: Tensor, bits: int, crosses: bool) -> Tensor:
    """They are stored with half their range added."""
    if crosses:
        return bit_fields(words, bits)
    return bit_fields(words.reshape(-1, 1), bits).reshape(len(words), -1)


def _take_zero_points(weight: StoredWeight, grid: Block, bits: int, crosses: bool) -> Tensor | None:
    """Unsigned."""
    name, middle = "weight_zero_point", 1 << bits - 1
    if name not in weight.parts and weight.scheme.symmetric is not False:
        return None
    points = weight.take(name, torch.int32, torch.int8)
    if points.dtype == torch.int32:
        weight.check_shape(name, points, _count_words(grid[0], bits, crosses), grid[1])
        points = _fields(points.T, bits, crosses).T[: grid[0]].short()
    else:
        points = points.short() + middle
        points = points.reshape(grid) if points.numel() == 1 and grid == (1, 1) else points
    weight.check_shape(name, points, *grid)
    if weight.scheme.symmetric and (points != middle).any():
        raise ValueError("the config says that it is symmetric, but it has zero points")
    return points


def _take_group_indices(weight: StoredWeight, size: int) -> Tensor | None:
    indices = weight.take_group_indices("weight_g_idx", "g_idx")
    # compressed-tensors leaves -1 where nothing was reordered.
    is_unset = indices is not None and (indices == -1).all()
    return None if is_unset else weight.unless_in_order("weight_g_idx", indices, size)
