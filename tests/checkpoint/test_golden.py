"""Files that the other tools wrote themselves."""

import pytest
import torch
from support.checkpoint_files import refused
from support.outside_files import golden, golden_path, outside_path
from support.reference import DTYPES, Case
from torch import nn

import torch_fpx_backend as fpx

FORMATS = {
    "comfy_nvfp4": "nvfp4",
    "ct_fp8_block": "fp8_e4m3_g128",
    "ct_fp8_channel": "fp8_e4m3",
    "ct_fp8_tensor": "fp8_e4m3",
    "ct_int4_asym": "int4_g128_zp8",
    "ct_int4_sym": "int4_g128",
    "ct_mxfp4": "mxfp4",
    "ct_nvfp4": "nvfp4",
    "hf_fp8_block128": "fp8_e4m3",
    "modelopt_nvfp4": "nvfp4",
}


def model_for(weight, device, dtype=torch.float32):
    return nn.ModuleDict({"layer": nn.Linear(*reversed(weight.shape), False, device, dtype)})


def test_every_file_with_a_layer_is_listed():
    names = [path.stem for path in outside_path("golden").glob("*.safetensors")]
    assert {n for n in names if any(key.startswith("layer.") for key in golden(n))} == set(FORMATS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_decodes_to_the_producers_values_and_runs(name, dtype, device):
    theirs = golden(name)["dequant"].to(device)
    model = model_for(theirs, device, dtype)
    fpx.load_(model, golden_path(name), "comfyui" if "comfy" in name else None, strict=False)
    assert model.layer.format == FORMATS[name]

    ours = model.layer.dequantize(torch.float32).double()
    # ComfyUI rounds both scales' product to bfloat16, and compressed-tensors their quotient.
    roundings = {"comfy_nvfp4": 3, "ct_nvfp4": 2, "modelopt_nvfp4": 2}.get(name, 1)
    rtol = roundings * torch.finfo(theirs.dtype).eps / 2
    torch.testing.assert_close(ours, theirs.double(), rtol=rtol, atol=0)
    for tokens in (1, 40):
        Case(model.layer, ours).check(torch.randn(tokens, ours.shape[1]).to(device, dtype))


def test_comfyuis_tensors_alone_do_not_prove_its_nibble_order():
    model = model_for(golden("comfy_nvfp4")["dequant"], "cpu")
    with refused(model, "producer="):
        fpx.load_(model, golden_path("comfy_nvfp4"), strict=False)


def test_modelopts_file_is_not_read_as_comfyuis():
    model = model_for(golden("modelopt_nvfp4")["dequant"], "cpu")
    with refused(model, r"need \[256, 12\] when swizzled"):
        fpx.load_(model, golden_path("modelopt_nvfp4"), "comfyui", strict=False)
