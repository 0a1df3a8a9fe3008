"""fpx compile: builds kernels into the cache, with no GPU."""

import argparse

from .._native import core
from .common import DTYPES, Commands, parse_shape


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "compile",
        help="build a layer's kernels into the cache",
        description="Build every kernel that a layer may use, at any M, with and without a bias. "
        "It needs hipRTC or NVRTC, and no GPU.",
    )
    parser.add_argument("--arch", required=True, help="such as gfx1100 or sm_90")
    parser.add_argument("--format", required=True, help="such as fp6_e3m2")
    parser.add_argument(
        "--shape",
        required=True,
        type=parse_shape,
        action="append",
        metavar="M,N,K",
        help="tokens, out_features, in_features; may be repeated",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float16", help="of the activations")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    target = core.Target(options.arch)
    problems = [
        core.Problem(options.format, options.dtype, shape.depth, [(shape.rows, has_bias)])
        for shape in options.shape
        for has_bias in (False, True)
    ]
    sources = {source.text: source for p in problems for source in core.emit_all(p, target)}
    for source in sources.values():
        built = core.build(source)
        if built.write_error:
            raise RuntimeError(built.write_error)
        print(
            f"{built.key}  {'cached  ' if built.was_cached else 'compiled'}  {source}", flush=True
        )
    if obstacle := core.fused_obstacle(problems[0]):
        print(f"These layers dequantize at every M: {obstacle}.")
