"""Guards that repeat another are dropped, and every change to a model is still noticed."""

import pytest
import torch
from support.aten_graphs import skip_codegen
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.testing import assert_close

import torch_fpx_backend as fpx

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def scaled_class():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.stored = nn.Linear(16, 16), 2.0

        @property
        def factor(self):
            return self.stored

        def forward(self, x):
            return self.linear(x) * self.factor

    return Scaled


def negated(layer):
    return -layer.stored


def give_it_a_subclass(layer):
    layer.__class__ = type("Negated", (type(layer),), {"factor": property(negated)})


CHANGES = {
    "a value": lambda layer: setattr(layer, "stored", 3.0),
    "its class": give_it_a_subclass,
    "its class's property": lambda layer: setattr(type(layer), "factor", property(negated)),
}


@pytest.fixture
def model(monkeypatch):
    """Its two classes have one name and the same code."""
    skip_codegen(monkeypatch)
    first, second = scaled_class(), scaled_class()
    model = nn.ModuleList([first(), first(), first(), second(), second()])
    fpx.quantize_(model, "fp6_e2m3")
    return model


def run(model, x):
    return [layer(x) for layer in model]


@torch.no_grad()
def test_a_class_is_checked_once(model):
    torch.compile(run, backend="fpx", fullgraph=True)(model, torch.randn(2, 16))
    (entry,) = _debug_get_cache_entry_list(run.__code__)
    checks = [line.partition("  #")[0] for line in str(entry.guard_manager).splitlines()]
    assert sum("ID_MATCH" in each and "factor" in each for each in checks) == 2


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_last_layer_is_noticed(model, change):
    function, x = torch.compile(run, backend="fpx", fullgraph=True), torch.randn(2, 16)
    before = function(model, x)
    CHANGES[change](model[-1])
    after = function(model, x)
    assert_close(after, run(model, x))
    assert not torch.equal(before[-1], after[-1])
