"""Takes along the tensors that a model's class has no place for, such as an MTP head.

They get the last shard of the checkpoint, where other programs look for them.
"""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .._base.json_objects import read_object
from .._checkpoint.contents import unplaced_metadata
from .._checkpoint.folders import find_checkpoint
from .._checkpoint.headers import read_headers
from .._formats.elements import FLOATS
from .._quantize.layer_choice import quantized_weights


def find_unplaced(
    model: Any, stored: Iterable[tuple[str, Tensor]], unexpected: Collection[str]
) -> dict[str, Tensor]:
    """`unexpected` is what loading reported. It lacks those that the class is known to ignore."""
    places = model.state_dict().keys() | quantized_weights(model).keys()
    if not hasattr(model, "base_model_prefix"):  # diffusers reports the stored names
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        return {
            key: tensor
            for key, tensor in stored
            if key not in places
            if key in unexpected or any(re.search(pattern, key) for pattern in ignored)
        }
    locate = model.hf_quantizer.locator(model)
    return {key: tensor for key, tensor in stored if locate(key)[0] not in places}


def add_shard(
    folder: Path, variant: str | None, tensors: dict[str, Tensor], dtype: torch.dtype | None
) -> None:
    """`folder` holds one checkpoint, which save_pretrained has just written."""
    entry = find_checkpoint(folder)
    headers, stem = read_headers(entry), entry.name.partition(".")[0]
    infix, count = f".{variant}" if variant else "", len(headers.stamps) + 1
    *names, last = (f"{stem}{infix}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count))
    renamed = dict(zip(headers.stamps, names, strict=True))
    index = read_object(entry) if entry.suffix == ".json" else {"metadata": {}}
    for file, name in renamed.items():
        file.rename(folder / name)

    def to_store(tensor: Tensor) -> Tensor:
        # A copy, as the tensors of a pickle may share memory.
        cast = dtype if dtype and tensor.dtype in FLOATS else tensor.dtype
        return tensor.to(cast, copy=True, memory_format=torch.contiguous_format)

    tensors = {key: to_store(tensor) for key, tensor in tensors.items()}
    save_file(tensors, folder / last, {"format": "pt"} | unplaced_metadata(tensors))
    (folder / last).chmod((folder / names[0]).stat().st_mode)
    sizes = [each.size for each in headers.entries.values()] + [t.nbytes for t in tensors.values()]
    index["metadata"]["total_size"] = sum(sizes)
    index["weight_map"] = {key: renamed[each.file] for key, each in headers.entries.items()}
    index["weight_map"] |= dict.fromkeys(tensors, last)
    (folder / f"{stem}.safetensors.index{infix}.json").write_text(
        json.dumps(index, indent=2) + "\n"
    )
