"""How a module's weight maps to the [N, K] matrix that is packed, and the names of its parts."""

import math
from typing import NamedTuple

from .._native import core

KINDS = ("linear", "experts", "embedding", "conv")


class Form(NamedTuple):
    """The weight's axes are put in the order of `axes`. The first is then N, and the rest are K.

    Experts have one more axis in front. Their matrices follow each other, each from a new tile.
    """

    kind: str
    shape: tuple[int, ...]
    axes: tuple[int, ...] = (0, 1)

    def __str__(self) -> str:
        shape, axes = (",".join(map(str, each)) for each in (self.shape, self.axes))
        return f"{self.kind} shape={shape} axes={axes}"

    @property
    def is_matrix(self) -> bool:
        """Whether the weight is the packed matrix itself."""
        return self.axes == (0, 1)

    @property
    def ordered_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def out_features(self) -> int:
        return self.ordered_shape[1 if self.kind == "experts" else 0]

    @property
    def in_features(self) -> int:
        return math.prod(self.ordered_shape[2 if self.kind == "experts" else 1 :])

    @property
    def packed_rows(self) -> int:
        if self.kind != "experts":
            return self.out_features
        return self.shape[0] * -(-self.out_features // core.TILE_N) * core.TILE_N


def part_name(weight: str, part: str) -> str:
    """`mlp.up.weight` has `mlp.up.codes`, and `experts.down_proj` has `experts.down_proj_codes`."""
    is_weight = weight == "weight" or weight.endswith(".weight")
    return weight.removesuffix("weight") + part if is_weight else f"{weight}_{part}"


def part_names(weight: str) -> tuple[str, str]:
    return part_name(weight, "codes"), part_name(weight, "scales")


def weight_name(part: str) -> str | None:
    """The inverse of part_name. None if this is no name of codes or scales."""
    for suffix in ("codes", "scales"):
        if part == suffix or part.endswith(f".{suffix}"):
            return part.removesuffix(suffix) + "weight"
        if part.endswith(f"_{suffix}"):
            return part.removesuffix(f"_{suffix}")
    return None


def layer_name(weight: str) -> str:
    """What a message calls a weight: by its layer, unless that has several."""
    return "" if weight == "weight" else weight.removesuffix(".weight")
