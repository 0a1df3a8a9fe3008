"""Which launches dequantizing for the vendor's GEMM takes, and which 8-bit GEMMs it tries."""

import random
from collections import Counter

import pytest
from support.linear_case import format_for

from torch_fpx_backend._native import core

FP8, UNSCALED, INT8, WIDE = "fp8", "fp8 scaled afterwards", "int8", "activations widened"


def problem(rows, format="fp6_e2m3", dtype="float16", **others):
    return core.Problem(format, dtype, 1280, [(n, True) for n in rows], **others)


def vendor_plan(problem):
    return core.emit_plans(problem, core.Target("gfx1100"), 4096)[0]


@pytest.mark.parametrize(
    ("rows", "options", "launches"),
    [
        ([1280] * 3, {"concatenates": True}, "dequantize vendor_gemm"),
        ([1280, 640], {}, "dequantize vendor_gemm vendor_gemm"),
        (
            [5120] * 2,
            {"epilogue": "geglu", "has_residual": True},
            "dequantize vendor_gemm epilogue",
        ),
    ],
)
def test_weights_share_their_launches(rows, options, launches):
    plan = vendor_plan(problem(rows, **options))
    assert [each.kind for each in plan.launches] == launches.split()


@pytest.mark.parametrize("seed", range(30))
def test_each_row_is_multiplied_once_in_bounded_memory(seed):
    pick = random.Random(seed)
    options = pick.choice([{}, {"concatenates": True}, {"epilogue": "swiglu"}])
    operands, unit = 2 if "epilogue" in options else 1, 16 if "concatenates" in options else 1
    count = pick.choice([1, 3, core.MAX_SEGMENTS // operands])
    sizes = [
        unit * pick.randint(1, pick.choice([100, 40000, 200000]) // unit) for _ in range(count)
    ]
    sizes = [size for size in sizes for _ in range(operands)]
    plan = vendor_plan(problem(sizes, **options))
    assert plan.dense_rows <= core.MAX_DENSE_ROWS
    done = Counter()
    for launch in plan.launches:
        rows = [(each.segment, each.first_row, each.size_n, each.place) for each in launch.rows]
        ends = [place + size_n for *_, size_n, place in rows]
        gaps = [place - end for (*_, place), end in zip(rows[1:], ends, strict=False)]
        if launch.kind == "dequantize":
            dense = rows
            assert len(rows) <= len(sizes)
            assert min(gaps, default=0) >= 0
            assert ends[-1] <= plan.dense_rows
        elif launch.kind == "vendor_gemm":
            assert {*rows} <= {*dense}
            assert not any(gaps)
            for segment, first_row, size_n, _ in rows:
                assert first_row == done[segment]
                assert first_row % core.TILE_N == 0
                done[segment] += size_n
    assert [done[segment] for segment in range(len(sizes))] == sizes


@pytest.mark.parametrize(
    ("target", "kind", "tokens", "changes", "order"),
    [
        ("gfx942", "fp8", 2048, {"dtype": "bfloat16"}, [FP8, UNSCALED, "tiled", WIDE]),
        ("gfx1201", "fp8", 2048, {}, [UNSCALED, "tiled", WIDE]),
        ("gfx950", "fp8", 128, {}, ["tiled", UNSCALED, WIDE]),
        ("sm_90", "fp8", 2048, {}, ["warpgroup", FP8, UNSCALED, WIDE]),
        ("sm_90", "fp8", 2048, {"rows": [40000]}, ["warpgroup", UNSCALED, WIDE]),
        ("gfx90a", "int8", 2048, {}, ["tiled", INT8, WIDE]),
        ("gfx90a", "int8", 16, {}, ["tiled", WIDE]),
        ("gfx1030", "int8", 2048, {}, ["tiled", WIDE]),
        ("gfx942", "fp8", 2048, {"rows": [1288]}, ["tiled", WIDE]),
    ],
)
def test_only_gemms_that_torch_takes_are_tried(target, kind, tokens, changes, order, monkeypatch):
    monkeypatch.delenv("FPX_HOPPER", raising=False)
    target = core.Target(target)
    input = core.activation_type(kind, target)
    usual = {"rows": [1280], "format": format_for(kind, "fp6_e2m3"), "input": input}
    plans = core.emit_plans(problem(**usual | changes), target, tokens)
    labels = (plan.label.partition(" ") for plan in plans)
    names = (config if path == "vendor_gemm" else path for path, _, config in labels)
    assert [*dict.fromkeys(names)] == order
