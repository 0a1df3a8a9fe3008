"""A quantized weight in a state dict: its codes, its scales, and a description of them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.description import (
    EXTRA_STATE,
    LONGEST_DESCRIPTION,
    Description,
    module_text,
    read_descriptions,
)
from .._base.form import layer_name
from .._base.messages import blaming, shown_name
from .._formats.packed_weight import checked_parts
from .._native import find_format


def encode(text: Description | str) -> Tensor:
    return torch.tensor([*str(text).encode()], dtype=torch.uint8, device="cpu")


def decode(key: str, state: object) -> dict[str, Description]:
    """By the full names of the weights."""
    if not isinstance(state, Tensor) or state.dim() != 1 or state.is_meta:
        return {}
    return read_descriptions(key, bytes(state[:LONGEST_DESCRIPTION].byte().tolist()))


def find_descriptions(
    state_dict: dict[str, Any], prefix: str, attributes: Iterable[str]
) -> dict[str, Description]:
    """It moves those that save_pretrained has put in place of the weights back to their own key."""
    moved = {}
    for attribute in attributes:
        key = prefix + attribute
        state = state_dict.get(key)
        if getattr(state, "dtype", None) == torch.uint8 and (found := decode(key, state)):
            moved[attribute] = found[key]
            del state_dict[key]
    if moved:
        state_dict[prefix + EXTRA_STATE] = encode(module_text(moved))
    return decode(prefix + EXTRA_STATE, state_dict.get(prefix + EXTRA_STATE))


def check_weight(
    state_dict: Mapping[str, Any],
    key: str,
    stored: Description | None,
    own: Description,
    size_n: int,
) -> str:
    """Returns the stored format. torch would load one part alone, and cast a wrong dtype."""
    name = shown_name(layer_name(key))
    if stored is None or stored[1:] != own[1:]:
        raise ValueError(f"{name} is '{own}', but the state dict has '{stored or 'no format'}'")
    with blaming(name):
        format = find_format(stored.format).name
        # Repacked shards are padded, and torch checks their size against the layer's own.
        checked_parts(state_dict, key, format, size_n, own.in_features, bool(own.shards))
    return format
