"""`fpx compile --model` and `--script` build what a compiled model then asks for.

The expected kernels come from a real run on the CPU: each op's call is noted as it is made.
"""

import math
import textwrap

import diffusers
import pytest
import torch
import transformers
from support import hub_models
from support.aten_graphs import skip_codegen
from support.cache_entries import store
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fpx_backend
from torch_fpx_backend import _torch_private
from torch_fpx_backend._cli import compile as command
from torch_fpx_backend._compile import backend
from torch_fpx_backend._compile.fusion import eight_bits
from torch_fpx_backend._compile.kernel_choice import LinearCall, assuming, experts_m, linear_problem
from torch_fpx_backend._native import core
from torch_fpx_backend._ops import dtype_name

ARCH = "gfx942:sramecc+:xnack-"
TARGET = core.Target(ARCH)
COMPILE = ("compile", "--arch", ARCH)


class Requests(TorchDispatchMode):
    """The kernels that the first use of each call would load on the target."""

    def __init__(self):
        super().__init__()
        self.sources = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name()
        if name.startswith(("fpx::linear", "fpx::fused_linear")):
            x, is_fused = args[0], "fused" in name
            call = LinearCall.fused(args, x.device) if is_fused else LinearCall.plain(*args)
            size_m = math.prod(x.shape[:-1])
            self.add(core.emit_likely(call.problem, TARGET, size_m, call.autotune))
        elif name == "fpx::experts_linear":
            problem = LinearCall.experts(args, args[0].device).problem
            self.add(core.emit_defaults(problem, TARGET, experts_m(*args)))
        elif name in ("fpx::embedding", "fpx::dequantize_for"):
            emit = core.emit_gather if name == "fpx::embedding" else core.emit_dequantize
            self.add([emit(linear_problem(getattr(torch, args[5]), *args[1:5], None), TARGET)])
        elif name == "fpx::requantize":
            self.add([core.emit_requantize(*args[2:], TARGET)])
        elif name == "fpx::round_tokens":
            parts, rounded, norm, _, _, keeps_values = args
            problem = (dtype_name(parts[0].dtype), [part.shape[-1] for part in parts], rounded)
            self.add([core.emit_round_tokens(*problem, TARGET, norm, keeps_values)])
        return op(*args, **(kwargs or {}))

    def add(self, sources):
        self.sources.update({source.text: source for source in sources})

    def values(self, name):
        return {dict(source.properties).get(name) for source in self.sources.values()}

    def missing(self):
        return [str(source) for source in self.sources.values() if not core.is_cached(source)]


@pytest.fixture
def requests(monkeypatch, fresh_dynamo):
    """Returns a function that runs compiled code, after the command, and notes its requests."""
    monkeypatch.setattr(eight_bits, "FEWEST_OUTPUTS", 0)

    def run(function):
        found = Requests()
        skip_codegen(monkeypatch)
        trace = _torch_private.compile_with_inductor

        def trace_and_listen(*arguments):
            traced = trace(*arguments)

            def call(*inputs):
                with found:
                    return traced(*inputs)

            return call

        monkeypatch.setattr(_torch_private, "compile_with_inductor", trace_and_listen)
        monkeypatch.setattr(backend, "compile_likely_kernels", lambda graph: None)
        with torch.no_grad(), assuming(TARGET):
            function()
        return found

    return run


@pytest.fixture
def built(monkeypatch):
    """hipRTC takes a second a kernel, so each gets a made-up binary. Returns their properties."""
    properties, build = [], command._build

    def store_and_build(sources):
        for source in sources:
            store(source)
            properties.append(dict(source.properties))
        build(sources)

    monkeypatch.setattr(command, "_build", store_and_build)
    return properties


def flags(activations):
    return ("--activations", activations) if activations else ()


def pipeline():
    words = hub_models.tokenizer()
    words.pad_token, words.model_max_length = "0", 40
    unet = diffusers.UNet2DConditionModel.from_config(
        hub_models.unet().config, cross_attention_dim=16, sample_size=8
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1)
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    parts = (vae, hub_models.clip(), words, unet, scheduler, None, None)
    return diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_language_model(fpx, built, requests, tmp_path, activations):
    """The command gets the quantized folder in one case, and the dense one in the other."""
    model = hub_models.llama(num_hidden_layers=1).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "dense")
    torch_fpx_backend.quantize_(model)
    model.save_pretrained(tmp_path / "fp6")
    source = (tmp_path / "dense", "--format", "fp6_e2m3") if activations else (tmp_path / "fp6",)
    status, _, errors = fpx(*COMPILE, "--model", *source, *flags(activations))
    assert status == 0, errors

    model.compile(backend="fpx", options={"activations": activations})
    prompt = torch.randint(3, 72, (1, 512 if activations else 70))
    asked = requests(lambda: model.generate(prompt, max_new_tokens=2, min_new_tokens=2))
    assert asked.missing() == []
    assert "32,16,16" in asked.values("n")
    assert any("swiglu" in str(each) for each in asked.values("epilogue"))
    assert ("int8" in asked.values("activations")) == bool(activations)
    kinds = {each["kernel"] for each in built}
    assert ({"requantize", "round_tokens"} <= asked.values("kernel")) == bool(activations)
    assert ({"encode", "pack"} <= kinds) == bool(activations)


@pytest.mark.slow
def test_a_model_with_experts_and_an_embedding(fpx, built, requests, tmp_path):
    model = hub_models.mixtral().to(torch.bfloat16)
    torch_fpx_backend.quantize_(model, include=["linear", "experts", "embedding"])
    model.save_pretrained(tmp_path / "fp6")
    status, _, errors = fpx(*COMPILE, "--model", tmp_path / "fp6")
    assert (status, "no traced call" in errors) == (0, False), errors

    model.compile(backend="fpx")
    prompt = torch.randint(3, 72, (1, 70))
    asked = requests(lambda: model.generate(prompt, max_new_tokens=2, min_new_tokens=2))
    assert asked.missing() == []
    assert {"gather", "sort_pairs", "sum_slots"} <= asked.values("kernel")


@pytest.mark.slow
@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_pipeline(fpx, built, requests, tmp_path, activations):
    pipe = pipeline().to(dtype=torch.bfloat16)
    torch_fpx_backend.quantize_(pipe.unet)
    pipe.save_pretrained(tmp_path / "pipeline")
    status, _, errors = fpx(*COMPILE, "--model", tmp_path / "pipeline", *flags(activations))
    assert status == 0, errors

    pipe.unet.compile(backend="fpx", options={"activations": activations})
    size = {"height": 64, "width": 32}
    asked = requests(lambda: pipe("5 6", num_inference_steps=1, output_type="latent", **size))
    assert asked.missing() == []
    assert any("geglu" in str(each) for each in asked.values("epilogue"))
    assert ("int8" in asked.values("activations")) == bool(activations)


def test_a_diffusion_model_with_given_inputs(fpx, built, requests, tmp_path):
    model = hub_models.flux(num_layers=0).to(torch.bfloat16)
    torch_fpx_backend.quantize_(model)
    model.save_pretrained(tmp_path / "flux")
    arguments = (*COMPILE, "--model", tmp_path / "flux", "--activations", "int8")
    status, _, errors = fpx(*arguments)
    assert (status, "--input" in errors, "pooled_projections" in errors) == (2, True, True)

    shapes = {
        "hidden_states": (1, 64, 4),
        "encoder_hidden_states": (1, 5, 32),
        "pooled_projections": (1, 16),
        "timestep": (1,),
        "img_ids": (64, 3),
        "txt_ids": (5, 3),
    }
    inputs = [f"--input={name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
    status, _, errors = fpx(*arguments, *inputs)
    assert status == 0, errors

    # With a symbolic batch, the modulations take 8 bits too, which they did not in the trace.
    model.compile(backend="fpx", options={"activations": "int8"})
    tensors = {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    for name in ("hidden_states", "encoder_hidden_states", "pooled_projections", "timestep"):
        tensors[name] = torch.cat([tensors[name]] * 3)
        torch._dynamo.maybe_mark_dynamic(tensors[name], 0)
    asked = requests(lambda: model(**tensors))
    assert asked.missing() == []
    assert any("gate" in str(each) for each in asked.values("epilogue"))
    assert "int8" in asked.values("activations")


def script(tmp_path, body, options=None):
    start = f"""
        import torch, torch_fpx_backend
        layers = torch.nn.ModuleList(torch.nn.Linear(32, n) for n in (16, 48, 64)).half()
        torch_fpx_backend.quantize_(layers)
        a, b, c = layers
        x = torch.randn(64, 32).half()
        compile = torch.compile(backend="fpx", options={options})
        torch.set_grad_enabled(False)
    """
    (path := tmp_path / "program.py").write_text(textwrap.dedent(start) + textwrap.dedent(body))
    return path


@pytest.fixture
def grad_mode():
    with torch.enable_grad():
        yield


def test_a_script_with_a_graph_break_a_condition_and_tuning(
    fpx, built, requests, tmp_path, grad_mode
):
    body = """
        @compile
        def f(x, mask):
            total = a(x).sum() + b(x).sum()
            if mask.sum() == 3:
                return total, torch.cond(total > 0, lambda x: c(x).relu(), lambda x: c(x) * 2, (x,))
        f(x, torch.ones(3))
    """
    path = script(tmp_path, body, {"max_autotune": True})
    status, _, errors = fpx(*COMPILE, "--script", path)
    assert status == 0, errors
    # A dispatch mode cannot listen inside a condition.
    program = path.read_text().replace("torch.cond(total > 0,", "(lambda body, *_: body(x))(")
    asked = requests(lambda: exec(program, {}))
    assert asked.missing() == []
    assert {"48,16", "64"} <= asked.values("n")


def test_the_order_of_shared_linears_asks_for_no_other_kernel(fpx, built, tmp_path, grad_mode):
    body = """
        compile(lambda x: (a(x), c(x), b(x)))(x)
        compile(lambda x: (b(x), a(x), c(x)))(x)
    """
    assert fpx(*COMPILE, "--script", script(tmp_path, body))[0] == 0
    assert {each["n"] for each in built if each["kernel"] == "tiled"} == {"64,48,16"}


def test_the_passes_decide_for_the_target(fpx, built, tmp_path, grad_mode):
    path = script(tmp_path, "compile(a)(x)", {"activations": "fp8"})
    assert fpx(*COMPILE, "--script", path)[0] == 0
    inputs = {each.get("activations") for each in built if each["kernel"] == "tiled"}
    assert inputs == {None, "float8_e4m3fnuz"}
    status, _, errors = fpx("compile", "--arch", "gfx1030", "--script", path)
    assert (status, "activations='fp8' is refused" in errors.splitlines()[-1]) == (2, True)


def test_a_weight_that_is_dequantized(fpx, built, tmp_path, grad_mode):
    path = script(tmp_path, "compile(lambda x: x @ a.weight.T.abs())(x)")
    assert fpx(*COMPILE, "--script", path)[0] == 0
    assert [(each["kernel"], each["k"]) for each in built] == [("dequantize", "32")]


def test_an_embedding_and_a_convolution(fpx, built, tmp_path, grad_mode):
    body = """
        model = torch.nn.Sequential(torch.nn.Embedding(9, 40), torch.nn.Conv1d(32, 8, 3)).half()
        torch_fpx_backend.quantize_(model, include=["embedding", "conv"])
        compile(model)(torch.ones(2, 32, dtype=torch.int64))
    """
    assert fpx(*COMPILE, "--script", script(tmp_path, body))[0] == 0
    assert {(each["kernel"], each["k"]) for each in built} == {
        ("gather", "40"),
        ("dequantize", "96"),
    }


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("a(x)", 2, "called no quantized layer"),
        ("{}['key']", 1, "KeyError: 'key'"),
        ("raise SystemExit(3)", 1, "exited with 3"),
    ],
)
def test_a_script_that_fails(fpx, tmp_path, grad_mode, body, status, cause):
    found, output, errors = fpx(*COMPILE, "--script", script(tmp_path, body))
    assert (found, output, cause in errors.splitlines()[-1]) == (status, "", True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ((), 2, "give the --format"),
        (("--format", "fp6", "--shape", "1,2,3"), 2, "omit --shape"),
        (("--format", "fp6"), 2, "pixel_values"),
        (("--format", "fp6", "--input", "pixel_values=0"), 2, "NAME=SIZES"),
        (("--format", "fp6", "--input", "pixel_values=1:real"), 2, "no dtype 'real'"),
        (("--format", "fp6", "--input", "pixel_values=1,2,4,4"), 2, "cannot trace"),
        (("--checkpoint", "file"), 2, "not allowed with"),
    ],
)
def test_a_model_that_is_refused(fpx, tmp_path, arguments, status, cause):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 4, "patch_size": 2}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    transformers.ViTModel(config).half().save_pretrained(tmp_path / "vit")
    found, output, errors = fpx(*COMPILE, "--model", tmp_path / "vit", *arguments)
    assert (found, output, cause in errors) == (status, "", True), errors
