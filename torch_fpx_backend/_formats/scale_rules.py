"""The scale, and the zero point or offset, that each format gives a group of weights."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import core
from .groups import power_of_two_at_most

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_E4M3_RANGE = (2.0**-9, 448.0)
_SMALLEST_FLOAT16 = torch.finfo(torch.float16).tiny

# The search tries these multiples of the usual scale. Below 1 the largest weights are clipped.
# One octave holds every way that a grid of floats can fall. Integers only lose by a larger scale.
_FLOAT_FACTORS = tuple(2 ** (step / 16) for step in range(-6, 16) if step != 0)
_INTEGER_FACTORS = tuple(2 ** (step / 40) for step in range(-16, 6) if step != 0)
_MX_FACTORS = (0.5, 2.0)
# Small groups try their candidates side by side, which saves launches and still fits a cache.
_SIDE_BY_SIDE = {"cpu": 1 << 18, "cuda": 1 << 24}

Factor = float | Tensor


class Scaling(NamedTuple):
    """Each is float32 [rows, groups, 1], and holds only values that the format can store."""

    scales: Tensor  # multiples of the row scales, as offsets are
    zeros: Tensor  # zero points or offsets; 0 in a format without them


class ScaleRule:
    """For [rows, groups, size] values, of a weight whose largest magnitude is `peak`."""

    def __init__(
        self, groups: Tensor, format: core.Format, peak: Tensor, row_scales: Tensor | None = None
    ) -> None:
        self.format = format
        # The range always holds 0, as a zero point needs.
        self._below = groups.amin(-1, keepdim=True).clamp(max=0).abs()
        self._above = groups.amax(-1, keepdim=True).clamp(min=0)
        self._magnitudes = torch.maximum(self._below, self._above)
        row_scales = self._row_scales(peak) if row_scales is None else row_scales
        self.row_scales = row_scales.expand(len(groups), 1, 1)

    def search_factors(self) -> tuple[float, ...]:
        if self.format.scale_type == "e8m0":
            return _MX_FACTORS
        return _INTEGER_FACTORS if self.format.is_integer else _FLOAT_FACTORS

    def scaling(self, factor: Factor = 1.0) -> Scaling:
        if self.format.zero_kind is not None:
            return self._with_zeros(factor)
        if self.format.scale_type == "e8m0":
            scales = self._powers_of_two(factor)
        elif self.format.is_integer and self.format.bits < 8:
            scales = self._signed(factor)
        else:
            scales = self._storable(_scale_down(self._magnitudes, self.format.largest / factor))
        return Scaling(scales, torch.zeros_like(scales))

    def stored(self, scaling: Scaling) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The row scales, and the block scales and zeros as the pack op takes them."""
        scales, zeros = scaling.scales.squeeze(-1), scaling.zeros.squeeze(-1)
        if self.format.scale_type is None:
            return scales.flatten(), None, None
        if self.format.scale_type == "e4m3":
            scales = scales.to(torch.float8_e4m3fn).view(torch.uint8)
        elif self.format.scale_type == "e8m0":
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
        elif self.format.scale_type == "float16":
            scales = scales.half()
        if self.format.zero_type in ("int4", "int8"):
            return self.row_scales.flatten(), scales, zeros.to(torch.int8).view(torch.uint8)
        zeros = zeros.to(scales.dtype if self.format.zero_kind == "offset" else torch.float16)
        return self.row_scales.flatten(), scales, zeros if self.format.zero_kind else None

    def _row_scales(self, peak: Tensor) -> Tensor:
        if self.format.scale_type == "e4m3":
            return _scale_down(peak, self.format.largest * _E4M3_RANGE[1])
        if self.format.scale_type != "float16":
            return torch.ones_like(peak)
        # A row's largest scale becomes about 2^7, at which an int8 offset still fits float16.
        largest = _scale_down(self._magnitudes.amax(1, keepdim=True), self.format.largest)
        powers = power_of_two_at_most(largest) * 2.0**-7
        return powers.clamp(min=SMALLEST_SCALE / _SMALLEST_FLOAT16)

    def _storable(self, scales: Tensor) -> Tensor:
        """The nearest multiples of the row scales that the format holds, and never 0."""
        multiples = scales / self.row_scales
        if self.format.scale_type == "e4m3":
            multiples = torch.where(self._magnitudes > 0, multiples, 0)
            return multiples.clamp(*_E4M3_RANGE).to(torch.float8_e4m3fn).float()
        if self.format.scale_type == "float16":
            return multiples.clamp(min=_SMALLEST_FLOAT16).half().float()
        return multiples

    def _powers_of_two(self, factor: Factor) -> Tensor:
        """The smallest under which the largest weight is within half a step of a code."""
        largest = self.format.largest
        float_step = 2.0 ** (int(largest).bit_length() - 1 - self.format.mantissa_bits)
        top_step = 1 if self.format.is_integer else float_step
        lower = power_of_two_at_most(_scale_down(self._magnitudes, largest + top_step / 2))
        return (lower * (2 * factor)).clamp(SMALLEST_SCALE, 2.0**127)

    def _signed(self, factor: Factor) -> Tensor:
        """int4 has a -8 and no 8, so the scale's sign puts the largest weight on that side."""
        other_side = torch.minimum(self._below, self._above)
        reach = -self.format.lowest
        sizes = torch.maximum(
            _scale_down(self._magnitudes, reach / factor),
            _scale_down(other_side, (reach - 0.5) / factor),
        )
        scales = self._storable(sizes)
        return torch.where(self._above > self._below, -scales, scales)

    def _with_zeros(self, factor: Factor) -> Scaling:
        """The codes span the group, from its lowest weight to its highest."""
        lowest_code, highest_code = self.format.lowest, self.format.largest
        # Halves, since the span itself could overflow.
        half_span = self._below / 2 + self._above / 2
        scales = self._storable(_scale_down(half_span, (highest_code - lowest_code) / 2 / factor))
        below = self._below / self.row_scales / scales * factor
        if self.format.zero_kind == "zero_point":
            return Scaling(scales, (lowest_code + below.round()).clamp(max=highest_code))
        offsets = (-lowest_code - below) * scales
        is_narrow = self.format.scale_type == "float16"
        return Scaling(scales, offsets.half().float() if is_narrow else offsets)


def best_of(
    options: Sequence[object], attempt: Callable[[Tensor], Sequence[Tensor]], groups: Tensor
) -> list[Tensor]:
    """What `attempt` returns for the first option with the least error in each group.

    It takes [options, 1, 1, ...] and returns [options, rows, groups, 1] tensors, the errors first.
    """
    step = max(1, _SIDE_BY_SIDE[groups.device.type] // groups.numel())
    best: list[Tensor] = []
    for some in _on_device(tuple(options), groups.device).split(step):
        errors, *others = torch.broadcast_tensors(*attempt(some))
        least, index = errors.nan_to_num(torch.inf).min(0, keepdim=True)
        found = [least[0], *(each.gather(0, index)[0] for each in others)]
        if best:
            is_better = found[0] < best[0]
            found = [torch.where(is_better, *pair) for pair in zip(found, best, strict=True)]
        best = found
    return best


@cache
def _on_device(options: tuple[object, ...], device: torch.device) -> Tensor:
    """A copy to a GPU would wait for it."""
    table = torch.tensor(options, dtype=torch.float32, device=device)
    return table.view(len(options), 1, 1, -1)


def _scale_down(magnitude: Tensor, largest_code: Factor) -> Tensor:
    # A tensor divisor: by a Python number a GPU multiplies by the reciprocal, and a CPU divides.
    scale = magnitude / (magnitude.new_ones(()) * largest_code)
    # Rounded up, the largest code could come back as infinity.
    overflows = (scale * largest_code).isinf()
    return torch.where(overflows, scale * (1 - 2**-22), scale).clamp(min=SMALLEST_SCALE)
