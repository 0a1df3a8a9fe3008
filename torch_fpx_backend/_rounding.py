"""Chooses the scales and codes of one weight."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._native import core
from ._ops import packed_shape

# Rows are taken a batch at a time, so that the float32 temporaries stay small.
_BATCH_ELEMENTS = 1 << 22
_E4M3_RANGE = (2.0**-9, 448.0)
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny

# Multiples of the scale that maps the largest weight to the largest code. One octave holds every
# way that the grid can fall, and below 1 the largest weights are clipped.
_SEARCH_FACTORS = (1.0, *(2 ** (step / 16) for step in range(-6, 16) if step != 0))


@dataclass(frozen=True)
class RoundedWeight:
    codes: Tensor  # packed
    scales: Tensor  # float32, one a row
    squared_error: float
    squared_norm: float


def row_batches(weight: Tensor) -> Iterator[slice]:
    rows, depth = weight.shape
    step = max(1, _BATCH_ELEMENTS // max(1, depth) // core.TILE_ROWS) * core.TILE_ROWS
    return (slice(first, first + step) for first in range(0, rows, step))


def largest_magnitude(weight: Tensor) -> Tensor:
    """As float32, with no temporary of the weight's size. NaN if the weight holds one."""
    lowest, highest = weight.aminmax()
    return torch.maximum(-lowest, highest).float()


def round_weight(weight: Tensor, format: core.Format, search: bool) -> RoundedWeight:
    """Quantize a finite, non-empty [N, K] weight on its own device."""
    rows, depth = weight.shape
    packed = weight.new_empty(packed_shape(format.name, rows, depth), dtype=torch.uint8)
    scales = weight.new_empty(rows, dtype=torch.float32)
    sums = weight.new_zeros(2, dtype=torch.float64)
    # Errors are summed in this unit, so that their squares neither overflow nor vanish.
    unit = largest_magnitude(weight).clamp(min=_SMALLEST_SCALE)
    global_scale = None
    if format.block_size is not None:
        global_scale = _scale_down(unit, format.largest * _E4M3_RANGE[1])

    for batch in row_batches(weight):
        groups = _split_into_groups(weight[batch].float(), format.block_size or depth)
        rounder = _Rounder(groups, format, global_scale, unit)
        chosen = rounder.search(torch.finfo(weight.dtype).max) if search else rounder.scales(1.0)
        codes, values = rounder.round(chosen)
        block_scales = None
        if global_scale is None:
            scales[batch] = chosen.flatten()
        else:
            scales[batch] = global_scale
            block_scales = chosen.squeeze(-1).to(torch.float8_e4m3fn).view(torch.uint8)
        tiles = torch.ops.fpx.pack(codes.flatten(1)[:, :depth], block_scales, format.name)
        packed[batch.start // core.TILE_ROWS : batch.stop // core.TILE_ROWS] = tiles
        sums += torch.stack([rounder.errors(values).sum(), (groups / unit).square().sum()])

    squared_error, squared_norm = (sums * unit.double().square()).tolist()
    return RoundedWeight(packed, scales, squared_error, squared_norm)


def _scale_down(magnitude: Tensor, largest_code: float) -> Tensor:
    # A tensor divisor: by a Python number a GPU multiplies by the reciprocal, and a CPU divides.
    scale = magnitude / torch.full_like(magnitude, largest_code)
    # Rounded up, the largest code could come back as infinity.
    overflows = (scale * largest_code).isinf()
    return torch.where(overflows, scale * (1 - 2**-22), scale).clamp(min=_SMALLEST_SCALE)


def _split_into_groups(rows: Tensor, size: int) -> Tensor:
    if rows.shape[1] % size:
        rows = pad(rows, (0, -rows.shape[1] % size))
    return rows.reshape(len(rows), -1, size)


@dataclass(frozen=True)
class _Rounder:
    """Rounds [rows, groups, size] values that have one scale a group."""

    groups: Tensor
    format: core.Format
    global_scale: Tensor | None  # where there is one, a group's scale is an E4M3 multiple of it
    unit: Tensor

    def scales(self, factor: float) -> Tensor:
        magnitudes = self.groups.abs().amax(-1, keepdim=True)
        scales = _scale_down(magnitudes, self.format.largest / factor)
        if self.global_scale is None:
            return scales
        multiples = torch.where(magnitudes > 0, scales / self.global_scale, 0)
        return multiples.clamp(*_E4M3_RANGE).to(torch.float8_e4m3fn).float()

    def round(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and the weights that they stand for."""
        if self.global_scale is not None:
            scales = scales * self.global_scale
        codes = torch.ops.fpx.encode(self.groups / scales, self.format.name)
        return codes, torch.ops.fpx.decode(codes, self.format.name).mul_(scales)

    def errors(self, values: Tensor) -> Tensor:
        """Each group's squared error."""
        return (values - self.groups).div_(self.unit).square_().sum(-1, keepdim=True)

    def search(self, limit: float) -> Tensor:
        """The best scales that round no weight up past `limit`, where its dtype overflows."""
        best = self.scales(_SEARCH_FACTORS[0])
        least = self.errors(self.round(best)[1])
        for factor in _SEARCH_FACTORS[1:]:
            scales = self.scales(factor)
            _, values = self.round(scales)
            errors = self.errors(values)
            better = (errors < least) & (values.abs().amax(-1, keepdim=True) <= limit)
            best = torch.where(better, scales, best)
            least = torch.where(better, errors, least)
        return best
