"""Codes and scales among code that takes every parameter for numbers."""

import copy
import operator
import pickle
from contextlib import nullcontext

import accelerate
import pytest
import torch
from safetensors.torch import save_file
from support.reference import random_case
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import swa_utils

import torch_fpx_backend as fpx


def new_layer(device="cpu"):
    return random_case("fp6_e2m3", 21, 131, torch.float32, device).layer


def loaded(layer):
    empty = fpx.FpxLinear(131, 21, device="meta")
    empty.load_state_dict(pickle.loads(pickle.dumps(layer.state_dict())), assign=True)
    return empty


ORIGINS = {
    "new": lambda layer: layer,
    "copied": copy.deepcopy,
    "pickled": lambda layer: pickle.loads(pickle.dumps(layer)),
    "loaded": loaded,
    "from meta": lambda layer: layer.to("meta").to_empty(device="cpu"),
}


@pytest.mark.parametrize("origin", ORIGINS)
def test_unfreezing_a_model_leaves_them_frozen(origin):
    layer = ORIGINS[origin](new_layer())
    layer.requires_grad_(False).requires_grad_(True)
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias"]
    for parameter in layer.parameters():
        parameter.requires_grad = True
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias"]
    assert all(isinstance(parameter, nn.Parameter) for parameter in layer.parameters())


def with_torch(**options):
    def average(kept, layer):
        averaged = swa_utils.AveragedModel(kept, **options)
        averaged.module = kept
        averaged.n_averaged += 1
        averaged.update_parameters(layer)

    return average


def by_state_dict(kept, layer):
    for old, new in zip(kept.state_dict().values(), layer.state_dict().values(), strict=True):
        old.copy_(0.9 * old + 0.1 * new)


def by_data(kept, layer):
    for old, new in zip(kept.parameters(), layer.parameters(), strict=True):
        old.data = 0.9 * old.data + 0.1 * new.data


def by_slice(kept, layer):
    for old, new in zip(kept.parameters(), layer.parameters(), strict=True):
        old.data[:] = (old.data.float() + new.data.float()) / 2


def by_vector(kept, layer):
    mean = sum(parameters_to_vector(each.parameters()) for each in (kept, layer)) / 2
    vector_to_parameters(mean, kept.parameters())


def by_foreach(kept, layer):
    torch._foreach_lerp_([p.data for p in kept.parameters()], [*layer.parameters()], 0.1)


def by_stacking(kept, layer):
    old, new = kept.state_dict(), layer.state_dict()
    kept.load_state_dict(
        {k: torch.stack([v, new[k]]).double().mean(0).to(v.dtype) for k, v in old.items()}
    )


AVERAGES = [
    with_torch(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99)),
    with_torch(multi_avg_fn=swa_utils.get_swa_multi_avg_fn()),
    with_torch(avg_fn=swa_utils.get_ema_avg_fn(0.99)),
    with_torch(avg_fn=swa_utils.get_swa_avg_fn()),
    by_state_dict,
    by_data,
    by_slice,
    by_vector,
    by_foreach,
    by_stacking,
]


@pytest.mark.parametrize("average", AVERAGES)
def test_an_average_keeps_a_frozen_weight_and_refuses_two_different_ones(average, device):
    layer = new_layer(device)
    kept = copy.deepcopy(layer)
    nn.init.zeros_(kept.bias)
    average(kept, layer)
    assert torch.equal(kept.dequantize(), layer.dequantize())
    assert kept.bias.any()
    with pytest.raises(RuntimeError, match="packed bytes"):
        average(kept, new_layer(device))
    assert torch.equal(kept.dequantize(), layer.dequantize())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_of_every_parameter_reaches_the_weight_and_spares_the_bytes(dtype):
    layer = new_layer()
    before = layer.dequantize(dtype)
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(dtype)
    torch.testing.assert_close(layer.weight + 0, before, rtol=0, atol=0)


CHANGES = {
    "method": lambda p: p.add_(p),
    "data": lambda p: p.data.clamp_(-1, 1),
    "operator": lambda p: operator.imul(p.detach(), 2),
    "floor division": lambda p: operator.ifloordiv(p.data, 2),
    "shift": lambda p: operator.ilshift(p, 1),
    "bitwise": lambda p: p.bitwise_not_(),
    "function": lambda p: torch.clamp_(p, 0, 1),
    "op": lambda p: torch.ops.aten.mul_.Scalar(p, 2),
    "op with out": lambda p: torch.ops.aten.neg.out(p, out=p),
    "packet": lambda p: torch.ops.aten.add_(p, 1),
    "out": lambda p: torch.mul(p, 2, out=p),
    "out of other operands": lambda p: torch.add(p + 0, 1, out=p),
    "inplace": lambda p: nn.functional.hardtanh(p, 0, 1, inplace=True),
    "foreach": lambda p: torch._foreach_mul_([p], 2),
    "foreach of lists": lambda p: torch._foreach_add_([p], [torch.ones_like(p)], alpha=2),
    "foreach copy": lambda p: torch._foreach_copy_([p], [torch.rand(p.shape)]),
    "foreach and back": lambda p: torch._foreach_copy_([p], torch._foreach_mul([p], 2)),
    "function and back": lambda p: p.copy_(torch.mul(p, 2)),
    "copy and back": lambda p: p.copy_(p.clone().mul_(2)),
    "view": lambda p: p.view(-1).mul_(2),
    "float view": lambda p: p.view(torch.float32).mul_(2),
    "transpose": lambda p: p.T.add_(1),
    "chunk": lambda p: p.chunk(2)[0].add_(1),
    "row": lambda p: next(iter(p)).add_(1),
    "part": lambda p: p.flatten()[:20].zero_(),
    "mask": lambda p: operator.setitem(p, p > 0, 0),
    "masked arithmetic": lambda p: operator.imul(p[p > 0], 2),
    "fill": nn.init.ones_,
    "constant": lambda p: nn.init.constant_(p, 3),
    "random": lambda p: p.random_(),
    "initializer": nn.init.normal_,
}


@pytest.mark.parametrize("change", CHANGES)
def test_arithmetic_in_place_is_refused(change):
    layer = new_layer()
    before = layer.dequantize()
    for parameter in (layer.codes, layer.scales):
        with pytest.raises(RuntimeError, match="packed bytes"):
            CHANGES[change](parameter)
    assert torch.equal(layer.dequantize(), before)


@pytest.mark.parametrize("change", ["method", "foreach", "out", "view", "function and back"])
def test_compiled_code_is_refused_too(change):
    layer = new_layer()
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match="packed bytes"):
        torch.compile(lambda: CHANGES[change](layer.codes), backend="fpx")()
    assert torch.equal(layer.dequantize(), before)


def test_compiled_code_reads_them_in_one_graph():
    layer, x = new_layer(), torch.randn(2, 131)

    def run(x):
        codes = layer.codes
        assert not codes.is_floating_point()
        return layer(x.to(codes.device)) + codes.new_zeros(()) + codes.shape[0] + codes.numel()

    assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


def test_a_refused_foreach_op_changes_no_tensor():
    layer = new_layer()
    before = layer.bias.clone()
    with pytest.raises(RuntimeError, match="packed bytes"):
        torch._foreach_mul_([layer.bias.data, layer.codes], 2)
    assert torch.equal(layer.bias, before)


@pytest.mark.parametrize(
    "move",
    [
        torch._foreach_copy_,
        lambda old, new: [a.view(-1).copy_(b.flatten()) for a, b in zip(old, new, strict=True)],
        lambda old, new: [operator.setitem(a, ..., b) for a, b in zip(old, new, strict=True)],
    ],
)
def test_another_layers_bytes_are_copied_in(move):
    layers = new_layer(), new_layer()
    with torch.no_grad():
        move(*([*layer.parameters()] for layer in layers))
    x = torch.randn(2, 131)
    assert torch.equal(layers[0](x), layers[1](x))


def test_an_array_of_them_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        new_layer().codes.numpy()[0] = 0


def test_a_call_skips_their_guard_but_not_that_of_its_input(monkeypatch):
    class Tagged(torch.Tensor):
        pass

    layer, x = new_layer(), torch.randn(2, 131)
    tagged = layer(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    monkeypatch.setattr(type(layer.codes), "__torch_function__", classmethod(lambda *_: 1 / 0))
    assert torch.equal(layer(x), tagged)
    assert torch.equal(nn.functional.linear(x, layer.weight, layer.bias), tagged)


def test_files_hold_plain_tensors():
    layer = new_layer()
    assert b"PackedBytes" not in pickle.dumps((layer, layer.state_dict(), layer.weight))


def test_zeroing_every_parameter_gives_a_zero_layer():
    layer = nn.Linear(32, 32)
    fpx.quantize_(layer, "int4_g16_offset")
    for parameter in layer.parameters():
        parameter.detach().zero_()
    assert not layer(torch.randn(32)).any()


@pytest.mark.parametrize("format", ["int8", "int4", "int8_g32", "fp6", "mxfp4"])
def test_zeroing_the_matrices_gives_a_zero_weight(format):
    layer = nn.Linear(32, 32)
    fpx.quantize_(layer, format)
    layer.codes.data.zero_()
    assert not layer.dequantize().any()


def assign_doubled(model, other):
    doubled = {k: v if k == "_extra_state" else v * 2 for k, v in model.state_dict().items()}
    model.load_state_dict(doubled, assign=True)


def zero_the_vectors(model, other):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.zeros_(parameter)


def average_and_cast_back(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    model.load_state_dict({k: ((v.float() + theirs[k]) / 2).to(v.dtype) for k, v in ours.items()})


def copy_through_bfloat16(model, other):
    for parameter in model.parameters():
        parameter.data.copy_(parameter.detach().bfloat16().to(parameter.dtype))


def copy_all_from_bfloat16(model, other):
    tensors = [parameter.data for parameter in model.parameters()]
    torch._foreach_copy_(tensors, [tensor.bfloat16() for tensor in tensors])


@pytest.mark.parametrize(
    ("loop", "is_refused"),
    [
        (zero_the_vectors, True),
        (assign_doubled, True),
        (average_and_cast_back, True),
        (copy_through_bfloat16, False),
        (copy_all_from_bfloat16, False),
    ],
)
def test_a_loop_that_returns_to_the_packed_dtype_changes_no_bit(loop, is_refused):
    models = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
    fpx.quantize_(models)
    before = models[0].dequantize()
    with pytest.raises(RuntimeError, match="packed bytes") if is_refused else nullcontext():
        loop(*models)
    assert torch.equal(models[0].dequantize(), before)


def test_accelerate_refuses_to_place_quantized_layers(tmp_path):
    model = nn.Sequential(nn.Linear(32, 32))
    fpx.quantize_(model)
    save_file(model.state_dict(), file := str(tmp_path / "model.safetensors"), {"format": "pt"})
    dense = nn.Sequential(nn.Linear(32, 32))
    with pytest.raises(ValueError, match=r"torch_fpx_backend\.load_"):
        accelerate.load_checkpoint_and_dispatch(dense, file, device_map={"": "cpu"})


@pytest.mark.parametrize("copy_", [torch.Tensor.copy_, lambda a, b: torch._foreach_copy_([a], [b])])
def test_an_average_that_is_resumed_from_a_file(copy_):
    def average(kept, layer):
        shadow = pickle.loads(pickle.dumps(kept.state_dict()))
        for _ in range(20):
            for key in ("codes", "scales"):
                copy_(shadow[key], 0.999 * shadow[key] + 0.001 * layer.state_dict()[key])
        kept.load_state_dict(shadow)

    kept = new_layer()
    weight = kept.dequantize()
    average(kept, kept)
    assert torch.equal(kept.dequantize(), weight)
    with pytest.raises(RuntimeError, match="packed bytes"):
        average(kept, new_layer())
    assert torch.equal(kept.dequantize(), weight)


@pytest.mark.parametrize("reduce", [lambda t: t.median(0).values, lambda t: t.amax(0)])
def test_a_reduction_over_models_keeps_equal_weights_and_refuses_others(reduce):
    layer = new_layer()
    weight = layer.dequantize()
    layer.codes.copy_(reduce(torch.stack([layer.codes, layer.codes])))
    with pytest.raises(RuntimeError, match="packed bytes"):
        layer.codes.copy_(reduce(torch.stack([layer.codes, new_layer().codes])))
    assert torch.equal(layer.dequantize(), weight)


def test_a_statistic_is_a_plain_number():
    layer = new_layer()
    for tensor in (layer.codes, layer.scales):
        largest = tensor.float().abs().max()
        assert type(largest) is torch.Tensor
        assert f"{largest:.3f}" == f"{tensor.numpy().astype('float32').max():.3f}"
    assert f"{layer.weight[1, 2]:.3f}" == f"{layer.dequantize()[1, 2].item():.3f}"
