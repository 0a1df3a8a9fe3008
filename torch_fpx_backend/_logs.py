"""Lets TORCH_LOGS name this package's loggers.

`import torch` reads that variable, and fails on a name that is neither its own nor a module's. To
look for such a module it imports this package, so the user need not have done so.
"""

import logging
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "torch_fpx_backend"
LOGGERS = tuple(f"{_PACKAGE}.{name}" for name in ("backend", "checkpoint", "kernels", "weight"))
_LEVELS = {"+": logging.DEBUG, "": logging.INFO, "-": logging.ERROR}


class _LoggerFinder:
    """Each logger can be found as a module, though not imported."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, None) if name in LOGGERS else None


def offer_loggers_to_torch() -> None:
    sys.meta_path.append(_LoggerFinder)


def apply_torch_logs() -> None:
    """For the commands that never import torch."""
    for setting in os.environ.get("TORCH_LOGS", "").replace(" ", "").split(","):
        for logger in (_PACKAGE, *LOGGERS):
            if setting.endswith(logger) and (level := _LEVELS.get(setting.removesuffix(logger))):
                logging.getLogger(logger).setLevel(level)
