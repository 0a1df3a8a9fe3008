"""Puts our quantizers beside llama.cpp's, on the same layers, text and calibration data.

llama.cpp's own library rounds each weight, given the importance matrix that llama-imatrix defines:
each input's mean square. Both sides then run in torch, in float32, so only their weights differ.
"""

import argparse
import copy
import ctypes
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import matplotlib as mpl
import torch
from matplotlib.figure import Figure
from quality import log_probabilities, measure, read_passages
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import torch_fpx_backend as fpx

# The colour and the line of each.
QUANTIZERS = {
    "llama.cpp": ("C1", ".--"),
    "llama.cpp, importance matrix": ("C1", "o-"),
    "fpx": ("C0", ".--"),
    "fpx, bits=": ("C0", "o-"),
    "fpx, other formats": ("C2", "."),
    "fpx, other formats, calibrated": ("C2", "o"),
}


class Result(NamedTuple):
    quantizer: str
    format: str
    bits: float
    divergence: float
    standard_error: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file to measure on")
    parser.add_argument("calibration", type=Path, help="another, to calibrate on")
    parser.add_argument("library", type=Path, help="llama.cpp's libggml-base.so")
    parser.add_argument("--model", default="openai-community/gpt2", help="256 must divide each K")
    parser.add_argument("--types", nargs="*", default=["q4_k", "q5_k", "q6_k"])
    parser.add_argument("--formats", nargs="*", default=["fp6_e2m3"], help="others of ours")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--calibration-passages", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in each passage")
    parser.add_argument("--hadamard", action="store_true", help="rotate each layer's input first")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    return parser.parse_args()


def is_in_block(layer: nn.Module, name: str) -> bool:
    return isinstance(layer, nn.Linear | Conv1D) and name != "lm_head"


def block_linears(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if is_in_block(layer, name)}


def rotate_inputs(model: nn.Module) -> None:
    """By Hadamard blocks of 256 with random signs. The weights undo it, so no output changes."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    signs = torch.randint(2, (256, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    block: Tensor = reduce(torch.kron, [pair] * 8) * signs

    def rotated(x: Tensor) -> Tensor:
        return (x.reshape(-1, len(block)) @ block.to(x)).view(x.shape)

    for layer in block_linears(model).values():
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        weight.copy_(rotated(weight))
        layer.register_forward_pre_hook(lambda _, args: rotated(args[0]))


def importance_matrix(model: Any, passages: Tensor) -> dict[str, Tensor]:
    model = copy.deepcopy(model)
    sums: dict[str, Tensor] = {}
    for name, layer in block_linears(model).items():

        def add(_: nn.Module, args: tuple[Tensor], name: str = name) -> None:
            sums[name] = sums.get(name, 0) + args[0].flatten(0, -2).square().sum(0)

        layer.register_forward_pre_hook(add)
    for passage in passages:
        model.base_model(passage[None], use_cache=False)
    return {name: (each / passages.numel()).cpu() for name, each in sums.items()}


def round_with_ggml(
    library: ctypes.CDLL, model: nn.Module, type_name: str, importance: dict[str, Tensor]
) -> float:
    """Returns the bits a weight."""
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    for name, layer in block_linears(model).items():
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        source, (size_n, size_k) = weight.cpu().contiguous(), weight.shape
        if size_k % block_weights:
            raise SystemExit(f"{type_name} needs a K that {block_weights} divides, not {size_k}")
        blocks = torch.empty(size_n, size_k // block_weights * block_bytes, dtype=torch.uint8)
        library.ggml_quantize_chunk(
            int(kind),
            *(ctypes.c_void_p(each.data_ptr()) for each in (source, blocks)),
            *map(ctypes.c_int64, (0, size_n, size_k)),
            ctypes.c_void_p(importance[name].data_ptr() if importance else None),
        )
        weight.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)))
    return 8 * block_bytes / block_weights


def results(arguments: argparse.Namespace) -> Iterator[Result]:
    library = ctypes.CDLL(str(arguments.library))
    passages = read_passages(arguments)
    changes = {"text": arguments.calibration, "passages": arguments.calibration_passages}
    calibration = read_passages(argparse.Namespace(**vars(arguments) | changes))
    batches = [{"input_ids": each[None], "use_cache": False} for each in calibration]
    original: nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model)
    original.to(arguments.device, torch.float32).eval()
    originals = [log_probabilities(original, passage) for passage in passages]
    if arguments.hadamard:
        rotate_inputs(original)
    importance = importance_matrix(original, calibration)

    def result(quantizer: str, format: str, bits: float, model: nn.Module) -> Result:
        _, each = measure(model, passages, originals)
        return Result(
            quantizer, format, bits, float(each.mean()), float(each.std()) / len(each) ** 0.5
        )

    def ours(quantizer: str, format: str | None, **options: Any) -> Result:
        model = copy.deepcopy(original)
        report = fpx.quantize_(model, format, is_in_block, **options)
        return result(quantizer, format or f"bits={options['bits']:g}", report.bits, model)

    for name in arguments.types:
        for quantizer, given in ("llama.cpp", {}), ("llama.cpp, importance matrix", importance):
            model = copy.deepcopy(original)
            bits = round_with_ggml(library, model, name, given)
            yield result(quantizer, name.upper(), bits, model)
        yield ours("fpx", name)
        yield ours("fpx, bits=", None, bits=int(bits * 100) / 100, calibration=batches)
    for name in arguments.formats:
        yield ours("fpx, other formats", name)
        yield ours("fpx, other formats, calibrated", name, calibration=batches)


def draw(found: list[Result], title: str, path: Path) -> None:
    # Text stays text, which keeps the file small, and the same run gives the same bytes.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fpx", "font.size": 9}):
        figure = Figure((6, 4), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel="bits a weight", ylabel="KL divergence")
        for quantizer, (color, line) in QUANTIZERS.items():
            own = sorted(
                (r.bits, r.divergence, r.format) for r in found if r.quantizer == quantizer
            )
            if own:
                axes.plot(*[*zip(*own, strict=True)][:2], line, color=color, label=quantizer)
            for bits, divergence, format in own if "-" not in line else ():
                axes.annotate(format, (bits, divergence), (5, 0), textcoords="offset points")
        axes.set_yscale("log")
        axes.set_yticks([step * 10.0**power for power in range(-5, 1) for step in (1, 2, 5)])
        axes.set_ylim(
            min(r.divergence for r in found) / 1.3, max(r.divergence for r in found) * 1.3
        )
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, format="svg", metadata={"Date": None})


@torch.no_grad()
def main() -> None:
    arguments, found = parse_arguments(), []
    print("| quantizer | format | bits a weight | KL divergence |\n|---|---|---|---|")
    for each in results(arguments):
        found.append(each)
        divergence = f"{each.divergence:.5f} ± {each.standard_error:.5f}"
        print(f"| {each.quantizer} | {each.format} | {each.bits:.2f} | {divergence} |", flush=True)
    if arguments.plot:
        draw(found, arguments.model, arguments.plot)


if __name__ == "__main__":
    main()
