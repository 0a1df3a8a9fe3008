"""Chooses the scales and codes of one weight."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._layout import order_tiles
from .._native import core
from .._ops import packed_shape
from .fitting import fit, is_fitted
from .scale_rules import SMALLEST_SCALE, ScaleRule, Scaling, best_of

# Rows are taken a batch at a time, so that the float32 temporaries stay small.
_BATCH_ELEMENTS = 1 << 22
_CACHED_ELEMENTS = 1 << 18  # for a search on the CPU, which reads them many times
# With a smaller gain than this, a new scale is as likely to harm the model as to help it.
_WORTHWHILE = 0.97


@dataclass(frozen=True)
class RoundedWeight:
    codes: Tensor  # packed
    scales: Tensor  # float32, one a row
    squared_error: float
    squared_norm: float


def row_batches(weight: Tensor, most_elements: int | None = None) -> Iterator[slice]:
    size_n, size_k = weight.shape
    elements = min(most_elements or _BATCH_ELEMENTS, _BATCH_ELEMENTS)
    step = max(1, elements // max(1, size_k) // core.TILE_N) * core.TILE_N
    return (slice(first, first + step) for first in range(0, size_n, step))


def largest_magnitude(weight: Tensor) -> Tensor:
    """As float32, with no temporary of the weight's size. NaN if the weight holds one."""
    lowest, highest = weight.aminmax()
    return torch.maximum(-lowest, highest).float()


def round_weight(
    weight: Tensor, format: core.Format, search: bool, batch_elements: int | None = None
) -> RoundedWeight:
    """Quantize a finite, non-empty [N, K] weight on its own device."""
    size_n, size_k = weight.shape
    packed = weight.new_empty(packed_shape(format.name, size_n, size_k), dtype=torch.uint8)
    scales = weight.new_empty(size_n, dtype=torch.float32)
    sums = weight.new_zeros(2, dtype=torch.float64)
    # Errors are summed in this unit, so that their squares neither overflow nor vanish.
    unit = largest_magnitude(weight).clamp(min=SMALLEST_SCALE)

    order = _by_magnitude(weight, unit, batch_elements) if format.is_permuted else None
    format = format.in_order

    if weight.is_cpu and (search or is_fitted(format)):
        batch_elements = min(batch_elements or _CACHED_ELEMENTS, _CACHED_ELEMENTS)

    for batch in row_batches(weight, batch_elements):
        rows = weight[batch] if order is None else weight[batch][:, order]
        groups = split_into_groups(rows.float(), format.group_size or size_k)
        if is_fitted(format):
            codes, values, scales[batch], block_scales = fit(groups, size_k, format, weight.dtype)
            terms: tuple[Tensor | None, ...] = (block_scales, None)
        else:
            rule = ScaleRule(groups, format, unit)
            rounder = Rounder(groups, size_k, weight.dtype, rule, unit)
            scaling = rounder.search() if search else rule.scaling()
            codes, values = rounder.round_within_dtype(scaling)
            scales[batch], terms = (stored := rule.stored(scaling))[0], stored[1:]
        tiles = torch.ops.fpx.pack(codes.flatten(1)[:, :size_k], terms[0], format.name, terms[1])
        packed[batch.start // core.TILE_N :][: len(tiles)] = tiles
        errors = _errors(values, groups, size_k, unit)
        sums += torch.stack([errors.sum(), (groups / unit).square().sum()])
    if order is not None:
        packed[-1:] = order_tiles(order, format)

    squared_error, squared_norm = (sums * unit.double().square()).tolist()
    return RoundedWeight(packed, scales, squared_error, squared_norm)


def _by_magnitude(weight: Tensor, unit: Tensor, batch_elements: int | None) -> Tensor:
    """An order of the columns in which large ones share their groups."""
    squares = weight.new_zeros(weight.shape[1], dtype=torch.float64)
    for batch in row_batches(weight, batch_elements):
        squares += (weight[batch].float() / unit).square().sum(0, dtype=torch.float64)
    return squares.argsort(stable=True)


def _errors(values: Tensor, groups: Tensor, size_k: int, unit: Tensor) -> Tensor:
    """Each group's squared error."""
    changes = (values - groups).contiguous()
    changes.flatten(1)[:, size_k:] = 0  # With an offset, 0 may have no code.
    return changes.div_(unit).square_().sum(-1, keepdim=True)


def split_into_groups(rows: Tensor, size: int) -> Tensor:
    if rows.shape[1] % size:
        rows = pad(rows, (0, -rows.shape[1] % size))
    return rows.reshape(len(rows), -1, size)


@dataclass(frozen=True)
class Rounder:
    """Rounds [rows, groups, size] values that have one scale a group."""

    groups: Tensor
    size_k: int  # past it, a row is padding
    dtype: torch.dtype  # the layer's
    rule: ScaleRule
    unit: Tensor

    def round(self, scaling: Scaling) -> tuple[Tensor, Tensor]:
        """The codes, and the weights that they stand for."""
        format = self.rule.format
        quotients = self.groups / (scaling.scales * self.rule.row_scales)
        if format.zero_kind == "zero_point":
            quotients += scaling.zeros
        elif format.zero_kind == "offset":
            quotients -= scaling.zeros / scaling.scales
        codes = torch.ops.fpx.encode(quotients, format.name)
        return codes, self.values(codes, scaling)

    def values(self, codes: Tensor, scaling: Scaling) -> Tensor:
        format = self.rule.format
        values: Tensor = torch.ops.fpx.decode(codes, format.name)
        if format.zero_kind == "offset":
            return values.mul_(scaling.scales).add_(scaling.zeros).mul_(self.rule.row_scales)
        if format.zero_kind == "zero_point":
            values -= scaling.zeros
        return values.mul_(scaling.scales * self.rule.row_scales)

    @property
    def headroom(self) -> float:
        """A kernel may fuse an offset's multiply and add, and so round a little higher."""
        return 1 + 2**-20 if self.rule.format.zero_kind == "offset" else 1

    def round_within_dtype(self, scaling: Scaling) -> tuple[Tensor, Tensor]:
        """A weight that rounds up to infinity in the layer's dtype takes the next code down."""
        codes, values = self.round(scaling)
        if (largest_magnitude(values) * self.headroom).to(self.dtype).isfinite():
            return codes, values
        format = self.rule.format
        if format.is_integer:
            outwards = values.sign() * scaling.scales.sign()
            numbers = torch.ops.fpx.decode(codes, format.name)
            inner = torch.ops.fpx.encode(numbers - outwards, format.name)
        else:
            inner = codes - 1
        codes = torch.where((values * self.headroom).to(self.dtype).isinf(), inner, codes)
        return codes, self.values(codes, scaling)

    def squares(self, values: Tensor) -> Tensor:
        return (values - self.groups).div_(self.unit).square_()

    def search(self) -> Scaling:
        """Lowers both the squared error, and that error weighted by each weight's own square.

        The first alone would clip the largest weights, which tend to meet the largest inputs.
        """
        limit = torch.finfo(self.dtype).max / self.headroom
        emphasis = (self.groups / self.unit).square_()
        emphasis += emphasis.mean(-1, keepdim=True)

        def errors(values: Tensor) -> tuple[Tensor, Tensor]:
            squares = self.squares(values).contiguous()
            squares.flatten(-2)[..., self.size_k :] = 0
            return squares.sum(-1, keepdim=True), squares.mul_(emphasis).sum(-1, keepdim=True)

        usual = self.rule.scaling()
        usual_plain, usual_weighted = errors(self.round_within_dtype(usual)[1])

        def attempt(factors: Tensor) -> tuple[Tensor, ...]:
            scaling = self.rule.scaling(factors)
            _, values = self.round(scaling)
            plain, weighted = errors(values)
            plain, weighted = plain / usual_plain, weighted / usual_weighted
            fits = values.abs_().amax(-1, keepdim=True) <= limit
            is_better = (plain <= 1) & (weighted <= _WORTHWHILE) & fits
            return torch.where(is_better, plain + weighted, 2), *scaling

        least, *best = best_of(self.rule.search_factors(), attempt, self.groups)
        return Scaling(*map(torch.where, (least < 2,) * 2, best, usual))

    def search_by(self, importance: Tensor) -> Scaling:
        """The scaling with the least error, where each weight's counts by its importance."""

        def attempt(factors: Tensor) -> tuple[Tensor, ...]:
            scaling = self.rule.scaling(factors)
            squares = self.squares(self.round(scaling)[1])
            return squares.mul_(importance).sum(-1, keepdim=True), *scaling

        return Scaling(*best_of((1, *self.rule.search_factors()), attempt, self.groups)[1:])
