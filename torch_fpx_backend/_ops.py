"""The torch.ops.fpx operators: schemas, shapes and gradients. Their kernels are in csrc/ops.

A weight is always four arguments: codes, scales, format and in_features.
"""

import ctypes
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._aten_dequantize import dequantize_with_aten
from ._native import core
from ._torch_private import in_forward_mode_autograd, in_function_transform

DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}

_WEIGHT = "Tensor codes, Tensor scales, str format, int in_features"
_SCHEMAS = (
    f"linear(Tensor x, {_WEIGHT}, Tensor? bias) -> Tensor",
    # The same kernel. An autograd formula costs 3 µs a call, even when nothing needs a gradient.
    f"linear_no_grad(Tensor x, {_WEIGHT}, Tensor? bias) -> Tensor",
    # One op, so that no compiler keeps the dequantized weight from the forward pass for it.
    f"linear_backward(Tensor grad, {_WEIGHT}) -> Tensor",
    f"dequantize({_WEIGHT}, str dtype) -> Tensor",
    "dequantize_with_aten(Tensor(a!) out, Tensor codes, Tensor scales, int format_index) -> ()",
    "encode(Tensor values, str format) -> Tensor",
    "decode(Tensor codes, str format) -> Tensor",
    "pack(Tensor codes, Tensor? block_scales, str format) -> Tensor",
)

_library = torch.library.Library("fpx", "DEF")
for _schema in _SCHEMAS:
    _library.define(_schema, tags=(torch.Tag.needs_contiguous_strides, torch.Tag.pt2_compliant_tag))
if ctypes.CDLL(str(Path(core.__file__).with_name("libfpx_ops.so"))).fpx_register_kernels() != 0:
    raise ImportError(f"torch {torch.__version__} refused the fpx kernels; 2.10 or later is needed")

linear_op = torch.ops.fpx.linear.default
linear_no_grad_op = torch.ops.fpx.linear_no_grad.default


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise ValueError(f"unsupported dtype {dtype}; use float16, bfloat16 or float32")
    return DTYPE_NAMES[dtype]


def packed_shape(format: str, rows: int, depth: int) -> tuple[int, int, int]:
    return (
        (rows + core.TILE_ROWS - 1) // core.TILE_ROWS,
        (depth + core.TILE_DEPTH - 1) // core.TILE_DEPTH,
        core.find_format(format).tile_bytes,
    )


def linear(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, in_features: int, bias: Tensor | None
) -> Tensor:
    """F.linear on a packed weight, with the same behaviour under autocast and autograd."""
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
        out: Tensor = op(x, codes, scales, format, in_features, bias)
    except (RuntimeError, ValueError):
        # The kernel's own complaint has the one type or the other, by torch's version.
        _check_operands(x, codes, in_features, bias)
        raise
    return out


def _check_operands(x: Tensor, codes: Tensor, in_features: int, bias: Tensor | None) -> None:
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
    codes: Tensor, scales: Tensor, format: str, in_features: int, dtype: torch.dtype
) -> Tensor:
    out: Tensor = torch.ops.fpx.dequantize(codes, scales, format, in_features, dtype_name(dtype))
    return out


def _linear_shape(
    x: Tensor, codes: Tensor, scales: Tensor, format: str, in_features: int, bias: Tensor | None
) -> Tensor:
    # This also runs for a meta weight and a real input, where it must not make up a result.
    _check_operands(x, codes, in_features, bias)
    return x.new_empty((*x.shape[:-1], scales.shape[0]))


def _linear_backward_shape(
    grad: Tensor, codes: Tensor, scales: Tensor, format: str, in_features: int
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features))


def _dequantize_shape(
    codes: Tensor, scales: Tensor, format: str, in_features: int, dtype: str
) -> Tensor:
    return codes.new_empty((scales.shape[0], in_features), dtype=getattr(torch, dtype))


def _encode_shape(values: Tensor, format: str) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.uint8)


def _decode_shape(codes: Tensor, format: str) -> Tensor:
    return codes.new_empty(codes.shape, dtype=torch.float32)


def _pack_shape(codes: Tensor, block_scales: Tensor | None, format: str) -> Tensor:
    return codes.new_empty(packed_shape(format, *codes.shape))


for _name, _shape in (
    ("linear", _linear_shape),
    ("linear_no_grad", _linear_shape),
    ("linear_backward", _linear_backward_shape),
    ("dequantize", _dequantize_shape),
    ("encode", _encode_shape),
    ("decode", _decode_shape),
    ("pack", _pack_shape),
):
    torch.library.register_fake(f"fpx::{_name}", _shape, lib=_library)


def _linear_backward(
    grad: Tensor, codes: Tensor, scales: Tensor, format: str, in_features: int
) -> Tensor:
    with torch.autocast(grad.device.type, enabled=False):
        return (grad @ dequantize(codes, scales, format, in_features, grad.dtype)).contiguous()


for _key in ("CPU", "CUDA"):
    _library.impl("linear_backward", _linear_backward, _key)
    _library.impl("dequantize_with_aten", dequantize_with_aten, _key)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.description = inputs[3:5]


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = torch.ops.fpx.linear_backward(grad, *ctx.saved_tensors, *ctx.description)
    if ctx.needs_input_grad[5]:
        bias_grad = grad.sum_to_size(grad.shape[-1:])
    return x_grad, None, None, None, None, bias_grad


def _linear_backward_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return linear_op(grad, *ctx.saved_tensors, *ctx.description, None), None, None, None, None


_library.impl("linear_no_grad", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_autograd(
    "fpx::linear", _linear_gradients, setup_context=_save_weight, lib=_library
)
torch.library.register_autograd(
    "fpx::linear_backward", _linear_backward_gradients, setup_context=_save_weight, lib=_library
)
