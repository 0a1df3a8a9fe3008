"""Chooses the scales of tables and of two-level formats, by weighted least squares."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._layout import pack_records
from .._native import core
from .groups import power_of_two_at_most
from .scale_rules import SMALLEST_SCALE, Scaling

# A row's peak becomes about this, which keeps its scales among float16's normal numbers.
_PEAK = 2.0**10
_STEPS = 7  # of the search, to each side
_REFINEMENTS = 2
_CELLS = 4096  # on each side of 0, in the grid from which the search takes a table's nearest value


class Fitted(NamedTuple):
    codes: Tensor
    values: Tensor  # the weights that they stand for
    row_scales: Tensor
    block_scales: Tensor  # as the pack op takes them


def is_fitted(format: core.Format) -> bool:
    return bool(format.table or format.field_bits)


def fit(groups: Tensor, size_k: int, format: core.Format, dtype: torch.dtype) -> Fitted:
    """Of [rows, groups, size] float32 values, which are 0 past `size_k`."""
    peaks = groups.abs().amax((1, 2), keepdim=True)
    row_scales = (power_of_two_at_most(peaks) / _PEAK).clamp(min=SMALLEST_SCALE)
    fitter = _Fitter(groups / row_scales, size_k, format)
    scaling = fitter.free_scaling()
    if format.field_bits:
        scaling, block_scales = fitter.in_two_levels(scaling)
    else:
        block_scales = scaling.scales.squeeze(-1).to(getattr(torch, str(format.scale_type)))
        scaling = scaling._replace(scales=block_scales.float().unsqueeze(-1))
    codes = torch.ops.fpx.encode(fitter.quotients(scaling), format.name)
    values = torch.ops.fpx.decode(codes, format.name).mul_(scaling.scales).add_(scaling.zeros)

    # No weight, and no scale, may round up to infinity.
    reach = torch.maximum(values.abs().amax(-1, keepdim=True), scaling.scales.abs())
    most = torch.finfo(dtype).max * (1 - 2**-20) / reach.amax(1, keepdim=True)
    row_scales = torch.minimum(row_scales, most)
    return Fitted(codes, values.mul_(row_scales), row_scales.flatten(), block_scales)


def _quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """0 where the divisor is, or is too small to divide by."""
    return (dividend / divisor).nan_to_num_(0, 0, 0)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


class _Fitter:
    def __init__(self, groups: Tensor, size_k: int, format: core.Format) -> None:
        self.groups, self.format = groups, format
        self.has_offsets = format.zero_kind is not None
        # An error counts for more in a large weight, so that outliers are clipped less.
        self.importance = groups.abs() + groups.square().mean(-1, keepdim=True).sqrt()
        self.importance.flatten(1)[:, size_k:] = 0
        self.total = _sum(self.importance)
        self.mean = _quotient(_sum(self.importance * groups), self.total)

    @cached_property
    def grid(self) -> Tensor:
        reach, name = self.format.lowest, self.format.name
        points = (
            torch.arange(-_CELLS, _CELLS + 1, device=self.groups.device) * (-reach / _CELLS)
        ).float()
        values: Tensor = torch.ops.fpx.decode(torch.ops.fpx.encode(points, name), name)
        return values

    def quotients(self, scaling: Scaling) -> Tensor:
        inverses = _quotient(torch.ones_like(scaling.scales), scaling.scales)
        return (self.groups - scaling.zeros if self.has_offsets else self.groups) * inverses

    def nearest(self, scaling: Scaling) -> Tensor:
        """The values of the nearest codes."""
        format, quotients = self.format, self.quotients(scaling)
        if format.is_integer:
            return quotients.round_().clamp_(format.lowest, format.largest)
        cells = quotients.mul_(_CELLS / -format.lowest).add_(_CELLS + 0.5).clamp_(0, 2 * _CELLS)
        return self.grid.index_select(0, cells.int().flatten()).view_as(cells)

    def errors(self, values: Tensor, scaling: Scaling) -> Tensor:
        changes = torch.addcmul(scaling.zeros, values, scaling.scales).sub_(self.groups)
        return _sum(changes.square_().mul_(self.importance))

    def least_squares(self, values: Tensor) -> Scaling:
        """The best for these codes. An offset is never positive, as a minimum has no sign."""
        weighted = self.importance * values
        products, squares = _sum(weighted * self.groups), _sum(weighted * values)
        through_zero = _quotient(products, squares)
        if not self.has_offsets:
            return Scaling(through_zero, torch.zeros_like(through_zero))
        sums = _sum(weighted)
        mean = _quotient(sums, self.total)
        scales = _quotient(products - sums * self.mean, squares - sums * mean).clamp_(min=0)
        offsets = self.mean - scales * mean
        return Scaling(
            torch.where(offsets > 0, through_zero.clamp(min=0), scales), offsets.clamp(max=0)
        )

    def starts(self) -> Iterator[Scaling]:
        """They put a group's extremes at or near the outermost codes."""
        format = self.format
        lows = self.groups.amin(-1, keepdim=True).clamp(max=0)
        highs = self.groups.amax(-1, keepdim=True).clamp(min=0)
        peaks = torch.where(highs > -lows, highs, lows)
        # Integers move by up to one code, and a table by about its outermost gap.
        reach = 1 if format.is_integer else -format.lowest / 8
        for shift in (reach * step / _STEPS for step in range(-_STEPS, _STEPS + 1)):
            if self.has_offsets:
                yield Scaling((highs - lows) / (format.largest + shift), lows)
                continue
            yield Scaling(peaks / (format.lowest + shift), torch.zeros_like(peaks))
            if format.table:
                yield Scaling(peaks / (format.largest + shift), torch.zeros_like(peaks))

    def free_scaling(self) -> Scaling:
        """With scales and offsets of any value."""
        best = Scaling(torch.zeros_like(self.total), torch.zeros_like(self.total))
        least = torch.full_like(self.total, torch.inf)
        for start in [*self.starts(), *[None] * _REFINEMENTS]:
            values = self.nearest(start or best)
            scaling = self.least_squares(values)
            errors = self.errors(values, scaling)
            is_better = errors < least
            best = Scaling(*map(torch.where, (is_better,) * 2, scaling, best))
            least = torch.where(is_better, errors, least)
        return best

    def in_two_levels(self, free: Scaling) -> tuple[Scaling, Tensor]:
        """The best scaling near that one which the format can store, and its records."""
        count, per_tile = self.groups.shape[1], core.TILE_K // self.groups.shape[2]
        span = 1 << self.format.field_bits
        lowest, highest = (0, span - 1) if self.has_offsets else (-span // 2, span // 2 - 1)
        supers, factors, centres = [], [], []
        for term in (free.scales, -free.zeros)[: 1 + self.has_offsets]:
            by_tile = pad(term.squeeze(-1), (0, -count % per_tile)).unflatten(1, (-1, per_tile))
            peaks = by_tile.gather(-1, by_tile.abs().argmax(-1, keepdim=True)).squeeze(-1)
            supers.append((peaks / (lowest or highest)).half())
            factors.append(supers[-1].float().repeat_interleave(per_tile, 1)[:, :count, None])
            centres.append(_quotient(term, factors[-1]).round())

        def scaling_of(fields: list[Tensor]) -> Scaling:
            scales, *minimums = (a * b for a, b in zip(fields, factors, strict=True))
            return Scaling(scales, -minimums[0] if minimums else torch.zeros_like(scales))

        best = [each.clamp(lowest, highest) for each in centres]
        least = torch.full_like(self.total, torch.inf)
        for steps in itertools.product((0, -1, 1), repeat=len(centres)):
            fields = [(a + b).clamp(lowest, highest) for a, b in zip(centres, steps, strict=True)]
            errors = self.errors(self.nearest(scaling_of(fields)), scaling_of(fields))
            is_better = errors < least
            best = [torch.where(is_better, *pair) for pair in zip(fields, best, strict=True)]
            least = torch.where(is_better, errors, least)
        integers = [pad(each.squeeze(-1), (0, -count % per_tile)).int() for each in best]
        return scaling_of(best), pack_records(integers, supers, self.format)
