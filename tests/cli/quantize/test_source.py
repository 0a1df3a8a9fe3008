"""What `fpx quantize` reads, and what it makes of it."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.command import files
from support.hub_models import (
    assert_same_bits,
    flux,
    flux_pipeline,
    gpt2,
    llama,
    mixtral,
    nomic,
    output,
    tokenizer,
)
from support.reference import dequantized_twin
from torch.testing import assert_close

from torch_fpx_backend import load_, quantize_
from torch_fpx_backend._cli.checkpoint_layers import read_layers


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
    found = [(layer.format, layer.size_n, layer.size_k) for layer in read_layers(out).layers]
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


@pytest.mark.parametrize("make", [llama, flux])
def test_a_folder_with_only_a_variant(make, command, tmp_path):
    expected = make()
    expected.save_pretrained(tmp_path / "dense", variant="ema", max_shard_size=20000)
    assert command(tmp_path / "dense", tmp_path / "out")[0] == 0
    quantize_(expected)
    assert_same_bits(type(expected).from_pretrained(tmp_path / "out", variant="ema"), expected)


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def test_every_file_but_the_dense_weights_goes_along(command, source, tmp_path):
    big = (source / "model.safetensors").read_bytes()
    along = {
        "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
        "generation_config.json": b'{"temperature": 0.5, "do_sample": false}',
        "2_Dense/config.json": b'{"in_features": 32}',
        "2_Dense/model.safetensors": big,
        "original/params.json": b"{}",
        "corpus.dat": big,
        **dict.fromkeys(("COPYING", "bpe.codes", ".gitattributes", "a.index.md"), b"text"),
        **dict.fromkeys(("training_args.bin", "voices/anna.pt", "run.sh", ".env"), b"small"),
        **dict.fromkeys(("speaker_encoder.onnx", "statistics.h5"), b"small"),
        "checkpoint-5/config.json": (source / "config.json").read_bytes(),
    }
    behind = {
        **dict.fromkeys(("pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx"), b"x"),
        **{f"original/consolidated.0{i}.pth": big[: len(big) // 4] for i in range(4)},
        "model.safetensors.index.json": b'{"weight_map": {"a": "gone.safetensors"}}',
        "checkpoint-5/model-00001-of-00001.safetensors": big,
        "checkpoint-5/model.safetensors.index.json": b"{}",
        ".git/HEAD": b"main",
        "._model.safetensors": b"attributes",
    }
    for name, data in (along | behind).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(data)
    (source / "run.sh").chmod(0o755), (source / ".env").chmod(0o600)
    (source / "voices").rename(tmp_path / "elsewhere")
    (source / "voices").symlink_to(tmp_path / "elsewhere")
    (source / "original/latest-run").symlink_to("gone")
    (source / "loop").symlink_to(tmp_path)
    out = tmp_path / "out"
    status, text, _ = command(source, out)
    assert status == 0
    assert "not copied: ._model.safetensors, checkpoint-5/model-00001" in text
    found = {str(path.relative_to(out)): data for path, data in files(out).items() if data}
    assert found.keys() - along.keys() == {"config.json", "model.safetensors", "fpx_manifest.json"}
    assert along.items() <= found.items()
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert [(out / name).stat().st_mode & 0o104 for name in ("run.sh", ".env")] == [0o104, 0]


def test_an_adapter_beside_the_model_still_applies(command, tmp_path):
    dense, out, expected = tmp_path / "dense", tmp_path / "out", llama()
    expected.save_pretrained(dense)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(llama(), config).save_pretrained(dense)
    assert command(dense, out)[0] == 0
    quantize_(expected)
    assert len(read_layers(out).layers) == 15
    load_(loaded := llama(), out)
    assert_same_bits(loaded, expected)
    expected = peft.PeftModel.from_pretrained(dequantized_twin(expected), dense)
    model = transformers.LlamaForCausalLM.from_pretrained(out)
    assert_close(output(model), output(expected.get_base_model()))


@pytest.mark.parametrize(
    ("make", "name"), [(llama, "pytorch_model.bin"), (flux, "diffusion_pytorch_model.bin")]
)
@pytest.mark.parametrize("shards", [1, 2])
def test_a_bin_keeps_its_dtype(make, name, shards, command, tmp_path):
    dense, expected = tmp_path / "dense", make()
    expected.save_pretrained(dense)  # Its config says float32.
    next(dense.glob("*.safetensors")).unlink()
    state = expected.half().state_dict()
    places = {key: name.replace(".", f"-0000{i % 2 + 1}-of-00002.") for i, key in enumerate(state)}
    if shards == 1:
        torch.save(state, dense / name)
    else:
        (dense / f"{name}.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
        for shard in set(places.values()):
            torch.save({key: state[key] for key in state if places[key] == shard}, dense / shard)
    assert command(dense, tmp_path / "out")[0] == 0
    assert {t.dtype for t in stored(tmp_path / "out").values() if t.is_floating_point()} == {
        torch.half
    }
    quantize_(expected)
    assert_same_bits(type(expected).from_pretrained(tmp_path / "out", dtype=torch.half), expected)


@pytest.mark.parametrize("make", [llama, flux, mixtral, nomic])
def test_each_tensor_keeps_its_own_dtype(make, command, tmp_path):
    model = make().bfloat16()
    kept = {n: p for n, p in model.named_parameters() if "norm" in n.lower() and p.ndim == 1}
    for parameter in kept.values():
        parameter.data = torch.randn(parameter.shape)
    model.save_pretrained(tmp_path / "dense")
    assert command(tmp_path / "dense", tmp_path / "out")[0] == 0
    tensors = stored(tmp_path / "out").values()
    wide = sorted(tensor.tolist() for tensor in tensors if tensor.dtype == torch.float32)
    assert kept
    assert wide == sorted(parameter.tolist() for parameter in kept.values())
    assert command(tmp_path / "dense", tmp_path / "cast", "--dtype=bfloat16")[0] == 0
    assert all(tensor.dtype != torch.float32 for tensor in stored(tmp_path / "cast").values())


def test_a_dtype_that_cannot_be_kept_is_refused(command, tmp_path):
    mixtral().bfloat16().save_pretrained(tmp_path / "dense")
    tensors = stored(tmp_path / "dense")
    key = next(key for key in tensors if "experts" in key)
    tensors[key] = torch.randn(tensors[key].shape)
    save_file(tensors, tmp_path / "dense/model.safetensors")
    status, _, error = command(tmp_path / "dense", tmp_path / "out", "--include=linear")
    assert (status, f"{key} cannot stay in torch.float32" in error) == (2, True)


def test_scales_that_no_config_describes_are_not_dropped(command, source, tmp_path):
    tensors = stored(source)
    tensors["lm_head.weight"] = (tensors["lm_head.weight"] * 64).to(torch.float8_e4m3fn)
    tensors["lm_head.weight_scale"] = torch.tensor(1 / 64)
    save_file(tensors, source / "model.safetensors")
    status, _, error = command(source, tmp_path / "out")
    assert (status, "lm_head.weight_scale" in error.splitlines()[-1]) == (2, True)


def test_a_config_may_name_the_weights(command, tmp_path):
    dense, expected = tmp_path / "dense", llama()
    expected.save_pretrained(dense)
    (dense / "model.safetensors").rename(dense / "final.safetensors")
    replace_text(
        dense / "config.json", '"use_c', '"transformers_weights": "final.safetensors", "use_c'
    )
    assert command(dense, tmp_path / "out")[0] == 0
    quantize_(expected)
    assert_same_bits(type(expected).from_pretrained(tmp_path / "out"), expected)


def test_only_what_is_needed_comes_from_the_hub(command, tmp_path, monkeypatch):
    repository, snapshot = tmp_path / "repository", tmp_path / "snapshot"
    flux_pipeline().save_pretrained(repository)
    needed = {path.relative_to(repository) for path, data in files(repository).items() if data}
    for part in ("vae", "transformer"):
        weights = repository / part / "diffusion_pytorch_model.safetensors"
        shutil.copy(weights, weights.with_suffix(".fp16.safetensors"))
    shutil.copy(weights, repository / "flux-single-file.safetensors")
    sizes = {str(p.relative_to(repository)): len(d) for p, d in files(repository).items() if d}

    def download(name, revision=None, **patterns):
        for file in huggingface_hub.utils.filter_repo_objects(sizes, **patterns):
            (snapshot / file).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(repository / file, snapshot / file)
        return snapshot

    listing = [SimpleNamespace(path=path, size=size) for path, size in sizes.items()]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: listing)
    assert command("someone/flux", tmp_path / "out")[0] == 0
    for folder, more in ((snapshot, []), (tmp_path / "out", [Path("fpx_manifest.json")])):
        assert {p.relative_to(folder) for p, data in files(folder).items() if data} == {
            *needed,
            *more,
        }


@pytest.fixture
def cached(source, tmp_path, monkeypatch):
    """The snapshot of someone/llama in the hub's cache, with the hub out of reach."""
    repository, commit = tmp_path / "hub/models--someone--llama", "a" * 40
    snapshot = shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    def fail(*_, **__):
        raise ConnectionError("no route")

    download = partial(huggingface_hub.snapshot_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", fail)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return snapshot


def test_a_cache_that_may_lack_files_is_taken_only_on_request(
    command, cached, tmp_path, monkeypatch
):
    status, _, error = command("someone/llama", tmp_path / "out")
    assert status == 1
    assert f"pass {cached} as MODEL" in error
    assert "no route" in error
    assert not (tmp_path / "out").exists()
    assert command(cached, tmp_path / "by_folder")[0] == 0
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert command("someone/llama", tmp_path / "out")[0] == 0
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "by_folder").keys()


@pytest.mark.parametrize("name", ["tokenizer.json", "pooler/head.pt"])
def test_the_caches_own_list_tells_if_it_is_whole(name, command, cached, tmp_path):
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    sizes = {file.name: file.stat().st_size for file in cached.iterdir()} | {name: 2}
    entries = {file: trees.TreeCacheEntry(size, "b" * 40) for file, size in sizes.items()}
    trees.write_tree_cache(str(cached.parents[1]), cached.name, entries)
    (cached / name).unlink(missing_ok=True)
    status, _, error = command("someone/llama", tmp_path / "out")
    assert status == 1
    assert name in error
    assert f"pass {cached} as MODEL" in error

    (cached / name).parent.mkdir(exist_ok=True)
    (cached / name).write_text("{}")
    assert command("someone/llama", tmp_path / "out")[0] == 0
    assert (tmp_path / "out" / name).read_text() == "{}"


def test_names_from_the_files_stay_text(command, source, tmp_path, caplog):
    tensors = stored(source) | {"\x1b[2Jtensor": torch.ones(1)}
    save_file(tensors, source / "model.safetensors")
    (source / "\x1b[2Jfile.gguf").touch()
    (library := logging.getLogger("transformers")).addHandler(caplog.handler)
    try:
        status, text, _ = command(source, tmp_path / "out")
    finally:
        library.removeHandler(caplog.handler)
    assert status == 0
    assert "\x1b" not in text + "".join(caplog.messages)
    assert r"\x1b[2Jfile" in text
    assert r"has no place for \x1b[2Jtensor" in text


def test_a_tilde_that_no_shell_has_expanded(command, source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command("~/dense", "~/out")[0] == 0
    assert (tmp_path / "out/model.safetensors").is_file()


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
        (lambda path: (path / "model.safetensors").unlink(), (), 2, "there are no weights"),
        (lambda path: (path / "vocab.txt").symlink_to("gone"), (), 2, "vocab.txt is missing"),
        (lambda path: llama().double().save_pretrained(path), (), 2, "float64"),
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
