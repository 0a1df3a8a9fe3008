"""The quantization_config of transformers and diffusers. It needs neither."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from enum import Enum
from typing import Any, ClassVar

from .._base.messages import check_flag
from .._base.versions import CONFIG_VERSIONS, KINDS_VERSION, LINEARS_VERSION, check_config_versions
from .._native import DEFAULT_FORMAT, core
from .._quantize.include import DEFAULT_KINDS, formats_by_kind


class _Method(str, Enum):
    """diffusers reads a method's `value`."""

    fpx = "fpx"


@dataclass
class FpxConfig:
    """Makes `from_pretrained` quantize each layer as its weight is read.

    Args:
        format, group_size, search, include: as for `quantize_`.
        modules_to_not_convert: the layers to leave, by any run of whole parts of their names, such
            as "lm_head", "layers.0" or "attn*.to_k".
    """

    format: str = DEFAULT_FORMAT
    group_size: int | None = None
    search: bool = False
    modules_to_not_convert: Iterable[str] | None = None
    include: Iterable[str] | None = None

    quant_method: ClassVar[_Method] = _Method.fpx

    def __post_init__(self) -> None:
        self._formats()
        if self.include is not None:
            self.include = sorted({*self.include})
        check_flag("search", self.search)
        given = self.modules_to_not_convert
        if given is not None:
            names = [*given] if isinstance(given, list | tuple | set) else None
            if names is None or not all(isinstance(name, str) for name in names):
                raise ValueError(f"modules_to_not_convert must be a list of names, not {given!r}")
            self.modules_to_not_convert = names

    def _formats(self) -> dict[str, core.Format]:
        include = DEFAULT_KINDS if self.include is None else self.include
        return formats_by_kind(include, self.format, self.group_size)

    def to_dict(self) -> dict[str, Any]:
        """Version 1 has no `include`, and a release that reads only that would refuse the key."""
        arguments = {k: v for k, v in asdict(self).items() if k != "include" or v is not None}
        version = LINEARS_VERSION if self.include is None else KINDS_VERSION
        marks = {"version": version, "layout": core.LAYOUT_VERSION}
        return {"quant_method": self.quant_method.value, **marks, **arguments}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "FpxConfig":
        check_config_versions(stored)
        marks = ("quant_method", *CONFIG_VERSIONS)
        arguments = {key: value for key, value in stored.items() if key not in marks}
        if unknown := arguments.keys() - {field.name for field in fields(cls)}:
            raise ValueError(f"an fpx quantization_config has no {', '.join(sorted(unknown))}")
        return cls(**arguments)
