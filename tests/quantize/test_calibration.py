"""quantize_ with calibration=, on whole models."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from support.calibration import correlated, mlp, notes, snapshot
from support.hub_models import flux_pipeline, llama, mixtral, picture
from support.kinds import ALL_KINDS, gpt_oss, tied_llama
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_fpx_backend as fpx
from torch_fpx_backend._kinds.recognize import forms_of
from torch_fpx_backend._quantize.calibration import runner
from torch_fpx_backend._quantize.calibration.products import matrices, products


@torch.no_grad()
def gain(model, seen, unseen, format="int4_g32", **options):
    """The calibrated model's error over the plain one's, and its report."""
    plain, calibrated = copy.deepcopy(model), copy.deepcopy(model)
    fpx.quantize_(plain, format, **options)
    report = fpx.quantize_(calibrated, format, calibration=seen, **options)
    outputs = [each(*unseen) for each in (model, plain, calibrated)]
    exact, *others = (getattr(each, "logits", each) for each in outputs)
    return (others[1] - exact).norm() / (others[0] - exact).norm(), report


def test_tensors_tuples_dicts_and_loaders_are_alike():
    model, x = mlp(64, 48, 8), correlated(128, 64)
    halves, results = x.chunk(2), []
    for batches in (
        halves,
        ((each,) for each in halves),
        [{"input": each} for each in halves],
        DataLoader(TensorDataset(x), 64),
    ):
        fpx.quantize_(own := copy.deepcopy(model), "int4", calibration=batches)
        results.append(own(x))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("room", [1, 1 << 30])
def test_a_model_gains_in_one_stage_or_many(room, device, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_ROOM", room)
    *seen, unseen = correlated(1536, 96, device).chunk(3)
    ratio, report = gain(mlp(96, 64, 64, 16).to(device), seen, [unseen])
    assert ratio < 0.7
    assert not notes(report)


def test_a_stage_ends_at_its_last_layer(monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 1)
    model, calls = mlp(32, 32, 32, 32), []
    for index in (1, 3):
        model[index].register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    fpx.quantize_(model, calibration=[torch.randn(64, 32)])
    assert calls == [1, 3, 1, 1, 3]  # the check, and then the second and third stages


@pytest.mark.parametrize("make", [mixtral, gpt_oss])
def test_experts_gain_and_those_without_data_are_rounded_plainly(make, device):
    experts = make().model.layers[0].mlp.experts.to(device)
    up = next(iter(forms := forms_of(experts)))
    count = forms[up].shape[0]
    x = correlated(1024, forms[up].in_features, device)
    index = torch.randint(1, count, (1024, 2), device=device)
    index[:3, 0] = 0
    seen, unseen = zip(*(t.chunk(2) for t in (x, index, torch.rand(1024, 2).to(x))), strict=True)
    ratio, report = gain(experts, [seen], unseen)
    assert ratio < 0.8
    assert f"1 of {count} experts saw too little data" in str(report)

    plain = copy.deepcopy(experts)
    fpx.quantize_(plain, "int4_g32")
    fpx.quantize_(experts, "int4_g32", calibration=[seen])
    for name in forms:
        same = [*map(torch.equal, getattr(plain, name) + 0, getattr(experts, name) + 0)]
        assert same == [True] + [False] * (count - 1)


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.Conv1d, {"stride": 2, "padding": 3, "padding_mode": "circular"}, (6, 11)),
        (nn.Conv2d, {"dilation": (1, 2), "padding": "same"}, (2, 6, 5, 7)),
        (nn.Conv3d, {"stride": (1, 2, 1)}, (2, 6, 4, 5, 3)),
    ],
)
def test_a_convolutions_patches_give_its_output(kind, options, shape, device):
    conv = kind(6, 4, 3, bias=False, **options).to(device, torch.float64)
    x = torch.randn(shape).to(conv.weight)
    (product,) = products(conv, (x,), conv(x))
    (weight,) = matrices(conv.weight, forms_of(conv)["weight"])
    assert torch.allclose(product.tokens @ weight.T, product.gradient)


def test_convolutions_gain_and_the_report_names_what_was_not_calibrated(device):
    model = nn.Sequential(nn.Conv2d(32, 16, 3), nn.ConvTranspose2d(16, 16, 2), nn.Conv2d(16, 8, 3))
    model[0].unused = nn.Linear(32, 8)
    seen, unseen = correlated(2048, 32, device).view(2, 4, 16, 16, 32).movedim(-1, 2)
    assert gain(model[:1].to(device), [seen], [unseen], include=["conv"])[0] < 0.7
    assert notes(gain(model.to(device), [seen], [unseen], include=ALL_KINDS)[1]) == {
        "0.unused": "no batch reaches it",
        "1": "it is a transposed or grouped convolution",
    }


def test_too_few_tokens_give_plain_rounding():
    x = torch.randn(8, 64)
    ratio, report = gain(mlp(64, 8), [x], [x])
    assert ratio == 1
    assert "not calibrated: 0: it saw too little data (under 32 tokens, or only zeros" in str(
        report
    )


def test_a_tied_head_stays_tied():
    model, tokens = tied_llama(), torch.randint(72, (4, 32))
    report = fpx.quantize_(model, "int4", include=ALL_KINDS, calibration=[tokens])
    assert notes(report).keys() == {"model.embed_tokens", "lm_head"}
    assert model.lm_head.codes is model.model.embed_tokens.codes


def spoiled(value):
    x = torch.randn(64, 32)
    x[3, 4] = value
    return x


@pytest.mark.parametrize("options", [{}, {"bits": 30}], ids=str)
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.zeros(0, 32), "batch 1 is empty"),
        ({}, "batch 1 is empty"),
        (spoiled(torch.nan), "batch 1 holds NaN or Inf"),
        (spoiled(torch.inf), "batch 1 holds NaN or Inf"),
        (spoiled(-torch.inf), "batch 1 gives 0 NaN or Inf"),
        (torch.ones(4, 33), "cannot run calibration batch 1: RuntimeError"),
        ({"x": torch.ones(4, 32)}, "cannot run calibration batch 1: TypeError"),
        ("some text", "batch 1 must be a tensor, a tuple or a dict, not str"),
    ],
)
def test_a_bad_batch_changes_nothing(batch, message, options):
    model = nn.Sequential(nn.Linear(32, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        fpx.quantize_(model, calibration=[torch.randn(64, 32), batch], **options)
    assert snapshot(model) == before


@pytest.mark.parametrize("given", [[], torch.ones(2, 4, 32), {"input": torch.ones(4, 32)}, 3])
def test_calibration_must_be_a_list_of_batches(given):
    with pytest.raises(ValueError, match=r"no batches|must be a list of batches"):
        fpx.quantize_(mlp(32, 4), calibration=given)


def test_an_index_out_of_range_is_refused(device):
    with pytest.raises(ValueError, match="not among an embedding's 72 rows"):
        fpx.quantize_(llama().to(device), calibration=[torch.tensor([[1, 72]], device=device)])


def test_modes_statistics_and_batches_are_kept():
    model = nn.Sequential(nn.ReLU(True), nn.Linear(32, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    x = torch.randn(64, 32)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert not notes(fpx.quantize_(model, bits=40, calibration=[x.clone(), x]))
    assert all(module.training for module in model.modules())
    assert model[2].num_batches_tracked == 0
    assert all(each.grad is None for each in model.parameters())
    assert x.min() < 0
    model(x.requires_grad_().clone()).sum().backward()


def test_a_loader_may_fill_one_tensor_again():
    batches, buffer = [*torch.randn(4, 32, 32)], torch.empty(32, 32)
    listed = copy.deepcopy(streamed := nn.Linear(32, 16))
    fpx.quantize_(listed, "int4", calibration=batches)
    fpx.quantize_(streamed, "int4", calibration=map(buffer.copy_, batches))
    assert torch.equal(streamed.dequantize(), listed.dequantize())


def test_a_cache_of_earlier_tokens_is_refused():
    cache = transformers.DynamicCache()
    batch = {"input_ids": torch.zeros(1, 8, dtype=torch.long), "past_key_values": cache}
    with pytest.raises(ValueError, match="batch 0 holds a cache of earlier tokens"):
        fpx.quantize_(llama(), calibration=[batch])
    assert cache.get_seq_length() == 0


def test_torchs_own_encoder_is_seen():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 1).eval()
    mask = torch.zeros(4, 16).index_fill(1, torch.tensor(15), -torch.inf)
    batch = {"src": torch.randn(4, 16, 32), "src_key_padding_mask": mask}
    report = fpx.quantize_(model, calibration=[batch])
    assert (len(report.layers), notes(report)) == (2, {})


def test_an_interrupt_takes_effect_after_the_last_layer(monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 1)
    model, x, interrupts = mlp(32, 32, 8), torch.randn(64, 32), [KeyboardInterrupt]
    fpx.quantize_(whole := copy.deepcopy(model), calibration=[x])

    def interrupt(*_):
        if isinstance(model[0], fpx.FpxLinear) and interrupts:
            raise interrupts.pop()

    model[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fpx.quantize_(model, calibration=[x])
    assert torch.equal(model(x), whole(x))


@pytest.mark.parametrize("options", [{"format": "q4_k"}, {"bits": 5}], ids=str)
def test_a_model_on_the_cpu_visits_the_gpu_a_layer_at_a_time(options, gpu, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_ROOM", 1)
    model, x = mlp(128, 128, 128, 16).append(nn.LayerNorm(16)), correlated(512, 128, gpu)
    fpx.quantize_(resident := copy.deepcopy(model).to(gpu), calibration=[x], **options)
    dense, seen = [*model[:5:2]], set()
    for layer in model[1:5:2]:
        layer.register_forward_pre_hook(
            lambda *_: seen.update(m.weight.device.type for m in dense if type(m) is nn.Linear)
        )
    fpx.quantize_(model, calibration=[x], **options)
    assert seen == {"cpu"}
    assert all(each.is_cpu for each in model.parameters())
    assert torch.equal(model.to(gpu)(x), resident(x))


@pytest.mark.parametrize("make", [mixtral, tied_llama])
def test_a_language_model_on_the_cpu_is_calibrated_on_the_gpu(make, gpu):
    model, tokens = make(), torch.randint(72, (8, 32))
    exact = model(tokens).logits
    fpx.quantize_(model, bits=40, include=ALL_KINDS, calibration=[tokens.to(gpu)])
    assert (model(tokens).logits - exact).norm() < 0.2 * exact.norm()


def test_the_manuals_code_calibrates_a_diffusion_model():
    page = (Path(__file__).parents[2] / "docs/calibrate.md").read_text()
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "pipe" in c)
    pipeline = flux_pipeline()
    exact = picture(pipeline)

    def pipe(prompt, **_):
        return [picture(pipeline) for _ in range(2)]

    pipe.transformer = pipeline.transformer
    exec(code, names := {"pipe": pipe, "fpx": fpx})
    assert "transformer_blocks.0.attn.to_q" not in notes(names["report"])
    assert 0 < (picture(pipeline) - exact).norm() < 0.1 * exact.norm()
