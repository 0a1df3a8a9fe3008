"""What each producer's config says about a layer. A config that we cannot obey is refused."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from .._base.json_objects import Json, check_limit, field
from .._formats.elements import FP8_ELEMENTS
from .patterns import Matcher, parse_pattern

WHOLE = 0  # in a block: all rows, or all k
TENSOR, ROW = (WHOLE, WHOLE), (1, WHOLE)
USUAL_BLOCK = (128, 128)
ANY_FP8 = "fp8"  # as an element, leaves the choice of 8-bit float to the tensor
LONGEST_PATTERNS = 100_000  # in all


@dataclass(frozen=True)
class Scheme:
    """What is None is left to the tensors."""

    element: str | None = None
    block: tuple[int, int] | None = None  # the rows and k that share a scale
    symmetric: bool | None = None
    reordered: bool = False
    scale_type: str | None = None  # of scales that are stored as bytes
    # GPTQ's: "plain", or stored minus 1, which was taken from "fields" or from whole "words".
    zeros: str = "words"

    @property
    def bits(self) -> int | None:
        return int(found[0]) if (found := re.search(r"\d", self.element or "")) else None


# From the names of a layer and of its class. Called only for layers that the file has quantized.
SchemeOf = Callable[[str, str], Scheme]


def is_fp8(element: str | None) -> bool:
    return element == ANY_FP8 or element in FP8_ELEMENTS.values()


def _block(sizes: list[Any]) -> tuple[int, int]:
    if len(sizes) != 2 or not all(type(size) is int and 0 < size < 2**31 for size in sizes):
        raise ValueError(
            f"the config's block or group size must be positive and below 2^31, not {sizes!r}"
        )
    return sizes[0], sizes[1]


def _scale_type(source: Json, *keys: str) -> str | None:
    """Tools spell E8M0 as e8m0, ue8m0 and torch.float8_e8m0fnu. uint8 says nothing."""
    name = next(filter(None, (field(source, key, str, "") for key in keys)), "")
    name = name.lower().removeprefix("torch.").removeprefix("float8_").removeprefix("u")
    return None if name in ("", "int8") else {"e8m0fnu": "e8m0", "e4m3fn": "e4m3"}.get(name, name)


def _checked_patterns(patterns: list[str]) -> list[str]:
    """Each layer's name is matched against all of them."""
    check_limit("characters in the config's patterns", sum(map(len, patterns)), LONGEST_PATTERNS)
    return patterns


def _unsupported(what: str) -> ValueError:
    return ValueError(f"the config asks for {what}, which is not supported")


_DENSE_FORMATS = {
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp6-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
}


def compressed_tensors(config: Json) -> SchemeOf:
    sparsity = field(field(config, "sparsity_config", dict, {}), "format", str, "dense")
    if sparsity != "dense" or config.get("moe_sparsity_config"):
        raise _unsupported("compressed sparsity")
    transforms = field(field(config, "transform_config", dict, {}), "config_groups", dict, {})
    for name, transform in transforms.items():
        for use in field(transform, "apply", list, []):
            if field(use, "location", str, "") not in ("weight_input", "weight_output"):
                raise _unsupported(f"the transform {name!r} at run time")
    groups = field(config, "config_groups", dict, {}).values()
    for source in (config, *groups):
        if (format := field(source, "format", str, "dense")) not in _DENSE_FORMATS:
            raise _unsupported(f"the format {format!r}")
    by_target = {
        str(target): field(group, "weights", dict, {})
        for group in groups
        for target in field(group, "targets", list, [])
    }
    expressions = _checked_patterns(sorted(each for each in by_target if each.startswith("re:")))
    parsed = {target: parse_pattern(target[3:]) for target in expressions}

    def scheme_of(layer: str, kind: str) -> Scheme:
        matcher = Matcher(layer)
        patterns = (target for target in parsed if matcher.matches(parsed[target]))
        for target in (layer, *patterns, kind, "Linear"):
            if by_target.get(target):
                return _compressed_tensors_scheme(by_target[target])
        return Scheme()

    return scheme_of


def _compressed_tensors_scheme(weights: Json) -> Scheme:
    kind, bits = field(weights, "type", str, "int"), field(weights, "num_bits", int, 8)
    elements = {f"int{width}": f"int{width}" for width in range(2, 9)}
    elements |= {"float4": "fp4_e2m1", "float6": "fp6_e2m3", "float8": ANY_FP8}
    if f"{kind}{bits}" not in elements:
        raise _unsupported(f"{bits}-bit {kind} weights")
    if weights.get("sub_block_structure"):
        raise _unsupported("a sub_block_structure")
    size = field(weights, "group_size", int, 0)
    implied = "group" if size > 0 else "channel" if size < 0 else ""
    block: tuple[int, int] | None
    match field(weights, "strategy", str, implied):
        case "":
            block = None
        case "tensor":
            block = TENSOR
        case "channel":
            block = ROW
        case "group" | "tensor_group":
            block = _block([1, size])
        case "block":
            block = _block(field(weights, "block_structure", list, []))
        case other:
            raise _unsupported(f"the strategy {other!r}")
    return Scheme(
        elements[f"{kind}{bits}"],
        block,
        field(weights, "symmetric", bool, True),
        weights.get("actorder") in (True, "group", "dynamic"),
        _scale_type(weights, "scale_dtype"),
    )


def modelopt(config: Json) -> SchemeOf:
    config = field(config, "quantization", dict, config)
    layers = field(config, "quantized_layers", dict, {})

    def scheme_of(layer: str, kind: str) -> Scheme:
        source = field(layers, layer, dict, config)
        size = field(source, "group_size", int, 0)
        match field(source, "quant_algo", str, "").upper():
            case "" | "MIXED_PRECISION":
                return Scheme()
            case "FP8":
                return Scheme(ANY_FP8, TENSOR)
            case "FP8_PER_CHANNEL_PER_TOKEN":
                return Scheme(ANY_FP8, ROW)
            case "FP8_PB_WO":
                return Scheme(ANY_FP8, _block([size, size]) if size else USUAL_BLOCK)
            case "MXFP8":
                return Scheme(ANY_FP8, (1, 32))
            case "W8A16" | "W8A8_SQ_PER_CHANNEL":
                return Scheme("int8", ROW, symmetric=True)
            # AWQ's pre_quant_scale is refused where it has not been folded into the layer before.
            case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8" | "NVFP4_AWQ":
                return Scheme("fp4_e2m1", _block([1, size or 16]))
            case other:
                raise _unsupported(f"the quant_algo {other!r}")

    return scheme_of


def deepseek(config: Json) -> SchemeOf:
    sizes = field(config, "weight_block_size", list, [])
    scheme = Scheme(
        ANY_FP8, _block(sizes) if sizes else None, scale_type=_scale_type(config, "scale_fmt")
    )
    return lambda layer, kind: scheme


def _integers(config: Json, overrides: str, *width_keys: str) -> Scheme:
    """If the config has overrides for some layers, their tensors tell their width and groups."""
    bits = next(filter(None, (field(config, key, int, 0) for key in width_keys)), 4)
    if bits not in range(2, 9):
        raise _unsupported(f"{bits}-bit weights")
    if config.get(overrides):
        return Scheme()
    size = field(config, "group_size", int, field(config, "q_group_size", int, 0))
    return Scheme(f"int{bits}", None if size == 0 else ROW if size == -1 else _block([1, size]))


def gptq(config: Json) -> SchemeOf:
    formats = {field(config, key, str, "").lower() for key in ("checkpoint_format", "format")}
    formats -= {""}
    if config.get("is_marlin_format"):
        formats.add("marlin")
    if unknown := formats - {"gptq", "gptq_v2"}:
        raise _unsupported(f"the checkpoint_format {min(unknown)!r}")
    if len(formats) > 1:
        raise ValueError("the config's format and checkpoint_format disagree")
    for key in ("rotation", "adapter"):
        if config.get(key):
            raise _unsupported(f"a GPTQ {key}")
    writers = str(field(config, "meta", dict, {}).get("quantizer")).lower()
    zeros = "plain" if "gptq_v2" in formats else "words" if "gptqmodel" in writers else "fields"
    scheme = replace(_integers(config, "dynamic", "bits"), zeros=zeros)
    if not config.get("dynamic"):
        is_reordered = field(config, "desc_act", bool, False) and scheme.block != ROW
        is_reordered &= not config.get("static_groups")
        scheme = replace(scheme, symmetric=config.get("sym") is True, reordered=is_reordered)
    return lambda layer, kind: scheme


def awq(config: Json) -> SchemeOf:
    for key in ("version", "format", "checkpoint_format"):
        if (version := field(config, key, str, "gemm").lower()) != "gemm":
            raise _unsupported(f"AWQ's {key} {version!r}")
    if field(config, "backend", str, "").lower().replace("_", "-") == "llm-awq":
        raise _unsupported("the backend 'llm-awq'")
    scheme = _integers(config, "dynamic", "bits", "w_bit")
    if scheme.bits not in (None, 4):
        raise _unsupported(f"{scheme.bits}-bit AWQ")
    return lambda layer, kind: scheme


# By auto-round's packing_format.
AUTO_ROUND = {
    "auto_round": {"quant_method": "gptq", "format": "gptq_v2"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "format": "gptq_v2"},
    "auto_round:auto_gptq": {"quant_method": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
}


def without_auto_round(config: Json) -> Json:
    """auto-round writes GPTQ's or AWQ's tensors, under a config of its own."""
    if field(config, "quant_method", str, "").replace("_", "-") != "auto-round":
        return config
    packing, kind = (field(config, key, str, "") for key in ("packing_format", "data_type"))
    if packing not in AUTO_ROUND or kind not in ("", "int"):
        raise _unsupported(f"auto-round's {kind} in the packing_format {packing!r}")
    return config | AUTO_ROUND[packing] | {"dynamic": config.get("extra_config")}


def self_describing(config: Json) -> SchemeOf:
    """The tensors of bitsandbytes and of gpt-oss say all that there is to know."""
    return lambda layer, kind: Scheme()


# These leave nothing to do at run time.
_QUARK_OFFLINE = {"autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth"}
_QUARK_ONLINE_ROTATIONS = ("r3", "r4", "online_r1_rotation", "online_config")


def quark(config: Json) -> SchemeOf:
    steps = config.get("algo_config") or []
    for step in steps if isinstance(steps, list) else [steps]:
        name = field(step, "name", str, "")
        if name == "rotation" and any(step.get(key) for key in _QUARK_ONLINE_ROTATIONS):
            raise _unsupported("a rotation at run time")
        if name != "rotation" and name not in _QUARK_OFFLINE:
            raise _unsupported(f"the algorithm {name!r}")
    by_name = field(config, "layer_quant_config", dict, {})
    by_type = field(config, "layer_type_quant_config", dict, {})
    general = field(by_type, "Linear", dict, field(config, "global_quant_config", dict, {}))
    wildcards = _checked_patterns([name for name in by_name if any(c in name for c in "*?[")])

    def scheme_of(layer: str, kind: str) -> Scheme:
        named = (by_name[pattern] for pattern in wildcards if fnmatchcase(layer, pattern))
        source = by_name.get(layer) or next(named, general)
        if isinstance(source, dict) and isinstance(source.get("weight"), list):
            raise _unsupported("weights quantized in several stages, as in Quark's NVFP4")
        weight = field(source, "weight", dict, {})
        scale_type = _scale_type(weight, "scale_format", "scale_type")
        return replace(_quark_scheme(weight), scale_type=scale_type) if weight else Scheme()

    return scheme_of


def _quark_scheme(weight: Json) -> Scheme:
    dtype = field(weight, "dtype", str, "")
    element = "fp4_e2m1" if dtype == "fp4" else dtype
    if element not in ("fp4_e2m1", "fp6_e2m3", "fp6_e3m2", "fp8_e4m3", "fp8_e5m2"):
        raise _unsupported(f"the dtype {dtype!r}")
    kind = field(weight, "qscheme", str, "per_group" if "group_size" in weight else "")
    axis = field(weight, "ch_axis", int, 0 if kind == "per_channel" else -1)
    match kind, axis:
        case "", _:
            return Scheme(element)
        case "per_tensor", _:
            return Scheme(element, TENSOR)
        case "per_channel", 0 | -2:
            return Scheme(element, ROW)
        case "per_group", 1 | -1:
            return Scheme(element, _block([1, weight.get("group_size")]))
        case "per_block", _:
            return Scheme(element, _block(field(weight, "block_size", list, [])))
    raise _unsupported(f"{kind} scales along axis {axis}")


_COMFY_FORMATS = {
    "float8_e4m3fn": Scheme("fp8_e4m3"),
    "float8_e5m2": Scheme("fp8_e5m2"),
    "fp8": Scheme(ANY_FP8),
    "int8_tensorwise": Scheme("int8", symmetric=True),
    "mxfp8": Scheme("fp8_e4m3", (1, 32)),
    "nvfp4": Scheme("fp4_e2m1", (1, 16)),
}
_COMFY_HINTS = {
    *("format", "full_precision_matrix_mult", "group_size", "orig_dtype", "orig_shape"),
    *("per_row", "convrot_groupsize"),
}


def check_comfy_mark(mark: Json) -> None:
    if unknown := [key for key, value in mark.items() if value and key not in _COMFY_HINTS]:
        raise _unsupported(repr(unknown[0]))


def comfy_scheme(mark: Json) -> Scheme:
    if (format := field(mark, "format", str, "")) not in _COMFY_FORMATS:
        raise _unsupported(f"the format {format!r}")
    return _COMFY_FORMATS[format]
