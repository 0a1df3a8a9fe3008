"""include=, what a filter is handed, and the report on the meta device."""

import math

import pytest
import torch
from support.hub_models import mixtral
from support.kinds import ALL_KINDS, MODELS, packed_bytes, packed_names
from torch import nn

import torch_fpx_backend as fpx


def one_of_each():
    experts = mixtral().model.layers[0].mlp.experts
    layers = (nn.Linear(32, 8), experts, nn.Embedding(8, 32), nn.Conv2d(32, 8, 3))
    return nn.ModuleDict(dict(zip(ALL_KINDS, layers, strict=True)))


def formats(model):
    return {name: layer.format for name, layer in model.items() if hasattr(layer, "format")}


@pytest.mark.parametrize(
    ("format", "include", "expected"),
    [
        ("int4", ["conv", "experts"], {"conv": "int4_g128", "experts": "int4_g128"}),
        ("nvfp4", ("linear", "embedding"), {"linear": "nvfp4", "embedding": "fp6_e2m3"}),
        ("int8", {"linear", "embedding"}, {"linear": "int8", "embedding": "int8"}),
        ("nvfp4", ["embedding"], {"embedding": "nvfp4"}),
        ("int8", ["linear", "embedding=mxfp4"], {"linear": "int8", "embedding": "mxfp4"}),
    ],
)
def test_each_kind_gets_its_format(format, include, expected):
    model = one_of_each()
    report = fpx.quantize_(model, format, include=include)
    assert formats(model) == expected
    assert {layer.kind: layer.format for layer in report.layers} == expected
    assert not report.skipped


def test_the_default():
    model = one_of_each()
    fpx.quantize_(model)
    assert [*formats(model)] == ["linear", "experts"]


@pytest.mark.parametrize(
    ("include", "cause"),
    [
        ("linear", "must be a list"),
        ([], "must be a list"),
        ([nn.Linear], "must be a list"),
        (["linear", "attention"], "has 'attention', and the kinds are linear, experts"),
        (["linear", "conv=fp9"], "unknown format"),
        (["conv", "conv=int8"], "two formats for conv"),
    ],
)
def test_a_bad_include_changes_nothing(include, cause):
    model = one_of_each()
    for call in (fpx.FpxConfig, lambda **options: fpx.quantize_(model, **options)):
        with pytest.raises(ValueError, match=cause):
            call(include=include)
    assert not formats(model)


def test_nan_in_the_last_stack_changes_nothing():
    model = one_of_each()
    model.experts.down_proj.data[1, 2, 3] = torch.nan
    with pytest.raises(ValueError, match=r"experts\.down_proj holds NaN"):
        fpx.quantize_(model, include=ALL_KINDS)
    assert not formats(model)


def test_a_filter_for_linear_layers_can_read_every_kind():
    model, seen = one_of_each(), {}

    def keep(layer, name):
        assert layer is model[name]
        seen[name] = (
            layer.out_features,
            layer.in_features,
            layer.weight.numel(),
            layer.bias is None,
        )
        return True

    fpx.quantize_(model, filter_fn=keep, include=ALL_KINDS)
    assert seen == {
        "linear": (8, 32, 256, False),
        "experts": (32, 32, 1024, True),
        "embedding": (8, 32, 256, True),
        "conv": (8, 288, 2304, False),
    }
    assert not hasattr(model.experts, "weight")


@pytest.mark.parametrize(
    "keep", [lambda _, name: "attn" in name, lambda layer, _: isinstance(layer, nn.Linear)]
)
def test_a_filter_that_does_not_pick_the_experts_leaves_them(keep):
    model = mixtral()
    report = fpx.quantize_(model, filter_fn=keep)
    assert packed_names(model)
    assert not any("experts" in name for name in packed_names(model))
    assert "model.layers.0.mlp.experts" in [layer.name for layer in report.skipped]


@pytest.mark.parametrize("build", MODELS)
def test_the_meta_device_gives_the_real_sizes(build):
    with torch.device("meta"):
        empty = build()
    model = build()
    planned, done = (fpx.quantize_(each, "int4", include=ALL_KINDS) for each in (empty, model))
    assert (planned.bytes_before, planned.bytes_after) == (done.bytes_before, done.bytes_after)
    assert packed_bytes(empty) == packed_bytes(model)
    assert math.isnan(planned.error)
    assert "in all" in str(planned)
    assert "nan" not in str(planned)


def test_an_offloaded_model_is_not_taken_for_an_empty_one():
    import accelerate

    model = accelerate.cpu_offload(nn.Sequential(nn.Linear(8, 8)), "cpu")
    with pytest.raises(ValueError, match="quantize before offloading"):
        fpx.quantize_(model)
