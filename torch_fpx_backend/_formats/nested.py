"""Makes the records of the `_dq` formats, whose scales are those of double quantization."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._layout import signed_levels
from .._native import core

NESTED_GROUP = 64
_TILE_GROUPS = core.TILE_K // NESTED_GROUP


def nested_records(levels: Tensor, peaks: Tensor, means: Tensor) -> Tensor:
    """From uint8 [N, groups] levels, float16 [N, tiles] peaks and float32 [N, 1] means."""
    levels = pad(levels, (0, -levels.shape[1] % _TILE_GROUPS)).unflatten(1, (-1, _TILE_GROUPS))
    terms = (each[..., None].contiguous() for each in (peaks, means.expand_as(peaks)))
    peak_bytes, mean_bytes = (each.view(torch.uint8) for each in terms)
    return torch.cat([peak_bytes, levels, mean_bytes], -1).flatten(1)


def means_are_shared(means: Tensor) -> bool:
    """Whether the rows of [N, ...] means agree wherever a tile stores only one."""
    firsts = means[:: core.MEAN_ROWS].repeat_interleave(core.MEAN_ROWS, 0)
    return torch.equal(means, firsts[: len(means)])


def nearest_levels(fractions: Tensor) -> Tensor:
    """The uint8 index in `signed_levels` of each."""
    magnitudes = signed_levels(fractions.device).chunk(2)[0]
    indices = torch.bucketize(fractions.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2)
    return (indices + len(magnitudes) * (fractions < 0)).byte()


def peaks_of(spans: Tensor, mean: float) -> Tensor | None:
    """The float16 values that lie exactly these float32 spans from the mean, if there are any."""
    above, below = (mean + spans).half(), (mean - spans).half()
    peaks = torch.where((above.float() - mean).abs() == spans, above, below)
    return peaks if torch.equal((peaks.float() - mean).abs(), spans) else None
