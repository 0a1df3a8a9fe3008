"""Finds the config of a checkpoint, and builds its model with no weights."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._base.json_objects import Json, field, read_object
from .._base.optional import in_one_line, need
from .._checkpoint.files import Checkpoint
from .._checkpoint.foreign import CONFIG_KEY
from .._checkpoint.names.diffusers_names import PREFIX
from .._checkpoint.names.llama_cpp_names import has_llama_cpp_names
from .._checkpoint.other_tensors import check_known_tool
from .._checkpoint.readers.gguf import GgufFile
from .gguf_config import end_tokens, gguf_config, language_model_config
from .sources import resolve

_DENOISERS = ("transformer", "unet")
_HEADS = ("MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "MODEL_MAPPING")


def given_config(config: object) -> Json:
    if isinstance(config, str | os.PathLike):
        path = resolve(config, with_weights=False)
        if path.is_dir():
            folders = (path, *(path / name for name in _DENOISERS))
            path = next((f for f in folders if (f / "config.json").is_file()), path) / "config.json"
        return read_object(path)
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "model_type") and hasattr(config, "to_dict"):
        attention = getattr(config, "_attn_implementation", None)
        return {**config.to_dict(), "_attn_implementation": attention}
    raise ValueError(
        f"config is a path, a name on the hub or a config, not {type(config).__name__}"
    )


def find_config(checkpoint: Checkpoint | GgufFile, folder: Path, given: Json | None) -> Json:
    if isinstance(checkpoint, GgufFile) and has_llama_cpp_names(checkpoint):
        if given:
            return language_model_config(given, checkpoint)
        # The config.json of a GGUF repository is often a stub, or of another model in the folder.
        return gguf_config(checkpoint).to_dict()  # type: ignore[no-any-return]
    if given:
        return given
    if isinstance(checkpoint, Checkpoint) and (saved := checkpoint.headers.objects(CONFIG_KEY)):
        return saved[0]
    beside = folder / "config.json"
    if beside.is_file() and (config := read_object(beside)).keys() & {"model_type", "_class_name"}:
        return config
    check_known_tool(checkpoint.tensors)
    return _denoiser_config(checkpoint.tensors)


def _denoiser_config(tensors: Mapping[str, torch.Tensor]) -> Json:
    """diffusers knows a published model by its tensors, and where its config is on the hub."""
    advice = "it has no config.json beside it, so pass config="
    with in_one_line(advice, ValueError):
        library = need("diffusers.loaders.single_file_utils")
        bare = {name.removeprefix(PREFIX): each for name, each in tensors.items()}
        prefixed = {PREFIX + name: each for name, each in bare.items()}
        # It answers "v1", Stable Diffusion 1, for whatever it does not know.
        kinds = {*map(library.infer_diffusers_model_type, (bare, prefixed))} - {"v1"}
    if not kinds:
        raise ValueError(advice)
    repo = library.DIFFUSERS_DEFAULT_PIPELINE_PATHS[min(kinds)]["pretrained_model_name_or_path"]
    with in_one_line(f"it needs the config of {repo}; or pass config=", OSError):
        return given_config(repo)


def model_class(config: Json) -> Any:
    is_diffusers = "_class_name" in config
    library = need("diffusers" if is_diffusers else "transformers")
    names = [config["_class_name"]] if is_diffusers else field(config, "architectures", list, [])
    if not names and (kind := field(config, "model_type", str, "")) in library.CONFIG_MAPPING:
        heads = (getattr(library, head).get(library.CONFIG_MAPPING[kind], None) for head in _HEADS)
        names = [each.__name__ for each in heads if isinstance(each, type)]
    if not names:
        raise ValueError("config.json names no architecture")
    if not hasattr(found := getattr(library, str(names[0]), None), "from_pretrained"):
        raise ValueError(
            f"{library.__name__} {library.__version__} has no {names[0]}. For a model with code "
            "of its own, use from_pretrained with an FpxConfig, and then save_pretrained"
        )
    return found


def without_hub_kernels(kind: Any) -> dict[str, bool]:
    """Options for from_pretrained, which would download code and run it, even for a local model."""
    return {"use_kernels": False} if hasattr(kind, "set_use_kernels") else {}


def build_empty(config: Json, dtype: torch.dtype) -> nn.Module:
    """Its parameters are on the meta device, in the dtypes that from_pretrained would give them."""
    kind, config = model_class(config), _without_quantization(config)
    empty = need("accelerate").init_empty_weights(include_buffers=False)
    with (
        in_one_line(f"its config makes no {kind.__name__}", ValueError),
        empty,
    ):
        if "_class_name" in config:
            model = kind.from_config(config)
            wide = [rf"(^|\.){re.escape(n)}(\.|$)" for n in model._keep_in_fp32_modules or ()]
            _cast(model, dtype, lambda name: not any(re.search(each, name) for each in wide))
        else:
            with need("transformers.initialization").no_init_weights():
                model = kind._from_config(kind.config_class.from_dict(config), dtype=dtype)
            wide = [each.replace("*", ".*") for each in model._get_dtype_plan(dtype)]
            _cast(model, torch.float32, lambda name: any(re.search(each, name) for each in wide))
    return model.eval()  # type: ignore[no-any-return]


def _cast(model: nn.Module, dtype: torch.dtype, is_chosen: Any) -> None:
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and is_chosen(name):
            tensor.data = tensor.data.to(dtype)


def _without_quantization(config: Json) -> Json:
    """Whatever it says has been obeyed, or refused, when the weights are loaded."""
    # transformers_weights holds our notice to import this package.
    dropped = ("quantization_config", "compression_config", "transformers_weights")
    kept = {key: value for key, value in config.items() if key not in dropped}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = _without_quantization(kept["text_config"])
    return kept


def take_generation_config(model: Any, checkpoint: Checkpoint | GgufFile, folder: Path) -> None:
    if getattr(model, "generation_config", None) is None:
        return
    if isinstance(checkpoint, GgufFile):
        stated = model.generation_config.eos_token_id
        stated = stated if isinstance(stated, list) else [stated]
        ends = (*stated, *end_tokens(checkpoint))
        if (tokens := [*dict.fromkeys(each for each in ends if each is not None)]) not in (
            [],
            stated,
        ):
            model.generation_config.eos_token_id = tokens
        return
    saved = checkpoint.headers.objects(f"{CONFIG_KEY}_generation")
    if not saved and (path := folder / "generation_config.json").is_file():
        saved = [read_object(path)]
    with in_one_line("its generation config is not valid", ValueError):
        for each in saved[:1]:
            model.generation_config = type(model.generation_config).from_dict(each)
