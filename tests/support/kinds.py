"""Models with each kind of quantized module, and their dense twins."""

import copy

import torch
import transformers
from support.hub_models import llama, mixtral, unet

import torch_fpx_backend as fpx

ALL_KINDS = ("linear", "experts", "embedding", "conv")


def tied_llama():
    return llama(tie_word_embeddings=True, num_hidden_layers=1)


def gemma():
    """Its embedding is a subclass that scales the rows, and its head is tied."""
    config = transformers.Gemma3TextConfig(
        vocab_size=72,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
    )
    return transformers.Gemma3ForCausalLM(config).eval()


def gpt_oss():
    """Its experts are transposed and interleaved, and have biases and a gate of their own."""
    config = transformers.GptOssConfig(
        vocab_size=72,
        hidden_size=40,
        intermediate_size=20,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        num_local_experts=5,
        num_experts_per_tok=2,
        initializer_range=0.2,
    )
    model = transformers.GptOssForCausalLM(config).eval()
    experts = model.model.layers[0].mlp.experts
    for bias in (experts.gate_up_proj_bias, experts.down_proj_bias):
        torch.nn.init.normal_(bias)
    return model


def bart():
    """Three embeddings and the head are tied, and its positions have a forward of their own."""
    config = transformers.BartConfig(
        vocab_size=72,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        max_position_embeddings=16,
    )
    return transformers.BartForConditionalGeneration(config).eval()


MODELS = [gemma, mixtral, gpt_oss, bart, unet]


def packed_names(model):
    """The weights that are packed, by their names in the dense model."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    codes = [name.removesuffix("codes") for name in names if name.endswith("codes")]
    return {name[:-1] if name.endswith("_") else f"{name}weight" for name in codes}


def quantize_beside_twin(model, *args, **options):
    """Quantizes the model, and returns a dense copy that has the rounded weights."""
    twin = copy.deepcopy(model)
    fpx.quantize_(model, *args, **{"include": ALL_KINDS} | options)
    with torch.no_grad():
        for name in packed_names(model):
            owner, _, attribute = name.rpartition(".")
            dense, rounded = (
                twin.get_parameter(name),
                getattr(model.get_submodule(owner), attribute),
            )
            # This holds each value to its own place.
            assert (rounded - dense).norm() <= 0.15 * dense.norm(), name
            dense.copy_(rounded)
    return twin


def assert_near(out, exact, tolerance=2e-5):
    assert out.shape == exact.shape
    assert (out - exact).abs().max() <= tolerance * exact.abs().max()


def packed_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())
