"""Finds the parameters that several of a model's modules share."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Owner(NamedTuple):
    name: str  # of the parameter
    module: nn.Module
    tensor: Tensor


def is_plain_parameter(value: object) -> bool:
    return type(value) is nn.Parameter and value.layout == torch.strided


def declared_ties(model: nn.Module) -> dict[str, str]:
    """A transformers model on the meta device may not have made its ties yet, but it lists them."""
    return {
        f"{name}.{alias}".lstrip("."): f"{name}.{source}".lstrip(".")
        for name, module in model.named_modules(remove_duplicate=False)
        for alias, source in vars(module).get("all_tied_weights_keys", {}).items()
    }


def tied_owners(model: nn.Module) -> list[list[Owner]]:
    """For each parameter that has several owners, all of them."""
    declared = declared_ties(model)
    names = {name for name, _ in model.named_modules()}
    owners = {
        name: (Owner(name, module, tensor), module_name in names)
        for module_name, module in model.named_modules(remove_duplicate=False)
        for name, tensor in module.named_parameters(module_name, False, remove_duplicate=False)
    }
    groups: defaultdict[object, list[Owner]] = defaultdict(list)
    for name, (owner, is_first_name) in owners.items():
        tensor = owner.tensor
        source = owners.get(declared.get(name, name), (owner,))[0].tensor
        if tensor.is_meta and source.is_meta and name in declared:
            groups[id(source)].append(owner)
        elif is_first_name:
            has_memory = is_plain_parameter(tensor) and not tensor.is_meta
            groups[(tensor.device, tensor.data_ptr()) if has_memory else id(tensor)].append(owner)
    return [group for group in groups.values() if len(group) > 1]


def reason_of_tie(owner: Owner, group: list[Owner]) -> str:
    return f"its weight is tied to {next(each.name for each in group if each is not owner)}"


def find_ties(model: nn.Module) -> dict[nn.Module, str]:
    """For each module whose `weight` has another owner, the reason to leave it alone."""
    return {
        owner.module: reason_of_tie(owner, group)
        for group in tied_owners(model)
        for owner in group
        if owner.name.rpartition(".")[2] == "weight"
    }
