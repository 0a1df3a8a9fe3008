"""The formats with a float scale for each group of weights."""

from numbers import Integral

import torch
from torch import Tensor

from .._native import core, find_format
from .elements import has_byte_scales

GROUP_SIZES = (16, 32, 64, 128)


def grouped_format(
    element: str, scale_type: str, size: int, zero_kind: str | None, zero_type: str | None = None
) -> core.Format:
    format = core.format_with(element, scale_type, size, zero_kind, zero_type)
    assert format is not None  # Every element comes with float scales, in groups of every size.
    return format


def named_group_size(name: str, group_size: object) -> int | None:
    """The size that a format's name fixes, with which `group_size` must agree. "int4" has none."""
    format = find_format(name)
    is_generic = format.group_size is None or name.lower() in (format.element, "int4_zp")
    if is_generic and not has_byte_scales(format):
        return None
    if group_size not in (None, format.group_size, (1, format.group_size), [1, format.group_size]):
        raise ValueError(
            f"{format.name} has groups of {format.group_size}, "
            f"so group_size cannot be {group_size!r}"
        )
    return format.group_size


def with_group_size(name: str, group_size: int | None) -> core.Format:
    format = find_format(name)
    if named_group_size(name, group_size) or group_size is None:
        return format
    if not isinstance(group_size, Integral) or group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 16, 32, 64, 128 or None, not {group_size!r}")
    return grouped_format(format.element, "float16", int(group_size), format.zero_kind)


def power_of_two_at_most(magnitudes: Tensor) -> Tensor:
    """Of float32 values. 0 for a subnormal one."""
    return (magnitudes.view(torch.int32) & 0x7F800000).view(torch.float32)


def narrow_if_exact(values: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 1] powers of two and float16 multiples of them, or else ones and the float32 values."""
    ones = values.new_ones(len(values), 1)
    if values.numel() == 0:
        return ones, values.half()
    # A row's largest goes to float16's top octave, which leaves the most room below.
    powers = power_of_two_at_most(values.abs().amax(1, keepdim=True)) * 2.0**-15
    powers = powers.clamp(min=torch.finfo(torch.float32).tiny)
    narrow = (values / powers).half()
    return (powers, narrow) if torch.equal(narrow * powers, values) else (ones, values)
