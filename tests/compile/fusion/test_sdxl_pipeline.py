"""A small StableDiffusionXLPipeline with random weights, and the example that runs it."""

import copy
import itertools

import pytest
import sdxl
import torch
from PIL import Image
from random_sdxl import random_pipeline, random_unet
from support.aten_graphs import Launch, launches, skip_codegen
from support.reference import dequantized_twin
from support.twins import assert_as_close, assert_matches_twin, compiled
from torch._dynamo.utils import counters
from torch.testing import assert_close

import torch_fpx_backend as fpx

slow = pytest.mark.slow
# Of latents, and of prompts.
SIZES = [*itertools.product(((12, 20), (16, 16), (28, 10)), (77, 154, 231))]


def draw(pipe, unet):
    pipe.unet = unet
    pipe.to(dtype=unet.dtype)
    latents = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    latents = latents.to(pipe.device, unet.dtype)
    return pipe(sdxl.PROMPT, num_inference_steps=2, latents=latents, output_type="pt").images


@pytest.mark.parametrize(
    ("extent", "generates_code"),
    [("model", False), ("blocks", True), pytest.param("model", True, marks=slow)],
)
def test_from_prompt_to_image(extent, generates_code, device, dtype, monkeypatch):
    graphs = None if generates_code else skip_codegen(monkeypatch)
    pipe = random_pipeline(device, dtype, small=True)
    pipe.set_progress_bar_config(disable=True)
    unet = pipe.unet.to(memory_format=torch.channels_last)
    unquantized = draw(pipe, unet)
    fpx.quantize_(unet, "fp6_e3m2")
    twin, exact_twin = dequantized_twin(unet), dequantized_twin(copy.deepcopy(unet).float())

    counters.clear()
    sdxl.compile_unet(unet, extent, "fpx", strict=True)
    ours = draw(pipe, unet)
    assert ours.shape == (1, 3, 32, 32)
    assert counters["stats"]["unique_graphs"] == 1
    theirs = draw(pipe, twin)
    if dtype == torch.float32:
        assert_close(ours, theirs, rtol=0, atol=1e-4)
        assert (unquantized - theirs).abs().max() > 1e-2  # or the linears would not matter here
    else:
        assert_as_close(ours, theirs, draw(pipe, exact_twin))
    if graphs:
        # The text projections of two blocks, and the time projections of eight resnets.
        assert {Launch(4), Launch(8), Launch(2, "geglu")} <= {*launches(graphs[0])}


def test_one_graph_serves_a_transformer_at_every_size(device, dtype, graphs):
    model = random_unet(small=True).mid_block.attentions[0]
    fpx.quantize_(torch.nn.Module.to(model, device, dtype))
    function = compiled(model, dynamic=True)
    for size, tokens in SIZES:
        x, text = (torch.randn(2, *rest).to(device, dtype) for rest in ((32, *size), (tokens, 48)))
        out = function(x, text, return_dict=False)
        assert_matches_twin(out, model, x, text, return_dict=False)
    (graph,) = graphs
    assert launches(graph).count(Launch(residual=True)) == 3


@slow
def test_one_graph_serves_the_unet_at_every_size(device, dtype):
    unet = torch.nn.Module.to(random_unet(small=True), device, dtype)
    fpx.quantize_(unet)
    function = compiled(unet, dynamic=True)
    counters.clear()
    for size, tokens in SIZES:
        shapes = ((2, 4, *size), (2, tokens, 48), (2, 32), (2, 6))
        latents, text, pooled, ids = (torch.randn(shape).to(device, dtype) for shape in shapes)
        arguments = (latents, torch.tensor(500, device=device), text)
        added = {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": ids}}
        assert_matches_twin(function(*arguments, **added), unet, *arguments, **added)
    assert counters["stats"]["unique_graphs"] == 1


def megabytes(model):
    return f"{sum(parameter.nbytes for parameter in model.parameters()) / 1e6:.1f}"


@pytest.mark.parametrize("extent", ["off", pytest.param("blocks", marks=slow)])
def test_the_example_draws_the_same_from_random_weights_and_a_folder(extent, tmp_path, capsys):
    torch.manual_seed(0)
    place = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = random_pipeline(*place, small=True)
    pipe.save_pretrained(tmp_path / "model")
    pictures = []
    for source in ("--random-weights=small", str(tmp_path / "model")):
        output = tmp_path / "out.png"
        sdxl.main([source, "--steps=2", f"--compile={extent}", f"--output={output}"])
        with Image.open(output) as ours, Image.open(tmp_path / "out_original.png") as original:
            assert ours.size == (32, 32)
            assert ours.tobytes() != original.tobytes()
            pictures.append(ours.tobytes())
    assert pictures[0] == pictures[1]
    *_, original, quantized = (
        line.split() for line in capsys.readouterr().out.splitlines() if " s " in line
    )
    assert (original[0][:5], quantized[0]) == ("float", "fp6_e2m3")
    assert original[3] == megabytes(pipe.unet)
    fpx.quantize_(pipe.unet, "fp6_e2m3")
    assert quantized[3] == megabytes(pipe.unet) != original[3]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["./missing"], "there is no such folder"),
        (["--format=fp9"], "fp9"),
        (["--output=missing/out.png"], "there is no folder missing"),
        (["--activations=fp8", "--compile=off"], "needs a compiled model"),
    ],
)
def test_the_example_names_a_bad_argument(words, cause, capsys):
    with pytest.raises(SystemExit) as exit:
        sdxl.main(words)
    assert cause in f"{exit.value} {capsys.readouterr().err}"
