"""Lets a weight's rows make up for each other's errors, given the Hessian of its outputs.

The loss is tr(G E H E^T), for an error E and the Hessians G of the outputs and H of the inputs.
The rows are rounded in waves, from the most important. Each wave follows one group of columns
behind the last, so all of them share the launches of a single pass over the columns.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .fitting import quotient

WAVES = 16


class RowFeedback:
    """For positive definite [blocks, width, width] Hessians, whose width WAVES divides.

    They are for errors in units of the [blocks, width] `steps`. A row whose step is 0 gets none.
    """

    def __init__(self, hessians: Tensor, steps: Tensor) -> None:
        blocks, width = steps.shape
        each = torch.arange(blocks, device=steps.device)[:, None]
        # The last wave goes first, so that a later wave is at a later group.
        order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)
        factor = torch.linalg.cholesky(hessians[each[..., None], order[..., None], order[:, None]])
        wave = torch.arange(width, device=steps.device) // (width // WAVES)
        within = factor * (wave[:, None] == wave)
        shares = torch.linalg.solve_triangular(factor, within, upper=False, left=False)
        steps = steps.gather(1, order)
        shares = quotient(shares * steps[:, None], steps[..., None])
        self._shares = shares.unflatten(2, (WAVES, -1)).unflatten(1, (WAVES, -1))
        self._order = (order + each * width).view(blocks, WAVES, -1).transpose(0, 1).flatten()
        self._places = self._order.argsort()

    def in_waves(self, rows: Tensor) -> Tensor:
        """[WAVES, rows of a wave, K], with rows of zeros to fill the last block."""
        padded = pad(rows, (0, 0, 0, len(self._order) - len(rows)))
        return padded[self._order].view(WAVES, -1, rows.shape[1])

    def restored(self, rows: Tensor, count: int) -> Tensor:
        """The first `count` rows in their own order, from those of all waves."""
        return rows[self._places[:count]]

    def corrections(self, errors: Tensor, waves: slice) -> Tensor:
        """What to subtract from each of these waves, in the group that it is about to round.

        `errors` is [WAVES, those groups, columns, rows], and 0 where nothing is rounded yet.
        """
        by_block = errors.unflatten(-1, (len(self._shares), -1))
        return torch.einsum("vwkbi,bviwj->wkbj", by_block, self._shares[:, :, :, waves]).flatten(2)
