"""Cheap kernels and entries. Child processes import this too, so it leaves torch alone."""

import hashlib
import os
import struct
import subprocess
import sys
from pathlib import Path

from torch_fpx_backend._native import core

GPU = "Radeon Test"
NOTE = "00000000000000aa"


def record_of_0_1_0(kind):
    """Sound for that release, with no recipe, properties or body."""
    head = NOTE.encode() + hashlib.sha256().digest() + bytes(12)
    start = b"fpx" + kind + struct.pack("<3I", 2, len(head), 0)
    return start + hashlib.sha256(start + head).digest() + head


OLD_ENTRY, OLD_NOTE = record_of_0_1_0(b"k"), record_of_0_1_0(b"n")


def tiny(number=0, target="gfx1100", format="fp6_e3m2", rows=32, depth=256, dtype="float32"):
    """It has a real kernel's properties, and a text that is quick to compile."""
    problem = core.Problem(format, dtype, depth, [(rows, False)])
    source = core.emit_all(problem, core.Target(target))[0]
    kernel = f"__attribute__((global)) void k(int* p) {{ *p = {number}; }}"
    source.text = f'extern "C" {kernel}  // {source}'
    return source


def store(source, binary=b"binary", recipe=None):
    """Makes an entry without compiling, and returns its file."""
    built = core.keep(source, recipe or core.recipe(source.target), binary, 0.5)
    return core.cache_directory() / f"{built.key}.fpxk"


def read_entry(key):
    """None if there is no such file."""
    try:
        reading = core.parse_entry((core.cache_directory() / f"{key}.fpxk").read_bytes())
    except FileNotFoundError:
        return None
    assert reading.condition == core.Condition.sound
    return reading.entry


def note(key, text, source):
    core.write_note(key, text, source, GPU)
    return core.cache_directory() / f"{key}.fpxn"


def digest(built):
    return hashlib.sha256(built.entry.binary).hexdigest()


def child_command(code, *arguments):
    tests = str(Path(__file__).parents[1])
    prelude = f"import sys; sys.path.insert(0, {tests!r}); from support.cache_entries import *"
    return [sys.executable, "-c", f"{prelude}\n{code}", *map(str, arguments)]


def run_child(code, *arguments, wrapper=(), **variables):
    """Returns its output and its lines of errors. A variable that is None is unset."""
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    command = [*wrapper, *child_command(code, *arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr.splitlines()
