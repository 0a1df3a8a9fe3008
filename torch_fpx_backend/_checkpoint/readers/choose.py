"""Chooses the reader of another tool's quantized weight, by its tensors' names and dtypes."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._foreign.codes import Codes
from ..._foreign.lazy import Source
from ..._formats.casts import describe
from ..._formats.elements import FLOATS, FP8_ELEMENTS
from ..contents import join
from ..conventions import Conventions
from ..other_tensors import SCALE_NAMES
from ..schemes import Scheme, is_fp8
from . import awq, gptq
from .integers import read_integers
from .microscaled import read_mx, read_nvfp4
from .scaled import read_fp8
from .stored_weight import StoredWeight, round_up

_NVFP4_PARTS = {"weight_scale_2", "weight_global_scale"}
_QUANTIZED_PARTS = {*SCALE_NAMES, *_NVFP4_PARTS, "weight_packed"}
_PARTS = {*_QUANTIZED_PARTS, "weight", "weight_zero_point", "weight_shape", "weight_g_idx", "g_idx"}
_SHAPES = (torch.int64, torch.int32, *FLOATS)


def has_quantized_parts(parts: dict[str, Tensor]) -> bool:
    return not _QUANTIZED_PARTS.isdisjoint(parts) or _is_gptq_or_awq(parts)


def _is_gptq_or_awq(parts: dict[str, Tensor]) -> bool:
    return "qzeros" in parts or {"qweight", "scales"} <= parts.keys()


def layer_source(
    name: str,
    parts: dict[str, Tensor],
    conventions: Conventions,
    shape: tuple[int, int] | None,
    class_name: str = "Linear",
) -> Source:
    """Takes its tensors out of `parts`. `shape` is the model's, if it has a layer of this name."""
    is_packed = _is_gptq_or_awq(parts)
    own = {key: parts.pop(key) for key in parts.keys() & (gptq.PARTS if is_packed else _PARTS)}
    scheme, kind = conventions.scheme_of(name, class_name), conventions.producer or "safetensors"
    reader: Callable[[StoredWeight], Codes]
    if not is_packed:
        reader, (size_n, size_k) = _read, shape or _stored_shape(own, scheme)
    elif kind == "awq" or (kind != "gptq" and awq.is_awq(own)):
        reader, (size_n, size_k), kind = awq.read_awq, shape or awq.shape_of(own), "AWQ"
    else:
        reader, (size_n, size_k), kind = gptq.read_gptq, shape or gptq.shape_of(own), "GPTQ"
    if size_n * size_k == 0:
        raise ValueError(f"it has the shape {[size_n, size_k]}")

    def read(_: slice, device: torch.device) -> Codes:
        weight = StoredWeight(dict(own), size_n, size_k, scheme, conventions, device)
        # A file's tensor can be far larger than memory, so none is read before its size is known.
        for key, tensor in own.items():
            if tensor.numel() > round_up(size_n, 128) * round_up(size_k, 128):
                raise weight.misfit(key, tensor, "a far smaller one")
        codes = reader(weight)
        if weight.parts:
            unused = join(name, min(weight.parts))
            raise ValueError(f"{unused} may change the result, and is not supported")
        return codes

    return Source(name, kind, size_n, size_k, sum(each.nbytes for each in own.values()), read)


def _stored_shape(parts: dict[str, Tensor], scheme: Scheme) -> tuple[int, int]:
    if not parts.keys() & {"weight", "weight_packed"}:
        raise ValueError("the file has scales for it, but no weight")
    data = gptq.matrix_of(parts, "weight_packed" if "weight_packed" in parts else "weight")
    size_n, size_k = data.shape
    stated = parts.get("weight_shape")
    if stated is not None and stated.shape == (2,) and stated.dtype in _SHAPES:
        # It is checked again, once it is known to be small enough to act on.
        return size_n, int(stated[1].double().nan_to_num().clamp(1, 32 * size_k))
    if data.dtype == torch.int32:
        return size_n, 32 * size_k // (scheme.bits or 4)
    if data.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        return size_n, 8 * size_k // (scheme.bits or 4)
    return size_n, size_k


def _read(weight: StoredWeight) -> Codes:
    if "weight_shape" in weight.parts:
        stated = weight.take("weight_shape", *_SHAPES).flatten()[:3].tolist()
        if stated != [weight.size_n, weight.size_k]:
            raise ValueError(
                f"its weight_shape is {stated}, but the model has {[weight.size_n, weight.size_k]}"
            )
    reader = _choose_reader(weight)
    _check_scale_type(weight, "e4m3" if reader is read_nvfp4 else "e8m0")
    if reader is not read_integers:
        _take_empty_zero_points(weight)
    return reader(weight)


def _choose_reader(weight: StoredWeight) -> Callable[[StoredWeight], Codes]:
    parts = weight.parts
    data = parts.get("weight_packed", parts.get("weight"))
    if data is None:
        raise ValueError("the file has scales for it, but no weight")
    if data.dtype in FLOATS:
        raise ValueError(f"it has scales, but its weight is {describe(data)}, not quantized")
    if data.dtype in (torch.int8, torch.int32):
        return read_integers
    if data.dtype in FP8_ELEMENTS or is_fp8(weight.scheme.element):
        return read_fp8
    has_e4m3_scales = "weight_scale" in parts and parts["weight_scale"].dtype == torch.float8_e4m3fn
    if has_e4m3_scales or weight.scheme.block == (1, 16) or not _NVFP4_PARTS.isdisjoint(parts):
        return read_nvfp4
    return read_fp8 if data.shape == (weight.size_n, weight.size_k) else read_mx


def _check_scale_type(weight: StoredWeight, usual: str) -> None:
    """Scales in a float dtype say what they are. Bytes would be read as the usual type."""
    stated = weight.scheme.scale_type
    for name in weight.parts.keys() & SCALE_NAMES:
        if weight.parts[name].dtype == torch.uint8 and stated not in (None, usual):
            raise ValueError(f"the config says that its {name} is {stated}, which is not supported")


def _take_empty_zero_points(weight: StoredWeight) -> None:
    """Some exporters write zeros for the formats that have no zero points."""
    points = weight.parts.pop("weight_zero_point", None)
    if points is not None and points.flatten().view(torch.uint8).any():
        raise ValueError("it has a weight_zero_point, which only integer weights may have")
