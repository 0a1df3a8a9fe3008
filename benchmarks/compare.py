"""Times our linears beside torch's 16-bit one and other libraries', and draws the speed-ups.

    pip install '.[benchmark]'
    python benchmarks/compare.py --json run.json
    python benchmarks/compare.py --draw run.json --formats fp6_e3m2 int4    # needs no GPU

A peer that is missing or fails is recorded with the reason. On ROCm, install matplotlib, and the
peers with --no-deps: their Triton would replace torch's.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

from comparison import summary
from comparison.results import DENSE, OURS, SUITES, Layer, Point, Run

FORMATS = ["fp6_e3m2", "int4", "nvfp4", "mxfp4", "fp8_e4m3"]
TOKENS = [1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192]
WORKER_BYTES = 8e9


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_layers(text: str) -> list[Layer]:
    if text in SUITES:
        return SUITES[text]
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(SUITES)} or N,K")
    rows, depth = map(positive, text.split(","))
    return [(rows, depth)]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--formats", nargs="+", help=f"default: {' '.join(FORMATS)}")
    add("--peers", nargs="*", help="default: all that have one of the formats")
    add("--tokens", nargs="+", type=positive, metavar="M", help="default: ten from 1 to 8192")
    add("--layers", nargs="+", type=parse_layers, help="decode, sdxl or N,K; default: both suites")
    add("--dtype", choices=["float16", "bfloat16"], default="float16")
    add("--seconds", type=positive, default=math.inf, help="stop timing after so long")
    add("--workers", type=positive, help="default: as many as the cores and the GPU's memory allow")
    add("--json", type=Path, default=Path("comparison.json"), help="default: comparison.json")
    add("--svg", type=Path, help="default: beside the JSON")
    add("--draw", type=Path, metavar="JSON", help="only print and draw an earlier run")
    options = parser.parse_args(arguments)
    if options.layers:
        options.layers = list(dict.fromkeys(each for group in options.layers for each in group))
    return options


def measure(options: argparse.Namespace) -> Run:
    deadline = time.monotonic() + options.seconds
    import torch
    from comparison import contenders, pool
    from comparison.measure import measure_machine
    from comparison.worker import ENVIRONMENT, Setting
    from tqdm import tqdm

    peers = contenders.PEER_NAMES if options.peers is None else options.peers
    if unknown := set(peers) - set(contenders.PEER_NAMES):
        raise ValueError(f"unknown peer {min(unknown)!r}; use {', '.join(contenders.PEER_NAMES)}")
    chosen = contenders.choose(options.formats or FORMATS, peers)
    if not torch.cuda.is_available():
        raise ValueError("torch finds no GPU; only --draw works without one")
    layers = options.layers or [layer for suite in SUITES.values() for layer in suite]
    points = [Point(m, *layer) for layer in layers for m in sorted(set(options.tokens or TOKENS))]

    os.environ.update(ENVIRONMENT)
    setting = Setting(getattr(torch, options.dtype))
    run = Run(measure_machine(setting.dtype), options.dtype)
    run.save(options.json)
    torch.cuda.empty_cache()
    fitting = max(1, int(torch.cuda.mem_get_info()[0] / WORKER_BYTES))
    limits = pool.Limits(options.workers or min(len(os.sched_getaffinity(0)), fitting), deadline)
    with tqdm(total=len(chosen) * len(points), unit="shape", disable=None) as bar:

        def on_progress() -> None:
            run.save(options.json)
            bar.update(sum(len(series.results) for series in run.series) - bar.n)

        pool.compare(run, chosen, points, setting, limits, on_progress)
    return run


def select(run: Run, options: argparse.Namespace) -> Run:
    """The part of an earlier run that the options name."""

    def named(value: object, names: list[object] | None) -> bool:
        return names is None or value in names

    run.series = [
        series
        for series in run.series
        if series.name == DENSE or named(series.format, options.formats)
        if series.name in (DENSE, OURS) or named(series.name, options.peers)
    ]
    for series in run.series:
        series.results = [
            result
            for result in series.results
            if named(result.point.m, options.tokens) and named(result.point.layer, options.layers)
        ]
    return run


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    source = options.draw or options.json
    try:
        run = select(Run.load(source), options) if options.draw else measure(options)
        print(summary.text(run), flush=True)
        from comparison.plot import draw

        draw(run, options.svg or source.with_suffix(".svg"))
    except ModuleNotFoundError as error:
        if error.name != "matplotlib":
            raise
        sys.exit(f"error: the plot needs matplotlib; install it, then use --draw {source}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
