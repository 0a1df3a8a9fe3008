"""A diffusion model as a web UI runs it: not compiled, and with its LoRA merged if it is dense."""

import copy
import re

import torch
from diffusion_models import ADAPTED
from torch import Tensor, nn

import torch_fpx_backend as fpx

RANK = 32


class PackedLinear(nn.Module):
    def __init__(self, dense: nn.Linear, format: str, activations: str | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(fpx.pack(dense.weight, format), requires_grad=False)
        self.bias, self.activations = dense.bias, activations
        self.factors = nn.ParameterList()

    def forward(self, x: Tensor) -> Tensor:
        low_rank = (self.factors[0], self.factors[1]) if self.factors else None
        return fpx.linear(
            x, self.weight, self.bias, low_rank=low_rank, activations=self.activations
        )


def join_projections(model: nn.Module) -> None:
    """Q, K and V become one layer, as in Flux's original code and in ComfyUI."""
    model.fuse_qkv_projections()  # type: ignore[operator]
    for attention in [*model.modules()]:
        for joined, parts in (("to_qkv", "to_{}"), ("to_added_qkv", "add_{}_proj")):
            for letter in "qkv" if hasattr(attention, joined) else "":
                delattr(attention, parts.format(letter))


def prepare_eager(
    model: nn.Module, format: str | None, activations: str | None, has_lora: bool
) -> nn.Module:
    """Changes the model, and returns its twin in float32."""
    join_projections(model)
    twin = copy.deepcopy(model).float()
    torch.manual_seed(1)
    for name, layer in [*model.named_modules()]:
        if not isinstance(layer, nn.Linear):
            continue
        exact = twin.get_parameter(f"{name}.weight")
        factors = []
        if has_lora and re.fullmatch(ADAPTED, name):
            size_n, size_k = exact.shape
            down = torch.randn(RANK, size_k).to(layer.weight) / size_k**0.5
            factors = [down, torch.randn(size_n, RANK).to(down) * 0.05]
        if format:
            model.set_submodule(name, packed := PackedLinear(layer, format, activations))
            packed.factors.extend(factors)
            exact.copy_(fpx.dequantize(packed.weight, torch.float32))
        if factors:
            exact.addmm_(factors[1].float(), factors[0].float())
        if not format:
            layer.weight.copy_(exact)
    return twin
