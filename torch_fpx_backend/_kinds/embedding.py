"""A quantized nn.Embedding, which dequantizes only the rows that it looks up."""

from typing import Any

from torch import Tensor, nn

from .._base.form import Form
from .._layer.holder import stock_forward
from .._weight import packed_embedding
from .derived import Derived

_STOCK_FORWARD = stock_forward(nn.Embedding)


class PackedEmbedding(Derived):
    @staticmethod
    def _class_to_replace(dense: type[nn.Module]) -> type[nn.Module]:
        return nn.Embedding

    @staticmethod
    def _dense_forms(layer: Any) -> dict[str, Form]:
        return {"weight": Form("embedding", tuple(layer.weight.shape))}

    def forward(self, input: Tensor) -> Tensor:
        # A hook may still hold this method after a write has made the layer dense.
        if nn.Embedding.forward is not _STOCK_FORWARD or not isinstance(self, PackedEmbedding):
            return nn.Embedding.forward(self, input)  # type: ignore[arg-type]
        return packed_embedding(input, *self._packed("weight"), self._dtype)
