"""`fpx compile --checkpoint`."""

import json
import struct

import pytest
import torch
from safetensors.torch import save_file
from support.cache_entries import run_child, store
from support.hub_models import mixtral
from torch import nn

import torch_fpx_backend
from torch_fpx_backend._cli.checkpoint_layers import Layer, read_layers
from torch_fpx_backend._integrations.stored import as_stored
from torch_fpx_backend._native import core

COMPILE = ("compile", "--arch", "gfx1100", "--checkpoint")
LAYERS = {Layer("fp6_e3m2", 48, 200, True), Layer("nvfp4", 16, 128, False)}


@pytest.fixture
def model():
    shared = nn.Linear(200, 48)
    model = nn.Sequential(shared, nn.Linear(128, 16, bias=False), shared, nn.LayerNorm(8))
    model.to(torch.bfloat16)
    torch_fpx_backend.quantize_(model[:1], "fp6_e3m2")
    torch_fpx_backend.quantize_(model[1:2], "nvfp4")
    return model


def write(path, layer=(), scales=(), version="1"):
    """A header alone, for one layer."""
    layer = {"format": "fp6_e3m2", "in_features": 256, "layout": core.LAYOUT_VERSION, **dict(layer)}
    contents = json.dumps({"layers": {"\x1b[2J": layer}})
    header = {
        "__metadata__": {"fpx_version": version, "fpx_contents": contents},
        "\x1b[2J.scales": {"dtype": "I32", "shape": [32], "data_offsets": [0, 0], **dict(scales)},
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)


def test_a_saved_model(model, tmp_path):
    (tmp_path / "unet").mkdir()
    torch_fpx_backend.save(model, tmp_path / "unet/model.safetensors")
    save_file({"weight": torch.zeros(999)}, tmp_path / "vae.safetensors")
    for path in (tmp_path / "unet/model.safetensors", tmp_path):
        layers, dtype, _ = read_layers(path)
        assert (len(layers), set(layers), dtype) == (3, LAYERS, "bfloat16")


@pytest.mark.parametrize("rename", [dict, as_stored], ids=["state dict", "save_pretrained"])
def test_shards(model, tmp_path, rename):
    tensors = {name: tensor.clone() for name, tensor in rename(model.state_dict()).items()}
    shards = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: tensors[n] for n in tensors if shards[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert set(read_layers(tmp_path).layers) == LAYERS


def test_it_asks_for_every_kernel_of_every_layer(fpx, model, tmp_path):
    torch_fpx_backend.save(model, tmp_path / "model.safetensors")
    problems = [core.Problem(f, "bfloat16", k, [(n, bias)]) for f, n, k, bias, _ in LAYERS]
    keys = {store(s).stem for p in problems for s in core.emit_all(p, core.Target("gfx1100"))}
    status, output, _ = fpx(*COMPILE, tmp_path / "model.safetensors")
    heading, *rows = output.splitlines()
    assert (status, heading) == (0, f"3 layers in bfloat16: {len(keys)} kernels")
    assert {tuple(row.split()[:2]) for row in rows} == {(key, "cached") for key in keys}


def test_the_other_kinds(fpx, tmp_path):
    experts = mixtral().model.layers[0].mlp.experts
    convolutions = (nn.Conv2d(32, 8, 3), nn.Conv2d(64, 8, 1))
    model = nn.Sequential(experts, nn.Embedding(9, 40), *convolutions).half()
    torch_fpx_backend.quantize_(model, "int8", include=["experts", "embedding", "conv"])
    torch_fpx_backend.save(model, path := tmp_path / "model.safetensors")
    target = core.Target("gfx1100")
    table, wide, pointwise, strided = (
        core.Problem("int8", "float16", k, [(n, bias)])
        for n, k, bias in ((9, 40, False), (8, 288, False), (8, 64, True), (8, 64, False))
    )
    sources = [core.emit_gather(table, target), *core.emit_all(pointwise, target)]
    sources += [core.emit_dequantize(each, target) for each in (wide, strided)]
    keys = {store(source).stem for source in sources}
    status, output, _ = fpx(*COMPILE, path)
    _, *rows, note = output.splitlines()
    assert (status, {row.split()[0] for row in rows}) == (0, keys)
    assert note.startswith("The experts were left out")

    torch_fpx_backend.save(experts, path)
    status, _, errors = fpx(*COMPILE, path)
    assert (status, "build them with --model" in errors) == (2, True)


def test_it_compiles_without_torch(cache, tmp_path):
    write(tmp_path / "file")
    code = (
        "from torch_fpx_backend._cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    )
    output, errors = run_child(code, *COMPILE, tmp_path / "file", "--dtype", "float32")
    assert (output.splitlines()[-1], errors) == ("False", [])
    problem = core.Problem("fp6_e3m2", "float32", 256, [(32, False)])
    assert all(map(core.is_cached, core.emit_all(problem, core.Target("gfx1100"))))


def test_kernels_that_do_not_fit_the_cache_are_a_failure(fpx, tmp_path, monkeypatch):
    write(tmp_path / "file")
    monkeypatch.setenv("FPX_CACHE_MAX_SIZE", "1k")
    monkeypatch.setenv("FPX_COMPILE_WORKERS", "0")
    status, _, errors = fpx(*COMPILE, tmp_path / "file", "--dtype", "float32")
    assert (status, "FPX_CACHE_MAX_SIZE" in errors) == (1, True)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "no layer in fpx's own format"),
        (lambda path: save_file({"weight": torch.zeros(1)}, path), "fpx.load_"),
        (lambda path: path.write_bytes(b""), "not safetensors"),
        (lambda path: path.write_bytes(b"\xff" * 100), "not safetensors"),
        (lambda path: path.write_bytes(struct.pack("<Q", 2) + b"[]"), "not a JSON object"),
        (lambda path: path.write_bytes(struct.pack("<Q", 10**5) + b"[" * 10**5), "recursion"),
        (lambda path: write(path, version="3"), "version 3"),
        (lambda path: write(path, {"layout": 99}), "layout 99"),
        (lambda path: write(path, {"format": "fp6\n#include </etc/hosts>"}), "unknown format"),
        (lambda path: write(path, {"format": "\ud800"}), "unknown format"),
        (lambda path: write(path, {"in_features": "1; evil()"}), "must be of type int"),
        (lambda path: write(path, {"in_features": 2**70}), "not a layer's sizes"),
        (lambda path: write(path, scales={"shape": [-1]}), "no valid dtype, shape"),
        (lambda path: write(path, scales={"shape": None}), "no valid dtype, shape"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(fpx, cache, tmp_path, make, cause):
    make(tmp_path / "file")
    status, output, errors = fpx(*COMPILE, tmp_path / "file")
    assert (status, output, cache.exists()) == (2, "", False)
    assert errors[:-1].isprintable()
    assert str(tmp_path / "file") in errors
    assert cause in errors


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"quantization_config": {"quant_method": "fpx", "version": 3}}', "fpx version 3"),
        ('{"quantization_config": ', "config.json is not valid JSON"),
        ('{"quantization_config": []}', "'quantization_config' must be of type dict"),
    ],
)
def test_a_components_config_is_checked(fpx, cache, model, tmp_path, config, cause):
    unet = tmp_path / "pipeline/unet"
    unet.mkdir(parents=True)
    (unet / "config.json").write_text(config)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(as_stored(tensors), unet / "model.safetensors")
    for path in (unet.parent, unet, unet / "model.safetensors"):
        status, output, errors = fpx(*COMPILE, path)
        assert (status, output, cache.exists()) == (2, "", False)
        assert cause in errors

    # A bare state dict does not belong to the config that lies beside it.
    save_file(tensors, unet / "model.safetensors")
    assert set(read_layers(unet).layers) == LAYERS


def test_the_config_beside_an_index_counts_for_shards_in_a_folder_below(model, tmp_path):
    (tmp_path / "shards").mkdir()
    tensors = as_stored({name: tensor.clone() for name, tensor in model.state_dict().items()})
    save_file(tensors, tmp_path / "shards/1.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "shards/1.safetensors")}))
    assert set(read_layers(index).layers) == LAYERS
    newer = {"quantization_config": {"quant_method": "fpx", "version": 3}}
    (tmp_path / "config.json").write_text(json.dumps(newer))
    for path in (tmp_path, index):
        with pytest.raises(ValueError, match="fpx version 3"):
            read_layers(path)


def test_an_index_cannot_leave_its_folder(fpx, tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"a": "../file"}}))
    assert "outside its folder" in fpx(*COMPILE, tmp_path / "index.json")[2]
