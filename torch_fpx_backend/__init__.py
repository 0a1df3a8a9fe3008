"""FP6 and other low-bit weights for PyTorch, on kernels generated at run time."""

import importlib
from typing import TYPE_CHECKING, Any

from ._base.logs import set_up_loggers as _set_up_loggers
from ._foreign.torchao.import_hook import watch_for_torchao as _watch_for_torchao
from ._integrations import watch_for_libraries as _watch_for_libraries
from ._integrations.torch_hooks import watch_for_torch as _watch_for_torch

if TYPE_CHECKING:
    from ._checkpoint.loading import load_
    from ._checkpoint.saving import save
    from ._compile.explain import explain
    from ._foreign.transformer_engine import dequantize_nvfp4
    from ._formats.casts import decode, encode
    from ._functional import dequantize, linear, pack
    from ._integrations.config import FpxConfig
    from ._linear import FpxLinear
    from ._load.load import load
    from ._quantize.convert import convert_
    from ._quantize.quantize import quantize_

__all__ = [
    "FpxConfig",
    "FpxLinear",
    "convert_",
    "decode",
    "dequantize",
    "dequantize_nvfp4",
    "encode",
    "explain",
    "linear",
    "load",
    "load_",
    "pack",
    "quantize_",
    "save",
]
__version__ = "0.2.0.dev0"

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "FpxConfig": "._integrations.config",
    "FpxLinear": "._linear",
    "convert_": "._quantize.convert",
    "decode": "._formats.casts",
    "dequantize": "._functional",
    "dequantize_nvfp4": "._foreign.transformer_engine",
    "encode": "._formats.casts",
    "explain": "._compile.explain",
    "linear": "._functional",
    "load": "._load.load",
    "load_": "._checkpoint.loading",
    "pack": "._functional",
    "quantize_": "._quantize.quantize",
    "save": "._checkpoint.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_set_up_loggers()
_watch_for_libraries()
_watch_for_torch()
_watch_for_torchao()
