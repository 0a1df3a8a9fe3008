"""ComfyUI knows a text encoder by transformers' names, and llama.cpp has given it others."""

from torch import Tensor

from .._base.optional import need
from .._checkpoint.readers.gguf import GgufFile

_T5 = (
    "shared",
    "encoder.final_layer_norm",
    *(f"encoder.block.{{}}.layer.{index}.layer_norm" for index in (0, 1)),
    *(f"encoder.block.{{}}.layer.0.SelfAttention.{name}" for name in "qkvo"),
    "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias",
    *(f"encoder.block.{{}}.layer.1.DenseReluDense.{name}" for name in ("wi_0", "wi_1", "wo")),
)
_QWEN = (
    *("model.embed_tokens", "model.norm", "lm_head"),
    *(f"model.layers.{{}}.{name}_layernorm" for name in ("input", "post_attention")),
    *(f"model.layers.{{}}.self_attn.{name}_proj" for name in "qkvo"),
    *(f"model.layers.{{}}.self_attn.{name}_norm" for name in "qk"),
    *(f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")),
)
# For these, llama.cpp changes nothing but the names.
_LAYERS = {"t5encoder": _T5, "qwen2": _QWEN, "qwen3": _QWEN}


def with_original_names(file: GgufFile) -> dict[str, Tensor]:
    """A diffusion model has them already."""
    if "token_embd.weight" not in file.tensors:
        return dict(file.tensors)
    if file.architecture not in _LAYERS:
        raise ValueError(
            f"it is a {file.architecture!r} model, and of llama.cpp's text encoders only "
            f"{', '.join(_LAYERS)} are supported. Use its safetensors file"
        )
    gguf = need("gguf")
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    blocks = sum(name.endswith("attn_norm.weight") for name in file.tensors)
    table = gguf.get_tensor_name_map(kinds[file.architecture], blocks)
    layers = (each.format(index) for each in _LAYERS[file.architecture] for index in range(blocks))
    originals = {table.get_name(layer): layer for layer in layers}
    if not any("ffn_gate" in name for name in file.tensors):  # the first T5
        originals = {name: layer.replace(".wi_1", ".wi") for name, layer in originals.items()}
    tensors = {}
    for name, tensor in file.tensors.items():
        layer, _, attribute = name.rpartition(".")
        if layer not in originals:
            raise ValueError(f"{name} has no place in a {file.architecture} model")
        tensors[f"{originals[layer]}.{attribute}"] = tensor
    return tensors
