"""Version 2 opens in every later release. If one of these fails, mend the code: never the files."""

import hashlib

import pytest
import torch
import transformers
from frozen import reader
from frozen.samples import floats
from frozen.samples_2 import FOLDER, SAMPLES
from frozen.test_version_1 import our_part_of
from safetensors.torch import load_file

import torch_fpx_backend as fpx

SAFETENSORS = [name for name in SAMPLES if not name.endswith(".pt")]
HEADS = {"table.weight": "head.weight", "model.embed_tokens.weight": "lm_head.weight"}


def check_weights(name, weight_called):
    sample = SAMPLES[name]
    for key, (_, _, as_matrix) in sample.weights.items():
        found, expected = as_matrix(weight_called(key)), sample.packed(key).values
        if found.dim() == 3:
            expected = expected.view(len(found), 16, -1)[:, : found.shape[1]]
        torch.testing.assert_close(found.double(), expected, rtol=2**-21, atol=0)
    for key, dense in sample.build().named_parameters():
        if key not in sample.weights:
            assert torch.equal(
                weight_called(key).float(), floats(key, dense.shape, dense.dtype).float()
            )


def check_model(model, name):
    def weight_called(key):
        owner, _, attribute = key.rpartition(".")
        return getattr(model.get_submodule(owner), attribute)

    model = torch.nn.Module.float(model)
    check_weights(name, lambda key: weight_called(key).clone())
    for key, (format, _, _) in SAMPLES[name].weights.items():
        assert weight_called(key).format == format
        assert weight_called(HEADS.get(key, key)).codes is weight_called(key).codes


def test_no_file_has_changed():
    lines = FOLDER.with_suffix(".sha256").read_text().splitlines()
    assert {
        str(file.relative_to(FOLDER.parent)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in FOLDER.rglob("*")
        if file.is_file()
    } == dict(line.split()[::-1] for line in lines)


@pytest.mark.parametrize("name", SAFETENSORS)
def test_load_opens_it(name):
    with torch.device("meta"):
        model = SAMPLES[name].build()
    fpx.load_(model, FOLDER / name)
    check_model(model, name)


def test_from_pretrained_opens_it():
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        FOLDER / "gpt_oss", output_loading_info=True
    )
    assert not any(info.values())
    check_model(model, "gpt_oss")


def test_load_state_dict_opens_it():
    model = SAMPLES["state_dict.safetensors"].build()
    fpx.quantize_(model, include=["experts"])
    model.load_state_dict(load_file(FOLDER / "state_dict.safetensors"))
    check_model(model, "state_dict.safetensors")


def test_a_pickle_opens():
    check_model(torch.load(FOLDER / "layers.pt", weights_only=False), "layers.pt")


@pytest.mark.parametrize("name", SAFETENSORS)
def test_a_reader_from_the_manual_opens_it(name):
    found = reader.read_checkpoint(FOLDER / name)
    check_weights(name, lambda key: torch.tensor(found[key]))


@pytest.mark.parametrize("name", SAFETENSORS)
def test_we_still_write_the_same_bytes(name, tmp_path):
    SAMPLES[name].write(SAMPLES[name].model(), tmp_path / name)
    assert our_part_of(tmp_path / name) == our_part_of(FOLDER / name)
