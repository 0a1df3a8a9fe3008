"""The op that the fusion passes emit."""

import pytest
import torch
from gpu.hopper_sums import cutting_errors
from support import low_rank
from support.configs import config_sizes
from support.eight_bits import skip_without_8_bits
from support.input_norms import NORMS, norm_case
from support.linear_case import ACTIVATIONS, LinearCase

from torch_fpx_backend._compile.kernel_choice import fused_problem, gpu_of
from torch_fpx_backend._native import core
from torch_fpx_backend._ops import fused_linear_op


def arguments(case, device, **changes):
    def moved(tensor):
        if tensor is None:
            return None
        strided = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
        return strided.copy_(tensor.detach())

    format, dtype, depth, shapes, epilogue, *_ = case.description
    layers = [segment.layer for segment in case.segments]
    return {
        "x": moved(case.x),
        "codes": [moved(layer.codes) for layer in layers],
        "scales": [moved(layer.scales) for layer in layers],
        "biases": [moved(layer.bias) for layer in layers if layer.bias is not None],
        "bias_mask": sum(has_bias << i for i, (_, has_bias) in enumerate(shapes)),
        "lows": [moved(term[0]) for term in case.terms if term],
        "ups": [moved(term[1]) for term in case.terms if term],
        "low_rank_mask": sum(bool(term) << i for i, term in enumerate(case.terms)),
        "norm": case.norm,
        "epsilon": case.EPSILON,
        "norm_operands": [*map(moved, case.norm_operands)],
        "format": format,
        "in_features": depth,
        "left_margin": case.margins[0],
        "right_margin": case.margins[1],
        "epilogue": epilogue,
        "concatenate": case.concatenates,
        "rounding": case.description[9],
        "gate": moved(case.gate),
        "residual": moved(case.residual),
        "x_scales": moved(case.x_scales),
        "dtype": dtype,
        "autotune": False,
        **changes,
    }


def verify(case, device, **changes):
    """Returns the plan, on a GPU."""
    given = arguments(case, device, **changes)
    outputs = [out.cpu() for out in fused_linear_op(**given)]
    assert [(out.shape, out.dtype) for out in outputs] == [
        (out.shape, out.dtype) for out in case.poisoned_outputs()
    ]
    if device.type == "cpu":
        return case.check(outputs)
    timed = not torch.are_deterministic_algorithms_enabled()
    plan = gpu_of(device).known_plan(
        fused_problem(*given.values()), case.tokens, timed, given["autotune"]
    )
    by_vendor = plan.path == "vendor_gemm"
    assert timed or not plan.reason
    # Other families leave many tokens to the vendor's GEMM, unless a timing says otherwise.
    is_aligned = all(len(segment.weight) % 8 == 0 for segment in case.segments)
    has_warpgroups = gpu_of(device).target.family == "Hopper" and is_aligned
    if not timed and (case.tokens <= 32 or has_warpgroups):
        assert by_vendor == (case.dtype == torch.float32)
    short_sums = case.x.dtype == torch.float8_e4m3fn
    if short_sums and plan.path == "warpgroup" and any(case.terms):
        splits = config_sizes(plan.config).get("split_k", 1)
        case.check(
            outputs, drift=[cutting_errors(case, splits, device, i) for i in range(len(case.terms))]
        )
        return plan
    case.check(outputs, by_vendor, by_vendor, short_sums, rounds_x="widened" in plan.config)
    return plan


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("epilogue", ["identity", *ACTIVATIONS])
@pytest.mark.parametrize(("tokens", "rows"), [(6, 37), (150, 136)])
def test_epilogues(tokens, rows, epilogue, dtype, device):
    rows = [rows] * (2 if "glu" in epilogue else 1)
    verify(
        LinearCase("fp6_e3m2", dtype, tokens, rows, 200, epilogue, gates=3, residual=True), device
    )


@pytest.mark.parametrize("tokens", [1, 154])
def test_the_most_weights(tokens, device):
    rows = [8 + 16 * i for i in range(core.MAX_SEGMENTS)]
    verify(LinearCase("fp6_e3m2", "float16", tokens, rows, 136), device)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("format", "kind"), [("fp6_e3m2", "fp8"), ("int8", "int8")])
def test_8_bit_activations(format, kind, dtype, device):
    skip_without_8_bits(kind, device)
    target = gpu_of(device).target if device.type == "cuda" else None
    input = core.activation_type(kind, target)
    verify(LinearCase(format, dtype, 70, [72, 72], 272, "geglu", input, residual=True), device)


@pytest.mark.parametrize("tokens", [1, 40, 300])
def test_concatenated_products(tokens, device):
    verify(LinearCase("fp6_e3m2", "float16", tokens, [48, 16, 144], 136, concatenates=True), device)


@pytest.mark.parametrize("rounding", ["float8_e4m3fn", "float8_e4m3fnuz", "int8"])
@pytest.mark.parametrize(("tokens", "dtype"), [(3, "float16"), (300, "bfloat16"), (5, "float32")])
def test_a_rounded_activation(tokens, dtype, rounding, device):
    verify(LinearCase("fp6_e3m2", dtype, tokens, [560] * 2, 64, "geglu", rounding=rounding), device)


@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize(("epilogue", "margins"), [("gelu", (24, 0)), ("swiglu", (8, 16))])
def test_an_output_with_margins(epilogue, margins, tokens, device):
    rows = [136] * (2 if "glu" in epilogue else 1)
    verify(LinearCase("fp6_e3m2", "float16", tokens, rows, 136, epilogue, margins=margins), device)


def test_rounding_keeps_zeros_and_nans_to_their_tokens(device):
    case = LinearCase("fp6_e3m2", "float16", 3, [32], 64, "gelu", rounding="float8_e4m3fn")
    case.x[0], case.x[1, 7] = 0, torch.nan
    codes, scales = fused_linear_op(**arguments(case, device, biases=[], bias_mask=0))
    values = codes.float() * scales[:, None]
    assert (values[0] == 0).all()
    assert values.isnan().sum(1).tolist() == [0, 32, 0]


def test_a_residual_with_any_strides(device):
    case = LinearCase("fp6_e3m2", "float16", 70, [24], 64, gates=1, residual=True)
    case.residual = case.residual.T.contiguous().T
    verify(case, device)


@pytest.mark.parametrize("tokens", [4, 300])
def test_tuning_settles_on_a_right_kernel(tokens, gpu):
    torch.use_deterministic_algorithms(False)
    case = LinearCase("fp6_e3m2", "float16", tokens, [512], 1024, "gelu")
    assert verify(case, gpu, autotune=True) is not None


def test_more_tokens_than_one_launch_takes(gpu):
    tokens = 3 * (2**19 + 5)
    verify(LinearCase("fp6_e3m2", "float16", tokens, [8], 8, gates=3, residual=True), gpu)


def test_no_tokens(device):
    case = LinearCase("fp6_e3m2", "float16", 0, [8, 8, 24, 24], 64, "swiglu")
    outputs = fused_linear_op(**arguments(case, device))
    assert [out.shape for out in outputs] == [(0, 8), (0, 24)]


def test_the_traced_shapes_are_the_real_ones():
    case = LinearCase("fp6_e3m2", "bfloat16", 5, [8, 8, 24, 24], 64, "geglu")
    given = (*arguments(case, "cpu").values(),)
    tests = ("test_schema", "test_faketensor")
    assert set(torch.library.opcheck(fused_linear_op, given, test_utils=tests).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"residual": torch.ones(6, 9).half()}, r"residual must have shape \[6, 8\]"),
        ({"residual": torch.ones(6, 8)}, "residual must be float16"),
        ({"gate": torch.ones(4, 8).half()}, "4 rows must divide M=6"),
        ({"gate": torch.ones(8).half()}, "gate must have shape"),
        ({"epilogue": "swiglu"}, "pairs of equal N"),
        ({"concatenate": True}, "16 must divide each N"),
        ({"rounding": "int8"}, "only one activation"),
        ({"left_margin": 8}, "can have margins"),
        ({"epilogue": "gelu", "right_margin": -8}, "can have margins"),
        ({"epilogue": "relu"}, "unknown epilogue"),
        ({"bias_mask": 2}, "do not go together"),
        ({"x": torch.ones(6, 64)}, "input must be float16"),
        (
            {"x": torch.ones(6, 64, dtype=torch.int8), "x_scales": torch.ones(6)},
            "must be requantized to int8",
        ),
        ({"x": torch.ones(6, 64).to(torch.float8_e4m3fn)}, "needs scales"),
        ({"codes": [], "scales": [], "biases": [], "bias_mask": 0}, "no weight"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = arguments(LinearCase("fp6_e3m2", "float16", 6, [8], 64), "cpu", **changes)
    with pytest.raises((ValueError, RuntimeError), match=message):
        fused_linear_op(**given)


@pytest.mark.parametrize(
    ("kind", "target", "answer"),
    [
        ("fp8", "sm_90", "float8_e4m3fn"),
        ("fp8", "gfx942", "float8_e4m3fnuz"),
        ("int8", "gfx1030", "int8"),
    ],
)
def test_the_type_of_8_bit_activations(kind, target, answer):
    assert core.activation_type(kind, core.Target(target)) == answer


@pytest.mark.parametrize(
    ("kind", "target", "reason"),
    [
        ("fp8", "gfx1100", "RDNA3 has no kernel"),
        ("int8", "gfx906", "other wave64 has no kernel"),
        ("fp8", "gfx90a", "CDNA2 has no kernel"),
        ("int4", "sm_90", '"fp8" or "int8"'),
    ],
)
def test_other_combinations_say_why(kind, target, reason):
    with pytest.raises(ValueError, match=reason):
        core.activation_type(kind, core.Target(target))


@pytest.mark.parametrize(
    ("format", "input"),
    [
        ("fp8_e4m3fnuz", "float8_e4m3fn"),
        ("fp7_e2m4", "float8_e4m3fn"),
        ("fp8_e5m2", "float8_e4m3fnuz"),
        ("int8", "float8_e4m3fn"),
        ("nvfp4", "float8_e4m3fn"),
        ("fp6_e2m3", "int8"),
        ("int8_g128", "int8"),
    ],
)
def test_a_weight_that_the_input_type_cannot_hold_is_refused(format, input):
    with pytest.raises(ValueError, match=f"{format} must be requantized"):
        core.Problem(format, "float16", 128, [(16, False)], input=input)


@pytest.mark.parametrize("feature", low_rank.FEATURES)
@pytest.mark.parametrize(("tokens", "seed"), [(1, 0), (19, 1), (150, 2), (700, 4), (700, 5)])
def test_low_rank_terms(tokens, seed, feature, device):
    verify(low_rank.low_rank_case(feature, tokens, seed), device)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("feature", ["segments", "gated"])
def test_low_rank_terms_beside_8_bit_activations(feature, kind, device):
    skip_without_8_bits(kind, device)
    target = gpu_of(device).target if device.type == "cuda" else None
    verify(low_rank.low_rank_case(feature, 300, 0, target, kind), device)


def test_low_rank_terms_of_concatenated_products(device):
    options = {"concatenates": True, "ranks": [0, 32, 16]}
    verify(LinearCase("fp6_e2m3", "float16", 300, [32, 48, 16], 128, **options), device)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"low_rank_mask": 2}, "do not go together"),
        ({"ups": []}, "do not go together"),
        ({"ups": [torch.ones(8, 12)]}, "multiple of 16"),
        ({"ups": [torch.ones(9, 16)]}, "up must have shape"),
        ({"lows": [torch.ones(4, 16)]}, "low must have shape"),
        ({"lows": [torch.ones(3, 16).half()]}, "low must be float32"),
    ],
)
def test_a_bad_low_rank_term_is_refused(changes, message):
    case = LinearCase("fp6_e2m3", "float32", 3, [8], 16, ranks=[16])
    with pytest.raises((RuntimeError, ValueError), match=message):
        fused_linear_op(**arguments(case, "cpu", **changes))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("tokens", [1, 2, 37])
def test_a_norm_comes_first(name, tokens, device):
    verify(norm_case(name, tokens), device)


def test_a_norm_runs_apart_where_there_is_no_fused_kernel(gpu):
    case = LinearCase("fp6_e2m3", "float32", 2, [40], 208, norm="rms multiply")
    outputs = [out.cpu() for out in fused_linear_op(**arguments(case, gpu))]
    case.check(outputs, rounds_weights=True, rounds_sums=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": "rms"}, "each step of the norm needs one operand"),
        ({"norm": ""}, "each step of the norm needs one operand"),
        ({"norm": "rms add add add"}, "up to 2 steps"),
        ({"norm_operands": [torch.ones(2, 208).half()]}, "rows that divide M"),
        ({"norm_operands": [torch.ones(1, 200).half()]}, "dtype and width"),
    ],
)
def test_a_bad_norm_is_refused(changes, message):
    case = LinearCase("fp6_e2m3", "float16", 2, [40], 208, norm="rms multiply")
    with pytest.raises((RuntimeError, ValueError), match=message):
        fused_linear_op(**arguments(case, "cpu", **changes))
