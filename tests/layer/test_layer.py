"""FpxLinear as a module: making, moving, copying and saving it."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from support.reference import MAIN_FORMATS, random_case
from torch import nn

from torch_fpx_backend import FpxLinear


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_a_new_layer_is_a_linear_of_zeros(device):
    layer = FpxLinear(40, 6, device=device, dtype=torch.float16, format="FP5")
    assert isinstance(layer, nn.Linear)
    assert repr(layer) == "FpxLinear(in_features=40, out_features=6, bias=True, format=fp5_e2m2)"
    assert torch.equal(layer.dequantize(), torch.zeros(6, 40, device=device))
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"format": "fp9"}, "unknown format"),
        ({"dtype": torch.float64}, "unsupported dtype torch.float64"),
        ({"in_features": -1}, "in_features must be an integer of at least 0, not -1"),
        ({"out_features": 2.5}, "out_features must be an integer of at least 0, not 2.5"),
    ],
)
def test_the_constructor_names_a_bad_argument(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        FpxLinear(**{"in_features": 8, "out_features": 8, **arguments})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
        lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    ],
)
def test_the_input_must_be_dense(convert):
    with pytest.raises(ValueError, match="must be a dense tensor"):
        FpxLinear(8, 8)(convert(torch.ones(2, 8)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_a_state_dict_restores_the_layer(format, assign, device):
    layer = random_case(format, 21, 131, torch.float16, device).layer
    state = layer.state_dict()
    x = torch.randn(3, 131, dtype=torch.float16, device=device)
    for loaded in (
        saved_and_loaded(state, weights_only=True),
        safetensors.torch.load(safetensors.torch.save(state)),
    ):
        empty = FpxLinear(131, 21, True, "meta" if assign else device, x.dtype, format=format)
        empty.load_state_dict(loaded, assign=assign)
        assert torch.equal(empty.to(device)(x), layer(x))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", ["fp6_e3m2", "nvfp4", "int8"])
def test_a_state_dict_loads_in_its_own_format(format, assign, device):
    case = random_case(format, 21, 131, torch.float32, device)
    state = copy.deepcopy(case.layer.state_dict())
    case.layer = FpxLinear(131, 21, device="meta" if assign else device)
    case.layer.load_state_dict(state, assign=assign)
    assert case.layer.format == format
    case.check(torch.randn(3, 131, device=device))


def test_a_layer_with_no_values_keeps_its_format():
    """An offloading hook holds its bytes."""
    layer = FpxLinear(8, 8, device="meta")
    with pytest.raises(ValueError, match="is 'fp6_e2m3 K=8 layout=1', but the state dict has"):
        layer.load_state_dict(FpxLinear(8, 8, format="fp6_e3m2").state_dict())


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}])
def test_a_dense_layer_takes_the_values_of_a_quantized_state_dict(options, device):
    case = random_case("nvfp4", 21, 131, torch.float32, device)
    whole = {"weight": case.layer.weight, "bias": case.layer.bias}
    for state in (case.layer.state_dict(), whole):
        keys, dense = [*state], nn.Linear(131, 21, device=device)
        assert not any(dense.load_state_dict(state, **options))
        assert (type(dense.weight), dense.weight.requires_grad) == (nn.Parameter, True)
        torch.testing.assert_close(dense.weight, case.weight.float())
        assert [*state] == keys


def test_a_dense_layer_of_another_shape_refuses_it():
    with pytest.raises(ValueError, match="state dict has 'fp6_e2m3 K=9"):
        nn.Linear(8, 8).load_state_dict(FpxLinear(9, 8).state_dict(), strict=False)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("patched", ["nn.Linear", "F.linear", "the layer"])
def test_a_patched_forward_is_honoured(patched, compile, monkeypatch, fresh_dynamo):
    layer, x = random_case("fp6_e2m3", 6, 40, torch.float32, "cpu").layer, torch.randn(3, 40)
    model = nn.Sequential(layer)
    if compile:
        model = torch.compile(model, backend="eager")
    expected = model(x) + 1
    owner, name = {
        "nn.Linear": (nn.Linear, "forward"),
        "F.linear": (nn.functional, "linear"),
        "the layer": (layer, "forward"),
    }[patched]
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: stock(*args) + 1)
    torch.compiler.reset()  # Dynamo does not notice such a patch of a dense layer either.
    assert torch.equal(model(x), expected)


def without(key, state):
    return {name: value for name, value in state.items() if name != key}


def changed(key, change, state):
    return {**state, key: change(state[key])}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("make_state", "cause"),
    [
        (lambda: FpxLinear(41, 6).state_dict(), "state dict has 'fp6_e2m3 K=41"),
        (lambda: nn.Linear(40, 6).state_dict(), "load unquantized weights before quantize_"),
        (lambda: without("_extra_state", FpxLinear(40, 6).state_dict()), "has 'no format'"),
        (lambda: without("scales", FpxLinear(40, 6).state_dict()), "has no scales"),
        (lambda: FpxLinear(40, 7).state_dict(), r"scales .* not torch.int32 of shape \[7\]"),
        (
            lambda: changed("scales", torch.Tensor.half, FpxLinear(40, 6).state_dict()),
            "its scales must be torch.int32 .* not torch.float16",
        ),
    ],
)
def test_another_kind_of_state_dict_changes_nothing(make_state, cause, assign):
    layer = random_case("fp6_e3m2", 6, 40, torch.float32, "cpu").layer
    x = torch.randn(3, 40)
    before = layer(x)
    with pytest.raises(ValueError, match=cause):
        layer.load_state_dict(make_state(), strict=False, assign=assign)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: saved_and_loaded(layer, weights_only=False),
    ],
)
def test_a_copy_is_equal_and_independent(duplicate, device):
    layer = random_case("nvfp4", 21, 131, torch.bfloat16, device).layer
    x = torch.randn(3, 131, dtype=torch.bfloat16, device=device)
    expected = layer(x)
    other = duplicate(layer)
    layer.codes.copy_(torch.randint_like(layer.codes, 256))
    assert other.weight.dtype == torch.bfloat16
    assert torch.equal(other(x), expected)


def test_a_pickle_of_another_layout_is_refused():
    layer = FpxLinear(8, 8)
    layer._layout_version = 99
    with pytest.raises(ValueError, match="saved with layout 99"):
        pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.bfloat16, torch.bfloat16),
        (lambda model: model.half().float(), torch.float32),
        (lambda model: model.to(torch.bfloat16), torch.bfloat16),
        (lambda model: model.type(torch.float16), torch.float16),
        (lambda model: model.double().half(), torch.float16),
        (lambda model: model.to(memory_format=torch.channels_last), torch.float32),
    ],
)
def test_a_cast_changes_the_dtype_and_no_stored_value(convert, dtype, bias, device):
    case = random_case("fp6_e3m2", 21, 131, torch.float32, device, bias)
    before = case.layer.dequantize()
    convert(nn.Sequential(case.layer))
    assert case.layer.weight.dtype == dtype
    assert torch.equal(case.layer.dequantize(torch.float32), before)
    case.check(torch.randn(3, 131, dtype=dtype, device=device))


def test_a_layer_moves_between_devices(gpu):
    case = random_case("nvfp4", 21, 131, torch.float16, gpu)
    before = case.layer.dequantize()
    assert torch.equal(case.layer.cpu().dequantize(), before.cpu())
    case.layer.to(gpu, torch.bfloat16)
    case.check(torch.randn(3, 131, dtype=torch.bfloat16, device=gpu))


def test_a_meta_layer_gives_shapes_and_can_be_filled():
    source = random_case("fp6_e3m2", 21, 131, torch.float32, "cpu").layer
    layer = copy.deepcopy(source).to("meta")
    assert layer(torch.ones(2, 131, device="meta")).shape == (2, 21)
    layer.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(layer.dequantize(), source.dequantize())


@pytest.mark.parametrize("bias_inside", [False, True])
@pytest.mark.parametrize("made_inside", [False, True])
def test_a_move_in_or_out_of_inference_mode(made_inside, bias_inside, device):
    with torch.inference_mode(made_inside):
        case = random_case("fp6_e3m2", 21, 131, torch.float32, device)
    with torch.inference_mode(bias_inside):
        case.layer.bias = nn.Parameter(torch.randn(21, device=device))
    with torch.inference_mode(not made_inside):
        # With one device, a copy stands in for the move.
        case.layer.cpu().to(device)._apply(torch.clone)
    for inside in (False, True):
        with torch.inference_mode(inside):
            case.check(torch.randn(40, 131, device=device))
    if not made_inside and not bias_inside:
        x = torch.randn(3, 131, device=device, requires_grad=True)
        case.layer(x).sum().backward()
        torch.testing.assert_close(x.grad[0], case.weight.sum(0).float())
