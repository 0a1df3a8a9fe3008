"""Times one step of SDXL, Flux or Wan, with random weights.

Each variant compiles in its own process, and they then take turns on the GPU. A variant is `dense`,
which is Inductor's 16 bits, `torchao`, which is its fp8 weights and activations with a scale a row,
or a format with any of +fp8, +int8, +unfused, +autotune, +conv, which quantizes convolutions too,
and +shared, which sets FPX_HOPPER=0. Each, also `dense`, may have +lora, which puts PEFT's adapters
of rank 32 on every attention and feed-forward layer. +eager runs Flux as a web UI does: it is not
compiled, and such a LoRA is merged into `dense` and runs through `fpx.linear` otherwise.
"""

import argparse
import copy
import math
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch
from diffusion_models import MODELS, add_lora, build
from eager_model import prepare_eager
from torch import Tensor, nn

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.backend import backend as fpx_backend
from torch_fpx_backend._quantize.layer_choice import quantized_layers
from torch_fpx_backend._torch_private import compile_with_inductor, tree_leaves, tree_map_only

BASELINE, PEER = "dense", "torchao"
SUFFIXES: dict[str, dict[str, Any]] = {
    "fp8": {"activations": "fp8"},
    "int8": {"activations": "int8"},
    "conv": {},
    "eager": {},
    "lora": {},
    "shared": {},
    "unfused": {"fuse": False},
    "autotune": {"max_autotune": True},
}
PROFILED_STEPS = HOST_STEPS = 3
# Steps follow each other with no wait, as in a pipeline, and so reach the card's power limit.
SHORTEST_TIMING_MS = 200


def quantize_with_torchao(model: nn.Module) -> None:
    ao = import_module("torchao.quantization")

    def is_in_block(layer: nn.Module, name: str) -> bool:
        return isinstance(layer, nn.Linear) and "blocks." in name and "lora" not in name

    # It would turn on Inductor's tuning, which takes minutes, and which no other variant has.
    config = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), set_inductor_config=False
    )
    ao.quantize_(model, config, is_in_block)


def run_in_float32(dense: nn.Module, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    """Gives `dense` the dequantized weights of `model`, and runs it."""
    dense.float()
    for name, layer in quantized_layers(model).items():
        dense.get_parameter(f"{name}.weight").copy_(layer._values("weight", torch.float32))
    inputs = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, inputs)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        out: Tensor = tree_leaves(dense(**inputs))[0]
    return out


def stored_bytes(tensor: Any) -> int:
    """torchao's tensors give the size that they stand for."""
    names = getattr(tensor, "tensor_data_names", None)
    return int(sum(getattr(tensor, name).nbytes for name in names) if names else tensor.nbytes)


def milliseconds(step: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def host_milliseconds(step: Callable[[], object]) -> float:
    """How long a step takes to return on an idle GPU. Steps cannot follow each other faster."""
    times = []
    for _ in range(HOST_STEPS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e3)
    torch.cuda.synchronize()
    return statistics.median(times)


def profile(step: Callable[[], object]) -> list[tuple[str, float, float]]:
    """The name, launches a step and ms a step of each kernel, longest first.

    A kernel may launch early and wait, so its time starts when the one before it has ended.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_STEPS):
            milliseconds(step)
    launches: Counter[str] = Counter()
    nanoseconds: Counter[str] = Counter()
    previous_end = -math.inf
    for event in sorted(profiler.events(), key=lambda event: event.time_range.end):
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            name = re.sub(r"^(triton_.*)_\d+$", r"\1", event.name)
            launches[name] += 1
            start, end = max(event.time_range.start, previous_end), event.time_range.end
            nanoseconds[name] += round((end - start) * 1e3)
            previous_end = end
    return [
        (name, launches[name] / PROFILED_STEPS, total / PROFILED_STEPS / 1e6)
        for name, total in nanoseconds.most_common()
    ]


def prepare(subject: str, variant: str, depth: int) -> tuple[nn.Module, dict[str, Any], Tensor]:
    """The model, its inputs, and what it should return."""
    format, *suffixes = variant.split("+")
    model, inputs = build(subject, depth)
    if "eager" in suffixes:
        activations = next((each for each in suffixes if each in ("fp8", "int8")), None)
        packing = None if format == BASELINE else format
        twin = prepare_eager(model, packing, activations, "lora" in suffixes)
        return model, inputs, run_in_float32(twin, model, inputs)
    dense = copy.deepcopy(model)
    if format not in (BASELINE, PEER):
        fpx.quantize_(model, format, include=["linear", *(["conv"] if "conv" in suffixes else [])])
    for each in (model, dense) if "lora" in suffixes else ():
        add_lora(each)
    if format == PEER:
        quantize_with_torchao(model)
    return model, inputs, run_in_float32(dense, model, inputs)


@torch.no_grad()
def serve(subject: str, variant: str, depth: int, gpu_turn: Any, parent: Connection) -> None:
    format, *suffixes = variant.split("+")
    if "shared" in suffixes:
        os.environ["FPX_HOPPER"] = "0"
    options: dict[str, Any] = {"triton.cudagraphs": True}  # as mode="reduce-overhead" sets it
    for suffix in suffixes:
        options |= SUFFIXES[suffix]
    with gpu_turn:
        model, inputs, exact = prepare(subject, variant, depth)
        torch.cuda.empty_cache()

    def compile_and_wait(module: torch.fx.GraphModule, examples: list[Any]) -> Any:
        if format in (BASELINE, PEER):
            compiled = compile_with_inductor(module, examples, options)
        else:
            compiled = fpx_backend(module, examples, options={**options, "strict": True})
        print(f"{subject}, {variant}: compiled in {time.perf_counter() - start:.0f} s", flush=True)
        # The first run times kernels to choose among them, so it needs the GPU to itself.
        turns.enter_context(gpu_turn)
        return compiled

    is_eager = "eager" in suffixes
    call = model if is_eager else torch.compile(model, backend=compile_and_wait, fullgraph=True)
    step = partial(call, **inputs)
    start = time.perf_counter()
    with ExitStack() as turns:
        if is_eager:
            turns.enter_context(gpu_turn)
        repeats = math.ceil(SHORTEST_TIMING_MS / min(milliseconds(step) for _ in range(4)))
        error = float((tree_leaves(step())[0] - exact).norm() / exact.norm())
    print(f"{subject}, {variant}: warm after {time.perf_counter() - start:.0f} s", flush=True)
    parent.send((sum(map(stored_bytes, model.parameters())), error))
    while parent.recv() == "time":
        parent.send([(milliseconds(step, repeats), host_milliseconds(step))])
    parent.send(profile(step))


class Worker:
    """A variant that fails is left out, so that the others' compiles are not lost."""

    def __init__(self, context: Any, subject: str, variant: str, depth: int, gpu_turn: Any) -> None:
        self.subject, self.variant, self.has_failed = subject, variant, False
        self.weight_bytes, self.error = 0, 0.0
        self.times: list[tuple[float, float]] = []  # of a step, and of the host's part
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(
            target=serve, args=(subject, variant, depth, gpu_turn, other_end)
        )
        self._process.start()
        other_end.close()

    def wait_until_warm(self, deadline: float) -> None:
        if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
            self._process.kill()
        self.weight_bytes, self.error = self.ask(None, (0, 0.0))

    def median(self, column: int) -> float:
        return statistics.median(each[column] for each in self.times)

    def ask(self, request: str | None, otherwise: Any) -> Any:
        try:
            if request:
                self._pipe.send(request)
            return self._pipe.recv()
        except (EOFError, OSError):
            self.has_failed = True
            return otherwise


def report(workers: list[Worker], kernels_shown: int) -> None:
    medians = {worker: worker.median(0) for worker in workers if worker.times}
    print(f"\n## {workers[0].subject}; speed-ups are over {workers[0].variant}\n")
    print("| variant | ms | speed-up | host, ms | kernels, ms | kernels | weights, MB | error |")
    print("|---" * 8 + "|")
    profiles = {}
    for worker, median in medians.items():
        speed_up = medians.get(workers[0], float("nan")) / median
        profiles[worker] = worker.ask("profile", [])
        count, busy = (sum(row[column] for row in profiles[worker]) for column in (1, 2))
        print(
            f"| {worker.variant} | {median:.3f} | {speed_up:.3f} | {worker.median(1):.3f} "
            f"| {busy:.3f} | {count:.0f} | {worker.weight_bytes / 1e6:.0f} | {worker.error:.1e} |",
            flush=True,
        )
    for worker, rows in profiles.items():
        print(f"\n{worker.variant}: ms a step, launches, µs a launch, kernel")
        for name, count, total in rows[:kernels_shown]:
            print(f"{total:8.3f} {count:5.0f} {total / count * 1e3:7.1f}  {name[:80]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=[BASELINE, "fp6_e2m3", "fp6_e2m3+fp8"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["sdxl"])
    parser.add_argument("--depth", type=int, default=2, help="the blocks of all but `sdxl`")
    parser.add_argument("--at-once", type=int, default=1, help="the variants that warm up together")
    parser.add_argument("--patience", type=int, default=3600, help="the seconds for all to warm up")
    parser.add_argument("--kernels", type=int, default=16, help="the lines of each profile")
    parser.add_argument("--rounds", type=int, default=5, help="the timings of each variant")
    arguments = parser.parse_args()
    suffixes = {suffix for variant in arguments.variants for suffix in variant.split("+")[1:]}
    if unknown := suffixes - {*SUFFIXES}:
        parser.error(f"unknown suffix +{min(unknown)}")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU")

    subjects = arguments.models
    cases = [(subject, variant) for subject in subjects for variant in arguments.variants]
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(cores // len(cases), 1)))
    context = multiprocessing.get_context("spawn")
    gpu_turn = context.Semaphore(arguments.at_once)
    workers = [Worker(context, *case, arguments.depth, gpu_turn) for case in cases]
    deadline = time.monotonic() + arguments.patience
    for worker in workers:
        worker.wait_until_warm(deadline)
    for worker in workers * arguments.rounds:
        worker.times += worker.ask("time", [])
    for worker in workers:  # Profiling takes long, and may be interrupted.
        times = " ".join(f"{wall:.3f} (host {host:.1f})" for wall, host in worker.times)
        facts = f"{worker.weight_bytes / 1e6:.0f} MB, error {worker.error:.1e}"
        print(f"{worker.subject}, {worker.variant}: {times} ms, {facts}", flush=True)

    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, random weights.")
    print("The error is relative, against the variant's own dequantized weights in float32.")
    print("torchao's is against the original weights.")
    for subject in subjects:
        report([worker for worker in workers if worker.subject == subject], arguments.kernels)
    if failed := [worker.variant for worker in workers if worker.has_failed]:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
