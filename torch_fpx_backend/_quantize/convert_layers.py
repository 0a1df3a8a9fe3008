"""Takes over the GGUF and bitsandbytes layers of a loaded model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._base.form import Form
from .._foreign.layers import compute_dtype, dense_class, is_gguf_experts, make_plain, read_layer
from .._foreign.lazy import LazyWeight
from .._foreign.packer import Packer
from .._foreign.weight import Unsupported
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import take_over
from .._layer.holder import Holder, as_parameters
from .._ops import DTYPE_NAMES, dtype_name
from .layer_choice import weight_key
from .report import ConvertedLayer, describe_repacking

_MARKS = (
    *("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit"),
    *("is_loaded_in_8bit", "is_4bit_serializable", "is_8bit_serializable"),
)


@dataclass
class Takeover:
    """Of the layers that share one weight. The new weight waits in host memory."""

    layers: dict[nn.Module, type[nn.Module]]  # with their dense classes
    weight: PackedWeight | Tensor
    device: torch.device
    dtype: torch.dtype
    record: ConvertedLayer

    def apply(self) -> None:
        """It can be repeated after an interrupt."""
        if isinstance(self.weight, Tensor):
            dense = nn.Parameter(self.weight.to(self.device), requires_grad=False)
            for layer, kind in self.layers.items():
                make_plain(layer, kind, dense)
            return
        if not isinstance(self.weight.codes, nn.Parameter):
            self.weight = as_parameters(self.weight.copied_to(self.device))
        empty = torch.empty(self.record.shape, dtype=self.dtype, device="meta")
        for layer, kind in self.layers.items():
            if not isinstance(layer, Holder):
                make_plain(layer, kind, nn.Parameter(empty, requires_grad=False))
                take_over(layer, {"weight": self.weight}, self.dtype)


def is_foreign_layer(layer: nn.Module) -> bool:
    return dense_class(layer) is not None or is_gguf_experts(layer)


def plan_takeover(name: str, layer: Any, model: nn.Module) -> Takeover:
    if (kind := dense_class(layer)) is None:
        raise Unsupported("transformers has replaced the experts' own class, so use fpx.load")
    lazy, dtype, device = read_layer(name, layer), compute_dtype(layer, model), layer.weight.device
    if dtype not in DTYPE_NAMES:
        raise Unsupported(f"it computes in {dtype}")
    form, key = Form(kind.__name__.lower(), (*lazy.shape,)), weight_key(name, "weight")
    weight: PackedWeight | Tensor
    if not isinstance(lazy, LazyWeight):
        weight, names = (
            lazy.to("cpu", dtype),
            (dtype_name(lazy.dtype), f"dense {dtype_name(dtype)}"),
        )
        record = ConvertedLayer(name, form.shape, *names, lazy.nbytes, weight.nbytes, form.kind)
        return Takeover({layer: kind}, weight, device, dtype, record)
    try:
        packed = Packer().pack(lazy, form, device)
        weight = packed._replace(codes=packed.codes.cpu(), scales=packed.scales.cpu())
        size = packed.codes.nbytes + packed.scales.nbytes
        record = describe_repacking(key, lazy, form.kind, packed.format, size)
    except Unsupported as reason:
        weight = Packer().dense(lazy, dtype, device).cpu()
        record = describe_repacking(key, lazy, form.kind, dtype, weight.nbytes, str(reason))
    return Takeover({layer: kind}, weight, device, dtype, record)


def forget_quantizer(model: nn.Module) -> None:
    """Otherwise the library would still refuse to move, cast or save the model."""
    for module in model.modules():
        own: dict[str, Any] = vars(module)
        method = getattr(own.get("quantization_method"), "value", own.get("quantization_method"))
        if method not in ("gguf", "bitsandbytes") or any(map(is_foreign_layer, module.modules())):
            continue
        for name in _MARKS:
            own.pop(name, None)
        if "_internal_dict" in own:  # diffusers' config is frozen
            config = own["_internal_dict"]
            dropped = ("quantization_config", "_pre_quantization_dtype")
            own["_internal_dict"] = type(config)(
                {k: v for k, v in config.items() if k not in dropped}
            )
        else:
            vars(own["config"]).pop("quantization_config", None)
