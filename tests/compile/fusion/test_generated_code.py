"""What Inductor makes of the rewritten graph, and how it caches that."""

import re

import pytest
import torch
from compile.fusion.layers import Layers, random_inputs
from support.aten_graphs import ops
from support.twins import assert_matches_twin, compiled
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import gelu

import torch_fpx_backend as fpx


def feed_forward(m, x, y, modulation):
    first, second = m.wide(x).chunk(2, -1)
    return y[:, 1:] + modulation.chunk(2, -1)[1] * m.b(first * gelu(second))


def test_no_weight_or_operand_is_copied(device, dtype):
    model = Layers(feed_forward, device, dtype)
    shapes = ((1, 5, 32), (1, 6, 32), (1, 1, 64))
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    out, (code,) = run_and_get_code(compiled(model), *inputs)
    assert_matches_twin(out, model, *inputs)
    assert code.count("= torch.ops.fpx.fused_linear.default(") == 2
    assert not re.findall(r"= empty_strided_\w+\(", code)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norm_reads_its_row_once(dynamic, monkeypatch):
    """Triton's code is generated for CPU tensors, as it is for a GPU's, and is not compiled."""
    pytest.importorskip("triton")

    class Generated(BaseException):
        pass

    def generate(lowering):
        raise Generated(lowering.codegen()[0].value)

    monkeypatch.setattr(GraphLowering, "compile_to_module", generate)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "")
    model = torch.nn.Sequential(torch.nn.LayerNorm(1280), torch.nn.Linear(1280, 16)).half()
    fpx.quantize_(model, "fp6")
    function = compiled(model, dynamic, cpu_backend="triton")
    with pytest.raises(Generated) as generated:
        function(torch.randn(2, 512, 1280, dtype=torch.float16))
    (kernel,) = str(generated.value).split("@triton.jit")[1:]
    assert "rsqrt" in kernel
    assert "for r0_offset in" not in kernel


def test_the_cache_tells_options_apart(device, dtype):
    model = Layers(lambda m, x, y, g: (m.a(x), m.b(x)), device, dtype)
    inputs = random_inputs(device, dtype, 2, 5)
    for fuse in (True, False, True):
        torch.compiler.reset()
        counters.clear()
        _, (code,) = run_and_get_code(compiled(model, fuse=fuse), *inputs)
        assert ("fpx.fused_linear" in code) == fuse
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


@pytest.mark.parametrize("is_global", [False, True])
def test_a_users_own_pass_runs_first(is_global):
    seen = []

    class Own(CustomGraphPass):
        def __call__(self, graph):
            seen.append(ops(graph))

        def uuid(self):
            return None

    model = Layers(lambda m, x, y, g: (m.a(x), m.b(x)), "cpu", torch.float32)
    option = {"post_grad_custom_pre_pass": Own()}
    with inductor_config.patch(option if is_global else {}):
        function = compiled(model, **({} if is_global else option))
        _, (code,) = run_and_get_code(function, *random_inputs("cpu", torch.float32, 2, 5))
    assert seen == [["fpx.linear_no_grad"] * 2]
    assert "fpx.fused_linear" in code
