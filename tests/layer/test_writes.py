"""A write to a quantized weight has the effect that it has on a dense one, or raises."""

import copy
import logging
import operator
import pickle

import accelerate
import pytest
import torch
from support.reference import dequantized_twin, random_case
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from transformers import initialization
from transformers.pytorch_utils import Conv1D

import torch_fpx_backend as fpx

MODES = [torch.no_grad, torch.inference_mode]


@pytest.fixture
def layer(device):
    return random_case("int4_g16_offset", 6, 40, torch.float32, device).layer


def ramp(layer, *shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel(), device=layer.bias.device).view(shape)


def add_and_assign(layer):
    layer.weight += 1


def add_to_data(layer):
    layer.weight.data += ramp(layer, 6, 40)


def halve_data(layer):
    layer.weight.data *= 0.5


def write_through_two_views(layer):
    rows, columns, whole = layer.weight[1:3], layer.weight.T[4:], layer.weight
    rows.add_(1)
    columns.mul_(3)
    whole[0] = rows[1]


def read_a_view_after_scaling(layer):
    row = layer.weight[0]
    layer.weight.mul_(2)
    layer.bias.copy_(row[:6])


def replace_then_write(layer):
    weight = layer.weight
    weight.data = ramp(layer, 6, 40)
    weight.mul_(2)


def replace_and_restore(layer):
    old = layer.weight.data
    layer.weight.data = ramp(layer, 6, 40)
    layer.weight.data = old.clone()


STAY_PACKED = {
    "times": lambda m: m.weight.mul_(-0.3),
    "over": lambda m: m.weight.div_(4),
    "by rows": lambda m: m.weight.data.mul_(ramp(m, 6, 1)),
    "augmented": halve_data,
    "no change": lambda m: m.weight.add_(0),
    "its own values": lambda m: setattr(m.weight, "data", m.weight.clone()),
    "its own weight": lambda m: setattr(m, "weight", m.weight),
    "a view sees it": read_a_view_after_scaling,
}
TURN_DENSE = {
    "by columns": lambda m: m.weight.mul_(ramp(m, 40)),
    "too small to round to": lambda m: m.weight.add_(1e-4),
    "assigned sum": add_and_assign,
    "sum with data": add_to_data,
    "row": lambda m: operator.setitem(m.weight, 0, 0),
    "mask": lambda m: operator.setitem(m.weight, m.weight > 0, 0),
    "copy": lambda m: m.weight.copy_(ramp(m, 6, 40)),
    "out": lambda m: torch.neg(m.weight + 1, out=m.weight),
    "foreach": lambda m: torch._foreach_zero_([m.weight]),
    "init": lambda m: m.reset_parameters(),
    "view of a view": lambda m: m.weight.T[2:].unsqueeze(0).fill_(1),
    "bits": lambda m: m.weight.view(torch.int16)[:, 1::2].bitwise_and_(0x7FFF),
    "reshape": lambda m: m.weight.reshape(-1)[7:].zero_(),
    "same dtype": lambda m: m.weight.to(torch.float32).contiguous().zero_(),
    "unsafe chunk": lambda m: m.weight.unsafe_chunk(2)[1].zero_(),
    "iteration": lambda m: [row.add_(i) for i, row in enumerate(m.weight)],
    "two views": write_through_two_views,
    "new data": replace_then_write,
    "restored data": replace_and_restore,
    "new parameter": lambda m: setattr(m, "weight", nn.Parameter(ramp(m, 6, 40))),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [*STAY_PACKED, *TURN_DENSE])
def test_a_write_has_its_dense_effect(name, mode, layer, caplog):
    twin, x = dequantized_twin(nn.Sequential(layer))[0], ramp(layer, 3, 40)
    for each in (twin, layer):
        torch.manual_seed(0)
        with mode(), caplog.at_level(logging.WARNING):
            (STAY_PACKED | TURN_DENSE)[name](each)
    assert type(layer) is (fpx.FpxLinear if name in STAY_PACKED else nn.Linear)
    assert ("no longer quantized" in caplog.text) == (name in TURN_DENSE)
    with mode():
        assert_close(layer.weight + 0, twin.weight, rtol=1e-6, atol=1e-6)
        assert_close(layer(x), twin(x))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_scales_a_weight(backend, layer, fresh_dynamo):
    def run(x):
        layer.weight.div_(2)
        return layer(x) - layer.bias

    x = ramp(layer, 3, 40)
    with torch.no_grad():
        before, compiled = layer(x) - layer.bias, torch.compile(run, backend=backend)
        assert_close([compiled(x), compiled(x)], [before / 2, before / 4])


def test_a_compiled_model_sees_a_write(layer, fresh_dynamo):
    model, x = torch.compile(nn.Sequential(layer), backend="eager"), ramp(layer, 3, 40)
    before = model(x)
    layer.weight.add_(1)
    assert_close(model(x), before + x.sum(1, keepdim=True))


def test_another_layers_data_stays_packed(layer):
    other = random_case("nvfp4", 6, 40, torch.float32, layer.bias.device).layer
    layer.weight.data = other.weight.data
    assert layer.format == "nvfp4"
    assert torch.equal(layer.dequantize(), other.dequantize())


def test_a_hook_keeps_working_on_the_dense_layer(layer):
    x = ramp(layer, 3, 40)
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.ModelHook())
    layer.weight.zero_()
    assert_close(layer(x), layer.bias.expand(3, 6))


def write_to_a_replaced_weight(layer):
    old = layer.weight
    layer.load_state_dict(layer.state_dict(), assign=True)
    old.mul_(2)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda m: m.weight.t_(), "cannot change the shape"),
        (lambda m: setattr(m.weight[0], "data", torch.zeros(40)), "data of a view"),
        (lambda m: m.weight.numpy(force=True).fill(0), "read-only"),
        (lambda m: m.weight.requires_grad_(), "cannot be trained"),
        (lambda m: setattr(m.weight, "requires_grad", True), "cannot be trained"),
        (lambda m: setattr(m, "weight", torch.zeros(6, 40)), "must be an nn.Parameter"),
        (lambda m: type(m.weight)(*m._packed("weight"), torch.float32).add_(1), "lost its layer"),
        (write_to_a_replaced_weight, "has had another weight"),
    ],
)
def test_a_write_that_cannot_be_kept_raises(write, cause, layer):
    before = layer.dequantize()
    with pytest.raises((RuntimeError, TypeError, ValueError), match=cause):
        write(layer)
    assert torch.equal(layer.dequantize(), before)


def test_an_offloaded_weight_is_read_only(layer):
    accelerate.cpu_offload(layer, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="while it is offloaded"):
        layer.weight.mul_(2)


def test_a_conv1d_takes_only_a_factor():
    layer = Conv1D(8, 8)
    fpx.quantize_(layer)
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match=r"may be meant for \[K, N\]"):
        layer.weight.add_(torch.eye(8))
    layer.weight.mul_(2)
    assert torch.equal(layer.dequantize(), 2 * before.dequantize())


def test_compiled_code_never_reads_the_codes_from_before_a_write(layer, fresh_dynamo):
    weight, x = layer.weight, torch.randn(3, 40, device=layer.codes.device)
    linear = torch.compile(lambda x, weight: nn.functional.linear(x, weight), backend="aot_eager")
    assert torch.equal(linear(x, weight), nn.functional.linear(x, weight))
    weight.add_(1)
    with pytest.raises(RuntimeError, match=r"take layer\.weight again"):
        linear(x, weight)
    assert_close(linear(x, layer.weight), x @ layer.weight.T)


def test_a_conv1d_refuses_a_factor_for_each_row():
    layer = Conv1D(8, 8)
    fpx.quantize_(layer)
    with pytest.raises(RuntimeError, match=r"may be meant for \[K, N\]"):
        layer.weight.data.mul_(torch.arange(8.0)[:, None])


def tie_and_write(a, b):
    b.weight = a.weight
    a.weight.data.add_(0.1)


def replace_under_a_reference(a, b):
    held = a.weight
    a.weight.data = a.weight.data + 1
    b.weight.data.copy_(held)


def patch_and_restore(a, b):
    old = a.weight.data
    a.weight.data = old + 1
    a.weight.data = old


def change_a_detached_name_and_put_it_back(a, b):
    data = a.weight.data
    data.data -= 1
    a.weight.data = data


def give_a_dense_layer_the_data(a, b):
    b.weight = nn.Parameter(torch.zeros_like(a.weight))
    b.weight.data = a.weight.data


def give_a_dense_layer_a_view(a, b):
    b.weight = nn.Parameter(torch.zeros_like(a.weight))
    b.weight.data = a.weight.T


def make_a_parameter_of_a_view(a, b):
    a.weight = nn.Parameter(a.weight.T, False)
    a.weight.add_(1)


def reset_with_transformers(a, b):
    initialization.zeros_(a.weight)
    b.weight._is_hf_initialized = True
    initialization.zeros_(b.weight)


@pytest.mark.parametrize(
    "program",
    [
        *(tie_and_write, replace_under_a_reference, patch_and_restore),
        *(change_a_detached_name_and_put_it_back, give_a_dense_layer_the_data),
        *(give_a_dense_layer_a_view, make_a_parameter_of_a_view, reset_with_transformers),
    ],
)
def test_a_program_on_two_layers(program, device):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).to(device)
    fpx.quantize_(model)
    twin, x = dequantized_twin(model), torch.randn(3, 16, device=device)
    for each in (model, twin):
        program(*each)
    for ours, dense in zip(model, twin, strict=True):
        assert_close(ours(x), dense(x))


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_weight_that_a_write_makes_dense_is_trained_if_the_model_is(is_trained, layer):
    layer.requires_grad_(is_trained)
    layer.reset_parameters()
    assert layer.weight.requires_grad == is_trained


def test_a_parametrized_layer_refuses_to_become_dense(layer):
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
    with pytest.raises(RuntimeError, match="ParametrizedFpxLinear is read-only"):
        layer.weight.add_(1)


def test_a_program_that_reads_a_weight_is_exported(layer):
    layer.forward = lambda x: x @ layer.weight.T + nn.functional.linear(x, layer.weight)
    x = torch.randn(3, 40, device=layer.codes.device)
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "apply",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.global_unstructured(
            [(layer, "weight")], prune.L1Unstructured, amount=9
        ),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_pruning_and_parametrizations_start_from_the_rounded_values(apply, layer):
    twin, x = dequantized_twin(layer).to(layer.bias), ramp(layer, 3, 40)
    for each in (layer, twin):
        torch.manual_seed(0)
        apply(each)
    assert layer.state_dict().keys() == twin.state_dict().keys()
    assert_close(layer(x), twin(x))


@pytest.mark.parametrize("written", [0, 1])
def test_a_write_to_a_shallow_copy_reaches_both_layers(written, layer):
    layers, x = (layer, copy.copy(layer)), ramp(layer, 3, 40)
    apart = pickle.loads(pickle.dumps(layers[1]))
    before = apart.dequantize()
    with torch.no_grad():
        layers[written].weight.add_(1)
    for each in layers:
        assert_close(each(x), nn.functional.linear(x, before + 1, layer.bias))
    assert torch.equal(apart.dequantize(), before)


def test_quantizing_a_shallow_copy_leaves_the_original():
    dense = nn.Linear(8, 8)
    weight = dense.weight
    fpx.quantize_(copy.copy(dense))
    assert dense.weight is weight


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_copy_remembers_whether_its_weight_is_trained(is_trained, layer):
    other = copy.deepcopy(layer.requires_grad_(is_trained))
    other.weight.data.add_(1)
    assert other.weight.requires_grad == is_trained


def test_a_dense_weight_cannot_share_its_memory(layer):
    dense = nn.Linear(40, 6).to(layer.bias)
    dense.weight.data = layer.weight
    with pytest.raises(RuntimeError, match=r"quantized weight .* layer\.dequantize"):
        dense(ramp(layer, 3, 40))
