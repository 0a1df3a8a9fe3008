"""Repacks the layers that other libraries have quantized, in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.interrupts import run_to_the_end
from .._base.messages import shown_name
from .._foreign.layers import dense_class
from .._foreign.torchao.repack import repack
from .._foreign.torchao.tensors import is_torchao_tensor
from .._foreign.weight import Unsupported, inner_tensors
from .._formats.elements import BYTE_ELEMENTS
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import obstacle_to_take_over, take_over
from .._linear import FpxLinear
from .._ops import DTYPE_NAMES
from .convert_layers import Takeover, forget_quantizer, is_foreign_layer, plan_takeover
from .layer_choice import (
    check_model,
    claims_of_parents,
    find_diffusers_hook,
)
from .parents import update_parents
from .report import ConversionReport, ConvertedLayer, SkippedLayer
from .ties import find_ties

_CASTING_HOOK = "layerwise_casting"


def convert_(model: nn.Module) -> ConversionReport:
    """Turn the layers that other libraries have quantized into ours, with their values unchanged.

    It takes the layers of bitsandbytes, the GGUF layers of diffusers and transformers, torchao's
    weight-only tensors, and the fp8 weights of diffusers' layerwise casting. The report is
    printable, and says why each other linear was left.

    Raises:
        ValueError: for a bad argument or weight. No layer has then been changed.
    """
    check_model(model, "convert")
    obstacles = find_ties(model) | claims_of_parents(model)
    modules = model.named_modules()
    layers: dict[str, Any] = {
        n: m for n, m in modules if isinstance(m, nn.Linear) or is_foreign_layer(m)
    }
    takeovers: dict[int, Takeover] = {}  # by the weight's identity
    repacked, skipped = {}, []
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.no_grad():
        for name, layer in tqdm(layers.items(), "converting", unit="layer", delay=1, leave=False):
            try:
                # Nothing changes until every layer is ready, and a GPU may lack room for both.
                if not is_foreign_layer(layer):
                    repacked[name] = _repack(layer, obstacles.get(layer)).cpu()
                elif shared := takeovers.get(id(getattr(layer, "weight", None))):
                    shared.layers[layer] = dense_class(layer) or type(layer)
                else:
                    takeover = plan_takeover(name, layer, model)
                    takeovers[id(layer.weight)] = takeover
            except Unsupported as reason:
                skipped.append(SkippedLayer(name, str(reason)))
            except ValueError as error:
                raise ValueError(f"cannot convert {shown_name(name)}: {error}") from error
        converted = [_describe(name, layers[name], new) for name, new in repacked.items()]
        steps = [partial(_replace, layers[name], new) for name, new in repacked.items()]
        converted += [each.record for each in takeovers.values()]
        steps += [partial(each.apply) for each in takeovers.values()]
        run_to_the_end([*steps, partial(forget_quantizer, model), partial(update_parents, model)])
    return ConversionReport(tuple(converted), tuple(skipped))


def diffusers_hook(module: nn.Module) -> Any:
    """That of layerwise casting, if the module has it."""
    return find_diffusers_hook(module, _CASTING_HOOK)


def _repack(layer: nn.Linear, obstacle: str | None) -> FpxLinear:
    if obstacle := obstacle or obstacle_to_take_over(layer):
        raise Unsupported(obstacle)
    weight = getattr(layer, "weight", None)
    hook = diffusers_hook(layer)
    is_cast = type(weight) is nn.Parameter and weight.dtype in BYTE_ELEMENTS
    if not (is_torchao_tensor(weight) or (hook and is_cast)):
        raise Unsupported("its weight is not from bitsandbytes, GGUF, torchao or layerwise casting")
    if obstacle := _obstacle_in_weight(layer):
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


def _obstacle_in_weight(layer: nn.Linear) -> str | None:
    if layer.weight.dim() != 2 or 0 in layer.weight.shape:
        return f"its weight has shape {[*layer.weight.shape]}"
    if is_torchao_tensor(layer.weight) and diffusers_hook(layer):
        return "it has both torchao's weight and diffusers' layerwise casting"
    return None


def _describe(name: str, layer: nn.Linear, new: FpxLinear) -> ConvertedLayer:
    old, shape = layer.weight, (new.out_features, new.in_features)
    source = type(old).__name__ if is_torchao_tensor(old) else "layerwise casting"
    return ConvertedLayer(
        name, shape, source, new.format, _bytes(old), _bytes(new.codes, new.scales)
    )


def _replace(layer: nn.Linear, new: FpxLinear) -> None:
    """It can be repeated after an interrupt."""
    dtype = new.weight.dtype
    codes, scales = (part.to(layer.weight.device) for part in (new.codes, new.scales))
    if diffusers_hook(layer):
        _remove_casting(layer, dtype)
    # A removed hook leaves the old class's method on the layer, where it would hide FpxLinear's.
    if getattr(vars(layer).get("forward"), "__func__", None) is type(layer).forward:
        del layer.forward
    vars(layer).pop("extra_repr", None)  # torchao's describes its own tensor
    weight = PackedWeight(codes.detach(), scales.detach(), new.format, new.in_features)
    take_over(layer, {"weight": weight}, dtype)


def _remove_casting(layer: Any, dtype: torch.dtype) -> None:
    if layer.bias is not None:
        layer.bias.data = layer.bias.data.to(dtype)
    # The hook refuses to be removed, because it cannot bring back the original weight.
    diffusers_hook(layer).deinitalize_hook = lambda module: module
    layer._diffusers_hook.remove_hook(_CASTING_HOOK, recurse=False)


def _bytes(*tensors: Tensor) -> int:
    return sum(inner.nbytes for tensor in tensors for inner in inner_tensors(tensor))
