"""The places where a library expects a layer's weight to be a dense parameter."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from .._base.description import EXTRA_STATE
from .._base.form import part_names
from .._layer.holder import Holder
from .._quantize.layer_choice import quantized_weights
from .stored import replacing


def make_dense(layer: Holder, attribute: str) -> None:
    """As a write to that weight would."""
    codes = layer._codes(attribute)
    layer._check_writable(codes)
    layer._turn_dense(codes, layer._dense_parameter(attribute, layer._wants_grad()))


def reparametrize(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Pruning and parametrizations compute the weight from a parameter, so they are a write."""
    given = inspect.signature(apply).bind(*args, **kwargs).arguments
    layer, name = given["module"], given.get("name", given.get("tensor_name"))
    if isinstance(layer, Holder) and name in layer._attributes:
        make_dense(layer, name)
    return apply(*args, **kwargs)


def count(method: Callable[..., int], model: Any, *args: Any, **kwargs: Any) -> int:
    """Counts weights, where the library would count the bytes that hold them."""
    total = method(model, *args, **kwargs)
    options = inspect.signature(method).bind(model, *args, **kwargs).arguments
    if options.get("only_trainable"):
        return total
    counted = set()
    for layer in model.modules():
        for name, form in layer._forms.items() if isinstance(layer, Holder) else ():
            codes, scales, *_ = layer._packed(name)
            if id(codes) not in counted:
                counted.add(id(codes))
                is_left_out = form.kind == "embedding" and options.get("exclude_embeddings")
                total += (not is_left_out) * math.prod(form.shape) - codes.numel() - scales.numel()
    return total


def find_weight(method: Callable[..., Any], model: Any, target: str) -> Any:
    """tie_weights looks up the weight to share, and a packed one is no parameter."""
    owner, _, attribute = target.rpartition(".")
    try:
        return method(model, target)
    except AttributeError:
        layer = model.get_submodule(owner)
        if isinstance(layer, Holder) and attribute in layer._attributes:
            return getattr(layer, attribute)
        raise


def with_dense_names(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """For a method that looks for ties, or for the embedding, among a model's named parameters."""
    with ExitStack() as stack:
        for part in model.modules() if isinstance(model, nn.Module) else ():
            if hasattr(type(part), "_tied_weights_keys") and quantized_weights(part):
                stack.enter_context(
                    replacing(
                        part,
                        named_parameters=partial(_under_dense_names, part),
                        parameters=partial(_parameters, part),
                    )
                )
        return method(model, *args, **kwargs)


def _under_dense_names(
    model: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[tuple[str, nn.Parameter]]:
    """The scales stand for a weight: they have its number of rows, and are tied as it is."""
    weights = {part: key for key in quantized_weights(model) for part in part_names(key)}
    for name, parameter in type(model).named_parameters(model, *args, **kwargs):
        if name not in weights or name.endswith("scales"):
            yield weights.get(name, name), parameter


def _parameters(model: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
    return (parameter for _, parameter in type(model).named_parameters(model, recurse=recurse))


def excuse_missing(adjust: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model may expect no weight for a layer, as an MTP head does for the one that it shares."""
    patterns = {*(model._keys_to_ignore_on_load_missing or ())}
    parts = {
        f"^{re.escape(part)}$"
        for key in (quantized_weights(model) if patterns else ())
        if any(re.search(pattern, key) for pattern in patterns)
        for part in (*part_names(key), f"{key.rpartition('.')[0]}.{EXTRA_STATE}")
    }
    with replacing(model, _keys_to_ignore_on_load_missing=patterns | parts):
        return adjust(model, *args, **kwargs)


def resize(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers freezes the new head if the old weight was frozen, as a packed one always is."""
    head = model.get_output_embeddings()
    if not isinstance(head, Holder):
        return method(model, *args, **kwargs)
    is_trained = head._wants_grad()
    result = method(model, *args, **kwargs)
    model.get_output_embeddings().requires_grad_(is_trained)
    return result
