"""fpx quantize on single files, and on what other tools have quantized."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from support.gguf_files import LLAMA, llama_tensors, write_gguf, write_llama
from support.hub_models import formats, llama
from support.integer_files import gptq

import torch_fpx_backend as fpx

IDS = torch.arange(9)[None]


def test_a_gguf_file_keeps_its_values_unless_a_format_is_named(command, tmp_path):
    file = write_llama(tmp_path / "tiny.gguf", llama_tensors())
    status, printed, _ = command(file, tmp_path / "kept")
    assert (status, "Q4_K -> q4_k" in printed) == (0, True)
    source, kept = fpx.load(file), fpx.load(tmp_path / "kept", dtype=torch.float32)
    assert torch.equal(kept(IDS).logits, source(IDS).logits)

    assert command(file, tmp_path / "again", "--format", "int8", "--skip", "mlp")[0] == 0
    again, name = fpx.load(tmp_path / "again"), "model.layers.0.self_attn.q_proj"
    assert {key for key, format in formats(again).items() if format == "int8"} == {
        f"model.layers.0.self_attn.{letter}_proj" for letter in "qkvo"
    }
    layer = fpx.FpxLinear(256, 256, False)
    layer.weight = torch.nn.Parameter(source.get_submodule(name).dequantize())
    fpx.quantize_(layer, "int8")
    assert torch.equal(again.get_submodule(name).dequantize(torch.float32), layer.dequantize())

    status, _, error = command(file, tmp_path / "refused", "--search")
    assert (status, "only with --format" in error) == (2, True)
    assert not (tmp_path / "refused").exists()


def test_the_tokenizer_is_written_from_any_shard(command, tmp_path):
    metadata = {f"llama.{key}": value for key, value in LLAMA.items()}
    metadata |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["a b", "ab c"]}
    metadata |= {"tokenizer.ggml.tokens": ["a", "b", "c", "ab", "abc"]}
    write_gguf(tmp_path / "tiny.gguf", llama_tensors(), "llama", metadata, split_max_tensors=6)
    assert command(tmp_path / "tiny-00002-of-00002.gguf", out := tmp_path / "out")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(out)("abcba").input_ids == [4, 1, 0]


def test_a_gptq_folder_keeps_its_other_files_but_not_its_tools_config(command, tmp_path):
    (model := llama()).save_pretrained(folder := tmp_path / "gptq")
    stored = gptq(4, 16, *model.lm_head.weight.shape)
    tensors = load_file(folder / "model.safetensors") | stored.named("lm_head")
    del tensors["lm_head.weight"]
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(stored.config))
    (folder / "vocab.txt").write_text("a")
    assert command(folder, out := tmp_path / "out")[0] == 0
    assert torch.equal(
        type(model).from_pretrained(out).lm_head.dequantize().double(), stored.weight
    )
    assert [(out / name).exists() for name in ("vocab.txt", "quantize_config.json")] == [
        True,
        False,
    ]


def test_a_dense_file_is_quantized(command, tmp_path):
    (model := llama()).save_pretrained(folder := tmp_path / "dense")
    file = (folder / "model.safetensors").rename(tmp_path / "bare.safetensors")
    assert command(file, tmp_path / "out", "--config", folder)[0] == 0
    fpx.quantize_(model)
    assert torch.equal(fpx.load(tmp_path / "out")(IDS).logits, model(IDS).logits)
