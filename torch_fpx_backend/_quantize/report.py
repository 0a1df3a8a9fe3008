"""What quantize_, convert_ and load_ did."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .._base.form import layer_name
from .._base.messages import first_names, printable, shown_name
from .._foreign.lazy import LazyWeight
from .._foreign.packer import stored_bytes
from .._native import core

_log = logging.getLogger("torch_fpx_backend.checkpoint")

_NOTABLE_PADDING = 0.03
_PADDED = f"its rows are padded to a multiple of {core.TILE_K}"


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    shape: tuple[int, ...]
    bytes_before: int  # 0 for a head that shares an embedding's weight
    bytes_after: int
    _squared_error: float = field(repr=False)
    _squared_norm: float = field(repr=False)
    kind: str = "linear"
    format: str = ""
    note: str = ""  # why calibration left it to plain rounding

    @property
    def error(self) -> float:
        """The norm of the change in the weight, over the norm of the weight. NaN if it is meta."""
        return _relative_error([self])


@dataclass(frozen=True)
class ConvertedLayer:
    name: str
    shape: tuple[int, ...]
    source: str  # such as "Q4_K", "GPTQ", the class of torchao's tensor or "layerwise casting"
    format: str
    bytes_before: int
    bytes_after: int
    kind: str = "linear"
    note: str = ""  # why it is dense, or in a wider format


@dataclass(frozen=True)
class SkippedLayer:
    name: str
    reason: str
    kind: str = "linear"


class _Totals:
    layers: Sequence[QuantizedLayer | ConvertedLayer]
    skipped: tuple[SkippedLayer, ...]

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    def _text(self, heading: str, details: list[str]) -> str:
        """The heading has a place for the count of layers."""
        kinds = {layer.kind for layer in self.layers} | {layer.kind for layer in self.skipped}
        noun = "linear layers" if kinds == {"linear"} else "layers"
        count = f"{len(self.layers)} of {len(self.layers) + len(self.skipped)} {noun}"
        lines = [heading.format(count)]
        if self.layers:
            lines += [f"weights: {_size(self.bytes_before)} -> {_size(self.bytes_after)}", *details]
        lines += _grouped("skipped", ((layer.name, layer.reason) for layer in self.skipped))
        return "\n  ".join(map(printable, lines))


@dataclass(frozen=True, repr=False)
class Report(_Totals):
    format: str
    layers: tuple[QuantizedLayer, ...]
    skipped: tuple[SkippedLayer, ...]
    _model_bytes: int | None = None  # of a model on the meta device

    @property
    def error(self) -> float:
        """QuantizedLayer.error, of all quantized weights taken together."""
        return _relative_error([layer for layer in self.layers if layer.bytes_before])

    @property
    def bits(self) -> float:
        """For each quantized weight, on average, with the scales and padding."""
        weights = sum(math.prod(layer.shape) for layer in self.layers if layer.bytes_before)
        return 8 * self.bytes_after / weights if weights else 0.0

    def __repr__(self) -> str:
        details = []
        if self._model_bytes is not None:
            details.append(f"model:   {_size(self._model_bytes)} in all")
        elif worst := max(self.layers, key=lambda layer: layer.error, default=None):
            at_most = f"{worst.error:.2%} ({shown_name(worst.name)})"
            details.append(f"error:   {self.error:.2%}, at most {at_most}")
        others = [
            (each.name, each.format) for each in self.layers if each.format not in ("", self.format)
        ]
        details += _grouped("format", others)
        notes = ((each.name, each.note) for each in self.layers if each.note)
        details += _grouped("not calibrated", notes)
        return self._text(f"Quantized {{}} to {self.format}", details)


@dataclass(frozen=True, repr=False)
class ConversionReport(_Totals):
    layers: tuple[ConvertedLayer, ...]
    skipped: tuple[SkippedLayer, ...]

    def _log_costs(self) -> None:
        """Warns of the layers that could not keep their type."""
        for line in self._costs():
            _log.log(logging.INFO if line.endswith(_PADDED) else logging.WARNING, "%s", line)

    def _costs(self) -> list[str]:
        """A line for each reason why layers take more memory than they did."""
        groups = defaultdict(list)
        for layer in filter(lambda layer: layer.note, self.layers):
            groups[f"{layer.source} -> {layer.format}", layer.note].append(layer)
        return [
            printable(
                f"{first_names([each.name for each in layers])}: {change} takes "
                f"{_size(sum(each.bytes_after for each in layers))} in place of "
                f"{_size(sum(each.bytes_before for each in layers))}, as {note}"
            )
            for (change, note), layers in groups.items()
        ]

    def __repr__(self) -> str:
        changes = ((layer.name, f"{layer.source} -> {layer.format}") for layer in self.layers)
        costs = [f"larger: {line}" for line in self._costs()]
        return self._text("Converted {}", _grouped("converted", changes) + costs)


def describe_repacking(
    key: str, weight: LazyWeight, kind: str, format: object, size: int, reason: str = ""
) -> ConvertedLayer:
    """`format` is a name, or the dtype of a weight that is left dense for this reason."""
    sources, before = weight.sources.values(), stored_bytes(weight)
    source = " and ".join(dict.fromkeys(each.kind for each in sources))
    note = reason or next(filter(None, (each.note for each in sources)), "")
    size_k = next(iter(sources)).size_k
    if not note and -size_k % core.TILE_K > _NOTABLE_PADDING * size_k:
        note = _PADDED
    held = str(format).replace("torch.", "dense ")
    return ConvertedLayer(layer_name(key), (*weight.shape,), source, held, before, size, kind, note)


def _relative_error(layers: list[QuantizedLayer]) -> float:
    norm = sum(layer._squared_norm for layer in layers)
    return math.sqrt(sum(layer._squared_error for layer in layers) / norm) if norm else 0.0


def _grouped(verdict: str, names_and_details: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each different detail."""
    groups = defaultdict(list)
    for name, detail in names_and_details:
        groups[detail].append(name)
    return [f"{verdict}: {first_names(names)}: {detail}" for detail, names in groups.items()]


def _size(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size} B"
