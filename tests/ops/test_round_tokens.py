"""Rounding tokens to 8-bit activations."""

import pytest
import torch
from support.rounded_tokens import DTYPES, NormCase, check_rounded, random_parts

from torch_fpx_backend._native import core
from torch_fpx_backend._ops import round_tokens_op


def round_tokens(parts, rounded, norm="", epsilon=0.0, operands=(), keeps=False):
    return round_tokens_op(parts, rounded, norm, epsilon, operands, keeps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rounded", DTYPES)
@pytest.mark.parametrize("widths", [[16], [1296], [3072, 12288], [16, 48, 32, 32672]], ids=str)
def test_parts_are_joined_and_rounded(widths, rounded, dtype, device):
    parts = random_parts(7, widths, dtype, device)
    check_rounded(parts, *round_tokens(parts, rounded))


@pytest.mark.parametrize("rounded", DTYPES)
@pytest.mark.parametrize(
    ("words", "width", "dtype", "keeps"),
    [
        ("layer", 16, torch.float32, False),
        ("layer multiply add modulate add", 1296, torch.float16, True),
        ("rms modulate", 8208, torch.bfloat16, True),
    ],
)
def test_a_norm_comes_first(words, width, dtype, keeps, rounded, device):
    case = NormCase(words, width, dtype, device)
    outputs = round_tokens([case.x], rounded, words, case.EPSILON, case.operands, keeps)
    assert len(outputs) == 2 + keeps
    case.check(*outputs)


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        (("group", 0.1, []), "layer or rms"),
        (("rms" + " add" * 5, 0.1, []), "up to 4"),
        (("", 0.1, [], True), "layer or rms"),
        (("rms add", 0.1, []), "one operand"),
        (("rms add", 0.1, [torch.ones(3, 16)]), "rows that divide M"),
        (("rms add", 0.1, [torch.ones(1, 32)]), "dtype and width"),
    ],
)
def test_a_bad_norm_is_named(norm, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        round_tokens([torch.ones(2, 16)], "int8", *norm)


def test_any_strides_and_batches(device):
    parts = [
        torch.randn(2, 32, 5, device=device).mT,
        torch.randn(2, 9, 17, device=device)[:, 4:, 1:],
    ]
    codes, scales = round_tokens(parts, DTYPES[0])
    assert (codes.shape, scales.shape) == ((2, 5, 48), (2, 5))
    check_rounded([part.flatten(0, 1) for part in parts], codes.flatten(0, 1), scales.flatten())


@pytest.mark.parametrize("rounded", DTYPES)
def test_zeros_and_non_finite_values_keep_to_their_tokens(rounded, device):
    x = torch.randn(4, 64, device=device)
    x[0], x[1, 7], x[2, 63] = 0, torch.nan, torch.inf
    codes, scales = round_tokens([x], rounded)
    values = codes.float() * scales[:, None]
    assert (values[0] == 0).all()
    assert values.isfinite().sum(1).tolist() == [64, 0, 0, 64]


def test_no_tokens(device):
    codes, scales = round_tokens([torch.ones(0, 32, device=device)], "int8")
    assert (codes.shape, scales.shape) == ((0, 32), (0,))


def test_the_traced_shapes_are_the_real_ones():
    given = (random_parts(3, [16, 32], torch.float16), "int8", "rms", 0.1, [], True)
    results = torch.library.opcheck(round_tokens_op, given, test_utils="test_faketensor")
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("parts", "rounded", "message"),
    [
        ([torch.ones(2, 24)], "int8", "multiples of 16"),
        ([torch.ones(1, core.MAX_ROUNDED_N + 16)], "int8", "at most"),
        ([torch.ones(2, 16)] * 5, "int8", "1 to 4 parts"),
        ([torch.ones(2, 16), torch.ones(3, 16)], "int8", "only in their last dimension"),
        ([torch.ones(2, 16), torch.ones(2, 16).half()], "int8", "only in their last dimension"),
        ([torch.ones(2, 16).double()], "int8", "must be float16"),
        ([torch.ones(2, 16)], "", "8-bit dtype"),
    ],
)
def test_bad_arguments_are_named(parts, rounded, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        round_tokens(parts, rounded)
