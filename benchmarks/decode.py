"""Decodes at batch 1 with a Llama-3-8B-shaped model: quantized, beside compiled bfloat16.

The weights are random and nothing is downloaded. Each model compiles in a process of its own, at
the same time, and they are then timed in turns. A variant is a format, which runs in the loop of
examples/llm.py. With +generate it runs in transformers' own, and +shared sets FPX_HOPPER=0.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

import torch_fpx_backend as fpx

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from llm import Decoder

BASELINE = "bfloat16"
PROMPT_LENGTH = 16
PROFILED_TOKENS = 17
KERNELS_SHOWN = 24


def build(options: argparse.Namespace, device: torch.device) -> Any:
    sizes: dict[str, Any] = {
        "vocab_size": 128256 // options.shrink,
        "hidden_size": 4096 // options.shrink,
        "intermediate_size": 14336 // options.shrink,
        "num_hidden_layers": min(options.layers, options.distinct),
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**sizes), dtype=torch.bfloat16, attn_implementation=options.attention
        )
    return model.eval()


def repeat_layers(model: Any, count: int) -> None:
    """The new layers have parameters of their own, in the memory of the first ones."""
    layers = model.model.layers
    originals = [*layers]
    for index in range(len(layers), count):
        original = originals[index % len(originals)]
        layers.append(layer := copy.deepcopy(original))
        layer.self_attn.layer_idx, layer.self_attn.config = index, model.config
        for own, shared in zip(layer.parameters(), original.parameters(), strict=True):
            own.data = shared.data
    model.config.num_hidden_layers = count


def generate(model: Any, backend: str, prompt: torch.Tensor, count: int) -> float:
    """Tokens a second. As in our own loop, the prompt's time does not count."""
    settings = {
        "do_sample": False,
        "eos_token_id": None,
        "cache_implementation": "static",
        "max_cache_len": PROMPT_LENGTH + count,
        "compile_config": CompileConfig(backend=backend, fullgraph=True),
    }
    seconds = []
    for tokens in (1, count):
        start = time.perf_counter()
        out = model.generate(prompt, max_new_tokens=tokens, **settings).tolist()
        seconds.append(time.perf_counter() - start)
    return (len(out[0]) - PROMPT_LENGTH - 1) / (seconds[1] - seconds[0])


def serve(variant: str, options: argparse.Namespace, parent: Connection) -> None:
    """Compiles one model, and then does as it is asked."""
    start = time.perf_counter()
    format, *suffixes = variant.split("+")
    if "shared" in suffixes:
        os.environ["FPX_HOPPER"] = "0"
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build(options, device)
    if format != BASELINE:
        fpx.quantize_(model, format)
    repeat_layers(model, options.layers)
    torch.cuda.empty_cache()
    backend = "inductor" if format == BASELINE else "fpx"
    decode = Decoder(model, PROMPT_LENGTH + max(options.tokens, PROFILED_TOKENS), backend)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_LENGTH), device=device)
    speed: Callable[[], float] = partial(generate, model, backend, prompt, options.tokens)
    if "generate" not in suffixes:
        speed = lambda: decode(prompt, options.tokens)[1]  # noqa: E731
    speed()
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"{variant} is ready on {where} after {time.perf_counter() - start:.0f} s", flush=True)
    parent.send(decode.bytes_a_token())
    while request := parent.recv():
        parent.send(speed() if request == "time" else time_by_kernel(decode, prompt))


@torch.no_grad()
def time_by_kernel(decode: Decoder, prompt: torch.Tensor) -> str:
    token = prompt.new_tensor([decode(prompt, 2)[0][-1:]])
    steps = PROFILED_TOKENS - 2
    activities = torch.profiler.ProfilerActivity
    activity = activities.CUDA if prompt.is_cuda else activities.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(steps):
            token = decode.step(token).clone()
        token.item()
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in profile.key_averages():
        if spent := event.self_device_time_total if prompt.is_cuda else event.self_cpu_time_total:
            times[event.key] += spent
            calls[event.key] += event.count
    lines = [f"{'µs/token':>9} {'calls':>6} {'µs/call':>8}  kernel"]
    for name, spent in times.most_common(KERNELS_SHOWN):
        each = spent / calls[name]
        lines.append(f"{spent / steps:9.1f} {calls[name] / steps:6.1f} {each:8.1f}  {name[:100]}")
    lines.append(f"{times.total() / steps:9.1f} {calls.total() / steps:6.1f} {'':8}  in all")
    return "\n".join(lines)


def ask(worker: Connection, request: str) -> Any:
    worker.send(request)
    return worker.recv()


def baseline_of(variant: str) -> str:
    return f"{BASELINE}+generate" if "+generate" in variant else BASELINE


def compare(workers: dict[str, Connection], options: argparse.Namespace) -> None:
    sizes = {variant: worker.recv() for variant, worker in workers.items()}
    speeds: dict[str, list[float]] = {variant: [] for variant in workers}
    for _ in range(options.turns):
        for variant, worker in workers.items():
            speeds[variant].append(ask(worker, "time"))
    print(f"torch {torch.__version__}, {options.layers} layers, median of {options.turns} turns")
    for variant, turns in speeds.items():
        speed = statistics.median(turns)
        print(
            f"{variant:>24}: {speed:.1f} tokens/s ({min(turns):.1f} to {max(turns):.1f}), "
            f"{speed * sizes[variant] / 1e9:.0f} GB/s of {sizes[variant] / 1e9:.2f} GB, "
            f"{speed / statistics.median(speeds[baseline_of(variant)]):.2f}x",
            flush=True,
        )
    for variant, worker in workers.items() if options.kernels else ():
        if "+generate" not in variant:
            print(f"\n{variant}\n{ask(worker, 'kernels')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=["fp6_e2m3", "fp6_e2m3+generate"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument(
        "--distinct",
        type=int,
        default=32,
        help="the layers with weights of their own, to save memory",
    )
    parser.add_argument("--shrink", type=int, default=1, help="divides every width, for a trial")
    parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa")
    parser.add_argument("--tokens", type=int, default=112, help="in each turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--kernels", action="store_true", help="print the time by kernel name")
    options = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    workers, processes = {}, []
    for variant in dict.fromkeys([*map(baseline_of, options.variants), *options.variants]):
        workers[variant], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(variant, options, theirs)))
        processes[-1].start()
        theirs.close()
    try:
        compare(workers, options)
        for worker in workers.values():
            worker.send(None)
        for process in processes:
            process.join(10)
    except (EOFError, ConnectionError):
        sys.exit("A model's process has failed; its error is above.")
    finally:
        for process in processes:
            process.terminate()


if __name__ == "__main__":
    main()
