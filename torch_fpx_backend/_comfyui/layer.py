"""What a linear layer of ComfyUI does once its weight is packed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._functional import dequantize, linear
from .._weight import FpxWeight
from .patched_weight import PatchedWeight
from .patches import Patch, is_for_another_size, low_rank_term, obstacle

Step = Callable[[Tensor], Tensor]
Merge = Callable[[Sequence[Patch], Tensor], Tensor]


class PackedLayer(nn.Module):
    """The weight is a buffer, because ComfyUI merges patches into each parameter that it loads.

    ComfyUI calls the methods and sets the lists that have its names.
    """

    weight: Tensor
    bias: Tensor | None
    down: Tensor | None
    up: Tensor | None
    weight_function: list[Step]
    bias_function: list[Step]

    def hold(self, weight: Tensor, activations: str | None) -> None:
        del self.weight
        self.register_buffer("weight", weight)
        for name in ("down", "up"):
            self.register_buffer(name, None, persistent=False)
        self.weight_function, self.bias_function = [], []
        self.activations = activations
        self.slow_reason: str | None = None
        self.has_misfit = False
        self._patches: list[Patch] = []
        self._patched: Step | None = None
        self._needs_dense = False

    def set_patches(
        self, patches: Sequence[Patch], merge: Merge, wrappers: list[Step], dtype: torch.dtype
    ) -> bool:
        """Returns whether they have changed. `wrappers` then get the dense, patched weight."""
        patches = [each for each in patches if each.strength != 0 or each.base_strength != 1]
        has_changed = [*map(Patch.identity, patches)] != [*map(Patch.identity, self._patches)]
        shape, device = self.weight.shape, self.weight.device
        fitting = [each for each in patches if not is_for_another_size(each, shape)]
        if has_changed or (self.up is not None and self.up.dtype != dtype):
            reason = next(filter(None, (obstacle(each, shape) for each in fitting)), None)
            self.down = self.up = None
            if fitting and not reason:
                self.down, self.up = low_rank_term(fitting, shape, device, dtype)
            self._patches, self.slow_reason = patches, reason
            self.has_misfit = len(fitting) < len(patches)

        def patched(weight: Tensor) -> Tensor:
            return merge(fitting, self.convert_weight(weight)).to(weight.dtype)

        self._patched = patched if fitting else None
        # A model's code that takes the weight from its layer applies these too.
        self.weight_function = [patched, *wrappers] if fitting else [*wrappers]
        self._needs_dense = bool(self.slow_reason or wrappers)
        return has_changed

    def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
        # ComfyUI leaves a layer in main memory if the GPU has no room for it.
        weight = self.weight if self.weight.device == input.device else self.weight.to(input.device)
        bias = self.bias
        if bias is not None:
            bias = bias.to(input, copy=bool(self.bias_function))
            for step in self.bias_function:
                bias = step(bias)
        if self._needs_dense:
            weight = self.convert_weight(weight)
            for step in self.weight_function:
                weight = step(weight)
            return nn.functional.linear(input, weight.to(input.dtype), bias)
        low_rank = None
        if self.down is not None and self.up is not None:
            low_rank = self.down.to(input), self.up.to(input)
        # In compiled code, the backend has the same option. A few layers always get float32.
        is_unrounded = torch.compiler.is_compiling() or (input.is_cuda and input.itemsize > 2)
        activations = None if is_unrounded else self.activations
        return linear(input, weight, bias, low_rank=low_rank, activations=activations)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        # With this flag, nodes such as the one that extracts a LoRA expect the merged weight.
        if self._patched and getattr(self, "comfy_patched_weights", False):
            state[f"{prefix}weight"] = PatchedWeight(self.weight, self._patched)

    def convert_weight(self, weight: Tensor, **_: Any) -> Tensor:
        is_packed = isinstance(weight, FpxWeight)
        return dequantize(weight, torch.float32) if is_packed else weight.float()

    def set_weight(self, weight: Tensor, return_weight: bool = False, **_: Any) -> Tensor | None:
        """The merged weight is dropped, since set_patches gets the same patches."""
        return weight if return_weight else None
