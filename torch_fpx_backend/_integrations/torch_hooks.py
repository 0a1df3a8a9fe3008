"""Tells torch's loader, exporter and compile caches about us, as each of them is imported.

This file does not import torch, as the command line starts without it. Nor does it wait for torch
itself: under TORCH_LOGS this package is imported in the middle of `import torch`.
"""

import importlib
import os
from types import ModuleType

from .._base.identity import code_digest
from .._base.import_hook import when_imported
from .._base.pickles import restore_weight


def _define_ops(archive: ModuleType) -> None:
    """torch.export.load looks up a program's ops by their names."""
    importlib.import_module(".._ops", __package__)


def _identity() -> str:
    """FPX_HOPPER changes which layers take 8-bit activations."""
    return code_digest() + os.environ.get("FPX_HOPPER", "")


def _extend_keys(codecache: ModuleType) -> None:
    """Under any backend a cached graph holds our shapes and gradients, but only our ops' names."""
    from .._torch_private import add_to_compile_keys

    add_to_compile_keys(codecache, _identity)


def _extend_precompile_keys(package: ModuleType) -> None:
    from .._torch_private import add_to_precompile_keys

    add_to_precompile_keys(package, _identity)


def _allow_weights(serialization: ModuleType) -> None:
    serialization.add_safe_globals([restore_weight])


def watch_for_torch() -> None:
    when_imported("torch.serialization", _allow_weights)
    when_imported("torch.export.pt2_archive", _define_ops)
    when_imported("torch._inductor.codecache", _extend_keys)
    when_imported("torch._dynamo.package", _extend_precompile_keys)
