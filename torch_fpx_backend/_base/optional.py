"""Calls into the libraries that only some features need."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def need(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        name = library.partition(".")[0]
        raise RuntimeError(f"this needs {name} (pip install {name}): {error}") from None


@contextmanager
def in_one_line(failure: str, kind: type[Exception] = RuntimeError) -> Iterator[None]:
    """On a bad file the libraries raise errors of any kind, and of many lines."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        kind = ValueError if isinstance(error, ValueError) else kind
        raise kind(f"{failure}: {cause}") from None
