"""The torch.ops.fpx operators: schemas, shapes and gradients. Their kernels are in csrc/ops.

A weight is `codes`, `scales` (one a row), `format` and `in_features`. In our layout `format` is a
format's name, and the codes also hold any block scales and zeros. For another library's layout it
has further words (see WeightSpec in codegen/descriptor.h), and any tensor may be a view. Block
scales and zeros are then two more tensors, the `grids`. A weight's value is
((code - zero point) * block scale + offset) * row scale.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._base.identity import code_digest
from ._layout import dequantize_with_aten
from ._native import core
from ._torch_private import in_any_autocast, in_forward_mode_autograd, in_function_transform

DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}


code_digest()  # Taken now, as an upgrade may replace the files while this process runs.

_WEIGHT = "Tensor codes, Tensor? scales, str format, int in_features"
_GRIDS = "Tensor? block_scales=None, Tensor? zeros=None"
_PRODUCTS = {
    "linear": f"(Tensor x, {_WEIGHT}, Tensor? bias, {_GRIDS}) -> Tensor",
    # The same kernel. An autograd formula costs 3 µs a call, even when nothing needs a gradient.
    "linear_no_grad": f"(Tensor x, {_WEIGHT}, Tensor? bias, {_GRIDS}) -> Tensor",
    # One op, so that no compiler keeps the dequantized weight from the forward pass for it.
    "linear_backward": f"(Tensor grad, {_WEIGHT}, {_GRIDS}) -> Tensor",
}
_CONTIGUOUS_SCHEMAS = (
    *(name + signature for name, signature in _PRODUCTS.items()),
    "dequantize_with_aten(Tensor(a!) out, Tensor codes, Tensor scales, int format_index) -> ()",
    f"embedding(Tensor indices, {_WEIGHT}, str dtype, {_GRIDS}) -> Tensor",
    "encode(Tensor values, str format) -> Tensor",
    "decode(Tensor codes, str format) -> Tensor",
    "pack(Tensor codes, Tensor? block_scales, str format, Tensor? zeros=None) -> Tensor",
)
_STRIDED_SCHEMAS = (
    # The overload differs only in its tag. By default Inductor writes x contiguously, which spares
    # the kernel a copy, but it would also copy a weight that is a strided view.
    *(f"{name}.strided{signature}" for name, signature in _PRODUCTS.items()),
    f"dequantize({_WEIGHT}, str dtype, {_GRIDS}) -> Tensor",
    # It does not read x. But a compiler cannot fold it to a constant, nor run it before x exists.
    f"dequantize_for(Tensor x, {_WEIGHT}, str dtype, {_GRIDS}) -> Tensor",
    # What the fusion passes emit; it has no gradient. Several weights of one format multiply x, and
    # an epilogue takes each product, or each two. A lone output may then be residual + gate * that,
    # where each row of the gate serves an equal run of tokens. Plain products may instead be
    # concatenated into one output. Bit i of bias_mask says whether weight i has one of the biases.
    # Likewise for the terms low @ up.T, which are added to the products before the epilogue.
    # An 8-bit x has one scale a token, and among each 16 of its values, k and k + 8 are neighbours.
    # `rounding` may name such a dtype for a lone activation, whose scales are then a second output.
    # Or its output may have margins: columns on each side, which are left for the caller to write.
    # A norm of x may come first, as in round_tokens, with one row in each of up to two operands.
    "fused_linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor[] biases, int bias_mask, "
    "Tensor[] lows, Tensor[] ups, int low_rank_mask, str norm, float epsilon, "
    "Tensor[] norm_operands, "
    "str format, int in_features, int left_margin, int right_margin, str epilogue, "
    "bool concatenate, str rounding, Tensor? gate, Tensor? residual, Tensor? x_scales, str dtype, "
    "bool autotune) -> Tensor[]",
    # Such an 8-bit x and its scales, from parts that are joined along their last dimension.
    # `norm` may name a norm and steps (codegen/norm.h) that come first. A step's operand has rows
    # as a gate does. Their unrounded result may be kept, as a third output.
    "round_tokens(Tensor[] parts, str dtype, str norm, float epsilon, Tensor[] operands, "
    "bool keep_values) -> Tensor[]",
    # x with its columns in the order of a permuted weight, whose last row of tiles `order` is.
    "permute_columns(Tensor x, Tensor order) -> Tensor",
    # Weights that such an x can multiply, with one scale a row: all their codes, then their scales.
    # For int8, this op and the rounding of x both rotate each 16 values, which the product undoes.
    "requantize(Tensor[] codes, Tensor[] scales, str format, int in_features, str dtype) "
    "-> Tensor[]",
)

_library = torch.library.Library("fpx", "DEF")
for _schema in _CONTIGUOUS_SCHEMAS:
    _library.define(_schema, tags=(torch.Tag.needs_contiguous_strides, torch.Tag.pt2_compliant_tag))
for _schema in _STRIDED_SCHEMAS:
    _library.define(_schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
if ctypes.CDLL(str(Path(core.__file__).with_name("libfpx_ops.so"))).fpx_register_kernels() != 0:
    raise ImportError(f"torch {torch.__version__} refused the fpx kernels; 2.10 or later is needed")

linear_op = torch.ops.fpx.linear.default
linear_no_grad_op = torch.ops.fpx.linear_no_grad.default
strided_linear_op = torch.ops.fpx.linear.strided
strided_linear_no_grad_op = torch.ops.fpx.linear_no_grad.strided
fused_linear_op = torch.ops.fpx.fused_linear.default
permute_columns_op = torch.ops.fpx.permute_columns.default
requantize_op = torch.ops.fpx.requantize.default
round_tokens_op = torch.ops.fpx.round_tokens.default


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise ValueError(f"unsupported dtype {dtype!r}; use float16, bfloat16 or float32")
    return DTYPE_NAMES[dtype]


def packed_shape(format: str, size_n: int, size_k: int) -> tuple[int, int, int]:
    found = core.find_format(format)
    return (
        (size_n + core.TILE_N - 1) // core.TILE_N + found.is_permuted,
        (size_k + core.TILE_K - 1) // core.TILE_K,
        found.tile_bytes,
    )


def size_n_of(scales: Any, format: str) -> Any:
    """An int, or a symbol where the scales have one."""
    spec = core.WeightSpec(format)
    return scales.shape[0] if spec.is_own else spec.size_n


def linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    format: str,
    in_features: int,
    bias: Tensor | None,
    *grids: Tensor | None,
) -> Tensor:
    """F.linear on a quantized weight, with the same behaviour under autocast and autograd."""
    if in_any_autocast():  # It takes half the time of asking about one device.
        device_type = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type) and x.dtype in DTYPE_NAMES:
            dtype = torch.get_autocast_dtype(device_type)
            x = x.to(dtype)
            bias = None if bias is None else bias.to(dtype)
    if in_forward_mode_autograd():
        raise NotImplementedError("quantized linears have no forward-mode derivative")
    needs_grad = torch.is_grad_enabled() and (
        x.requires_grad
        or (bias is not None and bias.requires_grad)
        # A traced graph may later get an input that needs one, and vmap hides the need.
        or torch.compiler.is_compiling()
        or in_function_transform()
    )
    op = linear_op if needs_grad else linear_no_grad_op
    try:
        out: Tensor = op(x, codes, scales, format, in_features, bias, *grids)
    except (RuntimeError, ValueError):
        # The kernel's own complaint has the one type or the other, by torch's version.
        check_operands(x, codes, in_features, bias)
        raise
    return out


def check_operands(x: Tensor, codes: Tensor, in_features: int, bias: Tensor | None) -> None:
    if x.is_nested or x.layout != torch.strided:
        cause = "the input must be a dense tensor, not a nested or sparse one"
    elif x.dim() == 0 or (isinstance(x.shape[-1], int) and x.shape[-1] != in_features):
        cause = f"the weight has K={in_features}, but the input has shape {[*x.shape]}"
    elif x.device != codes.device:
        cause = f"the weight is on {codes.device}, but the input is on {x.device}"
    elif x.dtype not in DTYPE_NAMES:
        cause = f"the input must be float16, bfloat16 or float32, not {x.dtype}"
    elif bias is not None and bias.device != codes.device:
        cause = f"the weight is on {codes.device}, but the bias is on {bias.device}"
    elif bias is not None and bias.dtype != x.dtype:
        cause = f"the input is {x.dtype}, but the bias is {bias.dtype}"
    else:
        return
    raise ValueError(cause) from None


def dequantize(
    codes: Tensor,
    scales: Tensor | None,
    format: str,
    in_features: int,
    dtype: torch.dtype,
    *grids: Tensor | None,
) -> Tensor:
    weight = (codes, scales, format, in_features)
    out: Tensor = torch.ops.fpx.dequantize(*weight, dtype_name(dtype), *grids)
    return out


def _linear_shape(x: Tensor, *arguments: Any) -> Tensor:
    codes, scales, format, in_features, bias, *_ = arguments
    # This also runs for a meta weight and a real input, where it must not make up a result.
    check_operands(x, codes, in_features, bias)
    return x.new_empty((*x.shape[:-1], size_n_of(scales, format)))


def _linear_backward_shape(grad: Tensor, *weight: Any) -> Tensor:
    _, _, _, in_features, *_ = weight
    return grad.new_empty((*grad.shape[:-1], in_features))


def _dequantize_shape(codes: Tensor, *arguments: Any) -> Tensor:
    scales, format, in_features, dtype, *_ = arguments
    return codes.new_empty((size_n_of(scales, format), in_features), dtype=getattr(torch, dtype))


def _embedding_shape(indices: Tensor, codes: Tensor, *arguments: Any) -> Tensor:
    _, _, in_features, dtype, *_ = arguments
    if indices.device != codes.device:  # A meta weight must not make up a result.
        raise ValueError(f"the weight is on {codes.device}, but the input is on {indices.device}")
    return codes.new_empty((*indices.shape, in_features), dtype=getattr(torch, dtype))


def _encode_shape(values: Tensor, format: str) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.uint8)


def _decode_shape(codes: Tensor, format: str) -> Tensor:
    return codes.new_empty(codes.shape, dtype=torch.float32)


def _pack_shape(codes: Tensor, block_scales: Tensor | None, format: str, *zeros: Tensor) -> Tensor:
    return codes.new_empty(packed_shape(format, *codes.shape))


def _fused_linear_shapes(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], *others: Any
) -> list[Tensor]:
    *_, left, right, epilogue, concatenate, rounding, _, _, _, dtype, _ = others
    widths = [left + first.shape[0] + right for first in scales[:: core.EPILOGUES[epilogue][1]]]
    if rounding:
        rounded = x.new_empty((*x.shape[:-1], *widths), dtype=getattr(torch, rounding))
        return [rounded, x.new_empty(x.shape[:-1], dtype=torch.float32)]
    widths = [sum(widths)] if concatenate else widths
    return [x.new_empty((*x.shape[:-1], n), dtype=getattr(torch, dtype)) for n in widths]


def _round_tokens_shapes(parts: list[Tensor], dtype: str, *norm: Any) -> list[Tensor]:
    leading, width = parts[0].shape[:-1], sum(part.shape[-1] for part in parts)
    codes = parts[0].new_empty((*leading, width), dtype=getattr(torch, dtype))
    *_, keep_values = norm
    kept = [parts[0].new_empty(codes.shape)] if keep_values else []
    return [codes, codes.new_empty(leading, dtype=torch.float32), *kept]


def _requantize_shapes(codes: list[Tensor], scales: list[Tensor], *others: Any) -> list[Tensor]:
    *_, dtype = others
    tile_bytes = core.find_format(core.format_of(dtype)).tile_bytes
    tiles = [each.new_empty((*each.shape[:-1], tile_bytes)) for each in codes]
    return [*tiles, *(each.new_empty(each.shape) for each in scales)]


def _linear_backward(grad: Tensor, *weight: Any) -> Tensor:
    codes, scales, format, in_features, *grids = weight
    with torch.autocast(grad.device.type, enabled=False):
        product = grad @ dequantize(codes, scales, format, in_features, grad.dtype, *grids)
    return product.contiguous()


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.format, ctx.in_features, *_, block_scales, zeros = inputs
    ctx.save_for_backward(codes, scales, block_scales, zeros)


def _saved_weight(ctx: Any) -> tuple[Any, ...]:
    codes, scales, *grids = ctx.saved_tensors
    return codes, scales, ctx.format, ctx.in_features, *grids


def _complete_products(overload: str) -> None:
    """Gives one overload of the three ops its shapes and gradients."""
    forward, no_grad, backward = (getattr(getattr(torch.ops.fpx, n), overload) for n in _PRODUCTS)

    def forward_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = _saved_weight(ctx)
        # The dispatcher leaves out the grids if they are None.
        for_x, for_codes, for_scales, _, _, for_bias, *for_grids = ctx.needs_input_grad
        if for_codes or for_scales or any(for_grids):
            raise NotImplementedError("a quantized weight and its scales have no gradient")
        x_grad = backward(grad, *weight) if for_x else None
        bias_grad = grad.sum_to_size(grad.shape[-1:]) if for_bias else None
        return x_grad, None, None, None, None, bias_grad, *(None for _ in for_grids)

    def backward_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, format, in_features, *grids = _saved_weight(ctx)
        product = forward(grad, codes, scales, format, in_features, None, *grids)
        return product, *(None for _ in ctx.needs_input_grad[1:])

    shapes = {forward: _linear_shape, no_grad: _linear_shape, backward: _linear_backward_shape}
    for op, shape in shapes.items():
        torch.library.register_fake(op, shape, lib=_library)
    for key in ("CPU", "CUDA"):
        _library.impl(backward, _linear_backward, key)
    _library.impl(no_grad, torch.library.fallthrough_kernel, "Autograd")
    for op, gradients in ((forward, forward_gradients), (backward, backward_gradients)):
        torch.library.register_autograd(op, gradients, setup_context=_save_weight, lib=_library)


_complete_products("default")
_complete_products("strided")
_SHAPES: dict[str, Callable[..., Any]] = {
    "dequantize": _dequantize_shape,
    "dequantize_for": lambda x, *weight: _dequantize_shape(*weight),
    "embedding": _embedding_shape,
    "fused_linear": _fused_linear_shapes,
    "permute_columns": lambda x, order: x.new_empty(x.shape),
    "round_tokens": _round_tokens_shapes,
    "requantize": _requantize_shapes,
    "encode": _encode_shape,
    "decode": _decode_shape,
    "pack": _pack_shape,
}
for _name, _shape in _SHAPES.items():
    torch.library.register_fake(f"fpx::{_name}", _shape, lib=_library)
for _key in ("CPU", "CUDA"):
    _library.impl("dequantize_with_aten", dequantize_with_aten, _key)
