"""What llama.cpp's converter does to a language model, beyond renaming its tensors."""

import gguf
import pytest
import torch
import transformers
from support.checkpoint_files import contents
from support.gguf_files import LLAMA, blocks, llama_tensors, write_gguf, write_llama

import torch_fpx_backend as fpx

IDS = torch.arange(3, 23)[None]
SIZES = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
GEMMA = SIZES | {"num_hidden_layers": 4, "num_key_value_heads": 2, "sliding_window": 8}
GEMMA |= {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_KEYS = {
    **{"block_count": 4, "embedding_length": 64, "feed_forward_length": 32},
    **{"attention.head_count": 4, "attention.head_count_kv": 2, "attention.sliding_window": 8},
    **{"attention.key_length": 32, "attention.key_length_swa": 16},
    **{"attention.sliding_window_pattern": [True, False] * 2},
    **{"embedding_length_per_layer_input": 0},
}


def randomized(model):
    for each in model.requires_grad_(False).parameters():
        each.add_(torch.randn_like(each) / 10)
    return model.eval()


def stored_tensors(model, architecture, renamed=()):
    names, tensors = gguf.get_tensor_name_map(architecture, 4), {}
    for name, tensor in model.named_parameters():
        for old, new in renamed:
            name = name.replace(old, new)
        stored = names.get_name(name, (".weight", ".bias", ".scale"))
        tensors[
            stored if stored.endswith(("weight", "bias", "scale", "_a")) else f"{stored}.weight"
        ] = tensor
    return tensors


def gemma(**settings):
    config = transformers.Gemma4TextConfig(**GEMMA | settings)
    model = randomized(transformers.Gemma4ForCausalLM(config))
    renamed = (
        ("router.scale", "router.proj.scale"),
        ("router.per_expert_scale", "experts.down_proj.scale"),
    )
    tensors = stored_tensors(model, gguf.MODEL_ARCH.GEMMA4, renamed)
    return model, tensors | {f"blk.{i}.layer_output_scale.weight": torch.ones(1) for i in range(4)}


def write_gemma(path, tensors, keys):
    metadata = {f"gemma4.{key}": value for key, value in (GEMMA_KEYS | keys).items()}
    return write_gguf(path, tensors, "gemma4", metadata)


def test_layers_that_share_keys_and_have_wider_feed_forwards(tmp_path):
    model, tensors = gemma(
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=40,
    )
    keys = {"attention.shared_kv_layers": 2, "feed_forward_length": [32, 32, 64, 64]}
    keys |= {"embedding_length_per_layer_input": 8}
    tensors |= {f"blk.2.attn_{name}.weight": torch.ones(32, 64) for name in "kv"}  # unused
    loaded = fpx.load(write_gemma(tmp_path / "a.gguf", tensors, keys))
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_a_router_with_scales_and_full_attention_with_its_own_heads(tmp_path):
    model, tensors = gemma(
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True},
        **{"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16},
    )
    keys = {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 16}
    keys |= {"attention.head_count_kv": [2, 1, 2, 1]}
    loaded = fpx.load(write_gemma(tmp_path / "a.gguf", tensors, keys))
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_the_original_config_may_have_a_vision_tower_and_a_padded_vocabulary(tmp_path):
    model, tensors = gemma()
    text = model.config.to_dict() | {"vocab_size": 64}
    config = transformers.Gemma4Config(text_config=text, vision_config={"num_hidden_layers": 1})
    config.architectures = ["Gemma4ForConditionalGeneration"]
    loaded = fpx.load(write_gemma(tmp_path / "a.gguf", tensors, {}), config=config)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_joined_queries_keys_and_values_stay_quantized(tmp_path):
    apart = fpx.load(write_llama(tmp_path / "a.gguf", tensors := llama_tensors()))
    parts = [tensors.pop(f"blk.0.attn_{name}.weight") for name in "qkv"]
    data = torch.cat([torch.from_numpy(each[1]) for each in parts]).numpy()
    tensors["blk.0.attn_qkv.weight"] = (parts[0][0], data)
    assert contents(fpx.load(write_llama(tmp_path / "b.gguf", tensors))) == contents(apart)
    tensors["blk.0.attn_qkv.weight"] = blocks("Q4_K", 500, 256)
    with pytest.raises(ValueError, match=r"blk\.0\.attn_qkv\.weight does not fit"):
        fpx.load(write_llama(tmp_path / "c.gguf", tensors))


def test_joined_inputs_of_linear_attention(tmp_path):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = transformers.Qwen3_5TextConfig(**SIZES, **heads, num_hidden_layers=1)
    model = randomized(transformers.Qwen3_5ForCausalLM(config))
    tensors = stored_tensors(model, gguf.MODEL_ARCH.QWEN35, [("dt_bias", "dt_proj.bias")])
    tensors["blk.0.ssm_a"] = -torch.rand(4)
    tensors["blk.0.ssm_conv1d.weight"].squeeze_(1)
    apart = fpx.load(write_gguf(tmp_path / "a.gguf", tensors, "qwen35"), config=config)
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for name, parts in joined.items():
        tensors[f"blk.0.{name}.weight"] = torch.cat(
            [tensors.pop(f"blk.0.{n}.weight") for n in parts]
        )
    path = write_gguf(tmp_path / "b.gguf", tensors, "qwen35")
    assert contents(fpx.load(path, config=config)) == contents(apart)


def test_the_models_name_gives_it_no_sliding_window(tmp_path):
    metadata = {f"llama.{key}": value for key, value in LLAMA.items()} | {"general.name": "mistral"}
    model = fpx.load(write_gguf(tmp_path / "a.gguf", llama_tensors(), "llama", metadata))
    assert getattr(model.config, "sliding_window", None) is None


def test_umt5_is_known_by_its_tensors(tmp_path):
    config = transformers.UMT5Config(
        vocab_size=40, d_model=32, d_kv=8, d_ff=16, num_layers=2, num_heads=4
    )
    model = randomized(transformers.UMT5EncoderModel(config))
    keys = {"block_count": 2, "embedding_length": 32, "feed_forward_length": 16}
    keys |= {"attention.head_count": 4, "attention.key_length": 8}
    metadata = {f"t5encoder.{key}": value for key, value in keys.items()}
    tensors = stored_tensors(model, gguf.MODEL_ARCH.T5ENCODER)
    path = write_gguf(
        tmp_path / "a.gguf", tensors, "t5encoder", metadata | {"general.name": "Text_Encoder"}
    )
    torch.testing.assert_close(fpx.load(path)(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("template", "ends"),
    [("", 1), ("{{ text }}<|end|>", [1, 2]), ("{{ thought }}<|end|>{{ text }}<|return|>", [1, 3])],
)
def test_generation_stops_where_the_chat_template_ends_a_turn(template, ends, padding, tmp_path):
    tokens = ["a", "</s>", "<|end|>", "<|return|>", "<|im_end|>", *["é"] * padding]
    metadata = {f"llama.{key}": value for key, value in LLAMA.items()}
    metadata |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 1}
    metadata |= {"tokenizer.chat_template": template}
    model = fpx.load(write_gguf(tmp_path / "a.gguf", llama_tensors(), "llama", metadata))
    assert model.generation_config.eos_token_id == ends
