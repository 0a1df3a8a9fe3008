"""Arguments and output that the commands share."""

import argparse
import os
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

DTYPES = ("float16", "bfloat16", "float32")
_LARGEST_SIZE = 2**62
_SETTINGS = ("FPX_", "HIPRTC_", "HSA_OVERRIDE", "AMD_COMGR_", "ROCM_PATH")


class Shape(NamedTuple):
    tokens: int
    rows: int
    depth: int


def parse_shape(text: str) -> Shape:
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 3 or not all(0 < size < _LARGEST_SIZE for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not M,N,K: three positive integers")
    return Shape(*sizes)


def settings_in_force() -> dict[str, str]:
    """The environment variables that change which GPU, compiler or kernel is used."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_SETTINGS) or name.endswith("_VISIBLE_DEVICES")
    }


def printable(text: str) -> str:
    """Keeps what a file holds from controlling the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))
