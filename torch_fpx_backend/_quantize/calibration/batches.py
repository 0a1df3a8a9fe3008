"""Reads `calibration=`: the arguments of some calls of the model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import tree_leaves, tree_map_only


class Batch(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Tensor)]

    def cloned(self) -> "Batch":
        copies = tree_map_only(Tensor, lambda t: t.detach().clone(), (self.args, self.kwargs))
        return Batch(self.name, *copies)


def read_batches(calibration: object) -> list[Batch]:
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise ValueError(
            f"calibration must be a list of batches, not one {type(calibration).__name__}. "
            "Each is what the model takes: a tensor, a tuple or a dict"
        )
    read = (_read(f"calibration batch {index}", each) for index, each in enumerate(calibration))
    # A loader may fill the same tensors again for its next batch.
    batches = [*read] if isinstance(calibration, Sequence) else [each.cloned() for each in read]
    if not batches:
        raise ValueError("calibration has no batches")
    return batches


def _read(name: str, given: object) -> Batch:
    if isinstance(given, Mapping):
        batch = Batch(name, (), {**given})
    elif isinstance(given, Tensor | tuple | list):  # A DataLoader turns tuples into lists.
        batch = Batch(name, (given,) if isinstance(given, Tensor) else (*given,), {})
    else:
        raise ValueError(f"{name} must be a tensor, a tuple or a dict, not {type(given).__name__}")
    if not any(each.numel() and not each.is_meta for each in batch.tensors):
        raise ValueError(f"{name} is empty: it has no tensor with values")
    # Each run would add to transformers' cache, and the next would attend to that.
    if any(hasattr(each, "get_seq_length") for each in (*batch.args, *batch.kwargs.values())):
        raise ValueError(f"{name} holds a cache of earlier tokens; pass whole passages without it")
    # An attention mask may hold -Inf. Anywhere else, that shows in a layer's input.
    floats = (each for each in batch.tensors if each.is_floating_point())
    if not all((each.float() < torch.inf).all() for each in floats):
        raise ValueError(f"{name} holds NaN or Inf")
    return batch
