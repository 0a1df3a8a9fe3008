"""from_pretrained and save_pretrained, in transformers and diffusers."""

import copy
import json
import logging
import os
import pickle
import subprocess
import sys
import types
import weakref

import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from support.hub_models import (
    assert_same_bits,
    clip,
    flux,
    flux_pipeline,
    formats,
    gpt2,
    llama,
    mixtral,
    nomic,
    output,
    picture,
    t5,
    unet,
)
from support.reference import dequantized_twin
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_fpx_backend as fpx
from torch_fpx_backend import FpxConfig, FpxLinear

MODELS = [llama, gpt2, t5, clip, mixtral, nomic, unet, flux]
ONE_OF_EACH = [llama, flux]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def quantized(model, *args, **kwargs):
    fpx.quantize_(model, *args, **kwargs)
    return model


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    (file,) = folder.glob("*.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize("make", MODELS)
def test_loading_gives_what_quantize_gives_and_saving_keeps_it(make, tmp_path):
    dense = make()
    options = {"quantization_config": FpxConfig(), "output_loading_info": True}
    model, info = reloaded(dense, tmp_path / "dense", **options)
    report = fpx.quantize_(dense)
    assert not any(info.values())
    assert_same_bits(model, dense)
    assert model.hf_quantizer.report.layers == report.layers != ()
    assert_close(output(model), output(dequantized_twin(model)))

    model.save_pretrained(tmp_path / "fpx", max_shard_size=4000)
    again, info = type(model).from_pretrained(tmp_path / "fpx", output_loading_info=True)
    assert not any(info.values())
    assert_same_bits(again, model)
    assert torch.equal(output(again), output(model))
    assert_same_bits(reloaded(again, tmp_path / "twice"), model)


@pytest.mark.parametrize(
    ("make", "options"),
    [(llama, {"format": "nvfp4", "search": True}), (flux, {"format": "int4", "group_size": 32})],
)
def test_the_options_are_those_of_quantize(make, options, tmp_path):
    dense = make()
    config = FpxConfig(**options, modules_to_not_convert=["layers.0", "attn.to_[qk]"])
    model = reloaded(dense, tmp_path, quantization_config=config, dtype=torch.bfloat16)
    expected = type(dense).from_pretrained(tmp_path, dtype=torch.bfloat16)

    def is_wanted(layer, name):
        return not (".layers.0." in name or name.endswith(("attn.to_q", "attn.to_k")))

    report = fpx.quantize_(expected, filter_fn=is_wanted, **options)
    assert_same_bits(model, expected)
    skipped = model.hf_quantizer.report.skipped
    assert [layer.name for layer in skipped] == [layer.name for layer in report.skipped] != []
    assert torch.equal(output(model), output(expected))


def test_a_config_that_is_saved_again_keeps_the_notice(tmp_path):
    quantized(llama()).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    saved = json.loads(file.read_text())
    config = transformers.LlamaConfig.from_json_file(file)
    config.save_pretrained(tmp_path)
    assert not hasattr(config, "transformers_weights")
    assert json.loads(file.read_text())["transformers_weights"] == saved["transformers_weights"]


def test_a_name_that_matches_no_layer_is_a_warning(tmp_path, caplog):
    config = FpxConfig(modules_to_not_convert=["head", "lm_head"])
    with caplog.at_level(logging.WARNING, "torch_fpx_backend"):
        reloaded(llama(), tmp_path, quantization_config=config)
    assert "modules_to_not_convert has head, which LlamaForCausalLM lacks" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "fp9"}, "unknown format"),
        ({"group_size": 24}, "group_size must be"),
        ({"search": 1}, "search is True or False"),
        ({"modules_to_not_convert": "lm_head"}, "must be a list of names"),
    ],
)
def test_a_bad_config_is_refused_at_once(options, cause):
    with pytest.raises(ValueError, match=cause):
        FpxConfig(**options)


@pytest.mark.parametrize("make", [llama, gpt2, mixtral, flux])
def test_a_model_quantized_by_hand_saves_too(make, tmp_path):
    model = make()
    first = next(child for child in model.children() if [*child.children()])
    fpx.quantize_(
        first, "int4", filter_fn=lambda layer, name: name.endswith(("o_proj", "c_proj", "_1"))
    )
    fpx.quantize_(first, "fp6_e2m3")
    assert len({*formats(model).values()}) == 2
    assert_same_bits(reloaded(model, tmp_path), model)
    assert not hasattr(model, "hf_quantizer")
    assert not hasattr(model.config, "quantization_config")

    fresh = make()
    fpx.load_(fresh, tmp_path)
    assert_same_bits(fresh, model)


def test_conv1d_keeps_its_meaning(tmp_path):
    dense = gpt2()
    model = quantized(copy.deepcopy(dense), "int8")
    assert len(formats(model)) == 4
    for name in formats(model):
        weight = dense.get_submodule(name).weight
        assert_close(model.get_submodule(name).dequantize(), weight.T, rtol=0, atol=0.004)

    fpx.save(model, tmp_path / "quantized.safetensors")
    fpx.save(dense, tmp_path / "dense.safetensors")
    fpx.load_(dense, tmp_path / "quantized.safetensors")
    assert_same_bits(dense, model)
    with pytest.raises(ValueError, match=r"cannot become an nn\.Linear"):
        fpx.load_(model, tmp_path / "dense.safetensors")


def test_transformers_own_tensor_parallelism_is_refused(tmp_path):
    dense = llama()
    dense.save_pretrained(tmp_path)
    dense.config.distributed_config = transformers.distributed.DistributedConfig(tp_size=2)
    with pytest.raises(ValueError, match="use torch's parallelize_module"):
        type(dense).from_pretrained(tmp_path, config=dense.config, quantization_config=FpxConfig())


def test_another_quantizers_model_is_not_saved_under_its_config(tmp_path):
    model = quantized(llama())
    model.hf_quantizer = types.SimpleNamespace(quantization_config=transformers.QuantoConfig())
    with pytest.raises(ValueError, match="loaded with a QuantoConfig and now has fpx layers"):
        model.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]


def test_a_hooked_conv1d_is_left():
    model = gpt2()
    layer = model.transformer.h[0].attn.c_proj
    layer.forward = layer.forward
    assert "a hook holds Conv1D's forward" in str(fpx.quantize_(model))
    assert_close(output(model), output(dequantized_twin(model)))


@pytest.mark.parametrize("make", [llama, gpt2, flux])
def test_dequantize_gives_the_dense_model_back(make, tmp_path):
    dense = make()
    model = reloaded(dense, tmp_path / "dense", quantization_config=FpxConfig())
    expected = output(model)
    model.dequantize()
    assert [*map(type, model.modules())] == [*map(type, dense.modules())]
    assert_close(output(reloaded(model, tmp_path / "again")), expected)
    assert "fpx" not in (tmp_path / "again" / "config.json").read_text()


@pytest.mark.parametrize("was_quantized", [False, True])
def test_another_head_on_the_same_checkpoint(was_quantized, tmp_path):
    dense = llama()
    expected = quantized(copy.deepcopy(dense))
    (expected if was_quantized else dense).save_pretrained(tmp_path)
    options = {} if was_quantized else {"quantization_config": FpxConfig()}
    assert_same_bits(transformers.AutoModel.from_pretrained(tmp_path, **options), expected.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    assert_same_bits(model.model, expected.model)
    assert type(model.score) is nn.Linear
    assert 0 < model.score.weight.std() < 1


def test_what_t5_keeps_in_float32(tmp_path):
    half = {"dtype": torch.float16}
    model = reloaded(t5(), tmp_path / "dense", quantization_config=FpxConfig(), **half)
    (skipped,) = model.hf_quantizer.report.skipped
    assert skipped.reason == "the model keeps it in float32"
    assert model.get_submodule(skipped.name).weight.dtype == torch.float32
    layer = reloaded(quantized(t5()), tmp_path / "fpx", **half).get_submodule(skipped.name)
    assert (type(layer), layer.weight.dtype) == (FpxLinear, torch.float32)


class PeakMemory(TorchDispatchMode):
    """Of the storages that ops make. A mapped file is none of them."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and not x.is_meta and x.untyped_storage() not in given:
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    "make",
    [
        lambda: llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=3),
        pytest.param(
            lambda: flux(num_attention_heads=16, num_single_layers=2), marks=pytest.mark.slow
        ),
    ],
)
def test_the_dense_model_never_exists_whole(make, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_fpx_backend._integrations.loading._SMALLEST_BATCH", 1)
    dense = make()
    dense.save_pretrained(tmp_path)
    # From float32, so that each weight is copied out of the mapped file.
    with PeakMemory() as memory:
        model = type(dense).from_pretrained(
            tmp_path, quantization_config=FpxConfig(), dtype=torch.bfloat16
        )
    size = sum(parameter.nbytes for parameter in model.parameters())
    report = model.hf_quantizer.report
    limit = size + 2 * max(layer.bytes_before for layer in report.layers)
    assert size <= memory.peak <= limit < report.bytes_before


@pytest.mark.parametrize("was_quantized", [False, True])
@pytest.mark.parametrize(("make", "first"), [(llama, "model"), (gpt2, "transformer"), (flux, None)])
def test_a_device_map_with_the_disk(make, first, was_quantized, tmp_path):
    dense = make()
    expected = quantized(copy.deepcopy(dense))
    (expected if was_quantized else dense).save_pretrained(tmp_path / "model")
    options = {} if was_quantized else {"quantization_config": FpxConfig()}
    device_map = {name: "cpu" for name, _ in dense.named_children()}
    if make is gpt2:  # Its head is tied, and must lie where the embedding does.
        del device_map[first]
        device_map |= {f"{first}.{name}": "cpu" for name, _ in dense.transformer.named_children()}
        first = "transformer.h"
    device_map[first or "transformer_blocks"] = "disk"
    model = type(dense).from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "disk", **options
    )
    assert formats(model) == formats(expected)
    assert torch.equal(output(model), output(expected))
    offloaded = model.get_submodule(first or "transformer_blocks")
    assert all(parameter.is_meta for parameter in offloaded.parameters())


@pytest.mark.parametrize(
    "make",
    [lambda: llama(hidden_size=128, intermediate_size=256), lambda: flux(num_attention_heads=8)],
)
def test_an_automatic_device_map_counts_quantized_sizes(make, tmp_path):
    dense = make()
    half = sum(parameter.nbytes for parameter in dense.parameters()) // 2
    model = reloaded(
        dense,
        tmp_path,
        quantization_config=FpxConfig(),
        device_map="auto",
        max_memory={"cpu": half},
    )
    assert_same_bits(model, quantized(dense))


@pytest.mark.parametrize("make", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3}, "has fpx version 3, and this release reads version 1 or 2"),
        ({"layout": 2}, "has fpx layout 2, and this release reads layout 1"),
        ({"rotation": True}, "has no rotation"),
    ],
)
def test_a_newer_config_is_refused(make, changes, cause, tmp_path):
    model = quantized(make())
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=cause):
        type(model).from_pretrained(tmp_path)


def text(value):
    return torch.tensor([*value.encode()], dtype=torch.uint8)


@pytest.mark.parametrize(("make", "name"), [(llama, "lm_head"), (flux, "proj_out")])
@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("weight", lambda _: text("fp6_e3m2 K=32 layout=2"), "saved with layout 2"),
        ("weight", lambda _: text("fp6_e3m2 K=31 layout=1"), "the file has K=31"),
        ("weight", None, "has its codes, but not their format"),
        ("codes", None, "has no codes"),
        ("scales", None, "has no scales"),
        ("scales", lambda scales: scales.half(), "its scales must be torch.int32"),
        ("scales", lambda scales: scales | 0x7F800000, "NaN or Inf"),
    ],
)
def test_a_damaged_layer_is_named(make, name, part, change, cause, tmp_path):
    model = quantized(make())
    model.save_pretrained(tmp_path)

    def edit(tensors):
        old = tensors.pop(f"{name}.{part}")
        if change:
            tensors[f"{name}.{part}"] = change(old)

    edit_tensors(tmp_path, edit)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize(("make", "name"), [(llama, "lm_head"), (flux, "proj_out")])
@pytest.mark.parametrize("change", [lambda weight: weight / 0, lambda weight: weight[1:]])
def test_a_bad_dense_weight_stops_the_load(make, name, change, tmp_path):
    dense = make()
    dense.save_pretrained(tmp_path)
    key = f"{name}.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises((ValueError, RuntimeError), match=r"NaN|conversion|shape|mismatched"):
        type(dense).from_pretrained(tmp_path, quantization_config=FpxConfig())


NEW_PROCESS = """
import sys
import torch, diffusers, transformers

folder = sys.argv[1]
classes = {"llama": transformers.LlamaForCausalLM, "gpt2": transformers.GPT2LMHeadModel,
           "flux": diffusers.FluxTransformer2DModel}
for name, kind in classes.items():
    try:
        kind.from_pretrained(f"{folder}/{name}", ignore_mismatched_sizes=True)
    except (RuntimeError, ValueError) as error:
        print(name, "refused:", error)

assert "torch_fpx_backend" not in sys.modules
import torch_fpx_backend
from support.hub_models import output

with torch.no_grad():
    for name, kind in classes.items():
        model = kind.from_pretrained(f"{folder}/{name}")
        torch.save((model.state_dict(), output(model)), f"{folder}/{name}.pt")
"""


def test_a_new_process_needs_our_package_and_then_gets_the_same_bits(tmp_path):
    models = {make.__name__: quantized(make()) for make in (llama, gpt2, flux)}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name, model in models.items():
        assert f"{name} refused:" in result.stdout
        state, out = torch.load(tmp_path / f"{name}.pt")
        assert_close(state, model.state_dict(), rtol=0, atol=0)
        assert torch.equal(out, output(model))
    assert result.stdout.count("import torch_fpx_backend before loading them") == 2
    assert result.stderr.count("Unknown quantization type, got fpx") == 2


@pytest.mark.parametrize("make", ONE_OF_EACH)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loaded_model_can_be_copied(make, duplicate, tmp_path):
    model = reloaded(make(), tmp_path / "dense", quantization_config=FpxConfig())
    for source in (model, reloaded(model, tmp_path / "fpx")):
        other = duplicate(source)
        other.load_state_dict(source.state_dict())
        assert_same_bits(other, model)
        assert torch.equal(output(other), output(model))


@pytest.mark.parametrize(
    "options",
    [
        {
            "quant_backend": "fpx",
            "quant_kwargs": {"format": "fp5"},
            "components_to_quantize": ["transformer", "text_encoder_2"],
        },
        {"quant_mapping": {"transformer": FpxConfig("fp5"), "text_encoder_2": FpxConfig("fp5")}},
    ],
)
def test_a_pipeline(options, tmp_path):
    expected = flux_pipeline()
    config = diffusers.PipelineQuantizationConfig(**options)
    absent = {"tokenizer": None, "tokenizer_2": None}
    pipeline = reloaded(expected, tmp_path / "dense", quantization_config=config, **absent)
    fpx.quantize_(expected.transformer, "fp5")
    fpx.quantize_(expected.text_encoder_2, "fp5")
    for loaded in (pipeline, reloaded(pipeline, tmp_path / "fpx", **absent)):
        for name in ("transformer", "text_encoder", "text_encoder_2", "vae"):
            assert_same_bits(getattr(loaded, name), getattr(expected, name))
    expected.transformer = dequantized_twin(expected.transformer)
    assert_close(picture(pipeline), picture(expected))


def test_from_single_file(tmp_path):
    dense = flux()
    dense.save_pretrained(tmp_path)
    model = type(dense).from_single_file(
        str(tmp_path / "diffusion_pytorch_model.safetensors"),
        config=str(tmp_path),
        quantization_config=FpxConfig(),
    )
    assert_same_bits(model, quantized(dense))
    assert_same_bits(reloaded(model, tmp_path / "fpx"), dense)
