"""Whole checkpoints that the other tools wrote themselves, with their own decoders' results."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoint_files import contents, refused, with_layers
from support.outside_files import outside_path
from torch import nn

import torch_fpx_backend as fpx

# Each has the values of another case.
SAME_VALUES = {
    "gguf_ct_qwen3moe_nvfp4.gguf": "ct_qwen3moe_nvfp4",
    "gguf_gptoss_mxfp4.gguf": "gptoss_mxfp4",
    "gguf_split": "gguf_llama_q8_0",
}
MODELS = [
    *SAME_VALUES,
    *("awq_llama_g128", "awq_mixtral_g64", "gptoss_mxfp4", "gguf_wan_q4_0"),
    *(f"bnb_{n}" for n in ("llama_fp4", "llama_int8", "llama_nf4_double", "qwen3moe_nf4")),
    *("ct_llama_int3_zp", "ct_llama_int4_actorder", "ct_qwen3moe_fp8_block", "ct_qwen3moe_nvfp4"),
    *(f"gguf_llama_{n}.gguf" for n in ("iq4_xs", "q4_k_m", "q5_k_m_fallback", "q8_0")),
    *("gguf_qwen2_q3_k_m.gguf", "gguf_qwen3moe_q4_k_m.gguf", "gptq_qwen3moe_4bit"),
    *(f"gptq_llama_{n}" for n in ("2bit_g32", "3bit_v2", "4bit_g128", "4bit_g32_actorder")),
    "gptq_llama_8bit_rows",
]
LAYERS = [
    *("bnb_layers.safetensors", "gptq_layers_zero_wrap.safetensors"),
    *("gguf_comfy_orig_shape.gguf", "gguf_lattice_types.gguf", "gguf_types.gguf"),
]
REFUSED = {
    "nunchaku_layers.safetensors": "Nunchaku",
    "sdnq_layers.safetensors": "SDNQ",
    **{f"sdnq_{n}": "SDNQ" for n in ("llama_int8_matmul", "llama_uint4_svd", "wan_uint4")},
}


def case(name):
    return outside_path(f"golden/models/{name}")


def expected(name):
    return load_file(case(f"{SAME_VALUES.get(name, name.partition('.')[0])}.expected.safetensors"))


def error(model, name, device):
    values = {key: each.to(device) for key, each in expected(name).items()}
    with torch.no_grad():
        if "logits" in values:
            ours, theirs = model(values["input_ids"]).logits, values["logits"]
        else:
            keys = ("hidden_states", "timestep", "encoder_hidden_states")
            ours, theirs = model(*map(values.get, keys)).sample, values["output"]
    return (ours - theirs).norm() / theirs.norm()


def test_every_case_is_listed():
    names = {path.name for path in case("").iterdir() if path.suffix not in (".json", ".md")}
    assert {name for name in names if ".expected" not in name} == {*MODELS, *LAYERS, *REFUSED}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_tools_output_and_again_once_saved(name, device, tmp_path):
    model = fpx.load(case(name), device, torch.float32)
    assert error(model, name, device) < 1e-5
    assert model.fpx_report.layers
    assert not any("dense" in layer.format for layer in model.fpx_report.layers)
    fpx.save(model, tmp_path / "saved.safetensors")
    model.save_pretrained(tmp_path / "folder")
    for again in (
        fpx.load(tmp_path / "saved.safetensors", device),
        fpx.load(tmp_path / "folder", device),
        type(model).from_pretrained(tmp_path / "folder").to(device),
    ):
        assert error(again, name, device) == error(model, name, device)


@pytest.mark.parametrize("name", ["gguf_qwen3moe_q4_k_m", "gguf_gptoss_mxfp4"])
def test_a_given_config_is_used(name):
    config = json.loads(case(f"{name}.config.json").read_text()) | {"use_cache": False}
    model = fpx.load(case(f"{name}.gguf"), dtype=torch.float32, config=config)
    assert not model.config.use_cache
    assert error(model, f"{name}.gguf", "cpu") < 1e-5


@pytest.mark.parametrize("name", ["gguf_llama_q4_k_m.gguf", "gguf_qwen3moe_q4_k_m.gguf"])
def test_the_weights_take_little_more_than_in_the_file(name):
    """At K=256 a row's float32 alone is 3%, which is left out here."""
    model = fpx.load(case(name))
    codes = sum(each.nbytes for key, each in model.named_parameters() if key.endswith("codes"))
    assert model.fpx_report.bytes_before < codes < 1.03 * model.fpx_report.bytes_before


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_has_its_tools_values_and_again_once_saved(name, device, tmp_path):
    weights = {key.removesuffix(".dequant"): each for key, each in expected(name).items()}
    shapes = {key: each.shape for key, each in weights.items()}
    model, again = (with_layers(shapes).to(device) for _ in range(2))
    report = fpx.load_(model, case(name), strict=False)
    fpx.save(model, tmp_path / "saved.safetensors")
    fpx.load_(again, tmp_path / "saved.safetensors")
    assert contents(again) == contents(model)
    for key, theirs in weights.items():
        ours = model.get_submodule(key).weight.float().cpu() + 0
        torch.testing.assert_close(ours, theirs, rtol=2**-22, atol=0)
        assert torch.equal(again.get_submodule(key).weight.float().cpu() + 0, ours)
    dense = {layer.name for layer in report.layers if "dense" in layer.format}
    assert dense == {key for key, each in weights.items() if each.dim() > 2}


@pytest.mark.parametrize("name", REFUSED)
def test_other_tools_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{REFUSED[name]} is not supported"):
        fpx.load(case(name))
    with refused(model := nn.Linear(8, 8), f"{REFUSED[name]} is not supported"):
        fpx.load_(model, case(name), strict=False)
