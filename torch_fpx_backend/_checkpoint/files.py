"""Opens a safetensors or GGUF file, or a folder of shards. Tensors are mapped, not read."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._base.json_objects import Json
from .contents import Contents, read_contents
from .folders import find_checkpoint, is_gguf
from .headers import DAMAGED, Headers, read_headers, stamp
from .readers.gguf import GgufFile, open_gguf


@dataclass
class Checkpoint:
    headers: Headers
    tensors: dict[str, Tensor]  # views of the files: a model must get copies
    contents: Contents | None  # None for a file of another tool
    config: Json | None = None  # the caller's, in addition to the folder's config.json


@contextmanager
def reading() -> Iterator[None]:
    """Puts aside the caller's default device and inference mode."""
    # A device context sends every torch call through Python, so it is entered only where needed.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False), torch.no_grad(), on_cpu:
        yield


@reading()
def open_checkpoint(path: Path) -> Checkpoint | GgufFile:
    try:
        if is_gguf(path := find_checkpoint(path)):
            return open_gguf(path)
        headers = read_headers(path)
        names = defaultdict(list)
        for name, entry in headers.entries.items():
            names[entry.file].append(name)
        contents = read_contents(headers)
        tensors: dict[str, Tensor] = {}
        for file, before in headers.stamps.items():
            tensors |= _map_tensors(file, names[file])
            if stamp(file.stat()) != before:
                raise ValueError(f"{file.name} changed while it was being opened")
    except OSError as error:
        raise ValueError(str(error)) from None
    return Checkpoint(headers, tensors, contents)


def _map_tensors(path: Path, names: list[str]) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names}
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path.name}: {DAMAGED} ({error})") from None
