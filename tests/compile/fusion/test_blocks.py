"""The fusions in the real blocks of SDXL, Flux and Llama."""

from itertools import chain

import diffusers
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from support.aten_graphs import Launch, fused_nodes, launches
from support.hub_models import llama
from support.twins import assert_matches_twin, compiled

import torch_fpx_backend as fpx
from torch_fpx_backend._compile.kernel_choice import fused_problem
from torch_fpx_backend._compile.likely_kernels import layouts_of, likely_kernels
from torch_fpx_backend._native import core

PLAIN, RESIDUAL, GATED = Launch(), Launch(residual=True), Launch(gate=True, residual=True)
SDXL_BLOCK = [Launch(3), RESIDUAL, PLAIN, Launch(2), RESIDUAL, Launch(2, "geglu"), RESIDUAL]
# Each lacks its modulation. A double block has a stream of image tokens and one of text.
FLUX_DOUBLE = [Launch(3), GATED, Launch(1, "gelu_tanh"), GATED] * 2
FLUX_SINGLE = [Launch(3), Launch(1, "gelu_tanh", margins=(32, 0)), GATED]


def quantized(model, device, dtype):
    torch.nn.Module.to(model, device, dtype).eval()
    fpx.quantize_(model)
    return model


def test_sdxl(device, dtype, graphs):
    block = quantized(BasicTransformerBlock(32, 2, 16, cross_attention_dim=48), device, dtype)
    x, text = (torch.randn(2, *size, device=device, dtype=dtype) for size in ((9, 32), (7, 48)))
    out = compiled(block)(x, encoder_hidden_states=text)
    assert_matches_twin(out, block, x, encoder_hidden_states=text)
    assert sorted(launches(graphs[0])) == sorted(SDXL_BLOCK)


def test_a_dynamic_block_has_a_bounded_number_of_kernels(graphs):
    block = BasicTransformerBlock(640, 10, 64, cross_attention_dim=2048).half()
    fpx.quantize_(block, "fp4")
    x, text = torch.ones(2, 9, 640).half(), torch.ones(2, 7, 2048).half()
    compiled(block, dynamic=True)(x, encoder_hidden_states=text)
    (graph,) = graphs
    assert sorted(launches(graph)) == sorted(SDXL_BLOCK)
    problems = [fused_problem(*layouts_of(node)) for node in fused_nodes(graph)]
    for target in map(core.Target, ("gfx942", "gfx1100", "sm_90")):
        ahead = {source.text for source in chain(*likely_kernels(graph, lambda _, it=target: it))}
        sizes = (1, 2 * 77, 2 * 154, 2 * 231, *range(500, 40000, 1700))
        used = (core.emit_likely(each, target, tokens) for each in problems for tokens in sizes)
        assert {source.text for sources in used for source in sources} <= ahead
        # Hopper also fits its tiles to each 256 tokens of a large M.
        assert len(ahead) <= (15 if target.family == "Hopper" else 12) * len(SDXL_BLOCK)


def test_only_a_gpu_that_is_timed_has_candidates_compiled_ahead(graphs, monkeypatch):
    model = quantized(torch.nn.Sequential(torch.nn.Linear(640, 640)), "cpu", torch.float16)
    compiled(model)(torch.ones(40, 640).half())

    def kinds(target):
        lists = likely_kernels(graphs[0], lambda _: core.Target(target))
        return [{dict(source.properties)["kernel"] for source in each} for each in lists]

    assert kinds("gfx1100") == [{"tiled"}, {"small_m", "tiled", "dequantize"}]
    assert kinds("sm_90") == [{"warpgroup"}, set()]
    torch.use_deterministic_algorithms(True)
    assert kinds("gfx1100") == [{"tiled"}, set()]
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("FPX_TIMING", "0")
    assert kinds("gfx1100") == [{"tiled"}, set()]


def test_llama(device, dtype, graphs):
    model = quantized(llama(num_hidden_layers=1).model, device, dtype)
    tokens = torch.randint(64, (3, 5), device=device)
    out = compiled(model)(tokens, use_cache=False)
    assert_matches_twin(out, model, tokens, use_cache=False)
    assert launches(graphs[0]) == [Launch(3), RESIDUAL, Launch(2, "swiglu"), RESIDUAL]


def small_flux(device, dtype, layers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=layers,
        num_single_layers=layers,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=48,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    shapes = {
        "hidden_states": (2, 12, 16),
        "encoder_hidden_states": (2, 7, 48),
        "pooled_projections": (2, 32),
    }
    inputs = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    places = {"img_ids": torch.randint(8, (12, 3)), "txt_ids": torch.zeros(7, 3)}
    inputs |= {name: ids.to(device, dtype) for name, ids in places.items()}
    inputs["timestep"] = torch.tensor([0.25, 0.5]).to(device, dtype)
    return quantized(model, device, dtype), inputs


def test_flux(device, dtype, graphs):
    model, inputs = small_flux(device, dtype, layers=1)
    assert_matches_twin(compiled(model)(**inputs), model, **inputs)
    embeddings = [Launch(1, "silu")] * 2 + [PLAIN, RESIDUAL] + [PLAIN] * 2
    # One launch has the modulations of both blocks and of the last norm.
    expected = [*embeddings, Launch(4), *FLUX_DOUBLE, *FLUX_SINGLE, PLAIN]
    assert sorted(launches(graphs[0])) == sorted(expected)


def test_flux_by_repeated_blocks(device, dtype, graphs):
    model, inputs = small_flux(device, dtype, layers=2)
    twin_source, _ = small_flux(device, dtype, layers=2)
    twin_source.load_state_dict(model.state_dict())
    model.compile_repeated_blocks(backend="fpx", fullgraph=True, options={"strict": True})
    assert_matches_twin(model(**inputs), twin_source, **inputs)
    expected = [[Launch(2), *FLUX_DOUBLE], [PLAIN, *FLUX_SINGLE]]
    # The second single block has a graph of its own, because its inputs have other strides.
    assert [sorted(launches(graph)) for graph in graphs[:2]] == [*map(sorted, expected)]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_flux_in_generated_code(dynamic, device):
    model, inputs = small_flux(device, torch.bfloat16, layers=1)
    assert_matches_twin(compiled(model, dynamic)(**inputs), model, **inputs)
