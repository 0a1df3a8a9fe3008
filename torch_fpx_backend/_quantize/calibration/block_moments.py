"""Second moments in blocks along the diagonal, which are small enough to keep for all layers."""

import torch
from torch import Tensor

from ..._formats.fitting import quotient
from ..._formats.rounding import split_into_groups
from ..._formats.row_feedback import WAVES, RowFeedback
from .moments import damp_

_WIDEST = 1024  # Wider blocks gain about 1% more.
_HEAD = 128  # Blocks end at its multiples, as most heads of attention do.
_DAMPING, _DAMPING_OF_SCARCITY = 0.75, 2.0


def widest_block(channels: float, room: float) -> int:
    """At which the moments of this many channels fit the room, in bytes."""
    width = _WIDEST
    while width > _HEAD and 4 * channels * width > room:
        width //= 2
    return width


def row_steps(rows: Tensor, group_size: int | None, peak: Tensor) -> Tensor:
    """In proportion to each row's typical distance between two codes."""
    groups = split_into_groups(rows, group_size or rows.shape[1])
    return (groups.abs().amax(2) / peak).square().mean(1).sqrt()


class BlockMoments:
    """Of a layer's inputs, or of the gradients of its outputs."""

    def __init__(self, channels: int, widest: int, device: torch.device) -> None:
        blocks = -(-channels // max(widest, _HEAD))
        unit = _HEAD if blocks > 1 else WAVES
        self.width = -(-channels // (blocks * unit)) * unit
        shape = (-(-channels // self.width), self.width, self.width)
        self._sums, self._tokens = torch.zeros(shape, dtype=torch.float32, device=device), 0

    def add(self, tokens: Tensor) -> None:
        """Of [tokens, channels] float32 values. They count alike, or a few would decide it all."""
        self._tokens += len(tokens)
        units = quotient(tokens, torch.linalg.vector_norm(tokens, dim=1, keepdim=True))
        blocks = split_into_groups(units, self.width)
        self._sums.baddbmm_(blocks.permute(1, 2, 0), blocks.transpose(0, 1))

    def to_cpu(self) -> None:
        self._sums = self._sums.cpu()

    def feedback(self, first: int, steps: Tensor) -> RowFeedback:
        """For the rows from a block's `first` on, whose rounding errors have these sizes."""
        hessians, steps = self._in_units(first, steps)
        return RowFeedback(self._damped(hessians), steps)

    def parts_left(self, steps: Tensor) -> Tensor:
        """For errors of these sizes, what part of each channel's cost remains after feedback."""
        hessians = self._damped(self._in_units(0, steps)[0])
        diagonals, order = hessians.diagonal(dim1=1, dim2=2).sort(dim=1, stable=True)
        each = torch.arange(len(order), device=order.device)[:, None, None]
        factor = torch.linalg.cholesky(hessians[each, order[..., None], order[:, None]])
        parts: Tensor = factor.diagonal(dim1=1, dim2=2).square() / diagonals
        return parts.gather(1, order.argsort(1)).flatten()[: len(steps)]

    def _in_units(self, first: int, steps: Tensor) -> tuple[Tensor, Tensor]:
        """New moments for errors in units of the steps, and the steps by block."""
        steps = split_into_groups(quotient(steps, steps.max())[None], self.width)[0]
        sums = self._sums[first // self.width :][: len(steps)].to(steps.device)
        return (sums * steps[:, None]).mul_(steps[..., None]), steps

    def _damped(self, hessians: Tensor) -> Tensor:
        return damp_(hessians, _DAMPING + _DAMPING_OF_SCARCITY * self.width / self._tokens)
