"""Finds the quantized layers among the tensors of another tool's safetensors file."""

from collections import defaultdict
from collections.abc import Collection

from torch import Tensor, nn

from ..._base.messages import blaming
from ..._foreign import bitsandbytes
from ..._foreign.lazy import LazyWeight
from ..._formats.elements import FLOATS, FP8_ELEMENTS
from ..._kinds.recognize import forms_of, kind_of
from ..._layer.conv1d import is_conv1d
from ..contents import ACTIVATION_SCALE, join, owner_of
from ..conventions import Conventions
from ..other_tensors import CHANGES_RESULT
from ..places import Places
from .choose import has_quantized_parts, layer_source


def read_layers(
    tensors: dict[str, Tensor], conventions: Conventions, places: Places, may_rename: bool
) -> None:
    """Replaces each one's tensors by a lazy `weight`.

    A layer that the model lacks counts only if the model's library `may_rename` it.
    """
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        layer, part = _split(key)
        # The model's own tensors stay out of it, even one that is called weight_scale.
        if part == "weight" or key not in places.tensors:
            layers[layer][part] = tensor
    renamed = set()
    for name, parts in layers.items():
        key = join(name, "weight")
        if (name not in places.modules and not may_rename) or not _is_quantized(parts, key, places):
            continue
        before = {*parts}
        with blaming(name):
            weight = _read_layer(name, parts, conventions, places)
        for part in before - parts.keys():
            del tensors[join(name, part)]
        tensors[key] = weight
        if key not in places.tensors:
            renamed.add(name)
    if may_rename:
        _check_nothing_gets_lost(tensors, renamed, places)


def _split(key: str) -> tuple[str, str]:
    """bitsandbytes puts its tensors under the weight's name."""
    layer, found, rest = f".{key}".rpartition(".weight.")
    if found and f"weight.{rest}" in bitsandbytes.PARTS:
        return layer[1:], f"weight.{rest}"
    return key.rpartition(".")[::2]


def _is_quantized(parts: dict[str, Tensor], key: str, places: Places) -> bool:
    if has_quantized_parts(parts) or not bitsandbytes.PARTS.isdisjoint(parts):
        return True
    weight, place = parts.get("weight"), places.tensors.get(key)
    if weight is None or weight.dtype in FLOATS:
        return False
    if weight.dtype not in FP8_ELEMENTS:
        return place is not None and place.tensor.is_floating_point()
    if place is None:
        return weight.dim() == 2
    return isinstance(place.module, nn.Linear)


def _read_layer(
    name: str, parts: dict[str, Tensor], conventions: Conventions, places: Places
) -> Tensor:
    module = places.modules.get(name)
    form = forms_of(module).get("weight")
    is_matrix = form is not None and len(form.shape) == 2
    shape = (form.out_features, form.in_features) if form and is_matrix else None
    is_transposed = is_conv1d(module) or getattr(module, "_was_conv1d", False)
    if not bitsandbytes.PARTS.isdisjoint(parts):
        source = bitsandbytes.bitsandbytes_source(name, parts)
    elif is_transposed and "qweight" not in parts:
        raise ValueError("it is a Conv1D, and the file may hold its weight either way round")
    else:
        kind = "Embedding" if kind_of(module) == "embedding" else "Linear"
        source = layer_source(name, parts, conventions, shape, kind)
    return LazyWeight.of(source).T if is_transposed else LazyWeight.of(source)


def _check_nothing_gets_lost(keys: Collection[str], renamed: set[str], places: Places) -> None:
    """A library's mapping may drop the tensors that it does not know."""
    for key in keys:
        if key in places.tensors or ACTIVATION_SCALE.search(key):
            continue
        layer, part = key.rpartition(".")[::2]
        is_unknown = layer in renamed and part not in ("weight", "bias")
        if is_unknown or owner_of(layer) in renamed or CHANGES_RESULT.search(key):
            raise ValueError(f"{key} may change the result, and is not supported")
