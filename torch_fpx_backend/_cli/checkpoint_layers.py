"""Finds a checkpoint's quantized layers from its headers, without torch.

Only integers and the names of known formats leave this module, so no text from a file can reach a
kernel's source.
"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._base.form import Form
from .._base.messages import blaming
from .._checkpoint.contents import Contents, join, owner_of, read_contents
from .._checkpoint.folders import find_checkpoints
from .._checkpoint.headers import Headers, read_headers
from .._native import core

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
EXPERTS_ADVICE = "The kernels of experts depend on their activation, so build them with --model"


class Layer(NamedTuple):
    format: str
    size_n: int
    size_k: int
    has_bias: bool
    kind: str = "linear"  # of the op that its eager calls run

    def problem(self, dtype: str) -> core.Problem:
        has_bias = self.has_bias and self.kind == "linear"
        return core.Problem(self.format, dtype, self.size_k, [(self.size_n, has_bias)])

    def kernels(self, dtype: str, target: core.Target) -> list[core.KernelSource]:
        is_permuted = core.find_format(self.format).is_permuted
        others = [core.emit_permute(dtype, target)] if is_permuted else []
        if self.kind == "linear":
            return core.emit_all(self.problem(dtype), target) + others
        emit = core.emit_gather if self.kind == "embedding" else core.emit_dequantize
        return [emit(self.problem(dtype), target), *others]


def kind_of_op(form: Form | None) -> str:
    """A 1x1 convolution may run as a linear layer, whose kernels can also dequantize it."""
    if form is not None and form.kind == "embedding":
        return "embedding"
    is_wide = form is not None and any(size != 1 for size in form.shape[2:])
    return "conv" if is_wide else "linear"


class Layers(NamedTuple):
    layers: list[Layer]
    dtype: str | None  # of most of the unquantized tensors, by size
    has_experts: bool  # which are not among the layers, as no file says what their activation is


def read_layers(path: Path) -> Layers:
    """Of a file, of the shards that an index names, or of all the checkpoints under a folder."""
    layers: list[Layer] = []
    sizes: Counter[str] = Counter()
    has_experts = False
    for checkpoint in _checkpoints_under(path) if path.is_dir() else [path]:
        with blaming(checkpoint):
            headers = read_headers(checkpoint)
            contents = read_contents(headers)
            if contents and contents.weights:
                for key, stored in contents.weights.items():
                    if stored.form is not None and stored.form.kind == "experts":
                        has_experts = True
                    else:
                        layers.append(_layer(key, contents, headers))
                for entry in headers.entries.values():
                    if entry.dtype in _DTYPES:
                        sizes[_DTYPES[entry.dtype]] += entry.size
    if not layers and has_experts:
        raise ValueError(f"{path} has only experts. {EXPERTS_ADVICE}")
    if not layers:
        raise ValueError(
            f"{path} has no layer in fpx's own format. For another tool's checkpoint, call "
            "fpx.load_ and then fpx.save"
        )
    return Layers(layers, max(sizes, key=sizes.__getitem__, default=None), has_experts)


def _checkpoints_under(root: Path) -> Iterator[Path]:
    for folder, subfolders, _ in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        with blaming(folder):
            yield from find_checkpoints(Path(folder))


def _layer(weight: str, contents: Contents, headers: Headers) -> Layer:
    name, stored = owner_of(weight), contents.weights[weight]
    scales, bias = (
        headers.entries.get(contents.aliases.get(key, key))
        for key in (join(name, "scales"), join(name, "bias"))
    )
    with blaming(name):
        format, size_k = stored.known_format(), stored.in_features
        if scales is None or len(scales.shape) != 1:
            raise ValueError("the file has no scales for it")
        if not all(0 < size < 2**31 for size in (*scales.shape, size_k)):
            raise ValueError(f"N={scales.shape[0]} and K={size_k} are not a layer's sizes")
    return Layer(format, scales.shape[0], size_k, bias is not None, kind_of_op(stored.form))
