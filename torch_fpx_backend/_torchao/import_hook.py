"""Completes torchao's FPx support when torchao is imported, before or after this package.

This file does not import torch, as the command line starts without it.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Releases after 0.15 have no FPx, and are left alone.


def _complete_op(module: ModuleType) -> None:
    if hasattr(module, "quant_llm_linear"):
        from .fpx_kernel import supply_op_kernel

        supply_op_kernel(module)


def _complete_linear(module: ModuleType) -> None:
    if hasattr(module, "_linear_f16_bf16_act_floatx_weight_check"):
        from .fpx_kernel import supply_linear

        supply_linear(module)


_ACTIONS = {
    "torchao.ops": _complete_op,
    "torchao.dtypes.affine_quantized_tensor_ops": _complete_linear,
}


def watch_for_torchao() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name, action in _ACTIONS.items():
        if module := sys.modules.get(name):
            action(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _ACTIONS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader, _ACTIONS[name])  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
