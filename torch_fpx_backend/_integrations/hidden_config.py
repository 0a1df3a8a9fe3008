"""Refuses our checkpoint where no quantizer of ours is there to read it.

An AutoModel class drops the quantization_config for `quantization_config=None`, a `config=` may
lack it, and so may the config.json beside a file of `save`. The libraries would then make up random
weights. This file does not import torch.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .._base.form import layer_name
from .._base.messages import printable, some
from .._checkpoint.contents import is_from_save, packed_weights
from .._checkpoint.folders import SHARD
from .._checkpoint.headers import read_headers


def refuse(model: Any, keys: Iterable[str], prefix: str = "") -> None:
    """`prefix` is what another class of the same model may put before its layers' names."""
    if not (stored := packed_weights(keys)):
        return
    parameters = model.named_parameters(remove_duplicate=False)
    weights = {name.removeprefix(prefix) for name, _ in parameters}
    if lost := [layer_name(key) for key in stored if key.removeprefix(prefix) in weights]:
        raise ValueError(
            "torch_fpx_backend quantized this checkpoint, but it was opened without its "
            f"quantization_config, so {len(lost)} weights would be random: {some(lost)}. Pass "
            "quantization_config=FpxConfig(), or use load_ if torch_fpx_backend.save wrote it"
        )


def refuse_in_diffusers(
    load: Callable[..., Any],
    kind: type,
    model: Any,
    state_dict: Any,
    files: Any,
    name: Any,
    loaded_keys: list[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    refuse(model, loaded_keys)
    # diffusers prefers the shards, though `save` has put its file in their folder.
    first = Path(str(files[0]))
    single = first.parent / SHARD.sub("", first.name)
    is_beside = single != first and single.suffix == ".safetensors" and single.is_file()
    if is_beside and is_from_save(read_headers(single)):
        raise ValueError(
            f"torch_fpx_backend.save wrote {printable(str(single))}, and the shards beside it may "
            "be older. Open it with load_, or move it away"
        )
    return load(kind, model, state_dict, files, name, loaded_keys, *args, **kwargs)


def refuse_single_file(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = read(*args, **kwargs)
    if layers := [*map(layer_name, packed_weights(tensors))]:
        raise ValueError(
            f"torch_fpx_backend has quantized {some(layers)} in this file, which from_single_file "
            "cannot read. Use from_pretrained on its folder, or torch_fpx_backend.load_"
        )
    return tensors
