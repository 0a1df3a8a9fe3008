"""quantize_ says when much of a model is out of its reach."""

import pytest
import torch
from torch import nn

import torch_fpx_backend as fpx


class ParallelExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 8, 8))


def beside_a_linear(name, module):
    return nn.ModuleDict({"linear": nn.Linear(8, 8, False), name: module})


@pytest.mark.parametrize(
    ("name", "module", "weight"),
    [
        ("experts", nn.ParameterDict({"up": torch.ones(3, 8, 8)}), "experts.up"),  # Mixtral
        ("experts", nn.ParameterDict({"up": torch.ones(3 * 8, 8)}), "experts.up"),  # DBRX
        ("input_linear", ParallelExperts(), "input_linear.weight"),  # JetMoe
    ],
)
def test_fused_experts_are_a_warning(name, module, weight, caplog):
    report = fpx.quantize_(beside_a_linear(name, module))
    assert len(report.layers) == 1
    assert report.skipped[0].reason.startswith(f"{type(module).__name__} is not called through")
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert record.getMessage() == (
        f"75% of the model stays unquantized, as its experts have their own forward: {weight}"
    )


def test_separate_experts_and_convolutions_are_no_warning(caplog):
    model = beside_a_linear("experts", nn.ModuleList([nn.Linear(8, 8), nn.LayerNorm(8)]))
    model["convolution"] = nn.Conv1d(8, 8, 3)
    assert len(fpx.quantize_(model).layers) == 2
    fpx.quantize_(model)  # Packed codes have three dimensions too.
    assert not caplog.records
