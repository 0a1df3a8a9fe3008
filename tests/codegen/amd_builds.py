"""Compiles kernels for AMD GPUs under hipRTC 6.3 or 7, each only once in a process."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import pytest

from torch_fpx_backend._native import core

# gfx906 takes the portable kernel. hipRTC 6.3 is too old for gfx1201 and gfx950.
HIPRTC_TARGETS = ["gfx1030", "gfx1100", "gfx1151", "gfx90a", "gfx942", "gfx906"]
HIPRTC_7_ONLY = ["hiprtc7-gfx1201", "hiprtc7-gfx950"]
TOOLCHAINS = [
    *(f"hiprtc-{target}" for target in HIPRTC_TARGETS),
    *(f"hiprtc7-{target}" for target in HIPRTC_TARGETS),
    *HIPRTC_7_ONLY,
]
DIRECT_LOAD = r"global_load_lds|global_load_dword .* lds"  # the second is gfx90a's
# One compiler for each source. The others get a few kernels, and the rest with -m slow.
MAIN_TOOLCHAINS = [*(f"hiprtc-{t}" for t in HIPRTC_TARGETS if t != "gfx1151"), *HIPRTC_7_ONLY]
CLANG_FLAGS = "-x hip --cuda-device-only -nogpulib -nogpuinc --no-gpu-bundle-output -std=c++20 -O3"


def layer(format, dtype):
    """Long enough for every kernel to have a loop, and wide enough for the widest tiles."""
    return core.Problem(format, dtype, 8192, [(28672, True)])


class Clang:
    """For probes that need a compiler's own flags or its assembly."""

    def __init__(self):
        self.path = shutil.which(os.environ.get("FPX_CLANG", "clang-22"))
        if not self.path:
            missing("needs clang 22 and lld: set FPX_CLANG")

    def compile_text(self, text, target, *flags):
        command = [self.path, *CLANG_FLAGS.split(), f"--offload-arch={target.name}", *flags]
        result = subprocess.run(
            [*command, "-", "-o", "-"], input=text.encode(), capture_output=True
        )
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result.stdout


def missing(reason):
    (pytest.fail if os.environ.get("FPX_REQUIRE_HIPRTC") else pytest.skip)(reason)


@dataclass
class Kernel:
    target: core.Target
    source: core.KernelSource
    resources: SimpleNamespace
    listing: str

    @cached_property
    def loop(self):
        return core.find_main_loop(self.target, self.listing)


class Toolchain:
    """One compiler for one target."""

    def __init__(self, compiler, target):
        self.compiler = compiler
        self.target = core.Target(target)
        self.kernels = {}

    def build(self, source):
        if source.text not in self.kernels:
            self.kernels[source.text] = Kernel(self.target, source, *self.compiler.build(source))
        return self.kernels[source.text]

    def small_m(self, problem, tokens):
        config = core.choose_small_m_config(problem, self.target, tokens)
        return self.build(core.emit_small_m(problem, config, self.target))

    def tiled(self, problem, tokens):
        config = core.choose_tiled_config(problem, self.target, tokens)
        return self.build(core.emit_tiled(problem, config, self.target))
