"""The places where a library puts a dense weight in place of a quantized one."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .._linear import FpxLinear


def reparametrize(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Pruning and parametrizations compute the weight from a parameter, so they are a write."""
    given = inspect.signature(apply).bind(*args, **kwargs).arguments
    layer, name = given["module"], given.get("name", given.get("tensor_name"))
    if isinstance(layer, FpxLinear) and name == "weight":
        layer._check_writable(layer.codes)
        layer._turn_dense(nn.Parameter(layer.dequantize(), layer._wants_grad()))
    return apply(*args, **kwargs)


def resize(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers freezes the new head if the old weight was frozen, as a packed one always is."""
    head = model.get_output_embeddings()
    if not isinstance(head, FpxLinear):
        return method(model, *args, **kwargs)
    is_trained = head._wants_grad()
    result = method(model, *args, **kwargs)
    model.get_output_embeddings().requires_grad_(is_trained)
    return result
