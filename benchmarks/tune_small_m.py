"""Times many configs of the fused kernel beside the default one, to improve `choose_config`.

python benchmarks/tune_small_m.py --tokens 1 16 --layers 4096,4096 --out times.json
"""

import argparse
import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch_fpx_backend._cli.bench import DECODE_LAYERS
from torch_fpx_backend._native import core


class Variant(NamedTuple):
    format: str
    dtype: str
    rows: int
    depth: int
    config: tuple[int, ...]

    def problem(self) -> core.Problem:
        return core.Problem(self.format, self.dtype, self.depth, [(self.rows, False)])


def build(target: str, variant: Variant) -> bool:
    try:
        config = core.Config(*variant.config)
        core.build(core.emit_small_m(variant.problem(), config, core.Target(target)))
    except ValueError:  # it does not fit the GPU
        return False
    return True


def measure(variants: list[Variant], tokens: int) -> dict[str, Any]:
    import torch

    from torch_fpx_backend import _timing, quantize_
    from torch_fpx_backend._compile.kernel_choice import gpu_of

    format, dtype_name, rows, depth, _ = variants[0]
    dtype = getattr(torch, dtype_name)
    layer: Any = torch.nn.Linear(depth, rows, False, "cuda", dtype).requires_grad_(False)
    x = torch.randn(tokens, depth, device="cuda", dtype=dtype)
    torch_us = _timing.time_in_graph([partial(each, x) for each in _timing.rotation(layer)])
    quantize_(layer, format)
    _timing.check(layer, x)
    layers = _timing.rotation(layer)
    default_us = _timing.time_in_graph([partial(each, x) for each in layers])

    expected = layer(x)
    out = torch.empty_like(expected)
    gpu, problem = gpu_of(x.device), variants[0].problem()

    def launch(config: core.Config, each: Any) -> None:
        segment = (each.codes.data_ptr(), each.scales.data_ptr(), 0, out.data_ptr())
        stream = torch.cuda.current_stream().cuda_stream
        gpu.launch_fused(problem, x.data_ptr(), depth, tokens, [segment], stream, config)

    times = []
    for variant in variants:
        out.fill_(torch.nan)
        config = core.Config(*variant.config)
        taken = _timing.time_in_graph([partial(launch, config, each) for each in layers])
        torch.testing.assert_close(out, expected, atol=1e-3, rtol=2 * torch.finfo(dtype).eps)
        times.append((round(taken, 2), variant.config))
    times.sort()
    best = "  ".join(f"{taken} {config[1:]}" for taken, config in times[:3])
    print(f"{tokens} {rows} {depth}: torch {torch_us:.1f}, default {default_us:.1f}, best {best}")
    shape = {"m": tokens, "n": rows, "k": depth}
    return {**shape, "torch_us": torch_us, "default_us": default_us, "times": times}


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="fp6_e3m2")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--layers", type=integers, nargs="+", default=DECODE_LAYERS, metavar="N,K")
    parser.add_argument("--row-tiles", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--waves", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--out", type=Path, help="a JSON file for every time")
    options = parser.parse_args()

    import torch

    from torch_fpx_backend._compile.kernel_choice import gpu_of

    target = gpu_of(torch.device("cuda")).target
    results = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as workers:
        for tokens, (rows, depth) in itertools.product(options.tokens, options.layers):
            layer = Variant(options.format, options.dtype, rows, depth, ())
            block_tokens = core.choose_config(layer.problem(), target, tokens).tokens
            configs = itertools.product(options.row_tiles, options.waves, options.stages, (0, 1))
            variants = [layer._replace(config=(block_tokens, *config)) for config in configs]
            fits = workers.map(partial(build, target.name), variants)
            results.append(measure([*itertools.compress(variants, fits)], tokens))
    if options.out:
        options.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
