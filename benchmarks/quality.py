"""Prints what each format costs a language model: bits a weight, perplexity and KL divergence.

Everything is computed in float32, so the weights are the only source of error.
"""

import argparse
import copy
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fpx_backend as fpx

FORMATS = (
    *("int8", "mxfp8_e4m3", "fp8_e4m3", "fp6_e2m3", "mxfp6_e2m3", "mxfp6_e3m2", "fp6_e3m2"),
    *("fp5_e2m2", "nvfp4", "int4_zp", "mxfp4", "int4", "fp4_e2m1"),
    *("q6_k", "iq4_xs", "nf4", "q4_k"),
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="in each passage")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def read_passages(arguments: argparse.Namespace) -> Tensor:
    """[passages, tokens], from the middle of each of as many equal parts of the text."""
    # The line breaks of a plain-text book are not the author's.
    paragraphs = arguments.text.read_text(encoding="utf-8").split("\n\n")
    text = "\n\n".join(" ".join(each.split()) for each in paragraphs if each.strip())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    part = len(tokens) // arguments.passages
    if part < arguments.tokens:
        needed = arguments.passages * arguments.tokens
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, and {needed} are needed")
    first = (part - arguments.tokens) // 2
    parts = tokens[: part * arguments.passages].view(-1, part)
    return parts[:, first : first + arguments.tokens].to(arguments.device)


def log_probabilities(model: nn.Module, passage: Tensor) -> Tensor:
    """Of each token but the first, over the vocabulary."""
    logits: Tensor = model(passage[None, :-1], use_cache=False).logits[0]
    return logits.log_softmax(-1)


def surprise(predicted: Tensor, passage: Tensor) -> float:
    return nn.functional.nll_loss(predicted, passage[1:]).item()


def measure(model: nn.Module, passages: Tensor, originals: list[Tensor]) -> tuple[float, Tensor]:
    """The perplexity, and each passage's mean KL divergence from the original in nats a token."""
    total, divergences = 0.0, []
    for passage, original in zip(passages, originals, strict=True):
        predicted = log_probabilities(model, passage)
        total += surprise(predicted, passage)
        divergences.append((original.exp() * (original - predicted)).sum(-1).mean())
    return math.exp(total / len(passages)), torch.stack(divergences)


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    passages = read_passages(arguments)
    original: nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model)
    original.to(arguments.device, torch.float32).eval()
    originals = [log_probabilities(original, passage) for passage in passages]
    perplexity = math.exp(sum(map(surprise, originals, passages)) / len(passages))
    print(f"{arguments.model} has a perplexity of {perplexity:.2f}\n")

    print("| format | search | bits a weight | weight error | perplexity | KL divergence |")
    print("|---|---|---|---|---|---|")
    for format in arguments.formats:
        for search in (False, True):
            model = copy.deepcopy(original)
            report = fpx.quantize_(model, format, search=search)
            bits = 8 * report.bytes_after / sum(math.prod(layer.shape) for layer in report.layers)
            perplexity, divergences = measure(model, passages, originals)
            standard_error = divergences.std() / math.sqrt(len(divergences))
            print(
                f"| `{format}` | {'yes' if search else 'no'} | {bits:.2f} | {report.error:.2%} "
                f"| {perplexity:.2f} | {divergences.mean():.4f} ± {standard_error:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
