"""Writes random layers as GPTQ, AWQ and bitsandbytes store them."""

from dataclasses import replace

import pytest
import torch
from support.checkpoint_files import Stored, bit_stream, json_tensor, nibbles

NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
]


def with_config(stored, **config):
    return replace(stored, config=stored.config | config)


def _integers(bits, group, rows, depth, shuffled=False):
    index = torch.arange(depth) // group
    index = index[torch.randperm(depth)] if shuffled else index
    codes = torch.randint(2**bits, (rows, depth))
    zeros = torch.randint(2**bits, (rows, int(index.max()) + 1))
    scales = ((torch.rand(zeros.shape) + 0.1) / 2**bits).half()
    return codes, zeros, scales, index, (codes - zeros[:, index]) * scales.double()[:, index]


def gptq(bits=4, group=32, rows=32, depth=256, *, shuffled=False, version=2):
    """Version 1 wraps each field, as AutoGPTQ reads it."""
    codes, zeros, scales, index, weight = _integers(bits, group, rows, depth, shuffled)
    parts = {
        "qweight": bit_stream(codes, bits, 32).T,
        "qzeros": bit_stream((zeros.T - int(version == 1)) % 2**bits, bits, 32),
        "scales": scales.T,
        "g_idx": index.int(),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled}
    return Stored(
        parts, weight, config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {})
    )


def awq(group=64, rows=32, depth=256):
    codes, zeros, scales, _, weight = _integers(4, group, rows, depth)
    order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    words = {"qweight": codes, "qzeros": zeros}
    parts = {name: bit_stream(each[order].T, 4, 32) for name, each in words.items()}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return Stored(parts | {"scales": scales.T}, weight, config)


def nf4(rows=32, depth=256, block=64):
    count = rows * depth
    codes, peaks = torch.randint(16, (count + count % 2,)), torch.rand(-(-count // block))
    weight = torch.tensor(NF4)[codes[:count]].double() * peaks[torch.arange(count) // block]
    state = {"quant_type": "nf4", "blocksize": block, "dtype": "float16", "shape": [rows, depth]}
    parts = {
        "weight": nibbles(codes[None], high_first=True).T,
        "weight.absmax": peaks,
        "weight.quant_map": torch.tensor(NF4),
        "weight.quant_state.bitsandbytes__nf4": json_tensor(state),
    }
    return Stored(parts, weight.view(rows, depth), {"quant_method": "bitsandbytes"})


def bitsandbytes(weight, kind="nf4", block=64, is_double=True):
    """By the library itself. The values are its own, before it rounds them to the dtype."""
    library = pytest.importorskip("bitsandbytes").functional
    data, state = library.quantize_4bit(
        weight, blocksize=block, compress_statistics=is_double, quant_type=kind
    )
    parts = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    scales = state.absmax
    if is_double:
        scales = library.dequantize_blockwise(scales, state.state2) + state.offset
    codes = torch.stack([data >> 4, data & 15], -1).flatten().long()
    values = state.code[codes] * scales.repeat_interleave(block)[: len(codes)]
    config = {"quant_method": "bitsandbytes"}
    return Stored(parts | {"weight": data}, values.view(weight.shape).double(), config)


def llm_int8(rows, depth):
    codes, peaks = torch.randint(-127, 128, (rows, depth), dtype=torch.int8), torch.rand(rows)
    weight = codes * peaks.double()[:, None] / 127
    return Stored({"weight": codes, "SCB": peaks}, weight, {"quant_method": "bitsandbytes"})
