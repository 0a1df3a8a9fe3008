"""Reads experts that a file stacks in one tensor: gpt-oss's MXFP4, and scaled fp8."""

from functools import partial

import torch
from torch import Tensor

from ..._base.messages import blaming
from ..._foreign.codes import Codes
from ..._foreign.lazy import LazyWeight, Source
from ..._formats.casts import describe
from ..._formats.elements import FP8_ELEMENTS
from ..._formats.raw_packings import split_nibbles
from ..._kinds.recognize import forms_of, kind_of
from ..contents import join
from ..conventions import Conventions
from ..places import Places
from .choose import layer_source
from .microscaled import check_e8m0

_FP8_SCALES = {
    "_scale_inv": "weight_scale_inv",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
}


def read_stacks(tensors: dict[str, Tensor], conventions: Conventions, places: Places) -> None:
    """Replaces their tensors by one lazy weight for each stack."""
    for name, module in places.modules.items():
        for attribute, form in forms_of(module).items() if kind_of(module) == "experts" else ():
            key, is_transposed = join(name, attribute), form.axes[1] == 2
            suffix = next((each for each in _FP8_SCALES if key + each in tensors), None)
            with blaming(key):
                if f"{key}_blocks" in tensors:
                    stack = _gpt_oss(key, tensors)
                    tensors[key] = stack.transpose(1, 2) if is_transposed else stack
                elif suffix and key in tensors and not is_transposed:
                    tensors[key] = _fp8(key, suffix, tensors, conventions)


def _gpt_oss(key: str, tensors: dict[str, Tensor]) -> Tensor:
    if f"{key}_scales" not in tensors:
        raise ValueError("the file has its _blocks, but no _scales")
    blocks, scales = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
    if blocks.dtype != torch.uint8 or blocks.shape[3:] != (16,) or not blocks.numel():
        raise ValueError(f"its _blocks must be uint8 [E, N, K/32, 16], not {describe(blocks)}")
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu) or scales.shape != blocks.shape[:3]:
        raise ValueError(f"its _scales must be uint8 {[*blocks.shape[:3]]}, not {describe(scales)}")
    count, size_n, groups = scales.shape
    data, exponents = blocks.view(count * size_n, -1), scales.view(torch.uint8).flatten(0, 1)

    def read(rows: slice, device: torch.device) -> Codes:
        check_e8m0(own := exponents[rows].to(device))
        return Codes.of("mxfp4", 32, split_nibbles(data[rows].to(device)), own)

    size = blocks.nbytes + scales.nbytes
    source = Source(f"{key}_blocks", "gpt-oss", count * size_n, 32 * groups, size, read, False)
    return LazyWeight.of(source).view(count, size_n, -1)


def _fp8(key: str, suffix: str, tensors: dict[str, Tensor], conventions: Conventions) -> Tensor:
    codes, scales = tensors[key], tensors.pop(key + suffix)
    if codes.dtype not in FP8_ELEMENTS or codes.dim() != 3 or not codes.numel():
        raise ValueError(f"it has a {suffix}, but is {describe(codes)}, not a stack of fp8")
    scales = scales.reshape(1).expand(len(codes)) if scales.numel() == 1 else scales
    if scales.shape[:1] != codes.shape[:1]:
        raise ValueError(f"its {suffix} is {describe(scales)}, but it has {len(codes)} experts")
    source_of = partial(layer_source, key, conventions=conventions, shape=None)
    parts = ({"weight": c, _FP8_SCALES[suffix]: s} for c, s in zip(codes, scales, strict=True))
    return torch.stack([LazyWeight.of(source_of(each)) for each in parts])
