"""Tensor parallelism: the cutting of packed weights, and two ranks on gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.hub_models import llama, tokenizer
from support.reference import ALL_FORMATS, dequantized_twin, random_case

from torch_fpx_backend import FpxLinear, quantize_
from torch_fpx_backend._formats.split import repack_in_shards
from torch_fpx_backend._native import find_format


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_shards_hold_the_same_values(format):
    depth = 3 * max(find_format(format).group_size or 50, 48 if "g16" in format else 0)
    whole = random_case(format, 37, depth, torch.float32, "cpu").layer
    # Along K, two levels of scales are cut only between tiles, which takes no repacking.
    cuts = [(0, 13)] if find_format(format).field_bits else [(0, 13), (1, depth // 3)]
    if format.endswith("_dq"):  # Each four rows of this weight have another mean.
        with pytest.raises(ValueError, match="multiple of 4 rows"):
            repack_in_shards(whole.codes, format, 0, 13, 3)
        cuts = [(0, 16)]
    for dim, size in cuts:
        shards = repack_in_shards(whole.codes, format, dim, size, 3).chunk(3, dim)
        scales = whole.scales.split(size) if dim == 0 else [whole.scales] * 3
        parts = zip(shards, scales, whole.dequantize().split(size, dim), strict=True)
        for codes, row_scales, expected in parts:
            shard = FpxLinear(expected.shape[1], len(expected), format=format)
            shard.codes.copy_(codes)
            shard.scales.copy_(row_scales)
            assert torch.equal(shard.dequantize(), expected)


def run_python(*arguments):
    command = [sys.executable, *arguments]
    changes = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    result = subprocess.run(
        command, env=os.environ | changes, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("fpx", marks=pytest.mark.slow)])
def test_two_ranks_match_one_process(backend, tmp_path):
    script = Path(__file__).with_name("parallel_ranks.py")
    assert run_python(script, backend, tmp_path / "store").count("checked") == 2


@pytest.mark.slow
def test_the_example_generates_what_one_process_does(tmp_path):
    model = llama(eos_token_id=None)
    for part in (model, tokenizer()):
        part.save_pretrained(tmp_path)
    quantize_(model)
    expected = dequantized_twin(model).generate(torch.tensor([[5, 9, 30]]), max_new_tokens=8)
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1"]
    text = run_python(*torchrun, example, tmp_path, "--prompt=5 9 30", "--tokens=8")
    assert text.splitlines()[-1].split() == [*map(str, expected[0].tolist())]
