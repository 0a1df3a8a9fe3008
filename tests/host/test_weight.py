"""FpxLinear.weight, for the libraries that read it and write to it."""

import copy
import logging
import operator
import pickle

import pytest
import torch
from reference import random_case
from torch import nn
from torch.nn.functional import embedding, linear

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.fixture
def layer(device):
    return random_case("fp6_e3m2", 6, 40, torch.float32, device).layer


def test_it_has_the_logical_shape_and_dtype(device):
    layer = random_case("nvfp4", 6, 40, torch.bfloat16, device).layer
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device) == (
        (6, 40),
        torch.bfloat16,
        layer.bias.device,
    )
    assert not weight.requires_grad
    assert "nvfp4, [6, 40], torch.bfloat16" in repr(weight)


READS = {
    "arithmetic": lambda w: w * 2 + w,
    "matmul": lambda w: torch.ones(3, 40, device=w.device) @ w.T,
    "as the input": lambda w: linear(w, w),
    "rows": lambda w: w[2:5] + 0,
    "view of a view": lambda w: w.T[3].reshape(2, 3).clone(),
    "chunk": lambda w: torch.cat(w.chunk(2)[::-1]),
    "embedding": lambda w: embedding(torch.tensor([4, 1], device=w.device), w),
    "cast": lambda w: w.double(),
    "data": lambda w: w.data.abs().amax(1),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "source of a copy": lambda w: torch.empty(6, 40).copy_(w),
    "like": torch.zeros_like,
    "list": lambda w: torch.tensor(w.tolist()),
    "list of a row": lambda w: torch.tensor(w[1].tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "deepcopy": lambda w: copy.deepcopy(w) + 0,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)) + 0,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("read", READS)
def test_reads_give_the_dequantized_values(read, mode, layer):
    with mode():
        result, expected = READS[read](layer.weight), READS[read](layer.dequantize())
    assert type(result) is torch.Tensor
    assert torch.equal(result, expected)


def test_a_weight_from_outside_inference_mode_can_be_viewed_inside(layer):
    weight = layer.weight
    with torch.inference_mode():
        assert torch.equal(weight.T[1], layer.dequantize()[:, 1])


def replace_data(tensor):
    tensor.data = torch.zeros_like(tensor)


WRITES = {
    "in place": lambda w: w.mul_(2),
    "augmented": lambda w: operator.iadd(w, 1),
    "row": lambda w: operator.setitem(w, 0, 0),
    "mask": lambda w: operator.setitem(w, w > 0, 0),
    "copy": lambda w: w.copy_(torch.zeros(6, 40)),
    "out": lambda w: torch.neg(w + 1, out=w),
    "foreach": lambda w: torch._foreach_zero_([w]),
    "init": nn.init.kaiming_uniform_,
    "data": lambda w: w.data.normal_(),
    "new data": replace_data,
    "new data of a view": lambda w: replace_data(w[0]),
    "detached": lambda w: w.detach().zero_(),
    "view of a view": lambda w: w.T[2:].unsqueeze(0).fill_(1),
    "reshape": lambda w: w.reshape(-1).zero_(),
    "contiguous": lambda w: w.contiguous().zero_(),
    "same dtype": lambda w: w.to(w.dtype).zero_(),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "unsafe chunk": lambda w: w.unsafe_chunk(2)[1].zero_(),
    "iteration": lambda w: next(iter(w)).zero_(),
    "numpy": lambda w: w.numpy(force=True).fill(0),
    "requires_grad": lambda w: setattr(w, "requires_grad", True),
    "requires_grad_": lambda w: w.requires_grad_(),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_writes_raise_and_are_never_lost(write, mode, layer):
    before = layer.dequantize()
    error = ValueError if write == "numpy" else RuntimeError
    with mode(), pytest.raises(error, match="read-only"):
        WRITES[write](layer.weight)
    assert torch.equal(layer.dequantize(), before)


def test_the_layer_refuses_a_new_weight(layer):
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight = nn.Parameter(layer.dequantize())
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight = copy.deepcopy(layer).weight
    with pytest.raises(RuntimeError, match="read-only"):
        layer.reset_parameters()


@pytest.mark.parametrize("mode", MODES)
def test_copies_can_be_written(mode, layer):
    before = layer.dequantize()
    with mode():
        weight = layer.weight
        copies = weight.clone(), weight.double(), weight.T.contiguous(), weight.T.reshape(-1)
        for duplicate in copies:
            assert not duplicate.zero_().any()
    assert torch.equal(weight, before)


def test_freezing_is_no_write(layer):
    layer.weight.requires_grad = False
    assert not layer.weight.requires_grad_(False).requires_grad


@pytest.mark.parametrize("mode", MODES)
def test_only_other_ops_than_linear_dequantize(mode, layer, caplog):
    x = torch.randn(3, 40, device=layer.bias.device)
    with mode(), caplog.at_level(logging.INFO, "torch_fpx_backend.weight"):
        for weight in (layer.weight, layer.weight.detach(), layer.weight.to(x.device, x.dtype)):
            assert torch.equal(linear(x, weight, layer.bias), layer(x))
        assert torch.equal(linear(input=x, bias=layer.bias, weight=layer.weight), layer(x))
        assert "dequantizes" not in caplog.text
        layer.weight.sum()
    assert "dequantizes a fp6_e3m2 weight" in caplog.text
