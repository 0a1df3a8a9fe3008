"""The places where a library expects a layer's weight to be a dense parameter."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from .._layer.state_dict import KEYS
from .._linear import FpxLinear
from .._quantize.layer_choice import quantized_layers
from .stored import replacing


def reparametrize(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Pruning and parametrizations compute the weight from a parameter, so they are a write."""
    given = inspect.signature(apply).bind(*args, **kwargs).arguments
    layer, name = given["module"], given.get("name", given.get("tensor_name"))
    if isinstance(layer, FpxLinear) and name == "weight":
        layer._check_writable(layer.codes)
        layer._turn_dense(nn.Parameter(layer.dequantize(), layer._wants_grad()))
    return apply(*args, **kwargs)


def count(method: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    """Counts weights, where the library would count the bytes that hold them."""
    total = method(model, *args, **kwargs)
    if inspect.signature(method).bind(model, *args, **kwargs).arguments.get("only_trainable"):
        return total
    layers = {id(each.codes): each for each in model.modules() if isinstance(each, FpxLinear)}
    return total + sum(
        each.out_features * each.in_features - each.codes.numel() - each.scales.numel()
        for each in layers.values()
    )


def excuse_missing(adjust: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model may expect no weight for a layer, as an MTP head does for the one that it shares."""
    patterns = {*(model._keys_to_ignore_on_load_missing or ())}
    parts = {
        f"^{re.escape(name)}\\.({'|'.join(KEYS)})$"
        for name in (quantized_layers(model) if patterns else ())
        if any(re.search(pattern, f"{name}.weight") for pattern in patterns)
    }
    with replacing(model, _keys_to_ignore_on_load_missing=patterns | parts):
        return adjust(model, *args, **kwargs)


def resize(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers freezes the new head if the old weight was frozen, as a packed one always is."""
    head = model.get_output_embeddings()
    if not isinstance(head, FpxLinear):
        return method(model, *args, **kwargs)
    is_trained = head._wants_grad()
    result = method(model, *args, **kwargs)
    model.get_output_embeddings().requires_grad_(is_trained)
    return result
