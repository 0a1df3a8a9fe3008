"""The quantized experts module, against transformers' own loop over the experts in float64."""

import copy

import peft
import pytest
import torch
from support.hub_models import mixtral, output
from support.kinds import assert_near, gpt_oss, packed_names, quantize_beside_twin
from support.twins import compiled
from torch import nn
from transformers.activations import ACT2FN

import torch_fpx_backend as fpx


def experts_of(build, device="cpu", activation=None):
    model = build().to(device)
    model.set_experts_implementation("eager")
    experts = model.model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.3)
    if activation:
        experts.act_fn = ACT2FN[activation]
    return experts, quantize_beside_twin(experts).double()


def routed(experts, tokens, device="cpu"):
    count, size = experts.num_experts, experts.config.hidden_size
    index = torch.rand(tokens, count, device=device).argsort()[:, :2]
    return torch.randn(tokens, size, device=device), index, torch.rand(tokens, 2, device=device)


def exact(twin, x, index, weights):
    return twin(x.double(), index, weights.double())


@pytest.mark.parametrize("build", [mixtral, gpt_oss])
def test_any_routing(build, device):
    experts, twin = experts_of(build, device)
    x, index, weights = routed(experts, 9, device)
    # Then all tokens go to one expert, and the others are empty.
    for each in (index, torch.ones_like(index)):
        assert_near(experts(x, each, weights), exact(twin, x, each, weights))
    assert experts(x[:0], index[:0], weights[:0]).shape == (0, x.shape[1])


@pytest.mark.parametrize("name", ["swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2"])
def test_each_activation(name):
    experts, twin = experts_of(mixtral, activation=name)
    x, index, weights = routed(experts, 3)
    out = experts(x, top_k_weights=weights, top_k_index=index)
    assert_near(out, exact(twin, x, index, weights))


@pytest.mark.parametrize("build", [mixtral, gpt_oss])
def test_gradients_reach_the_tokens_and_the_router(build):
    experts, twin = experts_of(build)
    x, index, weights = routed(experts, 5)
    inputs = (x.requires_grad_(), weights.requires_grad_())
    ours, theirs = (
        torch.autograd.grad(out.square().sum(), inputs)
        for out in (experts(x, index, weights), exact(twin, x, index, weights))
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert_near(found, expected)


@pytest.mark.parametrize("build", [mixtral, pytest.param(gpt_oss, marks=pytest.mark.slow)])
def test_one_graph_serves_any_number_of_tokens(build, device, fresh_dynamo):
    experts, twin = experts_of(build, device)
    # On a GPU, float32 takes the scalar kernel, which `strict` refuses.
    run = compiled(experts, dynamic=True, strict=device.type == "cpu")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 41):
            call = routed(experts, tokens, device)
            assert_near(run(*call), exact(twin, *call))


def test_explain_names_the_stacks(fresh_dynamo):
    experts, _ = experts_of(mixtral)
    with torch.no_grad():
        found = fpx.explain(experts, *routed(experts, 3)).linears
    assert [(each.name, each.fusions) for each in found] == [
        ("gate_up_proj", ("swiglu",)),
        ("down_proj", ("weighted sum",)),
    ]


def test_each_expert_has_the_bits_of_a_linear_layer():
    experts = gpt_oss().model.layers[0].mlp.experts
    linear = nn.Linear(20, 40)
    linear.weight.data = experts.down_proj.data[3].T.clone()
    fpx.quantize_(nn.ModuleList([experts, linear]), "nvfp4", include=["linear", "experts"])
    assert torch.equal(experts.down_proj[3].T, linear.dequantize())


def test_a_write_to_one_stack_makes_both_dense():
    experts, twin = experts_of(mixtral)
    other = experts.gate_up_proj
    experts.down_proj.data[1] = 0
    other[0] = 0
    twin.down_proj.data[1] = twin.gate_up_proj.data[0] = 0
    assert type(experts) is type(twin)
    torch.testing.assert_close(experts.double().state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_hook_from_before_runs_the_packed_form(caplog):
    from accelerate.hooks import ModelHook, add_hook_to_module

    experts = mixtral().model.layers[0].mlp.experts
    twin = quantize_beside_twin(copy.deepcopy(experts))
    fpx.quantize_(add_hook_to_module(experts, ModelHook()), include=["experts"])
    caplog.set_level("INFO", "torch_fpx_backend.weight")
    call = routed(experts, 3)
    assert_near(experts(*call), twin(*call))
    assert not caplog.records


def test_experts_that_peft_adapts_become_dense():
    model = mixtral()
    twin = quantize_beside_twin(model, include=["linear", "experts"])
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        target_parameters=["experts.down_proj"],
        init_lora_weights=False,
    )
    for each in (model, twin):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(copy.deepcopy(config), each)
    assert not any("experts" in name for name in packed_names(model))
    assert_near(output(model), output(twin))
