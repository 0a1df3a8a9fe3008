"""Opens a GGUF file and its other shards. Tensors are mapped, not read."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._base.json_objects import check_limit
from ..._base.messages import blaming
from ..._base.optional import need
from ..._foreign.gguf_blocks import gguf_weight
from ..._formats.casts import describe
from ..folders import GGUF_SHARD
from ..headers import MOST_TENSORS

_DAMAGED = "the GGUF file is truncated or damaged"
_LONGEST_LIST = 4096  # of those that are kept. A longer one is the tokenizer's
_MOST_KEYS = 100_000


@dataclass
class GgufFile:
    metadata: dict[str, Any]  # a long list is replaced by its length
    fields: dict[str, Any]  # the gguf package's records of the same
    tensors: dict[str, Tensor]  # lazy, or views of the file
    data: memoryview  # the first shard

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def tokens(self) -> Iterator[bytes]:
        if (record := self.fields.get(key := "tokenizer.ggml.tokens")) is None:
            return
        start, types = record.offset + 8 + len(key), need("gguf").GGUFValueType
        if self.data[start : start + 8] != struct.pack("<II", types.ARRAY, types.STRING):
            return
        end = start + 16
        for _ in range(*struct.unpack_from("<Q", self.data, start + 8)):
            start = end + 8
            end = start + struct.unpack_from("<Q", self.data, end)[0]
            yield bytes(self.data[start:end])


def open_gguf(path: Path) -> GgufFile:
    """`path` may be any of the shards."""
    readers = [_open_one(shard, is_alone=shard == path) for shard in _shards(path)]
    fields = {k: v for k, v in readers[0].fields.items() if not k.startswith("GGUF.")}
    with blaming(_DAMAGED):
        metadata = {key: each.contents() for key, each in fields.items()}
    stored: dict[str, Any] = {}
    for each in (each for reader in readers for each in reader.tensors):
        if stored.setdefault(each.name, each) is not each:
            raise ValueError(f"{each.name} is in two shards")
    count, total = metadata.get("split.count"), metadata.get("split.tensors.count", len(stored))
    if count not in (None, 0, len(readers)):
        raise ValueError(f"it is one of {count} shards, which must keep their numbered names")
    if total != len(stored):
        raise ValueError(f"its shards have {len(stored)} tensors, and should have {total}")
    tensors = {}
    while stored:
        name = next(iter(stored))
        if name.endswith(".scale") and _is_nvfp4(stored.get(name[:-5] + "weight")):
            name = name[:-5] + "weight"
        with blaming(name):
            tensors[name] = _take_tensor(name, stored, metadata)
    return GgufFile(metadata, fields, tensors, memoryview(readers[0].data))


def _shards(path: Path) -> list[Path]:
    if not (found := GGUF_SHARD.search(path.name)):
        return [path]
    stem, count = path.name[: found.start()], found[2]
    shards = [path.with_name(f"{stem}-{i + 1:05}-of-{count}.gguf") for i in range(int(count))]
    return shards or [path]


def _is_nvfp4(stored: Any) -> bool:
    return stored is not None and stored.tensor_type.name == "NVFP4"


def _take_tensor(name: str, stored: dict[str, Any], metadata: dict[str, Any]) -> Tensor:
    each = stored.pop(name)
    shape = metadata.get(f"comfy.gguf.orig_shape.{name}", each.shape.tolist()[::-1])
    sizes = shape if isinstance(shape, list) else [0]
    if (
        not all(type(n) is int and n > 0 for n in sizes)
        or torch.Size(sizes).numel() != each.n_elements
    ):
        raise ValueError(f"it has {each.n_elements} values, which do not make the shape {shape}")
    data = torch.from_numpy(each.data)
    if each.tensor_type.name == "BF16":
        data = data.view(torch.bfloat16)
    if data.dtype != torch.uint8:
        return data.view(shape)
    scale, scale_name = None, name.removesuffix("weight") + "scale"
    if _is_nvfp4(each) and scale_name in stored:
        scale, count = _take_tensor(scale_name, stored, metadata), torch.Size(shape[:-2]).numel()
        if type(scale) is not Tensor or scale.numel() not in (1, count):
            raise ValueError(f"{scale_name} must be one number a matrix, not {describe(scale)}")
    return gguf_weight(name, each.tensor_type, data, tuple(shape), scale)


def _open_one(path: Path, is_alone: bool) -> Any:
    gguf = need("gguf")

    class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
        """The package's own reads past the end of a file, and takes seconds for a vocabulary."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            values = super()._get(offset, dtype, count, override_order)
            if len(values) != count:
                raise ValueError("it ends too soon")
            return values

        def _build_fields(self, offset: int, count: int) -> Any:
            if self.byte_order != "I":
                raise ValueError("it is big-endian")
            check_limit("metadata keys", int(count), _MOST_KEYS)
            return super()._build_fields(offset, count)

        def _build_tensor_info(self, offset: int, count: int) -> Any:
            check_limit("tensors", int(count), MOST_TENSORS)
            return super()._build_tensor_info(offset, count)

        def _get_field_parts(self, offset: int, type: int) -> Any:
            if type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, type)
            item, count = struct.unpack_from("<IQ", self.data, offset)
            if count <= _LONGEST_LIST:
                return super()._get_field_parts(offset, type)
            end, data = offset + 12, memoryview(self.data)
            if item == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                end += count * self.gguf_scalar_to_np[item]().itemsize
            _, *length = super()._get_field_parts(offset + 4, gguf.GGUFValueType.UINT64)
            return end - offset, *length

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            tensors = []
            for field in fields:
                with blaming(field.name):
                    if (type := int(field.parts[4][0])) not in {*gguf.GGMLQuantizationType}:
                        raise ValueError(f"gguf does not know its type {type}, so try a newer one")
                    super()._build_tensors(start, [field])
                tensors += self.tensors
            self.tensors: list[Any] = tensors

    try:
        with blaming(_DAMAGED if is_alone else f"{path.name}: {_DAMAGED}"):
            try:
                # Privately mapped, as torch has no read-only tensors.
                return Reader(path, "c")
            except (ArithmeticError, LookupError, RecursionError, struct.error) as error:
                raise ValueError(re.sub(r"\s+", " ", str(error))) from None
    except OSError as error:
        raise ValueError(f"cannot read {path.name}: {error.strerror}") from None
