"""PEFT adapts a model with a packed, tied embedding as it adapts the dense one."""

import peft
import pytest
import torch
from support.kinds import ALL_KINDS, assert_near, packed_names, quantize_beside_twin, tied_llama

import torch_fpx_backend as fpx

TOKENS = torch.tensor([[3, 9, 4, 7, 3]])
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
CONFIGS = {
    "tokens": lambda: peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 4]),
    "only tokens": lambda: peft.TrainableTokensConfig(token_indices=[3, 4]),
    "tied copy": lambda: peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "tied LoRA": lambda: peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "prompt": lambda: peft.PromptTuningConfig(prompt_tuning_init="SAMPLE_VOCAB", **PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(
        prefix_projection=True, encoder_hidden_size=32, **PROMPT
    ),
}


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def adapt(model, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, CONFIGS[config]())
    for _, parameter in sorted(trained(model).items()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("config", CONFIGS)
def test_an_adapter_computes_and_trains_as_on_the_dense_model(config):
    model = tied_llama()
    twin, count = quantize_beside_twin(model), len(packed_names(model))
    model, twin = adapt(model, config), adapt(twin, config)
    assert len(packed_names(model)) >= count
    assert trained(model).keys() == trained(twin).keys()
    out, exact = (each(input_ids=TOKENS, labels=TOKENS) for each in (model, twin))
    assert_near(out.logits, exact.logits)
    (out.loss + exact.loss).backward()
    for name, parameter in trained(twin).items():
        assert_near(trained(model)[name].grad, parameter.grad)


@pytest.mark.parametrize("config", ["prompt", "prefix"])
def test_a_trained_prompt_is_not_quantized(config):
    model = adapt(tied_llama(), config)
    before = trained(model)
    fpx.quantize_(model, include=ALL_KINDS)
    assert before
    assert trained(model).keys() == before.keys()
