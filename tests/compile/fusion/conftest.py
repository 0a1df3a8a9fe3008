import pytest
import torch
from support.aten_graphs import skip_codegen
from support.twins import sharpest_dtype

from torch_fpx_backend._compile import backend
from torch_fpx_backend._compile.fusion import eight_bits


@pytest.fixture(autouse=True)
def inference(fresh_dynamo):
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def eight_bits_for_small_layers(monkeypatch):
    monkeypatch.setattr(eight_bits, "FEWEST_OUTPUTS", 0)
    monkeypatch.setattr(eight_bits, "FEWEST_TOKENS_TO_REQUANTIZE", 0)


@pytest.fixture
def graphs(monkeypatch):
    # No test here runs the kernels of a GPU that it only assumes.
    monkeypatch.setattr(backend, "compile_likely_kernels", lambda graph: None)
    return skip_codegen(monkeypatch)


@pytest.fixture
def dtype(device):
    return sharpest_dtype(device)
