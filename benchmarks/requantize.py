"""Times the kernel that rounds weights to the type of 8-bit activations, on cold weights."""

import argparse
from functools import partial
from typing import Any

import torch
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._cli import timing
from torch_fpx_backend._compile.kernel_choice import target_of
from torch_fpx_backend._native import core
from torch_fpx_backend._ops import requantize_op

# The N and K of Flux's layers, and of SDXL's.
SHAPES = [(3072, 3072), (12288, 3072), (3072, 15360), (1280, 1280), (10240, 1280)]


def measure(format: str, dtype: str, size_n: int, size_k: int) -> str:
    layer: Any = nn.Linear(size_k, size_n, False, "cuda", torch.bfloat16)
    fpx.quantize_(layer, format)
    copies: list[Any] = timing.rotation(layer)
    calls = [
        partial(requantize_op, [each.codes.data], [each.scales.data], format, size_k, dtype)
        for each in copies
    ]
    microseconds = timing.time_in_graph(calls)
    moved = layer.codes.nbytes + size_n * size_k
    return f"{microseconds:.1f} µs, {moved / microseconds / 1e6:.2f} TB/s"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "int4"])
    parser.add_argument("--activations", choices=["fp8", "int8"], default="fp8")
    arguments = parser.parse_args()
    dtype = core.activation_type(arguments.activations, target_of(torch.device("cuda")))
    print(f"{torch.cuda.get_device_name()}, to {dtype}\n")
    print("| format |", " | ".join(f"N={n}, K={k}" for n, k in SHAPES), "|")
    print("|---" * (1 + len(SHAPES)) + "|")
    for format in arguments.formats:
        cells = (measure(format, dtype, *shape) for shape in SHAPES)
        print(f"| `{format}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
