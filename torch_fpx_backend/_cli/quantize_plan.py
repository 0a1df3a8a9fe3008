"""Finds the model that `fpx quantize` is given, and decides what becomes of each of its files."""

import glob
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from .._base.json_objects import read_object
from .._base.messages import blaming, printable
from .._base.optional import in_one_line, need
from .._base.paths import as_path
from .._base.versions import is_ours
from .._load.sources import FILE_SUFFIXES
from .._load.survey import states_quantization
from .model_files import (
    FOREIGN_SUFFIXES,
    TORCH_SUFFIXES,
    Weights,
    choose_weights,
    dense_copies,
    is_saved_weight,
    list_files,
    names_in,
)
from .quantize_out import MANIFEST

_log = logging.getLogger("torch_fpx_backend.checkpoint")

_TOOLS_CONFIGS = (
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
)
_USUAL_COMPONENTS = ("unet*", "*transformer*", "text_encoder*", "prior")


@dataclass(frozen=True)
class Plan:
    name: str  # as the user gave it
    folder: Path
    quantized: dict[str, Weights]  # by the component's folder, which is "" for a lone model
    copied: set[str]
    left: set[str]  # further copies of the weights
    foreign: set[str]  # the parts that another tool has quantized

    def title(self, part: str) -> str:
        return str(PurePosixPath(self.name, part))


def is_single_file(model: str) -> bool:
    """Or a folder whose weights from_pretrained would not find, such as GGUF's."""
    path = as_path(model)
    if not path.is_dir():
        return model.endswith(FILE_SUFFIXES) or (":" in model and not path.exists())
    names = [each.name for each in path.iterdir()]
    has_usual = "model_index.json" in names or any(map(is_saved_weight, names))
    return not has_usual and any(name.endswith(FILE_SUFFIXES) for name in names)


def make_plan(model: str, components: list[str] | None, out: Path) -> Plan:
    folder = as_path(model)
    is_local = folder.is_dir()
    if not is_local and (folder.exists() or model.startswith(("/", ".", "~"))):
        raise ValueError(f"{model} is not a folder")
    if not is_local:
        weights = [f"*{suffix}" for suffix in (*TORCH_SUFFIXES, *FOREIGN_SUFFIXES)]
        folder = _download(model, ignore_patterns=weights)
        check_apart(folder, out)
    sizes = list_files(folder, but=out) if is_local else _list_on_hub(model, folder)
    sizes.pop(MANIFEST, None)

    chosen, others = choose_parts(model, folder, sizes, components)
    quantized, foreign = {}, set()
    for part in chosen:
        with blaming(PurePosixPath(model, part)):
            config = read_object(folder / part / "config.json")
            if is_ours(config.get("quantization_config")):
                raise ValueError("it is already quantized")
            is_described = any(str(PurePosixPath(part, name)) in sizes for name in _TOOLS_CONFIGS)
            if is_described or states_quantization(config):
                foreign.add(part)
            quantized[part] = choose_weights(folder, sizes, part, config)
    dense = dense_copies(folder, sizes, quantized, others)
    if not is_local:
        dense.update(*(_further_variants(folder, sizes, part) for part in others))
    read = {name for each in quantized.values() for name in each.files}
    copied = sizes.keys() - dense - {str(PurePosixPath(part, "config.json")) for part in chosen}
    described = {str(PurePosixPath(part, name)) for part in foreign for name in _TOOLS_CONFIGS}
    copied -= described
    if not is_local:
        _download(model, revision=folder.name, allow_patterns=[*map(glob.escape, read | copied)])
    for name in sorted(read | copied):
        if (folder / name).is_file():
            continue
        if name in read or not is_local or name.rpartition("/")[0] in ("", *chosen, *others):
            raise ValueError(f"{folder / name} is missing, or a broken link")
        # Such as wandb/latest-run, in a training run that was moved.
        _log.warning("%s is a broken link, and has nothing to copy", printable(name))
        copied.remove(name)
    return Plan(model, folder, quantized, copied, dense - read, foreign)


def check_apart(source: Path, out: Path) -> None:
    if source.resolve().is_relative_to(out):
        raise ValueError(f"{out} holds the model to be read; choose another OUT")
    if out.is_relative_to(source.resolve()):
        raise ValueError(f"{out} lies inside the model to be read; choose another OUT")


def choose_parts(
    model: str, folder: Path, sizes: dict[str, int], wanted: list[str] | None
) -> tuple[list[str], list[str]]:
    """The folders to quantize, and the pipeline's other components."""
    if "model_index.json" not in sizes:
        if wanted:
            raise ValueError(f"{model} is no pipeline, and so has no components")
        if "config.json" not in sizes:
            raise ValueError(f"{model} has no config.json or model_index.json")
        return [""], []
    folders = {name.partition("/")[0] for name in sizes if "/" in name}
    parts = sorted(folders & read_object(folder / "model_index.json").keys())
    models = [part for part in parts if f"{part}/config.json" in sizes]
    usual = [part for part in models if any(fnmatch(part, each) for each in _USUAL_COMPONENTS)]
    chosen = {*(wanted or usual)}
    if not chosen or not chosen <= {*models}:
        raise ValueError(f"--component takes one of {', '.join(models)}")
    return sorted(chosen), [part for part in parts if part not in chosen]


def _further_variants(folder: Path, sizes: dict[str, int], part: str) -> set[str]:
    """On the hub a component may come in many formats, of which from_pretrained takes one."""
    with suppress(ValueError):
        taken = choose_weights(folder, sizes, part, read_object(folder / part / "config.json"))
        names = names_in(sizes, part)
        return {
            n for n in names if is_saved_weight(n) or n.endswith(FOREIGN_SUFFIXES)
        } - taken.files
    return set()


def _download(name: str, **options: object) -> Path:
    hub = need("huggingface_hub")
    with in_one_line(f"{name} is no folder, and cannot be downloaded"):
        try:
            return Path(hub.snapshot_download(name, **options))
        except Exception as error:
            if cached := getattr(error, "snapshot_path", None):  # The cache lacks some files.
                raise OSError(f"{error} {_to_take_the_cache(cached)}") from None
            raise


def _list_on_hub(name: str, snapshot: Path) -> dict[str, int]:
    hub = need("huggingface_hub")
    failure = f"cannot tell if the cache has all files of {name}. {_to_take_the_cache(snapshot)}"
    with in_one_line(f"{failure}, or set HF_HUB_OFFLINE=1. The hub did not list them"):
        try:
            return _sizes(hub.list_repo_tree(name, revision=snapshot.name, recursive=True))
        except Exception:  # Each version of the hub has its own errors for being offline.
            # Newer ones keep the list, if the model came by snapshot_download.
            with suppress(Exception):
                return _sizes(hub.get_cached_repo_tree(name, revision=snapshot.name))
            if not hub.constants.HF_HUB_OFFLINE:
                raise
    return list_files(snapshot)


def _sizes(entries: Iterable[Any]) -> dict[str, int]:
    return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}


def _to_take_the_cache(snapshot: Path | str) -> str:
    return f"To quantize only what is cached, pass {snapshot} as MODEL"
