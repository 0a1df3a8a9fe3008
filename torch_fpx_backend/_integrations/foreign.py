"""Another tool's quantized tensors, in a checkpoint that FpxConfig is to quantize.

The libraries cast whatever has a weight's name, and drop the tensors beside it. That would take
codes for values.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base.messages import printable
from .._checkpoint.contents import ACTIVATION_SCALE, attribute_of, owner_of
from .._checkpoint.other_tensors import (
    CHANGES_RESULT,
    SCALE_NAMES,
    has_scales,
    take_marks,
)
from .._formats.casts import describe
from .._formats.elements import FLOATS, FP8_ELEMENTS
from .._torch_private import make_wrapper_subclass, tree_map_only

_VALUES = (*FLOATS, *FP8_ELEMENTS)
_WORDS = (torch.uint8, torch.int8, torch.int32)
_HARMLESS_PARTS = ("bias", "_extra_state", "scaled_fp8")
_LONGEST_NAME = 1000  # of a module; a longer one in a file must not cost quadratic time


def check_unquantized(
    model: Any, tensors: Mapping[str, Tensor], name_in_model: Callable[[str], str] = str
) -> None:
    """Refuses what would change a weight. A tensor of a module that the model lacks does not."""
    state, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
    names = {key: name_in_model(key) for key in tensors}
    for key, name in names.items():
        if name in state and state[name].is_floating_point() and tensors[key].dtype not in _VALUES:
            raise _refusal(key, f"is {describe(tensors[key])}")
    matrices = {name for name, each in model.named_parameters() if each.dim() > 1}
    stored = {key for key, name in names.items() if name in matrices}
    holders = {*map(owner_of, matrices)}
    lacking = {owner_of(name) for name in matrices - {*names.values()}}
    known = state.keys() | dict(model.named_buffers()).keys()
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    for key, name in names.items():
        if name in known or _is_harmless(name) or any(re.search(each, name) for each in ignored):
            continue
        # The nearest module that the model has, which is the model itself at the least.
        owner = next(each for each in _heads(name, ".") if each in modules)
        # A new linear head may have the name of a block of layers in the file.
        is_inside = owner == owner_of(name) or not isinstance(modules[owner], nn.Linear)
        is_packed = tensors[key].dim() > 1 and tensors[key].dtype in _WORDS
        stands_in = owner != "" and is_inside and owner in (holders if is_packed else lacking)
        if stands_in or _is_beside(key, stored) or CHANGES_RESULT.search(name):
            raise _refusal(key, "may change a weight")


class SingleFile:
    """The tensors for from_single_file, before diffusers renames, splits and drops them."""

    def __init__(self, tensors: Mapping[str, Any], dtype: torch.dtype) -> None:
        self.tensors = dict(tensors)
        may_lack_scale = take_marks(self.tensors, {}) or not has_scales(tensors)
        weights = {k: v for k, v in tensors.items() if isinstance(v, Tensor) and v.dim() > 1}
        for key, weight in weights.items():
            layer, _, part = key.rpartition(".")
            if part in ("weight", "qweight", "weight_packed") and weight.dtype not in _VALUES:
                raise _refusal(key, f"is {describe(weight)}")
            if part != "weight":
                continue
            if name := next((f"{layer}.{n}" for n in SCALE_NAMES if f"{layer}.{n}" in tensors), ""):
                self.tensors[key] = _scaled(weight, name, self.tensors.pop(name), dtype)
            elif weight.dtype in FP8_ELEMENTS and not may_lack_scale:
                raise _refusal(key, "has no scale, though other weights have one")
        weights = {
            k: v for k, v in weights.items() if k.endswith(".weight") or v.dtype in FP8_ELEMENTS
        }
        self._beside_weights = {
            key: tensor
            for key, tensor in self.tensors.items()
            if _is_beside(key, weights) and not _is_harmless(key)
            if not (key in weights and key.endswith(".weight"))
        }

    def check(self, model: nn.Module, converted: Mapping[str, Tensor]) -> None:
        names = model.state_dict().keys()
        placed = {id(tensor) for name, tensor in converted.items() if name in names}
        for key, tensor in self._beside_weights.items():
            if id(tensor) not in placed:
                raise _refusal(key, "may change a weight")
        check_unquantized(model, converted)


class ScaledWeight(Tensor):
    """An fp8 weight times its scale. It is computed when used, so the model is never dense."""

    _codes: Tensor
    _scale: Tensor

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> "ScaledWeight":
        self: ScaledWeight = make_wrapper_subclass(
            cls, codes.shape, dtype=dtype, device=codes.device
        )
        self._codes, self._scale = codes, scale
        return self

    def compute(self) -> Tensor:
        return self._codes.float().mul_(self._scale).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs or {}))
        return op(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.compute() if isinstance(tensor, ScaledWeight) else tensor


def _scaled(weight: Tensor, name: str, scale: Tensor, dtype: torch.dtype) -> Tensor:
    size_n = len(weight)
    # One weight_scale_inv for each row cannot be told from a column of blocks.
    is_for_rows = scale.shape in ((size_n,), (size_n, 1)) and not name.endswith("_inv")
    if scale.dtype not in FLOATS or not (scale.numel() == 1 or is_for_rows):
        raise _refusal(name, f"is {describe(scale)}, and no float for the tensor or for each row")
    if weight.dtype in FP8_ELEMENTS:
        return ScaledWeight(weight, scale.float().view(-1, *[1] * (weight.dim() - 1)), dtype)
    if (scale != 1).any():
        raise _refusal(name, f"is the scale of a weight in {weight.dtype}")
    return weight


def _is_beside(key: str, weights: Collection[str]) -> bool:
    """As layer.scale, layer.weight.absmax and experts.up_proj_scale are."""
    is_in_layer = any(f"{head}.weight" in weights for head in _heads(key, "."))
    return is_in_layer or any(head in weights for head in _heads(key, "._"))


def _is_harmless(name: str) -> bool:
    return attribute_of(name) in _HARMLESS_PARTS or bool(ACTIVATION_SCALE.search(name))


def _heads(name: str, separators: Collection[str]) -> Iterator[str]:
    """What comes before each separator, longest first, and then the empty name."""
    ends = [index for index, c in enumerate(name[:_LONGEST_NAME]) if c in separators]
    return (name[:end] for end in [*reversed(ends), 0])


def _refusal(name: str, fault: str) -> ValueError:
    return ValueError(
        f"{printable(name)} {fault}: another tool has quantized this checkpoint, in a way that "
        "FpxConfig does not read. Start from the unquantized model, or use torch_fpx_backend.load_"
    )
