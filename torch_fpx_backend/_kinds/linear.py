"""A quantized subclass of nn.Linear, whose own forward still runs."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.form import Form
from .._linear import is_linear_patched
from .._weight import packed_linear
from .derived import Derived


class PackedLinear(Derived):
    _has_own_forward = True

    @staticmethod
    def _class_to_replace(dense: type[nn.Module]) -> type[nn.Module]:
        return nn.Linear

    @staticmethod
    def _dense_forms(layer: Any) -> dict[str, Form]:
        return {"weight": Form("linear", tuple(layer.weight.shape))}

    def forward(self, input: Tensor) -> Tensor:
        # A hook may still hold this method after a write has made the layer dense.
        if is_linear_patched() or not isinstance(self, PackedLinear):
            return nn.Linear.forward(self, input)  # type: ignore[arg-type]
        return packed_linear(input, *self._packed("weight"), self.bias)  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the weight as a new [N, K] tensor, by default in the layer's dtype."""
        return self._values("weight", dtype)
