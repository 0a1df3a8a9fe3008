"""Streams, graphs, memory and sizes that only a real GPU shows."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from support.reference import random_case


def half_case(rows, depth, gpu):
    return random_case("fp6_e3m2", rows, depth, torch.float16, gpu)


@pytest.mark.parametrize("tokens", [4, 300])
def test_each_thread_uses_its_own_stream(tokens, gpu):
    case = half_case(512, 1024, gpu)
    inputs = torch.randn(2, tokens, 1024, dtype=torch.float16, device=gpu)
    case.check(inputs[0])
    torch.cuda.synchronize()

    def work(source):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            x = torch.zeros_like(source)
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would read the zeros
            case.check(source, case.layer(x.copy_(source)))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, inputs))


@pytest.mark.parametrize("tokens", [1, 16, 300])
@torch.no_grad()
def test_a_chain_waits_for_each_link_in_a_graph(tokens, gpu):
    """Consecutive kernels may overlap, and each reads what the last one wrote."""
    case = half_case(2048, 2048, gpu)
    case.layer.weight.mul_(2**-4)
    case.weight *= 2**-4
    values = [torch.randn(tokens, 2048, dtype=torch.float16, device=gpu)]
    case.check(values[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(6):
            values.append(case.layer(values[-1]))
    for _ in range(3):
        values[0].normal_()
        graph.replay()
        for x, out in pairwise(values):
            case.check(x, out)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@torch.no_grad()
def test_a_cold_kernel_in_a_capture_asks_for_a_warm_up(gpu):
    case = half_case(43, 177, gpu)
    x = torch.randn(3, 177, dtype=torch.float16, device=gpu)
    with pytest.raises(RuntimeError, match="warm-up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.layer(x)
    case.check(x)


def test_mixed_devices_are_named(gpu):
    layer = half_case(8, 64, gpu).layer
    with pytest.raises(ValueError, match="the weight is on cuda:0, but the input is on cpu"):
        layer(torch.ones(2, 64, dtype=torch.float16))
    layer.scales.data = layer.scales.cpu()
    with pytest.raises((ValueError, RuntimeError), match="its scale is on cpu"):
        layer(torch.ones(2, 64, dtype=torch.float16, device=gpu))


@pytest.mark.parametrize(("tokens", "layers_of_scratch"), [(16, 0), (1024, 1)])
@torch.no_grad()
def test_scratch_is_at_most_one_layer(tokens, layers_of_scratch, gpu):
    layer = half_case(2048, 1024, gpu).layer
    x = torch.randn(tokens, 1024, dtype=torch.float16, device=gpu)
    layer(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = layer(x)
    scratch = torch.cuda.max_memory_allocated() - before - out.nbytes
    assert scratch <= layers_of_scratch * 2048 * 1024 * 2


@torch.no_grad()
def test_an_output_past_two_to_the_31(gpu):
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB of GPU memory")
    case = half_case(4104, 64, gpu)
    x = torch.randn(2**19 + 5, 64, dtype=torch.float16, device=gpu)
    out = case.layer(x)
    assert out.numel() > 2**31
    assert not out.amax().isnan()
    for first in range(0, len(x) - 2**11, 2**15 - 1):
        case.check(x[first : first + 2**11], out[first : first + 2**11])
    case.check(x[-(2**11) :], out[-(2**11) :])


def test_tokens_too_far_apart_for_32_bit_offsets(gpu):
    case = half_case(24, 64, gpu)
    x = torch.empty(2**31 + 64, dtype=torch.float16, device=gpu).as_strided((3, 64), (2**30, 1))
    case.check(x.normal_())
