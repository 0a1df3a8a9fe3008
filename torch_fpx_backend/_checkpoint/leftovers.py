"""Judges the tensors of a file that the model has no place for."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from .._base.messages import some
from .._foreign.lazy import LazyWeight
from .contents import ACTIVATION_SCALE, attribute_of, join, owner_of
from .other_tensors import CHANGES_RESULT
from .places import Places

_log = logging.getLogger("torch_fpx_backend.checkpoint")


def check_leftovers(
    leftovers: Mapping[str, Tensor],
    places: Places,
    quantized: Collection[str],
    missing: Collection[str],
    has_bare_fp8: bool,
    strict: bool,
) -> None:
    """`quantized` names the layers that the file has quantized, `missing` the tensors it lacks."""
    scales = {name for name in leftovers if ACTIVATION_SCALE.search(name)}
    unknown = [name for name in leftovers if name not in scales]
    gaps = _Gaps(missing, places)
    for name in unknown:
        owners = _owners(name, places)
        known_change = CHANGES_RESULT.search(name)
        is_direct = owners[-1] == owner_of(name)
        if (
            any(owner in quantized for owner in owners)
            or (known_change and name[: known_change.start()] in places.modules)
            or (has_bare_fp8 and is_direct and "scale" in name[len(owners[-1]) :])
        ):
            raise ValueError(f"{name} may change the result, and is not supported")
        if lacking := gaps.filled_by(name, leftovers[name], owners[-1]):
            raise ValueError(
                f"the file has {name} but no {lacking}; that way of storing it is not supported"
            )
    if unknown and strict:
        raise ValueError(
            f"the model has no place for {some(unknown)}; "
            "load_ with strict=False ignores such tensors"
        )
    if unknown:
        _log.info("ignoring %s, which the model has no place for", some(unknown))
    if scales:
        _log.info("ignoring %s: activations and the KV cache stay unquantized", some(scales))


class _Gaps:
    """The tensors that the file lacks, by the modules that they lie in."""

    def __init__(self, missing: Collection[str], places: Places) -> None:
        self._modules = places.modules
        self._own = {owner_of(name): name for name in missing if attribute_of(name) != "bias"}
        self._matrices: dict[str, str] = {}
        self._stacks: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by their last index
        for name in filter(places.tensors.__contains__, missing):
            shape = places.tensors[name].tensor.shape
            for owner in _owners(name, places) if len(shape) > 1 else ():
                self._matrices[owner] = name
                if len(shape) == 3 and shape[0] > 1:
                    self._stacks[owner][str(shape[0] - 1)] = name

    def filled_by(self, name: str, tensor: Tensor, owner: str) -> str | None:
        """The missing tensor that this one seems to hold, stored in another way."""
        parts = name[len(owner) :].removeprefix(".").split(".")
        if len(parts) == 1 and owner in self._own:
            return self._own[owner]
        module, stacks = self._modules[owner], self._stacks[owner]
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        if tensor.dim() < 2 or (is_list and parts[0].isdigit()):  # a block more than the model has
            return None
        # One matrix for each expert, where the model stacks them.
        if tensor.dim() == 2 and (index := next(filter(stacks.__contains__, parts), None)):
            return stacks[index]
        is_stack = is_list and tensor.dim() > 2 and len(parts) == 1
        is_packed = (
            isinstance(tensor, LazyWeight)
            or tensor.dtype == torch.int32
            or (tensor.itemsize == 1 and tensor.dtype != torch.bool)
        )
        # At the top, it is more likely the head for another task.
        return self._matrices.get(owner) if is_stack or (is_packed and owner) else None


def _owners(name: str, places: Places) -> list[str]:
    """The modules that the tensor would lie in, from the model to the innermost that it has."""
    owners = [""]
    for part in name.split(".")[:-1]:
        if (owner := join(owners[-1], part)) not in places.modules:
            break
        owners.append(owner)
    return owners
