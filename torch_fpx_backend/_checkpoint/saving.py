"""Writes a model to one safetensors file."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from .._base.form import layer_name, part_names
from .._base.messages import blaming
from .._base.paths import as_path
from .._base.staging import staged_file
from .._layer.holder import Holder
from .._layer.state_dict import encode
from .._quantize.layer_choice import check_is_module
from .contents import Contents, is_from_save
from .folders import SavedName, rivals_of
from .foreign import CONFIG_KEY, library_of
from .headers import read_headers
from .places import Places, check_plain, identity, is_plain, translate

_log = logging.getLogger("torch_fpx_backend.checkpoint")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write all that the model's state dict holds, quantized or not, to a safetensors file.

    The file appears whole or not at all: after a failure an earlier one is still there.

    Raises:
        ValueError: for a bad path, one that would hide the weights of a transformers or
            diffusers folder, or a tensor that cannot be stored.
        OSError: if writing fails.
    """
    check_is_module(model, "save")
    places, file = Places(model), as_path(path)
    with blaming(file):
        if file.is_dir() or not file.parent.is_dir():
            raise ValueError("the path must name a file in a folder that exists")
        contents = Contents({}, {}, [])
        tensors = _store_once(_collect(places, contents), contents)
        if contents.weights:
            _check_hides_no_weights(file)
        if SavedName.parse(file.name) and hasattr(places.modules[""], "save_pretrained"):
            # Were a config put beside it, a library would make up the weights that it misses.
            # It stops at one of the wrong shape instead, even where we are not imported.
            for name, description in contents.weights.items():
                tensors.setdefault(name, encode(description))
        _write(tensors, contents.as_metadata() | _configs(places.modules[""]), file)


def write_checkpoint(
    tensors: dict[str, Tensor], contents: Contents, metadata: dict[str, str], file: Path
) -> None:
    """The same for tensors that no module holds."""
    with blaming(file):
        stored = _store_once(tensors, contents)
        _write(stored, metadata | contents.as_metadata(), file)


def _configs(model: Any) -> dict[str, str]:
    """With these, `load` can build the model again."""
    try:
        return _described(model) if library_of(model) else {}
    except (TypeError, ValueError) as error:  # The weights must be saved all the same.
        _log.warning("the model's config is not JSON, so load will need config=: %s", error)
        return {}


def _described(model: Any) -> dict[str, str]:
    name = type(model).__name__
    if library_of(model) == "diffusers":
        configs = {CONFIG_KEY: json.loads(model.to_json_string()) | {"_class_name": name}}
    else:
        own = json.loads(model.config.to_json_string(use_diff=False))
        dtype = str(model.dtype).removeprefix("torch.")
        configs = {CONFIG_KEY: own | {"architectures": [name], "dtype": dtype}}
        if generation := getattr(model, "generation_config", None):
            configs[f"{CONFIG_KEY}_generation"] = json.loads(generation.to_json_string())
    for key in ("_name_or_path", "quantization_config"):
        configs[CONFIG_KEY].pop(key, None)
    return {key: json.dumps(each) for key, each in configs.items()}


def _check_hides_no_weights(file: Path) -> None:
    if not (file.parent / "config.json").is_file():
        return
    for old in rivals_of(file):
        if old != file or not is_from_save(read_headers(old)):
            raise ValueError(
                f"it would take the place of the folder's {old.name}, and from_pretrained cannot "
                "read it. Use the model's save_pretrained, or another name or folder"
            )


def _collect(places: Places, contents: Contents) -> dict[str, Tensor]:
    tensors: dict[str, object] = {}
    for name, place in places.tensors.items():
        name, layer = translate(name, places.renamed), place.module
        if isinstance(layer, Holder) and place.is_quantized and not place.tensor.is_meta:
            weight = layer._packed(place.attribute)
            with blaming(layer_name(name)):
                weight.check_scales()
            tensors |= zip(part_names(name), weight[:2], strict=True)
            contents.weights[name] = layer._description(place.attribute)
        elif place.is_persistent:
            tensors[name] = place.tensor
        elif is_plain(place.tensor) and not place.tensor.is_meta:
            # No state dict has these, but a model on the meta device cannot run without them.
            tensors[name] = place.tensor
            contents.non_persistent.append(name)
    extra_states = {name: module.get_extra_state() for name, module in places.extra_states.items()}
    tensors |= {k: v for k, v in (extra_states | places.hooked).items() if v is not None}
    contents.hooked = [name for name, value in places.hooked.items() if value is not None]
    return {name: _storable(name, value) for name, value in tensors.items()}


def _storable(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(
            f"{name} is a {type(value).__name__}, and the file holds only tensors. "
            "torch.save(model.state_dict(), path) can store it"
        )
    check_plain(name, value)
    if value.is_meta:
        raise ValueError(f"the model's {name} is on the meta device, and has no values")
    if value.is_quantized or not is_plain(value):
        raise ValueError(f"{name} is a quantized tensor that safetensors cannot store")
    return value


def _store_once(tensors: dict[str, Tensor], contents: Contents) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    first_names: dict[object, str] = {}
    storages = set()
    for name, tensor in tensors.items():
        first = first_names.setdefault(identity(tensor), name)
        if first != name:
            contents.aliases[name] = first
            continue
        # safetensors refuses tensors with gaps, and different views of one storage. It would drop
        # a lazy conjugation or negation.
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        is_lazy = tensor.is_conj() or tensor.is_neg()
        if storage in storages or is_lazy or not tensor.is_contiguous():
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        storages.add(storage)
        stored[name] = tensor.detach()
    return stored


def _write(tensors: dict[str, Tensor], metadata: dict[str, str], file: Path) -> None:
    with staged_file(file) as partial:
        try:
            save_file(tensors, partial, metadata)
        except KeyError as error:
            raise ValueError(f"safetensors cannot store a tensor of {error}") from None
        except SafetensorError as error:
            raise OSError(f"cannot write {file}: {error}") from None
        read_headers(partial)  # A file past the limits of load_ must not replace one that opens.
