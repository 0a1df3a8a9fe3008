"""Reads the layers that bitsandbytes, diffusers or transformers have made of quantized weights.

None of those libraries is imported: a model that has such a layer has done so.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.optional import need
from .bitsandbytes import bitsandbytes_source
from .gguf_blocks import gguf_weight
from .lazy import LazyWeight
from .weight import Unsupported

_DIFFUSERS, _TRANSFORMERS = (
    "diffusers.quantizers.gguf.utils",
    "transformers.integrations.gguf.utils",
)
_BITSANDBYTES = {
    nn.Linear: ("Linear4bit", "LinearNF4", "LinearFP4", "Linear8bitLt"),
    nn.Embedding: ("Embedding4bit", "EmbeddingNF4", "EmbeddingFP4", "Embedding8bit"),
}
# By the exact class, as a subclass may compute something else.
_DENSE_CLASSES: dict[str, type[nn.Module]] = {
    f"{_DIFFUSERS}.GGUFLinear": nn.Linear,
    f"{_TRANSFORMERS}.GgufLinear": nn.Linear,
    f"{_TRANSFORMERS}.GgufEmbedding": nn.Embedding,
    **{
        f"bitsandbytes.nn.modules.{n}": kind for kind, names in _BITSANDBYTES.items() for n in names
    },
}
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# What those classes keep beside the weight.
_STATE = (
    *("compute_dtype", "compute_type_is_set", "quant_state", "quant_storage", "state", "index"),
    *("support_avx512bf16_for_cpu", "ggml_type", "device", "dtype"),
)


def _class_name(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def dense_class(layer: nn.Module) -> type[nn.Module] | None:
    """The class that it stands in for, if it is one of those layers."""
    return _DENSE_CLASSES.get(_class_name(layer))


def is_gguf_experts(layer: nn.Module) -> bool:
    return _class_name(layer) == f"{_TRANSFORMERS}.GgufExperts"


def read_layer(name: str, layer: Any) -> Tensor:
    """A lazy weight, or the values of one that the file did not have quantized."""
    weight, shape = layer.weight, _shape(layer)
    if weight.is_meta:
        raise ValueError("its weight is on the meta device; convert before offloading")
    if type(layer).__module__.startswith("bitsandbytes"):
        return LazyWeight.of(bitsandbytes_source(name, _bitsandbytes_parts(layer)))
    number = getattr(layer, "ggml_type", getattr(weight, "quant_type", None))
    if number is None:
        return _plain(weight)
    if (kind := need("gguf").GGMLQuantizationType(number)).name in _FLOAT_TYPES:
        return _plain(weight).view(_FLOAT_TYPES[kind.name])
    lazy = gguf_weight(name, kind, _plain(weight), shape)
    if (order := getattr(layer, "input_permutation", None)) is not None:
        return lazy[:, order.argsort().cpu()]
    return lazy


def _shape(layer: Any) -> tuple[int, int]:
    if dense_class(layer) is nn.Linear:
        return layer.out_features, layer.in_features
    return layer.num_embeddings, layer.embedding_dim


def _plain(tensor: Tensor) -> Tensor:
    return Tensor._make_subclass(Tensor, tensor)


def _bitsandbytes_parts(layer: Any) -> dict[str, Tensor]:
    if isinstance(layer, nn.Linear):  # This also undoes a repacking for the CPU's kernel.
        parts = layer.state_dict()
    elif (state := getattr(layer.weight, "quant_state", None)) is not None:
        parts = {f"weight.{key}": each for key, each in state.as_dict(packed=True).items()}
    else:
        parts = {"SCB": peaks} if (peaks := getattr(layer.weight, "SCB", None)) is not None else {}
    if not parts.keys() & {"SCB", "weight.absmax"}:
        raise Unsupported("bitsandbytes has not quantized it yet, as it does in to(device)")
    return {key: _plain(each) for key, each in (parts | {"weight": layer.weight}).items()}


def compute_dtype(layer: Any, model: nn.Module) -> torch.dtype:
    """That of its inputs and outputs. bitsandbytes' own compute_dtype is only used inside."""
    if type(layer).__module__ == _DIFFUSERS or isinstance(getattr(layer, "dtype", 0), torch.dtype):
        return getattr(layer, "dtype", None) or layer.compute_dtype or torch.get_default_dtype()
    tensors = (getattr(layer, "bias", None), *model.parameters())
    plain = (each for each in tensors if type(each) is nn.Parameter and each.is_floating_point())
    fallback = getattr(layer, "compute_dtype", None) or torch.get_default_dtype()
    return next((each.dtype for each in plain), fallback)


def make_plain(layer: Any, kind: type[nn.Module], weight: nn.Parameter) -> None:
    """Turns the object itself into an nn.Linear or nn.Embedding. It can be repeated."""
    size_n, size_k = weight.shape
    sizes = (size_k, size_n) if kind is nn.Linear else (size_n, size_k)
    if (bias := layer._parameters.get("bias")) is not None:
        values = _plain(bias).to(weight.dtype)
        layer._parameters["bias"] = nn.Parameter(values, bias.requires_grad)
    elif kind is nn.Linear:
        vars(layer).pop("bias", None)
        layer._parameters["bias"] = None
    # A hook keeps the method that it found.
    for name, value in [*vars(layer).items()]:
        if getattr(value, "__func__", None) is type(layer).forward:
            vars(layer)[name] = lambda *args, **kwargs: type(layer).forward(layer, *args, **kwargs)
    for name, value in vars(kind(*sizes, device="meta")).items():
        vars(layer).setdefault(name, value)
    for name in _STATE:
        vars(layer).pop(name, None)
    layer._buffers.pop("input_permutation", None)
    layer._load_state_dict_pre_hooks.clear()
    layer._parameters["weight"] = weight
    layer.__class__ = kind
