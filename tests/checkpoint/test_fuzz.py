"""Mutated checkpoints load, or raise a printable ValueError and change nothing.

FPX_FUZZ_RUNS sets the number of inputs for each test, and FPX_FUZZ_SEED the seed.
"""

import copy
import json
import os
import random
import re
import struct
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoint_files import (
    comfy_nvfp4,
    compressed_nvfp4,
    compressed_tensors_config,
    contents,
    fp8,
    integers,
    json_tensor,
    modelopt_config,
    mx,
    nvfp4,
    write_shards,
)
from support.integer_files import awq, gptq, nf4
from torch import nn

import torch_fpx_backend as fpx
from torch_fpx_backend._checkpoint.patterns import Matcher, parse_pattern
from torch_fpx_backend._cli.checkpoint_layers import read_layers

RUNS = int(os.environ.get("FPX_FUZZ_RUNS", "100"))
VALUES = [
    *(None, True, False, 0, 1, -1, 4, 16, 32, 2**31, 2**63, 2**70, 0.5, float("nan"), float("inf")),
    *("", ".", "..", "\0", "\x1b[2J", "\ud800", "x" * 300, "layer", "layer.weight", "re:(", "*"),
    *("U8", "I8", "BOOL", "F8_E4M3", "F8_E8M0", "F4", "F6_E2M3", "F16", "U32", "I32", "F32", "C64"),
    *("fp4", "fp8", "int4", "nvfp4", "group", "block", "per_block", "modelopt", "quark", "fpx"),
    *([], [[]], [{}], [0], [1, 0], [0, 2**40], ["x"], {}, {"": {}}, {"layer": []}),
]
KEYS = [
    *("", "layer", "layer.bias", "layer.weight", "layer._extra_state", "layer.weight_zero_point"),
    *("layer.weight_scale_inv", "layer.g_idx", "layer.weight_shape", "hooked", "aliases", "format"),
    *("algo_config", "layer_quant_config", "layer_type_quant_config", "transform_config", "apply"),
    *("quantized_layers", "quantization", "text_config", "actorder", "scale_dtype", "group_size"),
]


@pytest.fixture
def rng(request):
    return random.Random(request.node.name + os.environ.get("FPX_FUZZ_SEED", ""))


def mutate(value, rng):
    """One node of a JSON value, or of the JSON that one of its strings holds."""
    if isinstance(value, str) and value.startswith("{") and rng.random() < 0.9:
        with suppress(ValueError):
            return json.dumps(mutate(json.loads(value), rng))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.05:
        return copy.deepcopy(rng.choice(VALUES))
    key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    match rng.randrange(12):
        case 0:
            del value[key]
        case 1 if isinstance(value, dict):
            value[rng.choice(KEYS)] = value.pop(key)
        case 2 if isinstance(value, dict):
            value[rng.choice(KEYS)] = copy.deepcopy(rng.choice([*VALUES, value[key]]))
        case 1 | 2:
            value[:] = rng.choice([value[::-1], [*value, 1], [1, *value]])
        case _:
            value[key] = mutate(value[key], rng)
    return value


def mutate_file(name, data, rng):
    if rng.random() < 0.2:
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(1) + data[at + rng.choice([0, 1, 1, 1, len(data)]) :]
    if name.endswith(".json"):
        return json.dumps(mutate(json.loads(data), rng)).encode()
    end = 8 + int.from_bytes(data[:8], "little")
    header, rest = mutate(json.loads(data[8:end]), rng), data[end:]
    # With tensors that have the size of their shape, the mutation gets past safetensors.
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        rest = refit(header, rest) if rng.random() < 0.8 else rest
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + rest


def refit(header, data):
    fitted = b""
    for entry in (header[name] for name in header if name != "__metadata__"):
        size = int((re.findall(r"\d+", entry["dtype"]) or [8])[0])
        for count in entry["shape"]:
            size *= count if count in range(999) else 0
        start, size = entry["data_offsets"][0], int(size) // 8
        entry["data_offsets"] = [len(fitted), len(fitted) + size]
        fitted += data[start:][:size].ljust(size, b"\1")
    return fitted


def ours(write):
    def make(folder):
        model = nn.ModuleDict({"layer": nn.Linear(20, 3)})
        model["again"] = model.layer
        dense = copy.deepcopy(model)
        fpx.quantize_(model, "int4_g16_zp")
        write(model, folder)
        return dense

    return make


def write_pretrained(model, folder):
    state = {k.replace("_extra_state", "weight"): v.clone() for k, v in model.state_dict().items()}
    write_shards(folder, state)
    save_file({"old": torch.ones(1)}, folder / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fpx", "version": 1, "layout": 1}}
    (folder / "config.json").write_text(json.dumps(config))


def theirs(make, config=None, header=None, mark=None):
    def write(folder):
        stored = make()
        stored.config, stored.header = config or stored.config, header
        stored.parts |= {"comfy_quant": json_tensor(mark)} if mark else {}
        stored.write(folder)
        return stored.model()

    return write


BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [2, 16]}
SEEDS = {
    "save": ours(lambda model, folder: fpx.save(model, folder / "model.safetensors")),
    "save_pretrained": ours(write_pretrained),
    "modelopt": theirs(lambda: nvfp4(3, 32), modelopt_config("NVFP4")),
    "comfyui": theirs(
        lambda: comfy_nvfp4(3, 32),
        header={"_quantization_metadata": json.dumps({"layers": {"layer": {"format": "nvfp4"}}})},
        mark={"format": "nvfp4"},
    ),
    "compressed nvfp4": theirs(lambda: compressed_nvfp4(3, 32)),
    "gptq": theirs(lambda: gptq(4, 16, 8, 32, shuffled=True, version=1)),
    "awq": theirs(lambda: awq(16, 8, 32)),
    "bitsandbytes": theirs(lambda: nf4(3, 32)),
    "compressed int4": theirs(lambda: integers(4, 16, False, rows=3, depth=32)),
    "compressed fp8": theirs(
        lambda: fp8((2, 16), size=(3, 32)), compressed_tensors_config(["re:l.*"], **BLOCKS)
    ),
    "quark": theirs(lambda: mx("fp6_e2m3", rows=3, depth=32)),
    "deepseek": theirs(
        lambda: fp8((2, 16), name="weight_scale_inv", size=(3, 32)),
        {"quant_method": "fp8", "weight_block_size": [2, 16], "scale_fmt": "ue8m0"},
    ),
}


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError as error:
        assert str(error).isprintable()  # noqa: PT017
        return error
    return None


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_checkpoints(seed, rng, tmp_path):
    dense = SEEDS[seed](tmp_path)
    fpx.load_(copy.deepcopy(dense), tmp_path)
    files = {path.name: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    before, refusals = contents(dense), 0
    for _ in range(RUNS):
        name, model = rng.choice([*files]), copy.deepcopy(dense)
        (tmp_path / name).write_bytes(mutate_file(name, files[name], rng))
        refusal(read_layers, tmp_path)
        if refusal(fpx.load_, model, tmp_path, strict=rng.random() < 0.5):
            refusals += 1
            assert contents(model) == before
        (tmp_path / name).write_bytes(files[name])
    assert 0 < refusals < RUNS


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_patterns_match_as_in_re(rng):
    pieces = [
        *"aaab..1_(())||*+?^${},]\\",
        *("(?:", "(?!", "(?=", "(?<=", "(?i)", "[ab]", "[^a]", "[]a]", "[^]]", r"[\]1]", "[(|]"),
        *(r"\.", r"\d", r"\w", r"\b", r"\Z", r"\1", "{2}", "{,2}", "{1,}", "{0}", "{7}", "{,}"),
    ]
    outcomes = set()
    for _ in range(50 * RUNS):
        pattern = "".join(rng.choices(pieces, k=rng.randrange(9)))
        if refusal(parse_pattern, pattern):
            continue
        parsed = parse_pattern(pattern)
        for _ in range(4):
            name = "".join(rng.choices("aab.1_]", k=rng.randrange(6)))
            expected = re.match(pattern, name) is not None
            assert Matcher(name).matches(parsed) == expected, (pattern, name)
            outcomes.add(expected)
    assert outcomes == {False, True}
