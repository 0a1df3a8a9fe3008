"""Turns quantized layers back into the dense ones that they came from."""

from functools import partial

from torch import nn

from .._base.interrupts import run_to_the_end
from .._base.messages import shown_name
from .._layer.holder import Holder
from .layer_choice import quantized_layers
from .parents import update_parents


def dequantize_layers(model: nn.Module) -> None:
    layers = quantized_layers(model)
    for name, layer in layers.items():
        is_hooked = getattr(layer.forward, "__func__", None) is not type(layer).forward
        # A hook keeps the forward that it found, which cannot run a Conv1D.
        if (is_hooked and layer._was_conv1d) or not layer._is_resident():
            cause = "it is offloaded, hooked or split"
            raise ValueError(f"cannot dequantize {shown_name(name)}: {cause}")
    steps = [partial(_dequantize_layer, layer) for layer in layers.values()]
    run_to_the_end([*steps, partial(update_parents, model)])


def _dequantize_layer(layer: nn.Module) -> None:
    if isinstance(layer, Holder):
        weights = {name: layer._dense_parameter(name, True) for name in layer._attributes}
        for sharer in layer._sharers():
            sharer._give_up(weights)
