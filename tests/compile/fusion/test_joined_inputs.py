"""A linear whose input is a concatenation, as in Flux's single blocks."""

from functools import partial

import pytest
import torch
from compile.fusion.layers import WIDTH, Layers, random_inputs
from support.aten_graphs import Launch, launches, ops
from support.eight_bits import skip_without_8_bits
from support.twins import assert_matches_twin, compiled
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import gelu, silu

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.fusion import eight_bits


def joining(function, device, dtype):
    model = Layers(function, device, dtype)
    model.last = nn.Linear(3 * WIDTH, WIDTH).to(device, dtype)
    model.long_down = nn.Parameter(torch.randn(20, 3 * WIDTH).to(device, dtype) / WIDTH**0.5)
    fpx.quantize_(model.last, "fp6_e2m3")
    return model


def last(m, *parts):
    return m.last(torch.cat(parts, -1))


def flux(m, x, y, g):
    return last(m, y.cumsum(1), gelu(m.wide(x)))


def read_twice(m, x, y, g):
    whole = torch.cat([y, gelu(m.wide(x))], 2)
    return m.last(whole) + whole[..., :WIDTH]


def adapted(m, x, y, g):
    whole = torch.cat([y, gelu(m.wide(x))], 2)
    return m.last(whole) + whole @ m.long_down.T @ m.up[:WIDTH].T


JOINED = {
    "flux": (flux, (WIDTH, 0)),
    "in the middle": (lambda m, x, y, g: last(m, y, silu(m.a(x)) * m.b(x), x), (WIDTH, WIDTH)),
    "the widest of two": (lambda m, x, y, g: last(m, gelu(m.wide(x)), silu(m.a(y))), (0, WIDTH)),
    "before a linear's result": (lambda m, x, y, g: last(m, gelu(m.a(x)), m.b(y), y), (0, 64)),
    "read twice": (read_twice, (WIDTH, 0)),
}
KEPT = {
    "no activation": lambda m, x, y, g: last(m, y, m.wide(x)),
    "twice": lambda m, x, y, g: last(m, y, part := gelu(m.a(x)), part),
    "another reader": lambda m, x, y, g: last(m, y, x, part := gelu(m.a(x))) * part,
    "ragged": lambda m, x, y, g: last(m, y[..., :3], gelu(m.wide(x)), y[..., 3:]),
    "along the tokens": lambda m, x, y, g: m.b(torch.cat([y, gelu(m.a(x))], 1)),
    "split again": lambda m, x, y, g: m.b(torch.cat([y, gelu(m.a(x))], 1).split(5, 1)[1]),
    "promoted": lambda m, x, y, g: last(m, y.to(torch.int8), gelu(m.wide(x))),
}


@pytest.fixture(autouse=True)
def default_mode(request):
    if "device" in request.fixturenames:  # which may turn deterministic mode on
        request.getfixturevalue("device")
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", JOINED)
def test_an_activation_is_written_in_place(name, device, dtype, graphs):
    function, margins = JOINED[name]
    model, inputs = joining(function, device, dtype), random_inputs(device, dtype, 2, 5)
    for each in inputs[:2]:
        torch._dynamo.mark_dynamic(each, 1)
    assert_matches_twin(compiled(model)(*inputs), model, *inputs)
    assert [each.margins for each in launches(graphs[0]) if any(each.margins)] == [margins]
    assert "aten.cat" not in ops(graphs[0])


@pytest.mark.parametrize("name", KEPT)
def test_a_look_alike_is_not(name, device, dtype, graphs):
    model, inputs = joining(KEPT[name], device, dtype), random_inputs(device, dtype, 2, 5)
    assert_matches_twin(compiled(model)(*inputs), model, *inputs)
    assert not any(any(each.margins) for each in launches(graphs[0]))


def test_inductor_does_not_copy_the_whole(device, dtype):
    model, inputs = joining(flux, device, dtype), random_inputs(device, dtype, 2, 5)
    out, (code,) = run_and_get_code(compiled(model), *inputs)
    assert_matches_twin(out, model, *inputs)
    buffers = [line for line in code.splitlines() if "= empty_strided" in line]
    assert not any(f"{3 * WIDTH})" in line for line in buffers)
    assert "joined output" in str(fpx.explain(model, *inputs))


@pytest.mark.parametrize(("function", "parts"), [(flux, 2), (read_twice, 1), (adapted, 1)])
def test_parts_are_joined_as_they_are_rounded(function, parts, device, graphs):
    skip_without_8_bits("fp8", device)
    model, inputs = joining(function, device, torch.half), random_inputs(device, torch.half, 2, 40)
    out = torch.compile(model, backend="fpx", options={"activations": "fp8"})(*inputs)
    expected = model(*inputs).float()
    assert (out - expected).norm() <= 2**-4 * expected.norm()
    rounding = graphs[0].find_nodes(op="call_function", target=torch.ops.fpx.round_tokens.default)
    assert len(rounding[-1].args[0]) == parts
    first = launches(graphs[0])[0]._replace(activations=None)
    assert first == Launch(1, "gelu", margins=(WIDTH, 0) if parts == 1 else (0, 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_adapter_of_a_large_input_reads_the_codes(dtype, device, monkeypatch):
    skip_without_8_bits("fp8", device)
    monkeypatch.setattr(eight_bits, "FEWEST_VALUES_FOR_LOWS", 80 * 3 * WIDTH)
    model, inputs = joining(adapted, device, dtype), random_inputs(device, dtype, 2, 40)
    model.up.mul_(8)  # so that the term is most of the result
    out, (code,) = run_and_get_code(compiled(model, activations="fp8"), *inputs)
    expected = model(*inputs).float()
    assert (out - expected).norm() <= 2**-4 * expected.norm()
    assert "extern_kernels.mm" not in code
    assert "joined input" in str(fpx.explain(compiled(model, activations="fp8"), *inputs))


def between_blocks(m, x, y, g, cuts=((0, 2), (2, None)), dim=1):
    whole = m.a(x)
    return m.b(torch.cat([whole[:, start:end] for start, end in cuts], dim))


@pytest.mark.parametrize(
    ("function", "is_dropped"),
    [
        (between_blocks, True),
        (partial(between_blocks, cuts=((2, None), (0, 2))), False),
        (partial(between_blocks, cuts=((0, 2), (0, 4))), False),
        (partial(between_blocks, cuts=((0, 2), (2, 4))), False),
        (partial(between_blocks, cuts=((0, 3), (3, 6)), dim=0), False),
        (lambda m, x, y, g: m.a(torch.cat([x[:, :2], x[:, 2:]], 1)), False),
        (lambda m, x, y, g: (u := m.a(x), torch.cat([u[:, :2], u[:, 2:]], 1)), False),
    ],
)
def test_slices_that_are_only_joined_again_are_not_copied(function, is_dropped, graphs):
    model, inputs = (
        Layers(function, "cpu", torch.float32),
        random_inputs("cpu", torch.float32, 2, 6),
    )
    assert_matches_twin(compiled(model)(*inputs), model, *inputs)
    assert ("aten.cat" not in ops(graphs[0])) == is_dropped
