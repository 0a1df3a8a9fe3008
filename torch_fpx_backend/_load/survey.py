"""Tells a folder that its library can open by itself from one that needs our readers."""

from pathlib import Path

from .._base.json_objects import Json, field, read_object
from .._checkpoint.folders import SavedName, find_checkpoint, find_checkpoints
from .._checkpoint.headers import read_headers

_CODES = ("U8", "I8", "F8", "F4", "F6")


def states_quantization(config: Json) -> bool:
    sources = (config, field(config, "text_config", dict, {}))
    return any(
        each.get(key) for each in sources for key in ("quantization_config", "compression_config")
    )


def is_dense_folder(path: Path) -> bool:
    """Whether save_pretrained wrote it, of a model that is not quantized."""
    if not (path / "config.json").is_file() or states_quantization(
        read_object(path / "config.json")
    ):
        return False
    if not find_checkpoints(path):
        return any(SavedName.parse(each.name) for each in path.glob("*.bin*"))
    if not SavedName.parse((file := find_checkpoint(path)).name):
        return False
    headers = read_headers(file)
    return not any("fpx_version" in each for each in headers.metadata) and not any(
        name.endswith("qweight") or (entry.dtype.startswith(_CODES) and "weight" in name)
        for name, entry in headers.entries.items()
    )
