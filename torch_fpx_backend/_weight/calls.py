"""F.linear and F.embedding on codes and scales."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from .. import _ops
from .._torch_private import (
    without_torch_function,
)


def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, size_k: int, bias: Tensor | None
) -> Tensor:
    """Skips the packed bytes' __torch_function__, unless another operand has one too."""
    # Dynamo skips it in the compiled graph only if it has traced it.
    if has_torch_function_variadic(x, bias) or is_dynamo_compiling():
        return _ops.linear(x, codes, scales, format, size_k, bias)
    with without_torch_function():
        return _ops.linear(x, codes, scales, format, size_k, bias)


def packed_embedding(
    indices: Tensor, codes: Tensor, scales: Tensor, format: str, size_k: int, dtype: torch.dtype
) -> Tensor:
    out: Tensor = torch.ops.fpx.embedding(
        indices, codes, scales, format, size_k, _ops.dtype_name(dtype)
    )
    return out


def embedding_operands(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> tuple[Any, Any, Any]:
    """The others change only the weight's gradient."""
    return input, weight, max_norm


def linear_operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    """Binds F.linear's arguments, however they were passed."""
    return input, weight, bias
