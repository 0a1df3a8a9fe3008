"""Tells a module's kind, the weights that it would pack, and why it cannot."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .. import _ops
from .._base.description import EXTRA_STATE, Description
from .._base.form import Form, part_names
from .._base.messages import printable
from .._formats.forms import as_weight, empty_weight
from .._formats.packed_weight import PackedWeight
from .._layer.conv1d import is_conv1d
from .._layer.holder import Holder, stock_forward
from .._layer.state_dict import check_weight, find_descriptions
from .._linear import FpxLinear
from .._weight import dense_values
from .conv import CONVOLUTIONS, PackedConv
from .derived import Derived
from .embedding import PackedEmbedding
from .experts import PackedExperts, has_experts_interface
from .linear import PackedLinear

_DERIVED: dict[str, type[Derived]] = {
    "experts": PackedExperts,
    "embedding": PackedEmbedding,
    "conv": PackedConv,
}


def kind_of(module: nn.Module | None) -> str | None:
    if isinstance(module, nn.Linear) or is_conv1d(module):
        return "linear"
    if isinstance(module, nn.Embedding):
        return "embedding"
    if isinstance(module, CONVOLUTIONS):
        return "conv"
    if isinstance(module, PackedExperts) or (module is not None and has_experts_interface(module)):
        return "experts"
    return None


def forms_of(layer: Any) -> Mapping[str, Form]:
    """Of a dense or a quantized module, by attribute. Empty if it is of no kind."""
    if isinstance(layer, Holder):
        return layer._forms
    kind = kind_of(layer)
    if kind is None or (kind != "experts" and not isinstance(getattr(layer, "weight", 0), Tensor)):
        return {}
    if kind != "linear":
        return _DERIVED[kind]._dense_forms(layer)
    return {"weight": Form(kind, tuple(layer.weight.shape), (1, 0) if is_conv1d(layer) else (0, 1))}


def take_over(
    layer: nn.Module, weights: Mapping[str, PackedWeight], dtype: torch.dtype | None = None
) -> None:
    """Gives a dense or a quantized module these packed weights, by attribute."""
    is_plain = type(layer) is nn.Linear or isinstance(layer, FpxLinear) or is_conv1d(layer)
    linear: type[Holder] = FpxLinear if is_plain else PackedLinear
    _DERIVED.get(str(kind_of(layer)), linear)._take_weights(layer, weights, dtype)


def empty_weights(layer: nn.Module, format: str | Mapping[str, str]) -> dict[str, PackedWeight]:
    """On the meta device. The format may be given for each attribute."""
    return {
        name: empty_weight(form, format if isinstance(format, str) else format[name])
        for name, form in forms_of(layer).items()
    }


def obstacle_to_take_over(layer: nn.Module) -> str | None:
    """Why a module of some kind cannot hold packed weights, whatever their values."""
    if isinstance(layer, Holder):
        return f"it is already {layer.format}"
    if is_conv1d(layer) and "forward" in vars(layer):
        return "a hook holds Conv1D's forward, which needs a [K, N] weight"
    if is_conv1d(layer) and stock_forward(type(layer)) is None:
        return "a patch has replaced Conv1D.forward, and needs a [K, N] weight"
    if isinstance(layer, LazyModuleMixin) or (
        kind_of(layer) == "linear" and is_parametrized(layer)
    ):
        return f"a {type(layer).__name__} is lazy or parametrized"
    if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        return "max_norm writes to its weight at each call"
    if type(layer).get_extra_state is not nn.Module.get_extra_state:
        return "it has extra state of its own"
    names = (*(part for name in forms_of(layer) for part in part_names(name)), "format")
    taken = [name for name in names if hasattr(layer, name)]
    return f"it has an attribute {taken[0]!r} of its own" if taken else None


def make_weights_dense(state_dict: dict[str, Any], prefix: str, layer: nn.Module) -> None:
    """Replaces quantized weights by their values, in the dense layer's shapes and dtypes."""
    own = {name: each for name, each in layer._parameters.items() if each is not None}
    packed = [name for name in own if part_names(prefix + name)[0] in state_dict]
    stored = find_descriptions(state_dict, prefix, packed) if packed else {}
    for name, weight in own.items():
        key = prefix + name
        if name in packed and key in stored:
            form = forms_of(layer).get(name, Form("linear", tuple(weight.shape)))
            if len(form.shape) != len(form.axes):
                raise ValueError(f"{printable(key)} is quantized in the state dict, but no matrix")
            expected = Description.of(stored[key].format, form)
            format = check_weight(state_dict, key, stored[key], expected, form.packed_rows)
            codes, scales = (state_dict.pop(part) for part in part_names(key))
            matrix = _ops.dequantize(codes, scales, format, form.in_features, torch.float32)
            state_dict[key] = as_weight(matrix, form).to(weight.dtype).contiguous()
            state_dict.pop(prefix + EXTRA_STATE, None)
        elif key in state_dict and weight.requires_grad:  # A frozen one may be a packed weight.
            state_dict[key] = dense_values(state_dict[key])
