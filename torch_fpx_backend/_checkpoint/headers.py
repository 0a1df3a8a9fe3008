"""Reads the headers of a safetensors file, or of the shards that an index names.

docs/save-and-load.md states the limits. safetensors checks the rest when it opens a file.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, BinaryIO, NamedTuple

from .._base.json_objects import LARGEST_JSON, Json, check_limit, field, parse_object, read_object
from .._base.messages import blaming

# Mapping a tensor takes about 2 kB. Experts with several scales each make the largest counts.
MOST_LAYERS = 200_000
MOST_TENSORS = 400_000
LONGEST_NAME = 16_384
MOST_DIMENSIONS = 64
MOST_ELEMENTS = 2**48

DAMAGED = "the file is truncated, damaged or not safetensors"
_OTHER_FILES = {
    b"GGUF": "GGUF, not safetensors",
    b"version ": "a Git LFS pointer, not the weights. Fetch them with `git lfs pull`",
}


class Entry(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: list[int]
    file: Path
    start: int  # in bytes, from the start of the file
    size: int


@dataclass
class Headers:
    folder: Path
    entries: dict[str, Entry]
    metadata: list[dict[str, str]]  # of each file
    stamps: dict[Path, object]  # of each file, to tell whether it has been replaced since

    def objects(self, key: str) -> list[Json]:
        """The JSON under a key of the metadata, from every shard that has it."""
        texts = dict.fromkeys(each[key] for each in self.metadata if key in each)
        return [parse_object(text, f"{key} in the header") for text in texts]

    def read(self, name: str) -> bytes:
        entry = self.entries[name]
        with _open(entry.file) as file:
            file.seek(entry.start)
            return file.read(entry.size)


def read_headers(path: Path) -> Headers:
    """`path` is a file or an index."""
    shards = read_index(path) if path.suffix == ".json" else {}
    files = {name: path.parent / name for name in sorted({*shards.values()})} or {"": path}
    headers, texts, total = Headers(path.parent, {}, [], {}), {}, 0
    for shard, location in files.items():
        with blaming(shard) if shard else nullcontext(), _open(location) as file:
            headers.stamps[location] = stamp(status := os.fstat(file.fileno()))
            size = _header_size(file.read(8), status.st_size)
            check_limit("bytes of header", total := total + size, LARGEST_JSON)
            texts[shard] = file.read(size), status.st_size
    # Counted in the text, because parsing that many would take seconds.
    for what, mark, limit in (
        ("tensors", b'"data_offsets"', MOST_TENSORS),
        ("quantized layers", b'\\"in_features\\"', MOST_LAYERS),
        ("quantized layers", b'.codes"', MOST_LAYERS),
    ):
        check_limit(what, sum(text.count(mark) for text, _ in texts.values()), limit)
    for shard, (text, file_size) in texts.items():
        with blaming(shard) if shard else nullcontext():
            entries, metadata = _parse_header(text, files[shard], file_size)
        headers.metadata.append(metadata)
        for name, entry in entries.items():
            # A tensor that the index leaves out may still change the result.
            if shards.get(name, shard) == shard:
                if name in headers.entries:
                    raise ValueError(f"{name} is in two shards, and not in the index")
                headers.entries[name] = entry
    for name, shard in shards.items():
        if name not in headers.entries:
            raise ValueError(f"{path.name} puts {name} in {shard}, where it is not")
    return headers


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    shards: dict[str, str] = field(read_object(path, MOST_TENSORS), "weight_map", dict, {})
    if not shards:
        raise ValueError(f"{path.name} has no weight_map")
    for shard in {field(shards, name, str, "") for name in shards}:
        check_limit("characters in a shard's name", len(shard), LONGEST_NAME)
        # By name only: in a hub's cache every shard is a link that leaves the folder.
        if not shard or PurePath(shard).is_absolute() or ".." in PurePath(shard).parts:
            raise ValueError(f"{path.name} names {shard!r}, which is outside its folder")
    return shards


def stamp(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None


def _header_size(start: bytes, file_size: int) -> int:
    size = int.from_bytes(start, "little")
    if 0 < size <= file_size - 8:
        return size
    for magic, kind in _OTHER_FILES.items():
        if start.startswith(magic):
            raise ValueError(f"the file is {kind}")
    raise ValueError(DAMAGED)


def _parse_header(text: bytes, file: Path, size: int) -> tuple[dict[str, Entry], dict[str, str]]:
    with blaming(DAMAGED):
        header = parse_object(text, "its header")
        metadata = field(header, "__metadata__", dict, {})
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata must hold only strings")
    header.pop("__metadata__", None)
    first = 8 + len(text)
    return {name: _entry(name, each, file, first, size) for name, each in header.items()}, metadata


def _entry(name: str, stored: Any, file: Path, first: int, file_size: int) -> Entry:
    check_limit("characters in a tensor's name", len(name), LONGEST_NAME)
    match stored:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            check_limit(f"dimensions in {name}", len(shape), MOST_DIMENSIONS)
            is_shape = all(type(size) is int and size >= 0 for size in shape)
            if is_shape and 0 <= start <= end <= file_size - first:
                # An empty tensor's other sizes count too, as its strides are their products.
                if math.prod(filter(None, shape)) > MOST_ELEMENTS:
                    raise ValueError(f"the shape of {name} is past the limit of 2^48 elements")
                return Entry(dtype, shape, file, first + start, end - start)
    raise ValueError(f"{DAMAGED}: {name} has no valid dtype, shape or place in it")
