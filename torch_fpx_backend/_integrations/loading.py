"""Quantizes a model on the meta device a layer at a time, as its weights are read."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from .._base.form import layer_name, part_names
from .._base.messages import printable, some
from .._checkpoint.contents import attribute_of, join, owner_of
from .._formats.forms import packed_bytes, round_in_form
from .._formats.groups import with_group_size
from .._formats.packed_weight import PackedWeight
from .._kinds.recognize import empty_weights, forms_of, kind_of, take_over
from .._layer.holder import Holder, as_parameters
from .._quantize.layer_choice import Choice, choose_layers
from .._quantize.quantize import check_weight, describe_rounding
from .._quantize.report import QuantizedLayer, Report, SkippedLayer
from .._quantize.ties import declared_ties
from .config import FpxConfig

_log = logging.getLogger("torch_fpx_backend.checkpoint")

NOT_IN_CHECKPOINT = "the checkpoint has no such weight"
KEPT_IN_FLOAT32 = "the model keeps it in float32"
# Rounding holds up to 32 bytes for each weight of a batch, and a 16-bit layer has 2.
_BATCHES_OF_LARGEST_LAYER = 16
_SMALLEST_BATCH = 1 << 18


class Arrivals:
    """`reason_to_leave` gets the name of each weight."""

    def __init__(
        self, model: nn.Module, config: FpxConfig, reason_to_leave: Callable[[str], str | None]
    ) -> None:
        self._format = with_group_size(config.format, config.group_size)
        self._search = config.search
        self._kind = type(model).__name__
        patterns = [*(config.modules_to_not_convert or ())]
        names = [name for name, _ in model.named_modules()]
        if unused := [each for each in patterns if not any(_matches(n, each) for n in names)]:
            _log.warning("modules_to_not_convert has %s, which %s lacks", some(unused), self._kind)

        def veto(layer: nn.Module, name: str) -> str | None:
            is_named = is_left_out(name, config)
            reasons = (reason_to_leave(join(name, each)) for each in forms_of(layer))
            return (
                "it is in modules_to_not_convert" if is_named else next(filter(None, reasons), None)
            )

        chosen, self._skipped = choose_layers(model, config._formats(), veto)
        # By the name of each weight that has not arrived.
        self.waiting = {
            join(name, attribute): choice
            for choice in chosen
            for attribute in choice.forms
            for name in choice.layers
        }
        self.stored: Collection[str] = ()  # the names of the weights that the checkpoint has
        self._declared = declared_ties(model)
        self._order = [*self.waiting]
        self._done: dict[str, QuantizedLayer] = {}
        self._tied: dict[Choice, PackedWeight] = {}
        largest = max((self._shape(key).numel() for key in self.waiting), default=0)
        self._batch = max(largest // _BATCHES_OF_LARGEST_LAYER, _SMALLEST_BATCH)

    def refuse_stale_weights(self, files: list[str]) -> None:
        """For a config that says fpx, beside weights of which none is quantized."""
        if self.waiting:
            raise ValueError(
                f"config.json says that the model is quantized, but {some([*map(str, files)])} "
                "has no quantized layer, and may be left from an older save. If those are the "
                "weights that you want, remove quantization_config from the config"
            )

    def _shape(self, key: str) -> torch.Size:
        return torch.Size(self.waiting[key].forms[attribute_of(key)].shape)

    def layer(self, key: str) -> nn.Module:
        return self.waiting[key].layers[owner_of(key)]

    def fits(self, key: str, weight: Tensor) -> bool:
        return bool(weight.shape == self._shape(key))

    def packed_bytes(self, key: str) -> int:
        choice = self.waiting[key]
        return packed_bytes(choice.forms[attribute_of(key)], choice.format.name)

    def is_begun(self, key: str) -> bool:
        return isinstance(self.layer(key), Holder)

    def leave(self, key: str, reason: str) -> None:
        """With the layer's other weights, and the layers that are tied to it."""
        choice = self.waiting[key]
        for name, layer in choice.layers.items():
            if [each for each in choice.forms if self.waiting.pop(join(name, each), None)]:
                self._skipped.append(SkippedLayer(name, reason, str(kind_of(layer))))

    def prepare(self, key: str) -> None:
        """Makes the layer a quantized one ahead of its weight."""
        if not self.is_begun(key):
            choice = self.waiting[key]
            make_empty(choice.layers.values(), choice.format.name)

    def quantize(self, key: str, weight: Tensor) -> dict[str, Tensor]:
        """Returns the tensors to load in place of the weight, on the same device.

        They are also given for the weights that are tied to it, and that the checkpoint leaves out.
        """
        if not self.fits(key, weight):
            raise ValueError(
                f"{key} has shape {[*weight.shape]}, but the model's is {[*self._shape(key)]}"
            )
        self.prepare(key)
        choice, attribute = self.waiting[key], attribute_of(key)
        form = choice.forms[attribute]
        with torch.no_grad():
            check_weight(key, weight)
            rounded = round_in_form(weight, form, choice.format, self._search, self._batch)
        parts = (rounded.codes, rounded.scales, choice.format.name, form.in_features)
        packed = PackedWeight(parts[0], parts[1].view(torch.int32), *parts[2:])
        if len(choice.layers) > 1:
            packed = self._shared(choice, packed)
        tensors: dict[str, Tensor] = {}
        for name, layer in choice.layers.items():
            own = join(name, attribute)
            if own == key or (own in self.waiting and self._source(own, key) == key):
                del self.waiting[own]
                vars(layer)["_dtype"] = weight.dtype
                self._done[own] = describe_rounding(choice, name, attribute, weight, rounded)
                tensors |= zip(part_names(own), packed[:2], strict=True)
        return tensors

    def _source(self, key: str, arrived: str) -> str:
        """The stored weight that gives this one its values. Flan-T5's tied weights differ."""
        tied = (join(name, attribute_of(key)) for name in self.waiting[key].layers)
        candidates = (key, self._declared.get(key, key), *tied)
        return next((each for each in candidates if each in self.stored), arrived)

    def _shared(self, choice: Choice, packed: PackedWeight) -> PackedWeight:
        """A checkpoint may have a tied weight twice. If the two differ, they are not tied."""
        packed = as_parameters(packed)
        first = self._tied.setdefault(choice, packed)
        pairs = zip(first[:2], packed[:2], strict=True)
        return first if all(torch.equal(a, b.to(a.device)) for a, b in pairs) else packed

    def check_all_arrived(self) -> None:
        """A layer cannot be dense again once one of its weights is packed."""
        if lost := [layer_name(key) for key in self.waiting if self.is_begun(key)]:
            raise ValueError(f"the checkpoint lacks {some(lost)}")

    def finish(self) -> Report:
        for key in [*self.waiting]:
            if key in self.waiting:
                self.leave(key, NOT_IN_CHECKPOINT)
        layers = tuple(self._done[key] for key in self._order if key in self._done)
        if not layers:
            reasons = "; ".join(dict.fromkeys(layer.reason for layer in self._skipped))
            cause = printable(reasons) or "it has no layer of the kinds to include"
            _log.warning("FpxConfig has quantized nothing in %s: %s", self._kind, cause)
        return Report(self._format.name, layers, tuple(self._skipped))


def make_empty(layers: Iterable[nn.Module], format: str | Mapping[str, str]) -> None:
    """Makes the layers quantized ones that share codes and scales on the meta device."""
    weights: dict[str, PackedWeight] = {}
    for layer in layers:
        weights = weights or {k: as_parameters(v) for k, v in empty_weights(layer, format).items()}
        take_over(layer, weights)
        vars(layer)["_is_weight_initialized"] = True


def is_left_out(name: str, config: FpxConfig) -> bool:
    return any(_matches(name, pattern) for pattern in config.modules_to_not_convert or ())


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
