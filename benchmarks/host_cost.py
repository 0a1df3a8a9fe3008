"""Times what an eager call costs the host, on a layer so small that the GPU is never behind."""

import copy
import statistics
import time

import torch
from torch import Tensor, nn

import torch_fpx_backend as fpx

CALLS = 500
ROUNDS = 41


def microseconds_a_call(layer: nn.Module, x: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) / CALLS * 1e6


@torch.no_grad()
def main() -> None:
    print(f"µs a call on {torch.cuda.get_device_name()}")
    for bias in (False, True):
        dense = nn.Linear(256, 256, bias, "cuda", torch.float16)
        quantized = copy.deepcopy(dense)
        fpx.quantize_(quantized, "fp6_e3m2")
        for shape in ((1, 256), (1, 16, 256)):
            x = torch.randn(shape, device="cuda", dtype=torch.float16)
            # They take turns, so that a busy machine slows them alike.
            rounds = [
                [microseconds_a_call(f, x) for f in (dense, quantized)] for _ in range(ROUNDS)
            ]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"input {shape}, bias {bias}: nn.Linear {theirs:.1f}, FpxLinear {ours:.1f}, "
                f"ratio {ours / theirs:.2f}"
            )


if __name__ == "__main__":
    main()
