"""The places where PEFT and LoRA loaders need to know that a layer is quantized."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._layer.holder import Holder
from .._quantize.dequantize import dequantize_layers
from .._quantize.layer_choice import quantized_layers, quantized_weights
from .dense_weights import make_dense
from .stored import hook_state_dicts, replacing


def fuse(method: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses at the start. The layer itself would refuse only after others had been fused."""
    arguments = inspect.signature(method).bind(owner, *args, **kwargs).arguments
    models = [owner]
    if not isinstance(owner, nn.Module):
        models = [getattr(owner, name, None) for name in arguments.get("components") or ()]
    for model in models:
        for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
            if _would_write_to_quantized_layer(module, arguments.get("adapter_names")):
                raise ValueError(
                    f"cannot fuse an adapter into {name}: it is quantized, and rounding would "
                    "erase most of the change. Nothing was fused. Keep the adapter as it is, or "
                    "load the model unquantized, fuse and unload the adapter, then call quantize_"
                )
    return method(owner, *args, **kwargs)


def _would_write_to_quantized_layer(module: Any, adapters: list[str] | None) -> bool:
    if not hasattr(module, "_all_available_adapter_names"):
        return False
    wanted = {*(module.active_adapters if adapters is None else adapters)}
    is_quantized = isinstance(module.get_base_layer(), Holder)
    return is_quantized and not wanted.isdisjoint(module._all_available_adapter_names())


def with_weights_in_state_dict(
    method: Callable[..., Any], cls: type, transformer: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    """Flux's loader looks there for the shape of each layer that a LoRA targets."""
    with hook_state_dicts(transformer, _add_weight):
        return method(cls, transformer, *args, **kwargs)


def _add_weight(layer: Holder, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    state_dict |= {prefix + name: getattr(layer, name) for name in layer._attributes}


def with_dense_copy(
    update: Callable[..., Any], wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """PEFT trains a copy of each of `modules_to_save`, and the quantized original stays."""
    result = update(wrapper, adapter_name, *args, **kwargs)
    trained = wrapper.modules_to_save[adapter_name]
    weights = quantized_weights(trained)
    dequantize_layers(trained)
    for name in weights:
        trained.get_parameter(name).requires_grad_(adapter_name == wrapper.active_adapter)
    return result


def prepare_target_parameters(
    inject: Callable[..., Any],
    tuner: Any,
    peft_config: Any,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A quantized weight is not among the parameters, so PEFT would pass over it.

    Experts can take an adapter in no other way, so they become dense.
    """
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    weights = {
        key: layer
        for key, layer in quantized_weights(model).items()
        if f".{key}".replace(".base_layer.", ".").endswith(targets)
    }
    for key in weights:
        if key.endswith(".weight"):
            raise ValueError(
                f"{key.removesuffix('.weight')} is quantized, so name it in target_modules"
            )
    for key, layer in weights.items():
        if isinstance(layer, Holder):
            make_dense(layer, key.rpartition(".")[2])
    return inject(tuner, peft_config, model, *args, **kwargs)


def prepare_for_training(prepare: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT casts the parameters to float32, and checkpoints only the models that it knows."""
    if not (layers := quantized_layers(model).values()):
        return prepare(model, *args, **kwargs)
    can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
    with replacing(model, is_loaded_in_8bit=can_checkpoint):
        prepared = prepare(model, *args, **kwargs)
    for layer in layers:
        layer._dtype = torch.float32
    return prepared
