"""This package's loggers: their messages stay text, and TORCH_LOGS can name them.

`import torch` reads that variable, and fails on a name that is neither its own nor a module's. To
look for such a module it imports this package, so the user need not have done so.
"""

import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from .messages import printable

_PACKAGE = "torch_fpx_backend"
LOGGERS = tuple(f"{_PACKAGE}.{name}" for name in ("backend", "checkpoint", "kernels", "weight"))
_LEVELS = {"+": logging.DEBUG, "": logging.INFO, "-": logging.ERROR}
_COLOUR = re.compile(r"\x1b\[\d+m")


class _LoggerFinder:
    """Each logger can be found as a module, though not imported."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, None) if name in LOGGERS else None


def set_up_loggers() -> None:
    sys.meta_path.append(_LoggerFinder)
    for logger in LOGGERS:
        logging.getLogger(logger).addFilter(keep_as_text)


def keep_as_text(record: logging.LogRecord) -> bool:
    """A filter that lets every record pass, with its control characters escaped."""
    with suppress(TypeError, ValueError):  # logging itself reports a bad format
        message = record.getMessage()
        if (text := printable(_COLOUR.sub("", message), multiline=True)) != message:
            record.msg, record.args = text, ()
    return True


def show_progress(message: str) -> None:
    """For the core. The line goes above any bar that the program draws meanwhile."""
    from tqdm import tqdm  # most programs never get here

    logger = logging.getLogger(f"{_PACKAGE}.kernels")
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif logger.isEnabledFor(logging.WARNING) and sys.stderr is not None:
        with suppress(OSError, ValueError):  # a closed stream must not fail the model's call
            tqdm.write(f"fpx: {message}", sys.stderr)


def apply_torch_logs() -> None:
    """For the commands that never import torch."""
    for setting in os.environ.get("TORCH_LOGS", "").replace(" ", "").split(","):
        for logger in (_PACKAGE, *LOGGERS):
            if setting.endswith(logger) and (level := _LEVELS.get(setting.removesuffix(logger))):
                logging.getLogger(logger).setLevel(level)
