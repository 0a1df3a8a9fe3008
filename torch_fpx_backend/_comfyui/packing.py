"""Decides which of a model's linear layers are packed, and remembers that for saving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .._base.messages import blaming
from .._functional import dequantize, pack
from .._native import DEFAULT_FORMAT, core, find_format
from .._ops import DTYPE_NAMES
from .._weight import FpxWeight
from .files import Metadata, read_weights, write_weights
from .layer import PackedLayer

AUTO = "auto"
_FORMAT_KEY = "fpx_format"  # in a saved file: that of the weights that ComfyUI builds from others


@dataclass
class ModelFile:
    tensors: dict[str, Tensor | PackedLayer]  # a layer stands for the weight that it has packed
    metadata: Metadata
    format: str | None  # for the dense weights

    def save(self, path: Path) -> None:
        tensors = {
            name: each.weight if isinstance(each, PackedLayer) else each
            for name, each in self.tensors.items()
        }
        write_weights(tensors, self.metadata | {_FORMAT_KEY: self.format or ""}, path)


class Packing:
    """With AUTO, a quantized file keeps its values, and a dense one gets the default format."""

    def __init__(
        self,
        paths: Sequence[Path],
        format: str,
        device: torch.device,
        convert: Callable[[dict[str, Tensor], Metadata], dict[str, Tensor]] | None = None,
    ) -> None:
        self._device = device
        self._chosen = None if format == AUTO else find_format(format).name
        self.files: list[ModelFile] = []
        self.state_dicts: list[dict[str, Tensor]] = []
        self.has_found_layer = False
        self._origins: dict[int, tuple[ModelFile, str]] = {}
        for path in paths:
            tensors, metadata = read_weights(path, device)
            if convert:
                with blaming(path):
                    tensors = convert(tensors, metadata)
            is_dense = not any(isinstance(each, FpxWeight) for each in tensors.values())
            own = metadata.get(_FORMAT_KEY, DEFAULT_FORMAT if is_dense else "")
            self.files.append(file := ModelFile({**tensors}, metadata, self._chosen or own or None))
            self.state_dicts.append(tensors)
            self._origins |= {id(tensor): (file, name) for name, tensor in tensors.items()}

    def packed(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor | None:
        """None if a layer with this weight and dtype stays dense."""
        dtype = dtype if dtype in DTYPE_NAMES else torch.bfloat16
        # Such a layer saves little. It is usually the first, which a control LoRA makes wider.
        if min(weight.shape) < core.TILE_K:
            return None
        format: str | None
        if isinstance(weight, FpxWeight):
            if self._chosen in (None, weight.format):
                return weight.to(dtype, copy=True)
            format, weight = self._chosen, dequantize(weight.to(self._device), torch.float32)
        else:
            format = self._origin(weight)[0].format
        if format is None or weight.dtype not in DTYPE_NAMES:
            return None
        with blaming(name):
            return pack(weight.to(self._device), format).to("cpu", dtype)

    def note(self, weight: Tensor, layer: PackedLayer) -> None:
        file, name = self._origin(weight)
        if name:
            file.tensors[name] = layer
            del self._origins[id(weight)]  # It may now be freed, and its id used again.

    def _origin(self, weight: Tensor) -> tuple[ModelFile, str]:
        """It has no name if ComfyUI has split or joined it."""
        return self._origins.get(id(weight), (self.files[0], ""))
