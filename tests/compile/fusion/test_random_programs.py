"""Random programs give what they give eagerly in float64: results, writes and gradients."""

import copy

import pytest
import torch
from compile.fusion.layers import WIDTH, random_inputs
from compile.fusion.programs import random_program
from support.aten_graphs import launches, ops
from support.reference import dequantized_twin


def observe(run, model, tensors, numbers, dtype):
    """The outputs, then their gradients or whatever may have been written to."""
    tensors = [
        each.to(dtype, copy=True).requires_grad_(torch.is_grad_enabled()) for each in tensors
    ]
    outputs = run(*tensors, *numbers)
    if not torch.is_grad_enabled():
        return [*outputs, *tensors, model.a.bias, model.int8]
    loss = sum((out * (1 + index)).sum() for index, out in enumerate(outputs))
    inputs = [*tensors, model.a.bias]
    return [*outputs, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def dense_twin(model, dtype):
    twin = dequantized_twin(copy.deepcopy(model).float()).to(dtype)
    twin.torchao = (model.torchao.qdata * model.torchao.scale.double().view(-1, 1)).to(dtype)
    return twin


def check_program(seed):
    torch.manual_seed(seed)
    has_gradients, is_dynamic = seed % 5 == 4, seed % 3 == 1
    dtype = torch.bfloat16 if seed % 4 == 2 else torch.float32
    text, model = random_program(seed, not has_gradients, dtype)
    twin, rounding_twin = dense_twin(model, torch.float64), dense_twin(model, dtype)
    run = torch.compile(model, backend="fpx", fullgraph=True, dynamic=is_dynamic)
    for sizes, numbers in [((2, 5), (3, 0.75)), ((3, 4), (2, 1.5))][: 1 + is_dynamic]:
        tensors = [each / 2 for each in random_inputs("cpu", dtype, *sizes)]
        tensors.append(torch.rand(WIDTH, dtype=dtype) + 0.5)
        with torch.set_grad_enabled(has_gradients):
            ours = observe(run, model, tensors, numbers, dtype)
            eager = observe(rounding_twin, rounding_twin, tensors, numbers, dtype)
            exact = observe(twin, twin, tensors, numbers, torch.float64)
        for index, (out, rounded, expected) in enumerate(zip(ours, eager, exact, strict=True)):
            assert (out.shape, out.dtype) == (rounded.shape, rounded.dtype), text
            error, eager_error = ((each - expected).double().norm() for each in (out, rounded))
            # A program may magnify its roundings, and eager's own error shows by how much.
            allowed = 4 * (eager_error + torch.finfo(dtype).eps * expected.double().norm())
            assert error <= allowed, f"value {index} of seed {seed}:\n{text}"
    torch.compiler.reset()


def test_random_programs(graphs):
    for seed in range(16):
        check_program(seed)
    found = [op for graph in graphs for op in ops(graph)]
    assert found.count("fpx.fused_linear") >= 10
    assert sum(bool(launch.ranks) for graph in graphs for launch in launches(graph)) >= 3
    assert found.count("fpx.linear_no_grad.strided") >= 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 300))
def test_more_random_programs(seed, graphs):
    check_program(seed)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]
)
def test_random_programs_in_generated_code(seed):
    check_program(seed)
