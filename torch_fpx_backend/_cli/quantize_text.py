"""`fpx quantize --calibration`: calibrates a language model on passages of a text file."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.optional import in_one_line, need
from .._integrations.config import FpxConfig
from .._integrations.loading import is_left_out
from .._quantize.include import DEFAULT_KINDS
from .._quantize.quantize import quantize_

_PASSAGES, _TOKENS = 128, 2048  # at most
_CHARACTERS = 8 * _TOKENS  # that are sure to fill a passage of prose


@dataclass(frozen=True)
class TextCalibration:
    text: str
    bits: float | None

    @classmethod
    def read(cls, file: Path, bits: float | None) -> "TextCalibration":
        with in_one_line(f"cannot read {file} as UTF-8 text"):
            text = file.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise ValueError(f"{file} has no text")
        # Tokenizing all of a corpus would take longer than calibrating.
        if (part := len(text) // _PASSAGES) > _CHARACTERS:
            text = "".join(text[i * part : i * part + _CHARACTERS] for i in range(_PASSAGES))
        return cls(text, bits)

    def passages(self, folder: Path) -> Tensor:
        """[passages, tokens], evenly spaced."""
        transformers = need("transformers")
        with in_one_line("--calibration needs a language model with its tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
            # With no files to read, transformers makes a tokenizer that knows no word.
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("the folder has none")
        tokens = tokenizer(self.text, add_special_tokens=False, verbose=False).input_ids
        # Each passage starts as any text does, since models treat their first token apart.
        start = [
            t for t in tokenizer(self.text[:1]).input_ids[:1] if t in tokenizer.all_special_ids
        ]
        limits = (getattr(config, "max_position_embeddings", None), tokenizer.model_max_length)
        size = min(_TOKENS, *(each for each in limits if each and each > 0)) - len(start)
        count = max(1, min(_PASSAGES, len(tokens) // size))
        firsts = (index * len(tokens) // count for index in range(count))
        return torch.tensor([start + tokens[first : first + size] for first in firsts])

    def run(self, model: Any, passages: Tensor, config: FpxConfig) -> None:
        """Leaves the model as from_pretrained with that config would. It works where they are."""
        from .._integrations.transformers_quantizer import FpxQuantizer

        names = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
        report = quantize_(
            model,
            config.format if self.bits is None else None,
            lambda _, name: not is_left_out(name, config),
            config.group_size,
            config.search,
            config.include or DEFAULT_KINDS,
            calibration=[dict.fromkeys(names, each[None]) for each in passages],
            bits=self.bits,
        )
        if self.bits is not None and report.layers:
            formats = Counter(layer.format for layer in report.layers)
            config = replace(config, format=formats.most_common(1)[0][0])
        model.hf_quantizer = FpxQuantizer(config, pre_quantized=False)  # type: ignore[arg-type]
        model.hf_quantizer.report = report
