"""GPTQ, AWQ, bitsandbytes and the rarer formats, in every kind of layer."""

import json
from dataclasses import replace

import pytest
import torch
from support.checkpoint_files import (
    E4M3,
    bit_stream,
    check_layer,
    compressed_tensors_config,
    fp8,
    integers,
    json_tensor,
    modelopt_config,
    mx,
    nvfp4,
    padded,
    refused,
    swizzle,
    write,
)
from support.hub_models import gpt2, llama, mixtral
from support.integer_files import awq, bitsandbytes, gptq, nf4, with_config
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._foreign import packer
from torch_fpx_backend._foreign.bitsandbytes import bitsandbytes_source
from torch_fpx_backend._foreign.codes import join_rows
from torch_fpx_backend._ops import dequantize


def double(rows=37, depth=1152, dtype=torch.half, **options):
    """Its nested blocks end inside rows. In some the peak is below the mean, and in some above."""
    weight = torch.randn(rows, depth)
    weight[:2, :64], weight[-1] = 0, 3 * weight[-1]
    return bitsandbytes(weight.to(dtype), **options)


def compressed_mxfp6():
    config = compressed_tensors_config(type="float", num_bits=6, strategy="group", group_size=32)
    stored = replace(mx("fp6_e2m3", "weight_packed"), config=config)
    return with_config(stored, format="mxfp6-pack-quantized")


def within_words(bits):
    """compressed-tensors 0.14 left the rest of a word empty."""
    stored, count = integers(bits, 32, False, packed=False), 32 // bits

    def words(values):
        fields = padded(values.long() + 2 ** (bits - 1), 1, count)
        return bit_stream(fields.reshape(-1, count), bits, 32).view(len(values), -1)

    stored.parts["weight_packed"] = words(stored.parts.pop("weight"))
    stored.parts["weight_zero_point"] = words(stored.parts["weight_zero_point"].T).T
    return stored


def mxfp8(producer):
    stored = fp8((1, 32), scale_dtype=torch.uint8, size=(40, 80))
    if producer == "modelopt":
        return replace(stored, config=modelopt_config("MXFP8"))
    stored.parts |= {
        "weight": padded(stored.parts["weight"].view(torch.uint8), 32, 32).view(E4M3),
        "weight_scale": swizzle(stored.parts["weight_scale"]),
        "comfy_quant": json_tensor({"format": "mxfp8"}),
    }
    return stored


def int8(producer, scales):
    codes, scales = torch.randint(-128, 128, (40, 96), dtype=torch.int8), torch.rand(scales)
    parts, config = {"weight": codes, "weight_scale": scales}, modelopt_config("W8A16")
    if producer == "comfyui":
        parts, config = parts | {"comfy_quant": json_tensor({"format": "int8_tensorwise"})}, None
    return replace(fp8(), parts=parts, weight=codes * scales.double().view(-1, 1), config=config)


def auto_round(stored, packing):
    config = {"quant_method": "auto-round", "bits": 4, "packing_format": packing}
    return replace(stored, config=config | {"group_size": stored.config["group_size"]})


CASES = {
    **{f"gptq {b} bits": lambda b=b: gptq(b) for b in (2, 3, 4, 8)},
    **{f"gptq {b} bits, version 1": lambda b=b: gptq(b, version=1) for b in (2, 3, 4, 8)},
    "gptq act-order": lambda: gptq(shuffled=True),
    "gptq act-order, a short last group": lambda: gptq(4, 128, depth=320, shuffled=True),
    "gptq rows": lambda: with_config(gptq(group=256), group_size=-1),
    "gptq overrides": lambda: with_config(gptq(8, 64), bits=4, group_size=32, dynamic={".*": {}}),
    "awq": awq,
    "awq without a config": lambda: replace(awq(), config=None),
    "auto-round as gptq": lambda: auto_round(gptq(version=1), "auto_round:auto_gptq"),
    "auto-round as awq": lambda: auto_round(awq(), "auto_round:auto_awq"),
    "nf4": nf4,
    "nf4, double": double,
    "nf4 across rows": lambda: nf4(7, 80, 128),
    **{f"compressed int{b}": lambda b=b: integers(b, 32, False) for b in (2, 3, 5, 6, 7)},
    **{f"compressed int{b} of 0.14": lambda b=b: within_words(b) for b in (3, 5, 6, 7)},
    "compressed mxfp6": compressed_mxfp6,
    "modelopt mxfp8": lambda: mxfp8("modelopt"),
    "comfyui mxfp8": lambda: mxfp8("comfyui"),
    "modelopt int8": lambda: int8("modelopt", 40),
    "comfyui int8": lambda: int8("comfyui", ()),
    "comfyui int8 rows": lambda: int8("comfyui", (40, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_are_unchanged_in_a_linear_and_in_an_embedding(name, device, tmp_path):
    stored = CASES[name]()
    layer = stored.check(tmp_path, device)
    model = nn.ModuleDict({"layer": nn.Embedding(*stored.weight.shape, device=device)})
    fpx.load_(model, tmp_path)
    assert model.layer.format == layer.format
    assert torch.equal(model.layer(torch.arange(5, device=device)), layer.dequantize()[:5])


@pytest.mark.parametrize(
    ("options", "format", "note"),
    [
        ({}, "nf4_dq", ""),
        ({"kind": "fp4", "dtype": torch.bfloat16}, "fp4_bnb_dq", ""),
        ({"dtype": torch.float32}, "nf4_g64_f32", "float16 does not hold"),
        ({"depth": 1088}, "nf4_g64_f32", "no multiple of 128"),
        ({"block": 32}, "nf4_g32_f32", "not 64 long"),
        ({"block": 128}, "nf4_g128_f32", ""),
    ],
)
def test_double_quantization_keeps_every_bit(options, format, note, device, tmp_path):
    stored = double(**options)
    (record,) = fpx.load_(model := stored.model(device), stored.write(tmp_path)).layers
    assert (record.format, bool(record.note)) == (format, bool(note))
    assert note in record.note
    assert torch.equal(model.layer.dequantize().cpu(), stored.weight.float())


@pytest.mark.parametrize("level", [0, 0.123])
def test_a_level_that_we_lack_is_held_as_float32(level, tmp_path):
    stored = double()
    stored.parts["weight.absmax"][3] = 127
    stored.parts["weight.nested_quant_map"] = stored.parts["weight.nested_quant_map"].clone()
    stored.parts["weight.nested_quant_map"][127] = level
    (record,) = fpx.load_(stored.model(), stored.write(tmp_path)).layers
    assert record.format == "nf4_g64_f32"
    assert "level 0" in record.note


def test_compressed_tensors_has_a_scheme_for_embeddings(tmp_path):
    table, groups = integers(3, 64), integers(4, 32).config["config_groups"]
    groups["other"] = table.config["config_groups"]["group_0"] | {"targets": ["Embedding"]}
    model = nn.ModuleDict({"layer": nn.Embedding(*table.weight.shape)})
    fpx.load_(model, with_config(table, config_groups=groups).write(tmp_path))
    assert torch.equal(model.layer.weight.double(), table.weight)


class Router(nn.Module):
    def __init__(self, depth, rows, _):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, depth))


@pytest.mark.parametrize(
    ("make", "kind", "note"),
    [
        (lambda: gptq(group=8), nn.Linear, "groups of 8"),
        (lambda: nf4(5, 27), nn.Linear, "groups of 1"),
        (lambda: integers(4, 24, False, depth=96), nn.Linear, "groups of 24"),
        (nvfp4, Router, "a Router cannot be quantized"),
    ],
)
def test_what_no_format_holds_is_loaded_dense_and_reported(make, kind, note, tmp_path, caplog):
    stored = make()
    model = nn.ModuleDict({"layer": kind(*stored.weight.shape[::-1], False)})
    report = fpx.load_(model, stored.write(tmp_path))
    assert type(model.layer) is kind
    torch.testing.assert_close(model.layer.weight.double(), stored.weight, rtol=2**-22, atol=0)
    assert report.bytes_after == 4 * stored.weight.numel()
    assert all(note in text for text in (repr(report), caplog.text))


@pytest.mark.parametrize("make", [gptq, awq, nf4, double])
def test_each_tensor_cut_mistyped_missing_or_not_a_number(make, tmp_path):
    stored = make()
    for name, tensor in stored.parts.items():
        damaged = [tensor[:-1], tensor.repeat(2, 2), torch.ones_like(tensor, dtype=torch.bool)]
        if tensor.is_floating_point():
            damaged.append(tensor.index_fill(0, torch.tensor(1), torch.nan))
        # Any bytes of the right number are codes, and without g_idx the groups are in order.
        for part in damaged[: 2 if name == "weight" else None]:
            replace(stored, parts=stored.parts | {name: part}).check_refused(tmp_path, "layer")
        if name != "g_idx":
            rest = {key: part for key, part in stored.parts.items() if key != name}
            replace(stored, parts=rest).check_refused(tmp_path, "layer")
    replace(stored, weight=stored.weight[:-8]).check_refused(tmp_path, "layer: .*the model")


@pytest.mark.parametrize(
    ("make", "config", "match"),
    [
        (gptq, {"bits": 8}, "layer: its qweight .* for int8"),
        (gptq, {"group_size": 64}, "layer: its scales"),
        (gptq, {"checkpoint_format": "marlin"}, "marlin"),
        (gptq, {"rotation": "hadamard"}, "rotation"),
        (awq, {"version": "gemv"}, "gemv"),
        (awq, {"quant_method": "gptq", "version": None}, "layer: its qweight"),
    ],
)
def test_configs_that_contradict_the_tensors_or_cannot_be_obeyed(make, config, match, tmp_path):
    with_config(make(), **config).check_refused(tmp_path, match)


def test_gptqs_zeros_and_groups_are_checked(tmp_path):
    stored = with_config(gptq(version=1), sym=True)
    stored.parts["qzeros"].fill_(0x88888888 - 2**32)
    stored.check_refused(tmp_path, "layer: .*off by one")
    (stored := gptq()).parts["g_idx"][5] = 8
    stored.check_refused(tmp_path, "layer: its g_idx must lie between 0 and 7")
    del (stored := gptq(shuffled=True)).parts["g_idx"]
    stored.check_refused(tmp_path, "layer: .*no g_idx")


def test_an_old_gptq_folder_has_its_config_apart_and_empty_biases(tmp_path):
    stored = gptq()
    (tmp_path / "quantize_config.json").write_text(json.dumps(stored.config))
    stored.parts["bias"] = torch.zeros(32)
    replace(stored, config=None).check(tmp_path)
    stored.parts["bias"] += 1
    stored.check_refused(tmp_path, "layer.bias may change the result")


def write_model(model, layers, folder, dropped=()):
    """`layers` replace the model's own of those names, and its tensors that contain `dropped`."""
    gone = [*dropped, *(f"{name}.weight" for name in layers)]
    state = model.state_dict().items()
    tensors = {key: each.clone() for key, each in state if not any(part in key for part in gone)}
    tensors |= {key: each for name, s in layers.items() for key, each in s.named(name).items()}
    return write(folder, tensors, next(iter(layers.values())).config)


@pytest.mark.parametrize("make", [gptq, nf4])
def test_a_conv1d_is_read_as_its_transpose(make, tmp_path):
    model, name = gpt2(), "transformer.h.0.attn.c_attn"
    depth, rows = model.get_submodule(name).weight.shape
    path = write_model(model, {name: (stored := make(rows=rows, depth=depth))}, tmp_path)
    for _ in range(2):
        fpx.load_(model, path)
        check_layer(model.get_submodule(name), stored.weight)


def expert_layers(model, make):
    count, depth, rows = model.model.layers[0].mlp.experts.down_proj.shape
    shapes = {"w1": (rows, depth), "w3": (rows, depth), "w2": (depth, rows)}
    return {
        f"model.layers.0.block_sparse_moe.experts.{index}.{name}": make(*shape)
        for index in range(count)
        for name, shape in shapes.items()
    }


def check_experts(model, layers):
    stacks = [[each.weight for key, each in layers.items() if key[-1] == n] for n in "132"]
    gate, up, down = map(torch.stack, stacks)
    experts = model.model.layers[0].mlp.experts
    for ours, theirs in (
        (experts.gate_up_proj, torch.cat([gate, up], 1)),
        (experts.down_proj, down),
    ):
        torch.testing.assert_close((ours + 0).double(), theirs, rtol=2**-22, atol=0)


def small_mixtral():
    config = mixtral().config
    config.update({"hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 1})
    return type(mixtral())(config)


@pytest.mark.parametrize(
    ("make", "is_dense"),
    [
        (lambda n, k: gptq(4, 16, n, k), False),
        (lambda n, k: gptq(4, 16, n, k, shuffled=True), True),
        (lambda n, k: replace(nvfp4(n, k), config=modelopt_config("NVFP4")), False),
    ],
)
def test_experts_are_stacked_as_transformers_does(make, is_dense, tmp_path):
    model = small_mixtral()
    layers = expert_layers(model, make)
    report = fpx.load_(model, write_model(model, layers, tmp_path, ["experts"]))
    check_experts(model, layers)
    assert ["dense" in each.format for each in report.layers] == [is_dense] * 2
    del layers[lost := next(name for name in layers if name.endswith("1.w3"))]
    with refused(model, f"has no .*{lost[-12:]}"):
        fpx.load_(model, write_model(model, layers, tmp_path, ["experts"]), strict=False)


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_experts_whose_scales_need_different_formats_share_the_widest(kind, tmp_path):
    def make(rows, depth):
        if kind == "int4":
            return integers(4, 16, False, False, rows, depth)
        config = {"quant_method": "fp8", "weight_block_size": [8, 16]}
        return fp8((8, 16), None, "weight_scale_inv", torch.half, size=(rows, depth), config=config)

    model = small_mixtral()
    layers = expert_layers(model, make)
    last = [*layers.values()][-1]
    name = next(name for name in last.parts if "scale" in name)
    last.parts[name] = last.parts[name].float() * (1 + 2**-12)
    last.weight = last.weight * (1 + 2**-12)
    report = fpx.load_(model, write_model(model, layers, tmp_path, ["experts"]))
    check_experts(model, layers)
    assert {"f32" in each.format for each in report.layers if "down" in each.name} == {True}


def test_experts_keep_their_own_means(tmp_path):
    config = small_mixtral().config
    config.update({"hidden_size": 128, "intermediate_size": 128})
    layers = expert_layers(model := type(mixtral())(config), double)
    report = fpx.load_(model, write_model(model, layers, tmp_path, ["experts"]))
    check_experts(model, layers)
    assert [each.format for each in report.layers] == ["nf4_dq"] * 2


@pytest.mark.parametrize(("rows", "format"), [(12, "nf4_dq"), (10, "nf4_g64_f32")])
def test_tensors_that_are_joined_inside_a_tile(rows, format):
    stored = [double(rows, 128) for _ in range(2)]
    sources = [bitsandbytes_source("layer", each.parts) for each in stored]
    packed = join_rows([each.read(slice(0, rows), "cpu") for each in sources]).pack()
    assert packed.format == format
    values = dequantize(packed.codes, packed.scales.view(torch.int32), format, 128, torch.float32)
    assert torch.equal(values, torch.cat([each.weight for each in stored]).float())


def test_stacked_fp8_experts(tmp_path):
    model, stacks, values = small_mixtral(), {}, {}
    for name, weight in model.named_parameters():
        if "experts" in name:
            each = [fp8((128, 128), size=weight.shape[1:]) for _ in weight]
            stacks[name] = torch.stack([s.parts["weight"] for s in each])
            stacks[f"{name}_scale_inv"] = torch.stack([s.parts["weight_scale"] for s in each])
            values[name] = torch.stack([s.weight for s in each]).float()
    fpx.load_(model, write(tmp_path, model.state_dict() | stacks, {"quant_method": "fp8"}))
    experts = model.model.layers[0].mlp.experts
    assert experts.format == "fp8_e4m3"
    assert all(torch.equal(getattr(experts, k.split(".")[-1]) + 0, v) for k, v in values.items())


def test_a_large_layer_is_packed_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "_BATCH", 1)
    for stored in (
        nf4(600, 80),
        double(600, 384),
        gptq(rows=520),
        gptq(rows=520, shuffled=True),
        nvfp4(520),
    ):
        (tmp_path / "config.json").unlink(missing_ok=True)
        stored.check(tmp_path)


def test_a_tensor_that_the_library_might_drop_is_refused(tmp_path):
    model, stored = llama(), fp8()
    stored.parts["lora_A.weight"] = torch.ones(2, 288)
    with refused(model, r"other\.lora_A\.weight may change the result"):
        fpx.load_(model, write_model(model, {"other": stored}, tmp_path), strict=False)
