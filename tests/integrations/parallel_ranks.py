"""The two ranks of test_parallel.py. It takes the compiler's backend, and a file to meet at."""

import copy
import importlib
import sys

import pytest
import torch
import torch.distributed as dist
from support.reference import dequantized_twin, random_case
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import torch_fpx_backend as fpx

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def layer(format, rows, depth, bias=True):
    return random_case(format, rows, depth, torch.float32, "cpu", bias).layer


def mlp(format, hidden):
    return nn.Sequential(layer(format, hidden, 40), nn.GELU(), layer(format, 24, hidden))


def assert_near(out, expected):
    assert_close(out, expected, rtol=1e-5, atol=1e-5 * expected.abs().max().item())


def results(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    out.square().sum().backward()
    return out.detach(), x.grad


def check_mlp(mesh, format, hidden, backend=None):
    whole, x = mlp(format, hidden), torch.randn(2, 3, 40)
    twin = dequantized_twin(whole)
    split = parallelize_module(copy.deepcopy(whole), mesh, PLAN)
    run = torch.compile(split, backend=backend, fullgraph=True) if backend else split
    for out, single, dense in zip(*(results(each, x) for each in (run, whole, twin)), strict=True):
        assert_near(out, single)
        assert_near(out, dense)
    for index in (0, 2):
        assert_near(split[index].bias.grad.full_tensor(), twin[index].bias.grad)
        assert torch.equal(split[index].dequantize().full_tensor(), whole[index].dequantize())
        assert split[index].dequantize().to_local().numel() == whole[index].weight.numel() // 2
    return whole, split


def check_uneven_head(mesh, rows):
    whole, x = layer("nvfp4", rows, 48, bias=False), torch.randn(3, 48)
    style = ColwiseParallel(output_layouts=Replicate())
    assert torch.equal(parallelize_module(copy.deepcopy(whole), mesh, style)(x), whole(x))


def check_embedding(mesh, style, size_n, size_k):
    whole, indices = nn.Embedding(size_n, size_k), torch.arange(size_n).flip(0)[None]
    fpx.quantize_(whole, include=["embedding"])
    split = parallelize_module(
        copy.deepcopy(whole), mesh, style(input_layouts=Replicate(), output_layouts=Replicate())
    )
    assert split.codes.to_local().numel() < whole.codes.numel()
    assert torch.equal(split(indices), whole(indices))
    for index in (-1, size_n):
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            split(torch.tensor([index]))


def check_rank_0_is_the_source(mesh):
    whole, x = mlp("fp6_e3m2", 64), torch.randn(3, 40)
    own = copy.deepcopy(whole)
    for parameter in own.parameters() if dist.get_rank() else ():
        parameter.detach().zero_()
    assert_near(parallelize_module(own, mesh, PLAN)(x), whole(x))


def check_state_dicts(mesh):
    whole, split = check_mlp(mesh, "fp6_e3m2", 256)
    assert 2 * split[2].codes.to_local().untyped_storage().nbytes() == whole[2].codes.nbytes
    gathered = mlp("fp6_e3m2", 256)
    gathered.load_state_dict(gather(split))
    assert_close(gathered.state_dict(), whole.state_dict(), rtol=0, atol=0)

    whole, split = check_mlp(mesh, "fp6_e3m2", 200)
    with pytest.raises(ValueError, match="in 2 shards of N"):
        whole.load_state_dict(gather(split))
    with pytest.raises(ValueError, match="split across ranks"):
        fpx.save(split, "unused.safetensors")
    assert (split[2].weight.shape, split[2].weight.dtype) == ((24, 200), torch.float32)
    with pytest.raises(RuntimeError, match="split across ranks"):
        split[2].weight.sum()


def gather(model):
    state = model.state_dict()
    return {key: x if key.endswith("_extra_state") else x.full_tensor() for key, x in state.items()}


def check_refusals(mesh):
    for format, depth, cause in (("int4_g128", 128, "groups of 128"), ("fp5_e2m2", 33, "equal")):
        whole = layer(format, 8, depth)
        with pytest.raises(ValueError, match=f"K={depth} does not split into .*{cause}"):
            parallelize_module(whole, mesh, RowwiseParallel())
        assert type(whole) is fpx.FpxLinear


def main(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    for format, hidden in (("nvfp4", 96), ("mxfp4", 512), ("int4_g16_zp", 32)):
        check_mlp(mesh, format, hidden)
    for rows in (37, 33, 31):
        check_uneven_head(mesh, rows)
    for style in (ColwiseParallel, RowwiseParallel):
        for sizes in ((64, 256), (37, 200)):
            check_embedding(mesh, style, *sizes)
    check_rank_0_is_the_source(mesh)
    check_state_dicts(mesh)
    check_refusals(mesh)
    check_mlp(mesh, "fp6_e3m2", 200, sys.argv[1])
    dist.destroy_process_group()
    print("checked", flush=True)


if __name__ == "__main__":
    # Forked, so that the imports, which are most of the time, happen once.
    importlib.import_module("torch._dynamo")
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
