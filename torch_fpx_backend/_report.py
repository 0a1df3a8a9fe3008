"""What quantize_ did."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    shape: tuple[int, int]
    bytes_before: int
    bytes_after: int
    _squared_error: float = field(repr=False)
    _squared_norm: float = field(repr=False)

    @property
    def error(self) -> float:
        """The norm of the change in the weight, over the norm of the weight."""
        return _relative_error([self])


@dataclass(frozen=True)
class SkippedLayer:
    name: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    format: str
    layers: tuple[QuantizedLayer, ...]
    skipped: tuple[SkippedLayer, ...]

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.layers)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.layers)

    @property
    def error(self) -> float:
        """QuantizedLayer.error, of all quantized weights taken together."""
        return _relative_error([*self.layers])

    def __repr__(self) -> str:
        total = len(self.layers) + len(self.skipped)
        lines = [f"Quantized {len(self.layers)} of {total} linear layers to {self.format}"]
        if self.layers:
            worst = max(self.layers, key=lambda layer: layer.error)
            lines += [
                f"  weights: {_size(self.bytes_before)} -> {_size(self.bytes_after)}",
                f"  error:   {self.error:.2%}, at most {worst.error:.2%} ({_name(worst.name)})",
            ]
        names_by_reason = defaultdict(list)
        for skipped in self.skipped:
            names_by_reason[skipped.reason].append(_name(skipped.name))
        for reason, names in names_by_reason.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"  skipped: {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")
        return "\n".join(lines)


def _relative_error(layers: list[QuantizedLayer]) -> float:
    norm = sum(layer._squared_norm for layer in layers)
    return math.sqrt(sum(layer._squared_error for layer in layers) / norm) if norm else 0.0


def _name(name: str) -> str:
    return name or "the layer"


def _size(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size} B"
