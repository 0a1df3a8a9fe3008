"""fpx quantize: turns a transformers or diffusers model into a quantized checkpoint."""

import argparse
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from .._base.json_objects import read_object
from .._base.messages import printable, some
from .._base.paths import as_path
from .._native import DEFAULT_FORMAT, find_format
from .common import DTYPES, Commands

if TYPE_CHECKING:
    from .quantize_job import Job


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "quantize",
        help="quantize a transformers or diffusers model",
        description="Quantize a model or a pipeline a layer at a time, for from_pretrained.",
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, a file or a name on huggingface.co"
    )
    parser.add_argument("out", metavar="OUT", type=as_path, help="the folder to write")
    parser.add_argument(
        "--format",
        help=f"default: {DEFAULT_FORMAT}, but what another tool quantized keeps its values",
    )
    parser.add_argument("--group-size", type=int, help="default: the format's own")
    parser.add_argument("--search", action="store_true", help="try several scales")
    parser.add_argument(
        "--calibration",
        type=as_path,
        metavar="TEXT",
        help="a file to calibrate a language model on",
    )
    parser.add_argument(
        "--bits",
        type=float,
        help="in place of --format: the mean bits a weight; needs --calibration",
    )
    parser.add_argument(
        "--include",
        action="extend",
        type=lambda kinds: kinds.split(","),
        metavar="KINDS",
        help="some of linear,experts,embedding,conv; default: linear,experts",
    )
    parser.add_argument(
        "--skip", action="append", metavar="NAME", help="layers to leave; may be repeated"
    )
    parser.add_argument(
        "--component",
        action="append",
        metavar="NAME",
        help="of a pipeline; may be repeated; default: the denoisers and text encoders",
    )
    parser.add_argument("--config", help="of a file that has none: a path, or a name on the hub")
    parser.add_argument("--dtype", choices=DTYPES, help="of the rest; default: as it is stored")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace what an earlier run wrote to OUT"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    format = DEFAULT_FORMAT if options.format is None else options.format
    find_format(format)
    # The other commands start sooner without these.
    from .quantize_out import check_out, replacing
    from .quantize_plan import check_apart, is_single_file, make_plan

    out = Path(os.path.realpath(options.out))
    if as_path(options.model).exists():
        check_apart(as_path(options.model), out)
    check_out(out, options.overwrite)
    from .._integrations.config import FpxConfig
    from .._quantize.calibration.allocation import check_bits
    from .quantize_job import Job
    from .quantize_text import TextCalibration
    from .timing import find_device

    if options.bits is not None:
        check_bits(options.bits, options.format, options.group_size, options.calibration)
    config = FpxConfig(format, options.group_size, options.search, options.skip, options.include)
    job = Job(
        config,
        options.dtype,
        find_device(options.device),
        options.format is not None,
        options.config,
        options.calibration and TextCalibration.read(options.calibration, options.bits),
    )
    if is_single_file(options.model):
        _run_on_file(job, options, out)
        return
    if options.config:
        raise ValueError(f"--config is for a single file, and {options.model} has its own")
    plan = make_plan(options.model, options.component, out)
    if job.calibration and "" not in plan.quantized:
        raise ValueError(f"--calibration is for language models, and {options.model} is a pipeline")
    with _tidy_on_signals(), replacing(out, options.overwrite, plan.folder, plan.copied) as folder:
        for part in plan.quantized:
            report = job.run(plan, part, folder / part)
            print(f"{printable(part or options.model)}: {report}", flush=True)
        for name in sorted(plan.copied):
            _copy(plan.folder / name, folder / name)
        if plan.left:
            print(f"Further weights are not copied: {some(plan.left)}", flush=True)
    print(printable(f"Wrote {options.out}"))


def _run_on_file(job: "Job", options: argparse.Namespace, out: Path) -> None:
    from .._checkpoint.folders import find_checkpoint, is_gguf
    from .._load.sources import resolve
    from .quantize_foreign import write_tokenizer
    from .quantize_out import replacing

    if options.component:
        raise ValueError(f"{options.model} is no pipeline, and so has no components")
    file = find_checkpoint(resolve(options.model))
    with _tidy_on_signals(), replacing(out, options.overwrite, file.parent, set()) as folder:
        print(f"{printable(options.model)}: {job.run_loaded(file, folder)}", flush=True)
        if is_gguf(file) and "model_type" in read_object(folder / "config.json"):
            write_tokenizer(file, folder)
    print(printable(f"Wrote {options.out}"))


def _copy(file: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, destination)
    # A private file stays so, and a script stays executable. A new folder's mode tells the umask.
    destination.chmod(file.stat().st_mode & destination.parent.stat().st_mode & 0o777 | 0o600)


@contextmanager
def _tidy_on_signals() -> Iterator[None]:
    """A scheduler's SIGTERM, or a closed terminal, would leave gigabytes for the next run."""

    def stop(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    with ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # nohup ignores SIGHUP, and only the main thread may set a handler.
            if signal.getsignal(number) == signal.SIG_DFL:
                with suppress(ValueError):
                    handlers.callback(signal.signal, number, signal.signal(number, stop))
        yield
