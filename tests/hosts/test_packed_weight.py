"""The weight from `pack`, as the parameter of a module that knows nothing of it."""

import copy
import io
import logging
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import accelerate
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_fpx_backend as fpx
from torch_fpx_backend._weight.owners import _warn_of_write

MODES = [torch.enable_grad, torch.inference_mode]
PACKED_BYTES = 32 * 128 * 6 // 8 + 32 * 4


def host(device="cpu", format="fp6_e2m3"):
    layer = nn.Linear(128, 32, device=device)
    layer.weight = nn.Parameter(fpx.pack(layer.weight, format), requires_grad=False)
    return layer


def assert_runs_packed(layer, values, caplog):
    x = torch.randn(3, 128).to(layer.bias)
    assert isinstance(layer.weight, nn.Parameter)
    assert layer.weight.nbytes == PACKED_BYTES
    with caplog.at_level(logging.INFO, "torch_fpx_backend.weight"), torch.no_grad():
        caplog.clear()
        out = layer(x)
    assert "dequantizes" not in caplog.text
    expected = x.double() @ values.to(x.device, torch.float64).T + layer.bias.double()
    assert_close(out, expected.to(x.dtype))


def test_pack_rounds_as_quantize_does(device):
    layer = nn.Linear(200, 24, device=device, dtype=torch.float16)
    weight = fpx.pack(layer.weight, "int4", group_size=32, search=True)
    fpx.quantize_(layer, "int4", group_size=32, search=True)
    assert (weight.shape, weight.dtype, weight.device) == ((24, 200), torch.half, layer.bias.device)
    assert type(fpx.dequantize(weight)) is torch.Tensor
    assert torch.equal(fpx.dequantize(weight, torch.float32), layer.dequantize(torch.float32))


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (nn.Linear(8, 8), "takes a tensor, not Linear"),
        (torch.ones(8), r"shape \[8\]"),
        (torch.ones(0, 8), "non-empty"),
        (torch.ones(8, 8).double(), "unsupported dtype"),
        (torch.ones(8, 8, device="meta"), "meta"),
        (torch.full((8, 8), torch.nan), "NaN or Inf"),
    ],
)
def test_pack_refuses(weight, cause):
    with pytest.raises(ValueError, match=cause):
        fpx.pack(weight)


def through_a_file(thing, weights_only):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def reloaded(layer, assign):
    other = nn.Linear(128, 32, device="meta").requires_grad_(False) if assign else host()
    other.load_state_dict(through_a_file(layer.state_dict(), True), assign=assign)
    return other


def swapped_out_and_in(layer):
    for device in ("cpu", layer.bias.device):
        for parameter in layer.parameters():
            parameter.data = parameter.data.to(device, copy=True)
    return layer


MOVES = {
    "half": lambda layer: layer.half(),
    "there and back": lambda layer: layer.to("cpu", torch.bfloat16).to(layer.bias.device).half(),
    "no move": lambda layer: layer.to(layer.bias.device),
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: through_a_file(layer, False),
    "state dict": lambda layer: reloaded(layer, False),
    "assigned state dict": lambda layer: reloaded(layer, True),
    "data": swapped_out_and_in,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("move", MOVES)
def test_it_stays_packed(move, mode, device, caplog):
    with mode():
        layer = host(device)
        values = fpx.dequantize(layer.weight)
        assert_runs_packed(MOVES[move](layer), values, caplog)


def test_accelerate_offloads_it_packed(device):
    layer, x = host(), torch.randn(3, 128)
    expected, sizes = layer(x), []
    layer.forward = lambda x: (sizes.append(layer.weight.nbytes), nn.Linear.forward(layer, x))[1]
    accelerate.cpu_offload(layer, device)
    for _ in range(2):
        assert_close(layer(x.to(device)).cpu(), expected)
        assert layer.weight.is_meta
    assert sizes == [PACKED_BYTES] * 2


def test_it_is_pinned_packed(gpu):
    weight = fpx.pack(torch.randn(32, 128))
    pinned = weight.pin_memory()
    assert (weight.is_pinned(), pinned.is_pinned(), pinned.nbytes) == (False, True, PACKED_BYTES)
    assert torch.equal(fpx.dequantize(pinned.to(gpu, non_blocking=True)).cpu(), weight + 0)


def test_compiled_code_brings_it_to_the_gpu_packed(gpu, fresh_dynamo):
    weight, x = fpx.pack(torch.randn(32, 128).half()), torch.randn(3, 128).to(gpu, torch.half)

    def run(x):
        return fpx.linear(x, weight.to(x.device))

    assert_close(torch.compile(run, backend="fpx", options={"strict": True})(x), run(x))


@pytest.mark.slow
def test_torch_load_needs_only_the_import(tmp_path):
    torch.save(host().state_dict(), tmp_path / "state.pt")
    code = "import torch_fpx_backend, torch; print(torch.load('state.pt')['weight'].nbytes)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert int(printed) == PACKED_BYTES


def test_a_layers_own_weight_can_be_held_and_cast(caplog):
    layer = nn.Linear(128, 32)
    fpx.quantize_(layer)
    other = nn.Linear(128, 32)
    other.weight = nn.Parameter(layer.weight, requires_grad=False)
    assert_runs_packed(other.half(), layer.dequantize(), caplog)
    assert layer.weight.dtype == torch.float32


@pytest.mark.parametrize("packing", MODES)
@pytest.mark.parametrize("reading", MODES)
@pytest.mark.parametrize(
    "view",
    [lambda w: w[4:9], lambda w: w.chunk(2)[1], lambda w: w.view(-1)[3:], lambda w: w.T[1]],
    ids=["slice", "chunk", "view", "transposed"],
)
def test_a_view_is_read_in_any_mode(view, reading, packing):
    with packing():
        weights = [host().weight, fpx.pack(torch.randn(32, 128), "fp6_e2m3")]
    for weight in weights:
        with reading():
            assert torch.equal(view(weight) + 0, view(fpx.dequantize(weight)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cast_is_a_copy_that_can_be_written(mode, warnings):
    layer = nn.Linear(128, 32)
    fpx.quantize_(layer)
    before = layer.dequantize()
    with mode():
        added, scaled = layer.weight.half(), layer.weight.to(copy=True)
        added += 1
        scaled *= 2
        assert torch.equal(added, before.half() + 1)
        assert torch.equal(scaled, before * 2)
        assert type(layer.weight.data.half()) is type(layer.weight.detach().half()) is torch.Tensor
    assert torch.equal(layer.dequantize(), before)
    assert not warnings()


@pytest.mark.slow
def test_compiled_code_can_write_to_a_cast(fresh_dynamo):
    layer, x = nn.Linear(128, 32), torch.randint(-1, 2, (3, 128)).half()
    layer.weight.data = torch.randint(-4, 5, (32, 128)).float().index_fill(1, torch.tensor(0), 7.5)
    fpx.quantize_(layer)  # Every value and sum is exact.

    def run(x):
        added, earlier = layer.weight.half(), layer.weight.half()
        added.add_(1)
        layer.weight.mul_(2)
        return nn.functional.linear(x, added), nn.functional.linear(x, earlier)

    for each in (run, torch.compile(run, backend="fpx")):
        values = layer.dequantize().half()
        with torch.no_grad():
            assert_close(each(x), (x @ (values + 1).T, x @ values.T))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_merge_is_exact_and_its_backup_packs_the_weight_again(mode, device, caplog):
    layer, change = host(device), torch.randn(32, 128, device=device) * 1e-4
    values, x = fpx.dequantize(layer.weight), torch.randn(3, 128, device=device)
    _warn_of_write.cache_clear()
    with mode():
        backup = layer.weight.to("cpu", copy=True)
        layer.weight += change
        assert "is now dense" in caplog.text
        layer.cpu().to(device)
        assert torch.equal(fpx.dequantize(layer.weight), values + change)
        assert_close(layer(x), nn.functional.linear(x, values + change, layer.bias))
        layer.weight.copy_(backup)
    assert_runs_packed(layer, values, caplog)


@pytest.mark.parametrize("other", [lambda: nn.Linear(128, 32), lambda: host(format="nvfp4")])
def test_other_weights_are_loaded_with_their_values(other):
    layer, other = host(), other()
    layer.load_state_dict(other.state_dict())
    assert torch.equal(copy.deepcopy(layer).weight, other.weight + 0)


def test_the_backend_lowers_it(device, fresh_dynamo):
    model, x = nn.Sequential(host(device), nn.GELU()).half(), torch.randn(3, 128).to(device).half()
    with torch.no_grad():
        (record,) = fpx.explain(model, x).linears
    assert (record.name, record.lowered, record.fusions) == ("0", True, ("bias", "gelu"))


def snippets(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def test_the_manuals_example_runs():
    exec(snippets("packed-weights.md")[0], names := {})
    assert names["adapted"].shape == names["plain"].shape == (256, 2048)


@pytest.mark.parametrize("recipe", [0, 1], ids=["A1111", "SD.Next"])
def test_a_recipe_packs_each_checkpoint_that_its_host_loads(recipe, monkeypatch, caplog):
    callbacks, unet = [], nn.Linear(128, 32)
    registry, shared = Namespace(on_model_loaded=callbacks.append), Namespace(opts=Namespace())
    monkeypatch.setitem(sys.modules, "modules", Namespace(script_callbacks=registry, shared=shared))
    exec(snippets("web-uis.md")[recipe], {})
    for checkpoint in (nn.Linear(128, 32), nn.Linear(128, 32)):
        unet.load_state_dict(checkpoint.state_dict())
        for callback in callbacks * 2:  # Loading a VAE calls them too.
            callback(Namespace(unet=unet, model=Namespace(diffusion_model=unet)))
        assert_runs_packed(unet, fpx.dequantize(fpx.pack(checkpoint.weight)), caplog)
