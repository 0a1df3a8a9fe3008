"""Every refusal names the file, holds under strict=False, and leaves the model as it was."""

import json
import logging
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from support.checkpoint_files import (
    E4M3,
    bare_fp8,
    comfy_nvfp4,
    compressed_nvfp4,
    compressed_tensors_config,
    fp8,
    integers,
    json_tensor,
    modelopt_config,
    mx,
    nvfp4,
    quark_config,
    refused,
    write,
)
from torch import nn

import torch_fpx_backend as fpx

KINDS = {
    "nvfp4": lambda: replace(nvfp4(), config=modelopt_config("NVFP4")),
    "compressed nvfp4": compressed_nvfp4,
    "mxfp4": mx,
    "mxfp6": lambda: mx("fp6_e2m3"),
    "fp8": lambda: fp8((1, None), config=modelopt_config("FP8_PER_CHANNEL_PER_TOKEN")),
    "fp8 blocks": lambda: fp8((128, 128), name="weight_scale_inv", config={"quant_method": "fp8"}),
    "int4": lambda: integers(symmetric=False),
}


def with_parts(stored, **parts):
    return replace(stored, parts=stored.parts | parts)


@pytest.mark.parametrize("kind", KINDS)
def test_each_tensor_cut_mistyped_or_missing(kind, tmp_path):
    stored = KINDS[kind]()
    for name, tensor in stored.parts.items():
        damaged = [tensor.flatten().repeat(2)]
        if tensor.dim() == 2:
            damaged += [tensor[:-1], tensor[:, :-1], tensor.T, tensor[None]]
        damaged.append(torch.ones_like(tensor, dtype=torch.int16))
        if name != "weight_shape":  # which only repeats the model's
            rest = {key: part for key, part in stored.parts.items() if key != name}
            replace(stored, parts=rest).check_refused(tmp_path, "layer: ")
        for part in damaged:
            with_parts(stored, **{name: part}).check_refused(tmp_path, "layer: ")


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_another_shape(kind, tmp_path):
    stored = KINDS[kind]()
    for weight in (stored.weight[:-1], stored.weight[:, :-2], stored.weight.T):
        replace(stored, weight=weight).check_refused(tmp_path, "layer: .*the model")


def test_padding_does_not_hide_a_smaller_model(tmp_path):
    stored = comfy_nvfp4(48, 96)
    for weight in (stored.weight[:-1], stored.weight[:, :-2]):
        replace(stored, weight=weight).check_refused(tmp_path, "beyond", producer="comfyui")


@pytest.mark.parametrize("kind", KINDS)
def test_scales_that_are_not_numbers(kind, tmp_path):
    stored = KINDS[kind]()
    for name in [name for name in stored.parts if "scale" in name]:
        for value in (torch.nan, torch.inf):
            scales = stored.parts[name].clone()
            if scales.itemsize == 1:
                scales.view(torch.uint8)[-1, -1] = 255
            else:
                scales.view(-1)[-1] = value
            with_parts(stored, **{name: scales}).check_refused(tmp_path, "layer: .*NaN")


def test_one_block_scale_does_not_serve_a_larger_weight(tmp_path):
    fp8(name="weight_scale_inv").check_refused(tmp_path, r"shape \[1, 1\].* need \[1\] or \[2, 3\]")


def test_a_divisor_of_zero(tmp_path):
    with_parts(compressed_nvfp4(), weight_global_scale=torch.zeros(1)).check_refused(
        tmp_path, "Inf"
    )


@pytest.mark.parametrize(
    "name",
    ["pre_quant_scale", "svdquant_lora_a", "bitmask", "u_input.weight", "weight_scale_3", "bias"],
)
def test_unknown_tensors_under_a_quantized_layer(name, tmp_path):
    stored = with_parts(nvfp4(), **{name: torch.rand(40)})
    stored.check_refused(tmp_path, f"layer.{name} may change the result")


@pytest.mark.parametrize(
    "name", ["0.pre_quant_scale", "0.input_rotation", "R3_q_attn.weight", "shared_input_rotation_8"]
)
def test_known_changes_beside_an_unquantized_layer(name, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8))
    path = write(tmp_path, nn.Sequential(nn.Linear(8, 8)).state_dict() | {name: torch.rand(8)})
    with refused(model, f"{name} may change the result", path):
        fpx.load_(model, path, strict=False)


def test_group_indices(tmp_path):
    stored, in_order = integers(), torch.arange(256, dtype=torch.int32) // 32
    for name in ("weight_g_idx", "g_idx"):
        with_parts(stored, **{name: in_order}).check(tmp_path)
        with_parts(stored, **{name: torch.full_like(in_order, -1)}).check(tmp_path)
        with_parts(stored, **{name: in_order + 1}).check_refused(tmp_path, f"{name} must lie")
    stored.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    stored.check_refused(tmp_path, "no weight_g_idx")


def test_zero_points_where_there_should_be_none(tmp_path):
    for stored, points in ((integers(), torch.ones(44, 8).char()), (mx(), torch.ones(40, 3))):
        with_parts(stored, weight_zero_point=points * 0).check(tmp_path)
        with_parts(stored, weight_zero_point=points).check_refused(tmp_path, "zero.point")


def test_activation_and_cache_scales_are_ignored_aloud(tmp_path, caplog):
    stored = with_parts(nvfp4(), input_scale=torch.tensor(3.0), k_scale=torch.tensor(5.0))
    stored.others["attention.v_scale"] = torch.tensor(7.0)
    with caplog.at_level(logging.INFO, "torch_fpx_backend"):
        stored.check(tmp_path)
    assert "attention.v_scale, layer.input_scale, layer.k_scale: activations" in caplog.text


def transform(location):
    return {"transform_config": {"config_groups": {"R": {"apply": [{"location": location}]}}}}


@pytest.mark.parametrize(
    ("make", "change", "match"),
    [
        (integers, transform("input"), "transform 'R' at run time"),
        (integers, transform("k_cache"), "transform 'R' at run time"),
        (integers, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (integers, {"format": "marlin-24"}, "marlin-24"),
        (integers, {"quant_method": "hqq"}, "quant_method 'hqq'"),
        (integers, {"quant_method": "gptq"}, "the producer is gptq"),
        (integers, {"config_groups": ["Linear"]}, "'config_groups' must be of type dict"),
        (integers, {"config_groups": {"a": {"targets": ["re:("]}}}, "no pattern"),
        (mx, {"algo_config": [{"name": "rotation", "r4": True}]}, "rotation at run time"),
        (mx, {"algo_config": {"name": "svdquant"}}, "svdquant"),
        (mx, {"global_quant_config": {"weight": [{}, {}]}}, "several stages"),
        (mx, quark_config(dtype="mx", mx_element_dtype="fp4"), "dtype 'mx'"),
        (mx, quark_config(dtype="fp4", qscheme="per_group", group_size=0), "must be positive"),
        (fp8, {"quant_method": "fp8", "weight_block_size": [2**70, 128]}, r"below 2\^31"),
        (mx, quark_config(dtype="fp4", qscheme="per_group", group_size=64), "config says blocks"),
        (fp8, quark_config(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=1), "axis 1"),
        (fp8, quark_config(dtype="fp8_e5m2"), "config says fp8_e5m2"),
        (nvfp4, modelopt_config("NVFP4_SVD"), "NVFP4_SVD"),
        (nvfp4, modelopt_config("FP8"), "layer: "),
    ],
)
def test_configs_that_cannot_be_obeyed(make, change, match, tmp_path):
    stored = make()
    replace(stored, config=(stored.config or {}) | change).check_refused(tmp_path, match)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (integers, transform("weight_input") | {"sparsity_config": {"format": "dense"}}),
        (mx, {"algo_config": [{"name": "rotation", "r1": True, "r4": False}, {"name": "awq"}]}),
    ],
)
def test_what_is_folded_into_the_weights_is_fine(make, change, tmp_path):
    stored = make()
    replace(stored, config=stored.config | change).check(tmp_path)


def test_comfyui_marks_that_cannot_be_obeyed(tmp_path):
    rotated = {"format": "nvfp4", "convrot": True}
    for mark, match in (
        (rotated, "convrot"),
        ({"format": "nf4"}, "nf4"),
        ([], "not a JSON object"),
    ):
        with_parts(comfy_nvfp4(), comfy_quant=json_tensor(mark)).check_refused(tmp_path, match)
    header = {"_quantization_metadata": json.dumps({"layers": {"layer": rotated}})}
    replace(comfy_nvfp4(), header=header).check_refused(tmp_path, "convrot", producer="comfyui")


def test_quarks_signed_exponents_are_not_read_as_e8m0(tmp_path):
    stored = replace(mx(), config=None)
    signed = (stored.parts["weight_scale"].int() - 129).byte()
    with_parts(stored, weight_scale=signed).check_refused(tmp_path, "signed exponents")


def test_an_fp8_weight_that_lost_its_scale(tmp_path):
    replace(bare_fp8(), others=fp8().named("other")).check_refused(tmp_path, "no weight_scale")


def test_scales_beside_an_unquantized_weight(tmp_path):
    with_parts(fp8(), weight=torch.randn(136, 288)).check_refused(tmp_path, "not quantized")


def test_an_unknown_packing_is_not_mistaken_for_a_missing_layer(tmp_path):
    stored = replace(nvfp4(), parts={"qweight": torch.zeros(12, 40).int(), "bias": torch.ones(40)})
    model = nn.ModuleDict({"layer": nn.Linear(96, 40)})
    with refused(model, "has layer.qweight but no layer.weight"):
        fpx.load_(model, stored.write(tmp_path), strict=False)


def test_scaled_experts_are_not_simply_cast(tmp_path):
    model = nn.ModuleDict({"experts": nn.ParameterDict({"up": torch.randn(2, 8, 8)})})
    tensors = {"experts.up": torch.randn(2, 8, 8).to(E4M3), "experts.up_scale_inv": torch.ones(2)}
    with refused(model, "up_scale_inv may change the result"):
        fpx.load_(model, write(tmp_path, tensors), strict=False)
    with refused(model, "experts.up is scaled fp8"):
        fpx.load_(model, write(tmp_path, tensors, {"quant_method": "fp8"}), strict=False)


def test_a_fault_in_the_last_tensor_changes_nothing(device, tmp_path):
    model = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 40, False), nn.LayerNorm(40)).to(device)
    tensors = {name: torch.randn(t.shape) for name, t in model.state_dict().items()}
    for bias in (torch.ones(41), torch.ones(40).int()):
        path = write(tmp_path, tensors | nvfp4().named("1") | {"2.bias": bias})
        with refused(model, "2.bias is torch.*, but the model's is", path):
            fpx.load_(model, path)


def test_truncated_and_absent_files(tmp_path):
    stored = nvfp4()
    path, model = stored.write(tmp_path), stored.model()
    whole = path.read_bytes()
    for damaged in (b"", whole[:5], whole[:40], whole[:-1], whole + b"0", b"PK\3\4" * 99):
        path.write_bytes(damaged)
        with refused(model, "truncated", path):
            fpx.load_(model, path)
    path.unlink()
    for absent in (path, tmp_path, tmp_path / "index.json"):
        with refused(model, "(?i)no such file|no safetensors file", absent):
            fpx.load_(model, absent)


@pytest.mark.parametrize("text", [b"{", b"[]", b"\xff", b"[" * 10**5], ids=len)
def test_a_broken_config(text, tmp_path):
    (tmp_path / "config.json").write_bytes(text)
    nvfp4().check_refused(tmp_path, "config.json is not")


def test_text_from_a_file_is_escaped(tmp_path, caplog):
    stored = replace(nvfp4(), others={"\x1b[2J\n\u202e" + "x" * 10**4: torch.ones(1)})
    with refused(model := stored.model(), r"no place for \\x1b\[2J\\n\\u202e") as caught:
        fpx.load_(model, stored.write(tmp_path))
    with caplog.at_level(logging.INFO, "torch_fpx_backend"):
        stored.check(tmp_path, strict=False)
    for message in (str(caught.value), caplog.messages[0]):
        assert message.isprintable()
        assert len(message) < 2500


@pytest.mark.parametrize(
    "options",
    [
        {"producer": "nvidia"},
        {"strict": None},
        {"nibble_order": "high"},
        {"swizzled": 1},
        {"path": 3},
    ],
    ids=str,
)
def test_bad_arguments(options, tmp_path):
    stored = nvfp4()
    with refused(model := stored.model(), f"^{next(iter(options))} "):
        fpx.load_(model, **{"path": stored.write(tmp_path)} | options)
    with pytest.raises(ValueError, match=r"takes an nn\.Module"):
        fpx.load_(model.state_dict(), tmp_path)


@pytest.mark.parametrize(
    ("make", "config", "kind"),
    [
        (mx, quark_config(dtype="fp4", group_size=32, scale_format="e5m3"), "e5m3"),
        (mx, quark_config(dtype="fp4", group_size=16, scale_format="e5m3"), "e5m3"),
        (mx, quark_config(dtype="fp4", group_size=32, scale_type="float8_e5m3"), "e5m3"),
        (mx, quark_config(dtype="fp4", group_size=32, scale_format="e4m3"), "e4m3"),
        (
            lambda: mx(name="weight_packed"),
            compressed_tensors_config(type="float", num_bits=4, scale_dtype="torch.float8_e5m2"),
            "e5m2",
        ),
        (
            lambda: fp8((128, 128), None, "weight_scale_inv", torch.uint8),
            {"quant_method": "fp8", "scale_fmt": "ue5m3"},
            "e5m3",
        ),
    ],
)
def test_byte_scales_of_another_type(make, config, kind, tmp_path):
    replace(make(), config=config).check_refused(tmp_path, f"layer: .*scale.* is {kind}")


def test_small_exponents_need_a_config_that_says_e8m0(tmp_path):
    stored = mx()
    stored = with_parts(stored, weight_scale=stored.parts["weight_scale"] - 56)
    replace(stored, config=None).check_refused(tmp_path, "e5m3")
    replace(stored, weight=stored.weight * 2.0**-56).check(tmp_path)


def test_a_scale_of_an_unknown_name_is_not_dropped(tmp_path):
    stored = replace(bare_fp8(), others={"layer_scale": torch.tensor(0.1)})
    stored.check_refused(tmp_path, "layer_scale may change the result")
    model = nn.ModuleDict({"experts": nn.Module()})
    model.experts.register_buffer("up", torch.zeros(2, 8, 8, dtype=E4M3))
    tensors = {"experts.up": torch.randn(2, 8, 8).to(E4M3), "experts.up_absmax": torch.ones(2)}
    with refused(model, "up_absmax may change the result"):
        fpx.load_(model, write(tmp_path, tensors), strict=False)


def with_parameters(shapes):
    model = nn.Module()
    for name, shape in shapes.items():
        module, (*owners, attribute) = model, name.split(".")
        for owner, following in pairwise([*owners, attribute]):
            if not hasattr(module, owner):
                module.add_module(owner, nn.ModuleList() if following.isdigit() else nn.Module())
            module = getattr(module, owner)
        module.register_parameter(attribute, nn.Parameter(torch.randn(shape)))
    return model


@pytest.mark.parametrize("dtype", [torch.float32, E4M3, torch.int32])
@pytest.mark.parametrize(
    ("own", "stored"),
    [
        ({"mlp.experts.up": (2, 8, 8)}, {f"mlp.experts.{e}.up.weight": (8, 8) for e in "01"}),
        ({"experts.up": (2, 8, 8)}, {f"moe.experts.{e}.w1.weight": (8, 8) for e in "01"}),
        ({f"experts.{e}.up.weight": (8, 8) for e in "01"}, {"experts.up": (2, 8, 8)}),
    ],
    ids=["split", "split and renamed", "stacked"],
)
def test_experts_in_another_arrangement_do_not_stay_random(own, stored, dtype, tmp_path):
    model = with_parameters(own | {"norm": (8,)})
    tensors = {name: torch.ones(shape).to(dtype) for name, shape in stored.items()}
    path = write(tmp_path, tensors | {"norm": torch.ones(8)})
    for strict in (True, False):
        with refused(model, "the file has .*experts.* but no .*experts", path):
            fpx.load_(model, path, strict=strict)


def test_quantized_layers_under_other_names_do_not_stay_random(tmp_path):
    model = with_parameters({"attention.qkv.weight": (120, 96), "norm": (8,)})
    path = write(tmp_path, nvfp4().named("attention.q") | {"norm": torch.ones(8)})
    with refused(model, "has attention.q.weight.* but no attention.qkv.weight"):
        fpx.load_(model, path, strict=False)


def test_a_new_head_an_adapter_and_fewer_blocks_load_without_strict(tmp_path):
    new = {"body.score.weight": (2, 8), "body.blocks.0.adapter.weight": (2, 8)}
    model = with_parameters(new | {"body.blocks.0.norm": (8,)})
    tensors = {"body.blocks.0.norm": torch.ones(8), "body.head.weight": torch.ones(9, 8)}
    fpx.load_(model, write(tmp_path, tensors | nvfp4().named("body.blocks.1.up")), strict=False)
    assert model.get_parameter("body.blocks.0.norm").tolist() == [1] * 8
