"""The tensors that other tools store beside a weight: its scales, and ComfyUI's marks."""

import re
from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor

from .._base.json_objects import Json, check_limit, field, parse_object
from .._base.messages import blaming
from .contents import attribute_of, join, owner_of
from .headers import Headers
from .schemes import check_comfy_mark

SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale_weight")  # all are multipliers
# These act on the activations, so they matter beside an unquantized weight too.
CHANGES_RESULT = re.compile(
    r"(^|\.)("
    r"((input_quantizer\.)?_?pre_quant_scale|svdquant_\w+|smooth_(factor|scale)\w*)"
    r"|(?=\w*input_rotation)\w+|\w+_(q_attn|k_cache)\.\w+|act\.scales"
    r")$"
)
_LARGEST_MARK = 10_000


def has_scales(names: Iterable[str]) -> bool:
    """Where none has, an fp8 weight was simply cast. Elsewhere one without a scale has lost it."""
    return any(name.endswith((*SCALE_NAMES, "input_scale")) for name in names)


def refusal_of(tool: str, evidence: str = "the config") -> ValueError:
    return ValueError(f"{evidence} shows that {tool} quantized it, and {tool} is not supported")


def check_known_tool(tensors: Mapping[str, Tensor], own: Container[str] = ()) -> None:
    """Such a file may come without a config. `own` has the names of the model's tensors."""
    for name in (name for name in tensors if name not in own):
        layer, _, part = name.rpartition(".")
        if part in ("wscales", "wcscales", "wtscale"):
            raise refusal_of("Nunchaku", name)
        codes = tensors.get(join(layer, "weight")) if part == "scale" else None
        has_integers = codes is not None and codes.dtype in (torch.uint8, torch.int8)
        if part in ("svd_up", "svd_down") or (has_integers and tensors[name].itemsize > 1):
            raise refusal_of("SDNQ", name)


def marks_in_header(headers: Headers) -> dict[str, Json]:
    """By layer. A mark names the layer's format, and any rotation that it needs."""
    marks: dict[str, Json] = {}
    for header in headers.objects("_quantization_metadata"):
        layers = field(header, "layers", dict, {})
        for name, mark in layers.items():
            marks[name] = {"format": mark} if type(mark) is str else field(layers, name, dict, {})
            with blaming(name):
                check_comfy_mark(marks[name])
    return marks


def take_marks(tensors: dict[str, Tensor], marks: dict[str, Json]) -> bool:
    """Moves them from the tensors to `marks`, and says whether there were any."""
    names = [name for name in tensors if attribute_of(name) in ("comfy_quant", "scaled_fp8")]
    for name in names:
        tensor, layer = tensors.pop(name), owner_of(name)
        if name.endswith("comfy_quant"):
            check_limit(f"bytes in {name}", tensor.nbytes, _LARGEST_MARK)
            mark = parse_object(bytes(tensor.flatten().view(torch.uint8).tolist()), name)
            with blaming(layer):
                check_comfy_mark(mark)
            marks[layer] = marks.get(layer, {}) | mark
    return bool(names)
