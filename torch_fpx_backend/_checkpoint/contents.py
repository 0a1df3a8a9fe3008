"""What the headers of our own checkpoints say. docs/file-format.md defines the format."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .._base.description import (
    EXTRA_STATE,
    LONGEST_DESCRIPTION,
    Description,
    may_describe,
    read_descriptions,
)
from .._base.form import Form, layer_name, part_name, weight_name
from .._base.json_objects import Json, check_limit, field
from .._base.messages import blaming
from .._base.versions import (
    KINDS_VERSION,
    LINEARS_VERSION,
    VERSIONS,
    check_folder_versions,
    check_version,
)
from .headers import MOST_LAYERS, Headers

ACTIVATION_SCALE = re.compile(
    r"(^|\.)("
    r"(input|output|prob_output|[qkv]|kv)_(scale|zero_point)|input_global_scale|input_scale_2"
    r"|scale_input|activation_scale|(input|output)_quantizer\._amax"
    r"|k_proj\.k_bias|v_proj\.v_bias"  # the offsets of ModelOpt's affine KV cache
    r")$"
)


@dataclass
class Contents:
    weights: dict[str, Description]  # the quantized ones, by their names in a dense model
    aliases: dict[str, str]  # for a tensor's other names, the one that it is stored under
    non_persistent: list[str]
    hooked: list[str] | None = None  # the entries that the model's state dict hooks made

    def as_metadata(self) -> dict[str, str]:
        layers, others = {}, {}
        for name, each in self.weights.items():
            entry = dict(zip(("format", "in_features", "layout"), each[:3], strict=True))
            if each.form is None:
                layers[layer_name(name)] = entry
            else:
                others[name] = entry | each.form._asdict()
        fields = {"layers": layers, "aliases": self.aliases, "non_persistent": self.non_persistent}
        optional = {"hooked": self.hooked, "weights": others}
        text = json.dumps(fields | {key: value for key, value in optional.items() if value})
        version = KINDS_VERSION if others else LINEARS_VERSION
        return {"fpx_version": str(version), "fpx_contents": text}


def is_from_save(headers: Headers) -> bool:
    return any("fpx_version" in metadata for metadata in headers.metadata)


def unplaced_metadata(names: Iterable[str]) -> dict[str, str]:
    return {"fpx_unplaced": json.dumps({"names": sorted(names)})}


def unplaced_names(headers: Headers) -> set[str]:
    """The tensors that `fpx quantize` took along, though the model had no place for them."""
    lists = (field(each, "names", list, []) for each in headers.objects("fpx_unplaced"))
    return {str(name) for names in lists for name in names}


def read_contents(headers: Headers) -> Contents | None:
    """None for a file of another tool. Takes the descriptions out of `headers.entries`."""
    if is_from_save(headers):
        for version in {metadata.get("fpx_version") for metadata in headers.metadata} - {None}:
            check_version("the file has format", "version", version, *map(str, VERSIONS))
        descriptions = headers.objects("fpx_contents")
        if len(descriptions) != 1:
            raise ValueError(f"the metadata must have one fpx_contents, not {len(descriptions)}")
        with blaming("fpx_contents"):
            contents = _parse_contents(descriptions[0], headers)
        for name, found in find_descriptions(headers).items():
            if found == {name: contents.weights.get(name)}:
                del headers.entries[name]
        return contents
    described = find_descriptions(headers)
    if any(attribute_of(name) != EXTRA_STATE for name in described):
        check_folder_versions(headers.folder)
    for name in described:
        del headers.entries[name]
    weights = {name: each for found in described.values() for name, each in found.items()}
    return Contents(weights, {}, []) if weights else None


def _parse_description(entry: object, has_form: bool) -> Description:
    found = Description(
        field(entry, "format", str, ""),
        field(entry, "in_features", int, -1),
        field(entry, "layout", int, -1),
    )
    if not has_form:
        return found
    shape, axes = (tuple(field(entry, key, list, [])) for key in ("shape", "axes"))
    return found._replace(form=Form(field(entry, "kind", str, ""), shape, axes))


def _parse_contents(description: Json, headers: Headers) -> Contents:
    layers, others = (field(description, key, dict, {}) for key in ("layers", "weights"))
    weights = {
        join(name, "weight"): _parse_description(each, False) for name, each in layers.items()
    }
    weights |= {name: _parse_description(each, True) for name, each in others.items()}
    aliases = field(description, "aliases", dict, {})
    for alias in aliases:
        if alias in headers.entries or field(aliases, alias, str, "") not in headers.entries:
            raise ValueError(f"the alias {alias} must stand for another, stored tensor")
    non_persistent, hooked = (
        [str(name) for name in field(description, key, list, [])]
        for key in ("non_persistent", "hooked")
    )
    return Contents(weights, aliases, non_persistent, hooked)


def find_descriptions(headers: Headers) -> dict[str, dict[str, Description]]:
    """By the entry that holds them, and then by the weight."""
    names = [
        name
        for name, entry in headers.entries.items()
        if (entry.dtype, len(entry.shape)) == ("U8", 1)
        and entry.size <= LONGEST_DESCRIPTION
        and may_describe(name, headers.entries)
    ]
    check_limit("quantized layers", len(names), MOST_LAYERS)
    return {name: found for name in names if (found := read_descriptions(name, headers.read(name)))}


def packed_weights(keys: Iterable[str]) -> list[str]:
    """By their dense names. Other tools store codes and scales too, but with more beside them."""
    parts = defaultdict(set)
    for key in keys:
        layer, _, part = key.rpartition(".")
        parts[layer].add(part)
    optional = {"weight", "bias", EXTRA_STATE, "codes", "scales"}
    return [
        join(layer, weight)
        for layer, found in parts.items()
        for part in sorted(found)
        if part.endswith("codes") and (weight := weight_name(part))
        if part_name(weight, "scales") in found
        if weight != "weight" or all(map(ACTIVATION_SCALE.search, found - optional))
    ]


def join(module_name: str, attribute: str) -> str:
    return f"{module_name}.{attribute}" if module_name else attribute


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def attribute_of(name: str) -> str:
    return name.rpartition(".")[2]
