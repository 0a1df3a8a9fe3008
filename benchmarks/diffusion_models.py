"""Diffusion models with random weights, and the inputs of one step."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from random_sdxl import building_on, random_unet

Step = tuple[nn.Module, dict[str, Any]]
# Every attention and feed-forward layer. Flux's own last layer is also a `proj_out`.
ADAPTED = (
    r".*\.(to_[qkv]|to_(added_)?qkv|to_out\.0|add_[qkv]_proj|to_add_out|net\.0\.proj|net\.2)"
    r"|single_transformer_blocks\.\d+\.proj_(mlp|out)"
)


class Blocks(nn.Module):
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor) -> Tensor:
        for block in self.blocks:
            hidden_states = block(hidden_states, encoder_hidden_states=encoder_hidden_states)
        return hidden_states


def _sdxl(_: int) -> Step:
    """The whole UNet, at 1024 x 1024 with guidance."""
    sizes = torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]] * 2)
    return random_unet().to(memory_format=torch.channels_last), {
        "sample": torch.randn(2, 4, 128, 128),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 1280), "time_ids": sizes},
    }


def _sdxl_blocks(width: int, tokens: int, depth: int) -> Step:
    block: Any = BasicTransformerBlock
    blocks = Blocks(block(width, width // 64, 64, cross_attention_dim=2048) for _ in range(depth))
    return blocks, {
        "hidden_states": torch.randn(2, tokens, width),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
    }


def _flux(depth: int) -> Step:
    """FLUX.1 at 1024 x 1024. It has 19 double blocks, and twice as many single ones."""
    build: Any = diffusers.FluxTransformer2DModel
    places = torch.cartesian_prod(torch.arange(1), torch.arange(64), torch.arange(64))
    return build(num_layers=depth, num_single_layers=2 * depth, guidance_embeds=True), {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
        "img_ids": places.to(torch.get_default_dtype()),
        "txt_ids": torch.zeros(512, 3),
    }


def _wan(depth: int) -> Step:
    """Wan 2.1 14B, which has 40 blocks, on 33 frames of 832 x 480."""
    build: Any = diffusers.WanTransformer3DModel
    return build(num_layers=depth), {
        "hidden_states": torch.randn(1, 16, 9, 60, 104),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "timestep": torch.tensor([500]),
    }


class Model(NamedTuple):
    dtype: torch.dtype
    build: Callable[[int], Step]  # from a number of blocks


MODELS = {
    "sdxl": Model(torch.float16, _sdxl),
    "sdxl-640": Model(torch.float16, lambda depth: _sdxl_blocks(640, 4096, depth)),
    "sdxl-1280": Model(torch.float16, lambda depth: _sdxl_blocks(1280, 1024, depth)),
    "flux": Model(torch.bfloat16, _flux),
    "wan": Model(torch.bfloat16, _wan),
}


def build(name: str, depth: int, device: str = "cuda") -> Step:
    """It is the same in every process."""
    torch.manual_seed(0)
    with building_on(device, MODELS[name].dtype):
        model, inputs = MODELS[name].build(depth)
    return model.eval(), inputs


def add_lora(model: nn.Module) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(1)
    config = LoraConfig(r=32, lora_alpha=16, target_modules=ADAPTED, init_lora_weights=False)
    inject_adapter_in_model(config, model).eval()
