"""fpx compile: builds kernels into the cache, with no GPU."""

import argparse
import re
from contextlib import closing
from itertools import chain

from .._base.messages import printable
from .._base.paths import as_path
from .._native import core
from .checkpoint_layers import EXPERTS_ADVICE, Layer, Layers, read_layers
from .common import DTYPES, Commands, can_write_to, counted, parse_shape, require_kept


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "compile",
        help="build the kernels of a model or a layer into the cache",
        description="Build every kernel that a model or a layer may use, at any M. Give --model, "
        "--script, --checkpoint, or --format and --shape. It needs hipRTC or NVRTC, and no GPU.",
    )
    parser.add_argument("--arch", required=True, help="such as gfx1100 or sm_90")
    parser.add_argument("--format", help="such as fp6_e2m3; for --shape, or a dense --model")
    parser.add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        metavar="M,N,K",
        help="tokens, out_features, in_features; may be repeated",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        type=as_path,
        metavar="FOLDER",
        help="a transformers or diffusers model or a pipeline, which is traced for its fusions",
    )
    source.add_argument(
        "--script",
        type=as_path,
        metavar="FILE",
        help='a Python program that calls models compiled with backend="fpx" on the CPU',
    )
    source.add_argument(
        "--checkpoint",
        type=as_path,
        metavar="PATH",
        help="from fpx.save, save_pretrained or fpx quantize",
    )
    parser.add_argument(
        "--dtype", choices=DTYPES, help="of the activations; default: the checkpoint's, or float16"
    )
    parser.add_argument(
        "--activations", choices=("fp8", "int8"), help="the backend's option, for --model"
    )
    parser.add_argument(
        "--input",
        type=_parse_input,
        action="append",
        metavar="NAME=SIZES[:DTYPE]",
        help="a tensor to call --model with; may be repeated",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    target = core.Target(options.arch)
    if options.model is None and (options.activations or options.input):
        raise ValueError("--activations and --input go with --model")
    if options.model is None and options.script is None:
        _build_layers(options, target)
        return
    if options.shape or (options.script and (options.format or options.dtype)):
        unused = "--format, --shape and --dtype" if options.script else "--shape"
        raise ValueError(f"the model gives its own layers: omit {unused}")
    core.compiler_path(target.vendor)  # A trace may take minutes, and is no use without it.
    if options.script:
        from .compile_script import survey_script

        survey = survey_script(options.script, target)
    else:
        from .compile_model import survey_model

        settings = options.format, options.dtype, options.activations, dict(options.input or ())
        survey = survey_model(options.model, target, *settings)
    print(f"{printable(str(options.script or options.model))}: ", end="")
    print(counted(len(survey.sources), "kernel"))
    _build([*survey.sources.values()])


def _build_layers(options: argparse.Namespace, target: core.Target) -> None:
    layers, stored_dtype, has_experts = _layers(options)
    dtype, distinct = options.dtype or stored_dtype or "float16", dict.fromkeys(layers)
    problems = [layer.problem(dtype) for layer in distinct if layer.kind == "linear"]
    sources = {each.text: each for layer in distinct for each in layer.kernels(dtype, target)}
    if options.checkpoint:
        print(f"{counted(len(layers), 'layer')} in {dtype}: {counted(len(sources), 'kernel')}")
    _build([*sources.values()])
    for obstacle in sorted({core.fused_obstacle(problem) for problem in problems} - {""}):
        print(f"These layers dequantize at every M: {obstacle}.")
    if has_experts:
        print(f"The experts were left out. {EXPERTS_ADVICE}.")


def _parse_input(text: str) -> tuple[str, tuple[list[int], str | None]]:
    size = "[1-9][0-9]{0,8}"
    if not (parts := re.fullmatch(rf"(\w+(?:\.\w+)?)=({size}(?:,{size})*)?(?::(\w+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZES[:DTYPE], as x=2,77:int64")
    name, sizes, dtype = parts.groups()
    return name, ([*map(int, sizes.split(","))] if sizes else [], dtype)


def _layers(options: argparse.Namespace) -> Layers:
    if options.checkpoint is not None:
        if options.format is not None or options.shape:
            raise ValueError("--checkpoint gives the formats and shapes: omit --format and --shape")
        return read_layers(options.checkpoint)
    if options.format is None or not options.shape:
        raise ValueError("give --format and --shape, or else --checkpoint, --model or --script")
    layers = [
        Layer(options.format, shape.size_n, shape.size_k, has_bias)
        for shape in options.shape
        for has_bias in (False, True)
    ]
    return Layers(layers, None, False)


def _build(sources: list[core.KernelSource]) -> None:
    from .._base.workers import compile_in_workers  # the other commands start sooner without it

    directory = core.required_cache_directory()
    missing = [source for source in sources if not core.is_cached(source)]
    if missing and not can_write_to(directory):
        raise RuntimeError(f"cannot write to {directory}")
    keys: dict[core.KernelSource, str] = {}
    with closing(compile_in_workers(missing)) as batches:
        cached = (source for source in sources if source not in missing)
        # Whatever the workers have left is built here, where a failure has its message.
        for source in chain(cached, chain.from_iterable(batches), missing):
            if source not in keys:
                keys[source] = _report(source, "compiled" if source in missing else "cached")
    require_kept(keys.values())


def _report(source: core.KernelSource, outcome: str) -> str:
    built = core.build(source)
    if built.write_error:
        raise RuntimeError(built.write_error)
    print(f"{built.key}  {outcome:8}  {source}", flush=True)
    return built.key
