"""A model's file as a state dict in which quantized matrices are packed weights, and back."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from .._base.description import Description
from .._base.form import Form, layer_name, part_names
from .._base.messages import blaming
from .._checkpoint.contents import ACTIVATION_SCALE, Contents
from .._checkpoint.conventions import Conventions, Request
from .._checkpoint.files import Checkpoint, open_checkpoint
from .._checkpoint.other_tensors import check_known_tool
from .._checkpoint.own_format import read_weight
from .._checkpoint.places import Places
from .._checkpoint.readers.layers import read_layers
from .._checkpoint.saving import write_checkpoint
from .._foreign.lazy import LazyWeight
from .._foreign.packer import Packer
from .._foreign.weight import Unsupported
from .._formats.elements import FP8_ELEMENTS
from .._formats.forms import as_weight
from .._formats.packed_weight import PackedWeight
from .._weight import dense_values, is_packed_matrix, standalone
from .gguf_names import with_original_names

Metadata = dict[str, str]
_CPU = torch.device("cpu")
_OF_THE_OLD_TENSORS = ("_quantization_metadata", "quantization_config", "fpx_unplaced")


def read_weights(path: Path, device: torch.device) -> tuple[dict[str, Tensor], Metadata]:
    """All values are kept. They are repacked on `device`, and end up on the CPU."""
    with blaming(path), torch.inference_mode(False), torch.no_grad():
        file = open_checkpoint(path)
        if isinstance(file, Checkpoint):
            metadata = {k: v for each in file.headers.metadata for k, v in each.items()}
            tensors = _own_tensors(file, file.contents) if file.contents else _foreign_tensors(file)
        else:
            metadata = {k: v for k, v in file.metadata.items() if isinstance(v, str)}
            tensors = with_original_names(file)
        packer = Packer()
        usable = {name: _usable(each, packer, device) for name, each in tensors.items()}
    return usable, {k: v for k, v in metadata.items() if k not in _OF_THE_OLD_TENSORS}


def write_weights(tensors: Mapping[str, Tensor], metadata: Metadata, path: Path) -> None:
    """In the format of `save`."""
    contents = Contents({}, {}, [])
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if is_packed_matrix(tensor) and name.endswith(".weight"):
            form = Form("linear", tuple(tensor.shape))
            contents.weights[name] = Description.of(tensor.format, form)
            stored |= zip(part_names(name), (tensor.codes, tensor.scales), strict=True)
        else:
            stored[name] = dense_values(tensor)
    write_checkpoint(stored, contents, metadata, path)


def _own_tensors(file: Checkpoint, contents: Contents) -> dict[str, Tensor]:
    tensors = {name: file.tensors[name] for name in file.headers.entries}
    tensors |= {alias: tensors[name] for alias, name in contents.aliases.items()}
    for name, stored in contents.weights.items():
        codes, scales = part_names(name)
        size_n = tensors[scales].numel() if scales in tensors else 0
        form = stored.form or Form("linear", (size_n, stored.in_features))
        with blaming(layer_name(name)):
            weight = _as_tensor(read_weight(stored, tensors, name, form))
        del tensors[codes], tensors[scales]
        tensors[name] = weight if form.is_matrix else as_weight(dense_values(weight), form)
    return {name: each for name, each in tensors.items() if name not in contents.non_persistent}


def _foreign_tensors(file: Checkpoint) -> dict[str, Tensor]:
    check_known_tool(file.tensors)
    conventions = Conventions(file, Request())
    tensors = dict(file.tensors)
    read_layers(tensors, conventions, Places(nn.Module()), may_rename=True)
    return {name: each for name, each in tensors.items() if not ACTIVATION_SCALE.search(name)}


def _usable(tensor: Tensor, packer: Packer, device: torch.device) -> Tensor:
    if tensor.dtype in FP8_ELEMENTS:  # ComfyUI would take it as the dtype of the whole model.
        return tensor.bfloat16()
    if not isinstance(tensor, LazyWeight):
        return tensor
    try:
        if tensor.dim() != 2:
            raise Unsupported("it is no matrix")
        packed = packer.pack(tensor, Form("linear", tuple(tensor.shape)), device)
    except Unsupported:
        return packer.dense(tensor, torch.float32, _CPU)
    return _as_tensor(packed.copied_to(_CPU))


def _as_tensor(weight: PackedWeight) -> Tensor:
    """In float32, so that a layer that is no linear gets its values unrounded."""
    return standalone(*weight, torch.float32)
