"""Chooses the scales of tables and of two-level formats, by weighted least squares."""

import itertools
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._layout import pack_records, signed_levels
from .._native import core
from .groups import power_of_two_at_most
from .nested import nearest_levels, nested_records
from .scale_rules import SMALLEST_SCALE, Scaling, best_of

# A row's peak becomes about this, which keeps its scales among float16's normal numbers.
_PEAK = 2.0**10
_STEPS = 3  # of the search, to each side
_REACH = 3  # Storing a scale in a few bits moves the codes, so its neighbours may fit better.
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
    row_scales = fitted_row_scales(groups)
    groups = groups / row_scales
    # An error counts for more in a large weight, so that outliers are clipped less.
    importance = groups.abs() + groups.square().mean(-1, keepdim=True).sqrt()
    importance.flatten(1)[:, size_k:] = 0
    fitter = Fitter(groups, importance, format)
    scaling = fitter.free_scaling()
    if format.field_bits:
        supers = super_scales(scaling, format)
        scaling = fitter.in_two_levels(scaling, supers, _REACH)
        block_scales = records(scaling, supers, format)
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


def fitted_row_scales(groups: Tensor) -> Tensor:
    peaks = groups.abs().amax((1, 2), keepdim=True)
    return (power_of_two_at_most(peaks) / _PEAK).clamp(min=SMALLEST_SCALE)


def super_scales(free: Scaling, format: core.Format) -> list[Tensor]:
    """For each group, its tile's factor of the scales, and then that of any minimums."""
    count, per_tile = free.scales.shape[1], _groups_of_tile(format)
    lowest, highest = _field_range(format)
    supers = []
    for term in _terms(free, format):
        by_tile = pad(term.squeeze(-1), (0, -count % per_tile)).unflatten(1, (-1, per_tile))
        peaks = by_tile.gather(-1, by_tile.abs().argmax(-1, keepdim=True)).squeeze(-1)
        is_nested = format.scale_type == "nested"
        factors = (peaks.abs() if is_nested else peaks / (lowest or highest)).half().float()
        supers.append(factors.repeat_interleave(per_tile, 1)[:, :count, None])
    return supers


def records(scaling: Scaling, supers: list[Tensor], format: core.Format) -> Tensor:
    """Of a scaling that is whole multiples of these super-scales."""
    count, per_tile = scaling.scales.shape[1], _groups_of_tile(format)
    if format.scale_type == "nested":
        levels = nearest_levels(quotient(scaling.scales, supers[0])).squeeze(-1)
        peaks = supers[0][:, ::per_tile, 0]
        return nested_records(levels, peaks.half(), torch.zeros_like(peaks[:, :1]))
    fields = (each.round().squeeze(-1) for each in map(quotient, _terms(scaling, format), supers))
    integers = [pad(each, (0, -count % per_tile)).int() for each in fields]
    return pack_records(integers, [each[:, ::per_tile, 0].half() for each in supers], format)


def _terms(scaling: Scaling, format: core.Format) -> list[Tensor]:
    return [scaling.scales] if format.zero_kind is None else [scaling.scales, -scaling.zeros]


def _groups_of_tile(format: core.Format) -> int:
    return core.TILE_K // (format.group_size or core.TILE_K)


def _field_range(format: core.Format) -> tuple[int, int]:
    span = 1 << format.field_bits
    return (-span // 2, span // 2 - 1) if format.zero_kind is None else (0, span - 1)


@cache
def _grid(format: core.Format, device: torch.device) -> Tensor:
    cells = torch.arange(-_CELLS, _CELLS + 1, device=device)
    points = (cells * (-format.lowest / _CELLS)).float()
    values: Tensor = torch.ops.fpx.decode(torch.ops.fpx.encode(points, format.name), format.name)
    return values


def quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """0 where the divisor is, or is too small to divide by."""
    return (dividend / divisor).nan_to_num_(0, 0, 0)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


class Fitter:
    """For [rows, groups, size] values, each of whose errors counts by its importance."""

    def __init__(self, groups: Tensor, importance: Tensor, format: core.Format) -> None:
        self.groups, self.importance, self.format = groups, importance, format
        self.has_offsets = format.zero_kind is not None
        self.total = _sum(importance)
        self.mean = quotient(_sum(importance * groups), self.total)

    def quotients(self, scaling: Scaling) -> Tensor:
        inverses = quotient(torch.ones_like(scaling.scales), scaling.scales)
        values = self.groups - scaling.zeros if self.has_offsets else self.groups
        # A tiny scale's inverse is infinite, and zero times that would index no table.
        return (values * inverses).nan_to_num_(0)

    def nearest(self, scaling: Scaling) -> Tensor:
        """The values of the nearest codes."""
        format, quotients = self.format, self.quotients(scaling)
        if format.is_integer:
            return quotients.round_().clamp_(format.lowest, format.largest)
        cells = quotients.mul_(_CELLS / -format.lowest).add_(_CELLS + 0.5).clamp_(0, 2 * _CELLS)
        return _grid(format, cells.device).index_select(0, cells.int().flatten()).view_as(cells)

    def errors(self, values: Tensor, scaling: Scaling) -> Tensor:
        changes = torch.addcmul(scaling.zeros, values, scaling.scales).sub_(self.groups)
        return _sum(changes.square_().mul_(self.importance))

    def least_squares(self, values: Tensor) -> Scaling:
        """The best for these codes. An offset is never positive, as a minimum has no sign."""
        weighted = self.importance * values
        products, squares = _sum(weighted * self.groups), _sum(weighted * values)
        through_zero = quotient(products, squares)
        if not self.has_offsets:
            return Scaling(through_zero, torch.zeros_like(through_zero))
        sums = _sum(weighted)
        mean = quotient(sums, self.total)
        scales = quotient(products - sums * self.mean, squares - sums * mean).clamp_(min=0)
        offsets = self.mean - scales * mean
        return Scaling(
            torch.where(offsets > 0, through_zero.clamp(min=0), scales), offsets.clamp(max=0)
        )

    def refitted(self, start: Scaling) -> tuple[Tensor, ...]:
        """The errors, scales and offsets that suit the codes which this scaling gives."""
        values = self.nearest(start)
        scaling = self.least_squares(values)
        return self.errors(values, scaling), *scaling

    def free_scaling(self) -> Scaling:
        """With scales and offsets of any value."""
        format = self.format
        # The starts put a group's extremes at or near the outermost codes. Integers move by up to
        # one code, and a table by about its outermost gap.
        reach = 1 if format.is_integer else -format.lowest / 8
        shifts = [reach * step / _STEPS for step in range(-_STEPS, _STEPS + 1)]
        ends = [format.largest] if self.has_offsets else [format.lowest]
        ends += [format.largest] if format.table else []
        start = spans(self.groups, format)

        def attempt(codes: Tensor) -> tuple[Tensor, ...]:
            return self.refitted(Scaling(start.scales / codes, start.zeros))

        best = best_of([end + shift for shift in shifts for end in ends], attempt, self.groups)
        for _ in range(_REFINEMENTS):
            found = self.refitted(Scaling(*best[1:]))
            best = [*map(torch.where, (found[0] < best[0],) * 3, found, best)]
        return Scaling(*best[1:])

    def in_two_levels(self, free: Scaling, supers: list[Tensor], reach: int) -> Scaling:
        """The best whole multiples of the super-scales, within `reach` of that scaling."""
        if self.format.scale_type == "nested":  # Its levels are fine enough to take the nearest.
            levels = nearest_levels(quotient(free.scales, supers[0])).int()
            return free._replace(scales=signed_levels(levels.device)[levels] * supers[0])
        centres = [each.round_() for each in map(quotient, _terms(free, self.format), supers)]

        def attempt(steps: Tensor) -> tuple[Tensor, ...]:
            scales, *minimums = (
                (centre + step).clamp_(*_field_range(self.format)) * factor
                for centre, step, factor in zip(centres, steps.split(1, -1), supers, strict=True)
            )
            scaling = Scaling(scales, -minimums[0] if minimums else torch.zeros_like(scales))
            return self.errors(self.nearest(scaling), scaling), *scaling

        steps = [*itertools.product(sorted(range(-reach, reach + 1), key=abs), repeat=len(centres))]
        return Scaling(*best_of(steps, attempt, self.groups)[1:])


def spans(groups: Tensor, format: core.Format) -> Scaling:
    """The scaling at which a code of 1 would reach each group's extreme."""
    lows = groups.amin(-1, keepdim=True).clamp(max=0)
    highs = groups.amax(-1, keepdim=True).clamp(min=0)
    if format.zero_kind is not None:
        return Scaling(highs - lows, lows)
    return Scaling(torch.where(highs > -lows, highs, lows), torch.zeros_like(lows))
