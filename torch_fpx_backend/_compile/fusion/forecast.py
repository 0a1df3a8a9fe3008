"""Foresees which launches will dequantize for the vendor's GEMM, as that changes what to fuse."""

import math
from dataclasses import dataclass

import torch

from ... import _torch_private
from ..._native import core
from ..._ops import dtype_name
from ..kernel_choice import target_of, torch_name
from .launch import Launch
from .nodes import value
from .requantize import kernel_format


@dataclass(frozen=True)
class Forecast:
    assumed_m: int | None = None  # in place of each launch's own
    is_symbolic: bool = False  # whether that M is only the one that a graph was traced at

    def has_under(self, tokens: int, launch: Launch) -> bool:
        """Whether M is always so small."""
        size_m = self.assumed_m or math.prod(value(launch.x).shape[:-1])
        return not self.is_symbolic and _torch_private.is_known(size_m < tokens)

    def vendor_gemm(self, launch: Launch, input: torch.dtype | None) -> core.VendorGemm | None:
        """None for a fused kernel. A symbolic M counts with the value that it was traced at."""
        x = _torch_private.without_symbols(value(launch.x))
        if (target := target_of(value(launch.x).device)) is None:
            return None
        problem = core.Problem(
            kernel_format(launch.format, input),
            dtype_name(x.dtype),
            launch.size_k,
            [(weight.size_n, False) for weight in launch.weights],
            launch.epilogue,
            torch_name(input) if input else "",
            has_low_rank=launch.has_low_rank,
        )
        return core.leading_gemm(problem, target, self.assumed_m or math.prod(x.shape[:-1]))
