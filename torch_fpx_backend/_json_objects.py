"""Reads JSON that comes from a file, and says what is wrong with it. It needs no torch."""

import json
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]


def read_object(path: Path) -> Json:
    try:
        return parse_object(path.read_bytes(), path.name)
    except OSError as error:
        raise ValueError(f"cannot read {path.name}: {error.strerror}") from None


def parse_object(text: str | bytes, what: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def field(source: object, key: str, kind: type[T], default: T) -> T:
    """A value of a JSON object, of a known type. Null counts as absent."""
    if not isinstance(source, dict):
        raise ValueError(f"expected a JSON object with {key!r}, not {source!r}")
    value = source.get(key)
    if value is None:
        return default
    if type(value) is not kind:
        raise ValueError(f"{key!r} must be of type {kind.__name__}, not {value!r}")
    return value
