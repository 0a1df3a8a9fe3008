"""Rounds a weight so that its outputs change least, given the second moments of its inputs.

This is GPTQ's error feedback (Frantar et al., 2022): columns are rounded in turn, and those that
are left make up for the error so far. Groups go in the order of their importance, as do the columns
within each. A group's scale is chosen when its turn comes, for the values that it then has.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._native import core
from .fitting import quotient
from .group_scales import Stored, group_scales
from .rounding import split_into_groups
from .row_feedback import RowFeedback
from .scale_rules import Scaling

_BLOCK = 32  # columns whose feedback from the earlier ones is one matrix product


class Fed(NamedTuple):
    codes: Tensor  # [matrices, N, K]
    values: Tensor  # the weights that they stand for
    stored: Stored  # with the rows of all matrices


class Feedback:
    """For a stack of matrices, each with a positive definite [K, K] Hessian, which is used up."""

    def __init__(self, hessians: Tensor, group_size: int | None) -> None:
        count, self._size_k, _ = hessians.shape
        self._size = group_size or self._size_k
        if extra := -self._size_k % self._size:
            hessians = pad(hessians, (0, extra, 0, extra))
        diagonals = hessians.diagonal(dim1=1, dim2=2)
        by_group = diagonals.unflatten(1, (-1, self._size))
        self._groups = by_group.amax(-1).argsort(dim=1, descending=True, stable=True)
        within = by_group.argsort(dim=2, descending=True, stable=True)
        self._stack = torch.arange(count, device=hessians.device)[:, None]
        starts = self._groups[..., None] * self._size
        self._order = (within[self._stack, self._groups] + starts).flatten(1)

        diagonals[:, self._size_k :] = 1
        backwards = self._order.flip(1)
        ordered = hessians[self._stack[..., None], backwards[:, :, None], backwards[:, None]]
        # H = U D U^T, with U unit upper triangular. Column k then makes up for U[j, k] of the error
        # of each earlier column j, and what it is left with costs D[k].
        factor = torch.linalg.cholesky(ordered).flip(1, 2)
        roots = factor.diagonal(dim1=1, dim2=2).clone()
        self._shares = factor.div_(roots[:, None])
        self._costs = roots.square() * (self._order < self._size_k)

    def round(
        self, weights: Tensor, format: core.Format, peaks: Tensor, rows: RowFeedback | None = None
    ) -> Fed:
        """Of float32 [matrices, N, K]. `peaks` has the largest magnitude of each whole matrix.

        With `rows`, there must be only one matrix.
        """
        if rows is None:
            return self._round(weights[:, None], format, peaks, None)
        codes, values, stored = self._round(rows.in_waves(weights[0])[None], format, peaks, rows)
        restored = partial(rows.restored, count=weights.shape[1])
        scales, zeros = (None if each is None else restored(each) for each in stored[1:])
        stored = (restored(stored[0]), scales, zeros)
        return Fed(restored(codes[0])[None], restored(values[0])[None], stored)

    def _round(
        self, weights: Tensor, format: core.Format, peaks: Tensor, rows: RowFeedback | None
    ) -> Fed:
        """Of [matrices, waves, rows, K], with only one matrix or only one wave."""
        count, waves, size_n, _ = weights.shape
        size, turns = self._size, self._groups.shape[1]
        groups = split_into_groups(weights.flatten(0, 2), size)
        peaks = peaks.repeat_interleave(waves * size_n)[:, None, None]
        chooser = group_scales(groups, format, peaks)
        chosen = Scaling(*(torch.empty_like(groups[..., :1]) for _ in range(2)))
        # From here on a row is a column of the weight, in the order of rounding.
        columns = groups.view(count, waves, size_n, -1).permute(0, 3, 1, 2)
        columns = columns[self._stack, self._order].transpose(1, 2).contiguous()
        columns = columns.unflatten(2, (turns, size))
        errors, codes = torch.zeros_like(columns), torch.empty_like(columns, dtype=torch.uint8)
        by_turn = self._shares.unflatten(2, (turns, size))
        own_shares = by_turn.unflatten(1, (turns, size)).diagonal(0, 1, 3).movedim(-1, 1)

        for start in range(1 - waves, turns):  # Wave w is at turn start + w.
            busy = slice(max(0, -start), min(waves, turns - start))
            now = slice(busy.start + start, busy.stop + start)
            own_rows = slice(busy.start * size_n, busy.stop * size_n * count)
            if rows is not None:
                _front(columns, start).sub_(rows.corrections(errors[0, :, now], busy))
            targets, shares = _front(columns, start), own_shares[:, now].flatten(0, 1)
            done = (now.stop - 1) * size
            earlier = errors[:, busy].flatten(2, 3)[:, :, :done]
            feed = (by_turn[:, :done, now].permute(0, 2, 3, 1) @ earlier).flatten(0, 1)
            wanted = targets
            if done:  # The values that would leave no error, if they needed no rounding.
                wanted = wanted + torch.linalg.solve_triangular(shares.mT, feed, upper=False)

            index = self._groups[:, now].flatten().repeat_interleave(size_n)[:, None, None]
            costs = self._costs.view(count, turns, 1, size)[:, now].expand(-1, -1, size_n, -1)
            values = wanted.mT.flatten(0, 1)[:, None].contiguous()
            scaling = chooser.choose(values, costs.reshape(values.shape), index, own_rows)
            for kept, term in zip(chosen, scaling, strict=True):
                kept[own_rows].scatter_(1, index, term)

            is_point = format.zero_kind == "zero_point"
            offsets = -scaling.zeros * scaling.scales if is_point else scaling.zeros
            steps, bases = (
                (each * chooser.row_scales[own_rows]).view(-1, 1, size_n)
                for each in (scaling.scales, offsets)
            )
            exact = quotient(targets - bases, steps)
            numbers = _round_in_turn(exact, exact + quotient(feed, steps), shares, format)
            _front(codes, start).copy_(torch.ops.fpx.encode(numbers, format.name))
            _front(errors, start).copy_(targets - torch.addcmul(bases, numbers, steps))

        places = self._order.argsort(1)[:, : self._size_k]
        codes, values = (
            each.flatten(2, 3).transpose(1, 2)[self._stack, places].flatten(2).mT
            for each in (codes, columns.sub_(errors))
        )
        return Fed(codes, values, chooser.stored(chosen))


def _front(tiles: Tensor, start: int) -> Tensor:
    """A view of each wave's tile at its turn, of [matrices, waves, turns, columns, rows]."""
    front = tiles.diagonal(start, 1, 2).movedim(-1, 1)
    return front.view(-1, *front.shape[2:])


def _round_in_turn(exact: Tensor, wanted: Tensor, shares: Tensor, format: core.Format) -> Tensor:
    """Replaces `wanted` by the values of codes. It and `exact` are [matrices, columns, N]."""
    name, lowest, largest, is_integer = (
        format.name,
        format.lowest,
        format.largest,
        format.is_integer,
    )
    errors = torch.empty_like(exact)
    for first in range(0, exact.shape[1], _BLOCK):
        own = slice(first, first + _BLOCK)
        block = wanted[:, own]
        if first:
            block.baddbmm_(shares[:, :first, own].mT, errors[:, :first])
        # Whole columns of shares spare a slice for each step. Their other entries are 0.
        later = shares[:, own, own].triu(1)[..., None].unbind(1)
        columns = (each[:, own].split(1, 1) for each in (wanted, exact, errors))
        for column, original, error, share in zip(*columns, later, strict=True):
            if is_integer:
                column.round_().clamp_(lowest, largest)
            else:
                column.copy_(torch.ops.fpx.decode(torch.ops.fpx.encode(column, name), name))
            block.addcmul_(share, torch.sub(original, column, out=error))
    return wanted
