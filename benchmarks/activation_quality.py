"""Prints the error that 8-bit activations add to three real models, beside that of their weights.

Each block is compiled by the backend and runs in float32, so rounding to the weights' format and to
8 bits are the only sources of error.
"""

import argparse
import copy
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from quality import read_passages
from torch import Tensor, nn

import torch_fpx_backend as fpx

SAMPLE_RATE = 16000
SAMPLES_A_FRAME = 320  # of the output of Whisper's encoder


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    run: Callable[[nn.Module], list[Tensor]]  # gives an output for each input
    distance: Callable[[Tensor, Tensor], Tensor]  # of an output from a reference

    def error(self, outputs: list[Tensor], references: list[Tensor]) -> str:
        distances = torch.stack([*map(self.distance, outputs, references)])
        return f"{distances.mean():.4f} ± {distances.std() / len(distances) ** 0.5:.4f}"


def relative_error(output: Tensor, reference: Tensor) -> Tensor:
    return torch.dist(output, reference) / torch.linalg.vector_norm(reference)  # type: ignore[no-any-return]


def kl_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    predicted, original = logits.log_softmax(-1), reference.log_softmax(-1)
    return (original.exp() * (original - predicted)).sum(-1).mean()


def vit(photos: list[Path]) -> Subject:
    model: Any = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    resized = (
        Image.open(each).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
        for each in photos
    )
    pixels = torch.tensor([[*each.tobytes()] for each in resized]).view(-1, 224, 224, 3)
    images = (pixels / 127.5 - 1).permute(0, 3, 1, 2).contiguous()
    return Subject("ViT", model.vit, lambda m: [*m(images).last_hidden_state], relative_error)


def read_speech(path: Path) -> Tensor:
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, SAMPLE_RATE):
            raise SystemExit(f"{path} must have one channel of 16 bits, at {SAMPLE_RATE} Hz")
        samples = bytearray(file.readframes(file.getnframes()))
    return torch.frombuffer(samples, dtype=torch.int16) / 2**15


def whisper(recordings: list[Path]) -> Subject:
    name = "openai/whisper-tiny"
    clips = [read_speech(path).numpy() for path in recordings]
    extractor: Any = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features

    def run(model: nn.Module) -> list[Tensor]:
        """Without the silence that pads each clip to 30 seconds."""
        outputs = zip(model(features).last_hidden_state, clips, strict=True)
        return [frames[: len(clip) // SAMPLES_A_FRAME] for frames, clip in outputs]

    model: Any = transformers.AutoModel.from_pretrained(name)
    return Subject("Whisper's encoder", model.encoder, run, relative_error)


def language_model(text: Path, name: str = "HuggingFaceTB/SmolLM2-135M") -> Subject:
    settings = argparse.Namespace(text=text, model=name, passages=8, tokens=256, device="cpu")
    passages = read_passages(settings).contiguous()
    model: nn.Module = transformers.AutoModelForCausalLM.from_pretrained(name)
    title = name.rpartition("/")[2]
    return Subject(title, model, lambda m: [*m(passages, use_cache=False).logits], kl_divergence)


def with_activations(model: nn.Module, kind: str) -> nn.Module:
    """A copy whose blocks are compiled. They share a graph, so that takes only seconds."""
    torch.compiler.reset()
    model = copy.deepcopy(model)
    blocks = next(each for each in model.modules() if isinstance(each, nn.ModuleList))
    for block in blocks:
        block.compile(backend="fpx", fullgraph=True, options={"activations": kind, "strict": True})
    return model


def print_rows(subject: Subject, formats: list[str]) -> None:
    original = subject.run(subject.model.float().eval())
    for format in formats:
        model = copy.deepcopy(subject.model)
        fpx.quantize_(model, format)
        weight_only = subject.run(model)
        cells = [subject.name, f"`{format}`", subject.error(weight_only, original)]
        for kind in ("fp8", "int8"):
            outputs = subject.run(with_activations(model, kind))
            cells += [subject.error(outputs, weight_only), subject.error(outputs, original)]
        print("|", " | ".join(cells), "|", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", nargs="+", type=Path, help="two or more images, for ViT")
    parser.add_argument("--speech", nargs="+", type=Path, help="two or more WAV files, for Whisper")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file, for SmolLM2")
    parser.add_argument("--formats", nargs="+", default=["fp6_e2m3", "fp6_e3m2", "nvfp4", "int4"])
    arguments = parser.parse_args()
    inputs: dict[Callable[[Any], Subject], Any] = {
        vit: arguments.photos,
        whisper: arguments.speech,
        language_model: arguments.text,
    }
    if not any(inputs.values()):
        parser.error("give --photos, --speech or --text")
    print("| model | format | weights alone | fp8 adds | with fp8 | int8 adds | with int8 |")
    print("|---" * 7 + "|")
    for load, given in inputs.items():
        if given:
            print_rows(load(given), arguments.formats)


if __name__ == "__main__":
    main()
