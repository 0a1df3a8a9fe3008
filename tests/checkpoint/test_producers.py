"""Each producer's way of storing a layer, and how load_ tells them apart."""

import json
from dataclasses import replace

import pytest
import torch
from support.checkpoint_files import (
    bare_fp8,
    check_layer,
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
    write,
)
from torch import nn

import torch_fpx_backend as fpx

ROW, BLOCK = (1, None), (128, 128)
E5M2, E8M0 = torch.float8_e5m2, torch.float8_e8m0fnu
DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4_HEADER = {"_quantization_metadata": json.dumps({"layers": {"layer": {"format": "nvfp4"}}})}


def float8(**weights):
    return compressed_tensors_config(type="float", num_bits=8, **weights)


def marked(stored, format, as_bytes=None):
    stored.parts["comfy_quant"] = json_tensor(
        {"format": format, "full_precision_matrix_mult": True}
    )
    if as_bytes:
        stored.parts[as_bytes] = stored.parts[as_bytes].view(torch.uint8)
    return stored


def old_comfy(stored):
    return replace(stored, others={"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)})


# The names and shapes of these allow one reading, so they load without their config too.
EVIDENT = {
    "modelopt nvfp4": lambda: replace(nvfp4(), config=modelopt_config("NVFP4")),
    "modelopt nvfp4, padded rows": lambda: nvfp4(pads=True),
    "modelopt fp8": lambda: fp8(shape=(), config=modelopt_config("FP8")),
    "modelopt fp8 rows": lambda: fp8(ROW, -1, config=modelopt_config("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt fp8 blocks": lambda: fp8(BLOCK, (2, 1, 3, 1), config=modelopt_config("FP8_PB_WO")),
    "comfyui nvfp4": lambda: marked(comfy_nvfp4(), "nvfp4"),
    "comfyui nvfp4, padded K": lambda: marked(comfy_nvfp4(138, 72), "nvfp4", "weight_scale"),
    "comfyui nvfp4, whole tiles": lambda: marked(comfy_nvfp4(256, 128), "nvfp4"),
    "comfyui fp8": lambda: marked(fp8(shape=()), "float8_e4m3fn"),
    "comfyui fp8 as bytes": lambda: marked(fp8(shape=(), dtype=E5M2), "float8_e5m2", "weight"),
    "old comfyui fp8": lambda: old_comfy(fp8(shape=(), name="scale_weight")),
    "old comfyui, unscaled": lambda: old_comfy(bare_fp8()),
    "fp8 with one scale in a matrix": lambda: fp8(shape=(1, 1)),
    "bare e4m3": bare_fp8,
    "bare e5m2": lambda: bare_fp8(E5M2),
    "compressed nvfp4": compressed_nvfp4,
    "compressed nvfp4, whole tiles": lambda: compressed_nvfp4(128, 64),
    "compressed mxfp4": lambda: mx(name="weight_packed"),
    "compressed fp8": lambda: fp8(None, 1, config=float8(strategy="tensor")),
    "compressed fp8 rows": lambda: fp8(
        ROW, scale_dtype=torch.bfloat16, config=float8(strategy="channel")
    ),
    "compressed fp8 blocks": lambda: fp8(
        BLOCK, config=float8(strategy="block", block_structure=[128, 128])
    ),
    "int4": integers,
    "int4, asymmetric": lambda: integers(4, 128, False),
    "int4, groups of 256": lambda: integers(4, 256, False, depth=768),
    "int4, a short last group": lambda: integers(4, 64, False, depth=130),
    "int4 rows": lambda: integers(4, None, depth=100),
    "int4 rows, asymmetric": lambda: integers(4, None, False),
    "int8, packed": lambda: integers(8, 64, False, rows=45),
    "int8 rows": lambda: integers(8, None, packed=False),
    "int8, asymmetric": lambda: integers(8, 32, False, packed=False),
    "int4 in bytes": lambda: integers(4, 32, packed=False),
    "deepseek": lambda: fp8(BLOCK, name="weight_scale_inv", config=DEEPSEEK),
    "deepseek, one block": lambda: fp8(BLOCK, name="weight_scale_inv", size=(40, 96)),
    "deepseek e8m0": lambda: fp8(BLOCK, None, "weight_scale_inv", E8M0, config=DEEPSEEK),
    "deepseek e8m0 as bytes": lambda: fp8(BLOCK, None, "weight_scale_inv", torch.uint8),
    "quark mxfp4": mx,
    "quark fp8": lambda: fp8(shape=(), config=quark_config(dtype="fp8_e4m3", qscheme="per_tensor")),
    "quark fp8 rows": lambda: fp8(
        ROW, -1, config=quark_config(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=0)
    ),
}
NEEDS_CONFIG = {
    "quark mxfp6 e2m3": lambda: mx("fp6_e2m3"),
    "quark mxfp6 e3m2": lambda: mx("fp6_e3m2"),
    "fp8 blocks of 64 by 32": lambda: fp8(
        (64, 32), config=float8(strategy="block", block_structure=[64, 32])
    ),
    "mxfp8": lambda: fp8(
        (1, 32), scale_dtype=torch.uint8, config=float8(strategy="group", group_size=32)
    ),
    "int4, 96 of 192": lambda: integers(4, 96, depth=192),
    "int4, 128 of 192": lambda: integers(4, 128, depth=192),
}


@pytest.mark.parametrize("name", EVIDENT | NEEDS_CONFIG)
def test_values_are_unchanged(name, device, tmp_path):
    (EVIDENT | NEEDS_CONFIG)[name]().check(tmp_path, device)


@pytest.mark.parametrize("name", EVIDENT)
def test_one_reading_needs_no_config(name, tmp_path):
    replace(EVIDENT[name](), config=None).check(tmp_path)


@pytest.mark.parametrize("name", NEEDS_CONFIG)
def test_several_readings_need_the_config(name, tmp_path):
    replace(NEEDS_CONFIG[name](), config=None).check_refused(tmp_path, "config")


def test_the_configs_block_beats_the_usual_one(tmp_path):
    """Both give 2 by 3 scales."""
    fp8((96, 96), config=float8(strategy="block", block_structure=[96, 96])).check(tmp_path)


@pytest.mark.parametrize("header", [{}, NVFP4_HEADER], ids=["bare", "header"])
@pytest.mark.parametrize(("make", "producer"), [(nvfp4, "modelopt"), (comfy_nvfp4, "comfyui")])
def test_lookalikes_need_a_producer(make, producer, header, tmp_path):
    stored = replace(make(128, 64), header=header)
    stored.check_refused(tmp_path, "layer: ModelOpt and ComfyUI .*producer=")
    may_be_swizzled = header and producer == "modelopt"
    stored.check(tmp_path, producer=producer, swizzled=False if may_be_swizzled else None)


def test_hf_quant_config_settles_lookalikes(tmp_path):
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    nvfp4(128, 64).check(tmp_path)
    nvfp4(128, 64).check_refused(tmp_path, "'comfyui', but .* says modelopt", producer="comfyui")
    other = marked(comfy_nvfp4(128, 64), "nvfp4")
    other.check_refused(tmp_path, "comfyui and modelopt; choose with producer=")
    other.check(tmp_path, producer="comfyui")


def test_modelopts_export_for_comfyui_keeps_its_nibble_order(tmp_path):
    header = NVFP4_HEADER | {"quantization_config": json.dumps(modelopt_config("NVFP4"))}
    replace(nvfp4(swizzled=True, pads=True), header=header).check(tmp_path)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("producer", [None, "modelopt"])
def test_modelopts_header_does_not_tell_if_it_swizzled(producer, swizzled, tmp_path):
    config = modelopt_config("NVFP4")
    header = {"quantization_config": json.dumps(config)}
    stored = replace(nvfp4(128, 64, swizzled=swizzled), config=config, header=header)
    stored.check_refused(tmp_path, "enable_swizzle_layout", producer=producer)
    stored.check(tmp_path, producer=producer, swizzled=swizzled)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("order", ["low_first", "high_first"])
def test_overrides_beat_every_producer(order, swizzled, tmp_path):
    layout = {"high_first": order == "high_first", "swizzled": swizzled}
    for producer in (None, "modelopt", "comfyui"):
        stored = nvfp4(128, 128, **layout)
        stored.check(tmp_path, producer=producer, nibble_order=order, swizzled=swizzled)
    mx(**layout).check(tmp_path, nibble_order=order, swizzled=swizzled)


@pytest.mark.parametrize(
    ("make", "options", "match"),
    [
        (bare_fp8, {"nibble_order": "high_first"}, "nibble_order is for"),
        (bare_fp8, {"swizzled": True}, "swizzled is for"),
        (bare_fp8, {"producer": "fpx"}, "no fpx_version"),
        (bare_fp8, {"producer": "modelopt"}, "no weight_scale"),
        (nvfp4, {"producer": "compressed-tensors"}, "as modelopt or comfyui stores it"),
        (nvfp4, {"swizzled": True}, "when swizzled"),
        (mx, {"producer": "comfyui"}, "says quark"),
    ],
)
def test_options_that_contradict_the_file(make, options, match, tmp_path):
    make().check_refused(tmp_path, match, **options)


def check_mixture(layers, config, folder):
    tensors = {key: t for name, stored in layers.items() for key, t in stored.named(name).items()}
    model = nn.ModuleDict({name: stored.model().layer for name, stored in layers.items()})
    fpx.load_(model, write(folder, tensors, config))
    for name, stored in layers.items():
        check_layer(model[name], stored.weight)


def test_quark_chooses_by_name(tmp_path):
    layers = {"up": mx("fp6_e2m3"), "down": mx("fp6_e3m2"), "gate": mx()}
    by_name = {"d*n": layers["down"], "gate": layers["gate"]}
    overrides = {name: stored.config["global_quant_config"] for name, stored in by_name.items()}
    check_mixture(layers, layers["up"].config | {"layer_quant_config": overrides}, tmp_path)


def test_compressed_tensors_prefers_a_name_to_a_pattern_to_a_class(tmp_path):
    layers = {"up": integers(4, 96, depth=192), "down": integers(4, 128, depth=192)}
    layers["dawn"] = compressed_nvfp4()
    groups = {
        name: stored.config["config_groups"]["group_0"] | {"targets": [target]}
        for (name, stored), target in zip(layers.items(), ["Linear", "re:d.*", "dawn"], strict=True)
    }
    check_mixture(layers, layers["up"].config | {"config_groups": groups}, tmp_path)


def test_modelopt_mixed_precision(tmp_path):
    algorithms = {"up": {"quant_algo": "NVFP4", "group_size": 16}, "down": {"quant_algo": "FP8"}}
    config = modelopt_config("MIXED_PRECISION") | {"quantized_layers": algorithms}
    check_mixture({"up": nvfp4(128, 64), "down": fp8(shape=())}, config, tmp_path)


def test_a_file_cast_to_fp8_as_a_whole(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 32), nn.LayerNorm(32), nn.Linear(32, 20))
    tensors = {
        name: torch.randn_like(tensor).to(torch.float8_e4m3fn)
        for name, tensor in model.state_dict().items()
    }
    fpx.load_(model, write(tmp_path, tensors))
    check_layer(model[2], tensors.pop("2.weight").double())
    for name, tensor in tensors.items():
        assert torch.equal(model.get_parameter(name), tensor.float())
