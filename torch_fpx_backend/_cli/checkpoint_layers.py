"""Finds a checkpoint's quantized layers from its headers, without torch.

Only integers and the names of known formats leave this module, so no text from a file can reach a
kernel's source.
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._json_objects import Json
from .._native import core, find_format
from .._versions import VERSION, check_folder_versions, check_version
from .common import one_line

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_LONGEST_DESCRIPTION = 100
_LONGEST_MESSAGE = 300
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


class Layer(NamedTuple):
    format: str
    rows: int
    depth: int
    has_bias: bool


class Layers(NamedTuple):
    layers: list[Layer]
    dtype: str | None  # of most of the unquantized tensors, by size


def read_layers(path: Path) -> Layers:
    """Of a file, of the shards that an index names, or of all the files under a folder."""
    layers: list[Layer] = []
    sizes: Counter[str] = Counter()
    try:
        for entry, files in _checkpoints(path).items():
            checkpoint = _Checkpoint(entry.parent, files)
            if found := checkpoint.layers():
                layers += found
                sizes += checkpoint.bytes_by_dtype()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {one_line(str(error))[:_LONGEST_MESSAGE]}") from None
    except (LookupError, TypeError, AttributeError):
        raise ValueError(f"{path}: its header is damaged") from None
    if not layers:
        raise ValueError(
            f"{path} has no layer in fpx's own format. For another tool's checkpoint, call "
            "fpx.load_ and then fpx.save"
        )
    return Layers(layers, max(sizes, key=sizes.__getitem__, default=None))


def _checkpoints(path: Path) -> dict[Path, list[Path]]:
    """The files of each, by its index or its only file."""
    if path.is_dir():
        indexes = sorted(path.rglob("*.safetensors.index*.json"))
        sharded = {index: _shards(index) for index in indexes}
        single = set(path.rglob("*.safetensors")).difference(*sharded.values())
        return sharded | {file: [file] for file in sorted(single)}
    return {path: _shards(path) if path.suffix == ".json" else [path]}


def _shards(index: Path) -> list[Path]:
    with _open(index) as file:
        names = set(json.loads(file.read(_LARGEST_HEADER))["weight_map"].values())
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
        raise ValueError(f"{index.name} names a file outside its folder")
    return [index.parent / name for name in sorted(names)]


def _open(path: Path) -> BinaryIO:
    if not path.is_file():
        raise ValueError(f"there is no file {path.name}")
    return path.open("rb")


class _Checkpoint:
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self._tensors: Json = {}
        self._aliases: Json = {}
        self._described: dict[str, tuple[Any, Any, Any]] = {}  # format, K and layout
        self._is_pretrained = False
        for path in files:
            with _open(path) as file:
                self._read(file, path)
        if self._is_pretrained:
            check_folder_versions(folder)

    def _read(self, file: BinaryIO, path: Path) -> None:
        size = int.from_bytes(file.read(8), "little")
        if not 0 < size <= min(_LARGEST_HEADER, path.stat().st_size - 8):
            raise ValueError(f"{path.name} is truncated, damaged or not safetensors")
        header = json.loads(file.read(size))
        metadata = header.pop("__metadata__", None) or {}
        self._tensors |= header
        if "fpx_version" in metadata:
            self._read_contents(metadata)
            return
        # A state dict that went straight into a file describes its layers in tensors, which
        # save_pretrained calls their weights.
        for name, tensor in header.items():
            part = name.rpartition(".")[2]
            if part == "_extra_state" or (part == "weight" and tensor["dtype"] == "U8"):
                start, end = tensor["data_offsets"]
                if not 0 <= start <= end <= path.stat().st_size:
                    raise ValueError(f"{name} lies outside the file")
                file.seek(8 + size + start)
                text = file.read(min(end - start, _LONGEST_DESCRIPTION))
                if found := re.fullmatch(rb"(\w+) K=(\d+) layout=(\d+)", text):
                    description = found[1].decode(), int(found[2]), int(found[3])
                    self._described[name.rpartition(".")[0]] = description
                    self._is_pretrained |= part == "weight"

    def _read_contents(self, metadata: Json) -> None:
        check_version("the file has format", "version", metadata["fpx_version"], str(VERSION))
        contents = json.loads(metadata["fpx_contents"])
        self._aliases |= contents.get("aliases") or {}
        for name, layer in (contents.get("layers") or {}).items():
            self._described[name] = layer["format"], layer["in_features"], layer["layout"]

    def layers(self) -> list[Layer]:
        return [self._layer(name, *description) for name, description in self._described.items()]

    def _layer(self, name: str, format: Any, depth: Any, layout: Any) -> Layer:
        try:
            check_version("it was saved with", "layout", layout, core.LAYOUT_VERSION)
            scales = self._tensor(name, "scales")
            if scales is None:
                raise ValueError("the file has no scales for it")
            (rows,) = scales["shape"]
            if not all(type(size) is int and 0 < size < 2**31 for size in (rows, depth)):
                raise ValueError(f"N={rows!r} and K={depth!r} are not a layer's sizes")
            known = find_format(str(format).encode(errors="replace").decode())
            return Layer(known.name, rows, depth, self._tensor(name, "bias") is not None)
        except ValueError as error:
            raise ValueError(f"{name[:100] or 'the layer'}: {error}") from None

    def _tensor(self, layer: str, part: str) -> Json | None:
        name = f"{layer}.{part}" if layer else part
        return self._tensors.get(self._aliases.get(name, name))

    def bytes_by_dtype(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for tensor in self._tensors.values():
            if tensor["dtype"] in _DTYPES:
                sizes[_DTYPES[tensor["dtype"]]] += (
                    tensor["data_offsets"][1] - tensor["data_offsets"][0]
                )
        return sizes
