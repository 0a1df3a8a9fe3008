"""convert_ on the layers of bitsandbytes, and on the GGUF layers of diffusers and transformers."""

import bitsandbytes as bnb
import diffusers
import pytest
import torch
import transformers
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from support.checkpoint_files import refused
from support.gguf_files import blocks
from support.outside_files import outside_path
from torch import nn
from transformers.integrations.gguf.utils import GgufEmbedding, GgufExperts, GgufLinear

import torch_fpx_backend as fpx


def diffusers_layer(stored):
    layer = GGUFLinear(*stored[2].shape[::-1], True, torch.float32)
    layer.weight = GGUFParameter(torch.from_numpy(stored[1]), quant_type=stored[0])
    return layer


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("depth", [128, 24])
def test_four_bits(depth, kind, double):
    layer = bnb.nn.Linear4bit(depth, 40, quant_type=kind, compress_statistics=double).to("cpu")
    values = bnb.functional.dequantize_4bit(layer.weight, layer.weight.quant_state).float()
    calls, x = [], torch.randn(3, depth)
    layer.register_forward_hook(lambda *_: calls.append(1))
    (record,) = fpx.convert_(layer).layers
    assert type(layer) is (fpx.FpxLinear if depth == 128 else nn.Linear)
    assert record.source == kind.upper()
    torch.testing.assert_close(layer.weight + 0, values, rtol=2**-22, atol=0)
    torch.testing.assert_close(layer(x), x @ values.T + layer.bias)
    assert calls == [1]


def test_eight_bits_and_embeddings():
    linear = bnb.nn.Linear8bitLt(64, 24, has_fp16_weights=False)
    tables = [bnb.nn.EmbeddingNF4(24, 64), bnb.nn.Embedding8bit(24, 64)]
    model = nn.Sequential(linear, *tables, bnb.nn.Linear8bitLt(8, 8)).to("cpu")
    values = [linear.weight.data * linear.weight.SCB[:, None] / 127]
    values += [table(torch.arange(24)) for table in tables]
    report = fpx.convert_(model)
    assert [layer.format for layer in report.layers] == ["int8", "nf4_g128", "int8"]
    assert "not quantized it yet" in report.skipped[0].reason
    ours = [linear.dequantize(), *(table(torch.arange(24)) for table in tables)]
    torch.testing.assert_close(ours, values, rtol=2**-22, atol=0)


def test_transformers_layers_keep_their_tie_and_their_order_of_inputs():
    type, data, values = blocks("Q6_K", 24, 256)
    table, head, mixed = GgufEmbedding(24, 256, type), *(GgufLinear(256, 24, type) for _ in "ab")
    table.weight.data = mixed.weight.data = torch.from_numpy(data)
    head.weight, mixed.input_permutation = table.weight, torch.arange(256).roll(128)
    experts = GgufExperts(2, 256, 256, type, type, nn.SiLU())
    report = fpx.convert_(nn.Sequential(table, head, mixed, experts))
    assert head.codes is table.codes
    assert torch.equal(table(torch.arange(24)), values)
    x = torch.randn(2, 256)
    torch.testing.assert_close([head(x), mixed(x)], [x @ values.T, x.roll(128, 1) @ values.T])
    assert "use fpx.load" in report.skipped[0].reason


def test_a_bad_weight_changes_nothing():
    good, bad = blocks("Q8_0", 8, 32), blocks("Q8_0", 8, 32)
    bad[1][0] = 255
    model = nn.Sequential(diffusers_layer(good), diffusers_layer(bad))
    with refused(model, "cannot convert 1: .*NaN"):
        fpx.convert_(model)


def test_a_diffusers_model_then_saves_as_ours(tmp_path):
    folder, kind = outside_path("golden/models/gguf_wan_q4_0"), diffusers.WanTransformer3DModel
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    file = str(folder / "model.gguf")
    model = kind.from_single_file(file, config=str(folder), quantization_config=config)
    assert sum("dense" not in each.format for each in fpx.convert_(model).layers) == 10
    model.float().save_pretrained(tmp_path)
    inputs = torch.randn(1, 4, 2, 4, 4), torch.tensor([5.0]), torch.randn(1, 3, 32)
    assert torch.equal(fpx.load(tmp_path)(*inputs).sample, fpx.load(folder)(*inputs).sample)


def test_a_transformers_model_then_saves_as_ours(tmp_path):
    folder = outside_path("golden/models/bnb_llama_nf4_double")
    kind, ids = transformers.AutoModelForCausalLM, torch.arange(9)[None]
    model = kind.from_pretrained(folder, device_map="cpu", dtype=torch.float32)
    assert len(fpx.convert_(model).layers) == 7
    model.to(torch.float32).save_pretrained(tmp_path)
    expected = fpx.load(folder, dtype=torch.float32)(ids).logits
    assert torch.equal(fpx.load(tmp_path)(ids).logits, expected)
