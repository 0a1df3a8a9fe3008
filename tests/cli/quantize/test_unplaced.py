"""Tensors that the model's class has no place for go along, and trouble no loader."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.hub_models import assert_same_bits, flux, llama, mixtral

from torch_fpx_backend import load_, quantize_
from torch_fpx_backend._cli.checkpoint_layers import read_layers


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def save_with(model, extras, folder, **options):
    model.save_pretrained(folder, **options)
    (file,) = folder.glob("*.safetensors")
    save_file(stored(folder) | extras, file.with_name("new"), {"format": "pt"})
    file.with_name("new").replace(file)


@pytest.mark.parametrize(
    ("make", "variant", "is_ignored"),
    [
        (llama, None, False),
        (llama, "fp16", True),
        (mixtral, None, False),
        (flux, None, True),
        (flux, "fp16", False),
    ],
)
def test_they_go_along(make, variant, is_ignored, command, tmp_path, monkeypatch):
    expected, dense, out = make(), tmp_path / "dense", tmp_path / "out"
    kind = type(expected)
    if is_ignored:  # The libraries then do not report them.
        patterns = ["mtp", r"layers\.9", "to_q"]  # The last matches tensors that have a place.
        monkeypatch.setattr(kind, "_keys_to_ignore_on_load_unexpected", patterns)
    extras = {
        "mtp.fc.weight": torch.randn(8, 16).bfloat16(),
        "mtp.steps": torch.arange(3),
        "model.layers.9.block_sparse_moe.experts.0.w1.weight": torch.randn(4, 4),
    }
    save_with(expected, extras, dense, variant=variant)
    for flags in ((), ("--overwrite",)):
        assert command(dense, out, *flags)[0] == 0
    report = quantize_(expected)
    written = stored(out)
    torch.testing.assert_close({key: written[key] for key in extras}, extras, rtol=0, atol=0)
    assert len(read_layers(out).layers) == sum(each.kind == "linear" for each in report.layers)

    model, info = kind.from_pretrained(out, variant=variant, output_loading_info=True)
    assert not any(info.values())
    assert_same_bits(model, expected)
    load_(model := make(), out)
    assert_same_bits(model, expected)


def test_a_scale_beside_a_quantized_layer_and_a_dtype(command, tmp_path):
    expected, dense, out = llama(), tmp_path / "dense", tmp_path / "out"
    linears = [n for n, each in expected.named_modules() if isinstance(each, torch.nn.Linear)]
    save_with(expected, {f"{name}.input_scale": torch.tensor(0.5) for name in linears}, dense)
    assert command(dense, out, "--dtype=float16")[0] == 0
    assert stored(out)["lm_head.input_scale"].dtype == torch.float16
    quantize_(expected.half())
    model, info = type(expected).from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(model.lm_head.dequantize(), expected.lm_head.dequantize())
    with pytest.raises(ValueError, match="opened without its quantization_config"):
        type(model).from_pretrained(out, config=expected.config, ignore_mismatched_sizes=True)


def test_a_saved_model_can_be_dequantized_and_quantized_again(command, source, tmp_path):
    assert command(source, tmp_path / "out")[0] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    weight = model.lm_head.dequantize()
    model.save_pretrained(tmp_path / "saved")
    model.dequantize().save_pretrained(tmp_path / "rounded")
    assert torch.equal(stored(tmp_path / "rounded")["lm_head.weight"], weight)
    assert command(tmp_path / "rounded", tmp_path / "again")[0] == 0


def test_a_class_with_a_place_loads_them(command, tmp_path):
    dense, out, score = tmp_path / "dense", tmp_path / "out", torch.randn(2, 32)
    save_with(llama(), {"score.weight": score}, dense)
    assert command(dense, out)[0] == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    assert torch.equal(model.score.weight, score)


def test_transformers_finds_its_mtp_head(command, tmp_path, monkeypatch):
    if (mtp := getattr(transformers.modeling_layers, "MtpModel", None)) is None:
        pytest.skip("this release of transformers has no MtpModel")
    kind, dense, out = transformers.DeepseekV3ForCausalLM, tmp_path / "dense", tmp_path / "out"
    monkeypatch.setattr(kind, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.1.*"])
    sizes = ("vocab_size", "hidden_size", "moe_intermediate_size", "kv_lora_rank", "q_lora_rank")
    counts = ("num_attention_heads", "num_key_value_heads", "n_routed_experts", "num_hidden_layers")
    options = dict.fromkeys(sizes, 16) | dict.fromkeys(counts, 2)
    model = kind(transformers.DeepseekV3Config(first_k_dense_replace=0, **options))
    model.config.num_hidden_layers = 1  # The second layer becomes the head.
    shapes = {"enorm": 16, "hnorm": 16, "shared_head.norm": 16, "eh_proj": (16, 32)}
    extras = {f"model.layers.1.{name}.weight": torch.ones(size) for name, size in shapes.items()}
    save_with(model, extras, dense)
    assert command(dense, out)[0] == 0
    heads = [mtp.from_pretrained(kind.from_pretrained(folder)) for folder in (out, dense)]
    torch.testing.assert_close(*(head.layers.state_dict() for head in heads), rtol=0, atol=0)
