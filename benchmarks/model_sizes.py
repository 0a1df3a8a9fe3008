"""The sizes of real models before and after quantize_, on the meta device. It downloads nothing."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from torch import nn
from transformers.models import qwen3_moe

import torch_fpx_backend as fpx


def qwen3_30b_a3b() -> Any:
    config = qwen3_moe.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
    )
    return qwen3_moe.Qwen3MoeForCausalLM(config)


def llama_3_2_1b() -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def sdxl_unet() -> Any:
    return diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


CASES: list[tuple[Callable[[], nn.Module], str, tuple[str, ...]]] = [
    (qwen3_30b_a3b, "fp6_e2m3", ("linear", "experts")),
    (qwen3_30b_a3b, "int4", ("linear", "experts")),
    (llama_3_2_1b, "fp6_e2m3", ("linear",)),
    (llama_3_2_1b, "fp6_e2m3", ("linear", "embedding")),
    (sdxl_unet, "fp6_e2m3", ("linear",)),
    (sdxl_unet, "fp6_e2m3", ("linear", "conv")),
]


def gigabytes(model: nn.Module) -> str:
    return f"{sum(parameter.nbytes for parameter in model.parameters()) / 1e9:.3f} GB"


if __name__ == "__main__":
    for build, format, include in CASES:
        with torch.device("meta"):
            model = nn.Module.to(build(), torch.bfloat16)
        before = gigabytes(model)
        fpx.quantize_(model, format, include=include)
        print(
            f"{build.__name__}, {format}, {' and '.join(include)}: {before} -> {gigabytes(model)}"
        )
