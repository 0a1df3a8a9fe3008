"""pack, linear and dequantize: a packed weight without a layer of ours."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn

from . import _ops
from ._base.messages import check_flag
from ._compile.fusion import eight_bits
from ._compile.fusion.requantize import FEWEST_TOKENS_TO_REQUANTIZE, is_requantized
from ._compile.kernel_choice import target_of, torch_name
from ._formats.casts import check_device
from ._formats.groups import with_group_size
from ._formats.packed_bytes import unguarded
from ._formats.rounding import largest_magnitude, round_weight
from ._native import DEFAULT_FORMAT, core
from ._torch_private import constant_when_traced, without_torch_function
from ._weight import FpxWeight, dense_values, is_packed_matrix, standalone

_log = logging.getLogger("torch_fpx_backend.weight")


def pack(
    weight: Tensor,
    format: str = DEFAULT_FORMAT,
    group_size: int | None = None,
    search: bool = False,
) -> Tensor:
    """Quantize an [N, K] matrix on its device, to a tensor that any module can hold as a weight.

    The other arguments are those of `quantize_`. The result has the matrix's shape and dtype.
    A weight that already has this format keeps its bits.

    Raises:
        ValueError: for a bad argument, or a matrix that holds NaN or Inf.
    """
    chosen = with_group_size(format, group_size)
    check_flag("search", search)
    if not isinstance(weight, Tensor):
        raise ValueError(f"pack takes a tensor, not {type(weight).__name__}")
    if weight.layout != torch.strided or weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(
            f"pack takes a dense, non-empty matrix, not one of shape {[*weight.shape]}"
        )
    _ops.dtype_name(weight.dtype)
    check_device("the weight is", weight.device)
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.no_grad():
        if is_packed_matrix(weight) and weight.format == chosen.name:
            return weight._copied()
        values = dense_values(weight).detach()
        if not largest_magnitude(values).isfinite():
            raise ValueError("the weight holds NaN or Inf")
        rounded = round_weight(values, chosen, search)
        return standalone(rounded.codes, rounded.scales, chosen.name, weight.shape[1], weight.dtype)


def dequantize(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a packed weight's values as a new, plain tensor, by default in the weight's dtype."""
    _check_is_packed("dequantize", weight)
    dtype = dtype or weight.dtype
    if is_packed_matrix(weight):
        return _ops.dequantize(weight.codes, weight.scales, weight.format, weight.depth, dtype)
    return dense_values(weight).to(dtype, copy=True)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    low_rank: tuple[Tensor, Tensor] | None = None,
    activations: str | None = None,
) -> Tensor:
    """F.linear on a packed weight, with what otherwise needs torch.compile.

    Args:
        low_rank: `down` of shape [R, K] and `up` of shape [N, R], in the input's dtype. The kernel
            adds input @ down.T @ up.T, as for a LoRA whose scale is in `up`.
        activations: "fp8" or "int8" rounds each token to 8 bits, at sizes where that is faster.

    Raises:
        ValueError: for a bad argument, or for activations that the GPU or a gradient rules out.
    """
    _check_is_packed("linear", weight)
    if activations not in (None, "fp8", "int8"):
        raise ValueError(f"activations is 'fp8', 'int8' or None, not {activations!r}")
    if low_rank is None and activations is None:
        return nn.functional.linear(input, weight, bias)
    x, bias, *factors = _autocast(input, bias, *(low_rank or ()))
    if low_rank is not None:
        _check_factors(factors, x, weight)
    needs_grad = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, bias, *factors)
    )
    if needs_grad and activations:
        raise ValueError(f"activations={activations!r} has no gradient; use torch.no_grad()")
    # The backend finds the term in this form, and fuses more around it.
    is_left_to_backend = torch.compiler.is_compiling() and not activations
    if needs_grad or is_left_to_backend or not is_packed_matrix(weight) or 0 in x.shape:
        out = nn.functional.linear(x, weight, bias)
        return out + x @ factors[0].T @ factors[1].T if factors else out
    return _fused_linear(x, weight, bias, factors, activations)


def _check_is_packed(function: str, weight: object) -> None:
    if not isinstance(weight, FpxWeight):
        raise ValueError(
            f"{function} takes a weight from pack or a quantized layer, not {type(weight).__name__}"
        )


def _autocast(x: Tensor, *others: Tensor | None) -> list[Any]:
    if not torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
        return [x, *others]
    dtype = torch.get_autocast_dtype(kind)
    return [each if each is None else each.to(dtype) for each in (x, *others)]


def _check_factors(factors: list[Tensor], x: Tensor, weight: Tensor) -> None:
    with without_torch_function():  # which would take as long as a launch
        shapes, (size_n, size_k) = [[*each.shape] for each in factors], weight.shape
    rank = shapes[0][0] if shapes and shapes[0] else 0
    if rank == 0 or shapes != [[rank, size_k], [size_n, rank]]:
        raise ValueError(f"low_rank must have shapes [R, {size_k}] and [{size_n}, R], not {shapes}")
    for each in factors:
        if (each.dtype, each.device) != (x.dtype, x.device):
            raise ValueError(
                f"the input is {x.dtype} on {x.device}, "
                f"but low_rank is {each.dtype} on {each.device}"
            )


def _fused_linear(
    x: Tensor, weight: FpxWeight, bias: Tensor | None, factors: list[Tensor], kind: str | None
) -> Tensor:
    codes, scales, size_k = weight.codes, weight.scales, weight.depth
    if not torch.compiler.is_compiling():
        codes, scales = unguarded(codes), unguarded(scales)
    _ops.check_operands(x, codes, size_k, bias)
    dtype, lows, ups = _ops.dtype_name(x.dtype), [], []
    if factors:
        down, up = factors
        if padding := -down.shape[0] % core.RANK_STEP:
            down, up = (
                nn.functional.pad(down, (0, 0, 0, padding)),
                nn.functional.pad(up, (0, padding)),
            )
        lows, ups = [nn.functional.linear(x.reshape(-1, size_k), down)], [up]

    facts = (weight.format, int(scales.shape[0]), size_k, x.device, kind)
    is_permuted, format, rounding, new_format, fewest_tokens = _constant_route(*facts)
    if is_permuted:
        x, codes = _ops.permute_columns_op(x, codes[-1]), codes[:-1]
    x_scales = None
    if rounding and x.numel() >= fewest_tokens * size_k:
        x, x_scales = _ops.round_tokens_op([x], rounding, "", 0.0, [], False)
        if new_format:
            codes, scales = _ops.requantize_op([codes], [scales], format, size_k, rounding)
            format = new_format
    biases = [] if bias is None else [bias]
    operands = ([codes], [scales], biases, len(biases), lows, ups, len(lows))
    no_norm: tuple[Any, ...] = ("", 0.0, [])
    no_epilogue = (0, 0, "identity", False, "", None, None)
    outputs: list[Tensor] = _ops.fused_linear_op(
        x, *operands, *no_norm, format, size_k, *no_epilogue, x_scales, dtype, False
    )
    return outputs[0]


Route = tuple[bool, str, str, str, int]


@functools.cache
def _route(name: str, size_n: int, size_k: int, device: torch.device, kind: str | None) -> Route:
    """Whether the weight is permuted, and its format in order. For 8 bits, then their dtype, the
    format that the weight is requantized to, and the fewest tokens that gain."""
    format = core.find_format(name)
    unrounded = (format.is_permuted, format.in_order.name, "", "", 0)
    if kind is None:
        return unrounded
    dtype, target = eight_bits.activation_dtype(kind, device), target_of(device)
    if obstacle := eight_bits.k_obstacle(size_k):
        _log.warning("linears keep their activations as they are: %s", obstacle)
        return unrounded
    if target is not None and size_n < eight_bits.FEWEST_OUTPUTS:
        return unrounded
    if not is_requantized(format.in_order.name, dtype):
        return *unrounded[:2], torch_name(dtype), "", eight_bits.FEWEST_TOKENS
    fewest = eight_bits.FEWEST_TOKENS if target is None else FEWEST_TOKENS_TO_REQUANTIZE
    return *unrounded[:2], torch_name(dtype), core.format_of(torch_name(dtype)), fewest


@constant_when_traced
def _constant_route(*facts: Any) -> Route:
    return _route(*facts)
