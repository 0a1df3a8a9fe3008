"""Makes a transformers config from the metadata of a GGUF file."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.json_objects import Json
from .._base.optional import in_one_line, need
from .._checkpoint.names.llama_cpp_names import ROPE_FACTORS, check_architecture
from .._checkpoint.readers.gguf import GgufFile

# Keys that GGUF defines for every architecture, and that transformers reads for only some.
_STANDARD_KEYS = {
    "attention.key_length": ("head_dim",),
    "attention.key_length_swa": ("head_dim",),  # where the sliding windows have smaller heads
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "context_length": ("n_positions",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "expert_count": ("num_experts", "num_local_experts"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "expert_used_count": ("num_experts_per_tok",),
    "feed_forward_length": ("n_inner",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}
_ROPE_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def gguf_config(file: GgufFile) -> Any:
    check_architecture(file)
    transformers, key = need("transformers"), f"{file.architecture}.block_count"
    # Building the model would take as long as this says.
    if file.metadata.get(key) not in range(1, len(file.tensors) + 1):
        raise ValueError(f"its {key} does not fit its {len(file.tensors)} tensors")
    with in_one_line("its metadata makes no config, so pass config=", ValueError):
        newer = need("transformers.integrations.gguf.gguf_config_mapping")
        if file.architecture in newer.GGUF_CONFIG_ARCHS:
            metadata = file.metadata | {"tokenizer.ggml.tokens": _vocabulary_size(file)}
            settings = newer.get_gguf_config(metadata, (*file.tensors,))
            return transformers.AutoConfig.for_model(**settings)
        settings = _legacy_settings(file)
        prefix = f"{file.architecture}."
        own = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
        if settings["model_type"] == "llama" and own.get("expert_count"):
            settings["model_type"] = "mixtral"  # llama.cpp has one name for both.
        defaults = transformers.AutoConfig.for_model(settings["model_type"]).to_dict()
        settings |= _further_settings(file, own, {"head_dim": None} | defaults, settings)
        config = transformers.AutoConfig.for_model(**settings)
        _amend_rope(config, own, file.tensors)
        return config


def _further_settings(file: GgufFile, own: Json, defaults: Json, settings: Json) -> Json:
    """What transformers would leave at its default, though the file says otherwise."""
    table = need("transformers.integrations.ggml").GGUF_CONFIG_MAPPING.get(file.architecture, {})
    unread = {key for key in own if table.get(key) not in defaults}
    found = {name: own[k] for k, names in _STANDARD_KEYS.items() if k in unread for name in names}
    found["vocab_size"] = _vocabulary_size(file)
    found["pad_token_id"] = settings.get("pad_token_id")
    if own.get("attention.sliding_window") == 0:
        found["sliding_window"] = None
    for name, stored in (("attention_bias", "attn_output"), ("mlp_bias", "ffn_down")):
        if f"blk.0.{stored}.weight" in file.tensors:
            found[name] = f"blk.0.{stored}.bias" in file.tensors
    is_gated = "enc.blk.0.ffn_gate.weight" in file.tensors
    found |= {"feed_forward_proj": "gated-gelu" if is_gated else "relu", "is_gated_act": is_gated}
    scalar = defaults.get("query_pre_attn_scalar")
    if scalar and own.get("attention.key_length", scalar) != scalar:
        # No file has this. For the published models, llama.cpp takes the same value.
        found["query_pre_attn_scalar"] = own["embedding_length"] // own["attention.head_count"]
    return {name: value for name, value in found.items() if name in defaults}


def _vocabulary_size(file: GgufFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise ValueError("the file has no token_embd.weight")
    return len(file.tensors["token_embd.weight"])


def _legacy_settings(file: GgufFile) -> Json:
    """transformers reads one shard, and takes seconds for its vocabulary. So it gets a digest."""
    gguf = need("gguf")
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "digest.gguf"), file.architecture)
        for key, field in file.fields.items():
            is_setting = key.startswith(f"{file.architecture}.") or key.endswith("_token_id")
            is_setting &= ".rope.scaling." not in key  # Its reader of these fails.
            if (is_setting or key == "general.name") and file.metadata[key] not in ("", []):
                writer.add_key_value(key, file.metadata[key], *field.types[:2])
        writer.add_token_list(["a", "b"])
        for name in file.tensors:
            writer.add_tensor(name, torch.zeros(1, device="cpu").numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        legacy = need("transformers.modeling_gguf_pytorch_utils")
        settings: Json = legacy.load_gguf_checkpoint(str(path))["config"]
    settings.pop("_model_name_or_path", None)
    return settings


def _amend_rope(config: Any, own: Json, tensors: dict[str, Tensor]) -> None:
    """transformers reads no scaling of the rotary embedding."""
    settings = getattr(config, "rope_parameters", None) or {}
    settings = settings.get("full_attention", settings)
    if "rope_type" not in settings:
        return
    settings["rope_theta"] = own.get("rope.freq_base", settings["rope_theta"])
    found = {name: own.get(f"rope.scaling.{key}") for key, name in _ROPE_KEYS.items()}
    # To llama.cpp a factor alone is linear, and older files have another key for it.
    if factor := found["factor"] or own.get("rope.scale_linear"):
        found |= {"factor": factor, "rope_type": found["rope_type"] or "linear"}
    if found["rope_type"] not in (None, "none") and (factor or found["rope_type"] != "linear"):
        settings |= {name: value for name, value in found.items() if value is not None}
    if "partial_rotary_factor" in config.rope_parameters and "rope.dimension_count" in own:
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        settings["partial_rotary_factor"] = own["rope.dimension_count"] / size
    divisors, long, short = map(tensors.get, ROPE_FACTORS)
    length = own.get("rope.scaling.original_context_length")
    if long is not None and short is not None:
        settings |= {"rope_type": "longrope", "original_max_position_embeddings": length}
        settings |= {"long_factor": long.tolist(), "short_factor": short.tolist()}
        config.original_max_position_embeddings = length
    elif divisors is not None and settings["rope_type"] == "default":
        # The file has only the result. Loading refuses it, unless these usual bounds give the same.
        settings |= {"rope_type": "llama3", "factor": float(divisors.max())}
        settings |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        settings["original_max_position_embeddings"] = length or 8192
