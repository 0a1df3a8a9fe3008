"""Each plan that dequantizes for the vendor's GEMM, whether or not it is the fastest here."""

import pytest
import torch
from ops.test_fused_linear import arguments
from support.eight_bits import skip_without_8_bits
from support.linear_case import LinearCase, format_for
from support.mutation import DOUBLED_WEIGHTS, mutate

from torch_fpx_backend._compile.kernel_choice import gpu_of
from torch_fpx_backend._native import core
from torch_fpx_backend._ops import fused_linear_op

SHAPES = {
    "shared": {"rows": [48, 16, 32]},
    "concatenated": {"rows": [48, 16, 32], "concatenates": True},
    "glu": {"rows": [48, 48], "epilogue": "swiglu", "gates": 3, "residual": True},
    "rounded": {"rows": [core.MAX_ROUNDED_N] * 2, "epilogue": "geglu", "rounding": "int8"},
    "residual": {"rows": [48], "residual": True},
    "split": {"rows": [core.MAX_DENSE_ROWS + 48], "epilogue": "gelu", "gates": 3, "residual": True},
    "split glu": {"rows": [core.MAX_DENSE_ROWS // 2 + 48] * 2, "epilogue": "geglu", "gates": 1},
    "split concatenated": {"rows": [16, core.MAX_DENSE_ROWS + 48, 32], "concatenates": True},
}
WIDE = 160  # more than K, so that terms are written before the product
TERMS = {
    "narrow": {"rows": [48], "ranks": [32]},
    "shared": {"rows": [WIDE, WIDE, WIDE], "ranks": [16, 32, 0]},
    "concatenated": {"rows": [WIDE, 16, 32], "ranks": [16, 32, 48], "concatenates": True},
    "some concatenated": {"rows": [WIDE, 16], "ranks": [16, 0], "concatenates": True},
    "glu": {"rows": [WIDE] * 2, "ranks": [32, 16], "epilogue": "geglu", "residual": True},
    "split": {"rows": [core.MAX_DENSE_ROWS + 48], "ranks": [32]},
}
# Each has an M from a bucket of its own, as a plan is settled once for each.
TOKENS = {"": 75, "fp8": 75, "fp8 scaled afterwards": 105, "int8": 75, "activations widened": 135}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("config", TOKENS)
def test_a_plan_gives_the_right_outputs(config, shape, gpu):
    verify(config, SHAPES[shape], gpu)


@pytest.mark.parametrize("shape", TERMS)
@pytest.mark.parametrize("config", ["", "fp8", "activations widened"])
def test_a_plan_adds_low_rank_terms(config, shape, gpu):
    verify(config, TERMS[shape], gpu)


def verify(config, shape, gpu):
    device, format, input = gpu_of(gpu), "fp6_e2m3", ""
    if config:
        kind = "fp8" if "fp8" in config else "int8"
        skip_without_8_bits(kind, gpu)
        format, input = format_for(kind, format), core.activation_type(kind, device.target)
    dtype = "bfloat16" if config == "fp8" and "glu" in shape.get("epilogue", "") else "float16"
    case = LinearCase(format, dtype, TOKENS[config], depth=144, input=input, **shape)
    plans = core.emit_plans(case.problem, device.target, case.tokens)
    if f"vendor_gemm {config}".strip() not in (plan.label for plan in plans):
        pytest.skip("torch has no such GEMM here")

    torch.use_deterministic_algorithms(False)
    tunes = device.target.family == "Hopper"  # where nothing else is timed
    wanted = ("vendor_gemm", config)
    plan = device.plan_timed(case.problem, case.tokens, lambda *plan: plan == wanted, tunes)
    assert (plan.path, plan.config) == wanted
    outputs = [out.cpu() for out in fused_linear_op(**arguments(case, gpu, autotune=tunes))]
    is_widened = config == "activations widened"
    case.check(
        outputs,
        rounds_weights=is_widened or not config,
        rounds_sums=config != "int8",
        rounds_x=is_widened,
        short_sums="fp8" in config and input == "float8_e4m3fn",
    )


@pytest.mark.parametrize("shape", ["rounded", "split", "split concatenated", "glu"])
def test_wrong_kernels_give_way_to_slower_ops(shape, gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FPX_CACHE_DIR", str(tmp_path))
    # No other test has this format and dtype, since a process remembers a wrong kernel.
    case = LinearCase("fp5_e1m3", "float32", 6, depth=24 + len(shape), **SHAPES[shape])
    (plan,) = core.emit_plans(case.problem, gpu_of(gpu).target, case.tokens)
    for source in plan.kernels:
        bug = (
            DOUBLED_WEIGHTS
            if "dequantize" in source.name
            else ("(products.of[j])", "(-products.of[j])")
        )
        right = core.build(source)
        source.text = mutate(source.text, *bug)
        right.entry.binary = core.build(source).entry.binary
        core.write_entry(right.key, right.entry)
    case.check([out.cpu() for out in fused_linear_op(**arguments(case, gpu))], True, True)
    assert caplog.text.count("gives wrong results") == len(plan.kernels)
