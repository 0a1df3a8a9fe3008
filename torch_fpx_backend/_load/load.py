"""Opens a model in one call."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from .._base.json_objects import Json, read_object
from .._base.messages import blaming, some
from .._base.optional import in_one_line, need
from .._checkpoint.conventions import Request
from .._checkpoint.files import Checkpoint, open_checkpoint, reading
from .._checkpoint.folders import SavedName, find_checkpoints
from .._checkpoint.loading import load_into
from .._checkpoint.places import Places
from .._checkpoint.readers.gguf import GgufFile
from .._formats.casts import check_device
from .._ops import DTYPE_NAMES
from .._quantize.report import ConversionReport
from .models import (
    build_empty,
    find_config,
    given_config,
    model_class,
    take_generation_config,
    without_hub_kernels,
)
from .sources import resolve
from .survey import is_dense_folder


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    config: Any = None,
) -> Any:
    """Return the transformers or diffusers model of a checkpoint, with its values unchanged.

    What fpx or another tool has quantized stays quantized, and runs on our kernels. The model's
    `fpx_report` is printable, and lists the layers of another tool with their formats and sizes.

    Args:
        source: a safetensors or GGUF file, a folder, or a name on the hub. That may be followed by
            a file, as in "OWNER/REPO/model.gguf", or by a GGUF type, as in "OWNER/REPO:Q4_K_M".
            A pipeline's folder gives the pipeline.
        device: by default torch's default device.
        dtype: of the activations and the unquantized tensors. By default the config's. Without
            one it is float32 on the CPU, and a 16-bit type on a GPU.
        config: for a file that comes without one: a config object, its file or folder, or the
            name of the original model on the hub.

    Raises:
        ValueError: for a bad argument or file.
        OSError: if a download fails.
    """
    if dtype is not None and dtype not in DTYPE_NAMES:
        raise ValueError(f"dtype is torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}")
    with in_one_line(f"device cannot be {device!r}", ValueError):
        place = torch.empty(0, device=device).device
    check_device("the model would be", place)
    given = None if config is None else given_config(config)
    path = resolve(source)
    with blaming(source):
        if (path / "model_index.json").is_file():
            if given is not None:
                raise ValueError("it is a pipeline, whose models have their own configs")
            return _load_pipeline(path, place, dtype)
        return _load_model(path, place, dtype, given)


def _load_model(
    path: Path, device: torch.device, dtype: torch.dtype | None, config: Json | None
) -> Any:
    folder = path if path.is_dir() else path.parent
    if config is None and is_dense_folder(path):
        return _from_pretrained(path, device, dtype)
    checkpoint = open_checkpoint(path)
    if config is not None and isinstance(checkpoint, Checkpoint):
        checkpoint.config = config
    with reading():
        config = find_config(checkpoint, folder, config)
        model: Any = build_empty(config, dtype or _usual_dtype(config, checkpoint, device))
    take_generation_config(model, checkpoint, folder)
    with nullcontext() if device == torch.get_default_device() else device:
        model.fpx_report = load_into(model, Places(model), checkpoint, Request(), strict=True)
    _forget_broken_ties(model)
    with reading():
        return model.to(device)  # The buffers that the model has computed itself.


def _forget_broken_ties(model: Any) -> None:
    """transformers would tie a head again, though the file has given it a weight of its own."""
    tensors = Places(model).tensors
    for alias, source in [*vars(model).get("all_tied_weights_keys", {}).items()]:
        if (
            alias in tensors
            and source in tensors
            and tensors[alias].tensor is not tensors[source].tensor
        ):
            del model.all_tied_weights_keys[alias]


def _usual_dtype(
    config: Json, checkpoint: Checkpoint | GgufFile | None, device: torch.device
) -> torch.dtype:
    stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    if found := next((each for each in DTYPE_NAMES if str(each) == f"torch.{stated}"), None):
        return found
    if device.type == "cpu":
        return torch.float32
    stored = {each.dtype for each in checkpoint.tensors.values()} if checkpoint else set()
    return (
        torch.float16
        if stored & {*DTYPE_NAMES} - {torch.float32} == {torch.float16}
        else torch.bfloat16
    )


def _from_pretrained(folder: Path, device: torch.device, dtype: torch.dtype | None) -> Any:
    config = read_object(folder / "config.json")
    kind, files = model_class(config), find_checkpoints(folder)
    names = [SavedName.parse(each.name) for each in files]
    variants = {each.variant for each in names if each}
    options = {"variant": variants.pop()} if len(variants) == 1 else {}
    dtype = dtype or _usual_dtype(config, open_checkpoint(files[0]) if files else None, device)
    need("accelerate")
    with in_one_line(f"{kind.__name__} cannot open it", ValueError):
        model, info = kind.from_pretrained(
            folder,
            dtype=dtype,
            device_map={"": device},
            output_loading_info=True,
            **options,
            **without_hub_kernels(kind),
        )
    if missing := info["missing_keys"]:
        raise ValueError(f"the file has no {some(missing)}")
    model.fpx_report = ConversionReport((), ())
    return model


def _load_pipeline(folder: Path, device: torch.device, dtype: torch.dtype | None) -> Any:
    """All its models get one dtype, as they pass tensors to each other."""
    dtype = dtype or _usual_dtype({}, None, device)
    models: dict[str, Any] = {}
    for name, entry in read_object(folder / "model_index.json").items():
        is_stock = isinstance(entry, list) and entry[:1] in (["diffusers"], ["transformers"])
        if entry == [None, None]:
            models[name] = None
        elif is_stock and name.isidentifier() and (folder / name / "config.json").is_file():
            with blaming(name):
                models[name] = _load_model(folder / name, device, dtype, None)
    with in_one_line("diffusers cannot open it", ValueError):
        pipeline = need("diffusers").DiffusionPipeline.from_pretrained(
            folder, dtype=dtype, **models
        )
    return pipeline.to(device)
