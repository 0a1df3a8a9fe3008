import pytest
import torch
from aten_graphs import skip_codegen
from twins import sharpest_dtype


@pytest.fixture(autouse=True)
def inference(fresh_dynamo):
    with torch.no_grad():
        yield


@pytest.fixture
def graphs(monkeypatch):
    return skip_codegen(monkeypatch)


@pytest.fixture
def dtype(device):
    return sharpest_dtype(device)
