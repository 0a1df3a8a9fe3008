"""Makes a transformers config from the metadata of a GGUF file."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.json_objects import Json, field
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
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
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
_TURN_ENDS = ("<end_of_turn>", "<turn|>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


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
        settings |= _settings_by_layer(file, own, defaults)
        config = transformers.AutoConfig.for_model(**settings)
        _amend_rope(config, own, file.tensors)
        return config


def language_model_config(config: Json, file: GgufFile) -> Json:
    """The part of the original model's config that llama.cpp's converter has kept."""
    if text := field(config, "text_config", dict, {}):  # The other towers go into an mmproj file.
        outer = {key: config[key] for key in ("dtype", "torch_dtype") if config.get(key)}
        config = text | outer | {"tie_word_embeddings": "output.weight" not in file.tensors}
    # It may drop the rows that pad the vocabulary, and the config may leave their number out.
    return config | {"vocab_size": _vocabulary_size(file)}


def end_tokens(file: GgufFile) -> list[int]:
    """A chat model ends its turn with another token than its text.

    Few files have a key for it, so llama.cpp knows it by its spelling.
    """
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
    template = str(file.metadata.get("tokenizer.chat_template", ""))
    # In gpt-oss's template, <|end|> only ends the reasoning.
    known = ("<|return|>", "<|call|>") if "<|return|>" in template else _TURN_ENDS
    used = {each.encode() for each in known if each in template}
    spelled = [index for index, text in enumerate(file.tokens() if used else ()) if text in used]
    return [file.metadata[key] for key in keys if key in file.metadata] + spelled


def _further_settings(file: GgufFile, own: Json, defaults: Json, settings: Json) -> Json:
    """What transformers would leave at its default, though the file says otherwise."""
    table = need("transformers.integrations.ggml").GGUF_CONFIG_MAPPING.get(file.architecture, {})
    unread = {key for key in own if table.get(key) not in defaults}
    found = {name: own[k] for k, names in _STANDARD_KEYS.items() if k in unread for name in names}
    found["vocab_size"] = found["vocab_size_per_layer_input"] = _vocabulary_size(file)
    found["enable_moe_block"] = bool(own.get("expert_count"))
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


def _settings_by_layer(file: GgufFile, own: Json, defaults: Json) -> Json:
    """The file lists a value for each layer, where the config has one for each type of layer."""
    found: Json = {}
    if isinstance(widths := own.get("feed_forward_length"), list):
        found["intermediate_size"] = widths[0]
        if "use_double_wide_mlp" in defaults:
            found["use_double_wide_mlp"] = widths[-1] == 2 * widths[0]
    slides = own.get("attention.sliding_window_pattern")
    if not isinstance(slides, list) or "layer_types" not in defaults:
        return found
    found["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
    if "attention_k_eq_v" in defaults and not all(slides):
        full = slides.index(False)
        found["attention_k_eq_v"] = not any(
            f"blk.{full}.attn_{name}.weight" in file.tensors for name in ("v", "qkv")
        )
        if isinstance(heads := own.get("attention.head_count_kv"), list):
            found |= {"num_key_value_heads": heads[0], "num_global_key_value_heads": heads[full]}
    return found


def _vocabulary_size(file: GgufFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise ValueError("the file has no token_embd.weight")
    return len(file.tensors["token_embd.weight"])


def _legacy_settings(file: GgufFile) -> Json:
    """transformers reads one shard, and takes seconds for its vocabulary. So it gets a digest."""
    gguf = need("gguf")
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "digest.gguf"), file.architecture)
        for key, record in file.fields.items():
            is_setting = key.startswith(f"{file.architecture}.") or key.endswith("_token_id")
            is_setting &= ".rope.scaling." not in key  # Its reader of these fails.
            if is_setting and file.metadata[key] not in ("", []):
                writer.add_key_value(key, file.metadata[key], *record.types[:2])
        # It chooses a class by the model's name, which is only that of someone's folder.
        writer.add_name("umt5" if "enc.blk.1.attn_rel_b.weight" in file.tensors else "model")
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
    if "sliding_attention" in settings and "rope.freq_base_swa" in own:
        settings["sliding_attention"]["rope_theta"] = own["rope.freq_base_swa"]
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
