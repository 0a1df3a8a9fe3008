"""Quantizes the linear layers of a model, in place."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ._groups import with_group_size
from ._linear import FpxLinear, is_conv1d, weight_matrix
from ._native import core
from ._ops import DTYPE_NAMES
from ._report import QuantizedLayer, Report, SkippedLayer
from ._rounding import RoundedWeight, largest_magnitude, round_weight

Filter = Callable[[nn.Module, str], bool]
Veto = Callable[[nn.Module, str], str | None]  # the reason to leave a layer


def quantize_(
    model: nn.Module,
    format: str = "fp6_e3m2",
    filter_fn: Filter | None = None,
    group_size: int | None = None,
    search: bool = False,
) -> Report:
    """Turn the model's nn.Linear and Conv1D layers into FpxLinear, and return a printable report.

    Each layer is quantized on its own device, and its old weight is freed before the next.

    Args:
        format: such as "fp6_e3m2", "fp8_e4m3", "nvfp4", "mxfp4" or "int4".
        filter_fn: gets each linear layer and its name, and returns whether to quantize it.
        group_size: 16, 32, 64 or 128 weights that share a scale. None is the format's own choice.
        search: try several scales for each group and keep the one with the least error.

    Raises:
        ValueError: for a bad argument or weight. No layer has then been changed.
    """
    chosen_format = with_group_size(format, group_size)
    _check_arguments(model, filter_fn, search)

    def veto(layer: nn.Module, name: str) -> str | None:
        return None if filter_fn is None or filter_fn(layer, name) else "filter_fn left it out"

    chosen, skipped = choose_layers(model, veto)
    quantized = []
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.no_grad():
        for name, layer in chosen.items():
            check_weight(name, layer.weight)
        for name, layer in tqdm(
            chosen.items(),
            f"quantizing to {chosen_format.name}",
            unit="layer",
            delay=1,
            leave=False,
        ):
            quantized.append(_quantize_layer(name, layer, chosen_format, search))
    _disable_encoder_fast_paths(model)
    return Report(chosen_format.name, tuple(quantized), tuple(skipped))


def _check_arguments(model: nn.Module, filter_fn: Filter | None, search: bool) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"quantize_ takes an nn.Module, not {type(model).__name__}. "
            "Of a pipeline, pass one part, such as pipe.unet"
        )
    if filter_fn is not None and not callable(filter_fn):
        raise ValueError(f"filter_fn must be a function of (module, name), not {filter_fn!r}")
    if not isinstance(search, bool):
        raise ValueError(f"search is True or False, not {search!r}")
    for module in model.modules():
        hooks = getattr(module, "_diffusers_hook", None)
        if hooks is not None and hooks.get_hook("group_offloading") is not None:
            raise ValueError(
                "group offloading holds on to the old weights; quantize before offloading"
            )


def choose_layers(model: nn.Module, veto: Veto) -> tuple[dict[str, Any], list[SkippedLayer]]:
    ties = _find_ties(model)
    claims = _claims_of_parents(model)
    chosen, skipped = {}, []
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) and not is_conv1d(layer):
            continue
        reason = veto(layer, name) or claims.get(layer) or _obstacle(layer) or ties.get(layer)
        if reason is None:
            chosen[name] = layer
        else:
            skipped.append(SkippedLayer(name, reason))
    return chosen, skipped


def _claims_of_parents(model: nn.Module) -> dict[nn.Module, str]:
    claims: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            claims[module.out_proj] = "nn.MultiheadAttention reads its weight directly"
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), nn.Module):
                claims |= dict.fromkeys(adapters.modules(), "it is part of a PEFT adapter")
    return claims


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, FpxLinear):
        return f"it is already {layer.format}"
    if is_conv1d(layer) and "forward" in vars(layer):
        return "a hook holds Conv1D's forward, which needs a [K, N] weight"
    if type(layer) is not nn.Linear and not is_conv1d(layer):
        return f"{type(layer).__name__} is a subclass of nn.Linear, and may compute something else"
    if not _is_plain_parameter(getattr(layer, "weight", None)):
        return "its weight is not a plain, dense parameter"
    if layer.weight.dim() != 2:
        return f"its weight has shape {[*layer.weight.shape]}"
    if layer.weight.dtype not in DTYPE_NAMES:
        return f"its weight is {layer.weight.dtype}"
    if layer.weight.numel() == 0:
        return "its weight is empty"
    taken = [name for name in ("codes", "scales", "format") if hasattr(layer, name)]
    return f"it has an attribute {taken[0]!r} of its own" if taken else None


def _is_plain_parameter(value: object) -> bool:
    return type(value) is nn.Parameter and value.layout == torch.strided


def _find_ties(model: nn.Module) -> dict[nn.Module, str]:
    """For each module whose weight has another owner, the reason to leave it alone."""
    owners = defaultdict(list)
    for module_name, module in model.named_modules():
        for name, tensor in module.named_parameters(module_name, False, remove_duplicate=False):
            has_memory = _is_plain_parameter(tensor) and not tensor.is_meta
            identity = (tensor.device, tensor.data_ptr()) if has_memory else id(tensor)
            owners[identity].append((name, module))
    return {
        module: f"its weight is tied to {next(other for other, _ in group if other != name)}"
        for group in owners.values()
        if len(group) > 1
        for name, module in group
        if name.rpartition(".")[2] == "weight"
    }


def _disable_encoder_fast_paths(model: nn.Module) -> None:
    """They need dense weights. Eager code sees that ours are not, but Dynamo does not."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and _has_quantized_layer(module):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer) and _has_quantized_layer(module):
            module.activation_relu_or_gelu = 0  # Only the fast path reads it.


def _has_quantized_layer(module: nn.Module) -> bool:
    return any(isinstance(child, FpxLinear) for child in module.modules())


def check_weight(name: str, weight: Tensor) -> None:
    described = f"the weight of {name or 'the layer'}"
    device = weight.device
    if device.type == "meta":
        raise ValueError(f"{described} is on the meta device; quantize before offloading")
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{described} is on {device}; there are kernels for cpu and cuda")
    if not largest_magnitude(weight).isfinite():
        raise ValueError(f"{described} holds NaN or Inf")


def _quantize_layer(
    name: str, layer: nn.Module, format: core.Format, search: bool
) -> QuantizedLayer:
    weight = weight_matrix(layer).detach()
    rounded = round_weight(weight, format, search)
    FpxLinear._take_over(layer, rounded.codes, rounded.scales, format.name)
    return describe_rounding(name, weight, rounded)


def describe_rounding(name: str, weight: Tensor, rounded: RoundedWeight) -> QuantizedLayer:
    return QuantizedLayer(
        name,
        (weight.shape[0], weight.shape[1]),
        weight.nbytes,
        rounded.codes.nbytes + rounded.scales.nbytes,
        rounded.squared_error,
        rounded.squared_norm,
    )
