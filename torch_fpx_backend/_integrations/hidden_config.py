"""Refuses our checkpoint where the caller has hidden its quantization_config.

An AutoModel class drops it for `quantization_config=None`, and so does a `config=` without one.
Each layer's description then fails as its weight, and `ignore_mismatched_sizes=True` would put a
random weight in its place. This file does not import torch.
"""

from collections.abc import Callable
from typing import Any


def refuse(from_pretrained: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("ignore_mismatched_sizes"):
        return from_pretrained(*args, **kwargs)
    model, info = from_pretrained(*args, **kwargs | {"output_loading_info": True})
    lost = [
        name
        for name, stored, expected in info.get("mismatched_keys", ())
        if name.endswith(".weight") and (len(stored), len(expected)) == (1, 2)
    ]
    if lost and any(name.endswith(".codes") for name in info["unexpected_keys"]):
        raise ValueError(
            "torch_fpx_backend quantized this checkpoint, but it was opened without its "
            f"quantization_config, so {len(lost)} weights would be random, such as {min(lost)}. "
            "Leave out quantization_config=None, and use the checkpoint's own config.json"
        )
    return (model, info) if kwargs.get("output_loading_info") else model
