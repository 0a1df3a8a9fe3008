"""Tells the modules around a layer that it has become quantized, or dense again."""

from typing import Any

from torch import nn

from .._layer.conv1d import is_conv1d
from .._layer.holder import Holder, note_ties


def update_parents(model: nn.Module) -> None:
    note_ties(model.modules())
    for module in model.modules():
        # These fast paths need dense weights. Eager code sees that ours are not; Dynamo does not.
        if isinstance(module, nn.TransformerEncoder) and _has_quantized_layer(module):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer) and _has_quantized_layer(module):
            module.activation_relu_or_gelu = 0  # Only the fast path reads it.
        elif hasattr(type(module), "get_base_layer"):
            _orient_adapter(module)


def _has_quantized_layer(module: nn.Module) -> bool:
    return any(isinstance(child, Holder) for child in module.modules())


def _orient_adapter(adapter: Any) -> None:
    """PEFT's adapters remember that a Conv1D's weight is [K, N], and a quantized one is not."""
    base = adapter.get_base_layer()
    if is_conv1d(base) or getattr(base, "_was_conv1d", False):
        for part in adapter.modules():
            if "fan_in_fan_out" in vars(part):
                part.fan_in_fan_out = is_conv1d(base)
