"""Lets a dense layer load the state dict of a quantized one, as libraries do to copy weights.

Otherwise `strict=False` would leave the layer as it was. This file does not import torch.
"""

import sys
from collections.abc import Callable
from typing import Any

from .._base.form import part_name


def load(
    method: Callable[..., Any],
    module: Any,
    state_dict: dict[str, Any],
    prefix: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    codes = [part_name(name, "codes") for name in module._parameters]
    is_loaded = "torch_fpx_backend._weight" in sys.modules
    may_be_ours = is_loaded or any(prefix + name in state_dict for name in codes)
    if codes and may_be_ours and not any(hasattr(module, name) for name in (*codes, "_packed")):
        from .._kinds.recognize import make_weights_dense

        make_weights_dense(state_dict, prefix, module)
    return method(module, state_dict, prefix, *args, **kwargs)


def refuse_in_accelerate(method: Callable[..., Any], file: Any, device_map: Any = None) -> Any:
    """With a device map, accelerate sets tensors by name, and would leave such a layer random."""
    tensors = method(file, device_map)
    packed = (key.rpartition(".") for key in tensors if key.endswith("codes"))
    if device_map is not None and any(f"{a}{dot}_extra_state" in tensors for a, dot, _ in packed):
        raise ValueError(
            "accelerate cannot place quantized layers by a device_map. Open the checkpoint with "
            "torch_fpx_backend.load_, and then call accelerate.dispatch_model"
        )
    return tensors
