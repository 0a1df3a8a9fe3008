"""Packs the lazy weights of another tool's file for the layers that will hold them."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor
from tqdm.auto import tqdm

from .._base.form import layer_name
from .._base.messages import blaming
from .._foreign.lazy import LazyWeight
from .._foreign.packer import Packer
from .._foreign.weight import Unsupported
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import forms_of, kind_of, obstacle_to_take_over
from .._layer.holder import Holder, as_parameters
from .._quantize.report import ConvertedLayer, describe_repacking
from .changes import Changes, weight_place
from .contents import attribute_of, join, owner_of
from .places import Places


class Repacking:
    def __init__(self, places: Places, changes: Changes) -> None:
        self._places, self._changes, self._packer = places, changes, Packer()
        self.packed: dict[str, PackedWeight] = {}
        self.dense_layers: set[str] = set()
        self.layers: list[ConvertedLayer] = []

    def run(self, tensors: dict[str, Tensor]) -> None:
        """Takes those that it packs out of `tensors`, and replaces the others by their values."""
        by_module: dict[str, dict[str, LazyWeight]] = {}
        for key, tensor in tensors.items():
            if isinstance(tensor, LazyWeight) and key in self._places.tensors:
                self._check_shape(key, tensor)
                by_module.setdefault(owner_of(key), {})[key] = tensor
        total = sum(each.numel() for weights in by_module.values() for each in weights.values())
        with tqdm(
            total=total, desc="loading", unit=" weights", unit_scale=True, delay=1, leave=False
        ) as bar:
            for name, weights in by_module.items():
                try:
                    self._pack(name, weights)
                    for key in weights:
                        del tensors[key]
                except Unsupported as reason:
                    tensors |= {k: self._dense(k, each, str(reason)) for k, each in weights.items()}
                bar.update(sum(each.numel() for each in weights.values()))

    def _check_shape(self, key: str, weight: LazyWeight) -> None:
        place = self._places.tensors[key]
        shape = [*place.tensor.shape][:: -1 if getattr(place.module, "_was_conv1d", False) else 1]
        if [*weight.shape] != shape or not place.tensor.is_floating_point():
            stored = next(iter(weight.sources.values())).name
            raise ValueError(
                f"{stored}: it gives {key} the shape {[*weight.shape]}, "
                f"but the model has {place.tensor.dtype} of shape {shape}"
            )

    def _pack(self, name: str, weights: Mapping[str, LazyWeight]) -> None:
        module = self._places.modules[name]
        forms, kind = forms_of(module), kind_of(module)
        if kind is None:
            raise Unsupported(f"a {type(module).__name__} cannot be quantized")
        if weights.keys() != {join(name, attribute) for attribute in forms}:
            raise Unsupported("the file has quantized only some of the layer's weights")
        if not isinstance(module, Holder) and (obstacle := obstacle_to_take_over(module)):
            raise Unsupported(obstacle)
        packed = {}
        for key, weight in weights.items():
            with blaming(layer_name(key)):
                device = self._changes.device_of(weight_place(key, self._places, self._changes))
            if getattr(module, "_was_conv1d", False):
                weight = cast(LazyWeight, weight.T)
            packed[key] = as_parameters(self._packer.pack(weight, forms[attribute_of(key)], device))
        for key, each in packed.items():
            with blaming(layer_name(key)):
                self._changes.set_weight(self._places.tensors[key], each, is_mapped=False)
            size = each.codes.nbytes + each.scales.nbytes
            self.layers.append(describe_repacking(key, weights[key], str(kind), each.format, size))
        self.packed |= packed

    def _dense(self, key: str, weight: LazyWeight, reason: str) -> Tensor:
        place = self._places.tensors[key]
        values = self._packer.dense(weight, place.tensor.dtype, self._changes.device_of(place))
        self._changes.adopt(values)
        self.dense_layers.add(owner_of(key))
        kind = kind_of(place.module) or "other"
        record = describe_repacking(key, weight, kind, values.dtype, values.nbytes, reason)
        self.layers.append(record)
        return values
