"""A weight in our own layout, and the checks of one that comes from a file."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.form import part_name, part_names
from .._layout import group_terms, group_values, stored_order
from .._native import find_format
from .._ops import packed_shape
from .casts import describe


class PackedWeight(NamedTuple):
    codes: Tensor
    scales: Tensor  # one float32 a row, or its bits
    format: str
    size_k: int

    def copied_to(self, device: torch.device) -> "PackedWeight":
        codes, scales = (part.to(device, copy=True) for part in (self.codes, self.scales))
        return self._replace(codes=codes, scales=scales)

    def check_scales(self) -> None:
        if not self.scales.view(torch.float32).isfinite().all():
            raise ValueError("its scales hold NaN or Inf")
        format = find_format(self.format)
        tiles = self.codes
        if format.is_permuted:
            columns = torch.arange(self.size_k, device=tiles.device)
            if not torch.equal(stored_order(tiles, self.size_k).sort().values, columns):
                raise ValueError("its order of columns is no permutation")
            tiles = tiles[:-1]
        # MX gives its NaN scale a meaning.
        terms = [] if format.scale_type == "e8m0" else group_terms(tiles, format)
        if not all(term.isfinite().all() for term in group_values(terms, format)):
            raise ValueError("its block scales hold NaN or Inf")


def checked_parts(
    parts: Mapping[str, Tensor],
    weight: str,
    format: str,
    size_n: int,
    size_k: int,
    is_padded: bool = False,
) -> PackedWeight:
    """The named weight's codes and scales. The caller checks the sizes of any that `is_padded`."""
    for name, dtype, size in (
        ("scales", torch.int32, (size_n,)),
        ("codes", torch.uint8, packed_shape(format, size_n, size_k)),
    ):
        if (part := parts.get(part_name(weight, name))) is None:
            raise ValueError(f"it has no {name}")
        if part.dtype != dtype or (part.shape != size and not is_padded):
            raise ValueError(
                f"for N={size_n} its {name} must be {dtype} of shape {[*size]}, "
                f"not {describe(part)}"
            )
    codes, scales = (parts[name] for name in part_names(weight))
    return PackedWeight(codes, scales, format, size_k)
