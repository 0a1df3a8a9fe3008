"""Times many configs of a fused kernel beside the default one, to improve codegen/estimate.cpp.

python benchmarks/tune.py small_m --shapes 16,4096,4096 --n-tiles 1 2 4 --out times.json
python benchmarks/tune.py tiled        # the default config alone, on SDXL's shapes
"""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from torch_fpx_backend._cli.bench import DECODE_LAYERS, SDXL_SHAPES
from torch_fpx_backend._cli.common import Shape, parse_shape
from torch_fpx_backend._native import core


class Variant(NamedTuple):
    kernel: str
    target: str
    format: str
    dtype: str
    shape: Shape
    config: tuple[Any, ...] = ()  # empty for the default

    def source(self) -> core.KernelSource:
        tokens, rows, depth = self.shape
        problem = core.Problem(self.format, self.dtype, depth, [(rows, False)])
        target = core.Target(self.target)
        if self.kernel == "warpgroup":
            configs = [core.WarpgroupConfig(*self.config)] if self.config else []
            if not (configs := configs or core.warpgroup_configs(problem, target, tokens)):
                raise ValueError(f"{self.format} has no default config for {tokens} tokens")
            return core.emit_warpgroup(problem, configs[0], target)
        if self.kernel == "tiled":
            tiled = core.choose_tiled_config(problem, target, tokens)
            return core.emit_tiled(
                problem, core.TiledConfig(*self.config) if self.config else tiled, target
            )
        config = core.choose_small_m_config(problem, target, tokens)
        if self.config:
            n_tiles, waves, stages, early, split_k = self.config
            config = core.SmallMConfig(config.block_m, n_tiles, waves, stages, bool(early), split_k)
        return core.emit_small_m(problem, config, target)


def build(variant: Variant) -> bool:
    try:
        core.build(variant.source())
    except ValueError:  # it does not fit the GPU
        return False
    return True


def measure(variants: list[Variant]) -> dict[str, Any]:
    from kernel_timer import KernelTimer

    default = variants[0]
    timer = KernelTimer(default.format, default.dtype, default.shape)
    sources = [variant.source() for variant in variants]
    times = [
        (round(timer.time_kernel(each), 2), dict(each.properties)["config"]) for each in sources
    ]
    torch_us = timer.time_dense()
    shape = ",".join(map(str, default.shape))
    print(f"{shape}: torch {torch_us:.1f}, default {times[0]}, best {min(times)}")
    return {"shape": default.shape, "torch_us": torch_us, "times": times}


def configs(options: argparse.Namespace) -> list[tuple[int, ...]]:
    axes: tuple[Sequence[int], ...]
    if options.kernel == "tiled":
        axes = (
            options.block_m,
            options.n_tiles,
            options.waves,
            options.stage_steps,
            options.copy_stages,
            (False, True),
            options.split_k,
        )
    elif options.kernel == "warpgroup":
        axes = (options.block_m, options.n_tiles, options.waves, options.split_k)
    else:
        axes = (options.n_tiles, options.waves, options.stages, (0, 1), options.split_k)
    return [(), *itertools.product(*axes)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", choices=["small_m", "tiled", "warpgroup"])
    parser.add_argument("--format", default="fp6_e2m3")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--shapes", type=parse_shape, nargs="+", metavar="M,N,K")
    parser.add_argument("--n-tiles", type=int, nargs="+", default=[], help="default: no search")
    parser.add_argument("--waves", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2], help="of small_m")
    parser.add_argument("--block-m", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--split-k", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--stage-steps", type=int, nargs="+", default=[4], help="of tiled")
    parser.add_argument("--copy-stages", type=int, nargs="+", default=[0, 2, 4], help="of tiled")
    parser.add_argument("--out", type=Path, help="a JSON file for every time")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    import torch

    from torch_fpx_backend._compile.kernel_choice import gpu_of

    target = gpu_of(torch.device("cuda")).target.name
    decode_shapes = [Shape(tokens, *layer) for tokens in (1, 16) for layer in DECODE_LAYERS]
    shapes = options.shapes or (decode_shapes if options.kernel == "small_m" else SDXL_SHAPES)
    results = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as workers:
        for shape in shapes:
            variants = [
                Variant(options.kernel, target, options.format, options.dtype, shape, config)
                for config in configs(options)
            ]
            results.append(measure([*itertools.compress(variants, workers.map(build, variants))]))
    default = geometric_mean(each["torch_us"] / each["times"][0][0] for each in results)
    best = geometric_mean(each["torch_us"] / min(each["times"])[0] for each in results)
    print(f"geometric mean of the speed-up: default {default:.2f}x, best {best:.2f}x")
    if options.out:
        options.out.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
