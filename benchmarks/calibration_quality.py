"""Prints what the search and calibration do for the error of real models, in float32.

Each model is measured on the first half of its files, and calibrated on the second.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from activation_quality import Subject, language_model, vit, whisper

import torch_fpx_backend as fpx


def batches_of(subject: Subject) -> list[tuple[Any, ...]]:
    batches: list[tuple[Any, ...]] = []
    with subject.model.register_forward_pre_hook(lambda _, args: batches.append(args)):
        subject.run(subject.model.float().eval())
    return batches


def print_rows(subject: Subject, batches: list[tuple[Any, ...]] | None, formats: list[str]) -> None:
    original = subject.run(subject.model.float().eval())
    ways: list[dict[str, Any]] = [{}, {"search": True}, {"calibration": batches}]
    for format in formats:
        cells = [subject.name, f"`{format}`"]
        for options in ways if batches else ways[:2]:
            model = copy.deepcopy(subject.model)
            fpx.quantize_(model, format, **options)
            cells.append(subject.error(subject.run(model), original))
        print("|", " | ".join(cells), "|", flush=True)


def of_text(name: str, texts: list[Path]) -> Subject:
    return language_model(texts[0], name)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", nargs="+", type=Path, help="four or more images, for ViT")
    parser.add_argument("--speech", nargs="+", type=Path, help="four or more WAVs, for Whisper")
    parser.add_argument("--texts", nargs=2, type=Path, help="UTF-8 files, for the language models")
    parser.add_argument(
        "--models", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
    )
    parser.add_argument("--formats", nargs="+", default=["fp6_e2m3", "int4"])
    parser.add_argument("--only-search", action="store_true", help="do not calibrate")
    arguments = parser.parse_args()
    inputs: list[tuple[Callable[[list[Path]], Subject], list[Path] | None]] = [
        (whisper, arguments.speech),
        (vit, arguments.photos),
        *((partial(of_text, name), arguments.texts) for name in arguments.models),
    ]
    if not any(files for _, files in inputs):
        parser.error("give --photos, --speech or --texts")
    print("| model | format | plain | search | calibrated |\n|---|---|---|---|---|")
    for load, files in inputs:
        if files:
            half = len(files) // 2
            batches = None if arguments.only_search else batches_of(load(files[half:]))
            print_rows(load(files[:half]), batches, arguments.formats)


if __name__ == "__main__":
    main()
