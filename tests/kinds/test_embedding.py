"""Quantized embeddings, and the heads that share their weight."""

import copy
import pickle

import pytest
import torch
from support.hub_models import output
from support.kinds import assert_near, gemma, packed_names, quantize_beside_twin, tied_llama
from support.twins import compiled
from torch import nn

import torch_fpx_backend as fpx

BOTH = ("linear", "embedding")


def tied():
    model = nn.Sequential(nn.Embedding(37, 40, padding_idx=2), nn.Linear(40, 37))
    model[1].weight = model[0].weight
    return model


def test_it_looks_up_the_rows_of_a_linear_layers_weight(device):
    table = nn.Embedding(37, 150, device=device, dtype=torch.float16)
    linear = nn.Linear(150, 37, device=device, dtype=torch.float16)
    linear.weight.data = table.weight.data.clone()
    fpx.quantize_(nn.ModuleList([table, linear]), include=BOTH)
    indices = torch.randint(37, (2, 9), device=device)
    assert isinstance(table, nn.Embedding)
    assert repr(table) == "Embedding(37, 150, format=fp6_e2m3)"
    for out in (
        table(indices),
        nn.functional.embedding(indices, table.weight),
        table.weight[indices],
    ):
        assert torch.equal(out, linear.dequantize()[indices])
    assert table.float()(indices).dtype == torch.float32


def test_a_subclass_keeps_its_own_forward_and_is_not_dequantized(device, caplog, fresh_dynamo):
    model = gemma().to(device)
    twin = quantize_beside_twin(model, include=("embedding",)).double()
    assert packed_names(model) == {"model.embed_tokens.weight", "lm_head.weight"}
    table, indices = model.model.embed_tokens, torch.randint(72, (2, 5), device=device)
    assert type(table).__name__ == type(twin.model.embed_tokens).__name__
    caplog.set_level("INFO", "torch_fpx_backend.weight")
    assert_near(output(model, device), output(twin, device))
    assert_near(compiled(table)(indices), twin.model.embed_tokens(indices))
    assert not caplog.records


def test_a_tied_head_shares_the_packed_weight_through_moves_and_copies():
    model = tied()
    before = model[0].weight.nbytes
    report = fpx.quantize_(model, include=BOTH)
    assert (report.bytes_before, report.bytes_after) == (before, 3 * 1536 + 4 * 37)
    assert not model[0](torch.tensor(2)).any()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.half()):
        assert each[0].codes is each[1].codes
        assert each[0].scales is each[1].scales
        each[0].weight.data[5] = 3
        assert each[0].weight is each[1].weight
        assert (type(each[0]), type(each[1])) == (nn.Embedding, nn.Linear)
        assert (each[1].weight[5] == 3).all()


def test_a_new_weight_for_the_head_leaves_the_embedding_packed():
    model = tied()
    fpx.quantize_(model, include=BOTH)
    model[1].weight = nn.Parameter(torch.ones(37, 40))
    assert packed_names(model) == {"0.weight"}


def test_a_state_dict_in_another_format_reaches_both():
    model, other = tied(), tied()
    fpx.quantize_(model, include=BOTH)
    fpx.quantize_(other, "int8", include=BOTH)
    model[0].load_state_dict(other[0].state_dict())
    assert model[0].codes is model[1].codes
    assert torch.equal(model[1].dequantize(), other[1].dequantize())


@pytest.mark.parametrize("left", ["0", "1"])
def test_leaving_one_of_a_tie_leaves_both(left):
    report = fpx.quantize_(tied(), filter_fn=lambda _, name: name != left, include=BOTH)
    assert not report.layers
    assert sorted(layer.reason[:15] for layer in report.skipped) == [
        "filter_fn left ",
        "its weight is t",
    ]


def test_max_norm_is_left_dense():
    (layer,) = fpx.quantize_(nn.Embedding(4, 8, max_norm=1.0), include=BOTH).skipped
    assert "max_norm" in layer.reason


def test_transformers_ties_counts_and_resizes_it():
    model = tied_llama()
    twin = quantize_beside_twin(model)
    model.tie_weights()
    assert model.lm_head.codes is model.model.embed_tokens.codes
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == twin.num_parameters(**options)
    model.resize_token_embeddings(80, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.requires_grad
    assert_near(output(model)[..., :72], output(twin))
