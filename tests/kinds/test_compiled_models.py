"""Whole models with the other kinds compile to one graph, with no slower path."""

import inspect

import pytest
import torch
import transformers
from support.aten_graphs import skip_codegen
from support.hub_models import output, unet
from support.kinds import assert_near, gpt_oss, quantize_beside_twin
from support.twins import assert_as_close, sharpest_dtype

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
slow = pytest.mark.slow


def qwen3_moe():
    config = transformers.Qwen3MoeConfig(
        vocab_size=72,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=8,
        num_experts_per_tok=2,
        initializer_range=0.2,
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def decode(model, step):
    """The logits of three tokens after a prompt."""
    tokens = torch.arange(3, 63, 6, device=model.device)[None]
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    # transformers has renamed the argument.
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    state = {"cache" if is_renamed else "past_key_values": cache}
    model(tokens[:, :7], **state)
    steps = (step(tokens[:, [i]], **state).logits.clone() for i in range(7, 10))
    return torch.cat([*steps])


@pytest.mark.parametrize(
    ("build", "generates_code"),
    [(qwen3_moe, False), *(pytest.param(each, True, marks=slow) for each in (qwen3_moe, gpt_oss))],
)
@torch.no_grad()
def test_decoding_with_experts(build, generates_code, device, monkeypatch):
    dtype = sharpest_dtype(device)
    model = build().to(device, dtype)
    twin = quantize_beside_twin(model)
    twin.set_experts_implementation("eager")
    if not generates_code:
        skip_codegen(monkeypatch)
    options = {"strict": True, "triton.cudagraphs": device.type == "cuda"}
    out = decode(model, torch.compile(model, backend="fpx", fullgraph=True, options=options))
    rounded, exact = decode(twin, twin), decode(twin.double(), twin)
    if dtype == torch.float32:
        assert_near(out, exact)
    else:
        assert_as_close(out, rounded, exact)


@slow
@torch.no_grad()
def test_a_unet_with_convolutions():
    model = unet().to(memory_format=torch.channels_last)
    twin = quantize_beside_twin(model)
    model.compile(backend="fpx", fullgraph=True, options={"strict": True})
    assert_near(output(model), output(twin))
