"""torch.ops.fpx.experts_linear, the linear of a mixture of experts. Its kernel is in csrc/ops.

A weight of [E, N, K] is the packed weight of [E * padded_rows(N), K]. `index` is [T, slots], and
names an expert for each pair of a token and a slot. Any number outside 0 to E - 1 means no expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._native import core
from ._ops import DTYPE_NAMES, dequantize
from ._torch_private import in_any_autocast, in_forward_mode_autograd

_WEIGHT = "Tensor index, Tensor codes, Tensor scales, str format, int in_features, int out_features"
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_EPILOGUES: dict[str, tuple[str, int]] = {**core.EPILOGUES}
_TILE_N: int = core.TILE_N

_library = torch.library.Library("fpx", "FRAGMENT")
for _schema in (
    f"experts_linear(Tensor x, {_WEIGHT}, Tensor? bias, str epilogue, Tensor? routing_weights)",
    f"experts_linear_backward(Tensor grad, {_WEIGHT})",
):
    _tags = (torch.Tag.needs_contiguous_strides, torch.Tag.pt2_compliant_tag)
    _library.define(f"{_schema} -> Tensor", tags=_tags)

experts_linear_op = torch.ops.fpx.experts_linear.default
_backward_op = torch.ops.fpx.experts_linear_backward.default


def padded_rows(out_features: int) -> int:
    """The rows that one expert takes in the packed weight."""
    return -(-out_features // _TILE_N) * _TILE_N


def count_experts(scales: Tensor, out_features: int) -> int:
    return scales.shape[0] // padded_rows(out_features)


def experts_linear(
    x: Tensor,
    index: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    in_features: int,
    out_features: int,
    bias: Tensor | None = None,
    epilogue: str = "identity",
    routing_weights: Tensor | None = None,
) -> Tensor:
    """Each pair's product with its expert, [T, slots, N], or 0 where it has none.

    x is [T, K], or [T, slots, K] with a row for each pair, and the bias is [E, N]. A GLU activates
    the first half of an expert's rows, and multiplies that by the second half. With routing weights
    of [T, slots], the result is each token's weighted sum, [T, N].
    """
    if in_any_autocast() and torch.is_autocast_enabled(x.device.type) and x.dtype in DTYPE_NAMES:
        x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if bias is None else bias.to(x.dtype)
    if in_forward_mode_autograd():
        raise NotImplementedError("quantized experts have no forward-mode derivative")
    activation, operands = _find_epilogue(epilogue)
    call = (x, index, codes, scales, format, in_features, out_features, bias)
    needs_grad = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, bias, routing_weights)
    )
    if not needs_grad and (operands == 1 or out_features % (operands * _TILE_N) == 0):
        fused: Tensor = experts_linear_op(*call, epilogue, routing_weights)
        return fused

    products = experts_linear_op(*call, "identity", None)
    if out_features % operands != 0:
        raise ValueError(f"{epilogue} needs an even N, not {out_features}")
    first, *others = products.chunk(operands, -1)
    out = _ACTIVATIONS[activation](first)
    for other in others:
        out = out * other
    if routing_weights is None:
        return out
    weights = routing_weights.float().where(_has_expert(index, scales, out_features), 0)
    return (out * weights[..., None]).sum(1).to(out.dtype)


def _find_epilogue(name: str) -> tuple[str, int]:
    if name not in _EPILOGUES:
        raise ValueError(f"unknown epilogue {name!r}; use one of {', '.join(_EPILOGUES)}")
    return _EPILOGUES[name]


def _has_expert(index: Tensor, scales: Tensor, out_features: int) -> Tensor:
    return (index >= 0) & (index < count_experts(scales, out_features))


def _shape(x: Tensor, index: Tensor, codes: Tensor, *others: Any) -> Tensor:
    *_, out_features, _, epilogue, routing_weights = others
    # This also runs for a meta weight and a real input, where it must not make up a result.
    if x.device != codes.device:
        raise ValueError(f"the weight is on {codes.device}, but the input is on {x.device}")
    rows = index.shape if routing_weights is None else index.shape[:1]
    return x.new_empty((*rows, out_features // _find_epilogue(epilogue)[1]))


def _backward_shape(grad: Tensor, index: Tensor, *weight: Any) -> Tensor:
    *_, in_features, _ = weight
    return grad.new_empty((*index.shape, in_features))


def _backward(grad: Tensor, index: Tensor, *weight: Any) -> Tensor:
    """The gradient of each pair's input. Only one expert is dense at a time."""
    codes, scales, format, in_features, out_features = weight
    rows = padded_rows(out_features)
    out = grad.new_zeros((*index.shape, in_features))
    for expert in index[_has_expert(index, scales, out_features)].unique().tolist():
        own_codes = codes.narrow(0, expert * rows // _TILE_N, rows // _TILE_N)
        own_scales = scales.narrow(0, expert * rows, out_features)
        dense = dequantize(own_codes, own_scales, format, in_features, grad.dtype)
        pairs = (index == expert).nonzero(as_tuple=True)
        with torch.autocast(grad.device.type, enabled=False):
            out[pairs] = grad[pairs] @ dense
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, index, codes, scales, *ctx.description, _, epilogue, routing_weights = inputs
    ctx.save_for_backward(index, codes, scales)
    ctx.shares_x = x.dim() == 2
    ctx.is_plain = epilogue == "identity" and routing_weights is None


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.is_plain:
        raise NotImplementedError(
            "these quantized experts were traced without gradients, and have none. Trace them "
            "with an input that requires one"
        )
    index, codes, scales = ctx.saved_tensors
    for_x, *_, for_bias, _, _ = ctx.needs_input_grad
    x_grad = bias_grad = None
    if for_x:
        x_grad = _backward_op(grad, index, codes, scales, *ctx.description)
        x_grad = x_grad.sum(1) if ctx.shares_x else x_grad
    if for_bias:
        experts = count_experts(scales, grad.shape[-1])
        routed = index.flatten() == torch.arange(experts, device=index.device)[:, None]
        bias_grad = routed.to(grad.dtype) @ grad.flatten(0, 1)
    return x_grad, None, None, None, None, None, None, bias_grad, None, None


def _save_for_second(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, index, codes, scales, *ctx.description = inputs
    ctx.save_for_backward(index, codes, scales)


def _second_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    product = experts_linear_op(grad, *ctx.saved_tensors, *ctx.description, None, "identity", None)
    return product, None, None, None, None, None, None


torch.library.register_fake(experts_linear_op, _shape, lib=_library)
torch.library.register_fake(_backward_op, _backward_shape, lib=_library)
torch.library.register_autograd(experts_linear_op, _gradients, setup_context=_save, lib=_library)
torch.library.register_autograd(
    _backward_op, _second_gradients, setup_context=_save_for_second, lib=_library
)
for _key in ("CPU", "CUDA"):
    _library.impl(_backward_op, _backward, _key)
