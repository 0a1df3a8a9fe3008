"""Turns ComfyUI's patches of one weight into one low-rank term, if that is what they are."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._native import core


class Patch(NamedTuple):
    """The fields of the tuples in a ModelPatcher's `patches`."""

    strength: float
    change: Any
    base_strength: float
    window: tuple[int, int, int] | None  # the axis, start and length that it applies to
    function: Callable[[Tensor], Tensor] | None

    def identity(self) -> tuple[Any, ...]:
        return self._replace(change=id(self.change))


def is_for_another_size(patch: Patch, shape: Sequence[int]) -> bool:
    """ComfyUI leaves such a LoRA out, with an error in its log each time that it merges."""
    if getattr(patch.change, "name", None) != "lora" or patch.base_strength != 1:
        return False
    up, down, _, middle, _, new_shape = patch.change.weights
    count = len(up) * down[0].numel()
    return middle is None and new_shape is None and count != math.prod(_sizes(patch, shape))


def obstacle(patch: Patch, shape: Sequence[int]) -> str | None:
    """Why it cannot run beside the weight, if it cannot."""
    if patch.base_strength != 1:
        return "it scales the weight"
    if (kind := getattr(patch.change, "name", "a full matrix")) != "lora":
        return f"it is {kind}"
    up, down, _, middle, magnitudes, new_shape = patch.change.weights
    if magnitudes is not None:
        return "it is a DoRA"
    if middle is not None or new_shape is not None or patch.function is not None:
        return "it rearranges or pads the weight"
    up, down, sizes = up.flatten(1), down.flatten(1), _sizes(patch, shape)
    fits = [*up.shape, *down.shape] == [sizes[0], len(down), len(down), sizes[1]]
    return None if fits else "it has another shape"


def _sizes(patch: Patch, shape: Sequence[int]) -> list[int]:
    sizes = [*shape]
    if patch.window:
        axis, start, length = patch.window
        sizes[axis] = min(length, sizes[axis] - start)
    return sizes


def low_rank_term(
    patches: Sequence[Patch], shape: Sequence[int], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The `down` and `up` of all, side by side, and padded to the ranks that the kernels take."""
    rank = sum(len(patch.change.weights[1]) for patch in patches)
    rank += -rank % core.RANK_STEP
    down, up = (
        torch.zeros(size, device=device, dtype=torch.float32)
        for size in ((rank, shape[1]), (shape[0], rank))
    )
    first = 0
    for patch in patches:
        own_up, own_down, alpha, *_ = patch.change.weights
        ranks, spans = slice(first, first + len(own_down)), [slice(None), slice(None)]
        if patch.window:
            axis, start, length = patch.window
            spans[axis] = slice(start, start + length)
        scale = patch.strength * (1 if alpha is None else alpha / len(own_down))
        down[ranks, spans[1]] = own_down.flatten(1).to(down)
        up[spans[0], ranks] = own_up.flatten(1).to(up) * scale
        first = ranks.stop
    if dtype == torch.float16:  # With rows of this norm, down(x) stays in the range of x.
        norms = down.abs().sum(1).clamp(min=torch.finfo(torch.float32).tiny)
        down, up = down / norms[:, None], up * norms
    return down.to(dtype), up.to(dtype)
