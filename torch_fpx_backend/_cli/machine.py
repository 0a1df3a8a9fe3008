"""What `fpx doctor` and `fpx check` find out about the machine."""

import os

from .._native import core

_PREFIXES = ("FPX_", "HIPRTC_", "HSA_OVERRIDE", "AMD_COMGR_")
_NAMES = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCM_PATH")


def settings_in_force() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith(_PREFIXES) or name in _NAMES)
    return {name: os.environ[name] for name in sorted(names)}


def find_runtime(vendor: core.Vendor) -> core.Runtime | str:
    """The runtime, or why there is none. One that is there but cannot be used is an error."""
    try:
        return core.Runtime(vendor)
    except core.LibraryNotFound as error:
        return str(error)
