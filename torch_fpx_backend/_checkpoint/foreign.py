"""Another tool's tensors, under the model's names, with lazy weights for the quantized ones."""

import sys
from pathlib import Path

from torch import Tensor, nn

from .._base.json_objects import read_object
from .conventions import Conventions
from .files import Checkpoint
from .names.diffusers_names import from_single_file
from .names.llama_cpp_names import from_llama_cpp, has_llama_cpp_names
from .names.transformers_names import from_checkpoint
from .places import Places
from .readers.gguf import GgufFile
from .readers.layers import read_layers
from .readers.stacked import read_stacks

CONFIG_KEY = "fpx_model"  # in the metadata of a file of save


def library_of(model: nn.Module) -> str | None:
    for library, module, base in (
        ("transformers", "modeling_utils", "PreTrainedModel"),
        ("diffusers", "models.modeling_utils", "ModelMixin"),
    ):
        if isinstance(model, getattr(sys.modules.get(f"{library}.{module}"), base, ())):
            return library
    return None


def safetensors_weights(
    checkpoint: Checkpoint, conventions: Conventions, places: Places
) -> dict[str, Tensor]:
    tensors, library = dict(checkpoint.tensors), library_of(places.modules[""])
    read_stacks(tensors, conventions, places)
    read_layers(tensors, conventions, places, may_rename=library is not None)
    # A bare state dict is already as the model has it. save_pretrained reverts its conversions.
    is_converted = tensors.keys() <= places.tensors.keys()
    if not is_converted or _is_pretrained(checkpoint.headers.folder):
        tensors = _renamed(tensors, places)
    if conventions.producer == "gptq":  # AutoGPTQ gives every layer a bias.
        extra = (name for name in tensors.keys() - places.tensors.keys() if name.endswith(".bias"))
        for name in [name for name in extra if not tensors[name].float().any()]:
            del tensors[name]
    return tensors


def gguf_weights(file: GgufFile, places: Places) -> dict[str, Tensor]:
    if library_of(places.modules[""]) == "transformers" and has_llama_cpp_names(file):
        tensors = from_llama_cpp(file, places)
    else:
        tensors = _renamed(dict(file.tensors), places)
    for name in tensors.keys() & places.tensors.keys():
        # ggml does not keep axes of size 1.
        stored, shape = tensors[name], places.tensors[name].tensor.shape
        is_alike = [n for n in stored.shape if n != 1] == [n for n in shape if n != 1]
        if is_alike and stored.shape != shape:
            tensors[name] = stored.reshape(shape)
    return tensors


def _renamed(tensors: dict[str, Tensor], places: Places) -> dict[str, Tensor]:
    match library_of(places.modules[""]):
        case "transformers":
            return from_checkpoint(tensors, places)
        case "diffusers":
            return from_single_file(tensors, places)
    return tensors


def _is_pretrained(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and "model_type" in read_object(config)
