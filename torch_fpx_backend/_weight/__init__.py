"""What a quantized layer's weight is: a tensor of the dense shape, over the codes and scales.

A write is never lost or rounded. One that scales whole rows goes into the row scales, and any
other that changes a value gives the layer a dense weight again. A weight that belongs to no layer
of ours keeps those dense values itself.
"""

from .base import dense_values
from .calls import linear_operands, packed_embedding, packed_linear
from .tensor import FpxWeight, is_packed_matrix, standalone
from .views import WeightView

# Pickles of 0.1.0 look for the two classes here.
__all__ = [
    "FpxWeight",
    "WeightView",
    "dense_values",
    "is_packed_matrix",
    "linear_operands",
    "packed_embedding",
    "packed_linear",
    "standalone",
]
