"""Checks and times any kernel of one linear as `fpx bench` does, past the choice of a plan."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_fpx_backend import quantize_
from torch_fpx_backend._cli import timing
from torch_fpx_backend._cli.common import Shape
from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core


class KernelTimer:
    """Its methods give µs a call."""

    def __init__(self, format: str, dtype_name: str, shape: Shape) -> None:
        tokens, rows, depth = shape
        dtype = getattr(torch, dtype_name)
        self.dense = nn.Linear(depth, rows, False, "cuda", dtype).requires_grad_(False)
        nn.init.normal_(self.dense.weight, std=depth**-0.5)
        layer: Any = copy.deepcopy(self.dense)
        quantize_(layer, format)
        self.layers: list[Any] = timing.rotation(layer)
        self.x = torch.randn(tokens, depth, device="cuda", dtype=dtype)
        self.expected = self.x.float() @ layer.dequantize(torch.float32).T

    def time_dense(self) -> float:
        return timing.time_in_graph([partial(each, self.x) for each in timing.rotation(self.dense)])

    def time_vendor_gemm(self) -> float:
        def call(layer: Any) -> Tensor:
            return nn.functional.linear(self.x, layer.dequantize(self.x.dtype))

        timing.check(call(self.layers[0]), self.expected, "the vendor's GEMM")
        return timing.time_in_graph([partial(call, each) for each in self.layers])

    def time_kernel(self, source: core.KernelSource) -> float:
        gpu = gpu_of(self.x.device)
        kernel = gpu.load_unchecked(source)
        out = torch.full_like(self.expected, torch.nan, dtype=self.x.dtype)
        tokens, depth = self.x.shape
        scratch = self.x.new_empty(source.schedule(tokens).scratch_bytes, dtype=torch.uint8)

        def launch(layer: Any) -> None:
            segment = (layer.codes.data_ptr(), layer.scales.data_ptr(), 0, 0, 0, out.data_ptr())
            no_low_rank = (0, 0, 0, 0)
            stream = torch.cuda.current_stream().cuda_stream
            gpu.launch(
                kernel,
                self.x.data_ptr(),
                depth,
                tokens,
                [segment + no_low_rank],
                stream,
                scratch=scratch.data_ptr(),
            )

        taken = timing.time_in_graph([partial(launch, each) for each in self.layers])
        timing.check(out, self.expected, source)
        return taken
