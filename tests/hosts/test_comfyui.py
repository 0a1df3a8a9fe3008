"""The example workflow in a real ComfyUI, against its stock loaders on the dequantized weights."""

import os

import pytest
import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from safetensors.torch import load_file, save_file
from support import comfyui_models as models
from support.comfyui_server import serving

pytestmark = pytest.mark.slow
W = models.WIDTH


def write_loras(flux, folder):
    weights = {k.removesuffix(".weight"): v.shape for k, v in flux.items() if v.dim() == 2}
    whole = models.lora({f"diffusion_model.{name}": shape for name, shape in weights.items()}, 4)
    whole |= models.lora({"lora_te1_text_model_encoder_layers_3_mlp_fc1": (3072, 768)}, 4)
    whole["diffusion_model.single_blocks.0.linear2.diff_b"] = torch.randn(W) / 10
    # diffusers' names, each of which is some rows of a layer here.
    block = "transformer.single_transformer_blocks.0"
    shapes = {f"{block}.attn.to_k": (W, W), f"{block}.proj_mlp": (4 * W, W)}
    shapes["transformer.transformer_blocks.0.attn.to_v"] = (W, W)
    qkv = "diffusion_model.double_blocks.0.img_attn.qkv"
    dora = models.lora({qkv: (3 * W, W)}, 4) | {f"{qkv}.dora_scale": torch.rand(3 * W, 1) + 0.5}
    dora["diffusion_model.single_blocks.0.linear1.diff"] = torch.randn(7 * W, W) / 50
    parts = models.lora(shapes, 20, "lora_B", "lora_A")
    control = models.lora({"diffusion_model.img_in": (W, 128)}, 4)
    control["diffusion_model.img_in.reshape_weight"] = torch.tensor([W, 128])
    misfit = models.lora({qkv: (6 * W, 2 * W)}, 4)
    files = {"whole": whole, "parts": parts, "dora": dora, "control": control, "misfit": misfit}
    for name, tensors in files.items():
        save_file(tensors, folder / f"{name}.safetensors")


def write_models(root):
    folders = [root / name for name in ("diffusion_models", "text_encoders", "vae", "loras")]
    for folder in folders:
        folder.mkdir(parents=True)
    torch.manual_seed(0)
    flux, clip = models.flux(3), models.clip_l()
    fp8, fp8_values = models.scaled_fp8(flux)
    gguf_values = models.write_gguf(folders[0] / "flux.gguf", "flux", flux)
    files = {"flux": flux, "twin": models.twin(flux), "fp8": fp8, "fp8_twin": fp8_values}
    files |= {"gguf_twin": gguf_values, "nvfp4_twin": models.twin(fp8_values, "nvfp4")}
    sizes = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 768}
    named = FluxTransformer2DModel(num_attention_heads=W // 128, **sizes).state_dict()
    files |= {"diffusers": named, "diffusers_twin": models.twin(named)}
    files["diffusers_fp8"], files["diffusers_fp8_twin"] = models.scaled_fp8(named)
    for name, tensors in files.items():
        save_file(tensors, folders[0] / f"{name}.safetensors")
    t5, originals = models.t5(768, 3072, 12, 32128)
    t5 = models.write_gguf(folders[1] / "t5.gguf", "t5encoder", t5)
    files = {"clip": clip, "twin": models.twin(clip), "flux": flux}
    for name, tensors in (files | {"t5_twin": {originals[k]: v for k, v in t5.items()}}).items():
        save_file(tensors, folders[1] / f"{name}.safetensors")
    blocks = {
        f"{way}_block_types": [f"{name}Block2D"] * 4
        for way, name in (("down", "DownEncoder"), ("up", "UpDecoder"))
    }
    sizes = {
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "latent_channels": 16,
    }
    vae = AutoencoderKL(**blocks, **sizes, use_quant_conv=False, use_post_quant_conv=False)
    save_file(vae.state_dict(), folders[2] / "ae.safetensors")
    write_loras(flux, folders[3])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (comfyui := os.environ.get("FPX_COMFYUI")):
        pytest.skip("needs FPX_COMFYUI, the folder of ComfyUI")
    base = tmp_path_factory.mktemp("comfyui")
    write_models(base / "models")
    with serving(comfyui, base) as running:
        yield running


def workflow(server, loras=(), twin=None, clip="clip.safetensors", decodes=False, **loader):
    """The example, with small files. `loras` has the names and strengths of those to stack."""
    nodes = server.example()
    nodes["1"][1].update({"file": "flux.safetensors"} | loader)
    nodes["2"][1].update(file=clip, file_2="none")
    if twin:
        nodes["1"] = "UNETLoader", {"unet_name": f"{twin}.safetensors", "weight_dtype": "default"}
        nodes["2"] = "CLIPLoader", {"clip_name": "twin.safetensors", "type": "stable_diffusion"}
    kind, sockets = nodes.pop("4")
    for name, strength in loras:
        strengths = {"strength_model": strength, "strength_clip": strength}
        nodes[name] = kind, sockets | strengths | {"lora_name": f"{name}.safetensors"}
        sockets = {"model": [name, 0], "clip": [name, 1]}
    nodes["5"][1]["clip"] = sockets["clip"]
    nodes["7"][1].update(width=64, height=64)
    nodes["8"][1].update(model=sockets["model"], steps=2)
    if not decodes:
        del nodes["3"], nodes["9"], nodes["10"]
    nodes["keep"] = "Keep", {"latent": ["8", 0], "model": sockets["model"]}
    return nodes


def error(ours, theirs):
    return float((ours["values"] - theirs["values"]).norm() / theirs["values"].norm())


def assert_match(ours, theirs):
    print(f"relative error of the latents: {error(ours, theirs):.1e}")
    assert error(ours, theirs) < 1e-5


# The loader runs once for these, so each finds what the one before has left.
STACKS = [[], [("whole", 1)], [("whole", 0.1)], [("whole", 1), ("parts", -0.7)], [("parts", 1)], []]


@pytest.fixture(scope="module")
def twins(server):
    results = [server.run(workflow(server, loras, "twin")) for loras in STACKS]
    assert min(map(error, results, results[1:])) > 1e-3
    return results


def test_loras_are_added_changed_stacked_and_removed(server, twins):
    start = len(server.log())
    for loras, twin in zip(STACKS, twins, strict=True):
        assert_match(ours := server.run(workflow(server, loras, decodes=True)), twin)
    assert ours["sizes"][0] < 0.21 * twin["sizes"][0]  # 6 of 32 bits
    log = server.log()[start:]
    assert log.count("to fp6_e2m3") == 2
    assert not any(word in log for word in ("dequantize", "NOT LOADED", "missing", "unexpected"))
    assert [*(server.base / "output").glob("fpx_*.png")]


def test_partial_loading(server, twins):
    for index, share in ((3, 0.7), (3, 0.9), (1, 0.7), (0, 0.3)):
        nodes = workflow(server, STACKS[index])
        nodes["limit"] = "Limit", {"model": nodes["8"][1]["model"], "share": share}
        nodes["8"][1]["model"] = ["limit", 0]
        assert_match(ours := server.run(nodes), twins[index])
        assert 0 < ours["sizes"][1] <= share * ours["sizes"][0]


def test_a_patch_that_is_not_low_rank(server, twins):
    loras = [("whole", 1), ("dora", 1)]
    twin = server.run(workflow(server, loras, "twin"))
    assert_match(server.run(workflow(server, loras)), twin)
    assert "exact but slow. Their patch is not a plain LoRA: it is a DoRA" in server.log()
    assert_match(server.run(workflow(server)), twins[0])


def test_hook_loras(server, twins):
    def hooked(twin):
        nodes = workflow(server, [("parts", 1)], twin)
        strengths = {"strength_model": 1, "strength_clip": 1}
        nodes["hook"] = "CreateHookLora", {"lora_name": "whole.safetensors", **strengths}
        options = {"hooks": ["hook", 0], "apply_to_conds": True, "schedule_clip": False}
        nodes["hooked"] = "SetClipHooks", {"clip": nodes["5"][1]["clip"], **options}
        nodes["6"] = "CLIPTextEncode", nodes["5"][1] | {"text": "fog"}
        nodes["5"][1]["clip"], nodes["8"][1]["cfg"] = ["hooked", 0], 2
        return server.run(nodes)

    twin = hooked("twin")
    assert_match(hooked(None), twin)
    assert_match(server.run(workflow(server, [("parts", 1)])), twins[4])


@pytest.mark.parametrize("order", [1, -1])
def test_a_merge_with_a_dense_model(order, server):
    def merged(twin):
        nodes = workflow(server, [("whole", 1)], twin)
        nodes["other"] = (
            "UNETLoader",
            {"unet_name": "fp8_twin.safetensors", "weight_dtype": "default"},
        )
        both = dict(zip(("model1", "model2"), [["whole", 0], ["other", 0]][::order], strict=True))
        nodes["merge"] = "ModelMergeSimple", both | {"ratio": 0.3}
        nodes["8"][1]["model"] = ["merge", 0]
        return server.run(nodes)

    assert_match(merged(None), merged("twin"))


def test_saving_and_loading(server, twins):
    nodes = workflow(server, STACKS[1])
    nodes["a"] = (
        "FpxSaveDiffusionModel",
        {"model": ["1", 0], "filename_prefix": "diffusion_models/a"},
    )
    nodes["b"] = "FpxSaveTextEncoder", {"clip": ["2", 0], "filename_prefix": "clip/b"}
    server.run(nodes)
    saved = server.base / "output" / "diffusion_models" / "a_00001_.safetensors"
    assert saved.stat().st_size < 0.21 * twins[0]["sizes"][0]
    for index in (0, 3):
        again = workflow(server, STACKS[index], file=saved.name, clip="b_00001_.safetensors")
        assert_match(server.run(again), twins[index])
    nodes["a"][1]["model"] = ["whole", 0]
    with pytest.raises(RuntimeError, match="never rounded into the weights"):
        server.run(nodes)
    nodes["whole"] = "LoraLoaderBypass", nodes["whole"][1]
    with pytest.raises(RuntimeError, match="never rounded into the weights"):
        server.run(nodes)
    nodes["a"] = "ModelSave", {"model": ["1", 0], "filename_prefix": "stock"}
    with pytest.raises(RuntimeError, match="quantized weight"):
        server.run(nodes)


@pytest.mark.parametrize(
    ("file", "format", "twin"),
    [
        ("fp8.safetensors", "auto", "fp8_twin"),
        ("fp8.safetensors", "nvfp4", "nvfp4_twin"),
        ("flux.gguf", "auto", "gguf_twin"),
    ],
)
def test_a_quantized_file(file, format, twin, server):
    ours = server.run(workflow(server, STACKS[1], file=file, format=format))
    assert_match(ours, theirs := server.run(workflow(server, STACKS[1], twin)))
    assert ours["sizes"][0] < 0.27 * theirs["sizes"][0]


@pytest.mark.parametrize("name", ["diffusers", "diffusers_fp8"])
def test_a_file_with_the_names_of_diffusers(name, server):
    twin = server.run(workflow(server, STACKS[4], f"{name}_twin"))
    nodes = workflow(server, STACKS[4], file=f"{name}.safetensors")
    prefix = f"diffusion_models/{name}"
    nodes["save"] = "FpxSaveDiffusionModel", {"model": ["1", 0], "filename_prefix": prefix}
    for each in (nodes, workflow(server, STACKS[4], file=f"{name}_00001_.safetensors")):
        assert_match(ours := server.run(each), twin)
        assert ours["sizes"][0] < 0.27 * twin["sizes"][0]
    saved = server.base / "output" / f"{prefix}_00001_.safetensors"
    assert saved.stat().st_size < 0.27 * twin["sizes"][0]


def test_a_control_lora_widens_the_first_layer(server):
    ours = server.run(workflow(server, [("control", 1)], file="flux.gguf"))
    assert_match(ours, server.run(workflow(server, [("control", 1)], "gguf_twin")))


def test_a_lora_for_another_model_is_left_out(server, twins):
    start = len(server.log())
    assert_match(server.run(workflow(server, [("misfit", 1), ("whole", 1)])), twins[1])
    log = server.log()[start:]
    assert log.count("leave out a LoRA") == 1
    assert not any(word in log for word in ("dequantize", "ERROR"))


def test_a_difference_is_extracted(server):
    def extracted(twin):
        nodes = workflow(server, STACKS[4], twin)
        nodes = {name: nodes[name] for name in ("1", "2", "parts")}
        both = {"model1": ["parts", 0], "model2": ["1", 0]}
        nodes["less"] = "ModelMergeSubtract", both | {"multiplier": 1}
        options = {"rank": 8, "lora_type": "full_diff", "bias_diff": False}
        nodes["save"] = "LoraSave", {"model_diff": ["less", 0], "filename_prefix": "d", **options}
        server.run(nodes)
        return load_file(max((server.base / "output").glob("d_*.safetensors")))

    twin = extracted("twin")
    assert twin["diffusion_model.single_blocks.0.linear1.diff"].any()
    torch.testing.assert_close(extracted(None), twin)


def test_a_file_that_has_no_text_encoder(server):
    with pytest.raises(RuntimeError, match=r"finds no text encoder in flux\.safetensors"):
        server.run(workflow(server, clip="flux.safetensors"))


def test_a_gguf_text_encoder(server):
    def encoded(*loader):
        text = "CLIPTextEncode", {"clip": ["1", 0], "text": "rain on a tin roof"}
        return server.run({"1": loader, "2": text, "keep": ("Keep", {"text": ["2", 0]})})

    ours = encoded(
        "FpxLoadTextEncoder", {"file": "t5.gguf", "type": "stable_audio", "format": "auto"}
    )
    twin = encoded("CLIPLoader", {"clip_name": "t5_twin.safetensors", "type": "stable_audio"})
    assert_match(ours, twin)


def test_eight_bit_activations(server, twins):
    assert (
        1e-4 < error(server.run(workflow(server, STACKS[3], activations="int8")), twins[3]) < 1e-2
    )


def test_compiled(server, twins):
    for index in (1, 2, 0):
        assert_match(server.run(workflow(server, STACKS[index], compile=True)), twins[index])
    assert "with low rank" in server.log()
