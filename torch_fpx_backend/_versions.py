"""The versions of what we store. docs/checkpoints.md promises that version 1 always opens."""

from collections.abc import Mapping
from pathlib import Path

from ._json_objects import field, read_object
from ._native import core

VERSION = 1
CONFIG_VERSIONS = {"version": VERSION, "layout": core.LAYOUT_VERSION}


def check_version(subject: str, kind: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        shown = theirs if type(theirs) is type(ours) else repr(theirs)
        raise ValueError(
            f"{subject} {kind} {shown}, and this release reads {kind} {ours}. "
            "A newer checkpoint needs a newer torch-fpx-backend"
        )


def check_config_versions(quantization_config: Mapping[str, object]) -> None:
    for kind, ours in CONFIG_VERSIONS.items():
        check_version("the checkpoint has fpx", kind, quantization_config.get(kind, ours), ours)


def check_folder_versions(folder: Path) -> None:
    """Of what save_pretrained writes, only the config has the version."""
    config = folder / "config.json"
    if config.is_file():
        stored = field(read_object(config), "quantization_config", dict, {})
        if stored.get("quant_method") == "fpx":
            check_config_versions(stored)
