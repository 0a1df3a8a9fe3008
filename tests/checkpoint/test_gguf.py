"""GGUF files: every type, shards, llama.cpp's conventions, and damage."""

import logging
import random

import gguf
import numpy as np
import pytest
import torch
import transformers
from support.checkpoint_files import contents, refused, with_layers
from support.gguf_files import TYPES, blocks, llama_tensors, write_gguf, write_llama

import torch_fpx_backend as fpx
from torch_fpx_backend._foreign import packer

FORMATS = {
    **{"Q8_0": "int8_g32", "Q4_0": "int4_g32", "Q5_0": "int5_g32", "IQ4_NL": "iq4_g32"},
    **{"Q4_1": "uint4_g32_offset", "Q5_1": "uint5_g32_offset", "MXFP4": "mxfp4", "NVFP4": "nvfp4"},
    **{name: name.lower() for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")},
}
WIDER = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]


def load_layer(stored, folder, device="cpu", **options):
    model = with_layers({"layer": stored[2].shape}).to(device)
    path = write_gguf(folder / "model.gguf", {"layer.weight": stored}, **options)
    (record,) = fpx.load_(model, path).layers
    # The reference rounds a product and a difference, and a fused multiply-add only once.
    ours, values = model.layer.weight.cpu() + 0, stored[2]
    has_minimums = stored[0].name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")
    torch.testing.assert_close(ours, values, rtol=0, atol=2**-23 * has_minimums)
    return record


@pytest.mark.parametrize("type", FORMATS)
def test_a_type_keeps_its_values_and_its_size(type, device, tmp_path):
    record = load_layer(blocks(type, 32, 4096), tmp_path, device)
    assert (record.source, record.format, record.note) == (type, FORMATS[type], "")
    assert record.bytes_before < record.bytes_after < 1.06 * record.bytes_before


@pytest.mark.parametrize("type", WIDER)
def test_a_type_without_a_kernel_is_widened_aloud(type, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        record = load_layer(blocks(type, 16, 1024), tmp_path)
    assert record.bytes_after < 9.1 / 8 * 16 * 1024
    assert f"layer: {type} -> {record.format} takes" in caplog.text


@pytest.mark.parametrize("type", ["Q2_K", "Q3_K", "Q5_K", "IQ4_XS"])
def test_blocks_that_cross_the_rows_keep_their_type_if_they_end_with_a_tile(type, tmp_path):
    for depth in (384, 320):
        metadata = {"comfy.gguf.orig_shape.layer.weight": [20, depth]}
        record = load_layer(blocks(type, 20, depth), tmp_path, metadata=metadata)
        assert (record.format == FORMATS[type]) == (depth == 384)


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "Q4_0", "IQ2_XS"])
@pytest.mark.parametrize("shape", [(600, 320), (514, 384), (32, 40), (16, 32, 3, 3)], ids=str)
def test_blocks_that_cross_the_rows(type, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "_BATCH", 1)
    metadata = {"comfy.gguf.orig_shape.layer.weight": [*shape]}
    record = load_layer(blocks(type, *shape), tmp_path, metadata=metadata)
    assert ("dense" in record.format) == (shape[-1] % 16 != 0)


def test_llamas_rows_are_put_back_and_its_head_shares_the_embedding(tmp_path):
    model = fpx.load(write_llama(tmp_path / "llama.gguf", tensors := llama_tensors("Q6_K")))
    for name, heads in (("q", 4), ("k", 2)):
        stored = tensors[f"blk.0.attn_{name}.weight"][2].view(heads, 64, 256)
        order = [2 * (row % 32) + row // 32 for row in range(64)]
        layer = model.get_submodule(f"model.layers.0.self_attn.{name}_proj")
        assert torch.equal(layer.dequantize(), stored[:, order].flatten(0, 1))
    assert model.lm_head.codes is model.model.embed_tokens.codes
    assert model.config.vocab_size == 40


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_mode_and_default_device_change_nothing(context, tmp_path):
    expected = fpx.load(path := write_llama(tmp_path / "llama.gguf", llama_tensors()))
    with context():
        model = fpx.load(path, "cpu")
        fpx.load_(expected, path)
    assert contents(model) == contents(expected)
    assert not any(each.is_inference() for each in (*model.parameters(), *model.buffers()))


def test_llama_3s_rotary_divisors_become_its_config(tmp_path):
    scaling = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(head_dim=64, rope_parameters=scaling)
    scaled = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    tensors = llama_tensors() | {"rope_freqs.weight": 5e5 ** -(torch.arange(32) / 32) / scaled}
    model = fpx.load(write_llama(tmp_path / "a.gguf", tensors, {"rope.freq_base": 5e5}))
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, scaled, rtol=1e-6, atol=0)
    tensors["rope_freqs.weight"][3] = 2
    with pytest.raises(ValueError, match=r"rope_freqs\.weight scales the rotary embedding"):
        fpx.load(write_llama(tmp_path / "b.gguf", tensors, {"rope.freq_base": 5e5}))


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 4.0}, 4),
        ({"rope.scaling.factor": 4.0, "rope.scaling.type": "linear"}, 4),
        ({"rope.scaling.factor": 4.0, "rope.scaling.type": "none"}, 1),
        ({"rope.scaling.type": "linear"}, 1),
    ],
)
def test_a_linear_rotary_factor_is_read_as_llama_cpp_does(settings, factor, tmp_path):
    model = fpx.load(write_llama(tmp_path / "a.gguf", llama_tensors(), settings))
    expected = 1e4 ** -(torch.arange(32) / 32) / factor
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, expected, rtol=1e-6, atol=0)


def test_a_scale_beside_another_type_than_nvfp4_is_not_dropped(tmp_path):
    model = fpx.load(write_llama(tmp_path / "a.gguf", tensors := llama_tensors()))
    path = write_llama(tmp_path / "b.gguf", tensors | {"blk.0.attn_v.scale": torch.tensor([2.0])})
    with refused(model, r"attn_v\.scale may change the result"):
        fpx.load_(model, path, strict=False)


def mixtral_file(path, **types):
    tensors = {k: v for k, v in llama_tensors().items() if "ffn" not in k or "norm" in k}
    tensors |= {f"blk.0.ffn_{n}_exps.weight": blocks(t, 3, 256, 256) for n, t in types.items()}
    tensors["blk.0.ffn_gate_inp.weight"] = torch.randn(3, 256)
    return write_llama(path, tensors, {"expert_count": 3, "expert_used_count": 2}), tensors


@pytest.mark.parametrize(("up", "format"), [("Q5_0", "int5_g32"), ("Q8_0", "dense float32")])
def test_experts_of_several_types(up, format, tmp_path):
    path, tensors = mixtral_file(tmp_path / "moe.gguf", gate="Q5_0", up=up, down="Q6_K")
    model = fpx.load(path)
    experts = model.model.layers[0].mlp.experts
    gate, up, down = (tensors[f"blk.0.ffn_{n}_exps.weight"][2] for n in ("gate", "up", "down"))
    formats = {layer.name.split(".")[-1]: layer.format for layer in model.fpx_report.layers}
    assert formats["gate_up_proj"] == format
    twin = fpx.load(mixtral_file(path, gate="Q4_0", up="Q4_0", down="Q4_0")[0])
    if "dense" not in format:
        twin.load_state_dict(model.state_dict())
        experts = twin.model.layers[0].mlp.experts
        assert "format=int5_g32/q6_k" in repr(experts)
    assert torch.equal(experts.gate_up_proj + 0, torch.cat([gate, up], 1))
    assert torch.equal(experts.down_proj + 0, down)


def test_shards_open_from_any_of_them_and_must_all_be_there(tmp_path):
    tensors = llama_tensors() | {"output.weight": blocks("Q8_0", 40, 256)}
    whole = fpx.load(write_llama(tmp_path / "whole.gguf", tensors))
    (folder := tmp_path / "split").mkdir()
    write_llama(folder / "model.gguf", tensors, split_max_tensors=4)
    first, second, last = sorted(folder.iterdir())
    for source in (folder, first, last):
        assert contents(fpx.load(source)) == contents(whole)
    second.unlink()
    with refused(whole, f"cannot read {second.name}"):
        fpx.load_(whole, first)
    with refused(whole, "one of 3 shards"):
        fpx.load_(whole, first.rename(folder / "renamed.gguf"))


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"blk.0.ffn_up.weight": None}, r"has no model\.layers\.0\.mlp\.up_proj\.weight"),
        ({"blk.0.ffn_up.weight": ("Q4_K", 128, 256)}, r"blk\.0\.ffn_up\.weight: .* \[128, 256\]"),
        ({"blk.0.attn_q.weight": ("Q4_K", 250, 256)}, r"blk\.0\.attn_q\.weight does not fit"),
        ({"blk.1.ffn_up.weight": ("Q4_K", 256, 256)}, r"no place for blk\.1\.ffn_up\.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_model(change, match, tmp_path):
    model = fpx.load(write_llama(tmp_path / "good.gguf", tensors := llama_tensors()))
    tensors |= {name: each and blocks(*each) for name, each in change.items()}
    path = write_llama(tmp_path / "bad.gguf", {k: v for k, v in tensors.items() if v is not None})
    with refused(model, match, path):
        fpx.load_(model, path)


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "Q8_0", "MXFP4", "IQ3_S"])
def test_a_scale_that_is_not_a_number(type, tmp_path):
    bad = blocks(type, 16, 256)
    bad[1][-1] = 255
    path = write_gguf(tmp_path / "a.gguf", {"a.weight": blocks(type, 16, 256), "b.weight": bad})
    with refused(model := with_layers({"a": (16, 256), "b": (16, 256)}), r"b\.weight: ", path):
        fpx.load_(model, path)


def test_what_is_not_supported_is_named(tmp_path):
    path, model = tmp_path / "a.gguf", with_layers({"layer": (1, 256)})
    write_gguf(path, {"layer.weight": (TYPES.Q8_K, np.zeros((1, 292), np.uint8))})
    with refused(model, r"layer\.weight: its type Q8_K is not supported"):
        fpx.load_(model, path)
    write_gguf(path, {"layer.weight": torch.ones(1, 256)}, endianess=gguf.GGUFEndian.BIG)
    with refused(model, "big-endian"):
        fpx.load_(model, path)
    with pytest.raises(ValueError, match=r"llama\.block_count does not fit"):
        fpx.load(write_llama(path, llama_tensors(), {"block_count": 2**30}))
    with pytest.raises(ValueError, match="no mapping for the GGUF architecture 'olmo'"):
        fpx.load(write_gguf(path, llama_tensors(), "olmo"))


def test_a_damaged_file_is_refused_or_loads(tmp_path):
    tensors = {"a.weight": blocks("Q4_K", 2, 256), "b.weight": blocks("NVFP4", 2, 64)}
    metadata = {"tokens": ["x"] * 3, "comfy.gguf.orig_shape.a.weight": [2, 256]}
    path = write_gguf(tmp_path / "a.gguf", tensors | {"b.scale": torch.ones(1)}, "test", metadata)
    whole, rng, messages = path.read_bytes(), random.Random(0), []
    header = gguf.GGUFReader(path).data_offset
    with refused(
        model := with_layers({"a": (2, 256), "b": (2, 64)}), r"damaged: b\.weight: it ends"
    ):
        path.write_bytes(whole[: header + 300])
        fpx.load_(model, path)
    for at in range(0, header, 2):
        byte = bytes([rng.choice([0, 1, 9, 127, 255, rng.randrange(256)])])
        for damaged in (whole[:at], whole[:at] + byte + whole[at + 1 :]):
            path.write_bytes(damaged)
            before = contents(model)
            try:
                fpx.load_(model, path)
            except ValueError as error:
                messages.append(str(error))
                assert contents(model) == before
    assert len(messages) > 0.75 * header
    assert all(each.isprintable() and str(path) in each for each in messages)
