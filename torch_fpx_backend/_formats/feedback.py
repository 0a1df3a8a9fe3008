"""Rounds a weight so that its outputs change least, given the second moments of its inputs.

This is GPTQ's error feedback (Frantar et al., 2022): columns are rounded in turn, and those that
are left make up for the error so far. Groups go in the order of their importance, as do the columns
within each. A group's scale is chosen when its turn comes, for the values that it then has.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._native import core
from .fitting import quotient
from .group_scales import Stored, group_scales
from .rounding import split_into_groups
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

    def round(self, weights: Tensor, format: core.Format, peaks: Tensor) -> Fed:
        """Of float32 [matrices, N, K]. `peaks` has the largest magnitude of each whole matrix."""
        count, size_n, _ = weights.shape
        groups = split_into_groups(weights.flatten(0, 1), self._size)
        chooser = group_scales(groups, format, peaks.repeat_interleave(size_n)[:, None, None])
        # From here on a row is a column of the weight, in the order of rounding.
        columns = groups.view(count, size_n, -1).mT[self._stack, self._order].contiguous()
        errors, codes = torch.zeros_like(columns), torch.empty_like(columns, dtype=torch.uint8)
        chosen = Scaling(*(torch.empty_like(groups[..., :1]) for _ in range(2)))

        for turn, first in enumerate(range(0, columns.shape[1], self._size)):
            own = slice(first, first + self._size)
            shares = self._shares[:, own, own]
            wanted = columns[:, own]
            feed = self._shares[:, :first, own].mT @ errors[:, :first]
            if first:  # The values that would leave no error, if they needed no rounding.
                wanted = wanted + torch.linalg.solve_triangular(shares.mT, feed, upper=False)
            index = self._groups[:, turn].repeat_interleave(size_n)[:, None, None]
            importance = self._costs[:, None, own].expand(-1, size_n, -1).flatten(0, 1)[:, None]
            scaling = chooser.choose(
                wanted.mT.flatten(0, 1)[:, None].contiguous(), importance, index
            )
            for kept, term in zip(chosen, scaling, strict=True):
                kept.scatter_(1, index, term)

            is_point = format.zero_kind == "zero_point"
            offsets = -scaling.zeros * scaling.scales if is_point else scaling.zeros
            steps, bases = (
                (each * chooser.row_scales).view(count, 1, size_n)
                for each in (scaling.scales, offsets)
            )
            exact = quotient(columns[:, own] - bases, steps)
            numbers = _round_in_turn(exact, exact + quotient(feed, steps), shares, format)
            codes[:, own] = torch.ops.fpx.encode(numbers, format.name)
            errors[:, own] = columns[:, own] - torch.addcmul(bases, numbers, steps)

        places = self._order.argsort(1)[:, : self._size_k]
        values = columns.sub_(errors)[self._stack, places].mT
        return Fed(codes[self._stack, places].mT, values, chooser.stored(chosen))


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
