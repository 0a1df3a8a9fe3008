"""`fpx quantize --calibration` and `--bits`."""

import pytest
import torch
import transformers
from support.hub_models import flux_pipeline, formats, gpt2, llama, mixtral, tokenizer

from torch_fpx_backend import quantize_
from torch_fpx_backend._cli.quantize_text import TextCalibration


def write_text(path, tokens):
    path.write_text("\ufeff" + " ".join(map(str, tokens.flatten().tolist())) + "\r\n")
    return path


@pytest.mark.parametrize(
    ("make", "options"),
    [(gpt2, {"format": "int4"}), (mixtral, {"bits": 22}), (llama, {"bits": 20})],
)
def test_it_gives_what_quantize_gives(make, options, command, tmp_path):
    model, tokens = make(), torch.randint(72, (12, 1, 16))
    model.config.max_position_embeddings = 16
    for each in model, tokenizer():
        each.save_pretrained(tmp_path / "dense")
    text = write_text(tmp_path / "text", tokens)
    flags = (f"--{key}={value}" for key, value in options.items())
    status, out, errors = command(
        tmp_path / "dense", tmp_path / "out", "--calibration", text, *flags
    )
    assert status == 0, errors
    assert str(quantize_(model, calibration=[*tokens], **options)) in out
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert formats(loaded) == formats(model)
    assert torch.equal(loaded(tokens[0]).logits, model(tokens[0]).logits)


def test_a_long_text_is_sampled_from_end_to_end(tmp_path):
    (tmp_path / "text").write_text("a" * 3_000_000 + "b" * 3_000_000)
    text = TextCalibration.read(tmp_path / "text", None).text
    assert text.count("a") == text.count("b") == 64 * 16384


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "cannot read"),
        (b"\xff\xfe1", [], "as UTF-8 text"),
        (b" \n", [], "has no text"),
        (b"1 2", ["--bits=4", "--format=int4"], "takes no format"),
        (b"1 2", ["--bits=1"], "is too few"),
    ],
)
def test_a_bad_request_writes_nothing(content, flags, message, command, source, tmp_path):
    tokenizer().save_pretrained(source)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    status, _, errors = command(
        source, tmp_path / "out", "--calibration", tmp_path / "text", *flags
    )
    assert status
    assert message in errors
    assert not (tmp_path / "out").exists()


def test_what_it_needs(command, source, tmp_path):
    text, out = write_text(tmp_path / "text", torch.arange(64)), tmp_path / "out"
    flux_pipeline().save_pretrained(tmp_path / "pipeline")
    assert "bits needs calibration" in command(source, out, "--bits=4")[2]
    assert "with its tokenizer" in command(source, out, "--calibration", text)[2]
    assert "is a pipeline" in command(tmp_path / "pipeline", out, "--calibration", text)[2]
