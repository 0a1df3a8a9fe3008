"""Unscaled casts between floats and a format's codes."""

import math

import torch
from torch import Tensor

from .._native import find_format
from .._ops import dtype_name
from .._torch_private import assert_on_device


def _describe_format(format: str) -> tuple[str, int, bool]:
    found = find_format(format)
    return found.name, found.bits, found.has_nan


# Dynamo cannot trace the core, so it calls this once and keeps the result.
torch.compiler.assume_constant_result(_describe_format)

_NO_CODE = 255  # in any format of under 8 bits


def encode(x: Tensor, format: str) -> Tensor:
    """Round each value to the format's nearest, and return its code in a uint8.

    Ties go to the even code, and overflow saturates. Integers are in two's complement. Only the
    8-bit floats have a code for NaN. Elsewhere it raises ValueError. Compiled or captured code
    cannot do that, so there it gives 255, which is no code, or for int8 fails an assertion.
    """
    name, bits, has_nan = _describe_format(format)
    check_tensor("x", x)
    dtype_name(x.dtype)
    x = x.detach()
    is_recorded, message = _is_recorded(x), f"the tensor holds NaN, which has no code in {name}"
    # The maximum is NaN if any value is, and needs no temporary.
    if not (has_nan or is_recorded) and _has_values(x) and math.isnan(x.amax()):
        raise ValueError(message)
    codes: Tensor = torch.ops.fpx.encode(x, name)
    if has_nan or not is_recorded:
        return codes
    if bits < 8:
        return codes.masked_fill(x.isnan(), _NO_CODE)
    assert_on_device(~x.isnan().any(), message)
    return codes


def decode(codes: Tensor, format: str) -> Tensor:
    """Return the float32 value of each uint8 code.

    A code with too many bits raises ValueError, or gives NaN in compiled or captured code.
    """
    name, bits, _ = _describe_format(format)
    _check_bytes(codes)
    if not (is_recorded := _is_recorded(codes)):
        check_codes(codes, name)
    values: Tensor = torch.ops.fpx.decode(codes, name)
    return values.masked_fill(codes >= 1 << bits, math.nan) if is_recorded and bits < 8 else values


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, not {value.layout}")


def check_device(subject: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{subject} on {device}; there are kernels for cpu and cuda")


def check_codes(codes: Tensor, format: str) -> None:
    _check_bytes(codes)
    bits = find_format(format).bits
    if bits < 8 and _has_values(codes) and (largest := int(codes.amax())) >> bits:
        raise ValueError(f"{largest} is no code of {format}, which has {bits} bits")


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {[*tensor.shape]}"


def _check_bytes(codes: Tensor) -> None:
    check_tensor("codes", codes)
    if codes.dtype != torch.uint8:
        raise ValueError(f"codes must be uint8, not {codes.dtype}")


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0


def _is_recorded(tensor: Tensor) -> bool:
    """Whether ops on it go into a graph, which later runs on other values."""
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
