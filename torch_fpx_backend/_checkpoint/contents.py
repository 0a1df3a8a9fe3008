"""What the headers of our own checkpoints say. docs/file-format.md defines the format."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .._base.description import LONGEST_DESCRIPTION, Description
from .._base.json_objects import Json, check_limit, field
from .._base.messages import blaming
from .._base.versions import VERSION, check_folder_versions, check_version
from .headers import MOST_LAYERS, Headers

# A state dict describes each layer in a tensor, which save_pretrained calls its weight.
DESCRIPTION_KEYS = ("_extra_state", "weight")
ACTIVATION_SCALE = re.compile(
    r"(^|\.)("
    r"(input|output|prob_output|[qkv]|kv)_(scale|zero_point)|input_global_scale|input_scale_2"
    r"|scale_input|activation_scale|(input|output)_quantizer\._amax"
    r"|k_proj\.k_bias|v_proj\.v_bias"  # the offsets of ModelOpt's affine KV cache
    r")$"
)


@dataclass
class Contents:
    layers: dict[str, Description]
    aliases: dict[str, str]  # for a tensor's other names, the one that it is stored under
    non_persistent: list[str]
    hooked: list[str] | None = None  # the entries that the model's state dict hooks made

    def as_metadata(self) -> dict[str, str]:
        fields = {key: value for key, value in vars(self).items() if value or key != "hooked"}
        keys = ("format", "in_features", "layout")
        fields["layers"] = {
            name: dict(zip(keys, each[:3], strict=True)) for name, each in self.layers.items()
        }
        return {"fpx_version": str(VERSION), "fpx_contents": json.dumps(fields)}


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
            check_version("the file has format", "version", version, str(VERSION))
        descriptions = headers.objects("fpx_contents")
        if len(descriptions) != 1:
            raise ValueError(f"the metadata must have one fpx_contents, not {len(descriptions)}")
        with blaming("fpx_contents"):
            contents = _parse_contents(descriptions[0], headers)
        for name, layer in find_descriptions(headers).items():
            if name.endswith("weight") and contents.layers.get(owner_of(name)) == layer:
                del headers.entries[name]
        return contents
    described = find_descriptions(headers)
    if any(name.endswith("weight") for name in described):
        check_folder_versions(headers.folder)
    for name in described:
        del headers.entries[name]
    layers = {owner_of(name): layer for name, layer in described.items()}
    return Contents(layers, {}, []) if layers else None


def _parse_contents(description: Json, headers: Headers) -> Contents:
    layers = {
        name: Description(
            field(layer, "format", str, ""),
            field(layer, "in_features", int, -1),
            field(layer, "layout", int, -1),
        )
        for name, layer in field(description, "layers", dict, {}).items()
    }
    aliases = field(description, "aliases", dict, {})
    for alias in aliases:
        if alias in headers.entries or field(aliases, alias, str, "") not in headers.entries:
            raise ValueError(f"the alias {alias} must stand for another, stored tensor")
    non_persistent, hooked = (
        [str(name) for name in field(description, key, list, [])]
        for key in ("non_persistent", "hooked")
    )
    return Contents(layers, aliases, non_persistent, hooked)


def find_descriptions(headers: Headers) -> dict[str, Description]:
    names = [
        name
        for name, entry in headers.entries.items()
        if attribute_of(name) in DESCRIPTION_KEYS
        and (entry.dtype, len(entry.shape)) == ("U8", 1)
        and entry.size <= LONGEST_DESCRIPTION
    ]
    check_limit("quantized layers", len(names), MOST_LAYERS)
    return {name: found for name in names if (found := Description.parse(headers.read(name)))}


def packed_layers(keys: Iterable[str]) -> list[str]:
    """Other tools store codes and scales too, but with more beside them."""
    parts = defaultdict(set)
    for key in keys:
        layer, _, part = key.rpartition(".")
        parts[layer].add(part)
    optional = {"weight", "bias", "_extra_state"}
    packed = {"codes", "scales"}
    return [
        layer
        for layer, found in parts.items()
        if packed <= found and all(map(ACTIVATION_SCALE.search, found - optional - packed))
    ]


def join(module_name: str, attribute: str) -> str:
    return f"{module_name}.{attribute}" if module_name else attribute


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def attribute_of(name: str) -> str:
    return name.rpartition(".")[2]
