"""Each part of the source uses only the parts before it, so that no two form a cycle."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = "torch_fpx_backend"
PYTHON_ORDER = [
    "_core",
    "_native",
    "_torch_private",
    "_base",
    "_layout",
    "_ops",
    "_experts_op",
    "_formats",
    "_weight",
    "_layer",
    "_linear",
    "_kinds",
    "_foreign",
    "_quantize",
    "_checkpoint",
    "_compile",
    "_functional",
    "_integrations",
    "_load",
    "_comfyui",
    "_cli",
    "__init__",
    "__main__",
]
CPP_ORDER = [
    "codegen/device/common",
    "codegen/device/arch",
    "codegen/device/arch/amd",
    "codegen/device/arch/nvidia",
    "codegen/device/weights",
    "codegen/device/gemm",
    "codegen/device/kernels",
    "codegen/device/kernels/hopper",
    "codegen/device/kernels/tiled",
    "codegen",
    "csrc/base",
    "csrc/cache",
    "csrc/cpu",
    "csrc/runtime",
    "csrc/isa",
    "csrc/check",
    "csrc/dispatch",
    "csrc/ops",
    "csrc/bindings",
]


def imports(file):
    """The top-level parts of the package that a file imports, inside its functions too."""
    package = ".".join(file.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
        elif isinstance(node, ast.Import):
            module = None
        else:
            continue
        for alias in node.names:
            top, *parts = (f"{module}.{alias.name}" if module else alias.name).split(".")
            if top == PACKAGE and parts and parts[0] != "__version__":
                yield parts[0] if parts[0] in PYTHON_ORDER else "__init__"


def python_uses():
    for file in (ROOT / PACKAGE).rglob("*.py"):
        part = file.relative_to(ROOT / PACKAGE).parts[0].removesuffix(".py")
        yield from ((file, part, used) for used in (part, *imports(file)))


def cpp_uses():
    for file in (*ROOT.glob("codegen/**/*.*"), *ROOT.glob("csrc/**/*.*")):
        part = str(file.relative_to(ROOT).parent)
        included = re.findall(r'^#include "(.*)/', file.read_text(), re.MULTILINE)
        yield from ((file, part, used) for used in (part, *included))


@pytest.mark.parametrize(("uses", "order"), [(python_uses, PYTHON_ORDER), (cpp_uses, CPP_ORDER)])
def test_no_part_uses_a_later_one(uses, order):
    found = [*uses()]
    assert {used for _, _, used in found} == {*order}
    late = [(file, used) for file, part, used in found if order.index(used) > order.index(part)]
    assert late == []


def test_the_host_includes_only_the_common_device_headers():
    used = {used for _, part, used in cpp_uses() if "device" in used and "device" not in part}
    assert used == {"codegen/device/common"}
