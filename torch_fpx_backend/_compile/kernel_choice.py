"""Says which kernel an fpx linear runs on. The op makes the choice itself, from the same core."""

from dataclasses import dataclass

import torch

from .._native import core
from .._ops import dtype_name


def gpu_of(device: torch.device) -> core.Gpu:
    vendor = core.Vendor.amd if torch.version.hip else core.Vendor.nvidia
    index = torch.cuda.current_device() if device.index is None else device.index
    return core.Gpu.get(vendor, index)


@dataclass(frozen=True)
class LinearCall:
    format: str
    rows: int
    depth: int
    has_bias: bool
    dtype: torch.dtype
    device: torch.device

    def _problem(self) -> core.Problem:
        # The sizes of an empty weight would be refused, and it never reaches a kernel.
        segments = [(max(self.rows, 1), self.has_bias)]
        return core.Problem(self.format, dtype_name(self.dtype), max(self.depth, 1), segments)

    def fallback(self) -> str | None:
        """Why it must dequantize even for few tokens, if it must."""
        if self.device.type != "cuda":
            return None
        return core.fused_obstacle(self._problem(), gpu_of(self.device).target) or None

    def kernel(self, tokens: int) -> str:
        if self.device.type != "cuda":
            return f"CPU kernel ({core.cpu_instruction_set()})"
        target = gpu_of(self.device).target
        if self.fallback() or tokens > core.MAX_FUSED_TOKENS:
            return f"dequantize + vendor GEMM ({target.name})"
        config = core.choose_config(self._problem(), target, tokens)
        return f"fused small-M kernel ({target.name}, {config})"
