"""quantize_ on subclasses of nn.Linear, which keep their class and forward."""

import copy
import logging
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close

import torch_fpx_backend as fpx


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Casting(nn.Linear):
    def forward(self, x):
        return linear(x, self.weight.to(x), self.bias.to(x))


class Transposing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.type_as(x).T + self.bias.to(x)


def quantized_and_twin(model, **options):
    twin = copy.deepcopy(model)
    report = fpx.quantize_(model, **options)
    for name in (layer.name for layer in report.layers):
        twin.get_submodule(name).weight.data = model.get_submodule(name).dequantize()
    return report, twin


@pytest.mark.parametrize("kind", [Doubled, Casting, Transposing])
def test_its_forward_runs_on_the_packed_weight(kind, device, caplog, fresh_dynamo):
    model = nn.Sequential(kind(128, 48, device=device))
    _, twin = quantized_and_twin(model)
    assert isinstance(model[0], kind)
    assert type(model[0]).__name__ == kind.__name__
    x = torch.randn(2, 3, 128, device=device, dtype=torch.float16)
    if kind is Doubled:
        model.half()
    with torch.no_grad():
        expected = twin.double()(x.double()).half()
        with caplog.at_level(logging.INFO, "torch_fpx_backend.weight"):
            assert_close(model(x), expected, atol=2e-3, rtol=2e-3)
        assert "dequantizes" not in caplog.text
        assert [(row.name, row.lowered) for row in fpx.explain(model, x).linears] == [("0", True)]


def test_a_gradient_reaches_the_input():
    model, x = Transposing(128, 48), torch.randn(3, 128, requires_grad=True)
    _, twin = quantized_and_twin(model)
    assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (model, twin)))


def test_a_write_gives_the_class_back():
    layer = Doubled(16, 8)
    _, twin = quantized_and_twin(layer)
    with torch.no_grad():
        for each in (layer, twin):
            each.weight.T[3:].add_(1)
    assert type(layer) is Doubled
    assert torch.equal(layer.weight, twin.weight)


def test_it_is_saved_and_pickled(tmp_path):
    model, fresh = (nn.Sequential(Doubled(40, 8)) for _ in range(2))
    fpx.quantize_(model)
    fpx.save(model, tmp_path / "model.safetensors")
    fpx.load_(fresh, tmp_path / "model.safetensors")
    x = torch.randn(3, 40)
    for each in (fresh, pickle.loads(pickle.dumps(model))):
        assert each[0].format == "fp6_e2m3"
        assert torch.equal(each(x), model(x))
    assert all(hasattr(model[0], key) for key in model[0].state_dict())


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_falcon(compiles, tmp_path, fresh_dynamo):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    auto = transformers.AutoModelForCausalLM
    model, tokens = auto.from_config(transformers.FalconConfig(**sizes)), torch.randint(64, (2, 5))
    report, twin = quantized_and_twin(model.eval())
    assert len(report.layers) == 4
    model.save_pretrained(tmp_path)
    again = auto.from_pretrained(tmp_path)
    assert again.transformer.h[0].mlp.dense_h_to_4h.format == "fp6_e2m3"
    twin.save_pretrained(tmp_path / "dense")
    at_load = auto.from_pretrained(tmp_path / "dense", quantization_config=fpx.FpxConfig())
    if compiles:
        again = torch.compile(again, backend="fpx", options={"strict": True})
    with torch.no_grad():
        for each in (model, again, at_load):
            assert_close(each(tokens).logits, twin(tokens).logits)
