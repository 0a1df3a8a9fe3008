"""Which devices take 8-bit activations. It is stated here so that a wrong refusal fails a test."""

import pytest

from torch_fpx_backend._compile.kernel_choice import gpu_of

_BOTH = {"RDNA4", "CDNA3", "CDNA4", "Hopper", "Hopper, shared kernels"}
FAMILIES = {"fp8": _BOTH, "int8": _BOTH | {"RDNA2", "RDNA3", "CDNA2"}}


def skip_without_8_bits(kind, device):
    if device.type == "cuda" and gpu_of(device).target.family not in FAMILIES[kind]:
        pytest.skip(f"needs a GPU that multiplies {kind}")
