"""Which of a model's layers can be quantized, and why the others cannot."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._base.form import Form
from .._base.messages import first_names
from .._kinds.recognize import forms_of, kind_of, obstacle_to_take_over
from .._layer.conv1d import is_conv1d
from .._layer.holder import Holder
from .._native import core
from .._ops import DTYPE_NAMES
from .report import SkippedLayer
from .ties import Owner, is_plain_parameter, reason_of_tie, tied_owners

_log = logging.getLogger("torch_fpx_backend.weight")

_SHORTEST_ROW = core.TILE_K // 4

Veto = Callable[[nn.Module, str], str | None]  # the reason to leave a layer


@dataclass(frozen=True, eq=False)
class Choice:
    """A dense layer to quantize, with any that are to share its packed weight."""

    layers: dict[str, nn.Module]  # by name
    forms: Mapping[str, Form]  # of the first one's dense weights
    format: core.Format

    @property
    def name(self) -> str:
        return next(iter(self.layers))

    @property
    def layer(self) -> nn.Module:
        return self.layers[self.name]


def weight_key(layer_name: str, attribute: str) -> str:
    return f"{layer_name}.{attribute}" if layer_name else attribute


def check_is_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"{function} takes an nn.Module, not {type(model).__name__}. "
            "Of a pipeline, pass one part, such as pipe.unet"
        )


def check_model(model: nn.Module, verb: str) -> None:
    check_is_module(model, f"{verb}_")
    if any(find_diffusers_hook(module, "group_offloading") for module in model.modules()):
        raise ValueError(f"group offloading holds on to the old weights; {verb} before offloading")


def find_diffusers_hook(module: nn.Module, name: str) -> Any:
    registry = getattr(module, "_diffusers_hook", None)
    return registry and registry.get_hook(name)


def choose_layers(
    model: nn.Module, formats: Mapping[str, core.Format], veto: Veto
) -> tuple[list[Choice], list[SkippedLayer]]:
    """The layers to quantize, and the others of the kinds that `formats` has."""
    claims, groups = claims_of_parents(model), tied_owners(model)
    tables = [group for group in groups if "embedding" in formats and _is_one_table(group)]
    heads = {owner.module for group in tables for owner in group}
    layers = {
        layer: name
        for name, layer in model.named_modules()
        if kind_of(layer) in formats or layer in heads
    }
    reasons = {
        layer: veto(layer, name) or claims.get(layer) or _obstacle(layer)
        for layer, name in layers.items()
    }
    if "experts" in formats and formats["experts"].is_permuted:
        for layer in (layer for layer in layers if kind_of(layer) == "experts"):
            reasons[layer] = reasons[layer] or "experts take no format with a permutation"
    shared: dict[nn.Module, Choice] = {}
    for group in groups:
        if any(group is table for table in tables) and not any(reasons[o.module] for o in group):
            shared |= dict.fromkeys((o.module for o in group), _share(group, formats["embedding"]))
            continue
        for owner in group:
            if owner.module in reasons and owner.name.rpartition(".")[2] in forms_of(owner.module):
                reasons[owner.module] = reasons[owner.module] or reason_of_tie(owner, group)

    chosen: dict[Choice, None] = {}
    skipped = []
    for layer, name in layers.items():
        if reason := reasons[layer]:
            skipped.append(SkippedLayer(name, reason, str(kind_of(layer))))
        elif layer in shared:
            chosen[shared[layer]] = None
        else:
            chosen[Choice({name: layer}, forms_of(layer), formats[str(kind_of(layer))])] = None
    return [*chosen], skipped + (_other_experts(model) if "experts" in formats else [])


def _is_one_table(group: list[Owner]) -> bool:
    """Whether they are embeddings and heads, each with the whole of the same matrix."""
    kinds = {kind_of(owner.module) for owner in group}
    views = {(owner.tensor.shape, owner.tensor.stride(), owner.tensor.dtype) for owner in group}
    are_weights = all(
        o.name.rpartition(".")[2] == "weight" and not is_conv1d(o.module) for o in group
    )
    return kinds - {"linear"} == {"embedding"} and len(views) == 1 and are_weights


def _share(group: list[Owner], format: core.Format) -> Choice:
    owners = sorted(group, key=lambda owner: kind_of(owner.module) != "embedding")
    layers = {owner.name.rpartition(".")[0]: owner.module for owner in owners}
    return Choice(layers, forms_of(owners[0].module), format)


def quantized_layers(model: nn.Module) -> dict[str, Holder]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, Holder)}


def quantized_weights(model: nn.Module) -> dict[str, Holder]:
    """The layer of each packed weight, by the weight's name."""
    layers = quantized_layers(model).items()
    return {weight_key(name, each): layer for name, layer in layers for each in layer._attributes}


def claims_of_parents(model: nn.Module) -> dict[nn.Module, str]:
    claims: dict[nn.Module, str] = {}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            claims[module.out_proj] = "nn.MultiheadAttention reads its weight directly"
        # A PeftModel keeps what prompt tuning and prefix tuning train beside the base model.
        prompts = ("prompt_encoder",) if hasattr(type(module), "get_prompt") else ()
        for name in getattr(type(module), "adapter_layer_names", prompts):
            if isinstance(adapters := getattr(module, name, None), nn.Module):
                claims |= dict.fromkeys(adapters.modules(), "it is part of a PEFT adapter")
    return claims


def _obstacle(layer: nn.Module) -> str | None:
    if obstacle := obstacle_to_take_over(layer):
        return obstacle
    forms = forms_of(layer)
    weights = {name: layer._parameters.get(name) for name in forms or ["weight"]}
    for name, weight in weights.items():
        if weight is None or not is_plain_parameter(weight):
            return f"its {name} is not a plain, dense parameter"
        form = forms[name]
        if weight.dim() != len(form.axes):
            return f"its {name} has shape {[*weight.shape]}"
        if weight.dtype not in DTYPE_NAMES:
            return f"its {name} is {weight.dtype}"
        if weight.numel() == 0:
            return f"its {name} is empty"
        # Each row is padded to a whole tile.
        if form.kind == "conv" and (form.in_features < _SHORTEST_ROW or _is_depthwise(layer)):
            return "it has too few weights for each channel to get smaller"
    return None


def _is_depthwise(conv: Any) -> bool:
    return bool(conv.groups == conv.in_channels > 1)


def _other_experts(model: nn.Module) -> list[SkippedLayer]:
    """Those that we cannot call. They are most of such a model, so they also get a warning."""
    sizes = {name: p.nbytes for name, p in model.named_parameters() if is_plain_parameter(p)}
    known = {part for each in model.modules() if kind_of(each) for part in each.modules()}
    left: dict[str, int] = {}
    skipped = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        if module in known or not ("experts" in name.split(".") or kind.endswith("Experts")):
            continue
        parameters = module.named_parameters(name, recurse=False)
        if stacks := {key: sizes[key] for key, p in parameters if sizes.get(key) and p.dim() > 1}:
            reason = f"{kind} is not called through transformers' experts interface"
            skipped.append(SkippedLayer(name, reason, "experts"))
            left |= stacks
    if left:
        _log.warning(
            "%.0f%% of the model stays unquantized, as its experts have their own forward: %s",
            100 * sum(left.values()) / sum(sizes.values()),
            first_names([*left]),
        )
    return skipped
