"""Another tool's weights take at most 6% more memory than in their file.

test_gguf.py shows the same of GGUF's types.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support.checkpoint_files import fp8, integers, modelopt_config, mx, nvfp4
from support.integer_files import awq, bitsandbytes, gptq, llm_int8, with_config

import torch_fpx_backend as fpx

K = 4096


def gptq_layer(bits, group, rows, shuffled=False):
    stored = gptq(bits, group or K, rows, K, shuffled=shuffled)
    return with_config(stored, group_size=group or -1)


def compressed(bits, group, symmetric, rows):
    return integers(bits, group, symmetric, rows=rows, depth=K)


def four_bits(kind, block, is_double, rows):
    return bitsandbytes(torch.randn(rows, K).bfloat16(), kind, block, is_double)


def scaled_fp8(block, rows):
    config = {"quant_method": "fp8", "weight_block_size": block} if block else None
    return fp8(block, None, "weight_scale_inv", size=(rows, K), config=config)


GROUPS = (16, 32, 64, 128, 1024, None)
TYPES = {
    **{f"gptq {b} {g}": partial(gptq_layer, b, g) for b in (2, 3, 4, 8) for g in GROUPS},
    **{f"act-order {b}": partial(gptq_layer, b, 32, shuffled=True) for b in (2, 3, 4, 8)},
    **{f"awq {g}": partial(awq, g, depth=K) for g in (32, 64, 128)},
    **{
        f"compressed {b} {g} {'plain' if s else 'zeros'}": partial(compressed, b, g, s)
        for b in range(2, 9)
        for g in (16, 32, 128, None)
        for s in (True, False)
    },
    **{
        f"{kind} {block} {'double' if d else 'single'}": partial(four_bits, kind, block, d)
        for kind, blocks in (("nf4", (32, 64, 128, 256, 4096)), ("fp4", (64,)))
        for block in blocks
        for d in (False, True)
    },
    "llm.int8": partial(llm_int8, depth=K),
    "fp8 blocks": partial(scaled_fp8, (128, 128)),
    "fp8 rows": lambda rows: fp8((1, K), size=(rows, K)),
    "mxfp8": lambda rows: replace(
        fp8((1, 32), scale_dtype=torch.uint8, size=(rows, K)), config=modelopt_config("MXFP8")
    ),
    "nvfp4": lambda rows: replace(nvfp4(rows, K), config=modelopt_config("NVFP4")),
    **{e: partial(mx, e, depth=K) for e in ("fp4_e2m1", "fp6_e2m3", "fp6_e3m2")},
}
# The manual lists these. All but the last have a scale for more than a tile, which repeats it.
OVER = {
    **{"gptq 2 1024": 8.8, "gptq 2 None": 9.5, "gptq 3 None": 6.3},
    **{"compressed 2 None plain": 6.4, "compressed 2 None zeros": 9.5},
    **{"compressed 3 None zeros": 6.3, "nf4 32 double": 17.7},
}


SLOW = (*(f"compressed {bits}" for bits in range(4, 9)), "gptq 8")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(SLOW)) for n in TYPES]
)
def test_further_rows_take_at_most_6_percent_more(name, tmp_path):
    """What a layer stores once, such as g_idx, would flatter a small one."""

    def sizes(rows):
        stored = TYPES[name](rows=rows)
        (record,) = fpx.load_(model := stored.model(), stored.write(tmp_path)).layers
        assert record.bytes_after == model.layer.codes.nbytes + model.layer.scales.nbytes
        return torch.tensor([record.bytes_before, record.bytes_after])

    before, after = sizes(64) - sizes(32)
    growth = 100 * (float(after / before) - 1)
    assert growth == pytest.approx(OVER[name], abs=0.1) if name in OVER else growth <= 6
