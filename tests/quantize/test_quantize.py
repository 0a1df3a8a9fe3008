"""Which layers quantize_ changes, and what it reports. test_rounding.py has the values."""

import copy
import weakref

import pytest
import torch
from support.reference import dequantized_twin
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import torch_fpx_backend as fpx
from torch_fpx_backend import FpxLinear
from torch_fpx_backend._quantize import quantize as _quantize


def mlp(**where):
    return nn.Sequential(nn.Linear(128, 32, **where), nn.ReLU(), nn.Linear(32, 16, False, **where))


def reasons(report):
    return {skipped.name: skipped.reason for skipped in report.skipped}


def test_layers_keep_their_identity_bias_and_hooks(device):
    model = mlp(device=device).eval()
    layer, bias, calls = model[0], model[0].bias, []
    layer.register_forward_hook(lambda *_: calls.append(1))
    fpx.quantize_(model)
    assert model[0] is layer
    assert layer.bias is bias
    assert (type(layer), layer.format, layer.training) == (FpxLinear, "fp6_e2m3", False)
    assert layer.codes.device == bias.device
    x = torch.randn(3, 128, device=device)
    torch.testing.assert_close(model(x), dequantized_twin(model)(x))
    assert calls == [1]


def test_each_old_weight_is_freed_before_the_next_is_rounded(device, monkeypatch):
    model = mlp(device=device, dtype=torch.float16)
    model(torch.ones(128, device=device, dtype=torch.float16)).sum().backward()
    storages = [StorageWeakRef(layer.weight.untyped_storage()) for layer in model[::2]]
    gradient = weakref.ref(model[0].weight.grad)
    round_weight, freed = _quantize.round_in_form, []

    def watch(*args):
        freed.append([storage.expired() for storage in storages])
        return round_weight(*args)

    monkeypatch.setattr(_quantize, "round_in_form", watch)
    fpx.quantize_(model)
    assert freed == [[False, False], [True, False]]
    assert storages[1].expired()
    assert gradient() is None


def with_attribute(name, value):
    layer = nn.Linear(8, 8)
    setattr(layer, name, value)
    return layer


@pytest.mark.filterwarnings("ignore:Initializing zero-element", "ignore:Sparse CSR")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: FpxLinear(8, 8, format="nvfp4"), "it is already nvfp4"),
        (lambda: nn.LazyLinear(8), "LazyLinear is lazy or parametrized"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "parametrized"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "not a plain, dense parameter"),
        (lambda: with_attribute("weight", nn.Parameter(torch.eye(8).to_sparse())), "not a plain"),
        (lambda: with_attribute("weight", nn.Parameter(torch.eye(8).to_sparse_csr())), "not a pl"),
        (lambda: with_attribute("weight", nn.Parameter(torch.ones(8))), "has shape [8]"),
        (lambda: nn.Linear(8, 8, dtype=torch.float64), "its weight is torch.float64"),
        (lambda: nn.Linear(0, 8), "its weight is empty"),
        (lambda: with_attribute("scales", 2), "it has an attribute 'scales' of its own"),
    ],
)
def test_a_skip_is_reported_with_its_reason(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.Linear(8, 8)})
    kind = type(model.odd)
    report = fpx.quantize_(model)
    assert [layer.name for layer in report.layers] == ["plain"]
    assert reason in reasons(report)["odd"]
    assert f"skipped: odd: {reasons(report)['odd']}" in str(report)
    assert type(model.odd) is kind


def test_filter_fn_gets_each_linear_and_its_name():
    model, seen = mlp(), []
    report = fpx.quantize_(model, "fp6", lambda *args: seen.append(args) or args[1] == "2")
    assert seen == [(model[0], "0"), (model[2], "2")]
    assert [type(layer) for layer in model[::2]] == [nn.Linear, FpxLinear]
    assert reasons(report) == {"0": "filter_fn left it out"}


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)])
def test_tied_weights_stay_tied(tie):
    model = nn.ModuleDict({"embed": nn.Embedding(16, 8), "head": nn.Linear(8, 16)})
    model.head.weight = tie(model.embed.weight)
    assert reasons(fpx.quantize_(model)) == {"head": "its weight is tied to embed.weight"}
    assert model.head.weight.data_ptr() == model.embed.weight.data_ptr()


def test_weights_side_by_side_in_one_buffer_are_not_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].weight, model[1].weight = map(nn.Parameter, torch.randn(2, 8, 8))
    assert len(fpx.quantize_(model).layers) == 2


def test_a_layer_used_twice_is_quantized_once():
    model = nn.Sequential(*[nn.Linear(8, 8)] * 2)
    report = fpx.quantize_(model)
    assert (len(report.layers), report.skipped) == (1, ())
    assert isinstance(model[1], FpxLinear)


def test_multihead_attention_is_left_as_it_is(device):
    attention = nn.MultiheadAttention(32, 4, device=device)
    x = torch.randn(5, 2, 32, device=device)
    before = attention(x, x, x)[0]
    assert reasons(fpx.quantize_(attention)) == {
        "out_proj": "nn.MultiheadAttention reads its weight directly"
    }
    assert torch.equal(attention(x, x, x)[0], before)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_transformer_encoder_runs_on_the_packed_weights(mode, device):
    """In eval mode with no gradient, torch's fast paths read the children's weights."""
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device=device)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    assert len(fpx.quantize_(encoder).layers) == 4
    twin = dequantized_twin(encoder)
    x = torch.randn(2, 5, 32, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    calls = []
    with mode():
        torch.testing.assert_close(encoder.layers[0](x), twin.layers[0](x))
        ours, theirs = (model(x, src_key_padding_mask=padding) for model in (encoder, twin))
        torch.testing.assert_close(ours[~padding], theirs[~padding])
        # Not a hook, which would itself turn the fast path off.
        last = encoder.layers[1].linear2
        last.forward = lambda x: calls.append(1) or FpxLinear.forward(last, x)
        encoder(x)
    assert calls == [1]


def assert_refused(model, cause, *args, **kwargs):
    before = copy.deepcopy(model[0].weight)
    with pytest.raises(ValueError, match=cause):
        fpx.quantize_(model, *args, **kwargs)
    assert [type(layer) for layer in model[::2]] == [nn.Linear, nn.Linear]
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_or_inf_in_the_last_layer_changes_nothing(value, dtype, device):
    model = mlp(device=device, dtype=dtype)
    model[2].weight.data[7, 9] = value
    assert_refused(model, "the weight of 2 holds NaN or Inf")


def test_a_meta_weight_changes_nothing():
    model = mlp()
    model[2].to("meta")
    assert_refused(model, "the weight of 2 is on the meta device")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"format": "fp9"}, "unknown format .fp9.; the formats are .*fp6_e3m2"),
        ({"format": torch.float16}, "a format is a name"),
        ({"filter_fn": "attn"}, "filter_fn must be a function"),
        ({"group_size": 48}, "group_size must be 16, 32, 64, 128 or None, not 48"),
        ({"group_size": 32.0}, "group_size must be 16, 32, 64, 128 or None, not 32.0"),
        ({"format": "mxfp4", "group_size": 16}, "mxfp4 has groups of 32"),
        ({"format": "int4_g64", "group_size": 32}, "int4_g64 has groups of 64"),
        ({"format": "nvfp4", "group_size": 32}, "nvfp4 has groups of 16"),
        ({"search": "no"}, "search is True or False, not 'no'"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, cause):
    assert_refused(mlp(), cause, **arguments)


@pytest.mark.parametrize(
    ("name", "group_size", "format", "bits"),
    [
        ("int4", None, "int4_g128", 4.125),
        ("INT4_ZP", 32, "int4_g32_zp", 5),
        ("int4_g64", 64, "int4_g64", 4.25),
        ("int8", None, "int8", 8),
        ("fp6", 64, "fp6_e3m2_g64", 6.25),
        ("mxfp4", 32, "mxfp4", 4.25),
    ],
)
def test_group_size_picks_the_format(name, group_size, format, bits):
    layer = nn.Linear(128, 16)
    report = fpx.quantize_(layer, name, group_size=group_size)
    assert report.format == layer.format == format
    assert report.bytes_after == 16 * (128 * bits / 8 + 4)


def test_only_a_module_can_be_quantized():
    with pytest.raises(ValueError, match=r"takes an nn\.Module, not Tensor"):
        fpx.quantize_(torch.ones(4, 4))


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("format", ["fp6", "nvfp4", "mxfp4", "int8", "int4_zp", "int4_g64_offset"])
def test_the_report_measures_bytes_and_error(format, size, device):
    model = mlp(device=device, dtype=torch.bfloat16)
    before = [layer.weight.data.mul_(size).double() for layer in model[::2]]
    report = fpx.quantize_(model, format)
    changes = [
        new.dequantize(torch.float32) - old for new, old in zip(model[::2], before, strict=True)
    ]
    for row, layer, change, old in zip(report.layers, model[::2], changes, before, strict=True):
        assert (row.shape, row.bytes_before) == (old.shape, 2 * old.numel())
        assert row.bytes_after == layer.codes.nbytes + layer.scales.nbytes
        assert row.error == pytest.approx((change.norm() / old.norm()).item(), rel=1e-4)
    total = sum(change.square().sum() for change in changes) / sum(w.square().sum() for w in before)
    assert report.error == pytest.approx(total.sqrt().item(), rel=1e-4)


def test_the_printed_report():
    model = nn.Sequential(*(nn.Linear(128, 16, dtype=torch.float16) for _ in range(8)))
    report = fpx.quantize_(model, "FP6", lambda _, name: name < "2")
    worst = max(report.layers, key=lambda layer: layer.error)
    assert str(report).splitlines() == [
        "Quantized 2 of 8 linear layers to fp6_e3m2",
        "  weights: 8.19 kB -> 3.20 kB",
        f"  error:   {report.error:.2%}, at most {worst.error:.2%} ({worst.name})",
        "  skipped: 2, 3, 4, 5 and 2 more: filter_fn left it out",
    ]
    assert str(fpx.quantize_(nn.ReLU())) == "Quantized 0 of 0 layers to fp6_e2m3"
    assert "0 of 0 layers" in str(fpx.quantize_(nn.Linear(8, 8), include=["conv"]))


def test_progress_is_shown_once_it_has_taken_a_while(capsys, monkeypatch):
    real = _quantize.tqdm
    monkeypatch.setattr(_quantize, "tqdm", lambda *a, **k: real(*a, **k | {"delay": 0}))
    fpx.quantize_(mlp())
    assert "quantizing to fp6_e2m3:   0%" in capsys.readouterr().err
