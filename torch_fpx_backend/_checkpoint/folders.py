"""Finds the checkpoints in a folder, among what copies and earlier saves have left there."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._base.messages import some
from .._base.versions import folder_config
from .contents import is_from_save, packed_weights
from .headers import read_headers, read_index

SHARD = re.compile(r"-\d+-of-\d+")
GGUF_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Such as model.fp16-00001-of-00002.safetensors. The variant's place has varied.
_SAVED_NAME = re.compile(
    r"(?P<stem>model|pytorch_model|diffusion_pytorch_model)(?:\.(?P<v1>.+?))??"
    rf"(?:(?P<shard>{SHARD.pattern})(?:\.(?P<v2>\w+))?)?\.(?P<format>safetensors|bin)"
    r"(?:(?:\.(?P<v3>\w+))?(?P<index>\.index)(?:\.(?P<v4>.+))?\.json)?"
)
_INDEX = re.compile(r"(.+)\.safetensors\.index(.*)\.json")


class SavedName(NamedTuple):
    """The name that save_pretrained gives a whole model, a shard or an index."""

    stem: str
    variant: str | None
    format: str
    is_shard: bool
    is_index: bool

    @classmethod
    def parse(cls, name: str) -> "SavedName | None":
        if not (found := _SAVED_NAME.fullmatch(name)):
            return None
        variant = next(filter(None, found.group("v1", "v2", "v3", "v4")), None)
        is_shard, is_index = map(bool, found.group("shard", "index"))
        return cls(found["stem"], variant, found["format"], is_shard, is_index)


def rivals_of(file: Path) -> dict[Path, SavedName]:
    """The weights in its folder that from_pretrained may open for the same model and variant."""
    own = SavedName.parse(file.name)
    if own is None or own.is_shard:
        return {}
    names = {path: SavedName.parse(path.name) for path in file.parent.glob(f"{own.stem}*")}
    return {path: name for path, name in names.items() if name and name.variant == own.variant}


def find_checkpoint(path: Path) -> Path:
    """The file or index that a path stands for."""
    if not path.is_dir():
        return path
    found = {each.name for each in find_checkpoints(path)}
    found = {n for n in found if (saved := SavedName.parse(n)) and not saved.variant} or found
    found = found or gguf_models(each.name for each in path.glob("[!.]*.gguf"))
    if not found:
        raise ValueError("the folder has no safetensors file and no GGUF file")
    if len(found) > 1:
        raise ValueError(f"the folder has {some(found)}; pass the path of one file or index")
    return path / found.pop()


def gguf_models(names: Iterable[str]) -> set[str]:
    """One file for each model. A projector for images is a model's part, in a file of its own."""
    models = (name for name in names if name.endswith(".gguf") and "mmproj" not in name)
    return {GGUF_SHARD.sub(r"-00001-of-\2.gguf", name) for name in models}


def is_gguf(file: Path) -> bool:
    """By its first bytes, or by its name if those are damaged."""
    start = b""
    if file.is_file():
        with suppress(OSError), file.open("rb") as opened:
            start = opened.read(9)
    is_other = start.startswith(b"version ") or start.endswith(b"{")  # Git LFS, safetensors
    return start.startswith(b"GGUF") or (file.suffix == ".gguf" and not is_other)


def find_checkpoints(folder: Path) -> list[Path]:
    """The indexes, and the files that are not shards."""
    # Hidden files include the ._NAME that macOS puts beside each file.
    paths = {path for path in folder.glob("[!.]*.*") if path.is_file()}
    indexes = {path for path in paths if _INDEX.fullmatch(path.name)}
    shards = {folder / shard for index in indexes for shard in read_index(index).values()}
    files = {path for path in paths if path.suffix == ".safetensors"} - shards
    found = files | indexes
    for index in indexes:
        single = folder / _INDEX.sub(r"\1\2.safetensors", index.name)
        if single in files and (last := last_saved(single, index)):
            found -= {single, index} - {last}
    strays = {path for path in files if SHARD.search(path.name)}
    return sorted(found - strays or found)


def last_saved(file: Path, index: Path) -> Path | None:
    """save_pretrained leaves an earlier save's file or index. None if nothing tells which."""
    shards = read_index(index)
    if not any((index.parent / shard).exists() for shard in {*shards.values()}):
        return file
    headers = read_headers(file)
    ours = [
        path for path, keys in ((file, headers.entries), (index, shards)) if packed_weights(keys)
    ]
    if not ours or is_from_save(headers):
        return None
    # The config is of the last save, and says whether that model was quantized.
    if len(ours) == 1 and (file.parent / "config.json").is_file():
        return file if (file in ours) == (folder_config(file.parent) is not None) else index
    # The libraries remove old shards, so a later file was copied in. It may be the older save.
    return index if file.stat().st_mtime <= index.stat().st_mtime else None
