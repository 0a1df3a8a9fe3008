"""Whatever a library's mapping does to lazy weights, the result has the values of dense ones."""

import pytest
import torch
from support.gguf_files import blocks

from torch_fpx_backend._base.form import Form
from torch_fpx_backend._foreign.gguf_blocks import gguf_weight
from torch_fpx_backend._foreign.packer import Packer
from torch_fpx_backend._layer.holder import as_parameters
from torch_fpx_backend._ops import dequantize

CPU = torch.device("cpu")
SWAP = torch.arange(256).roll(128)
KEEP_ROWS = {
    "split": lambda a, b: a.split([5, 19])[1],
    "swap halves": lambda a, b: torch.cat(a.chunk(2)[::-1]),
    "join": lambda a, b: torch.cat([a[::2], b.clone().half()]),
    "interleave": lambda a, b: torch.stack([a, b], 1).reshape(-1, 256),
    "rotary": lambda a, b: a.view(2, 6, 2, 256).transpose(1, 2).reshape(24, 256),
    "index": lambda a, b: a[torch.tensor([3, 3, 0])],
    "transpose twice": lambda a, b: a.T.contiguous()[:, 4:].t(),
    "select": lambda a, b: torch.stack([a, b])[1][None].squeeze(0),
    "move tiles": lambda a, b: a[:, SWAP],
}
BREAK_ROWS = {
    "columns": lambda a, b: a[:, 32:],
    "split columns": lambda a, b: a.chunk(2, 1)[1],
    "join columns": lambda a, b: torch.cat([a, b], 1),
    "move columns": lambda a, b: a[:, SWAP.roll(1)],
    "flip": lambda a, b: a.flip(1),
    "reshape": lambda a, b: a.view(48, 128),
    "arithmetic": lambda a, b: a * 2 + b,
    "join a dense one": lambda a, b: torch.cat([a, torch.ones(1, 256)]),
    "rows after tiles": lambda a, b: torch.cat([a[:, SWAP], b]),
}


@pytest.mark.parametrize("name", KEEP_ROWS | BREAK_ROWS)
def test_an_operation(name):
    stored, change = [blocks("Q6_K", 24, 256) for _ in "ab"], (KEEP_ROWS | BREAK_ROWS)[name]
    lazy = change(*(gguf_weight("w", t, torch.from_numpy(b), v.shape) for t, b, v in stored))
    dense = [values for *_, values in stored]
    expected = torch.cat([dense[0][::2], dense[1]]) if name == "join" else change(*dense)
    assert torch.equal(Packer().dense(lazy, torch.float32, CPU), expected)
    assert (lazy.rows is not None) == (name in KEEP_ROWS)
    if name in KEEP_ROWS:
        packed = Packer().pack(lazy, Form("linear", (*lazy.shape,)), CPU)
        assert packed.format == "q6_k"
        assert torch.equal(dequantize(*as_parameters(packed), torch.float32), expected)
