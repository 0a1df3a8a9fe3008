"""What the libraries make of a quantized model's sizes, and of a head of another size."""

import pytest
import torch
from support.hub_models import flux, llama

from torch_fpx_backend import FpxConfig, FpxLinear, quantize_


@pytest.mark.parametrize("make", [llama, flux])
def test_parameters_are_counted_as_in_the_dense_model(make):
    model = make()
    counts = [model.num_parameters(exclude_embeddings=flag) for flag in (False, True)]
    weights = sum(n * k for n, k in (layer.shape for layer in quantize_(model).layers))
    assert [model.num_parameters(exclude_embeddings=flag) for flag in (False, True)] == counts
    assert model.num_parameters(only_trainable=True) == counts[0] - weights


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("way", ["quantize_", "FpxConfig", "saved"])
def test_a_resized_head_is_trained_if_the_model_is(way, is_trained, tmp_path):
    model = llama()
    if way != "FpxConfig":
        quantize_(model)
    if way != "quantize_":
        model.save_pretrained(tmp_path)
        options = {"quantization_config": FpxConfig()} if way == "FpxConfig" else {}
        model = type(model).from_pretrained(tmp_path, **options)
    assert isinstance(model.lm_head, FpxLinear)
    before = model.lm_head.dequantize()
    if not is_trained:
        model.requires_grad_(False)
    model.resize_token_embeddings(len(before) + 8, mean_resizing=False)
    assert model.lm_head.weight.requires_grad == is_trained
    assert torch.equal(model.lm_head.weight[:-8], before)


def test_a_saved_head_of_another_size_is_refused(tmp_path):
    quantize_(model := llama())
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lm_head.*N=80.*ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path, vocab_size=80, ignore_mismatched_sizes=True)
