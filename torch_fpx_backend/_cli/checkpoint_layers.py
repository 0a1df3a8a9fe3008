"""Finds a checkpoint's quantized layers from its headers, without torch.

Only integers and the names of known formats leave this module, so no text from a file can reach a
kernel's source.
"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._base.messages import blaming
from .._checkpoint.contents import Contents, join, owner_of, read_contents
from .._checkpoint.folders import find_checkpoints
from .._checkpoint.headers import Headers, read_headers

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}


class Layer(NamedTuple):
    format: str
    size_n: int
    size_k: int
    has_bias: bool


class Layers(NamedTuple):
    layers: list[Layer]
    dtype: str | None  # of most of the unquantized tensors, by size


def read_layers(path: Path) -> Layers:
    """Of a file, of the shards that an index names, or of all the checkpoints under a folder."""
    layers: list[Layer] = []
    sizes: Counter[str] = Counter()
    for checkpoint in _checkpoints_under(path) if path.is_dir() else [path]:
        with blaming(checkpoint):
            headers = read_headers(checkpoint)
            contents = read_contents(headers)
            if contents and contents.weights:
                linears = (key for key, each in contents.weights.items() if each.form is None)
                layers += [_layer(owner_of(key), contents, headers) for key in linears]
                for entry in headers.entries.values():
                    if entry.dtype in _DTYPES:
                        sizes[_DTYPES[entry.dtype]] += entry.size
    if not layers:
        raise ValueError(
            f"{path} has no layer in fpx's own format. For another tool's checkpoint, call "
            "fpx.load_ and then fpx.save"
        )
    return Layers(layers, max(sizes, key=sizes.__getitem__, default=None))


def _checkpoints_under(root: Path) -> Iterator[Path]:
    for folder, subfolders, _ in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        with blaming(folder):
            yield from find_checkpoints(Path(folder))


def _layer(name: str, contents: Contents, headers: Headers) -> Layer:
    scales, bias = (
        headers.entries.get(contents.aliases.get(key, key))
        for key in (join(name, "scales"), join(name, "bias"))
    )
    with blaming(name):
        stored = contents.weights[join(name, "weight")]
        format, size_k = stored.known_format(), stored.in_features
        if scales is None or len(scales.shape) != 1:
            raise ValueError("the file has no scales for it")
        if not all(0 < size < 2**31 for size in (*scales.shape, size_k)):
            raise ValueError(f"N={scales.shape[0]} and K={size_k} are not a layer's sizes")
    return Layer(format, scales.shape[0], size_k, bias is not None)
