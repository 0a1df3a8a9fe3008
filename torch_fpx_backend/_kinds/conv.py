"""A quantized convolution. Each call dequantizes the weight into scratch memory for torch's kernel.

A pointwise convolution is a linear layer over the channels, and runs on the packed weight.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .. import _ops
from .._base.form import Form
from .._formats.forms import as_weight
from .._formats.packed_weight import PackedWeight
from .._layer.holder import stock_forward
from .._weight import packed_linear
from .derived import Derived

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_STOCK_FORWARDS = tuple(map(stock_forward, CONVOLUTIONS))
_TRANSPOSED: tuple[Callable[..., Tensor], ...] = (
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class PackedConv(Derived):
    _is_channels_last: bool  # the dense weight's memory format, on which the output's depends
    codes: Tensor
    scales: Tensor

    @staticmethod
    def _class_to_replace(dense: type[nn.Module]) -> type[nn.Module]:
        return next(stock for stock in CONVOLUTIONS if issubclass(dense, stock))

    @staticmethod
    def _dense_forms(layer: Any) -> dict[str, Form]:
        # Inductor and the fastest 2D kernels want the channels last, and then need no copy.
        rank = layer.weight.dim()
        axes = (0, 2, 3, 1) if rank == 4 else tuple(range(rank))
        return {"weight": Form("conv", tuple(layer.weight.shape), axes)}

    @classmethod
    def _further_state(cls, layer: Any) -> dict[str, Any]:
        is_packed = isinstance(layer, PackedConv)
        is_last = layer._is_channels_last if is_packed else _has_channels_last(layer.weight)
        return {"_is_channels_last": is_last}

    def _memory_format(self) -> torch.memory_format:
        rank = len(self._forms["weight"].shape)
        return _CHANNELS_LAST[rank] if self._is_channels_last else torch.contiguous_format

    def _dense_parameter(self, attribute: str, requires_grad: bool) -> nn.Parameter:
        weight = super()._dense_parameter(attribute, requires_grad)
        with torch.inference_mode(False):
            weight.data = weight.data.clone(memory_format=self._memory_format())
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Module.to() gives a memory format only to tensors of the weight's rank."""
        probe = self.codes.new_empty([2] * len(self._forms["weight"].shape), dtype=self._dtype)
        probe = fn(probe.contiguous(memory_format=self._memory_format()))
        self._is_channels_last = _has_channels_last(probe)
        return super()._apply(fn, recurse)

    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        stock = PackedConv._class_to_replace(type(self))
        # A hook may still hold this method after a write has made the layer dense.
        if stock.forward not in _STOCK_FORWARDS or not isinstance(self, PackedConv):
            return stock.forward(self, input, *args, **kwargs)  # type: ignore[no-any-return]
        if _is_pointwise(self):
            return self._multiply(input, *args, **kwargs)
        operands: tuple[Any, ...] = (input, self.codes, self.scales, self.bias, *args)
        wants_grad = input.requires_grad or (self.bias is not None and self.bias.requires_grad)
        out: Tensor
        if wants_grad and torch.is_grad_enabled():
            # Autograd would keep every layer's dense weight until the backward pass.
            out = checkpoint(
                self._convolve, *operands, use_reentrant=False, preserve_rng_state=False, **kwargs
            )
        else:
            out = self._convolve(*operands, **kwargs)
        return out

    def _output_format(self, x: Tensor) -> torch.memory_format:
        """As torch chooses it for the dense layer."""
        is_batch = x.dim() == len(self._forms["weight"].shape)
        if is_batch and (self._is_channels_last or _has_channels_last(x)):
            return _CHANNELS_LAST[x.dim()]
        return torch.contiguous_format

    def _multiply(self: Any, x: Tensor) -> Tensor:
        axis = -1 - len(self.kernel_size)
        if x.dim() + axis not in (0, 1):
            raise ValueError(f"the input must have {-axis} or {1 - axis} axes, not {x.dim()}")
        weight: PackedWeight = self._packed("weight")
        out = packed_linear(x.movedim(axis, -1), *weight, self.bias)
        return out.movedim(-1, axis).contiguous(memory_format=self._output_format(x))

    def _convolve(
        self: Any,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        output_size: list[int] | None = None,
    ) -> Tensor:
        form = self._forms["weight"]
        dtype = self._logical_dtype()
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        packed = (codes, scales, self.format, form.in_features)
        if not torch.compiler.is_compiling():
            weight = as_weight(_ops.dequantize(*packed, dtype), form)
            weight = weight.contiguous(memory_format=self._memory_format())
            return _call_torch(self, x, weight, bias, output_size)

        # Inductor would copy a contiguous weight only to make it channels-last again. It joins a
        # change of the input's or the output's format to their neighbours.
        output_format = self._output_format(x)
        if x.dim() == len(form.shape) == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        matrix = torch.ops.fpx.dequantize_for(x.detach(), *packed, _ops.dtype_name(dtype))
        out = _call_torch(self, x, as_weight(matrix, form), bias, output_size)
        return out.contiguous(memory_format=output_format)


def _call_torch(
    layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None
) -> Tensor:
    if not layer.transposed:
        return cast(Tensor, layer._conv_forward(x, weight, bias))
    rank, stride, padding = len(layer.kernel_size), layer.stride, layer.padding
    extra = layer._output_padding(
        x, output_size, stride, padding, layer.kernel_size, rank, layer.dilation
    )
    return _TRANSPOSED[rank - 1](
        x, weight, bias, stride, padding, extra, layer.groups, layer.dilation
    )


def _is_pointwise(layer: Any) -> bool:
    if layer.transposed or type(layer)._conv_forward is not layer._replaced._conv_forward:
        return False
    is_unpadded = isinstance(layer.padding, str) or not any(layer.padding)
    is_unit = all(size == 1 for size in (*layer.kernel_size, *layer.stride, layer.groups))
    return is_unit and is_unpadded and "_conv_forward" not in layer.__dict__


def _has_channels_last(tensor: Tensor) -> bool:
    """is_contiguous says yes to both formats where an axis has size 1."""
    return tensor.dim() in _CHANNELS_LAST and tensor.stride(1) == 1 and tensor.stride(-2) != 1
