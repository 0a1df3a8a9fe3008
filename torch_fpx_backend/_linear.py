"""The quantized linear layer."""

import importlib
import logging
import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from . import _ops
from ._base.description import Description
from ._base.interrupts import run_to_the_end
from ._base.messages import shown_name
from ._formats.packed_bytes import Clearing, PackedBytes, guarded, replacement, unguarded
from ._formats.raw_codes import check_bias, pack_raw_codes
from ._formats.raw_packings import RawWeight
from ._layer import state_dict as _state_dict
from ._layer.conv1d import CONV1D_MODULE, is_conv1d, weight_matrix
from ._native import DEFAULT_FORMAT, core, find_format
from ._torch_private import never_traced, stock_linear
from ._weight import FpxWeight, dense_values, packed_linear

_log = logging.getLogger("torch_fpx_backend.weight")

_PACKED = ("codes", "scales")
_OWN_ATTRIBUTES = (
    *("format", "_dtype", "_layout_version", "_was_conv1d"),
    *("_is_weight_initialized", "_was_trained", "_copies"),
)


def stock_forward(kind: type[nn.Module]) -> Any:
    """The class's forward, or None if a host has replaced it."""
    is_own = getattr(kind.forward, "__globals__", None) is vars(sys.modules[kind.__module__])
    return kind.forward if is_own else None


_STOCK_FORWARD = stock_forward(nn.Linear)


def is_linear_patched() -> bool:
    return nn.Linear.forward is not _STOCK_FORWARD or nn.functional.linear is not stock_linear


def _become(
    layer: nn.Module, kind: type[nn.Module], parameters: dict[str, Any], **attributes: Any
) -> None:
    """Changes the object itself, so that its hooks and every reference to it stay good."""

    # Shallow copies share their parameters, and so their fate.
    copies = [*vars(layer).get("_copies", ())]
    layers = [each for each in copies if each._parameters is layer._parameters] or [layer]
    if len(layers) > 1 and issubclass(kind, FpxLinear):
        attributes["_copies"] = WeakSet(layers)

    def change() -> None:
        for each in layers:
            for name in _OWN_ATTRIBUTES:
                if name not in attributes:
                    vars(each).pop(name, None)
            vars(each).update(attributes, _parameters=parameters)
            object.__setattr__(each, "__class__", kind)

    run_to_the_end([change])


class FpxLinear(nn.Linear):
    """A linear layer with a packed low-bit weight. `quantize_` makes these.

    The constructor gives a zero weight, to load a state dict into.
    """

    format: str
    # Integer parameters: accelerate leaves buffers on the GPU, and .half() would round floats.
    codes: Tensor
    scales: Tensor  # the bits of one float32 a row
    _was_conv1d = False
    _is_weight_initialized = True
    _was_trained = False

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
        self.codes = _frozen(codes)
        self.scales = _frozen(codes.new_zeros(out_features, dtype=torch.int32))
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
            layer._set_weight(packed.codes, packed.scales, layer.format, layer._dtype)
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
        weight = weight_matrix(layer)
        others = {name: each for name, each in layer._parameters.items() if name != "weight"}
        is_trained = layer._wants_grad() if isinstance(layer, cls) else weight.requires_grad
        _become(
            layer,
            type(layer) if isinstance(layer, cls) else cls,
            others
            | {
                "codes": _frozen(codes),
                "scales": _frozen(scales.view(torch.int32)),
            },
            out_features=weight.shape[0],
            in_features=weight.shape[1],
            _was_conv1d=is_conv1d(layer) or getattr(layer, "_was_conv1d", False),
            _is_weight_initialized=getattr(layer.weight, "_is_hf_initialized", False),
            _was_trained=is_trained,
            format=format,
            _dtype=dtype or weight.dtype,
            _layout_version=core.LAYOUT_VERSION,
        )
        FpxLinear._guard_packed_bytes(layer)  # type: ignore[arg-type]

    def _set_weight(self, codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> None:
        self._take_over(self, codes, scales, format, dtype)

    def _give_up(self, weight: Tensor) -> None:
        """Undoes _take_over. A Conv1D takes a [K, N] weight."""
        kind = importlib.import_module(CONV1D_MODULE).Conv1D if self._was_conv1d else nn.Linear
        others = {name: each for name, each in self._parameters.items() if name not in _PACKED}
        _become(self, kind, {"weight": weight} | others)
        # What is left of a hook that was removed.
        if getattr(vars(self).get("forward"), "__func__", None) is FpxLinear.forward:
            del self.forward

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """An [N, K] tensor in the layer's dtype, which takes no memory of its own."""
        weight = FpxWeight(
            self.codes, self.scales, self.format, self.in_features, self._logical_dtype()
        )
        if not torch.compiler.is_compiling():
            weight._layer = self
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign_weight(value)
        else:
            super().__setattr__(name, value)

    @never_traced  # type: ignore[untyped-decorator]
    def _assign_weight(self, value: Any) -> None:
        # PEFT gives a layer its own weight back when it unloads an adapter.
        if isinstance(value, FpxWeight) and value.codes is self.codes:
            return
        if not isinstance(value, nn.Parameter | FpxWeight):
            raise TypeError(f"a layer's weight must be an nn.Parameter, not {type(value).__name__}")
        self._check_writable(self.codes)
        if not isinstance(value, FpxWeight):
            values = dense_values(value)
            self._turn_dense(value if values is value else nn.Parameter(values.clone(), False))
        elif isinstance(owner := value._layer, FpxLinear) and value.codes is owner.codes:
            # Tied layers share one dense parameter, so that a write reaches both.
            owner._check_writable(value.codes)
            self._turn_dense(tied := nn.Parameter(value.dense(), owner._wants_grad()))
            owner._turn_dense(tied)
            vars(value.codes)["_successor"] = tied
        elif (successor := value._successor()) is not None:
            self._turn_dense(successor)
        else:
            self._write_weight(value)

    def _wants_grad(self) -> bool:
        """Whether a dense weight in its place would be trained."""
        return getattr(self.codes, "_wants_grad", self._was_trained)

    def _is_resident(self) -> bool:
        """False if it is split, or if an offloading hook holds on to its parameters."""
        offloader = getattr(self, "_diffusers_hook", None)
        return not (
            self.codes.is_meta
            or hasattr(self.codes, "device_mesh")
            or getattr(getattr(self, "_hf_hook", None), "offload", False)
            or (offloader and offloader.get_hook("group_offloading"))
        )

    def _check_writable(self, codes: Tensor) -> None:
        if codes is not self._parameters.get("codes"):
            raise RuntimeError("the layer has had another weight since this one was taken from it")
        if not self._is_resident():
            raise RuntimeError(
                "a quantized weight is read-only while it is offloaded, split or on the meta "
                "device. Change it before that"
            )

    def _write_weight(self, values: Tensor) -> Tensor | None:
        """Returns the layer's dense weight, or None if the values can stay packed."""
        with torch.inference_mode(False), torch.no_grad():
            is_packed = isinstance(values, FpxWeight) and values._successor() is None
            if isinstance(values, FpxWeight) and is_packed and values.shape == self.weight.shape:
                if values.codes is not self.codes:
                    self._set_weight(values.codes, values.scales, values.format, values.dtype)
                return None
            values = dense_values(values)
            if self._holds(values):
                for packed in (self.codes, self.scales):
                    packed.data = packed.to(values.device)
                self._dtype = values.dtype
                return None
            weight = nn.Parameter(
                values.clone() if values.is_inference() else values,
                self._wants_grad() and values.is_floating_point(),
            )
        self._turn_dense(weight)
        return weight

    def _holds(self, values: Tensor) -> bool:
        if values.is_meta or values.dtype not in _ops.DTYPE_NAMES:
            return False
        return torch.equal(self.dequantize().to(values), values)

    def _turn_dense(self, weight: Tensor) -> None:
        if type(self) is not FpxLinear:
            raise RuntimeError(
                f"the quantized weight of a {type(self).__name__} is read-only, as a dense layer "
                "would lose what that class adds"
            )
        if self._was_conv1d:
            raise RuntimeError(
                "the weight of a quantized Conv1D is read-only, because it is [N, K] and a write "
                "may be meant for [K, N]. Change it before quantize_"
            )
        _log.warning(
            "the weight of a %dx%d %s layer was written to, so the layer is no longer quantized. "
            "Call quantize_ again to round the new values",
            self.out_features,
            self.in_features,
            self.format,
        )
        self._give_up(weight)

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

    def _logical_dtype(self) -> torch.dtype:
        # A loop that casts a model's parameters one by one reaches the bias alone.
        bias = self._parameters.get("bias")
        return bias.dtype if bias is not None and bias.dtype in _ops.DTYPE_NAMES else self._dtype

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, replacement(self._parameters.get(name), param))
        self._guard_packed_bytes()

    def _guard_packed_bytes(self) -> None:
        # Integer codes have their sign bits inverted, and only int8 has no scales among them.
        clearing = Clearing(0x80 if self.format == "int8" else 0)
        for parameter in map(self._parameters.get, _PACKED):
            if parameter is not None and isinstance(packed := guarded(parameter), PackedBytes):
                packed._clearing = clearing

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FpxLinear":
        probe = fn(self.codes.new_empty(0, dtype=self._dtype))

        def keep_integers(tensor: Tensor) -> Tensor:
            # Module.type() casts every tensor.
            if tensor.is_floating_point() or fn(tensor.new_empty(0)).dtype == tensor.dtype:
                return fn(tensor)
            return tensor.to(probe.device)

        def keep_mode(tensor: Tensor) -> Tensor:
            # Offload hooks move layers in inference mode, which would spoil them for use outside.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                return keep_integers(tensor)

        super()._apply(keep_mode, recurse)
        self._guard_packed_bytes()
        self._dtype = probe.dtype
        return self

    def _description(self) -> Description:
        return Description(self.format, self.in_features)

    def get_extra_state(self) -> Tensor:
        return _state_dict.encode(self._description())

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to set: it was read before any tensor was copied."""

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        name = shown_name(prefix.rstrip("."))
        stored = _state_dict.find_description(state_dict, prefix)
        if f"{prefix}weight" in state_dict and prefix.endswith("base_layer."):
            # PEFT stores an adapted head's own weight too, as it may have been resized or trained.
            self.weight.data = state_dict.pop(f"{prefix}weight").to(self.weight, copy=True)
            if not isinstance(self, FpxLinear):
                state_dict[f"{prefix}weight"] = self.weight
            return nn.Linear._load_from_state_dict(
                self, state_dict, prefix, local_metadata, *args, **kwargs
            )
        if f"{prefix}weight" in state_dict:
            raise ValueError(f"{name} is quantized; load unquantized weights before quantize_")
        if any(prefix + key in state_dict for key in _PACKED):
            own, rows = self._description(), self.out_features
            format = _state_dict.check_weight(state_dict, prefix, stored, own, rows)
            if format != self.format:
                is_assigned = local_metadata.get("assign_to_params_buffers", False)
                if hasattr(self.codes, "device_mesh") or (self.codes.is_meta and not is_assigned):
                    raise ValueError(f"{name} is '{own}', but the state dict has '{stored}'")
                self._adopt(format, *(state_dict[prefix + key] for key in _PACKED))
        return super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _adopt(self, format: str, codes: Tensor, scales: Tensor) -> None:
        """The bytes change along with the format, so that the two never disagree."""
        with torch.inference_mode(False):
            parts = [part.to(self.codes.device, copy=True) for part in (codes, scales)]
        self._set_weight(parts[0], parts[1], format, self._dtype)

    def __copy__(self) -> "FpxLinear":
        other = object.__new__(type(self))
        vars(self).setdefault("_copies", WeakSet([self])).add(other)
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state.pop("_copies", None)
        state.pop("_was_trained", None)
        return state | {"_was_trained": True} if self._wants_grad() else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_layout_version"] != core.LAYOUT_VERSION:
            raise ValueError(
                f"the layer was saved with layout {state['_layout_version']}, "
                f"and this release reads layout {core.LAYOUT_VERSION}"
            )
        super().__setstate__(state)
        self._guard_packed_bytes()


def _frozen(tensor: Tensor) -> nn.Parameter:
    return guarded(nn.Parameter(unguarded(tensor), requires_grad=False))
