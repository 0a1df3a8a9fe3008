"""Quantized experts, for any module that transformers calls through its experts interface.

Such a module stacks each projection of all its experts in one parameter, and is called with the
tokens and their routing. Its flags say how the stacks lie, and its methods give the activation.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.form import Form
from .._experts_op import experts_linear
from .._formats.packed_weight import PackedWeight
from .derived import Derived

_INTERFACE = "transformers.integrations.moe"
_FLAGS = ("has_gate", "has_bias", "is_transposed")
# By the class of the module's act_fn: the epilogue for it alone, and for its gated unit.
_SILU, _GELU, _GELU_TANH = ("silu", "swiglu"), ("gelu", "geglu"), ("gelu_tanh", "geglu_tanh")
_EPILOGUES = {
    "torch.nn.modules.activation.SiLU": _SILU,
    "transformers.activations.SiLUActivation": _SILU,
    "transformers.activations.GELUActivation": _GELU,
    "transformers.activations.GELUTanh": _GELU_TANH,
    "transformers.activations.NewGELUActivation": _GELU_TANH,
}


def has_experts_interface(module: nn.Module) -> bool:
    """transformers' decorator sets the flags. A subclass's own forward may do anything."""
    has_flags = all(flag in vars(module) for flag in _FLAGS)
    return has_flags and _is_of_interface(type(module).forward)


def _is_of_interface(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == _INTERFACE


class PackedExperts(Derived):
    @staticmethod
    def _class_to_replace(dense: type[nn.Module]) -> type[nn.Module]:
        return dense

    @staticmethod
    def _dense_forms(layer: Any) -> dict[str, Form]:
        axes = (0, 2, 1) if layer.is_transposed else (0, 1, 2)
        names = ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")
        shapes = (getattr(getattr(layer, name, None), "shape", ()) for name in names)
        return {n: Form("experts", tuple(s), axes) for n, s in zip(names, shapes, strict=True)}

    @classmethod
    def _further_state(cls, layer: Any) -> dict[str, Any]:
        # Each class has its own names for the three arguments.
        dense = layer._dense if isinstance(layer, PackedExperts) else type(layer)
        return {"_arguments": (*inspect.signature(dense.forward).parameters,)[1:]}

    @classmethod
    def _take_weights(
        cls, layer: nn.Module, weights: Mapping[str, PackedWeight], dtype: torch.dtype | None = None
    ) -> None:
        forward = type(layer).forward
        super()._take_weights(layer, weights, dtype)
        # A hook keeps the method that it found, which would dequantize all experts at each call.
        for name, value in vars(layer).items():
            if getattr(value, "__func__", None) is forward:
                vars(layer)[name] = type(layer).forward.__get__(layer)

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # A hook may still hold this method after a write has made the layer dense.
        if not isinstance(self, PackedExperts):
            return type(self).forward(self, *args, **kwargs)  # type: ignore[no-any-return]
        x, index, weights = *args, *(kwargs[name] for name in self._arguments[len(args) :])  # type: ignore[index]
        return _run(self, x, index, weights)


def _run(layer: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    up, down = layer._attributes
    if epilogue := _fused_epilogue(layer):
        hidden = _project(layer, up, x, index, epilogue)
    else:
        activate = layer._apply_gate if layer.has_gate else layer.act_fn
        hidden = activate(_project(layer, up, x, index).flatten(0, 1)).unflatten(0, index.shape)
    if not getattr(layer, "has_post_expert_norm", False):
        return _project(layer, down, hidden, index, routing_weights=weights).to(x.dtype)

    count = layer._forms[down].shape[0]
    rows = _project(layer, down, hidden, index).flatten(0, 1)
    rows = layer._apply_post_expert_norm(rows, index.flatten().clamp(0, count - 1))
    weights = weights.float().where((index >= 0) & (index < count), 0)
    out: Tensor = (rows.unflatten(0, index.shape) * weights[..., None]).sum(1).to(x.dtype)
    return out


def _project(
    layer: Any,
    attribute: str,
    x: Tensor,
    index: Tensor,
    epilogue: str = "identity",
    routing_weights: Tensor | None = None,
) -> Tensor:
    dtype = layer._logical_dtype()
    bias = getattr(layer, f"{attribute}_bias").to(dtype) if layer.has_bias else None
    weight: PackedWeight = layer._packed(attribute)
    size_n = layer._forms[attribute].out_features
    return experts_linear(x.to(dtype), index, *weight, size_n, bias, epilogue, routing_weights)


def _fused_epilogue(layer: Any) -> str | None:
    """None if the module's own code must apply the activation."""
    kind = type(getattr(layer, "act_fn", None))
    epilogues = _EPILOGUES.get(f"{kind.__module__}.{kind.__name__}")
    if epilogues is None or not layer.has_gate:
        return epilogues and epilogues[0]
    is_default = type(layer)._apply_gate.__module__ == _INTERFACE
    return epilogues[1] if is_default and "_apply_gate" not in layer.__dict__ else None
