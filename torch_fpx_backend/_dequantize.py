"""Turns quantized layers back into the dense ones that they came from."""

import importlib

import torch
from torch import nn

from ._linear import CONV1D_MODULE, FpxLinear


def dequantize_layers(layers: dict[str, FpxLinear]) -> None:
    for name, layer in layers.items():
        is_hooked = getattr(layer.forward, "__func__", None) is not FpxLinear.forward
        if is_hooked or layer.codes.is_meta:
            raise ValueError(f"cannot dequantize {name}: it is offloaded, hooked or split")
    for layer in dict.fromkeys(layers.values()):
        with torch.inference_mode(False):
            weight = layer.dequantize()
            kind = nn.Linear
            if layer._was_conv1d:
                weight, kind = weight.T.contiguous(), importlib.import_module(CONV1D_MODULE).Conv1D
            layer._give_up(kind)
            layer.weight = nn.Parameter(weight)  # type: ignore[misc]
