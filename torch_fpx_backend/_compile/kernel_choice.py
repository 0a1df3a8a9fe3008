"""Says which kernel an fpx linear runs on. The op makes the choice itself, from the same core."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._experts_op import count_experts
from .._native import core
from .._ops import dtype_name
from .._torch_private import without_symbols

_PATH_NAMES = {
    "small_m": "fused small-M kernel",
    "tiled": "fused tiled kernel",
    "warpgroup": "fused warpgroup kernel",
    "vendor_gemm": "dequantize + vendor GEMM",
    "scalar": "scalar kernel",
    "expert_by_expert": "one linear for each expert, routed by the host",
}
_assumed_targets: list[core.Target] = []


def gpu_of(device: torch.device) -> core.Gpu:
    vendor = core.Vendor.amd if torch.version.hip else core.Vendor.nvidia
    index = torch.cuda.current_device() if device.index is None else device.index
    return core.Gpu.get(vendor, index)


def target_of(device: torch.device) -> core.Target | None:
    """What the passes decide for. None is the CPU."""
    if _assumed_targets:
        return _assumed_targets[-1]
    return gpu_of(device).target if device.type == "cuda" else None


@contextmanager
def assuming(target: core.Target) -> Iterator[None]:
    """Has the passes take every device for such a GPU."""
    _assumed_targets.append(target)
    try:
        yield
    finally:
        _assumed_targets.pop()


def linear_problem(
    dtype: torch.dtype,
    codes: Tensor,
    scales: Tensor | None,
    format: str,
    in_features: int,
    bias: Tensor | None,
    block_scales: Tensor | None = None,
    zeros: Tensor | None = None,
) -> core.Problem:
    """What fpx.linear makes of these arguments, which may be fake. ValueError if they disagree."""
    shapes = (t if t is None else _shape(t) for t in (codes, scales, block_scales, zeros))
    return core.linear_problem(format, in_features, dtype_name(dtype), bias is not None, *shapes)


def _shape(tensor: Tensor) -> tuple[str, int, list[int], list[int], bool]:
    meta = without_symbols(tensor)
    is_aligned = meta.storage_offset() * meta.itemsize % 16 == 0
    return torch_name(meta.dtype), meta.itemsize, [*meta.shape], [*meta.stride()], is_aligned


def torch_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def fused_problem(x: Tensor, *arguments: Any) -> core.Problem:
    """The same for fpx.fused_linear."""
    _, scales, _, bias_mask, lows, _, _, norm, _, _, format, size_k, *others = arguments
    left, right, epilogue, concatenate, rounding, gate, residual, x_scales, dtype, _ = others
    segments = [(int(n.shape[0]), bool(bias_mask >> i & 1)) for i, n in enumerate(scales)]
    input = "" if x_scales is None else torch_name(x.dtype)
    fused = (gate is not None, residual is not None, concatenate, rounding, bool(lows), left, right)
    return core.Problem(format, dtype, size_k, segments, epilogue, input, *fused, norm)


def experts_m(x: Tensor, index: Tensor, *arguments: Any) -> int | None:
    """What stands for M in a call of fpx.experts_linear, unless that is symbolic."""
    _, scales, _, _, out_features, *_ = arguments
    sizes = (*index.shape, count_experts(scales, out_features))
    if not all(isinstance(size, int) for size in sizes):
        return None
    return core.experts_m(*sizes) if all(sizes) else 0


@dataclass(frozen=True)
class LinearCall:
    problem: core.Problem
    device: torch.device
    is_empty: bool = False  # a weight with no elements never reaches a kernel
    autotune: bool = False

    @staticmethod
    def plain(x: Tensor, codes: Tensor, *others: Any) -> "LinearCall":
        """From the arguments of fpx.linear."""
        is_empty = without_symbols(codes).numel() == 0
        return LinearCall(linear_problem(x.dtype, codes, *others), x.device, is_empty)

    @staticmethod
    def fused(arguments: tuple[Any, ...], device: torch.device) -> "LinearCall":
        """From the arguments of fpx.fused_linear."""
        return LinearCall(fused_problem(*arguments), device, autotune=arguments[-1])

    @staticmethod
    def experts(arguments: tuple[Any, ...], device: torch.device) -> "LinearCall":
        """From the arguments of fpx.experts_linear."""
        x, _, _, _, format, size_k, size_n, bias, epilogue, weights = arguments
        weight = (format, dtype_name(x.dtype), int(size_k), int(size_n), bias is not None)
        return LinearCall(core.experts_problem(*weight, epilogue, weights is not None), device)

    def known_plan(self, size_m: int) -> core.Plan | None:
        allows_timing = not torch.are_deterministic_algorithms_enabled()
        return gpu_of(self.device).known_plan(self.problem, size_m, allows_timing, self.autotune)

    def fallback(self) -> str | None:
        """Why it must dequantize even for few tokens, if it must."""
        if target_of(self.device) is None:
            return None
        return core.fused_obstacle(self.problem) or None

    def kernel_that_ran(self, size_m: int) -> tuple[str, str | None]:
        """Its name, and why it is not the usual one, if it is not."""
        if self.device.type != "cuda":
            return f"CPU kernel ({core.cpu_instruction_set()})", None
        gpu = gpu_of(self.device)
        if size_m == 0 or self.is_empty or (plan := self.known_plan(size_m)) is None:
            return "no kernel, as there is nothing to multiply", None
        if plan.has_lost_dequantizer:
            name = f"torch's ops + vendor GEMM ({gpu.target.name})"
            return name, "the dequantize kernel failed its check on this GPU"
        details = ", ".join(filter(None, [gpu.target.name, plan.config]))
        return f"{_PATH_NAMES[plan.path]} ({details})", self.fallback() or plan.reason or None
