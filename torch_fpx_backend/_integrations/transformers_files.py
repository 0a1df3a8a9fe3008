"""Which files transformers opens, and what it makes of their keys. This file needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._base.messages import printable, some
from .._base.versions import is_ours
from .._checkpoint.contents import packed_weights
from .._checkpoint.folders import last_saved
from .._checkpoint.headers import read_index
from .hidden_config import refuse


def resolve(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers leaves a single file behind when it saves shards, and then prefers that file."""
    files, sharding = method(*args, **kwargs)
    if sharding or not files or kwargs.get("transformers_explicit_filename"):
        return files, sharding
    file, variant = Path(files[0]), f".{kwargs['variant']}" if kwargs.get("variant") else ""
    index = file.with_name(f"model.safetensors.index{variant}.json")
    if file.name != f"model{variant}.safetensors":
        return files, sharding
    try:
        last, is_quantized = last_saved(file, index), packed_weights(read_index(index))
    except ValueError:
        return files, sharding  # Usually no index. A damaged file is named when it is opened.
    if last == index:
        return method(*args, **kwargs | {"transformers_explicit_filename": index.name})
    if last is None and is_quantized:
        raise ValueError(
            f"{printable(str(file.parent))} has two models, {file.name} and the shards of "
            f"{index.name}. Remove the one that you do not want"
        )
    return files, sharding


def load(method: Callable[..., Any], model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """No quantizer's hook sees the tensors of `state_dict=` before they are cast."""
    load_config = kwargs.get("load_config") or args[1]
    if state_dict is not None and _is_ours(load_config.hf_quantizer):
        load_config.hf_quantizer.check_tensors(model, state_dict)
    result = method(model, state_dict and {**state_dict}, *args, **kwargs)
    # load_adapter has no place for an adapted head's own weight while that head is quantized.
    heads = [key for key in result[0].unexpected_keys if key.endswith(".base_layer.weight")]
    modules = dict(model.named_modules()) if heads else {}
    layers: list[Any] = [modules.get(key.removesuffix(".weight")) for key in heads]
    if layers := [layer for layer in layers if hasattr(layer, "codes")]:
        from .._quantize.dequantize import dequantize_layers

        for layer in layers:
            dequantize_layers(layer)
        return method(model, state_dict, *args, **kwargs)
    return result


def finalize(method: Callable[..., Any], model: Any, load_config: Any, loading_info: Any) -> Any:
    """Runs before transformers makes up the missing weights."""
    prefix = f"{model.base_model_prefix}."
    refuse(model, loading_info.unexpected_keys, prefix)
    # transformers reports the errors of quantizing a weight itself.
    if _is_ours(load_config.hf_quantizer) and not loading_info.conversion_errors:
        load_config.hf_quantizer.check_all_arrived()
    if not (_is_ours(load_config.hf_quantizer) and load_config.hf_quantizer.pre_quantized):
        return method(model, load_config, loading_info)
    from .._quantize.layer_choice import quantized_weights

    # As patterns to ignore, the descriptions would take quadratic time.
    described = {key.removeprefix(prefix) for key in quantized_weights(model)}
    loading_info.unexpected_keys = {
        key for key in loading_info.unexpected_keys if key.removeprefix(prefix) not in described
    }
    loading_info.unexpected_keys -= load_config.hf_quantizer.unplaced
    loading_info = method(model, load_config, loading_info)
    # Another head or a pooler may be new, but no part of the class's own blocks.
    lost = [key for key in loading_info.missing_keys if any(map(str.isdigit, key.split(".")))]
    if lost and model.config.architectures == [type(model).__name__]:
        saved = load_config.hf_quantizer.keys_as_saved(model)
        if lost := [key for key in lost if key in saved]:
            raise ValueError(f"the checkpoint lacks {some(lost)}, which would be random")
    return loading_info


def _is_ours(quantizer: Any) -> bool:
    return is_ours(getattr(quantizer, "quantization_config", None))
