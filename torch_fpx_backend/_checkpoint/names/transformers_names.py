"""Runs transformers' conversions, which rename a checkpoint's tensors and stack its experts."""

import copy
import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ..._base.messages import some
from ..._base.optional import in_one_line, need
from ..places import Places

_log = logging.getLogger("torch_fpx_backend.checkpoint")


def from_checkpoint(tensors: dict[str, Tensor], places: Places) -> dict[str, Tensor]:
    model = places.modules[""]
    transforms = need("transformers.conversion_mapping").get_model_conversion_mapping(model)
    return convert(tensors, transforms, places)


def convert(
    tensors: Mapping[str, Tensor], transforms: list[Any], places: Places
) -> dict[str, Tensor]:
    library, known = need("transformers.core_model_loading"), places.tensors
    model: Any = places.modules[""]
    renamings = [each for each in transforms if isinstance(each, library.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, library.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    rename = partial(
        library.rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=known
    )
    converted: dict[str, Tensor] = {}
    groups: dict[str, Any] = {}
    for key in sorted(tensors, key=library.dot_natural_key):
        name, pattern = rename(key, renamings, converters)
        if name not in known and (key in known or pattern is not None):
            name, pattern = key, None
        if pattern is not None:
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, partial(tensors.__getitem__, key))
        elif converted.setdefault(name, tensors[key]) is not tensors[key]:
            raise ValueError(f"the file has {name} twice, once as {key}")
    for name, group in groups.items():
        _check_whole(sorted(group.layer_targets[name]))
        with in_one_line(f"the file's tensors do not make {name}", ValueError):
            results = group.convert(name, model=model, config=model.config)
        converted |= {k: v[0] if isinstance(v, list) else v for k, v in results.items()}
    return without_ignored(converted, places)


def _check_whole(keys: list[str]) -> None:
    """Experts are stacked in the order of their numbers, whichever are there."""
    split = [found.groups() for key in keys if (found := re.fullmatch(r"(.*\.)(\d+)(\..*)", key))]
    count = len({number for _, number, _ in split})
    for head, tail in {(head, tail) for head, _, tail in split} if count > 1 else ():
        if lacking := {f"{head}{number}{tail}" for number in range(count)} - {*keys}:
            raise ValueError(f"the file has no {min(lacking)}")


def without_ignored(tensors: dict[str, Tensor], places: Places) -> dict[str, Tensor]:
    """The library lists tensors that its checkpoints have and its models do not use."""
    patterns = getattr(places.modules[""], "_keys_to_ignore_on_load_unexpected", None) or ()
    patterns = [*patterns, r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$"]
    others = tensors.keys() - places.tensors.keys()
    if ignored := {name for name in others if any(re.search(each, name) for each in patterns)}:
        _log.info("ignoring %s, which the model's class does not use", some(ignored))
    return {name: tensor for name, tensor in tensors.items() if name not in ignored}
