"""quantize_ with bits=."""

import copy
import itertools
import random

import pytest
import torch
import transformers
from support.calibration import correlated, mlp, snapshot
from support.hub_models import formats, llama, mixtral
from support.kinds import ALL_KINDS, gpt_oss
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._native import find_format
from torch_fpx_backend._quantize.calibration import sensitivity
from torch_fpx_backend._quantize.calibration.allocation import Option, cheapest
from torch_fpx_backend._quantize.calibration.batches import read_batches
from torch_fpx_backend._quantize.calibration.runner import Runner


class Branches(nn.Module):
    """The output needs `loud` far more than the others, and `twin` has the same input."""

    def __init__(self):
        super().__init__()
        self.loud, self.twin, self.soft, self.faint = (nn.Linear(128, 64) for _ in range(4))

    def forward(self, x):
        quiet = self.twin(x.sin()) + self.soft(x.cos()) + self.faint(x.sin().flip(-1))
        return self.loud(x.sin()) + quiet / 30


def test_sensitive_layers_get_more_bits_and_a_shared_input_one_format(device):
    model, (seen, x) = Branches().to(device), correlated(1024, 128, device).chunk(2)
    mixed, uniform = copy.deepcopy(model), copy.deepcopy(model)
    report = fpx.quantize_(mixed, bits=4.9, calibration=[seen])
    assert report.bits < fpx.quantize_(uniform, "q4_k", calibration=[seen]).bits + 0.03
    assert (mixed(x) - model(x)).norm() < 0.8 * (uniform(x) - model(x)).norm()
    assert mixed.loud.format == mixed.twin.format
    bits = {name: find_format(format).bits for name, format in formats(mixed).items()}
    assert bits["loud"] > max(bits["soft"], bits["faint"])
    assert f"format: loud, twin: {mixed.loud.format}" in str(report)


@pytest.mark.parametrize("bits", [3.5, 6.56])
def test_every_stored_byte_counts(bits):
    model = mlp(250, 120, 250, 30)
    weights = sum(layer.weight.numel() for layer in model[::2])
    report = fpx.quantize_(model, bits=bits, calibration=[correlated(64, 250)])
    stored = sum(layer.codes.nbytes + layer.scales.nbytes for layer in model[::2])
    assert bits - 0.2 < 8 * stored / weights == report.bits <= bits


def test_a_mixed_model_fuses_saves_and_loads(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    model, tokens = llama(**sizes), torch.randint(72, (2, 32))
    include = ["linear", "embedding=int8"]
    report = fpx.quantize_(model, bits=5.5, include=include, calibration=[tokens])
    assert report.bits <= 5.5
    assert model.model.embed_tokens.format == "int8"
    assert len({*formats(model).values()}) > 1
    attention, feed = model.model.layers[0].self_attn, model.model.layers[0].mlp
    assert attention.q_proj.format == attention.k_proj.format == attention.v_proj.format
    assert feed.gate_proj.format == feed.up_proj.format

    fpx.save(model, tmp_path / "model.safetensors")
    fpx.load_(loaded := llama(**sizes), tmp_path / "model.safetensors")
    model.save_pretrained(tmp_path / "folder")
    for each in loaded, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder"):
        assert formats(each) == formats(model)
        assert torch.equal(each(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("make", [mixtral, gpt_oss])
def test_the_sensitivity_of_experts_predicts_their_error(make, device):
    experts = make().model.layers[0].mlp.experts.to(device)
    x = torch.randn(1024, experts.gate_up_proj.shape[1 if experts.is_transposed else 2]).to(device)
    batch = (x, torch.randint(2, (1024, 2), device=device), torch.rand(1024, 2).to(device))
    with torch.no_grad():
        (found,) = sensitivity.measure(Runner(experts, read_batches([batch])), [experts]).values()
        format = find_format("int6_g16")
        predicted = sum(s.losses(getattr(experts, k), [format])[0] for k, s in found.items())
        exact = experts(*batch)
        fpx.quantize_(experts, format.name, calibration=[batch])
        assert 0.6 < predicted / (experts(*batch) - exact).square().sum() < 1.6


def test_embeddings_keep_six_bits():
    model = nn.Sequential(nn.Embedding(16, 128), nn.Linear(128, 128))
    fpx.quantize_(model, bits=4, include=ALL_KINDS, calibration=[torch.randint(16, (64,))])
    assert find_format(model[0].format).bits == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"bits": each}, "positive number") for each in (0, True, "4", torch.nan, torch.inf)),
        ({"bits": 4, "format": "int4"}, "takes no format"),
        ({"bits": 4, "group_size": 32}, "takes no format"),
        ({"bits": 4, "calibration": None}, "bits needs calibration"),
        ({"bits": 2}, r"bits=2 is too few: these layers take at least 2\.5$"),
    ],
)
def test_a_bad_request_changes_nothing(options, message):
    before = snapshot(model := mlp(128, 16))
    with pytest.raises(ValueError, match=message):
        fpx.quantize_(model, **{"calibration": [torch.randn(64, 128)]} | options)
    assert snapshot(model) == before


def test_a_model_that_was_made_in_inference_mode_gets_the_same_weights():
    def quantized():
        torch.manual_seed(0)
        norms = nn.LayerNorm(128), nn.BatchNorm1d(128)
        model = nn.Sequential(nn.Linear(128, 128), *norms, nn.Linear(128, 128), nn.Linear(128, 16))
        fpx.quantize_(model[3:4], "int8")
        weight = model[1].weight
        fpx.quantize_(model, bits=4.5, calibration=[torch.randn(64, 128)])
        assert model[1].weight is weight
        return [model[index].dequantize() for index in (0, 3, 4)]

    expected = quantized()
    with torch.inference_mode():
        assert all(map(torch.equal, quantized(), expected))


def test_an_output_without_a_gradient_is_refused():
    model = mlp(128, 16)
    model.register_forward_hook(lambda _, __, out: out.argmax(-1))
    with pytest.raises(ValueError, match="bits= needs the gradient"):
        fpx.quantize_(model, bits=5, calibration=[torch.randn(64, 128)])
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("seed", range(8))
def test_the_choice_is_near_the_best_of_all(seed):
    draw = random.Random(seed)
    items = [(draw.randint(2, 4), draw.uniform(1, 20)) for _ in range(6)]
    options = [[Option(size * b, part * 2.0**-b) for b in range(2, 6)] for size, part in items]
    budget = int(3.5 * sum(size for size, _ in items))
    totals = (Option(*map(sum, zip(*each, strict=True))) for each in itertools.product(*options))
    picked = [own[index] for own, index in zip(options, cheapest(options, budget), strict=True)]
    assert sum(each.size for each in picked) <= budget
    least = min(t.loss for t in totals if t.size <= budget)
    assert sum(each.loss for each in picked) <= 1.1 * least


def test_a_head_gets_no_feedback_between_rows():
    model = llama(num_hidden_layers=1)
    layers = [model.model.layers[0].mlp.down_proj, model.lm_head]
    found = sensitivity.measure(Runner(model, read_batches([torch.randint(72, (2, 8))])), layers)
    assert [found[layer]["weight"].outputs is None for layer in layers] == [False, True]


@torch.no_grad()
def test_the_sensitivity_allows_for_feedback():
    """Both inputs have channels of one size, but only one has errors that others can cancel."""
    layer, noise, format = nn.Linear(128, 64), torch.randn(2048, 128), find_format("int4_g32")
    losses = []
    for x in noise, (noise[:, :16].repeat(1, 8) * 3 + noise.flip(0)) / 10**0.5:
        found = sensitivity.measure(Runner(layer, read_batches([x])), [layer])
        losses += found[layer]["weight"].losses(layer.weight, [format])
    assert losses[1] < 0.75 * losses[0]


def test_the_measured_batches_are_as_many_as_allowed_and_spread_evenly():
    runner = Runner(nn.ReLU(), read_batches([*torch.arange(9.0)[:, None]]))
    assert [int(batch.args[0]) for batch in runner.each_batch("", 6)] == [0, 1, 3, 4, 6, 7]
