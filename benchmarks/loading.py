"""Processor time of save and load_, at the usual count of layers and at ten times that."""

import argparse
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from tabulate import tabulate
from torch import nn

import torch_fpx_backend as fpx


def seconds(
    call: Callable[[nn.Module, Path], object], models: list[nn.Module], path: Path
) -> float:
    runs = (partial(call, model, path) for model in models)
    return min(timeit.timeit(run, timer=time.process_time, number=1) for run in runs)


def stack(count: int, device: str = "meta") -> nn.Module:
    """Tiny layers, so that the time is that of the bookkeeping."""
    return nn.Sequential(*(nn.Linear(128, 16, False, device) for _ in range(count)))


def measure(count: int, folder: Path) -> list[float]:
    ours, state, theirs = (folder / name for name in ("ours", "state", "theirs"))
    fpx.quantize_(model := stack(count, "cpu"))
    save_file(model.state_dict(), state)
    parts = {"weight": torch.ones(16, 128).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    save_file({f"{i}.{k}": v.clone() for i in range(count) for k, v in parts.items()}, theirs)
    return [seconds(fpx.save, [model] * 3, ours)] + [
        seconds(fpx.load_, [stack(count) for _ in range(3)], path) for path in (ours, state, theirs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=560, help="Llama 70B has 560 in its blocks")
    count = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as folder:
        rows = [[n, *measure(n, Path(folder))] for n in (count, 10 * count)]
    headers = ["layers", "save", "load_", "load_, state dict", "load_, FP8"]
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
