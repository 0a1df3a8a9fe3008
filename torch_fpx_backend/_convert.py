"""Repacks the linear layers that other libraries have quantized, in place."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ._compile.foreign_weight import BYTE_ELEMENTS, Unsupported, inner_tensors
from ._linear import FpxLinear
from ._ops import DTYPE_NAMES
from ._quantize import _disable_encoder_fast_paths, _find_ties
from ._report import SkippedLayer, _name, _size
from ._torchao.repack import repack
from ._torchao.tensors import is_torchao_tensor

_CASTING_HOOK = "layerwise_casting"
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class ConvertedLayer:
    name: str
    shape: tuple[int, int]
    source: str  # the class of torchao's tensor, or "layerwise casting"
    format: str
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True, repr=False)
class ConversionReport:
    layers: tuple[ConvertedLayer, ...]
    skipped: tuple[SkippedLayer, ...]

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def __repr__(self) -> str:
        total = len(self.layers) + len(self.skipped)
        lines = [f"Converted {len(self.layers)} of {total} linear layers"]
        if self.layers:
            lines.append(f"  weights: {_size(self.bytes_before)} -> {_size(self.bytes_after)}")
        groups = defaultdict(list)
        for layer in self.layers:
            groups["converted", f"{layer.source} -> {layer.format}"].append(_name(layer.name))
        for skipped in self.skipped:
            groups["skipped", skipped.reason].append(_name(skipped.name))
        for (verdict, detail), names in groups.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"  {verdict}: {', '.join(names[:_NAMES_SHOWN])}{more}: {detail}")
        return "\n".join(lines)


def convert_(model: nn.Module) -> ConversionReport:
    """Turn the layers that torchao or diffusers has quantized into FpxLinear, values unchanged.

    It takes torchao's weight-only tensors, and the fp8 weights of diffusers' layerwise casting.
    The report is printable, and says why each other linear was left.

    Raises:
        ValueError: for a bad argument or weight. No layer has then been changed.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"convert_ takes an nn.Module, not {type(model).__name__}. "
            "Of a pipeline, pass one part, such as pipe.unet"
        )
    if any(diffusers_hook(module, "group_offloading") for module in model.modules()):
        raise ValueError("group offloading holds on to the old weights; convert before offloading")
    obstacles = _obstacles_from_owners(model)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    repacked, skipped = {}, []
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.no_grad():
        for name, layer in tqdm(layers.items(), "converting", unit="layer", delay=1, leave=False):
            try:
                # Nothing changes until every layer is ready, and a GPU may lack room for both.
                repacked[name] = _repack(layer, obstacles.get(layer)).cpu()
            except Unsupported as reason:
                skipped.append(SkippedLayer(name, str(reason)))
            except ValueError as error:
                raise ValueError(f"cannot convert {_name(name)}: {error}") from error
        converted = [_replace(name, layers[name], repacked.pop(name)) for name in [*repacked]]
    _disable_encoder_fast_paths(model)
    return ConversionReport(tuple(converted), tuple(skipped))


def diffusers_hook(module: nn.Module, name: str = _CASTING_HOOK) -> Any:
    registry = getattr(module, "_diffusers_hook", None)
    return registry and registry.get_hook(name)


def _obstacles_from_owners(model: nn.Module) -> dict[nn.Module, str]:
    attentions = (each for each in model.modules() if isinstance(each, nn.MultiheadAttention))
    reason = "nn.MultiheadAttention reads its weight directly"
    return {**_find_ties(model), **{attention.out_proj: reason for attention in attentions}}


def _repack(layer: nn.Linear, obstacle: str | None) -> FpxLinear:
    if isinstance(layer, FpxLinear):
        raise Unsupported(f"it is already {layer.format}")
    weight = getattr(layer, "weight", None)
    hook = diffusers_hook(layer)
    is_cast = type(weight) is nn.Parameter and weight.dtype in BYTE_ELEMENTS
    if not (is_torchao_tensor(weight) or (hook and is_cast)):
        raise Unsupported("its weight is neither torchao's nor cast to fp8 by diffusers")
    if obstacle := obstacle or _obstacle(layer):
        raise Unsupported(obstacle)
    weight = layer.weight
    if weight.is_meta:
        raise ValueError("its weight is on the meta device; convert before offloading")
    dtype = hook.compute_dtype if hook else weight.dtype
    if dtype not in DTYPE_NAMES:
        raise Unsupported(f"it computes in {dtype}")
    if not is_cast:
        return repack(weight)
    one = torch.ones((), device=weight.device)
    return FpxLinear.from_codes(weight.detach(), one, BYTE_ELEMENTS[weight.dtype], dtype=dtype)


def _obstacle(layer: nn.Linear) -> str | None:
    if type(layer) is not nn.Linear:
        return f"{type(layer).__name__} is a subclass of nn.Linear, and may compute something else"
    if layer.weight.dim() != 2 or 0 in layer.weight.shape:
        return f"its weight has shape {[*layer.weight.shape]}"
    if is_torchao_tensor(layer.weight) and diffusers_hook(layer):
        return "it has both torchao's weight and diffusers' layerwise casting"
    taken = [name for name in ("codes", "scales", "format") if hasattr(layer, name)]
    return f"it has an attribute {taken[0]!r} of its own" if taken else None


def _replace(name: str, layer: nn.Linear, new: FpxLinear) -> ConvertedLayer:
    old, dtype = layer.weight, new.weight.dtype
    codes, scales = (part.detach().to(old.device) for part in (new.codes, new.scales))
    source = type(old).__name__ if is_torchao_tensor(old) else "layerwise casting"
    if diffusers_hook(layer):
        _remove_casting(layer, dtype)
    vars(layer).pop("extra_repr", None)  # torchao's describes its own tensor
    # It tells _take_over the dtype that the layer computes in.
    layer.weight = nn.Parameter(torch.empty(old.shape, dtype=dtype, device="meta"))
    FpxLinear._take_over(layer, codes, scales.view(torch.float32), new.format)
    shape = (layer.out_features, layer.in_features)
    return ConvertedLayer(name, shape, source, new.format, _bytes(old), _bytes(codes, scales))


def _remove_casting(layer: Any, dtype: torch.dtype) -> None:
    # The hook refuses to be removed, because it cannot bring back the original weight.
    diffusers_hook(layer).deinitalize_hook = lambda module: module
    layer._diffusers_hook.remove_hook(_CASTING_HOOK, recurse=False)
    if getattr(layer.forward, "__func__", None) is nn.Linear.forward:
        del layer.forward
    if layer.bias is not None:
        layer.bias.data = layer.bias.data.to(dtype)


def _bytes(*tensors: Tensor) -> int:
    return sum(inner.nbytes for tensor in tensors for inner in inner_tensors(tensor))
