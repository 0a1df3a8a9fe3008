"""Rounds and packs the weights that share an input, with error feedback where its data suffices."""

import torch
from torch import Tensor

from ..._base.form import Form
from ..._formats.feedback import Feedback
from ..._formats.forms import empty_weight
from ..._formats.rounding import RoundedWeight, largest_magnitude, round_weight
from ..._formats.scale_rules import SMALLEST_SCALE
from ..._layout import order_tiles
from ..._native import core
from .block_moments import BlockMoments, row_steps
from .moments import Moments
from .products import matrices

# The loop over the columns is bound by launches, so it takes as many rows at once as is safe.
_BATCH_ELEMENTS = 1 << 26


class CalibratedRounder:
    def __init__(self, moments: Moments, search: bool) -> None:
        self._moments, self._device, self._search = moments, moments.device, search
        self._last: tuple[object, Feedback, Tensor | None] | None = None

    def round(
        self, weight: Tensor, form: Form, format: core.Format, outputs: BlockMoments | None
    ) -> tuple[RoundedWeight, str]:
        """Also says why any of it was rounded plainly."""
        stack = matrices(weight, form)
        codes, scales, *_ = empty_weight(form, format.name, self._device)
        slots = [*zip(codes.chunk(len(stack)), scales.zero_().chunk(len(stack)), strict=True)]
        known = self._moments.well_known()
        step = max(1, _BATCH_ELEMENTS // (max(stack.shape[1:]) * stack.shape[2]))
        sums: dict[int, list[float]] = {}
        with torch.autocast(self._device.type, enabled=False):
            for first in range(0, len(known), step):
                sums |= self._round_some(stack, known[first : first + step], format, slots, outputs)
        reasons = []
        if (scarce := len(stack) - len(known)) > 0:
            who = "it" if form.kind != "experts" else f"{scarce} of {len(stack)} experts"
            cause = f"under {self._moments.fewest_tokens} tokens, or only zeros or extreme values"
            reasons.append(f"{who} saw too little data ({cause})")
        if len(sums) < len(known):
            reasons.append(f"its weights are too near the limit of {weight.dtype}")
        for index in range(len(stack)):
            if index not in sums:
                plain = round_weight(stack[index].to(self._device), format, self._search)
                slots[index][0].copy_(plain.codes)
                slots[index][1][: len(plain.scales)] = plain.scales
                sums[index] = [plain.squared_error, plain.squared_norm]
        squared_error, squared_norm = map(sum, zip(*sums.values(), strict=True))
        return RoundedWeight(codes, scales, squared_error, squared_norm), "; ".join(reasons)

    def _feedback(self, indices: list[int], format: core.Format) -> tuple[Feedback, Tensor | None]:
        """With the order of the columns, if the format stores one."""
        key = (indices, format.group_size, format.is_permuted)
        if self._last is None or self._last[0] != key:
            self._last, order = None, None
            hessians = self._moments.hessians(indices)
            if format.is_permuted:
                order = hessians[0].diagonal().argsort(descending=True, stable=True)
                hessians = hessians[:, order[:, None], order]
            self._last = key, Feedback(hessians, format.group_size), order
        return self._last[1:]

    def _round_some(
        self,
        stack: Tensor,
        indices: list[int],
        format: core.Format,
        slots: list[tuple[Tensor, Tensor]],
        outputs: BlockMoments | None,
    ) -> dict[int, list[float]]:
        """Fills their slots, and returns the squared error and norm of those that stay finite."""
        feedback, order = self._feedback(indices, format)
        format, (_, size_n, size_k) = format.in_order, stack.shape
        peaks = torch.stack([largest_magnitude(stack[index]) for index in indices])
        peaks = peaks.to(self._device).clamp(min=SMALLEST_SCALE)
        sums = peaks.new_zeros(len(indices), 2, dtype=torch.float64)
        are_finite = torch.ones_like(peaks, dtype=torch.bool)
        unit = outputs.width if outputs else core.TILE_N
        step = max(1, _BATCH_ELEMENTS // size_k // unit) * unit
        for first in range(0, size_n, step):
            rows = stack[indices, first : first + step].to(self._device).float()
            rows = rows if order is None else rows[..., order]
            across = None
            if outputs:
                across = outputs.feedback(first, row_steps(rows[0], format.group_size, peaks))
            fed = feedback.round(rows, format, peaks, across)
            # A kernel may fuse an offset's multiply and add, and so round a little higher.
            reach = fed.values.abs().amax((1, 2)) * (1 + 2**-20)
            are_finite &= reach.to(stack.dtype).isfinite()
            for place, index in enumerate(indices):
                own = slice(place * rows.shape[1], (place + 1) * rows.shape[1])
                row_scales, *terms = (None if each is None else each[own] for each in fed.stored)
                assert row_scales is not None
                tiles = torch.ops.fpx.pack(fed.codes[place], terms[0], format.name, terms[1])
                slots[index][0][first // core.TILE_N :][: len(tiles)] = tiles
                slots[index][1][first:][: len(row_scales)] = row_scales
            for place, values in enumerate((fed.values.sub_(rows), rows)):
                sums[:, place] += values.div_(peaks[:, None, None]).square_().sum((1, 2))
        if order is not None:
            slots[0][0][-1:] = order_tiles(order, format)
        found = zip(indices, (sums * peaks.double()[:, None] ** 2).tolist(), strict=True)
        return {i: each for (i, each), ok in zip(found, are_finite.tolist(), strict=True) if ok}
