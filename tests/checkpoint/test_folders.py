"""Folders as users have them: copied from a Mac, or written over an earlier save."""

import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support.checkpoint_files import contents, refused, write_shards
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._checkpoint import files
from torch_fpx_backend._cli.checkpoint_layers import Layer, read_layers


def make(format=None):
    model = nn.Sequential(nn.Linear(8, 4))
    if format:
        fpx.quantize_(model, format)
    return model


def save_pretrained(model, folder, is_sharded, stem="model"):
    """As the libraries do, it leaves the files of another kind of save."""
    tensors = {k.replace("_extra_state", "weight"): v for k, v in model.state_dict().items()}
    if is_sharded:
        write_shards(folder, tensors, stem)
    else:
        save_file(tensors, folder / f"{stem}.safetensors")
    config = {"quantization_config": {"quant_method": "fpx"}} if "0.codes" in tensors else {}
    (folder / "config.json").write_text(json.dumps(config))


def check_opens(folder, saved):
    fpx.load_(model := make(), folder)
    assert contents(model) == contents(saved)
    if isinstance(saved[0], fpx.FpxLinear):
        assert read_layers(folder).layers == [Layer(saved[0].format, 4, 8, True)]


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("stem", ["model", "flux"])
def test_hidden_files_and_stray_shards_do_not_count(stem, is_sharded, tmp_path):
    save_pretrained(saved := make("int8"), tmp_path, is_sharded, stem)
    for file in [*tmp_path.iterdir()]:
        (tmp_path / f"._{file.name}").write_bytes(b"\0\5\26\7" + bytes(40))
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache/model.safetensors").touch()
    (tmp_path / f"{stem}-00002-of-00009.safetensors").touch()
    check_opens(tmp_path, saved)


@pytest.mark.parametrize("stem", ["model", "flux"])
def test_an_index_whose_shards_are_gone(stem, tmp_path):
    save_pretrained(make("fp6"), tmp_path, True, stem)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    with refused(model := make(), "no such file"):
        fpx.load_(model, tmp_path)
    save_pretrained(saved := make("int8"), tmp_path, False, stem)
    check_opens(tmp_path, saved)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(("old", "new"), [(None, "int8"), ("int8", None)])
def test_the_config_tells_which_save_was_the_last(old, new, is_sharded, tmp_path):
    save_pretrained(make(old), tmp_path, not is_sharded)
    save_pretrained(saved := make(new), tmp_path, is_sharded)
    check_opens(tmp_path, saved)


def test_two_quantized_saves(tmp_path):
    """Only a single file that is older than the shards is surely the earlier save."""
    save_pretrained(sharded := make("fp6"), tmp_path, True)
    save_pretrained(make("int8"), tmp_path, False)
    file, index = tmp_path / "model.safetensors", tmp_path / "model.safetensors.index.json"
    os.utime(index, (1, 1))
    with refused(model := make(), "pass the path of one"):
        fpx.load_(model, tmp_path)
    os.utime(file, (0, 0))
    check_opens(tmp_path, sharded)

    fpx.save(make("int8"), tmp_path / "other")
    os.utime((tmp_path / "other").replace(file), (0, 0))
    with refused(model := make(), "pass the path of one"):
        fpx.load_(model, tmp_path)


def test_a_download_that_is_not_whole_is_not_replaced_by_an_older_save(tmp_path):
    save_pretrained(make(), tmp_path, False)
    save_pretrained(make("int8"), tmp_path, True)
    (tmp_path / "model-1.safetensors").unlink()
    with refused(model := make(), "model-1.safetensors: there is no such file"):
        fpx.load_(model, tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(b"version 1\noid sha256:" + bytes(99))
    with refused(model := make(), "is a Git LFS pointer, not the weights"):
        fpx.load_(model, tmp_path)


def test_a_file_that_is_replaced_during_the_load(tmp_path, monkeypatch):
    """Both formats have codes of one shape, so the old header would fit the new tensors."""
    fpx.save(make("fp6_e2m3"), path := tmp_path / "model.safetensors")

    def replace_and_open(*arguments):
        fpx.save(make("fp6_e3m2"), path)
        return safe_open(*arguments)

    monkeypatch.setattr(files, "safe_open", replace_and_open)
    with refused(model := make(), "changed while it was being opened"):
        fpx.load_(model, path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fpx.save(saved := make("int8"), "~/model.safetensors")
    fpx.load_(model := make(), "~")
    assert contents(model) == contents(saved)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_save_clears_what_a_killed_one_left(tmp_path):
    (left := tmp_path / ".fpx-0123456789abcdef.partial").mkdir()
    torch.save(torch.ones(1), left / "new")
    fpx.save(make(), tmp_path / "model.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
