"""Checks and packs the codes and scales that another tool made."""

import torch
from torch import Tensor

from ._casts import check_codes, check_tensor
from ._native import core


def pack_raw_codes(
    codes: Tensor, scales: Tensor, format: core.Format, global_scale: Tensor | float | None
) -> tuple[Tensor, Tensor]:
    """Returns the packed codes and one float32 scale a row."""
    check_codes(codes, format.name)
    check_tensor("scales", scales)
    if codes.dim() != 2:
        raise ValueError(f"codes must have shape [N, K], not {[*codes.shape]}")
    if scales.device != codes.device:
        raise ValueError(f"the codes are on {codes.device}, but the scales are on {scales.device}")
    rows, depth = codes.shape

    block_scales = None
    if format.block_size is None:
        if global_scale is not None:
            raise ValueError(f"{format.name} has no global scale")
        if scales.shape not in ((rows,), (rows, 1)) or not scales.is_floating_point():
            raise ValueError(f"scales must be {rows} floats, not {describe(scales)}")
        row_scales = scales.flatten().to(torch.float32, copy=True)
    else:
        block_scales = _block_scale_bytes(scales, (rows, -(-depth // format.block_size)))
        scalar = torch.as_tensor(1.0 if global_scale is None else global_scale)
        if scalar.numel() != 1:
            raise ValueError(f"global_scale must be one number, not {describe(scalar)}")
        row_scales = scalar.to(codes.device, torch.float32).flatten().repeat(rows)
    if not row_scales.isfinite().all():
        raise ValueError("the scales hold NaN or Inf")
    return torch.ops.fpx.pack(codes, block_scales, format.name), row_scales.contiguous()


def check_bias(bias: Tensor, codes: Tensor) -> None:
    check_tensor("bias", bias)
    if bias.shape != codes.shape[:1] or bias.device != codes.device:
        raise ValueError(
            f"the bias must have shape [{len(codes)}] and be on {codes.device}, "
            f"not {[*bias.shape]} on {bias.device}"
        )


def _block_scale_bytes(scales: Tensor, shape: tuple[int, int]) -> Tensor:
    if scales.shape != shape or scales.dtype not in (torch.float8_e4m3fn, torch.uint8):
        raise ValueError(
            f"scales must be float8_e4m3fn or uint8 of shape {[*shape]}, not {describe(scales)}"
        )
    as_bytes = scales.view(torch.uint8)
    if (as_bytes & 0x7F == 0x7F).any():
        raise ValueError("the block scales hold NaN")
    return as_bytes


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {[*tensor.shape]}"
