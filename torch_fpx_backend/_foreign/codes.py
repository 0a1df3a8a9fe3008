"""Another tool's matrix, unpacked. Its rows can be picked and joined before it is packed again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._formats.elements import has_byte_scales
from .._formats.exact import pack_groups, pack_nested, pack_two_level
from .._formats.groups import GROUP_SIZES
from .._formats.nested import NESTED_GROUP, means_are_shared
from .._formats.packed_weight import PackedWeight
from .._formats.raw_codes import pack_raw_codes
from .._formats.raw_packings import RawWeight
from .._native import core, find_format
from .._ops import dequantize
from .weight import Unsupported

SUPER_BLOCK = 256


@dataclass(frozen=True)
class Codes:
    """Every array has a row for each of the matrix's rows.

    `codes` and `scales` are always there. The others depend on `format`:

    - an element: `zero_points` or `offsets`, as pack_groups takes them;
    - a table: `levels`, `peaks` and `means`, if pack_nested can make those scales of them;
    - NVFP4 or MX: `row_scales`;
    - a two-level format: `minimums`, and `super_scales` and `super_minimums` for every
      gcd(K, 256) columns.
    """

    format: str
    group_size: int
    arrays: dict[str, Tensor]
    group_indices: Tensor | None = None  # the group of each column, unless groups are runs

    @classmethod
    def of(
        cls,
        format: str,
        group_size: int,
        codes: Tensor,
        scales: Tensor,
        group_indices: Tensor | None = None,
        **others: Tensor | None,
    ) -> "Codes":
        arrays = {"codes": codes, "scales": scales}
        arrays |= {name: each for name, each in others.items() if each is not None}
        return cls(format, min(group_size, codes.shape[1]), arrays, group_indices)

    def rows(self, index: Tensor | slice) -> "Codes":
        return replace(self, arrays={name: each[index] for name, each in self.arrays.items()})

    def pack(self, like: str | None = None) -> PackedWeight:
        """Raises Unsupported if no format holds it."""
        format, others = find_format(self.format), dict(self.arrays)
        codes, scales = others.pop("codes"), others.pop("scales")
        if "super_scales" in others:
            return self._pack_two_level(like)
        if "levels" in others:
            if like is None and means_are_shared(others["means"]):
                return pack_nested(self.format, codes, **others)
            others, like = {}, f"{self.format}_g{NESTED_GROUP}_f32"
        if has_byte_scales(format):
            packed = pack_raw_codes(RawWeight(codes, scales), format.name)
            if "row_scales" not in others:
                return packed
            if not others["row_scales"].isfinite().all():
                raise ValueError("its global scale is NaN or Inf")
            return packed._replace(scales=others["row_scales"].float().contiguous().clone())
        size_k, indices = codes.shape[1], self.group_indices
        if self.group_size < size_k and self.group_size % GROUP_SIZES[0]:
            raise Unsupported(f"its groups of {self.group_size} are no multiple of 16")
        if indices is not None and not torch.equal(indices.sort()[0], self._runs()):
            raise Unsupported("its groups differ in size")
        if not (format.is_integer or format.table):
            return _pack_floats(self.format, codes, scales, self.group_size, like)
        return pack_groups(
            self.format, codes, scales, self.group_size, group_indices=indices, like=like, **others
        )

    def values(self) -> Tensor:
        """In float32."""
        if "super_scales" in self.arrays:
            return self._with_one_level().values()
        format, arrays = find_format(self.format), self.arrays
        codes, half = arrays["codes"], 1 << format.bits - 1
        if has_byte_scales(format):
            tiles, scales, *_ = self.pack()
            return dequantize(
                tiles, scales.view(torch.int32), format.name, codes.shape[1], torch.float32
            )
        groups = self.groups()
        if not format.is_integer:
            values = torch.ops.fpx.decode(codes.contiguous(), format.name)
        elif "offsets" in arrays:
            values = codes.float()
        else:
            values = codes.float() + half * (codes.dtype == torch.int8)
            values -= arrays["zero_points"][:, groups] if "zero_points" in arrays else half
        values *= arrays["scales"][:, groups]
        if "offsets" in arrays:
            values += arrays["offsets"][:, groups]
        return values  # type: ignore[no-any-return]

    def groups(self) -> Tensor:
        """Of each column."""
        return self._runs() if self.group_indices is None else self.group_indices

    def _runs(self) -> Tensor:
        codes = self.arrays["codes"]
        return torch.arange(codes.shape[1], device=codes.device) // self.group_size

    def _pack_two_level(self, like: str | None) -> PackedWeight:
        repeats, rest = divmod(math.gcd(self.arrays["codes"].shape[1], SUPER_BLOCK), core.TILE_K)
        if rest:  # A tile would span two blocks.
            return self._with_one_level().pack(like)
        by_tile = {
            name: each.repeat_interleave(repeats, 1) if name.startswith("super") else each
            for name, each in self.arrays.items()
        }
        return pack_two_level(self.format, **by_tile)

    def _with_one_level(self) -> "Codes":
        arrays = self.arrays

        def product(name: str) -> Tensor:
            repeats = math.gcd(arrays["codes"].shape[1], SUPER_BLOCK) // self.group_size
            return arrays[name] * arrays[f"super_{name}"].float().repeat_interleave(repeats, 1)

        offsets = -product("minimums") if "minimums" in arrays else None
        element = find_format(self.format).element
        return Codes.of(
            element, self.group_size, arrays["codes"], product("scales"), offsets=offsets
        )


def _pack_floats(
    element: str, codes: Tensor, scales: Tensor, size: int, like: str | None
) -> PackedWeight:
    if like is None:
        return pack_raw_codes(RawWeight(codes, scales, group_size=size), element)
    # The only wider format has float32 scales, and then those of the rows are 1.
    starts = torch.arange(0, codes.shape[1], math.gcd(size, GROUP_SIZES[-1]), device=codes.device)
    tiles = torch.ops.fpx.pack(codes, scales.float()[:, starts // size], like)
    return PackedWeight(tiles, tiles.new_ones(len(codes)).float(), like, codes.shape[1])


def check_alike(first: Codes, other: Codes) -> None:
    kinds = [(c.format, c.group_size, {*c.arrays}, c.arrays["codes"].dtype) for c in (first, other)]
    if kinds[0] != kinds[1]:
        raise Unsupported("the tensors that it joins have different types")
    has_order = first.group_indices is not None or other.group_indices is not None
    if has_order and not torch.equal(first.groups(), other.groups()):
        raise Unsupported("the tensors that it joins order their columns differently")


def join_rows(parts: Sequence[Codes]) -> Codes:
    first, *others = parts
    for other in others:
        check_alike(first, other)
    if not others:
        return first
    arrays = {name: torch.cat([each.arrays[name] for each in parts]) for name in first.arrays}
    return replace(first, arrays=arrays)


def bit_fields(data: Tensor, bits: int) -> Tensor:
    """uint8 [rows, count]. Each row of `data` is a little-endian stream of fields of these bits."""
    data = data.contiguous().flatten().view(torch.uint8).view(len(data), -1)
    if bits == 8:
        return data
    span, count = bits // math.gcd(bits, 8), 8 * data.shape[1] // bits
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % span)).unflatten(1, (-1, span))
    fields = []
    for start in range(0, 8 * span, bits):
        byte, shift = divmod(start, 8)
        field = data[..., byte] >> shift
        fields.append(field | data[..., byte + 1] << 8 - shift if shift + bits > 8 else field)
    return torch.stack(fields, -1).bitwise_and_((1 << bits) - 1).flatten(1)[:, :count]
