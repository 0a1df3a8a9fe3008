"""Runs an op that writes to quantized weights or their views."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._torch_private import (
    Op,
    tree_map_only,
)
from .base import Dequantizing

if TYPE_CHECKING:
    from .tensor import FpxWeight


DETACHED = (
    "this quantized weight is read-only, because it has lost its layer in compiled code or an old "
    "pickle. Write to layer.weight outside torch.compile, or work on layer.dequantize()"
)


def write(op: Op, args: Sequence[Any], kwargs: dict[str, Any], written: list[Any]) -> Any:
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} cannot change the shape or memory of a quantized weight")
    wholes = {id(each): writable(each._whole()) for each in written}
    Dequantizing._writes += 1
    first = args[0]
    if isinstance(first, Dequantizing) and first._write_packed(op, args[1:]):
        return first
    weights = {id(whole.codes): whole for whole in wholes.values()}
    values = {key: weight.dense() for key, weight in weights.items()}

    def real(tensor: Dequantizing) -> Tensor:
        whole = wholes.get(id(tensor))
        return tensor.dense() if whole is None else tensor._part_of(values[id(whole.codes)])

    args, kwargs = tree_map_only(Dequantizing, real, (args, kwargs))
    result = op(*args, **kwargs)
    for key, weight in weights.items():
        if weight._successor() is None:
            # On the codes, which every alias and view of this weight shares.
            vars(weight.codes)["_successor"] = weight._hand_to_layer(values[key])
    return result


def writable(weight: "FpxWeight | None") -> "FpxWeight":
    if weight is None:
        raise RuntimeError(DETACHED)
    if weight._layer is not None and weight._successor() is None:
        weight._layer._check_writable(weight.codes)
    return weight
