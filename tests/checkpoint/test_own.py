"""save, and load_ of what it wrote."""

import json
import os
import resource
import signal

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.checkpoint_files import (
    bare_fp8,
    compressed_nvfp4,
    contents,
    fp8,
    integers,
    mx,
    refused,
)
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._native import find_format


class Net(nn.Module):
    """A tied head, a layer used twice, buffers of each kind, and views of one storage."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 48), nn.Linear(48, 30, False)
        self.head.weight = self.embedding.weight
        self.up, self.down = nn.Linear(48, 136), nn.Linear(136, 48, False)
        self.first = self.second = nn.Linear(48, 48)
        table = torch.randn(3, 48)
        self.register_buffer("shift", table[0])
        self.register_buffer("columns", table.T)
        self.register_buffer("steps", torch.randint(99, ()))
        self.register_buffer("repeated", torch.randn(1).expand(48))
        self.register_buffer("nothing", torch.zeros(0))
        self.register_buffer("frequencies", 1 + torch.arange(48) / 47, persistent=False)

    def forward(self, tokens):
        x = self.first(self.embedding(tokens) * self.frequencies + self.shift)
        return self.head(self.second(self.down(self.up(x).relu())))


def quantized(format="fp6_e3m2", filter_fn=None):
    model = Net()
    fpx.quantize_(model, format, filter_fn)
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    metadata["fpx_contents"] = json.loads(metadata["fpx_contents"])
    change(tensors, metadata)
    save_file(tensors, path, metadata | {"fpx_contents": json.dumps(metadata["fpx_contents"])})


@pytest.mark.parametrize("target", ["plain", "quantized", "meta"])
@pytest.mark.parametrize("format", ["fp6_e3m2", "nvfp4", "mxfp4", "int4", "fp8_e4m3fnuz"])
def test_reloads_bit_for_bit(format, target, device, path):
    saved = quantized(format, lambda _, name: name != "down").to(device, torch.bfloat16)
    fpx.save(saved, path)
    with torch.device("meta" if target == "meta" else device):
        model = (quantized("fp6_e2m3") if target == "quantized" else Net()).bfloat16()
    with device:
        fpx.load_(model, path)
    with path.open("r+b") as file:  # The model must not depend on the mapping.
        file.write(bytes(path.stat().st_size))

    assert contents(model) == contents(saved)
    assert model.head.weight is model.embedding.weight
    assert model.first is model.second
    assert model.up.bias.requires_grad
    tokens = torch.randint(30, (5,), device=device)
    assert torch.equal(model(tokens), saved(tokens))


@pytest.mark.parametrize(
    "make",
    [compressed_nvfp4, mx, bare_fp8, lambda: fp8((128, 128)), lambda: integers(symmetric=False)],
)
def test_another_tools_layer_can_be_saved_beside_its_config(make, tmp_path):
    stored = make()
    saved, model = stored.check(tmp_path), stored.model("meta").layer
    fpx.save(saved, tmp_path / "ours.safetensors")
    fpx.load_(model, tmp_path / "ours.safetensors")
    assert contents(model) == contents(saved)


def test_the_file_is_as_documented(path):
    saved = quantized()
    fpx.save(torch.compile(saved, backend="eager"), path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata.keys() == {"fpx_version", "fpx_contents"}
    assert metadata["fpx_version"] == "1"
    depths = {"up": 48, "down": 136, "first": 48, "second": 48}
    assert json.loads(metadata["fpx_contents"]) == {
        "layers": {
            name: {"format": "fp6_e3m2", "in_features": depth, "layout": 1}
            for name, depth in depths.items()
        },
        "aliases": {"head.weight": "embedding.weight"}
        | {f"second.{name}": f"first.{name}" for name in ("codes", "scales", "bias")},
        "non_persistent": ["frequencies"],
    }
    expected = dict(saved.named_parameters()) | dict(saved.named_buffers())
    torch.testing.assert_close(load_file(path), expected, rtol=0, atol=0)


def test_a_model_with_values_keeps_its_objects_and_dtype(path):
    fpx.save(saved := quantized(), path)
    with torch.inference_mode():
        model = Net().half()
        model.frequencies.zero_()
    layer, bias, calls = model.up, model.up.bias, []
    layer.register_forward_hook(lambda *_: calls.append(1))
    fpx.load_(model, path)
    assert model.up is layer
    assert model.up.bias is bias
    assert torch.equal(bias, saved.up.bias.half())
    assert not model.frequencies.any()
    with torch.no_grad():
        assert layer(torch.ones(48).half()).dtype == layer.weight.dtype == torch.float16
    assert calls == [1]


def test_a_load_in_inference_mode_can_be_trained_through(path):
    fpx.save(saved := quantized(), path)
    with torch.device("meta"), torch.inference_mode():
        fpx.load_(model := Net(), path)
    for net in (saved, model):
        net(torch.arange(4)).sum().backward()
    assert torch.equal(model.embedding.weight.grad, saved.embedding.weight.grad)


def test_a_state_dict_saved_directly(path):
    saved, model = nn.Sequential(nn.Linear(40, 24)), nn.Sequential(nn.Linear(40, 24))
    fpx.quantize_(saved, "fp6_e2m3")
    save_file(saved.state_dict(), path)
    fpx.load_(model, path)
    assert contents(model) == contents(saved)
    model.load_state_dict(load_file(path))


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        if state < 0:
            raise ValueError("a negative count")
        self.count = state


def test_other_modules_extra_state(path):
    def counters(*counts):
        return nn.Sequential(nn.Linear(8, 8), *(Counter(torch.tensor(n)) for n in counts))

    fpx.save(saved := counters(3, 4), path)
    fpx.load_(model := counters(0, 0), path)
    assert contents(model) == contents(saved)
    fpx.save(counters(5, -1), path)
    with refused(model, "a negative count"):
        fpx.load_(model, path)
    with pytest.raises(ValueError, match="_extra_state is a dict"):
        fpx.save(Counter({}), path)


def change_layer(**values):
    return lambda _, metadata: metadata["fpx_contents"]["layers"]["down"].update(values)


def change_tensor(name, change):
    return lambda tensors, _: tensors.update({name: change(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda _, metadata: metadata.update(fpx_version="3"), "version 3.*needs a newer"),
        (lambda _, metadata: metadata.update(fpx_contents=[]), "not a JSON object"),
        (lambda _, m: m["fpx_contents"]["aliases"].update(a="b"), "alias a must stand for"),
        (change_layer(layout=2), "down: it was saved with layout 2"),
        (change_layer(in_features=130), "down: the file has K=130, but the model has K=136"),
        (change_layer(in_features="136"), "'in_features' must be of type int"),
        (change_layer(format="fp9"), "down: .*fp9"),
        (change_layer(format="fp5_e2m2"), "down: .*its codes must be"),
        (change_tensor("down.codes", lambda codes: codes[:, :1]), "its codes must be"),
        (change_tensor("down.codes", lambda codes: codes.char()), "its codes must be"),
        (change_tensor("down.scales", lambda scales: scales[:-1]), "its scales must be"),
        (change_tensor("down.scales", lambda scales: scales.float()), "its scales must be"),
        (change_tensor("down.scales", lambda scales: scales | 0x7F800000), "NaN or Inf"),
        (lambda tensors, _: tensors.pop("down.scales"), "down: it has no scales"),
        (lambda tensors, _: tensors.update({"up.extra": torch.ones(1)}), "may change the result"),
    ],
)
def test_a_damaged_file(change, match, path):
    fpx.save(quantized(), path)
    rewrite(path, change)
    for model in (Net(), quantized()):
        with refused(model, match, path):
            fpx.load_(model, path, strict=False)


@pytest.mark.parametrize(
    "make", [compressed_nvfp4, integers, lambda: integers(symmetric=False), lambda: fp8((128, 128))]
)
def test_nan_inside_the_tiles(make, path):
    stored = make()
    layer, model = stored.check(path.parent), stored.model().layer
    fpx.save(layer, path := path.with_name("ours.safetensors"))
    start = find_format(layer.format).scales_offset
    layer.codes[0, 0, start : start + 4] = torch.tensor(255, dtype=torch.uint8)
    rewrite(path, change_tensor("codes", lambda _: layer.codes))
    with refused(model, "block scales hold NaN", path):
        fpx.load_(model, path)
    with pytest.raises(ValueError, match="block scales hold NaN"):
        fpx.save(layer, path)


def test_our_file_takes_no_other_producer(path):
    fpx.save(quantized(), path)
    fpx.load_(Net(), path, "fpx")
    for options in ({"producer": "comfyui"}, {"swizzled": False}):
        with refused(model := Net(), "fpx wrote this file", path):
            fpx.load_(model, path, **options)


def test_a_failed_write_keeps_the_old_file(path):
    fpx.save(quantized(), path)
    before, model = path.read_bytes(), Net()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            fpx.save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before
    assert [*path.parent.iterdir()] == [path]


def test_permissions_are_the_umasks_or_the_old_files(path):
    umask = os.umask(0o027)
    try:
        fpx.save(Net(), path)
    finally:
        os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o604)
    fpx.save(Net(), path)
    assert path.stat().st_mode & 0o777 == 0o604


def test_what_cannot_be_saved(path):
    sparse, wide = Net(), Net()
    sparse.shift, wide.shift = sparse.shift.to_sparse(), wide.shift.cdouble()
    for model, where, match in (
        (Net().to("meta"), path, "meta device"),
        (sparse, path, "shift is a torch.sparse_coo, not a plain tensor"),
        (wide, path, "complex128"),
        (Net(), path.parent, "must name a file"),
        (Net(), path.parent / "absent" / path.name, "folder that exists"),
    ):
        with pytest.raises(ValueError, match=match):
            fpx.save(model, where)
    assert not any(path.parent.iterdir())
