"""Checks the packed weights of our own files."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._base.description import Description, may_describe
from .._base.form import Form
from .._formats.packed_weight import PackedWeight, checked_parts
from .._layer.state_dict import decode


def take_descriptions(tensors: dict[str, Tensor]) -> dict[str, Description]:
    """By the names of the weights."""
    weights: dict[str, Description] = {}
    for name, state in [*tensors.items()]:
        may_be_text = state.dtype == torch.uint8 and may_describe(name, tensors)
        if may_be_text and (found := decode(name, state)):
            weights |= found
            del tensors[name]
    return weights


def read_weight(
    stored: Description, parts: Mapping[str, Tensor], name: str, form: Form
) -> PackedWeight:
    """`name` is the weight's among the parts, and `form` is the model's."""
    format, own = stored.known_format(), Description.of(stored.format, form)
    if stored.form != own.form:
        theirs, ours = (each.form or "a linear layer" for each in (stored, own))
        raise ValueError(f"the file has {theirs}, but the model has {ours}")
    if stored.in_features != form.in_features:
        raise ValueError(
            f"the file has K={stored.in_features}, but the model has K={form.in_features}"
        )
    weight = checked_parts(parts, name, format, form.packed_rows, form.in_features)
    weight.check_scales()
    return weight
