"""`fpx quantize`."""

import shutil

import diffusers
import pytest
import torch
import transformers
from hub_models import assert_same_bits, flux, flux_pipeline, gpt2, llama, output, tokenizer
from reference import dequantized_twin
from torch.testing import assert_close

from torch_fpx_backend import _cli, quantize_
from torch_fpx_backend._cli.checkpoint_layers import read_layers
from torch_fpx_backend._integrations import quantize_job


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = _cli.main(["quantize", *map(str, arguments), "--device=cpu"])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def source(tmp_path):
    llama().save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("make", "dtype"), [(llama, torch.bfloat16), (gpt2, torch.float32), (flux, torch.float16)]
)
def test_a_model(make, dtype, command, tmp_path):
    expected, dense, out = make(), tmp_path / "dense", tmp_path / "new" / "out"
    expected.to(dtype).save_pretrained(dense, max_shard_size=20000)
    tokenizer().save_pretrained(dense)
    status, text, _ = command(dense, out, "--format=int4", "--group-size=16", "--skip=mlp")
    report = quantize_(expected, "int4_g16", lambda layer, name: ".mlp." not in name)
    assert status == 0
    assert all(line in text for line in str(report).splitlines()[:3])
    assert [*out.parent.iterdir()] == [out]
    found = [(layer.format, layer.rows, layer.depth) for layer in read_layers(out).layers]
    assert sorted(found) == sorted((report.format, *layer.shape) for layer in report.layers)
    assert not [*out.glob("*.index.json")]
    assert transformers.AutoTokenizer.from_pretrained(out)("5 9").input_ids == [5, 9]
    model = type(expected).from_pretrained(out, dtype=dtype)
    assert_same_bits(model, expected)
    if dtype == torch.float32:
        assert_close(output(model), output(dequantized_twin(expected)))


@pytest.mark.parametrize(
    ("flags", "quantized"),
    [
        ((), ["text_encoder", "text_encoder_2", "transformer"]),
        (("--component=transformer",), ["transformer"]),
    ],
)
def test_a_pipeline(flags, quantized, command, tmp_path):
    expected = flux_pipeline()
    expected.save_pretrained(tmp_path / "dense")
    status, text, _ = command(tmp_path / "dense", tmp_path / "out", *flags)
    assert status == 0
    assert [line.split(":")[0] for line in text.splitlines() if ": Quantized" in line] == quantized
    for name in quantized:
        quantize_(getattr(expected, name))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "out", tokenizer=None, tokenizer_2=None
    )
    for name in ("transformer", "text_encoder", "text_encoder_2", "vae"):
        assert_same_bits(getattr(pipeline, name), getattr(expected, name))

    assert "--overwrite replaces" in command(tmp_path / "dense", tmp_path / "out")[2]
    status, _, error = command(tmp_path / "dense", tmp_path / "other", "--component=unet")
    assert status == 2
    assert "takes one of text_encoder, text_encoder_2, transformer, vae" in error


def test_it_overwrites_only_when_asked(command, source, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    assert command(source, out)[0] == 0
    before = files(tmp_path)
    for arguments, cause in (
        ((source, out), "--overwrite replaces"),
        ((source, source, "--overwrite"), "holds the model to be read"),
        ((source, tmp_path, "--overwrite"), "holds the model to be read"),
        ((source, source / "fp6"), "lies inside the model"),
        ((source, out / "config.json", "--overwrite"), "is a file"),
        ((out, tmp_path / "twice"), "is already quantized"),
    ):
        status, _, error = command(*arguments)
        assert (status, files(tmp_path)) == (2, before)
        assert cause in error
    assert command(source, out, "--overwrite", "--format=fp4")[0] == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(out).lm_head.format == "fp4_e2m1"

    (out / "config.json").unlink()
    assert "is never replaced" in command(source, out, "--overwrite")[2]


@pytest.mark.parametrize(
    "names",
    [
        ("config.json", "thesis.tex"),
        ("config.json", "model.safetensors", "checkpoint-500/optimizer.pt"),
        ("model_index.json", ".git/HEAD"),
    ],
)
def test_a_folder_with_more_than_a_checkpoint_stays(names, command, source, tmp_path):
    for file in (tmp_path / "out" / name for name in names):
        file.parent.mkdir(exist_ok=True)
        file.write_text("{}")
    before = files(tmp_path)
    assert "is never replaced" in command(source, tmp_path / "out", "--overwrite")[2]
    assert files(tmp_path) == before


def test_files_that_appear_meanwhile_stay(command, source, tmp_path, monkeypatch):
    def copy_side_files(*_):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/notes").write_text("mine")

    monkeypatch.setattr(quantize_job, "_copy_side_files", copy_side_files)
    assert command(source, tmp_path / "out", "--overwrite")[0] == 2
    assert (tmp_path / "out/notes").read_text() == "mine"


def test_a_folder_that_cannot_be_replaced_is_refused(command, source, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    assert "choose a new folder inside it" in command(source, ".")[2]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.path.ismount", lambda path: path == out)
    assert "choose a new folder inside it" in command(source, out)[2]


@pytest.mark.parametrize("make", [llama, flux])
def test_a_folder_with_only_a_variant(make, command, tmp_path):
    expected = make()
    expected.save_pretrained(tmp_path / "dense", variant="ema", max_shard_size=20000)
    assert command(tmp_path / "dense", tmp_path / "out")[0] == 0
    quantize_(expected)
    assert_same_bits(type(expected).from_pretrained(tmp_path / "out", variant="ema"), expected)


@pytest.mark.parametrize(
    ("error", "expected"), [(OSError("No space left"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_failure_while_writing_leaves_what_was_there(
    error, expected, command, source, tmp_path, monkeypatch
):
    shutil.copytree(source, tmp_path / "old")
    before = files(tmp_path)

    def write_half(tensors, file, metadata):
        shutil.copyfile(source / "config.json", file)
        raise error

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", write_half)
    for out in ("new", "old"):
        assert command(source, tmp_path / out, "--overwrite")[0] == expected
        assert files(tmp_path) == before


def replace_text(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "flags", "status", "cause"),
    [
        (shutil.rmtree, (), 2, "is not a folder"),
        (lambda path: (path / "config.json").unlink(), (), 2, "has no config.json"),
        (lambda path: (path / "config.json").write_text("{"), (), 2, "is not valid JSON"),
        (lambda path: (path / "model.safetensors").write_text("short"), (), 1, "cannot read"),
        (lambda path: replace_text(path / "config.json", "LlamaF", "AlpacaF"), (), 2, "has no Alp"),
        (
            lambda path: replace_text(path / "config.json", 'layers": 2', 'layers": 3'),
            (),
            2,
            "lacks model.layers.2",
        ),
        (lambda path: replace_text(path / "config.json", "silu", "wavy"), (), 1, "Error: 'wavy'"),
        (lambda path: replace_text(path / "config.json", ": 32,", ': "x",'), (), 1, "expected int"),
        (None, ("--format=fp9",), 2, "unknown format"),
        (None, ("--group-size=7",), 2, "group_size must be"),
        (None, ("--skip=*",), 2, "has no layer to quantize"),
        (None, ("--component=unet",), 2, "is no pipeline"),
    ],
)
def test_bad_input_is_named(damage, flags, status, cause, command, source, tmp_path):
    if damage:
        damage(source)
    before = files(tmp_path)
    result = command(source, tmp_path / "out", *flags)
    assert (result[0], files(tmp_path)) == (status, before)
    assert cause in result[2].splitlines()[-1]
