"""Chooses a weight's scales a group at a time, under those that whole rows or tiles share."""

import torch
from torch import Tensor

from .._native import core
from .fitting import Fitter, fitted_row_scales, is_fitted, quotient, records, spans, super_scales
from .rounding import Rounder
from .scale_rules import ScaleRule, Scaling

_REACH = 4  # one more than without data, where time counts for more
_HEADROOM = 1.1  # Feedback widens a group after its tile's super-scales are chosen.

Stored = tuple[Tensor, Tensor | None, Tensor | None]  # as ScaleRule.stored gives them


class RuledScales:
    """For [rows, groups, size] values. `peaks` has the largest magnitude of each row's matrix."""

    def __init__(self, groups: Tensor, format: core.Format, peaks: Tensor) -> None:
        self.format, self._peaks = format, peaks
        self._rule = ScaleRule(groups, format, peaks)
        self.row_scales = self._rule.row_scales

    def choose(self, values: Tensor, importance: Tensor, index: Tensor, rows: slice) -> Scaling:
        """For the [rows, 1, size] values of the group that `index` gives for each of these rows."""
        rule = ScaleRule(values, self.format, self._peaks[rows], self.row_scales[rows])
        rounder = Rounder(values, values.shape[-1], torch.float32, rule, self._peaks[rows])
        return rounder.search_by(importance)

    def stored(self, scaling: Scaling) -> Stored:
        return self._rule.stored(scaling)


class FittedScales:
    """The same by least squares, which can meet a group's one important weight exactly."""

    def __init__(self, groups: Tensor, format: core.Format) -> None:
        self.format, self.row_scales = format, fitted_row_scales(groups)
        if format.field_bits:
            widths, lows = (each / self.row_scales * _HEADROOM for each in spans(groups, format))
            if format.zero_kind is None:
                widths = widths.abs()  # A scale may come out with either sign.
            self._supers = super_scales(Scaling(widths / format.largest, lows), format)
        else:
            self._dtype: torch.dtype = getattr(torch, str(format.scale_type))

    def choose(self, values: Tensor, importance: Tensor, index: Tensor, rows: slice) -> Scaling:
        fitter = Fitter(values / self.row_scales[rows], importance, self.format)
        free = fitter.free_scaling()
        if self.format.field_bits:
            supers = [each[rows].gather(1, index) for each in self._supers]
            return fitter.in_two_levels(free, supers, _REACH)
        return Scaling(*(each.to(self._dtype).float() for each in free))

    def stored(self, scaling: Scaling) -> Stored:
        if self.format.field_bits:
            return self.row_scales.flatten(), records(scaling, self._supers, self.format), None
        scales, offsets = (each.squeeze(-1).to(self._dtype) for each in scaling)
        return self.row_scales.flatten(), scales, offsets if self.format.zero_kind else None


def nearest_by_importance(groups: Tensor, importance: Tensor, format: core.Format) -> Tensor:
    """What [rows, groups, size] values round to with no feedback. Not for zero points."""
    peaks = groups.abs().amax().expand(len(groups), 1, 1)
    chooser = group_scales(groups, format, peaks)
    index = torch.arange(groups.shape[1], device=groups.device).expand(len(groups), -1)[..., None]
    scaling = chooser.choose(groups, importance, index, slice(None))
    steps, bases = (each * chooser.row_scales for each in scaling)
    codes = torch.ops.fpx.encode(quotient(groups - bases, steps), format.name)
    return torch.addcmul(bases, torch.ops.fpx.decode(codes, format.name), steps)


def group_scales(groups: Tensor, format: core.Format, peaks: Tensor) -> RuledScales | FittedScales:
    has_free_scales = format.is_integer and format.scale_type in ("float16", "float32")
    # The fitter knows symmetric codes, and unsigned ones with an offset.
    if is_fitted(format) or (has_free_scales and (format.zero_kind is None or format.lowest == 0)):
        return FittedScales(groups, format)
    return RuledScales(groups, format, peaks)
