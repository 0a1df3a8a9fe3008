"""What the first release stored opens to the bits that it saw itself."""

import json
import pickle

import pytest
import torch
from frozen import samples
from frozen.first_release import FOLDER, bits, default_layer, hooked

import torch_fpx_backend as fpx

BITS = json.loads((FOLDER / "bits.json").read_text())


@pytest.mark.parametrize(
    "name", [name for name in samples.SAMPLES if name in BITS and not name.endswith(".pt")]
)
def test_files_and_folders(name):
    fpx.load_(model := samples.SAMPLES[name].build(), samples.FOLDER / name)
    assert bits(model) == BITS[name]


def test_a_file_of_a_model_with_hooks():
    fpx.load_(model := hooked(), FOLDER / "hooked.safetensors")
    assert bits(model) == BITS["hooked"]


def test_a_state_dict_in_its_default_format_loads_into_todays():
    (layer := default_layer()).load_state_dict(torch.load(FOLDER / "default.pt"))
    assert bits(layer) == BITS["default"]


def test_pickled_layers_weights_and_configs():
    objects = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    layers = objects["layers"]
    assert bits(layers) == BITS["layers"]
    assert layers[3] is layers[1]
    assert objects["config"].to_dict()["format"] == "fp6_e3m2"
    assert torch.equal(objects["weight"].clone(), layers[2].dequantize())
    for layer in layers:
        identity = torch.eye(20, dtype=layer.weight.dtype)
        torch.testing.assert_close(layer(identity), layer.dequantize().T + layer.bias)
