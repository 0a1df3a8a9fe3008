"""The parts of the node pack that need no ComfyUI."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import comfyui_models as models
from torch import nn
from torch.testing import assert_close

import torch_fpx_backend as fpx
from torch_fpx_backend._comfyui.files import read_weights
from torch_fpx_backend._comfyui.joining import converted
from torch_fpx_backend._comfyui.layer import PackedLayer
from torch_fpx_backend._comfyui.packing import Packing
from torch_fpx_backend._comfyui.patches import Patch

CPU = torch.device("cpu")
N, K = 48, 128


class Layer(PackedLayer, nn.Linear):
    def __init__(self, weight):
        super().__init__(*weight.shape[::-1], dtype=weight.dtype)
        self.requires_grad_(False).hold(weight, None)

    forward = PackedLayer.forward_comfy_cast_weights


def lora(size_n, size_k, rank, strength=1.0, window=None, alpha=None, size=1.0, dora=None):
    up, down = torch.randn(size_n, rank) / size / 20, torch.randn(rank, size_k) * size / 10
    change = SimpleNamespace(name="lora", weights=(up, down, alpha, None, dora, None))
    return Patch(strength, change, 1.0, window, None)


def merged(patches, weight):
    for patch in patches:
        up, down, alpha, *_ = patch.change.weights
        part = weight.narrow(*patch.window) if patch.window else weight
        part *= patch.base_strength
        part += patch.strength * (alpha or len(down)) / len(down) * up.to(part) @ down.to(part)
    return weight


def error(layer, patches, x):
    weight = merged(patches, fpx.dequantize(layer.weight, torch.float32).double())
    expected = x.double() @ weight.to(x.device).T + layer.bias.to(x.device, torch.float64)
    return (layer(x) - expected).norm() / expected.norm()


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_loras_are_stacked_changed_and_removed(is_offloaded, device):
    layer = Layer(fpx.pack(torch.randn(N, K).half() / 10)).to(CPU if is_offloaded else device)
    x = torch.randn(2, 3, K).to(device, torch.float16)
    whole, rows = lora(N, K, 4, alpha=2.0), lora(16, K, 20, -0.7, (0, 32, 16))
    columns = lora(N, 64, 3, window=(1, 64, 64))
    huge = lora(N, K, 2, size=1e5)  # Its down(x) is past float16's range.
    for patches in (
        [],
        [whole],
        [whole._replace(strength=0.1)],
        [whole, rows, columns],
        [huge],
        [],
    ):
        layer.set_patches(patches, None, [], x.dtype)
        assert not layer.set_patches(patches, None, [], x.dtype)
        assert error(layer, patches, x) < 1e-3
    assert layer.weight.device.type == (CPU if is_offloaded else device).type
    assert sum(each.nbytes for each in layer.state_dict().values()) == N * (K * 6 // 8 + 4 + 2)


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        (lambda: lora(N, K, 4, dora=torch.ones(N, 1)), "it is a DoRA"),
        (lambda: lora(N, K, 4)._replace(base_strength=0.5), "it scales the weight"),
    ],
)
def test_another_patch_is_merged_at_each_call(patch, reason):
    layer, patches = Layer(fpx.pack(torch.randn(N, K))), [lora(N, K, 4), patch()]
    before = fpx.dequantize(layer.weight)
    layer.set_patches(patches, merged, [], torch.float32)
    assert layer.slow_reason == reason
    assert error(layer, patches, torch.randn(3, K)) < 1e-6
    assert torch.equal(fpx.dequantize(layer.weight), before)


def test_code_that_takes_the_weight_gets_the_lora_too():
    layer, patches = Layer(fpx.pack(torch.randn(N, K))), [lora(N, K, 4)]
    layer.set_patches(patches, merged, [], torch.float32)
    (step,) = layer.weight_function
    assert_close(step(layer.weight), merged(patches, fpx.dequantize(layer.weight)))


def test_a_state_dict_has_the_lora_while_comfyui_counts_it_as_merged():
    layer, patches = Layer(fpx.pack(torch.randn(N, K))), [lora(N, K, 4)]
    layer.set_patches(patches, merged, [], torch.float32)
    base = fpx.dequantize(layer.weight)
    assert torch.equal(layer.state_dict()["weight"], base)
    layer.comfy_patched_weights = True
    weight, expected = layer.state_dict()["weight"], merged(patches, base)
    assert weight.nbytes == layer.weight.nbytes
    for each in (weight, nn.Parameter(weight, requires_grad=False)):
        assert_close(each.double(), expected.double())


def test_a_lora_follows_the_dtype_that_the_model_computes_in():
    layer, patches = Layer(fpx.pack(torch.randn(N, K) / 10)), [lora(N, K, 4)]
    for dtype in (torch.bfloat16, torch.float32):
        layer.set_patches(patches, merged, [], dtype)
    assert error(layer, patches, torch.randn(3, K)) < 1e-6


def test_a_lora_for_another_size_is_left_out():
    layer, fitting = Layer(fpx.pack(torch.randn(N, K))), [lora(N, K, 4)]
    layer.set_patches([lora(N, 2 * K, 4), *fitting], merged, [], torch.float32)
    assert (layer.has_misfit, layer.slow_reason) == (True, None)
    assert error(layer, fitting, torch.randn(3, K)) < 1e-6


def test_a_layer_with_a_lora_compiles_to_one_launch(fresh_dynamo):
    layer, x = Layer(fpx.pack(torch.randn(N, K))), torch.randn(3, K)
    layer.set_patches([lora(N, K, 4)], None, [], torch.float32)
    with torch.no_grad():
        assert fpx.explain(layer, x).linears[0].fusions == ("bias", "low rank")


def join_and_swap(tensors):
    tensors["norm"][:] = torch.cat(tensors["norm"].chunk(2)[::-1])
    return {"qk": torch.cat([tensors.pop("q"), tensors.pop("k")]), **tensors}


@pytest.mark.parametrize(
    ("size_n", "formats", "is_packed"),
    [
        (64, ("nvfp4", "nvfp4"), True),
        (64, ("nvfp4", "int8"), False),
        (64, ("int8", None), False),
        (24, ("int8", "int8"), False),
    ],
)
def test_rows_are_joined_and_swapped_with_their_values(size_n, formats, is_packed):
    tensors = {"bias": torch.randn(size_n)}
    for name, format in zip(("q", "k", "norm", "out"), formats * 2, strict=True):
        weight = torch.randn(size_n, 2 * K)
        tensors[name] = fpx.pack(weight, format) if format else weight
    before = {name: each + 0 for name, each in tensors.items()}
    results = converted(tensors, join_and_swap)
    assert_close({name: each + 0 for name, each in tensors.items()}, before, rtol=0, atol=0)
    expected = join_and_swap(before)
    assert_close({name: each + 0 for name, each in results.items()}, expected, rtol=0, atol=0)
    assert results["out"] is tensors["out"]
    assert (results["qk"].nbytes < expected["qk"].nbytes / 3) == is_packed


def test_a_joined_layer_that_lacks_a_part_is_named():
    with pytest.raises(ValueError, match="lacks a part of qk"):
        converted({"q": torch.ones(N, K)}, lambda x: {"qk": torch.cat([x["q"], x["q"] * 0])})


def small_model():
    shapes = {"wide.weight": (128, 256), "narrow.weight": (128, 64), "wide.bias": (128,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def written(kind, folder):
    """The file, and the values that loading it with "auto" should give."""
    tensors, path = small_model(), folder / f"model.{'gguf' if kind == 'gguf' else 'safetensors'}"
    if kind == "gguf":
        return path, models.write_gguf(path, "flux", tensors)
    stored, values = tensors, models.twin(tensors)
    if kind == "scaled fp8":
        stored, values = models.scaled_fp8(tensors)
    elif kind == "fp8":
        stored = {name: each.to(torch.float8_e5m2) for name, each in tensors.items()}
        values = {name: each.float() for name, each in stored.items()}
    save_file(stored, path, {"config": "{}"})
    return path, values


def loaded(path, format):
    packing = Packing([path], format, CPU)
    (state,), (file,) = packing.state_dicts, packing.files
    for name, stored in state.items():
        if (
            stored.dim() == 2
            and (weight := packing.packed(name, stored, torch.float32)) is not None
        ):
            packing.note(stored, Layer(weight))
            state[name] = weight
    return state, file


@pytest.mark.parametrize("format", ["auto", "nvfp4"])
@pytest.mark.parametrize("kind", ["dense", "fp8", "scaled fp8", "gguf"])
def test_a_file_is_packed_saved_and_opened_again(kind, format, tmp_path):
    path, values = written(kind, tmp_path)
    if format != "auto":
        original = read_weights(path, CPU)[0]["wide.weight"] + 0
        values["wide.weight"] = fpx.dequantize(fpx.pack(original, format))
    state, file = loaded(path, format)
    file.save(saved := tmp_path / "saved.safetensors")
    again, file = loaded(saved, "auto")
    for each in (state, again):
        assert each["wide.weight"].nbytes < 128 * 256 * 1.1
        assert_close({name: tensor.float() + 0 for name, tensor in each.items()}, values)
    assert kind == "gguf" or file.metadata["config"] == "{}"

    model = nn.ModuleDict({"wide": nn.Linear(256, 128), "narrow": nn.Linear(64, 128, False)})
    fpx.load_(model, saved)
    assert torch.equal(model.wide.dequantize(), fpx.dequantize(state["wide.weight"]))


def test_a_gguf_text_encoder_gets_its_original_names(tmp_path):
    tensors, originals = models.t5(64, 128, 2, 40)
    values = models.write_gguf(tmp_path / "t5.gguf", "t5encoder", tensors)
    read, _ = read_weights(tmp_path / "t5.gguf", CPU)
    assert_close({k: v + 0 for k, v in read.items()}, {originals[k]: v for k, v in values.items()})
    models.write_gguf(tmp_path / "gemma.gguf", "gemma3", tensors)
    with pytest.raises(ValueError, match="'gemma3' model"):
        read_weights(tmp_path / "gemma.gguf", CPU)


def test_a_weight_with_nan_is_named(tmp_path):
    save_file({"wide.weight": torch.full((128, 128), torch.nan)}, tmp_path / "bad.safetensors")
    with pytest.raises(ValueError, match=r"wide\.weight: .*NaN"):
        loaded(tmp_path / "bad.safetensors", "auto")
