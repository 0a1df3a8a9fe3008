"""The versions of what we store. docs/file-format.md promises that each of them always opens."""

from collections.abc import Mapping
from pathlib import Path

from .._native import core
from .json_objects import Json, field, read_object

# What holds only linear layers has the first version, so that older releases still open it.
LINEARS_VERSION, KINDS_VERSION = VERSIONS = (1, 2)
CONFIG_VERSIONS = {"version": VERSIONS, "layout": (core.LAYOUT_VERSION,)}


def check_version(subject: str, kind: str, theirs: object, *ours: object) -> None:
    if theirs not in ours:
        shown = theirs if type(theirs) is type(ours[0]) else repr(theirs)
        known = " or ".join(map(str, ours))
        raise ValueError(
            f"{subject} {kind} {shown}, and this release reads {kind} {known}. "
            "A newer checkpoint needs a newer torch-fpx-backend"
        )


def check_config_versions(quantization_config: Mapping[str, object]) -> None:
    for kind, ours in CONFIG_VERSIONS.items():
        check_version("the checkpoint has fpx", kind, quantization_config.get(kind, ours[0]), *ours)


def check_folder_versions(folder: Path) -> None:
    """Of what save_pretrained writes, only the config has the version."""
    check_config_versions(folder_config(folder) or {})


def folder_config(folder: Path) -> Json | None:
    """The quantization_config in the folder's config.json, if it is ours."""
    if not (folder / "config.json").is_file():
        return None
    stored = field(read_object(folder / "config.json"), "quantization_config", dict, {})
    return stored if is_ours(stored) else None


def is_ours(quantization_config: object) -> bool:
    """It is a dict in a config that no quantizer has read."""
    if isinstance(quantization_config, Mapping):
        return quantization_config.get("quant_method") == "fpx"
    return getattr(quantization_config, "quant_method", None) == "fpx"
