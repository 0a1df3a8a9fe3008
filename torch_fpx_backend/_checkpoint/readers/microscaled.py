"""Reads NVFP4 and the MX formats: small floats with a one-byte scale a block."""

import torch
from torch import Tensor

from ..._foreign.codes import Codes, bit_fields
from ..._formats.elements import FLOATS
from ..._formats.raw_codes import unswizzle
from ..._formats.raw_packings import split_nibbles
from ..._native import core
from .stored_weight import StoredWeight, ceil_div, round_up

_NIBBLE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
_ASK_FOR_PRODUCER = (
    "ModelOpt and ComfyUI both store NVFP4 with these names and shapes, and decode it differently. "
    'Pass producer="comfyui" (high nibble first) or producer="modelopt" (low nibble first)'
)
_ASK_IF_SWIZZLED = (
    "ModelOpt may have swizzled these scales, and does not record that. Pass swizzled=True if it "
    "exported them with enable_swizzle_layout, as ComfyUI needs, and otherwise swizzled=False"
)


def read_nvfp4(weight: StoredWeight) -> Codes:
    weight.check_element("fp4_e2m1")
    _check_block(weight, 16)
    if "weight_packed" in weight.parts:
        weight.check_producer("NVFP4", "compressed-tensors")
        name, scale = "weight_packed", 1 / _global_scale(weight, "weight_global_scale")
    else:
        weight.check_producer("NVFP4", "modelopt", "comfyui")
        name, scale = "weight", _global_scale(weight, "weight_scale_2")
    data = weight.take(name, *_NIBBLE_DTYPES).view(torch.uint8)
    scales = weight.take("weight_scale", torch.float8_e4m3fn, torch.uint8).view(torch.uint8)
    request = weight.conventions.request
    if name == "weight":
        _check_padded_shape(weight, data)
        high_first, swizzled = _settle_layout(weight, data, scales)
    else:
        weight.check_shape(name, data, weight.size_n, ceil_div(weight.size_k, 2))
        high_first, swizzled = request.nibble_order == "high_first", bool(request.swizzled)
    codes = weight.crop(split_nibbles(data, high_first))
    scales = block_scales(weight, scales, len(data), 16, swizzled)
    return Codes.of(
        "nvfp4", 16, codes, scales, row_scales=scale.float().flatten().expand(len(codes))
    )


def _global_scale(weight: StoredWeight, name: str) -> Tensor:
    scale = weight.take(name, *FLOATS).double()
    if scale.numel() != 1:
        raise weight.misfit(name, scale, "one number")
    if not scale.isfinite().all():
        raise ValueError(f"its {name} is NaN or Inf")
    return scale


def _check_padded_shape(weight: StoredWeight, data: Tensor) -> None:
    size_n, width = weight.size_n, ceil_div(weight.size_k, 2)
    if (
        data.dim() != 2
        or len(data) not in (size_n, round_up(size_n, 16))
        or data.shape[1] not in (width, round_up(width, 8), round_up(width, 16))
    ):
        raise weight.misfit("weight", data, f"{[size_n, width]}, or that padded to 16")


def _scale_shapes(weight: StoredWeight, size_n: int, block: int, swizzled: bool) -> list[list[int]]:
    columns = ceil_div(weight.size_k, block)
    # ModelOpt can pad the columns of its scales to 16.
    widths = (
        [columns, round_up(columns, 16)] if weight.conventions.producer == "modelopt" else [columns]
    )
    if swizzled:
        return [[round_up(size_n, 128), round_up(width, 4)] for width in widths]
    return [[size_n, width] for width in widths]


def _settle_layout(weight: StoredWeight, data: Tensor, scales: Tensor) -> tuple[bool, bool]:
    """Whether the high nibble comes first, and whether the scales are swizzled."""
    conventions, shape = weight.conventions, [*scales.shape]
    producer, request = conventions.producer, conventions.request
    plain, tiled = (_scale_shapes(weight, len(data), 16, swizzled) for swizzled in (False, True))
    if shape not in plain + tiled:
        raise weight.misfit("weight_scale", scales, f"{plain[0]}, or {tiled[0]} if swizzled")
    is_usual_modelopt = producer == "modelopt" and not conventions.may_swizzle and shape == plain[0]
    if request.swizzled is not None:
        swizzled = request.swizzled
    elif producer == "comfyui" or shape not in plain:
        swizzled = True
    elif is_usual_modelopt or shape not in tiled:
        swizzled = False
    else:
        raise ValueError(_ASK_IF_SWIZZLED if producer == "modelopt" else _ASK_FOR_PRODUCER)
    if request.nibble_order is not None:
        return request.nibble_order == "high_first", swizzled
    # ComfyUI always swizzles. ModelOpt may, and then keeps its own order.
    if producer is None and swizzled and shape in tiled:
        raise ValueError(_ASK_FOR_PRODUCER)
    return producer == "comfyui", swizzled


def read_mx(weight: StoredWeight) -> Codes:
    _check_block(weight, 32)
    scales = weight.take("weight_scale", torch.uint8, torch.float8_e8m0fnu).view(torch.uint8)
    name = "weight_packed" if "weight_packed" in weight.parts else "weight"
    data = weight.take(name, *_NIBBLE_DTYPES).view(torch.uint8)
    element, request = weight.scheme.element or "", weight.conventions.request
    if name == "weight_packed":
        weight.check_producer("MX", "compressed-tensors")
    else:
        weight.check_producer("MX", "quark")
    six_bit_shape = (weight.size_n, ceil_div(weight.size_k, 4) * 3)
    if (mx := core.format_with(element, "e8m0")) and mx.bits == 6:
        weight.check_shape(name, data, *six_bit_shape)
        format, codes = mx.name, weight.crop(bit_fields(data, 6))
    elif not element and name == "weight" and data.shape == six_bit_shape:
        raise ValueError("it is MXFP6, and only Quark's config.json tells fp6_e2m3 from fp6_e3m2")
    else:
        weight.check_element("fp4_e2m1")
        weight.check_shape(name, data, weight.size_n, ceil_div(weight.size_k, 2))
        high_first = request.nibble_order == "high_first"
        format, codes = "mxfp4", weight.crop(split_nibbles(data, high_first))
    scales = block_scales(weight, scales, weight.size_n, 32, bool(request.swizzled))
    if name == "weight" and weight.scheme.scale_type is None:
        _check_plausible(scales)
    check_e8m0(scales)
    return Codes.of(format, 32, codes, scales)


def _check_plausible(scales: Tensor) -> None:
    """Quark stores two other kinds of scale under these names. As E8M0 they are absurd."""
    used = scales[scales != 0]
    middle = int(used.median()) if len(used) else 127
    if 224 < middle < 255:
        raise ValueError(
            "its scales look like the signed exponents of Quark's dtype 'mx', not E8M0"
        )
    if middle < 104:
        raise ValueError(
            "its scales look like Quark's e5m3, which is not supported. If they are E8M0, put "
            "the config.json beside the file"
        )


def check_e8m0(scales: Tensor) -> None:
    if (scales == 255).any():
        raise ValueError("its block scales hold NaN")


def _check_block(weight: StoredWeight, size: int) -> None:
    if weight.scheme.block not in (None, (1, size)):
        raise ValueError(
            f"the config says blocks of {weight.scheme.block}, but its format has {(1, size)}"
        )


def block_scales(
    weight: StoredWeight, scales: Tensor, size_n: int, block: int, swizzled: bool
) -> Tensor:
    shapes = _scale_shapes(weight, size_n, block, swizzled)
    if [*scales.shape] not in shapes:
        raise weight.misfit("weight_scale", scales, f"{shapes[0]}{' when swizzled' * swizzled}")
    if swizzled:
        scales = unswizzle(scales, *scales.shape)
    return scales[: weight.size_n, : ceil_div(weight.size_k, block)]
