"""Version 1 opens in every release. If one of these fails, mend the code: never the files."""

import functools
import hashlib
import json
import shutil

import diffusers
import pytest
import torch
import transformers
from frozen import reader
from frozen.samples import FOLDER, SAMPLES, Weight
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._cli.checkpoint_layers import read_layers
from torch_fpx_backend._native import core

LIBRARY_CLASSES = {
    "llama": transformers.AutoModelForCausalLM,
    "gpt2": transformers.AutoModelForCausalLM,
    "flux": diffusers.FluxTransformer2DModel,
}
SAFETENSORS = [name for name in SAMPLES if not name.endswith(".pt")]


@functools.cache
def expected(name):
    return SAMPLES[name].contents()


def check_model(model, name):
    weights, tensors = expected(name)
    layers = {key: m for key, m in model.named_modules() if isinstance(m, fpx.FpxLinear)}
    assert {key: layer.format for key, layer in layers.items()} == SAMPLES[name].formats
    for key, layer in layers.items():
        weights[key].check(layer.dequantize(torch.float32).cpu())
    found = dict([*model.named_parameters(), *model.named_buffers()])
    found = {key: found[key].cpu() for key in tensors}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    for key, layer in layers.items():
        packed = weights[key].layer(torch.float32)
        assert torch.equal(layer.codes.cpu(), packed.codes)
        assert torch.equal(layer.scales.cpu(), packed.scales)


def test_no_file_has_changed():
    lines = FOLDER.with_suffix(".sha256").read_text().splitlines()
    files = filter(lambda path: path.is_file(), FOLDER.rglob("*"))
    assert {
        str(file.relative_to(FOLDER.parent)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    } == dict(line.split()[::-1] for line in lines)
    assert {path.name for path in FOLDER.iterdir()} == SAMPLES.keys()


def test_each_kind_of_format_has_a_sample():
    def kinds(formats):
        return (
            {format.element for format in formats},
            {
                (
                    format.scale_type,
                    format.zero_kind,
                    format.zero_type in ("int4", "int8") and format.zero_type,
                )
                for format in formats
            },
            {format.group_size for format in formats},
        )

    names = {format for sample in SAMPLES.values() for format in sample.formats.values()}
    assert kinds([*map(core.find_format, names)]) == kinds(core.all_formats())
    assert names >= {format.name for format in core.formats()}


@pytest.mark.parametrize("name", SAFETENSORS)
def test_load_opens_it(name):
    with torch.device("meta"):
        model = SAMPLES[name].build()
    fpx.load_(model, FOLDER / name)
    check_model(model, name)


@pytest.mark.parametrize("name", LIBRARY_CLASSES)
def test_from_pretrained_opens_it(name):
    model, info = LIBRARY_CLASSES[name].from_pretrained(
        FOLDER / name, dtype=SAMPLES[name].build().dtype, output_loading_info=True
    )
    assert not any(info.values())
    check_model(model, name)


@pytest.mark.parametrize(
    ("name", "read"), [("state_dict.pt", torch.load), ("state_dict.safetensors", load_file)]
)
@pytest.mark.parametrize("in_default_format", [False, True])
def test_load_state_dict_opens_it(name, read, in_default_format):
    model = SAMPLES[name].build()
    for layer, format in SAMPLES[name].formats.items():
        fpx.quantize_(model.get_submodule(layer), *([] if in_default_format else [format]))
    model.load_state_dict(read(FOLDER / name))
    check_model(model, name)


def test_a_pickled_module_opens_and_runs(device):
    with torch.serialization.safe_globals([fpx.FpxLinear, nn.Linear, nn.ReLU, nn.Sequential]):
        model = torch.load(FOLDER / "module.pt", map_location=device)
    check_model(model, "module.pt")
    x = torch.randn(2, 131, dtype=torch.bfloat16, device=device)
    assert model[0].weight.dtype == x.dtype
    assert torch.equal(model(x), SAMPLES["module.pt"].model().to(device)(x))


@pytest.mark.parametrize("name", SAFETENSORS)
def test_the_command_line_finds_its_layers(name):
    assert {layer[:3] for layer in read_layers(FOLDER / name).layers} == {
        (weight.format, *weight.values.shape) for weight in expected(name)[0].values()
    }


@pytest.mark.parametrize("name", SAFETENSORS)
def test_a_reader_from_the_manual_opens_it(name):
    found = {k: torch.tensor(v) for k, v in reader.read_checkpoint(FOLDER / name).items()}
    weights, tensors = expected(name)
    for layer, weight in weights.items():
        weight.check(found.pop(f"{layer}.weight"))
    for key, tensor in tensors.items():
        assert torch.equal(found.pop(key).float(), tensor.float()), key
    is_shared = name == "shared.safetensors"
    assert [*found] == (["head.weight", "second.bias", "second.weight"] if is_shared else [])


def test_that_reader_reads_every_format_that_we_write():
    for format in core.all_formats():
        weight = Weight("any", format.name, (2, 150))
        layer = weight.layer(torch.float32)
        found = reader.read_weight(layer.codes.numpy(), layer.scales.numpy(), format.name, 150)
        weight.check(torch.tensor(found))


def our_part_of(path):
    """All that the version defines. The rest is up to safetensors, torch or the model's library."""
    ours, tensors = {}, {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        if file.suffix == ".safetensors":
            tensors |= load_file(file)
            with safe_open(file, "pt") as opened:
                ours |= {k: v for k, v in (opened.metadata() or {}).items() if "fpx" in k}
        elif isinstance(stored := torch.load(file, weights_only=False), dict):
            tensors = stored
        else:
            tensors = stored.state_dict()
            attributes = vars(stored[0]).keys() - vars(nn.Module()).keys()
            ours = {key: getattr(stored[0], key) for key in attributes}
    if path.is_dir():
        config = json.loads((path / "config.json").read_text())
        ours = {key: config.get(key) for key in ("quantization_config", "transformers_weights")}
    return ours, {
        key: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist())
        for key, tensor in tensors.items()
    }


@pytest.mark.parametrize("name", SAMPLES)
def test_we_still_write_the_same_bytes(name, tmp_path):
    SAMPLES[name].write(SAMPLES[name].model(), tmp_path / name)
    written, frozen = our_part_of(tmp_path / name), our_part_of(FOLDER / name)
    assert written[0] == frozen[0]
    assert written[1].keys() == frozen[1].keys()
    assert [key for key in frozen[1] if written[1][key] != frozen[1][key]] == []


def changed_copy(name, folder, old, new):
    """Each version is text of a fixed length, so the files stay well-formed."""
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    path = folder / name
    files = [f for f in (path.iterdir() if path.is_dir() else [path]) if old in f.read_bytes()]
    assert files
    for file in files:
        file.write_bytes(file.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize(
    ("name", "mark", "kind"),
    [
        ("shared.safetensors", b'"fpx_version":"', "version"),
        ("shared.safetensors", b'layout\\": ', "layout"),
        ("state_dict.safetensors", b"layout=", "layout"),
        *((name, b'"version": ', "version") for name in ("llama", "flux")),
        *((name, b'"layout": ', "layout") for name in ("llama", "flux")),
        *((name, b"layout=", "layout") for name in ("llama", "flux")),
    ],
)
def test_a_newer_checkpoint_is_refused(name, mark, kind, tmp_path):
    path = changed_copy(name, tmp_path, mark + b"1", mark + b"3")
    refusal = f"{kind} 3, and this release reads {kind} 1( or 2)?. A newer checkpoint needs a newer"
    with pytest.raises(ValueError, match=refusal):
        fpx.load_(SAMPLES[name].build(), path, strict=False)
    with pytest.raises(ValueError, match=refusal):
        read_layers(path)
    if name in LIBRARY_CLASSES:
        with pytest.raises(ValueError, match=refusal):
            LIBRARY_CLASSES[name].from_pretrained(path)


def test_a_newer_state_dict_or_pickle_is_refused(tmp_path):
    model = SAMPLES["module.pt"].model()
    path = changed_copy("state_dict.safetensors", tmp_path, b"layout=1", b"layout=2")
    with pytest.raises(ValueError, match="state dict has 'fp6_e3m2 K=131 layout=2'"):
        model.load_state_dict(load_file(path))
    model[0]._layout_version = 2
    torch.save(model, tmp_path / "newer.pt")
    with pytest.raises(ValueError, match="layout 2, and this release reads layout 1"):
        torch.load(tmp_path / "newer.pt", weights_only=False)
