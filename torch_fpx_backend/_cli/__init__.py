"""The `fpx` command. Only `fpx bench` imports torch."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, cache, compile

_FAILED = 1
_BAD_USAGE = 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fpx", description="Low-bit weights for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fpx {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (compile, cache, bench):
        command.add_parser(commands)
    options = parser.parse_args(arguments)

    logging.basicConfig(format="fpx: %(message)s")
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough. Python would flush, and complain, once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, RuntimeError, OSError) as error:
        print(f"fpx: {error}", file=sys.stderr)
        return _BAD_USAGE if isinstance(error, ValueError) else _FAILED
    return 0
