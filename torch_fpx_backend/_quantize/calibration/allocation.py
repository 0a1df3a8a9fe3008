"""Chooses the format of each layer, so that the model loses least within the mean of `bits=`."""

import heapq
import math
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

from torch import nn
from tqdm.auto import tqdm

from ..._formats.forms import packed_bytes
from ..._kinds.recognize import kind_of
from ..._native import core, find_format
from ..include import FEWEST_EMBEDDING_BITS
from ..layer_choice import Choice
from .block_moments import BlockMoments
from .runner import Runner
from .sensitivity import measure

# From the narrowest. Of the formats near each size, these had the least error on real weights.
_FORMATS = (
    *("uint2_g128_offset", "q2_k", "int3_g64", "q3_k", "iq4_g128", "iq4_g64", "iq4_xs", "q4_k"),
    *("uint5_g128_offset", "q5_k", "uint6_g128_offset", "q6_k"),
    *("uint7_g128_offset", "uint8_g128_offset"),
)
# Only formats with up to this many bits fewer or more than the mean's are tried.
_BELOW, _ABOVE = 1, 3


class Option(NamedTuple):
    size: int
    loss: float


def check_bits(bits: object, format: object, group_size: object, calibration: object) -> None:
    if isinstance(bits, bool) or not isinstance(bits, Real) or not 0 < float(bits) < math.inf:
        raise ValueError(f"bits must be a positive number, not {bits!r}")
    if format is not None or group_size is not None:
        raise ValueError("bits chooses the formats, so it takes no format or group_size")
    if calibration is None:
        raise ValueError("bits needs calibration, to measure how sensitive each layer is")


def allocate(
    runner: Runner,
    chosen: list[Choice],
    groups: list[list[nn.Module]],
    bits: float,
    fixed: set[str],
) -> tuple[list[Choice], dict[nn.Module, BlockMoments]]:
    """Each group gets one format, so that it can share a launch. The `fixed` kinds keep theirs.

    It also returns what the measurement found out about the layers' outputs.
    """
    weights = sum(math.prod(form.shape) for choice in chosen for form in choice.forms.values())
    budget, formats = math.floor(bits * weights / 8), [*map(find_format, _FORMATS)]
    # A layer that cannot be measured keeps the widest format that all could have.
    uniform = ({c.layer: _at_least(c, each, formats, fixed) for c in chosen} for each in formats)
    sized = [(sum(map(_size, plan.values())), plan) for plan in uniform]
    if not (fitting := [index for index, (size, _) in enumerate(sized) if size <= budget]):
        least = math.ceil(800 * sized[0][0] / weights) / 100
        raise ValueError(f"bits={bits:g} is too few: these layers take at least {least:g}")
    (size, plan), middle = sized[fitting[-1]], formats[fitting[-1]].bits
    formats = [each for each in formats if -_BELOW <= each.bits - middle <= _ABOVE]

    groups = [group for group in groups if kind_of(group[0]) not in fixed]
    found = measure(runner, [layer for group in groups for layer in group]) if groups else {}
    groups = [g for g in groups if any(s.is_known for layer in g for s in found[layer].values())]
    options = []
    for group in tqdm(groups, "trying formats", unit="layer", delay=1, leave=False):
        losses = [
            sensitivity.losses(getattr(layer, attribute), formats)
            for layer in group
            for attribute, sensitivity in found[layer].items()
            if sensitivity.is_known
        ]
        sizes = (sum(_size(replace(plan[layer], format=f)) for layer in group) for f in formats)
        options.append([*map(Option, sizes, map(sum, zip(*losses, strict=True)))])
    rest = size - sum(_size(plan[layer]) for group in groups for layer in group)
    for group, index in zip(groups, cheapest(options, budget - rest), strict=True):
        plan |= {layer: replace(plan[layer], format=formats[index]) for layer in group}
    outputs = {
        layer: each.outputs
        for layer, own in found.items()
        for each in own.values()
        if each.outputs and each.is_known
    }
    for moments in outputs.values():
        moments.to_cpu()  # The inputs' moments need the room now.
    return [*plan.values()], outputs


def _at_least(
    choice: Choice, format: core.Format, formats: list[core.Format], fixed: set[str]
) -> Choice:
    if (kind := kind_of(choice.layer)) in fixed:
        return choice
    if kind == "embedding" and format.bits < FEWEST_EMBEDDING_BITS:
        format = next(each for each in formats if each.bits >= FEWEST_EMBEDDING_BITS)
    return replace(choice, format=format)


def _size(choice: Choice) -> int:
    return sum(packed_bytes(form, choice.format.name) for form in choice.forms.values())


def cheapest(options: list[list[Option]], budget: int) -> list[int]:
    """One of each list, within the budget. Each step buys the most that a byte still can."""
    picked = [own.index(min(own)) for own in options]
    left = budget - sum(own[index].size for own, index in zip(options, picked, strict=True))
    steps: list[tuple[float, int, int]] = []

    def offer(item: int) -> None:
        now = options[item][picked[item]]
        if offers := [
            ((each.loss - now.loss) / (each.size - now.size), item, index)
            for index, each in enumerate(options[item])
            if 0 < each.size - now.size <= left and each.loss < now.loss
        ]:
            heapq.heappush(steps, min(offers))

    for item in range(len(options)):
        offer(item)
    while steps:
        _, item, index = heapq.heappop(steps)
        if (growth := options[item][index].size - options[item][picked[item]].size) <= left:
            picked[item], left = index, left - growth
        offer(item)
    return picked
