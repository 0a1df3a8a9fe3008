"""The quantized linear layer."""

import importlib
from collections.abc import Mapping
from numbers import Integral

import torch
from torch import Tensor, nn

from . import _ops
from ._base.form import Form
from ._formats.packed_weight import PackedWeight
from ._formats.raw_codes import check_bias, pack_raw_codes
from ._formats.raw_packings import RawWeight
from ._layer.conv1d import CONV1D_MODULE, is_conv1d, weight_matrix
from ._layer.holder import Holder, frozen, stock_forward
from ._native import DEFAULT_FORMAT, core, find_format
from ._torch_private import stock_linear
from ._weight import FpxWeight, packed_linear

_STOCK_FORWARD = stock_forward(nn.Linear)


def is_linear_patched() -> bool:
    return nn.Linear.forward is not _STOCK_FORWARD or nn.functional.linear is not stock_linear


class FpxLinear(Holder, nn.Linear):
    """A linear layer with a packed low-bit weight. `quantize_` makes these.

    The constructor gives a zero weight, to load a state dict into.
    """

    codes: Tensor
    scales: Tensor  # the bits of one float32 a row

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = DEFAULT_FORMAT,
    ) -> None:
        nn.Module.__init__(self)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, Integral) or size < 0:
                raise ValueError(f"{name} must be an integer of at least 0, not {size!r}")
        format = find_format(format).name
        dtype = dtype or torch.get_default_dtype()
        _ops.dtype_name(dtype)
        self.in_features = int(in_features)
        self.out_features = int(out_features)
        shape = _ops.packed_shape(format, out_features, in_features)
        codes = torch.zeros(shape, dtype=torch.uint8, device=device)
        self.format, self._dtype, self._layout_version = format, dtype, core.LAYOUT_VERSION
        self.codes = frozen(codes)
        self.scales = frozen(codes.new_zeros(out_features, dtype=torch.int32))
        zeros = nn.Parameter(codes.new_zeros(out_features, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        format: str,
        *,
        global_scale: Tensor | float | None = None,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        group_size: int | tuple[int, int] | None = None,
        zero_points: Tensor | None = None,
        offsets: Tensor | None = None,
        packing: str | None = None,
        shape: tuple[int, int] | None = None,
    ) -> "FpxLinear":
        """Make a layer whose weight is (code - zero point) * scale + offset, values unchanged.

        Args:
            codes: [N, K], as uint8 or in the format's own dtype. Of integers, int8 codes are
                signed, and uint8 codes unsigned; for int4 their zero point is 8 by default.
            scales: one float for the tensor, a row or a group. For nvfp4 and MX formats, their
                block scales, not swizzled.
            global_scale: multiplies nvfp4's block scales.
            dtype: defaults to the bias's, and then to torch's.
            group_size: the weights along K that share a scale, or a block of (rows, k).
            zero_points, offsets: for integers, shaped like `scales`.
            packing: "nibbles" (even k low) or "nibbles_high_first" for [N, K/2] or
                [N, blocks, block/2] bytes. "onnx_matmulnbits", "onnx_int4" and "onnx_uint4" take
                the inputs of MatMulNBits and DequantizeLinear as ONNX stores them.
            shape: (N, K), where padding or packing hides it.
        """
        raw = RawWeight(codes, scales, zero_points, offsets, global_scale, group_size)
        with torch.inference_mode(False), torch.no_grad():
            packed = pack_raw_codes(raw, format, packing, shape)
            rows = len(packed.scales)
            if bias is not None:
                check_bias(bias, rows, codes.device)
            dtype = dtype or (None if bias is None else bias.dtype)
            layer = cls(packed.size_k, rows, False, "meta", dtype, format=packed.format)
            cls._take_over(layer, packed.codes, packed.scales, layer.format)
            if bias is not None:
                layer.bias = nn.Parameter(bias.to(layer._dtype, copy=True))
        return layer

    @classmethod
    def _take_over(
        cls,
        layer: nn.Module,
        codes: Tensor,
        scales: Tensor,
        format: str,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Gives a dense or quantized layer this packed weight."""
        parts = (codes.detach(), scales.detach())
        weight = PackedWeight(*parts, format, weight_matrix(layer).shape[1])
        cls._take_weights(layer, {"weight": weight}, dtype)

    @classmethod
    def _take_weights(
        cls, layer: nn.Module, weights: Mapping[str, PackedWeight], dtype: torch.dtype | None = None
    ) -> None:
        size_n, size_k = weight_matrix(layer).shape
        was_conv1d = is_conv1d(layer) or getattr(layer, "_was_conv1d", False)
        sizes = {"out_features": size_n, "in_features": size_k}
        cls._hold(layer, cls, weights, dtype, **sizes, _was_conv1d=was_conv1d)

    @property
    def _forms(self) -> Mapping[str, Form]:  # type: ignore[override]
        return {"weight": Form("linear", (self.out_features, self.in_features))}

    def _dense_class(self) -> type[nn.Module]:
        return importlib.import_module(CONV1D_MODULE).Conv1D if self._was_conv1d else nn.Linear

    def _dense_parameter(self, attribute: str, requires_grad: bool) -> nn.Parameter:
        with torch.inference_mode(False):
            weight = self.dequantize()
            return nn.Parameter(
                weight.T.contiguous() if self._was_conv1d else weight, requires_grad
            )

    def _obstacle_to_dense(self) -> str | None:
        if type(self) is not FpxLinear:
            return (
                f"the quantized weight of a {type(self).__name__} is read-only, as a dense layer "
                "would lose what that class adds"
            )
        if self._was_conv1d:
            return (
                "the weight of a quantized Conv1D is read-only, because it is [N, K] and a write "
                "may be meant for [K, N]. Change it before quantize_"
            )
        return None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """An [N, K] tensor in the layer's dtype, which takes no memory of its own."""
        weight = FpxWeight(
            self.codes, self.scales, self.format, self.in_features, self._logical_dtype()
        )
        if not torch.compiler.is_compiling():
            weight._layer = self
        return weight

    def forward(self, input: Tensor) -> Tensor:
        # A hook may still hold this method after a write has made the layer dense.
        if is_linear_patched() or not isinstance(self, FpxLinear):
            return nn.Linear.forward(self, input)
        return packed_linear(
            input, self.codes, self.scales, self.format, self.in_features, self.bias
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the weight as a new [N, K] tensor, by default in the layer's dtype."""
        return _ops.dequantize(
            self.codes, self.scales, self.format, self.in_features, dtype or self._logical_dtype()
        )
