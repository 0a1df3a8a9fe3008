"""Every kind of module saves, loads, offloads and turns dense again as a linear layer does."""

import copy
import itertools
import json
import pickle
from functools import partial

import accelerate
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.command import run_fpx
from support.hub_models import assert_same_bits, mixtral, output, unet
from support.kinds import (
    ALL_KINDS,
    MODELS,
    assert_near,
    bart,
    gemma,
    gpt_oss,
    packed_bytes,
    packed_names,
    quantize_beside_twin,
    tied_llama,
)
from torch.multiprocessing.reductions import StorageWeakRef

import torch_fpx_backend as fpx
from torch_fpx_backend._integrations import loading

each_model = pytest.mark.parametrize("build", MODELS)


def quantized(build, format="int4_g32_zp"):
    model = build()
    return model, quantize_beside_twin(model, format)


def assert_same(loaded, model):
    """The size shows that what was tied is still tied."""
    assert_same_bits(loaded, model)
    assert packed_bytes(loaded) == packed_bytes(model)
    assert torch.equal(output(loaded), output(model))


def assert_dense(model, twin):
    assert [*map(type, model.modules())] == [*map(type, twin.modules())]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert packed_bytes(model) == packed_bytes(twin)


@each_model
def test_save_and_load(build, tmp_path):
    model, twin = quantized(build)
    assert_near(output(model), output(twin))
    fpx.save(model, path := tmp_path / "packed.safetensors")
    assert safe_open(path, "pt").metadata()["fpx_version"] == "2"
    with torch.device("meta"):
        empty = build()
    with accelerate.init_empty_weights():
        planned = build()
    fpx.quantize_(planned, include=ALL_KINDS)
    for loaded in (build(), empty, planned, quantized(build, "int8")[0]):
        fpx.load_(loaded, path)
        assert_same(loaded, model)
    fpx.save(twin, path)
    fpx.load_(model, path)
    assert_dense(model, twin)


@each_model
def test_state_dicts_and_pickles(build):
    model, twin = quantized(build)
    other, dense = quantized(build, "int8")[0], build()
    for each in (other, dense):
        each.load_state_dict(pickle.loads(pickle.dumps(model.state_dict())))
    assert_dense(dense, twin)
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(each, model)
    with pytest.raises(ValueError, match="load unquantized weights before quantize_"):
        model.load_state_dict(twin.state_dict())


@each_model
def test_a_folder_in_shards(build, tmp_path):
    model, twin = quantized(build)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["version"] == 2
    shards = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    codes = [tensor for shard in shards for key, tensor in shard.items() if key.endswith("codes")]
    assert len(shards) > 1
    assert len(codes) == sum(name.endswith("codes") for name, _ in model.named_parameters())

    loaded, by_load, resumed = type(model).from_pretrained(tmp_path), build(), quantized(build)[0]
    fpx.load_(by_load, tmp_path)
    tensors = {key: tensor for shard in shards for key, tensor in shard.items()}
    assert not resumed.load_state_dict(tensors, strict=False).unexpected_keys
    for each in (loaded, by_load, resumed):
        assert_same(each, model)
    loaded.save_pretrained(tmp_path / "again")
    assert_same(type(model).from_pretrained(tmp_path / "again"), model)
    loaded.dequantize()
    assert_dense(loaded, twin)


@each_model
def test_quantizing_on_load_gives_the_same_bits(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path)
    expected = fpx.quantize_(model, "nvfp4", include=ALL_KINDS)
    config = fpx.FpxConfig("nvfp4", include=ALL_KINDS)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert_same(loaded, model)
    assert loaded.hf_quantizer.report.layers == expected.layers
    loaded.save_pretrained(tmp_path / "packed")
    assert_same(type(model).from_pretrained(tmp_path / "packed"), model)


def test_loading_holds_one_dense_stack_at_a_time(tmp_path, monkeypatch):
    config = mixtral().config
    config.num_hidden_layers = 3
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    round_in_form, stacks = loading.round_in_form, []

    def watch(weight, form, *args):
        if form.kind == "experts":
            assert all(stack.expired() for stack in stacks)
            stacks.append(StorageWeakRef(weight.untyped_storage()))
        return round_in_form(weight, form, *args)

    monkeypatch.setattr(loading, "round_in_form", watch)
    transformers.AutoModel.from_pretrained(tmp_path, quantization_config=fpx.FpxConfig())
    assert len(stacks) == 6


@pytest.mark.parametrize("factor", [1, -1, 2])
def test_a_head_that_the_checkpoint_has_too_is_tied_only_if_it_is_equal(factor, tmp_path):
    model = tied_llama()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = fpx.FpxConfig(include=ALL_KINDS)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    loaded.save_pretrained(tmp_path / "packed")
    for each in (loaded, type(model).from_pretrained(tmp_path / "packed")):
        head, table = each.lm_head, each.model.embed_tokens
        assert (head.codes is table.codes) == (head.scales is table.scales) == (factor == 1)
        assert torch.equal(head.dequantize(), factor * table.weight)


@pytest.mark.parametrize(
    ("table", "include", "on_load"),
    [
        ("shared", ALL_KINDS, True),
        ("encoder.embed_tokens", ALL_KINDS, True),
        ("shared", ["embedding"], False),
        ("shared", ["linear"], False),
        ("shared", ["linear", "embedding=fp6_e2m3"], False),
    ],
)
def test_embeddings_follow_their_own_table_and_not_the_head(table, include, on_load, tmp_path):
    """Flan-T5 declares four weights as tied, and stores two that differ."""
    config = transformers.T5Config(vocab_size=72, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    build = partial(transformers.T5ForConditionalGeneration, config)
    build().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[f"{table}.weight"] = rows = tensors.pop("shared.weight")
    tensors["lm_head.weight"] = head = torch.randn_like(rows)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    options = {"quantization_config": fpx.FpxConfig("int8", include=include)} if on_load else {}
    model = build.func.from_pretrained(tmp_path, **options)
    if not on_load:
        fpx.quantize_(model, "int8", include=include)
    assert_near(model.lm_head.weight, head, 0.01)
    for part in (model.encoder, model.decoder):
        assert_near(part.embed_tokens.weight, rows, 0.04)
        assert {*part.embed_tokens.parameters()} == {*model.shared.parameters()}

    model.save_pretrained(folder := tmp_path / "packed")
    fpx.save(model, file := tmp_path / "packed.safetensors")
    loaded = [build.func.from_pretrained(folder)]
    for path, device in itertools.product((folder, file), ("cpu", "meta")):
        with torch.device(device):
            loaded.append(build())
        fpx.load_(loaded[-1], path)
    for each in loaded:
        assert_same_bits(each, model)
        assert packed_bytes(each) == packed_bytes(model)


def test_a_weight_that_the_model_would_not_save_is_saved_once_it_is_rounded(tmp_path):
    """Marian computes its table of positions."""
    sizes = {k: v for k, v in bart().config.to_diff_dict().items() if k != "model_type"}
    config = transformers.MarianConfig(**sizes)
    model, by_load = (transformers.MarianMTModel(config).eval() for _ in range(2))
    fpx.quantize_(model, include=ALL_KINDS)
    model.save_pretrained(tmp_path)
    fpx.load_(by_load, tmp_path)
    for each in (type(model).from_pretrained(tmp_path), by_load):
        assert_same_bits(each, model)
        assert packed_bytes(each) == packed_bytes(model)


def test_ties_that_are_given_as_patterns_can_be_made_again():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=72, num_hidden_layers=1, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    twin = quantize_beside_twin(model)
    assert model.get_expanded_tied_weights_keys(all_submodels=True) == ties
    model.tie_weights()
    assert model.get_output_embeddings().codes is model.get_input_embeddings().codes
    assert_near(output(model), output(twin))


@each_model
def test_offloading(build, device, tmp_path):
    model, _ = quantized(build)
    expected = output(copy.deepcopy(model).to(device), device)
    on_cpu = accelerate.cpu_offload(copy.deepcopy(model), device)
    on_disk = accelerate.disk_offload(model, tmp_path, device)
    for each in (on_cpu, on_disk):
        for _ in range(2):
            assert torch.equal(output(each, device), expected)
            assert all(parameter.is_meta for parameter in each.parameters())


@pytest.mark.parametrize("build", [gemma, mixtral])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_device_map_with_the_disk(build, is_stored, tmp_path):
    model = build()
    if not is_stored:
        model.save_pretrained(tmp_path)
    fpx.quantize_(model, include=ALL_KINDS)
    if is_stored:
        model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers", "lm_head"], "disk")
    loaded = type(model).from_pretrained(
        tmp_path,
        device_map=places | {"model.norm": "cpu", "model.rotary_emb": "cpu"},
        offload_folder=tmp_path / "offload",
        **({} if is_stored else {"quantization_config": fpx.FpxConfig(include=ALL_KINDS)}),
    )
    assert loaded.model.embed_tokens.codes.is_meta
    assert torch.equal(output(loaded), output(model))
    loaded.save_pretrained(tmp_path / "again")
    assert_same(type(model).from_pretrained(tmp_path / "again"), model)


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_group_offloading(level, device):
    model, _ = quantized(unet)
    expected = output(copy.deepcopy(model).to(device), device)
    model.enable_group_offload(device, offload_type=level, num_blocks_per_group=1)
    assert torch.equal(output(model, device), expected)


def test_the_command_line(tmp_path, capsys):
    model = gpt_oss()
    model.save_pretrained(tmp_path / "dense")
    folders = (tmp_path / "dense", tmp_path / "packed")
    run_fpx(capsys, "quantize", *folders, "--include", "experts,embedding=int8", "--device", "cpu")
    fpx.quantize_(model, include=["experts", "embedding=int8"])
    assert_same(type(model).from_pretrained(tmp_path / "packed"), model)


def test_only_linears_are_version_1_and_keep_their_dense_experts(tmp_path):
    model = mixtral()
    model.save_pretrained(tmp_path / "dense")
    config = fpx.FpxConfig(include=["linear", "conv"])
    model = type(model).from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path / "packed")
    assert json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"] == {
        "quant_method": "fpx",
        "version": 1,
        "layout": 1,
        "format": "fp6_e2m3",
        "group_size": None,
        "search": False,
        "modules_to_not_convert": None,
    }
    loaded = type(model).from_pretrained(tmp_path / "packed")
    assert not any("experts" in name for name in packed_names(loaded))
    assert_same(loaded, model)


def test_a_checkpoint_that_lacks_one_stack_is_refused(tmp_path):
    def drop_stack():
        tensors = load_file(file := tmp_path / "model.safetensors")
        kept = {key: each for key, each in tensors.items() if "experts.down_proj" not in key}
        save_file(kept, file, {"format": "pt"})

    model = gpt_oss()
    model.save_pretrained(tmp_path)
    drop_stack()
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.mlp\.experts\.down_proj"):
        type(model).from_pretrained(tmp_path, quantization_config=fpx.FpxConfig(include=ALL_KINDS))
    fpx.quantize_(model, include=ALL_KINDS)
    model.save_pretrained(tmp_path)
    drop_stack()
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.mlp\.experts\.down_proj"):
        type(model).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="experts quantized, but not its down_proj"):
        fpx.load_(gpt_oss(), tmp_path, strict=False)


def test_the_same_matrix_in_another_shape_is_refused(tmp_path):
    layer, other = torch.nn.Conv2d(32, 8, (2, 3)), torch.nn.Conv2d(32, 8, (3, 2))
    fpx.quantize_(layer, include=["conv"])
    fpx.save(layer, path := tmp_path / "conv.safetensors")
    with pytest.raises(
        ValueError, match=r"file has conv shape=8,32,2,3 .* has conv shape=8,32,3,2"
    ):
        fpx.load_(other, path)
    with pytest.raises(ValueError, match=r"8,32,3,2 .* state dict has .*8,32,2,3"):
        other.load_state_dict(layer.state_dict())
