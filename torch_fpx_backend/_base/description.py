"""What a checkpoint or a state dict says of a quantized weight. It needs no torch."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from .._native import core, find_format
from .form import Form, part_name
from .versions import check_version

LONGEST_DESCRIPTION = 400
EXTRA_STATE = "_extra_state"
_NUMBERS = r"\d+(?:,\d+)*"
_DESCRIPTION = re.compile(
    rf"(\w+) K=(\d+) layout=(\d+)(?: (\w+) shape=({_NUMBERS}) axes=({_NUMBERS}))?([\w ]*)", re.ASCII
)


class Description(NamedTuple):
    """Formats of one width have codes of one shape, so whatever stores them must name them."""

    format: str
    in_features: int
    layout: int = core.LAYOUT_VERSION
    shards: str = ""  # such as " in 2 shards of N", if they do not join up to the whole codes
    form: Form | None = None  # None for a linear layer's

    def __str__(self) -> str:
        form = f" {self.form}" if self.form else ""
        return f"{self.format} K={self.in_features} layout={self.layout}{form}{self.shards}"

    @classmethod
    def of(cls, format: str, form: Form) -> "Description":
        return cls(format, form.in_features, form=None if form.kind == "linear" else form)

    @classmethod
    def parse(cls, text: str) -> "Description | None":
        if (found := _DESCRIPTION.fullmatch(text)) is None:
            return None
        format, size_k, layout, kind, *lists, shards = found.groups()
        form = kind and Form(kind, *(tuple(map(int, each.split(","))) for each in lists))
        return cls(format, int(size_k), int(layout), shards, form or None)

    def known_format(self) -> str:
        """Refuses a layer of a file that this release cannot read."""
        if self.shards:
            raise ValueError(f"it was saved{self.shards}; save the model before it is split")
        check_version("it was saved with", "layout", self.layout, core.LAYOUT_VERSION)
        return find_format(self.format.encode(errors="replace").decode()).name


def module_text(descriptions: Mapping[str, Description]) -> str:
    """A line for each of a module's weights, which names it unless it is called `weight`."""
    return "\n".join(
        str(each) if name == "weight" else f"{name}: {each}" for name, each in descriptions.items()
    )


def may_describe(key: str, keys: Container[str]) -> bool:
    """A state dict has descriptions as extra state, and save_pretrained in place of the weights."""
    return key.rpartition(".")[2] in (EXTRA_STATE, "weight") or part_name(key, "codes") in keys


def read_descriptions(key: str, stored: bytes) -> dict[str, Description]:
    """By the full names of the weights. Empty if the entry is something else."""
    text = stored[:LONGEST_DESCRIPTION].decode("ascii", "replace")
    lines = {key: text}
    if key.rpartition(".")[2] == EXTRA_STATE:
        named = (line.rpartition(": ") for line in text.split("\n"))
        lines = {key.removesuffix(EXTRA_STATE) + (name or "weight"): d for name, _, d in named}
    found = {name: each for name, line in lines.items() if (each := Description.parse(line))}
    return found if len(found) == len(lines) else {}
